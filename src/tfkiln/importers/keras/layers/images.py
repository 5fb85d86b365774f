"""Image preprocessing. The layers that augment images act only in training."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, defines
from tfkiln.importers.keras.graph import Operand, Size, Tensor, op
from tfkiln.importers.keras.ops import DataFormat
from tfkiln.ir.dtypes import F32, I32

Interpolation: TypeAlias = Literal[
    "nearest", "bilinear", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"
]

# In Keras 3, only these cast integer images to floats.
_CASTING = (
    "AugMix", "CutMix", "RandAugment", "RandomElasticTransform", "RandomErasing", "RandomFlip", "RandomGaussianBlur",
    "RandomPerspective", "RandomRotation", "RandomSharpness", "RandomShear", "RandomTranslation", "RandomZoom",
    "Solarization",
)  # fmt: skip
_OTHERS = (
    "Equalization", "MaxNumBoundingBoxes", "MixUp", "Mosaic", "RandomBrightness", "RandomColorDegeneration",
    "RandomColorJitter", "RandomContrast", "RandomGrayscale", "RandomHeight", "RandomHue", "RandomInvert",
    "RandomPosterization", "RandomSaturation", "RandomWidth",
)  # fmt: skip
_AUGMENTATION_OPTIONS = (
    "addition_factor", "all_ops", "alpha", "bins", "bounding_box_format", "brightness_factor", "chain_depth",
    "contrast_factor", "data_format", "factor", "fill_mode", "fill_value", "height_factor", "hue_factor",
    "interpolation", "kernel_size", "max_number", "mode", "num_chains", "num_ops", "offset", "saturation_factor",
    "scale", "sigma", "threshold_factor", "value_range", "width_factor", "x_factor", "y_factor",
)  # fmt: skip


@defines(*_CASTING, *_OTHERS, ignores=_AUGMENTATION_OPTIONS)
def augmentation(call: Call, x: Tensor) -> Tensor:
    call.refuse_training()
    return x.astype(call.dtype) if not call.is_keras_3 or call.layer.kind in _CASTING else x


def resize(x: Tensor, size: Sequence[Size], method: Interpolation, antialias: bool = False) -> Tensor:
    """As `tf.image.resize`: all but the nearest neighbour give float32."""
    if x.rank == 3:
        return ops.squeeze(resize(ops.expand_dims(x, 0), size, method, antialias), 0)
    if method == "nearest":
        return op("ResizeNearestNeighbor", x, list(size), half_pixel_centers=True)
    if method == "area":
        return op("ResizeArea", x, list(size))
    if method in ("bilinear", "bicubic") and not antialias:
        return op(f"Resize{method.title()}", x, list(size), half_pixel_centers=True)
    new, old = (x.graph.constant(list(sizes), I32).astype(F32) for sizes in (size, x.sizes[1:3]))
    kernel = {"bilinear": "triangle", "bicubic": "keyscubic"}.get(method, method)
    return op("ScaleAndTranslate", x, list(size), new / old, [0.0, 0.0], kernel_type=kernel, antialias=antialias)


def _middle(x: Tensor, height: Size, width: Size) -> Tensor:
    top, left = (x.size(-3) - height) // 2, (x.size(-2) - width) // 2
    return ops.index(x, ..., slice(top, top + height), slice(left, left + width), slice(None))


def _cropped_to_aspect(x: Tensor, height: int, width: int) -> Tensor:
    rows, columns = x.size(-3), x.size(-2)
    kept = [ops.smaller(rows, columns * height // width), ops.smaller(columns, rows * width // height)]
    return _middle(x, *(ops.larger(size, 1) for size in kept))


def _padded_to_aspect(x: Tensor, height: int, width: int, value: float) -> Tensor:
    rows, columns = x.size(-3), x.size(-2)
    for axis, size, wanted in ((-3, rows, columns * height // width), (-2, columns, rows * width // height)):
        margin = ops.larger(wanted - size, 0) // 2
        x = ops.pad_along(x, axis, margin, margin, value)
    return x


@defines("Resizing", ignores=["bounding_box_format"])
def resizing(
    call: Call,
    x: Tensor,
    *,
    height: int,
    width: int,
    interpolation: Interpolation,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: Literal["constant"] = "constant",
    fill_value: float = 0.0,
    antialias: bool = False,
    data_format: DataFormat = None,
) -> Tensor:
    dtype, x = x.dtype if call.is_keras_3 else call.dtype, ops.channels_last(x, data_format, -3)
    if crop_to_aspect_ratio:
        x = _cropped_to_aspect(x, height, width)
    elif pad_to_aspect_ratio:
        x = _padded_to_aspect(x, height, width, fill_value)
    y = resize(x, [height, width], interpolation, antialias)
    if dtype.is_integer and y.dtype != dtype:
        y = ops.clip(op("Round", y), dtype.lowest, dtype.highest)
    return ops.in_format(y.astype(dtype), data_format, -3)


@defines("ops.Resize")
def resize_function(
    call: Call,
    x: Tensor,
    *,
    size: Sequence[int],
    interpolation: Interpolation = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: Literal[False] = False,
    pad_to_aspect_ratio: Literal[False] = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: DataFormat = None,
) -> Tensor:
    return ops.in_format(resize(ops.channels_last(x, data_format, -3), size, interpolation, antialias), data_format, -3)


@defines("CenterCrop", ignores=["bounding_box_format"])
def center_crop(call: Call, x: Tensor, *, height: int, width: int, data_format: DataFormat = None) -> Tensor:
    """An image that is too small is cropped to the right proportions, and enlarged."""
    x = ops.channels_last(x.astype(call.dtype), data_format, -3)
    rows, columns = x.size(-3), x.size(-2)
    if isinstance(rows, int) and isinstance(columns, int):
        fits = rows >= height and columns >= width
        y = (
            _middle(x, height, width)
            if fits
            else resize(_cropped_to_aspect(x, height, width), [height, width], "bilinear")
        )
    else:
        spare = call.graph.constant([rows - height, columns - width])
        ops.check(spare >= 0, "an image of open size is smaller than its crop: fix its size with --shape")
        y = ops.reshape(_middle(x, height, width), [*x.sizes[:-3], height, width, x.size(-1)])
    return ops.in_format(y.astype(call.dtype), data_format, -3)


@defines("RandomCrop", ignores=["bounding_box_format"])
def random_crop(call: Call, x: Tensor, *, height: int, width: int, data_format: DataFormat = None) -> Tensor:
    call.refuse_training()
    size = ops.channels_last(x, data_format, -3).shape[-3:-1]
    if call.version >= (3, 12) or (call.is_keras_3 and size == [height, width]):
        return x
    if call.version >= (3, 6):
        raise UnsupportedError("what it does outside training differs among the versions of Keras from 3.6 to 3.11.")
    middle = _cropped_to_aspect(ops.channels_last(x.astype(call.dtype), data_format, -3), height, width)
    return ops.in_format(resize(middle, [height, width], "bilinear").astype(call.dtype), data_format, -3)


@defines("Rescaling", keeps_mask="in Keras 3")
def rescaling(call: Call, x: Tensor, *, scale: Operand, offset: Operand = 0.0) -> Tensor:
    factor = call.graph.constant(scale, call.dtype)
    if x.rank == 4 and factor.rank == 1 and factor.shape[0] != 1 and factor.shape[0] == x.shape[1] != x.shape[3]:
        factor = ops.along(factor, [1], 4)  # Keras goes by a setting that is not saved: the channels come first.
    return x.astype(call.dtype) * factor + offset


@defines("AutoContrast", ignores=["bounding_box_format", "data_format"])
def auto_contrast(call: Call, x: Tensor, *, value_range: Sequence[float]) -> Tensor:
    """A channel of one colour stays as it is."""
    x, (low, high) = x.astype(call.dtype), sorted(value_range)
    darkest, lightest = (ops.reduced(kind, x, [-3, -2], keepdims=True) for kind in ("Min", "Max"))
    stretched = ops.clip((x - darkest) / (lightest - darkest), 0.0, 1.0) * (high - low) + low
    return ops.where(lightest > darkest, stretched, x)
