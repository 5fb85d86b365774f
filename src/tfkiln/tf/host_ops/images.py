"""Images, by Pillow. As in TensorFlow, every decoder takes every format."""

import io
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError, UnsupportedError, import_extra
from tfkiln.ir import OPEN, Array, DType, Op, Shape
from tfkiln.ir.dtypes import U8, U16
from tfkiln.tf.host_ops.arrays import objects, require_rank
from tfkiln.tf.host_ops.jpeg import jpeg_pixels
from tfkiln.tf.host_ops.registry import host_op, scalar

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_PNG_BIT_DEPTH_AT = 24
_PNG_GREY_WEIGHTS = np.array([9797, 19234, 3737])  # libpng's, out of 2 ** 15.


def _pillow() -> Any:
    return import_extra("PIL.Image", "image")


def _opened(contents: Array) -> Any:
    pillow = _pillow()
    try:
        return pillow.open(io.BytesIO(contents.item()), formats=_FORMATS)
    except (OSError, pillow.DecompressionBombError):
        raise InvalidError(f"the string is not an image of sane size in one of {', '.join(_FORMATS)}") from None


def _natural_channels(image: Any) -> int:
    colours = 1 if _pillow().getmodebase(image.mode) == "L" and image.mode != "P" else 3
    has_alpha = image.format != "GIF" and image.has_transparency_data
    return colours + 1 if has_alpha else colours


def _pixels(image: Any, channels: int) -> Array:
    if image.mode == "I;16":
        grey = np.asarray(image)[..., None].repeat(1 if channels < 3 else 3, 2)
        return grey if channels % 2 else np.dstack([grey, np.full(grey.shape[:2], 0xFFFF, np.uint16)])
    if channels > 2 or _natural_channels(image) <= 2 or image.format != "PNG":
        return np.atleast_3d(np.asarray(image.convert(_MODES[channels])))
    colour = np.asarray(image.convert("RGBA"))
    return np.dstack([colour[..., :3] @ _PNG_GREY_WEIGHTS >> 15, colour[..., 3]])[..., :channels].astype(np.uint8)


def _as_dtype(pixels: Array, dtype: DType) -> Array:
    if dtype == U8:
        return pixels if pixels.dtype == np.uint8 else pixels >> 8
    wide = pixels * np.uint16(257) if pixels.dtype == np.uint8 else pixels
    return wide if dtype == U16 else wide * np.float32(1 / 0xFFFF)


def _image_shape(*_: Tensor, op: Op, channels: int = 0, expand_animations: bool = False) -> Shape | None:
    if op.kind in ("DecodeGif", "DecodeWebP"):
        return OPEN, OPEN, OPEN, channels or (3 if op.kind == "DecodeGif" else OPEN)
    return None if expand_animations else (OPEN, OPEN, channels or OPEN)


@host_op("DecodeImage", "DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeGif", "DecodeWebP", shapes=_image_shape)
def decode(contents: Array, *, op: Op, channels: int = 0, dtype: DType = U8, expand_animations: bool = False) -> Array:
    try:
        return _as_dtype(_decode(contents, op, channels, dtype, expand_animations), dtype)
    except (OSError, SyntaxError) as error:
        raise InvalidError(f"the image is damaged: {error}") from None


def _decode(contents: Array, op: Op, channels: int, dtype: DType, expand_animations: bool) -> Array:
    image = _opened(contents)
    channels = channels or _natural_channels(image)
    if image.format == "JPEG":
        return jpeg_pixels(image, channels, op.attrs)
    if dtype != U8 and image.format == "PNG" and image.mode != "I;16" and contents.item()[_PNG_BIT_DEPTH_AT] == 16:
        raise UnsupportedError("Pillow reads only 8 bits of a 16-bit colour PNG.", "Feed the pixels instead.")
    if op.kind not in ("DecodeGif", "DecodeWebP") and not (expand_animations and image.format in ("GIF", "WEBP")):
        return _pixels(image, channels)
    frames = import_extra("PIL.ImageSequence", "image").Iterator(image)
    return np.stack([_pixels(frame, channels) for frame in frames])


@host_op("DecodeAndCropJpeg", shapes=_image_shape)
def decode_and_crop(contents: Array, window: Array, *, op: Op, channels: int) -> Array:
    top, left, height, width = window.tolist()
    crop = decode(contents, op=op, channels=channels)[top : top + height, left : left + width]
    if min(top, left) < 0 or not crop.size or crop.shape[:2] != (height, width):
        raise InvalidError(f"the window {window.tolist()} is not inside the image")
    return crop


@host_op("ExtractJpegShape", shapes=lambda _: (3,))
def jpeg_shape(contents: Array) -> tuple[int, ...]:
    image = _opened(contents)
    return image.height, image.width, len(image.getbands())


def _encoded(pixels: Array, format: str, **options: Any) -> bytes:
    require_rank(pixels, 3, "the image")
    try:
        image = _pillow().fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.save(file := io.BytesIO(), format, **options)
    except (TypeError, OSError):
        raise InvalidError(f"cannot write {pixels.dtype} pixels of shape {list(pixels.shape)} as {format}") from None
    return file.getvalue()


@host_op("EncodePng", shapes=lambda pixels: pixels.shape[:-3])
def encode_png(pixels: Array, *, compression: int) -> Array:
    images = pixels.reshape(-1, *pixels.shape[-3:])
    return np.reshape(
        objects(_encoded(image, "PNG", compress_level=compression) for image in images), pixels.shape[:-3]
    )


@host_op("EncodeJpeg", shapes=scalar)
def encode_jpeg(
    pixels: Array, *, quality: int, progressive: bool, optimize_size: bool, chroma_downsampling: bool
) -> bytes:
    subsampling = "4:2:0" if chroma_downsampling else "4:4:4"
    return _encoded(
        pixels, "JPEG", quality=quality, progressive=progressive, optimize=optimize_size, subsampling=subsampling
    )


@host_op("EncodeJpegVariableQuality", shapes=scalar)
def encode_jpeg_at_quality(pixels: Array, quality: Array) -> bytes:
    return _encoded(pixels, "JPEG", quality=int(quality))
