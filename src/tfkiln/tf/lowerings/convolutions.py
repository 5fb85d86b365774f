"""Convolutions and their gradients."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.kernel_gradient import kernel_gradient
from tfkiln.ir import Dim, Op, Shape, Symbolic
from tfkiln.ir.dims import product
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.geometry import Geometry, Layout
from tfkiln.tf.lowerings.operands import expect, fixed, ranked, with_trailing_axes


@lowers("BiasAdd", "BiasAddV1")
def bias_add(b: Builder, x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    expect(x.rank > 0, "a bias cannot be added to a scalar")
    axis = 1 if Layout.named(data_format).channels_first else x.rank - 1
    (channels,) = ranked(bias, 1, "the bias").shape
    channels = b.unify(x.shape[axis], channels, "a bias of shape {} does not fit shape {}", bias.shape, x.shape)
    x = core.conform(x, core.with_dim(x.shape, axis, channels))
    return x + with_trailing_axes(core.conform(bias, [channels]), x.rank - axis)


@lowers("BiasAddGrad")
def bias_add_grad(b: Builder, gradient: Tensor, *, data_format: str) -> Tensor:
    return core.reduce(Layout.named(data_format).enter(gradient), "sum", range(gradient.rank - 1))


def _groups(channels: Dim, kernel_shape: Shape) -> int:
    """The number of groups. If the number of channels is open, the convolution is required not to be grouped."""
    if isinstance(channels, Symbolic) or isinstance(kernel_shape[-2], Symbolic):
        return 1
    groups = channels // max(kernel_shape[-2], 1)
    fits = groups > 0 and channels == groups * kernel_shape[-2] and kernel_shape[-1] % groups == 0
    expect(fits, f"{channels} channels do not fit a kernel of shape {list(kernel_shape)}")
    return groups


def _as_grouped(shape: Shape) -> Shape:
    """A depthwise kernel is a grouped one with a group for each channel."""
    return (*shape[:-2], 1, shape[-2] * shape[-1])


def _convolve(x: Tensor, kernel: Tensor, geometry: Geometry, groups: int | None = None) -> Tensor:
    x = geometry.enter(x)
    padding = geometry.padding(x.shape[1:-1], ranked(kernel, x.rank, "the kernel").shape[:-2])
    groups = groups or _groups(x.shape[-1], kernel.shape)
    return geometry.layout.leave(core.conv(x, kernel, geometry.strides, padding, geometry.dilations, groups))


@lowers("Conv2D", "Conv3D")
def conv(b: Builder, x: Tensor, kernel: Tensor, *, op: Op) -> Tensor:
    return _convolve(x, kernel, Geometry.of(op))


@lowers("Conv")
def conv_with_batch_axes(b: Builder, x: Tensor, kernel: Tensor, *, batch_dims: int, op: Op) -> Tensor:
    batch = x.shape[:batch_dims]
    result = _convolve(core.reshape(x, (product(batch), *x.shape[batch_dims:])), kernel, Geometry.of(op))
    return core.reshape(result, (*batch, *result.shape[1:]))


@lowers("DepthwiseConv2dNative")
def depthwise_conv(b: Builder, x: Tensor, kernel: Tensor, *, op: Op) -> Tensor:
    groups = fixed(ranked(kernel, 4, "the kernel").shape[-2])
    return _convolve(x, core.reshape(kernel, _as_grouped(kernel.shape)), Geometry.of(op), groups)


def _input_gradient(shape: Shape, kernel: Tensor, gradient: Tensor, geometry: Geometry) -> Tensor:
    gradient = geometry.enter(gradient)
    if len(shape) == gradient.rank - 2:  # The spatial sizes alone.
        shape = (gradient.shape[0], *shape, kernel.shape[-2])
    else:
        expect(len(shape) == gradient.rank, f"{list(shape)} cannot be the shape of this convolution's input")
        shape = geometry.layout.channels_last(shape)
    padding, groups = geometry.padding(shape[1:-1], kernel.shape[:-2]), _groups(shape[-1], kernel.shape)
    result = core.conv_transpose(gradient, kernel, shape[1:-1], geometry.strides, padding, geometry.dilations, groups)
    return geometry.layout.leave(core.conform(result, (*shape[:-1], result.shape[-1]), "the result"))


@lowers("Conv2DBackpropInput", "Conv3DBackpropInputV2")
def conv_input_grad(b: Builder, shape: Tensor, kernel: Tensor, gradient: Tensor, *, op: Op) -> Tensor:
    return _input_gradient(b.dims(shape), kernel, gradient, Geometry.of(op))


@lowers("Conv2DBackpropInputV2", "Conv3DBackpropInput")
def conv_input_grad_like(b: Builder, x: Tensor, kernel: Tensor, gradient: Tensor, *, op: Op) -> Tensor:
    return _input_gradient(x.shape, kernel, gradient, Geometry.of(op))


@lowers("DepthwiseConv2dNativeBackpropInput")
def depthwise_input_grad(b: Builder, shape: Tensor, kernel: Tensor, gradient: Tensor, *, op: Op) -> Tensor:
    geometry = Geometry.of(op)
    dims = core.with_dim(b.dims(shape), 1 if geometry.layout.channels_first else 3, kernel.shape[-2])
    return _input_gradient(dims, core.reshape(kernel, _as_grouped(kernel.shape)), gradient, geometry)


def _kernel_gradient(x: Tensor, shape: Shape, gradient: Tensor, geometry: Geometry) -> Tensor:
    x, window = geometry.enter(x), [fixed(size) for size in shape[:-2]]
    spatial, groups = x.shape[1:-1], _groups(x.shape[-1], shape)
    x = core.conform(x, (*x.shape[:-1], shape[-2] * groups), "the input")
    expected = (x.shape[0], *geometry.output(spatial, window), shape[-1])
    gradient = core.conform(geometry.enter(gradient), expected, "the gradient")
    padding = geometry.padding(spatial, window)
    return kernel_gradient(x, gradient, window, geometry.strides, padding, geometry.dilations, groups)


@lowers("Conv2DBackpropFilter", "Conv3DBackpropFilterV2")
def conv_kernel_grad(b: Builder, x: Tensor, shape: Tensor, gradient: Tensor, *, op: Op) -> Tensor:
    return _kernel_gradient(x, b.dims(shape), gradient, Geometry.of(op))


@lowers("Conv2DBackpropFilterV2", "Conv3DBackpropFilter")
def conv_kernel_grad_like(b: Builder, x: Tensor, kernel: Tensor, gradient: Tensor, *, op: Op) -> Tensor:
    return _kernel_gradient(x, kernel.shape, gradient, Geometry.of(op))


@lowers("DepthwiseConv2dNativeBackpropFilter")
def depthwise_kernel_grad(b: Builder, x: Tensor, shape: Tensor, gradient: Tensor, *, op: Op) -> Tensor:
    dims = b.dims(shape)
    return core.reshape(_kernel_gradient(x, _as_grouped(dims), gradient, Geometry.of(op)), dims)
