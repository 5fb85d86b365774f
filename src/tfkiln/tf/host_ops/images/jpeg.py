"""JPEG pixels that equal TensorFlow's.

TensorFlow has libjpeg use its fast inverse DCT and smooth the chroma. simplejpeg does so for a whole, sound image.
Windows and damaged files go through Pillow, which offers the fast DCT only without the smoothing, so that is done here
with libjpeg's integer arithmetic.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError, import_extra
from tfkiln.ir import Array
from tfkiln.tf.host_ops.images.pillow import check_size, opened

_ONE_HALF = 1 << 15
_END_OF_IMAGE = b"\xff\xd9"
_SMOOTHED = ((2, 2), (2, 1), (1, 2))


def jpeg_pixels(data: bytes, channels: int, attrs: Mapping[str, Any], window: Sequence[int] | None = None) -> Array:
    """`attrs` are the decoding op's. `window` is a top, a left, a height and a width."""
    is_fast, is_fancy = attrs.get("dct_method") != "INTEGER_ACCURATE", attrs.get("fancy_upscaling", True)
    ratio = attrs.get("ratio", 1)
    if window is None and ratio == 1 and channels in (0, 3):
        with suppress(ValueError):  # simplejpeg refuses flaws that TensorFlow lets pass.
            simplejpeg = import_extra("simplejpeg", "image")
            rows, columns, colours, _ = simplejpeg.decode_jpeg_header(data)
            check_size(rows, columns)
            if colours in ("YCbCr", "RGB"):
                return np.asarray(simplejpeg.decode_jpeg(data, fastdct=is_fast, fastupsample=not is_fancy))
    data += _END_OF_IMAGE if attrs.get("try_recover_truncated") else b""
    image = opened(data, "JPEG")
    channels = channels or min(len(image.getbands()), 3)
    if channels not in (1, 3) or (channels, image.mode) == (1, "CMYK"):
        raise InvalidError(f"this JPEG cannot be decoded to {channels} channels")
    rows, columns = -(-image.height // ratio), -(-image.width // ratio)
    top, left, height, width = window or (0, 0, rows, columns)
    if min(top, left) < 0 or min(height, width) <= 0 or top + height > rows or left + width > columns:
        raise InvalidError(f"the window {window} is not inside the image")
    steps = _chroma_steps(image, ratio) if channels == 3 else (1, 1)
    if steps in _SMOOTHED and (is_fast == is_fancy if window is None else is_fancy or not is_fast):
        pixels = _with_own_upsampling(data, ratio, is_fast, is_fancy, steps, range(left, left + width))
    else:
        pixels = _by_libjpeg(data, ratio, is_fast, channels)[:, left : left + width]
    return pixels[top : top + height]


def _decoded(data: bytes, mode: str | None, ratio: int, is_fast: bool) -> Any:
    image = opened(data, "JPEG")
    size = tuple(-(-side // ratio) for side in image.size)
    image.draft(mode, [max(side // ratio, 1) for side in image.size])
    if image.size != size:
        raise UnsupportedError(f"this JPEG is too small to shrink by {ratio}.", "Decode it whole, and resize it.")
    image.decoderconfig = ratio, int(is_fast)
    return image


def _by_libjpeg(data: bytes, ratio: int, is_fast: bool, channels: int) -> Array:
    image = _decoded(data, "L" if channels == 1 else None, ratio, is_fast)
    if image.mode != "CMYK":
        return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))
    inks = np.asarray(image).astype(np.uint16)  # Pillow inverts them, as a file with Adobe's marker needs.
    light = 255 - inks if "adobe" in image.info else inks
    return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)


def _with_own_upsampling(
    data: bytes, ratio: int, is_fast: bool, is_fancy: bool, steps: tuple[int, int], columns: range
) -> Array:
    """libjpeg decodes a window from the edge of a block, and smooths as if the image ended where that span does."""
    (across, down), planes = steps, np.asarray(_decoded(data, "YCbCr", ratio, is_fast)).transpose(2, 0, 1)
    if is_fast:
        chroma = planes[1:, ::down, ::across]
    elif steps == (2, 2):  # At half the size, the chroma needs no upsampling.
        chroma = np.asarray(_decoded(data, "YCbCr", 2, is_fast)).transpose(2, 0, 1)[1:]
    elif is_fancy:
        return _by_libjpeg(data, ratio, is_fast, 3)[:, columns.start : columns.stop]
    else:
        raise UnsupportedError(
            "the accurate DCT needs fancy upscaling for a JPEG with this subsampling.", "Leave out one of the options."
        )
    start = columns.start - columns.start % (8 * across // ratio)
    luma, chroma = planes[0, :, start : columns.stop], chroma[..., start // across : -(-columns.stop // across)]
    is_wide_enough = across == 1 or chroma.shape[2] > 2
    chroma = (
        _smoothed(chroma, across, down) if is_fancy and is_wide_enough else chroma.repeat(down, 1).repeat(across, 2)
    )
    blue, red = chroma[:, : luma.shape[0], : luma.shape[1]].astype(np.int32) - 128
    offsets = np.array([91881 * red, -22554 * blue - 46802 * red, 116130 * blue]) + _ONE_HALF >> 16
    pixels: Array = (luma + offsets).clip(0, 255).astype(np.uint8).transpose(1, 2, 0)
    return pixels[:, columns.start - start :]


def _chroma_steps(image: Any, ratio: int) -> tuple[int, int]:
    """How many pixels, across and down, share a chroma sample."""
    if image.mode != "RGB" or ratio == 8:
        return 1, 1
    (_, across, down, _), (_, chroma_across, chroma_down, _) = image.layer[:2]
    steps = across // chroma_across, down // chroma_down
    return (1, 1) if steps == (2, 2) and ratio > 1 else steps


def _doubled(samples: Array) -> Array:
    """Twice the rows in each plane, each three parts its own sample and one part the nearer neighbour."""
    padded = np.concatenate([samples[:, :1], samples, samples[:, -1:]], 1)
    rows = (3 * samples).repeat(2, 1)
    rows[:, ::2] += padded[:, :-2]
    rows[:, 1::2] += padded[:, 2:]
    return rows


def _smoothed(chroma: Array, across: int, down: int) -> Array:
    samples = chroma.astype(np.int16)
    samples = _doubled(samples) if down == 2 else samples
    samples = _doubled(samples.mT) if across == 2 else samples
    # The rounding alternates, so that it favours neither direction.
    even, odd, bits = (8, 7, 4) if across == down else (1, 2, 2)
    samples[:, ::2] += even
    samples[:, 1::2] += odd
    return (samples.mT if across == 2 else samples) >> bits
