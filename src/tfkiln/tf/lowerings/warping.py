"""Ops that sample images at positions which data gives."""

import functools
from collections.abc import Callable, Iterator

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.rounding import round_half_away, unfused
from tfkiln.ir import Dim, DType, Shape
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32, I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import is_finite, truncated
from tfkiln.tf.lowerings.operands import check_indices, expect, ranked, scalar
from tfkiln.tf.lowerings.resizing import output_size
from tfkiln.tf.lowerings.scattering import scatter_rows


def _pixel_numbers(shape: Shape, image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The flat index of each pixel within the whole batch. `y` and `x` are floats that hold integers."""
    rows, columns = (core.clamp(at, 0, size - 1).astype(I32) for at, size in ((y, shape[1]), (x, shape[2])))
    return (image[:, None, None] * shape[1] + rows) * shape[2] + columns


def _pixels(images: Tensor, image: Tensor, y: Tensor, x: Tensor) -> Tensor:
    flat = core.reshape(images, (product(images.shape[:3]), images.shape[3]))
    return core.gather(flat, _pixel_numbers(images.shape, image, y, x))


def _inside(shape: Shape, y: Tensor, x: Tensor) -> Tensor:
    return ((y >= 0) & (y <= shape[1] - 1) & ((x >= 0) & (x <= shape[2] - 1)))[..., None]


def _bilinear(
    read: Callable[[Tensor, Tensor], Tensor], y: Tensor, x: Tensor, after: Callable[[Tensor], Tensor]
) -> Tensor:
    def blend(at: Tensor, sample: Callable[[Tensor], Tensor]) -> Tensor:
        low, high = sample(core.floor(at)), sample(after(at))
        return low + (high - low) * (at - core.floor(at)).astype(low.dtype)[..., None]

    return blend(y, lambda row: blend(x, functools.partial(read, row)))


def _crop_grid(shape: Shape, boxes: Tensor, image: Tensor, size: Shape) -> tuple[Tensor, Tensor]:
    """The rows and the columns that each crop samples, ready to broadcast to (boxes, height, width)."""
    b = boxes.builder
    boxes = core.conform(boxes, (*ranked(image, 1, "the list of images").shape, 4), "the list of boxes")
    b.check(is_finite(boxes), "a box is not finite")
    check_indices(image, shape[0], "a box's image")

    def along(axis: int) -> Tensor:
        first, last, count = boxes[:, axis, None], boxes[:, axis + 2, None], b.tensor(size[axis], F32)
        reach = shape[axis + 1] - 1
        span = (last - first) * reach
        # The divisor is count - 1. Were it a constant, XLA would multiply by its inverse, and miss the image's edge.
        step = span / core.maximum(count - 1, core.minimum(span, 1))
        spaced = unfused(first * reach) + unfused(b.iota(size[axis]).astype(F32) * step)
        return core.select(count > 1, spaced, (first + last) * 0.5 * reach)

    return along(0)[:, :, None], along(1)[:, None]


@lowers("CropAndResize")
def crop_and_resize(
    b: Builder, images: Tensor, boxes: Tensor, image: Tensor, size: Tensor, *, method: str, extrapolation_value: float
) -> Tensor:
    image = core.conform(image, boxes.shape[:1], "the list of images")
    y, x = _crop_grid(images.shape, boxes, image, output_size(images, size))

    def read(row: Tensor, column: Tensor) -> Tensor:
        return _pixels(images, image, row, column).astype(F32)

    crops = read(round_half_away(y), round_half_away(x)) if method == "nearest" else _bilinear(read, y, x, core.ceil)
    return core.select(_inside(images.shape, y, x), crops, extrapolation_value)


def _shares(at: Tensor, method: str) -> Iterator[tuple[Tensor, Tensor]]:
    fraction = at - core.floor(at)
    if method == "nearest":
        yield round_half_away(at), at.builder.full(at.shape, 1, F32)
    else:
        yield from ((core.floor(at), 1 - fraction), (core.ceil(at), fraction))


@lowers("CropAndResizeGradImage")
def crop_image_grad(
    b: Builder, gradient: Tensor, boxes: Tensor, image: Tensor, image_size: Tensor, *, T: DType, method: str
) -> Tensor:
    shape = b.dims(core.conform(image_size, [4], "the images' shape"))
    image = core.conform(image, ranked(gradient, 4, "the gradient").shape[:1], "the list of images")
    y, x = _crop_grid(shape, boxes, image, gradient.shape[1:3])
    gradient = core.select(_inside(shape, y, x), gradient, 0)
    total = b.zeros((product(shape[:3]), shape[3]), F32)
    for row, row_share in _shares(y, method):
        for column, column_share in _shares(x, method):
            update = gradient * (row_share * column_share)[..., None]
            total = scatter_rows(total, _pixel_numbers(shape, image, row, column), update, "add")
    return core.reshape(total, shape).astype(T)


@lowers("CropAndResizeGradBoxes")
def crop_boxes_grad(b: Builder, gradient: Tensor, images: Tensor, boxes: Tensor, image: Tensor) -> Tensor:
    image = core.conform(image, ranked(gradient, 4, "the gradient").shape[:1], "the list of images")
    y, x = _crop_grid(images.shape, boxes, image, gradient.shape[1:3])
    gradient = core.select(_inside(images.shape, y, x), gradient, 0)
    (top_left, top_right), (bottom_left, bottom_right) = (
        [_pixels(images, image, row, column).astype(F32) for column in (core.floor(x), core.ceil(x))]
        for row in (core.floor(y), core.ceil(y))
    )
    down, right = ((at - core.floor(at))[..., None] for at in (y, x))
    slopes = (
        (1 - right) * (bottom_left - top_left) + right * (bottom_right - top_right),
        (1 - down) * (top_right - top_left) + down * (bottom_right - bottom_left),
    )
    firsts, lasts = [], []
    for axis, slope in enumerate(slopes, 1):
        pulls = core.reduce(gradient * slope, "sum", (3 - axis, 3)) * (images.shape[axis] - 1)
        count = b.tensor(gradient.shape[axis], F32)
        progress = core.select(count > 1, b.iota(gradient.shape[axis]).astype(F32) / (count - 1), 0.5)
        firsts.append(core.reduce(pulls * (1 - progress), "sum", [1]))
        lasts.append(core.reduce(pulls * progress, "sum", [1]))
    return core.stack(firsts + lasts, 1)


def _folded_in(at: Tensor, size: Dim, fill_mode: str) -> Tensor:
    """A coordinate outside the image, brought inside as the fill mode says."""
    if fill_mode == "CONSTANT":
        return at
    if fill_mode == "REFLECT":
        period = 2 * size
        below = core.select(at < -period, at + period * truncated(-at / period), at)
        below = core.select(below < -size, below + period, -below - 1)
        above = at - period * truncated(at / period)
        above = core.select(above >= size, period - above - 1, above)
        at = core.select(at < 0, below, core.select(at > size - 1, above, at))
    elif fill_mode == "WRAP":
        periods = truncated(at / core.maximum(at.builder.tensor(size - 1, F32), 1))
        at = core.select(at < 0, at + size * (1 - periods), core.select(at > size - 1, at - size * periods, at))
    return core.clamp(at, 0, size - 1)


@lowers("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def projective_transform(
    b: Builder,
    images: Tensor,
    transforms: Tensor,
    size: Tensor,
    fill_value: Tensor | None = None,
    *,
    interpolation: str,
    fill_mode: str,
) -> Tensor:
    height, width = output_size(images, size)
    expect(fill_mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST"), f"there is no fill mode {fill_mode!r}")
    transforms = core.conform(transforms, (*transforms.shape[:1], 8), "the list of transforms")
    terms = core.broadcast_to(transforms, (images.shape[0], 8))[:, :, None, None]
    rows, columns = b.iota(height).astype(F32)[:, None], b.iota(width).astype(F32)
    x, y, depth = (unfused(terms[:, at] * columns) + unfused(terms[:, at + 1] * rows) for at in (0, 3, 6))
    depth = depth + 1
    x, y = (x + terms[:, 2]) / depth, (y + terms[:, 5]) / depth
    y, x = _folded_in(y, images.shape[1], fill_mode), _folded_in(x, images.shape[2], fill_mode)
    fill = scalar(fill_value).astype(images.dtype) if fill_value else b.zeros((), images.dtype)

    def read(row: Tensor, column: Tensor) -> Tensor:
        pixels = _pixels(images, b.iota(images.shape[0]), row, column)
        return core.select(_inside(images.shape, row, column), pixels, fill)

    if interpolation == "NEAREST":
        warped = read(round_half_away(y), round_half_away(x))
    else:
        warped = _bilinear(lambda *at: read(*at).astype(F32), y, x, lambda at: core.floor(at) + 1).astype(images.dtype)
    return core.select(core.equal(depth, 0)[..., None], fill, warped)
