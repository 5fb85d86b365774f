"""The ops that decode and encode images. Every decoder takes every format."""

import io
import struct
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError, import_extra
from tfkiln.ir import OPEN, Array, DType, Op, Shape
from tfkiln.ir.dtypes import U8, U16
from tfkiln.tf.host_ops.arrays import objects, require_rank
from tfkiln.tf.host_ops.images.gif import gif_frames
from tfkiln.tf.host_ops.images.jpeg import jpeg_pixels
from tfkiln.tf.host_ops.images.pillow import check_size, opened, pillow
from tfkiln.tf.host_ops.images.png import png_pixels
from tfkiln.tf.host_ops.registry import host_op, scalar

_JPEG, _PNG, _GIF, _BMP, _WEBP = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n", b"GIF8", b"BM", b"RIFF"
_DAMAGE = (OSError, SyntaxError, ValueError, IndexError, struct.error)


def _bmp_pixels(data: bytes, channels: int) -> Array:
    """TensorFlow reads the rows as they lie, and so takes an 8-bit index for a grey level."""
    (start,), (width, height, _, bits) = struct.unpack_from("<I", data, 10), struct.unpack_from("<iiHH", data, 18)
    if bits not in (8, 24, 32):
        raise InvalidError(f"a BMP must have 8, 24 or 32 bits a pixel, not {bits}")
    check_size(width, abs(height))
    stored = bits // 8
    row_bytes, channels = -(-stored * width // 4) * 4, channels or stored
    rows = np.frombuffer(data, np.uint8, row_bytes * abs(height), start).reshape(-1, row_bytes)
    pixels = rows[:: 1 if height < 0 else -1, : stored * width].reshape(-1, width, stored)
    colours = pixels.repeat(3, 2) if stored == 1 else pixels[..., 2::-1]
    alpha = pixels[..., 3:] if stored == 4 else np.full((*pixels.shape[:2], 1), 255, np.uint8)
    return np.concatenate([colours, alpha], 2)[..., :channels]


def _webp_frames(data: bytes, channels: int, only_first: bool) -> Array:
    image = opened(data, "WEBP")
    mode = "RGBA" if (channels or (4 if image.is_animated else len(image.getbands()))) == 4 else "RGB"
    check_size(1 if only_first else image.n_frames, *image.size)
    frames = [image] if only_first else import_extra("PIL.ImageSequence", "image").Iterator(image)
    return np.stack([np.asarray(frame.convert(mode)) for frame in frames])


def _as_dtype(pixels: Array, dtype: DType, is_png: bool) -> Array:
    """libpng widens a byte by repeating it. TensorFlow shifts those of the other formats."""
    if dtype == U8:
        return pixels
    if is_png and pixels.dtype == np.uint8:
        pixels = pixels * np.uint16(257)
    if dtype == U16:
        return pixels if is_png else pixels.astype(np.uint16) << 8
    return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)


def _image_shape(*_: Tensor, op: Op, channels: int = 0, expand_animations: bool = False) -> Shape | None:
    if op.kind in ("DecodeGif", "DecodeWebP"):
        return OPEN, OPEN, OPEN, channels or (3 if op.kind == "DecodeGif" else OPEN)
    return None if expand_animations else (OPEN, OPEN, channels or OPEN)


@host_op("DecodeImage", "DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeGif", "DecodeWebP", shapes=_image_shape)
def decode(contents: Array, *, op: Op, channels: int = 0, dtype: DType = U8, expand_animations: bool = False) -> Array:
    data, channels = contents.item(), 3 if op.kind == "DecodeGif" else channels
    has_frames = op.kind in ("DecodeGif", "DecodeWebP") or (expand_animations and data.startswith((_GIF, _WEBP)))
    try:
        frames = _frames(data, op, channels, dtype, only_first=not has_frames)
    except _DAMAGE as error:
        raise InvalidError(f"the image is damaged: {error}") from None
    if channels not in (0, frames.shape[-1]):
        raise InvalidError(f"this image cannot be decoded to {channels} channels")
    return _as_dtype(frames if has_frames else frames[0], dtype, data.startswith(_PNG))


def _frames(data: bytes, op: Op, channels: int, dtype: DType, only_first: bool) -> Array:
    if data.startswith(_JPEG):
        return jpeg_pixels(data, channels, op.attrs)[None]
    if data.startswith(_PNG):
        return png_pixels(data, channels, keeps_16_bits=dtype != U8)[None]
    if data.startswith(_BMP):
        return _bmp_pixels(data, channels)[None]
    if data.startswith(_GIF):
        return gif_frames(data, only_first)
    if data.startswith(_WEBP):
        return _webp_frames(data, channels, only_first)
    raise InvalidError("the string is not an image in one of JPEG, PNG, GIF, BMP and WebP")


@host_op("DecodeAndCropJpeg", shapes=_image_shape)
def decode_and_crop(contents: Array, window: Array, *, op: Op, channels: int) -> Array:
    try:
        return jpeg_pixels(contents.item(), channels, op.attrs, window.tolist())
    except _DAMAGE as error:
        raise InvalidError(f"the image is damaged: {error}") from None


@host_op("ExtractJpegShape", shapes=lambda _: (3,))
def jpeg_shape(contents: Array) -> tuple[int, ...]:
    image = opened(contents.item(), "JPEG")
    return image.height, image.width, len(image.getbands())


def _encoded(pixels: Array, format: str, **options: Any) -> bytes:
    require_rank(pixels, 3, "the image")
    try:
        image = pillow().fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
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
