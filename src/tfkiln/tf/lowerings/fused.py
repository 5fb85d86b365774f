"""The fused ops that TensorFlow's graph optimisers leave in frozen graphs, taken apart again."""

from collections.abc import Callable, Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.resizing import resize
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Op
from tfkiln.tf import vocabulary
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.convolutions import bias_add, conv, depthwise_conv
from tfkiln.tf.lowerings.geometry import Layout
from tfkiln.tf.lowerings.joining import mirror_pad
from tfkiln.tf.lowerings.products import matmul
from tfkiln.tf.lowerings.resizing import output_size


@lowers("FusedPadConv2D")
def pad_and_conv(b: Builder, x: Tensor, paddings: Tensor, kernel: Tensor, *, mode: str, op: Op) -> Tensor:
    return conv(b, mirror_pad(b, x, paddings, mode=mode), kernel, op=op)


@lowers("FusedResizeAndPadConv2D")
def resize_pad_and_conv(
    b: Builder,
    x: Tensor,
    size: Tensor,
    paddings: Tensor,
    kernel: Tensor,
    *,
    resize_align_corners: bool,
    mode: str,
    op: Op,
) -> Tensor:
    resized = resize(x, output_size(x, size), "bilinear", resize_align_corners, half_pixel_centers=False)
    return pad_and_conv(b, resized, paddings, kernel, mode=mode, op=op)


def _finish(op: Op, product: Tensor, arguments: Sequence[Tensor]) -> Tensor:
    """Apply the op's `fused_ops` in order. Each takes as many of the arguments as it needs."""
    b, attrs, supply = product.builder, vocabulary.attributes(op), iter(arguments)
    layout = Layout.named(attrs.get("data_format", "NHWC"))

    def batch_norm(x: Tensor) -> Tensor:
        scale, offset, mean, variance = (next(supply) for _ in range(4))
        return (x - mean) * (scale * core.rsqrt(variance + attrs["epsilon"])) + offset

    steps: dict[str, Callable[[Tensor], Tensor]] = {
        "BiasAdd": lambda x: bias_add(b, x, next(supply)),
        "FusedBatchNorm": batch_norm,
        "Add": lambda x: x + layout.enter(next(supply)),
        "Relu": core.relu,
        "Relu6": lambda x: core.clamp(x, 0, 6),
        "Elu": core.elu,
        "LeakyRelu": lambda x: core.leaky_relu(x, attrs["leakyrelu_alpha"]),
        "Sigmoid": core.logistic,
        "Tanh": core.tanh,
        "GeluExact": core.gelu,
        "GeluApproximate": lambda x: core.gelu(x, approximate=True),
    }
    result = layout.enter(product)
    for name in attrs["fused_ops"]:
        if name not in steps:
            raise UnsupportedError(f"the fused step {name} is not supported.", "Freeze the graph without remapping.")
        result = steps[name](result)
    return layout.leave(result)


@lowers("_FusedConv2D")
def fused_conv(b: Builder, x: Tensor, kernel: Tensor, arguments: list[Tensor], _: list[Tensor], *, op: Op) -> Tensor:
    return _finish(op, conv(b, x, kernel, op=op), arguments)


@lowers("_FusedDepthwiseConv2dNative")
def fused_depthwise_conv(b: Builder, x: Tensor, kernel: Tensor, arguments: list[Tensor], *, op: Op) -> Tensor:
    return _finish(op, depthwise_conv(b, x, kernel, op=op), arguments)


@lowers("_FusedMatMul")
def fused_matmul(
    b: Builder, x: Tensor, y: Tensor, arguments: list[Tensor], *, transpose_a: bool, transpose_b: bool, op: Op
) -> Tensor:
    return _finish(op, matmul(b, x, y, transpose_a=transpose_a, transpose_b=transpose_b), arguments)
