"""Prints docs/walkthrough.md, whose listings come from the compiler itself."""

from pathlib import Path

import tfkiln

MODEL = Path(__file__).resolve().parents[1] / "docs" / "examples" / "tiny.mlir"
PAGE = """# One model at each stage

This page follows a tiny model from TensorFlow's ops to C. `scripts/generate_walkthrough.py` writes it from what the
compiler prints, and you can repeat each step with the command above its listing.

## TensorFlow's ops

The model takes rows of 64 numbers. It subtracts 0.5, drops what is negative, and divides each row by its sum. Every
importer gives ops like these, whether it reads a SavedModel, a Keras file or a `.tflite` file.

```mlir
{tf}
```

## Core

`tfkiln opt docs/examples/tiny.mlir -optimise`

```mlir
{core}
```

Lowering replaced each `tf.*` op with core ops. The open batch now has a name, `_1`, which is listed in each type that
has a `?`. The axis of the sum was an operand and has become an attribute, and `keep_dims` has become a reshape. The
optimiser then turned the subtraction into an addition, and recognised the maximum with zero as a `clamp`, which a
back end can fuse into a layer. Every back end starts from this form.

## Loop nests

`tfkiln opt docs/examples/tiny.mlir -native`

```mlir
{nests}
```

The native back end has fused all five ops into one step of two loop nests, which the comments spell out. The first
sums each row, and the second divides by that sum. Both compute the clamp again, which is cheaper than storing it, and
the reshape has become a change of index. The brackets hold each nest's schedule. A matrix product or a convolution
would appear here as a call of a [kernel](kernels.md).

## C

`tfkiln opt docs/examples/tiny.mlir -emit-c`

```c
{c}
```

The first function runs the two nests over a range of rows, so that threads can share the batch. Its vectors have
whatever width the C compiler's target has. The second checks the input's shape, reads the batch size into `n0`,
reserves the result and starts the nests. The batch size is an ordinary integer, so another batch needs no new code.
"""


def page() -> str:
    text = MODEL.read_text()
    stages = {"core": "-optimise", "nests": "-native", "c": "-emit-c"}
    listings = {name: tfkiln.opt(text, [flag]).strip() for name, flag in stages.items()}
    return PAGE.format(tf=text.strip(), **listings)


if __name__ == "__main__":
    print(page(), end="")
