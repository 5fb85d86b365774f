"""Resizing images, and the gradients of that."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.resizing import Sampling, resize
from tfkiln.ir import Dim, Op, Shape
from tfkiln.ir.dtypes import F32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import is_finite
from tfkiln.tf.lowerings.operands import expect, ranked, with_trailing_axes

Taps: TypeAlias = list[tuple[Tensor, Tensor]]
"""Each output sample is a weighted sum of a few input samples: for each of those, its indices and its weights."""

_CUBIC_TABLE_STEPS = 1024


def output_size(images: Tensor, size: Tensor) -> Shape:
    b = images.builder
    dims = b.dims(core.conform(size, [2], "the size"))
    for dim in (*ranked(images, 4, "a batch of images").shape[1:3], *dims):
        b.require(1, "<=", dim, "cannot resize images of shape {} to {}", images.shape, dims)
    return dims


def _alignment(op: Op) -> tuple[bool, bool]:
    corners, centres = (bool(op.attrs.get(name)) for name in ("align_corners", "half_pixel_centers"))
    expect(not (corners and centres), "align_corners and half_pixel_centers cannot both be set")
    return corners, centres


def _samplings(op: Op, b: Builder, before: Shape, after: Shape) -> Iterator[tuple[int, Sampling]]:
    return ((axis, Sampling(b, before[axis - 1], after[axis - 1], *_alignment(op))) for axis in (1, 2))


@lowers("ResizeBilinear")
def resize_bilinear(b: Builder, images: Tensor, size: Tensor, *, op: Op) -> Tensor:
    return resize(images.astype(F32), output_size(images, size), "bilinear", *_alignment(op))


@lowers("ResizeNearestNeighbor")
def resize_nearest(b: Builder, images: Tensor, size: Tensor, *, op: Op) -> Tensor:
    return resize(images, output_size(images, size), "nearest", *_alignment(op))


def _cubic(distance: Tensor, slope: float) -> Tensor:
    near = core.horner(distance, [slope + 2, -slope - 3, 0, 1])
    return core.select(distance <= 1, near, core.horner(distance, [slope, -5 * slope, 8 * slope, -4 * slope]))


def _cubic_taps(sampling: Sampling) -> Taps:
    """TensorFlow reads its weights from a table, so the fraction is rounded to that table's steps."""
    start = core.floor(sampling.positions)
    fraction = core.round_even((sampling.positions - start) * _CUBIC_TABLE_STEPS) / _CUBIC_TABLE_STEPS
    slope = -0.5 if sampling.half_pixel_centers else -0.75
    taps = [(start + shift, _cubic(abs(fraction - shift), slope)) for shift in (-1, 0, 1, 2)]
    if sampling.half_pixel_centers:  # What falls outside is left out, where the older form repeats the edge.
        taps = [(at, core.select((at >= 0) & (at < sampling.extent), weight, 0)) for at, weight in taps]
        total = functools.reduce(Tensor.__add__, (weight for _, weight in taps))
        taps = [(at, weight / total) for at, weight in taps]
    return [(sampling.index(at), weight) for at, weight in taps]


def _linear_taps(sampling: Sampling) -> Taps:
    before, after, weight = sampling.neighbours()
    return [(before, 1 - weight), (after, weight)]


@lowers("ResizeBicubic")
def resize_bicubic(b: Builder, images: Tensor, size: Tensor, *, op: Op) -> Tensor:
    x = images.astype(F32)
    for axis, sampling in _samplings(op, b, x.shape[1:3], output_size(x, size)):
        terms = [
            core.gather(x, at, axis) * with_trailing_axes(weight, 4 - axis) for at, weight in _cubic_taps(sampling)
        ]
        x = functools.reduce(Tensor.__add__, terms)
    return x


def _spread_back(op: Op, gradient: Tensor, size: Shape, taps_of: Callable[[Sampling], Taps]) -> Tensor:
    b = gradient.builder
    for axis, sampling in _samplings(op, b, size, ranked(gradient, 4, "the gradient").shape[1:3]):
        rows = core.move_axis(gradient, axis, 0)
        total = b.zeros((sampling.extent, *rows.shape[1:]), rows.dtype)
        for at, weight in taps_of(sampling):
            total = core.scatter(total, at, rows * with_trailing_axes(weight.astype(rows.dtype), 4), "add")
        gradient = core.move_axis(total, 0, axis)
    return gradient


@lowers("ResizeBilinearGrad", "ResizeBicubicGrad")
def resize_grad(b: Builder, gradient: Tensor, images: Tensor, *, op: Op) -> Tensor:
    taps_of = _linear_taps if op.kind == "ResizeBilinearGrad" else _cubic_taps
    return _spread_back(op, gradient, ranked(images, 4).shape[1:3], taps_of).astype(images.dtype)


@lowers("ResizeNearestNeighborGrad")
def resize_nearest_grad(b: Builder, gradient: Tensor, size: Tensor, *, op: Op) -> Tensor:
    return _spread_back(op, gradient, b.dims(size), lambda axis: [(axis.nearest(), b.full([axis.count], 1))])


def _mixed(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """Resamples `axis` by a matrix product. `weights` has a row for each old sample and a column for each new one."""
    return core.move_axis(core.matmul(core.move_axis(x, axis, -1), weights), -1, axis)


def _mixed_with_care(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """As `_mixed`, but NaN and infinity reach only the samples that weigh them. NaN counts as both infinities."""
    is_high, is_low = (~(x < math.inf)).astype(F32), (~(x > -math.inf)).astype(F32)
    keeps, negates = (weights > 0).astype(F32), (weights < 0).astype(F32)
    rises = _mixed(is_high, axis, keeps) + _mixed(is_low, axis, negates) > 0
    falls = _mixed(is_low, axis, keeps) + _mixed(is_high, axis, negates) > 0
    finite = _mixed(core.select(is_finite(x), x, 0), axis, weights)
    return core.select(rises & falls, math.nan, core.select(rises, math.inf, core.select(falls, -math.inf, finite)))


def _resampled(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A matrix product would spread one NaN over its whole channel, so an image that has any takes a slower way."""
    x = images.astype(F32)

    def by(mix: Callable[[Tensor, int, Tensor], Tensor]) -> Callable[[], list[Tensor]]:
        return lambda: [mix(mix(x, 1, rows), 2, columns)]

    cast = x.producer("cast")
    if cast and cast.operands[0].type.dtype.is_integer:
        return by(_mixed)()[0]
    result: Tensor = core.branch(core.reduce(is_finite(x), "all"), by(_mixed), by(_mixed_with_care))[0]
    return result


@lowers("ResizeArea")
def resize_area(b: Builder, images: Tensor, size: Tensor, *, op: Op) -> Tensor:
    weights = []
    for _, sampling in _samplings(op, b, ranked(images, 4).shape[1:3], output_size(images, size)):
        steps, cells = b.iota(sampling.count).astype(F32), b.iota(sampling.extent).astype(F32)[:, None]
        ends = core.select(cells < sampling.extent - 1, cells + 1, math.inf)  # The last cell stands for all beyond it.
        overlap = core.minimum((steps + 1) * sampling.scale, ends) - core.maximum(steps * sampling.scale, cells)
        weights.append(core.maximum(overlap, 0) / sampling.scale)
    return _resampled(images, *weights)


def _lanczos(x: Tensor, radius: int) -> Tensor:
    angle = x * math.pi
    window = radius * core.sin(angle) * core.sin(angle / radius) / (angle * angle)
    return core.select(x > radius, 0, core.select(x <= 1e-3, 1, window))


def _mitchell(x: Tensor) -> Tensor:
    near, far = core.horner(x, [7 / 6, -2, 0, 8 / 9]), core.horner(x, [-7 / 18, 2, -10 / 3, 16 / 9])
    return core.select(x < 1, near, core.select(x < 2, far, 0))


_KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "lanczos1": functools.partial(_lanczos, radius=1),
    "lanczos3": functools.partial(_lanczos, radius=3),
    "lanczos5": functools.partial(_lanczos, radius=5),
    "gaussian": lambda x: core.select(x < 1.5, core.exp(-2 * x * x), 0),
    "box": lambda x: (x < 0.5).astype(F32) + core.equal(x, 0.5).astype(F32) * 0.5,
    "triangle": lambda x: core.maximum(1 - x, 0),
    "keyscubic": lambda x: core.select(x < 2, _cubic(x, -0.5), 0),
    "mitchellcubic": _mitchell,
}


def _filter_weights(extent: Dim, count: Dim, scale: Tensor, shift: Tensor, kernel: str, antialias: bool) -> Tensor:
    b, inverse = scale.builder, 1 / scale
    expect(kernel.lower() in _KERNELS, f"there is no kernel called {kernel!r}")
    b.check(scale > 0, "a scale must be positive, not {}", scale)
    centres = (b.iota(count).astype(F32) + 0.5) * inverse - inverse * shift
    distances = abs((b.iota(extent).astype(F32) + 0.5)[:, None] - centres)
    weights = _KERNELS[kernel.lower()](distances * (1 / core.maximum(inverse, 1)) if antialias else distances)
    total = core.reduce(weights, "sum", [0])
    return core.select((centres >= 0) & (centres <= extent) & (abs(total) > 1e-35), weights / total, 0)


@lowers("ScaleAndTranslate")
def scale_and_translate(
    b: Builder, images: Tensor, size: Tensor, scale: Tensor, shift: Tensor, *, kernel_type: str, antialias: bool
) -> Tensor:
    weights = (
        _filter_weights(images.shape[at + 1], count, scale[at], shift[at], kernel_type, antialias)
        for at, count in enumerate(output_size(images, size))
    )
    return _resampled(images, *weights)


@lowers("ScaleAndTranslateGrad")
def scale_and_translate_grad(
    b: Builder, gradient: Tensor, images: Tensor, scale: Tensor, shift: Tensor, *, kernel_type: str, antialias: bool
) -> Tensor:
    for at, extent in enumerate(ranked(images, 4).shape[1:3]):
        weights = _filter_weights(extent, gradient.shape[at + 1], scale[at], shift[at], kernel_type, antialias)
        gradient = _mixed(gradient, at + 1, core.transpose(weights, (1, 0)))
    return gradient
