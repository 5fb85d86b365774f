"""Pools, morphology and patches: the ops that look through a sliding window, and their gradients."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tfkiln import core
from tfkiln.core import Builder, Tensor, windows
from tfkiln.core.pooling import first_holders, overlap_add
from tfkiln.ir import DType, Op, Shape
from tfkiln.ir.dims import product
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.geometry import Geometry
from tfkiln.tf.lowerings.numbers import finite_range
from tfkiln.tf.lowerings.operands import check_indices, expect, fixed, ranked, static_ints
from tfkiln.tf.lowerings.scattering import scatter_rows


@dataclass(frozen=True)
class _Sliding:
    """A window that slides over an image of this shape, whose channels come last."""

    geometry: Geometry
    window: tuple[int, ...]
    shape: Shape

    @staticmethod
    def of(op: Op, shape: Shape, ksize: Sequence[int], strides: Sequence[int]) -> "_Sliding":
        """`shape` is in the op's own layout."""
        geometry = Geometry.of(op, strides)
        expect(len(shape) == len(ksize) == len(strides), f"a window of {list(ksize)} does not fit shape {list(shape)}")
        batch, *window, channels = geometry.layout.channels_last(ksize)
        expect(batch == channels == 1 and min(window) > 0, f"{list(ksize)} cannot be the size of a window")
        return _Sliding(geometry, tuple(window), geometry.layout.channels_last(shape))

    @property
    def padding(self) -> windows.Padding:
        return self.geometry.padding(self.shape[1:-1], self.window)

    @property
    def output(self) -> Shape:
        return (self.shape[0], *self.geometry.output(self.shape[1:-1], self.window), self.shape[-1])

    def views(self, x: Tensor, fill: float = 0) -> list[Tensor]:
        """What each position in the window sees, in row-major order."""
        for size in self.output[1:-1]:
            x.builder.require(0, "<=", size, "shape {} is too small for a window of {}", self.shape, self.window)
        padded = core.pad(x, [(0, 0), *self.padding, (0, 0)], fill)
        taps = windows.taps(self.window, self.geometry.strides, self.geometry.dilations, self.output[1:-1])
        return [padded[index] for _, index in taps]

    def incoming(self, gradient: Tensor) -> Tensor:
        return core.conform(self.geometry.enter(gradient), self.output, "the gradient")

    def overlap_add(self, pieces: Sequence[Tensor]) -> Tensor:
        """The transpose of `views`, in the op's own layout."""
        geometry = self.geometry
        whole = overlap_add(pieces, self.shape[1:-1], self.window, geometry.strides, self.padding, geometry.dilations)
        return geometry.layout.leave(whole)


def _winners(views: Sequence[Tensor]) -> list[Tensor]:
    return first_holders(views, functools.reduce(core.maximum, views))


def _pick(winners: Sequence[Tensor], views: Sequence[Tensor]) -> Tensor:
    picked = views[0]
    for wins, view in zip(winners[1:], views[1:], strict=True):
        picked = core.select(wins, view, picked)
    return picked


def _pools_channels(op: Op, ksize: Sequence[int], strides: Sequence[int]) -> bool:
    """A maximum may be taken over groups of channels, where those come last."""
    is_over_last_axis = len(ksize) == 4 and ksize[3] > 1 and list(ksize) == list(strides) == [1, 1, 1, ksize[3]]
    return is_over_last_axis and op.kind.startswith("MaxPool") and op.attrs.get("data_format", "NHWC") == "NHWC"


@lowers("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(b: Builder, x: Tensor, *, ksize: Sequence[int], strides: Sequence[int], op: Op) -> Tensor:
    if _pools_channels(op, ksize, strides):
        *image, channels = ranked(x, 4).shape
        return core.reduce(core.reshape(x, (*image, channels // ksize[3], ksize[3])), "max", [4])
    sliding = _Sliding.of(op, x.shape, ksize, strides)
    geometry, x = sliding.geometry, sliding.geometry.enter(x)
    pooled = core.pool(x, "max" if "Max" in op.kind else "avg", sliding.window, geometry.strides, sliding.padding)
    return geometry.layout.leave(pooled)


@lowers("MaxPoolV2")
def max_pool_v2(b: Builder, x: Tensor, ksize: Tensor, strides: Tensor, *, op: Op) -> Tensor:
    return pool(b, x, ksize=static_ints(ksize), strides=static_ints(strides), op=op)


@lowers("MaxPoolGrad", "MaxPool3DGrad")
def max_pool_grad(
    b: Builder, x: Tensor, y: Tensor, gradient: Tensor, *, ksize: Sequence[int], strides: Sequence[int], op: Op
) -> Tensor:
    sliding = _Sliding.of(op, x.shape, ksize, strides)
    gradient, views = sliding.incoming(gradient), sliding.views(sliding.geometry.enter(x), x.dtype.lowest)
    return sliding.overlap_add([core.select(wins, gradient, 0) for wins in _winners(views)])


@lowers("MaxPoolGradV2")
def max_pool_grad_v2(
    b: Builder, x: Tensor, y: Tensor, gradient: Tensor, ksize: Tensor, steps: Tensor, *, op: Op
) -> Tensor:
    return max_pool_grad(b, x, y, gradient, ksize=static_ints(ksize), strides=static_ints(steps), op=op)


@lowers("MaxPoolGradGrad", "MaxPool3DGradGrad")
def max_pool_second_grad(
    b: Builder, x: Tensor, y: Tensor, gradient: Tensor, *, ksize: Sequence[int], strides: Sequence[int], op: Op
) -> Tensor:
    sliding = _Sliding.of(op, x.shape, ksize, strides)
    x, gradient = (sliding.geometry.enter(core.conform(tensor, x.shape)) for tensor in (x, gradient))
    return sliding.geometry.layout.leave(_pick(_winners(sliding.views(x, x.dtype.lowest)), sliding.views(gradient)))


@lowers("MaxPoolGradGradV2")
def max_pool_second_grad_v2(
    b: Builder, x: Tensor, y: Tensor, gradient: Tensor, ksize: Tensor, strides: Tensor, *, op: Op
) -> Tensor:
    return max_pool_second_grad(b, x, y, gradient, ksize=static_ints(ksize), strides=static_ints(strides), op=op)


@lowers("AvgPoolGrad", "AvgPool3DGrad")
def avg_pool_grad(
    b: Builder, shape: Tensor, gradient: Tensor, *, ksize: Sequence[int], strides: Sequence[int], op: Op
) -> Tensor:
    sliding = _Sliding.of(op, b.dims(shape), ksize, strides)
    present = sliding.views(b.full((1, *sliding.shape[1:-1], 1), 1, gradient.dtype))
    share = sliding.incoming(gradient) / functools.reduce(Tensor.__add__, present)
    return sliding.overlap_add([share] * len(present))


@lowers("MaxPoolWithArgmax")
def max_pool_with_argmax(
    b: Builder,
    x: Tensor,
    *,
    ksize: Sequence[int],
    strides: Sequence[int],
    Targmax: DType,
    include_batch_in_index: bool,
    op: Op,
) -> list[Tensor]:
    sliding, best = _Sliding.of(op, x.shape, ksize, strides), pool(b, x, ksize=ksize, strides=strides, op=op)
    numbered = x.shape if include_batch_in_index else (1, *x.shape[1:])
    places = sliding.views(core.reshape(b.iota(product(numbered), Targmax), numbered), -1)
    views = sliding.views(x, x.dtype.lowest)
    # Not a test for equality, so that a window whose maximum is NaN still names one of its places.
    candidates = [core.select((view < best) | (at < 0), x.size, at) for view, at in zip(views, places, strict=True)]
    return [best, functools.reduce(core.minimum, candidates)]


@lowers("MaxPoolGradWithArgmax")
def max_pool_grad_by_argmax(
    b: Builder, x: Tensor, gradient: Tensor, places: Tensor, *, include_batch_in_index: bool
) -> Tensor:
    if not include_batch_in_index:
        places = places + b.iota(ranked(x, 4).shape[0], places.dtype)[:, None, None, None] * product(x.shape[1:])
    check_indices(places, x.size)
    return core.reshape(scatter_rows(b.zeros([x.size], x.dtype), places, gradient, "add"), x.shape)


@lowers("ExtractImagePatches", "ExtractVolumePatches")
def extract_patches(b: Builder, x: Tensor, *, ksizes: Sequence[int], strides: Sequence[int], op: Op) -> Tensor:
    return core.concat(_Sliding.of(op, x.shape, ksizes, strides).views(x), -1)


def _raised_views(op: Op, x: Tensor, kernel: Tensor) -> tuple[_Sliding, list[Tensor]]:
    """Greyscale dilation adds the kernel to what the window sees. Padding never wins."""
    height, width, channels = ranked(kernel, 3, "the kernel").shape
    x = core.conform(x, (*ranked(x, 4).shape[:3], channels), "the input")
    sliding = _Sliding.of(op, x.shape, (1, fixed(height), fixed(width), 1), op.attrs["strides"])
    heights, inside = core.reshape(kernel, (-1, channels)), sliding.views(x.builder.full((1, *x.shape[1:3], 1), 1))
    views = zip(sliding.views(x), inside, strict=True)
    lowest = finite_range(x.dtype)[0]
    return sliding, [core.select(real > 0, view + heights[at], lowest) for at, (view, real) in enumerate(views)]


@lowers("Dilation2D")
def dilation(b: Builder, x: Tensor, kernel: Tensor, *, op: Op) -> Tensor:
    return functools.reduce(core.maximum, _raised_views(op, x, kernel)[1])


@lowers("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def dilation_grad(b: Builder, x: Tensor, kernel: Tensor, gradient: Tensor, *, op: Op) -> Tensor:
    sliding, views = _raised_views(op, x, kernel)
    shares = [core.select(wins, sliding.incoming(gradient), 0) for wins in _winners(views)]
    if op.kind.endswith("Input"):
        return sliding.overlap_add(shares)
    return core.reshape(core.stack([core.reduce(share, "sum", range(3)) for share in shares]), kernel.shape)
