"""Convolutions of every kind. They are built with the channels last, and in two dimensions or three."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import BIAS, KERNEL, Activation, Call, Weight, defines, in_each_rank
from tfkiln.importers.keras.graph import Size, Tensor, op
from tfkiln.importers.keras.layers.core import biased
from tfkiln.importers.keras.ops import DataFormat, Ints

Padding: TypeAlias = Literal["valid", "same", "causal"]


def convolve(x: Tensor, kernel: Tensor, strides: Ints, padding: Padding, dilations: Ints, kind: str = "") -> Tensor:
    rank = ops.ranked(x, kernel.rank).rank - 2
    strides, dilations = ops.per_axis(strides, rank), ops.per_axis(dilations, rank)
    if padding == "causal":
        x, padding = ops.pad_along(ops.ranked(x, 3), 1, dilations[0] * (ops.fixed_size(kernel, 0) - 1), 0), "valid"
    if rank == 1:
        x, kernel = ops.expand_dims(x, 1), ops.expand_dims(kernel, 0)
        return ops.squeeze(convolve(x, kernel, [1, *strides], padding, [1, *dilations], kind), 1)
    attrs = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1], "padding": padding.upper()}
    return op(kind or f"Conv{rank}D", x, kernel, **attrs)


def spatial_kernel(call: Call, name: str, kernel_size: Ints, *channels: int | None) -> Tensor:
    """Theano convolves where the other back ends correlate, so the kernels that it trained are mirrored."""
    kernel = call.weight(name, [*ops.per_axis(kernel_size, call.rank), *channels])
    return op("ReverseV2", kernel, list(range(call.rank))) if call.layer.is_from_theano else kernel


@defines(*in_each_rank("Conv{}"), weights=[KERNEL, BIAS], ignores=["lora_rank", "lora_alpha"])
def conv(
    call: Call,
    x: Tensor,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: Padding,
    activation: Activation,
    use_bias: bool,
    data_format: DataFormat = None,
    dilation_rate: Ints = 1,
    groups: int = 1,
) -> Tensor:
    x = ops.channels_last(x, data_format)
    kernel = spatial_kernel(call, "kernel", kernel_size, x.shape[-1] and x.shape[-1] // groups, filters)
    return activation(ops.in_format(biased(call, convolve(x, kernel, strides, padding, dilation_rate)), data_format))


@defines(*in_each_rank("DepthwiseConv{}", (1, 2)), weights=[Weight("depthwise_kernel"), BIAS])
@defines(
    *in_each_rank("SeparableConv{}", (1, 2)), weights=[Weight("depthwise_kernel"), Weight("pointwise_kernel"), BIAS]
)
def separable_conv(
    call: Call,
    x: Tensor,
    *,
    kernel_size: Ints,
    strides: Ints,
    padding: Padding,
    depth_multiplier: int,
    activation: Activation,
    use_bias: bool,
    filters: int | None = None,
    data_format: DataFormat = None,
    dilation_rate: Ints = 1,
    groups: Literal[1] = 1,
) -> Tensor:
    x = ops.channels_last(x, data_format)
    kernel = spatial_kernel(call, "depthwise_kernel", kernel_size, x.shape[-1], depth_multiplier)
    y = convolve(x, kernel, strides, padding, dilation_rate, "DepthwiseConv2dNative")
    if pointwise := call.optional_weight("pointwise_kernel", [*[1] * call.rank, y.shape[-1], filters]):
        y = convolve(y, pointwise, 1, "valid", 1)
    return activation(ops.in_format(biased(call, y), data_format))


@defines(*in_each_rank("Conv{}Transpose"), weights=[KERNEL, BIAS])
def conv_transpose(
    call: Call,
    x: Tensor,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: Literal["valid", "same"],
    activation: Activation,
    use_bias: bool,
    data_format: DataFormat = None,
    dilation_rate: Ints = 1,
    output_padding: Ints | None = None,
    groups: Literal[1] = 1,
) -> Tensor:
    rank = call.rank
    x = ops.channels_last(ops.ranked(x, rank + 2), data_format)
    kernel = spatial_kernel(call, "kernel", kernel_size, filters, x.shape[-1])
    strides, dilations = ops.per_axis(strides, rank), ops.per_axis(dilation_rate, rank)
    spans = [(size - 1) * rate + 1 for size, rate in zip(ops.per_axis(kernel_size, rank), dilations, strict=True)]
    extras: Sequence[int | None] = [None] * rank if output_padding is None else ops.per_axis(output_padding, rank)
    sizes = list(map(_transposed_size, x.sizes[1:-1], spans, strides, extras, [padding] * rank))
    if rank == 1:
        x, kernel = ops.expand_dims(x, 1), ops.expand_dims(kernel, 0)
        sizes, strides, dilations = [1, *sizes], [1, *strides], [1, *dilations]
    attrs = {"strides": [1, *strides, 1], "dilations": [1, *dilations, 1], "padding": padding.upper()}
    y = op(
        "Conv3DBackpropInputV2" if rank == 3 else "Conv2DBackpropInput",
        [x.size(0), *sizes, filters],
        kernel,
        x,
        **attrs,
    )
    return activation(ops.in_format(biased(call, ops.squeeze(y, 1) if rank == 1 else y), data_format))


def _transposed_size(size: Size, span: int, stride: int, extra: int | None, padding: str) -> Size:
    if extra is None:
        return size * stride + (max(span - stride, 0) if padding == "valid" else 0)
    return (size - 1) * stride + (span if padding == "valid" else span % 2) + extra


@defines(*in_each_rank("LocallyConnected{}", (1, 2)), weights=[KERNEL, BIAS])
def locally_connected(
    call: Call,
    x: Tensor,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: Literal["valid"],
    activation: Activation,
    use_bias: bool,
    data_format: Literal["channels_last"] | None = None,
    implementation: Literal[1] = 1,
) -> Tensor:
    """Each position has a kernel of its own."""
    window, strides = ops.per_axis(kernel_size, call.rank), ops.per_axis(strides, call.rank)
    if ops.ranked(x, call.rank + 2).rank == 3:
        x, window, strides = ops.expand_dims(x, 1), [1, *window], [1, *strides]
    attrs = {"ksizes": [1, *window, 1], "strides": [1, *strides, 1], "rates": [1, 1, 1, 1], "padding": "VALID"}
    patches = op("ExtractImagePatches", x, **attrs)
    _, rows, columns, depth = patches.sizes
    y = ops.einsum("bhwd,hwdf->bhwf", patches, ops.reshape(call.weight("kernel"), [rows, columns, depth, filters]))
    y, bias = ops.squeeze(y, 1) if call.rank == 1 else y, call.optional_weight("bias")
    return activation(y + bias if bias else y)
