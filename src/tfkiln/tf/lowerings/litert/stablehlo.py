"""StableHLO's gathers, scatters, windows and random bits, as LiteRT's kernels compute them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.indexing import Combine
from tfkiln.core.random import Philox, halves, joined
from tfkiln.core.reductions import Reduction
from tfkiln.errors import InvalidError
from tfkiln.ir import DType, Op
from tfkiln.ir.dims import ceil_div, max_dim, product
from tfkiln.ir.dtypes import BOOL, I32, U32, U64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect, static_ints

_REDUCTIONS: dict[str, Reduction] = {"add": "sum", "mul": "prod", "min": "min", "max": "max"}
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA


def _numbers(op: Op, indices: Tensor) -> dict[str, Any]:
    """The op's dimension numbers. A file leaves out the lists that are empty, and has no batching axes."""
    expect(0 <= op.attrs["index_vector_dim"] <= indices.rank, "the indices have no axis for their vectors")
    return defaultdict(tuple, op.attrs)


@lowers("_LiteRtGather")
def gather(b: Builder, x: Tensor, indices: Tensor, *, slice_sizes: Sequence[int], op: Op) -> Tensor:
    from tfkiln.tf.stablehlo.indexing import gathered

    with _fitting():
        return gathered(x, indices, _numbers(op, indices), slice_sizes)


@lowers("_LiteRtScatter")
def scatter(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, combine: Combine, op: Op) -> Tensor:
    from tfkiln.tf.stablehlo.indexing import scattered

    numbers = _numbers(op, indices)
    numbers["scattered_dims_to_operand_dims"] = numbers["scatter_dims_to_operand_dims"]
    with _fitting():
        return scattered(x, indices, updates, numbers, partial(core.scatter, combine=combine), whole_windows=False)


@contextmanager
def _fitting() -> Iterator[None]:
    """Nothing has verified the dimension numbers of a `.tflite` file."""
    try:
        yield
    except (LookupError, StopIteration, ValueError) as error:
        raise InvalidError("the axes that this operator names do not fit its tensors") from error


@lowers("_LiteRtReduceWindow")
def reduce_window(b: Builder, x: Tensor, first: Tensor, *geometry: Tensor, combine: str) -> Tensor:
    """One axis at a time, which each of the combinations allows."""
    window, strides, dilations = map(static_ints, geometry)
    expect(len(window) == len(strides) == len(dilations) == x.rank, "there must be one size of window for each axis")
    expect(min(*window, *strides, *dilations) > 0, "windows, strides and dilations must be positive")
    dtype, kind = x.dtype, _REDUCTIONS[combine]
    x, first = (value.astype(I32) if dtype == BOOL else value for value in (x, first))
    for axis, (size, stride, gap) in enumerate(zip(window, strides, dilations, strict=True)):
        if (size, stride) != (1, 1):
            count = max_dim((x.shape[axis] - (size - 1) * gap - 1) // stride + 1, 0)
            x = core.reduce(
                core.gather(x, b.iota(count)[:, None] * stride + b.iota(size) * gap, axis), kind, [axis + 1]
            )
    return b.elementwise(combine, x, first).astype(dtype)


@lowers("_LiteRtRandomBits")
def random_bits(b: Builder, state: Tensor, shape: Tensor, *, algorithm: str, dtype: DType) -> list[Tensor]:
    """`state` is a key and a counter, and for Philox perhaps the counter's high half. Gives the next state too."""
    expect(state.dtype == U64 and state.shape in ((2,), (3,)), "a generator's state is two or three uint64 values")
    sizes, key, counter = b.dims(shape), state[0], state[1]
    count = product(sizes) * (dtype.bits // 32)
    blocks = ceil_div(count, 2 if algorithm == "THREEFRY" else 4)
    if algorithm == "THREEFRY":
        words = _threefry(key, counter + b.iota(blocks).astype(U64))
    else:
        words = Philox(key, counter, state[2] if state.size == 3 else key).blocks(b.iota(blocks))
    bits = core.flatten(words)[:count]
    bits = joined(bits[::2], bits[1::2]) if dtype.bits == 64 else bits
    following = core.concat([state[:1], state[1:2] + b.from_dims(blocks).astype(U64), state[2:]], 0)
    return [following, core.reshape(bits.astype(dtype), sizes)]


def _threefry(key: Tensor, counters: Tensor) -> Tensor:
    """Threefry-2x32 with 20 rounds: two words for each counter, along a new last axis."""
    keys = [*halves(key)]
    keys.append(keys[0] ^ keys[1] ^ key.builder.constant(_THREEFRY_PARITY, U32))
    left, right = (half + part for half, part in zip(halves(counters), keys, strict=False))
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = (right << rotation | right >> 32 - rotation) ^ left
        left, right = left + keys[group % 3], right + keys[(group + 1) % 3] + group
    return core.stack([left, right], -1)
