"""PNG pixels that equal libpng's, with the transformations that TensorFlow asks it for."""

import struct
import zlib
from collections import defaultdict

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.ir import Array
from tfkiln.tf.host_ops.images.pillow import check_size, pillow

_SIGNATURE_BYTES = 8
_GREY, _RGB, _PALETTE, _GREY_ALPHA, _RGBA = 0, 2, 3, 4, 6
_SAMPLES = {_GREY: 1, _RGB: 3, _PALETTE: 1, _GREY_ALPHA: 2, _RGBA: 4}
_DEPTHS = {_GREY: (1, 2, 4, 8, 16), _PALETTE: (1, 2, 4, 8)}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_GREY_WEIGHTS = np.array([9797, 19234, 3737])  # Out of 2 ** 15.
_GAMMA_UNIT, _SRGB_GAMMA = 100_000, 45455


def png_pixels(data: bytes, channels: int, keeps_16_bits: bool) -> Array:
    """uint8, or uint16 if the file has 16 bits and they are kept."""
    chunks = _chunks(data)
    width, height, depth, colour, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    if colour not in _SAMPLES or depth not in _DEPTHS.get(colour, (8, 16)):
        raise InvalidError(f"the image is damaged: no PNG has colour type {colour} with {depth} bits")
    check_size(width, height)
    samples = _samples(chunks[b"IDAT"], (width, height), _SAMPLES[colour], depth, interlaced)
    colours, alpha = _colours_and_alpha(samples, colour, depth, chunks)
    channels = channels or (3 + (alpha is not None) if colour == _PALETTE else _SAMPLES[colour])
    if channels < 3 and colours.shape[2] == 3:
        colours = _grey(colours, _gamma(chunks), table_bits=16 if keeps_16_bits else 11)
    parts = [colours.repeat(3, 2) if channels > 2 and colours.shape[2] == 1 else colours]
    if channels % 2 == 0:
        # TensorFlow takes the opaque value from the file's depth, even where that is under 8 bits.
        parts.append(np.full((height, width, 1), (1 << depth) - 1, colours.dtype) if alpha is None else alpha)
    pixels = np.concatenate(parts, 2)
    return (pixels >> 8).astype(np.uint8) if depth == 16 and not keeps_16_bits else pixels


def _chunks(data: bytes) -> dict[bytes, bytes]:
    """An optional chunk counts only if it is intact and comes before the pixels."""
    found, at = defaultdict[bytes, list[bytes]](list), _SIGNATURE_BYTES
    while b"IEND" not in found:
        size, name = struct.unpack_from(">I4s", data, at)
        end = at + 8 + size
        is_intact = struct.unpack_from(">I", data, end) == (zlib.crc32(data[at + 4 : end]),)
        if name[:1].isupper() and not is_intact:
            raise InvalidError(f"the image is damaged: its {name.decode(errors='replace')} chunk fails its checksum")
        if name[:1].isupper() or (is_intact and b"IDAT" not in found and name not in found):
            found[name].append(data[at + 8 : end])
        at = end + 4
    return defaultdict(bytes, {name: b"".join(parts) for name, parts in found.items()})


def _samples(compressed: bytes, size: tuple[int, int], count: int, depth: int, interlaced: int) -> Array:
    """As the file has them. Pillow's modes have 8 bits, so wider samples are read as their bytes."""

    def read(mode: str, layout: str) -> Array:
        return np.atleast_3d(np.asarray(pillow().frombytes(mode, size, compressed, "zip", layout, interlaced)))

    if depth < 8:
        return read("P", f"P;{depth}")
    if depth == 8:
        return read(_MODES[count], _MODES[count])
    if count <= 2:
        return read(_MODES[2 * count], _MODES[2 * count]).view(">u2").astype(np.uint16)
    high, low = (read(_MODES[count], f"{_MODES[count]};16{order}").astype(np.uint16) for order in "BL")
    return high << 8 | low


def _colours_and_alpha(
    samples: Array, colour: int, depth: int, chunks: dict[bytes, bytes]
) -> tuple[Array, Array | None]:
    transparency = chunks[b"tRNS"]
    if colour == _PALETTE:
        if not chunks[b"PLTE"]:
            raise InvalidError("the image is damaged: it lacks its palette")
        palette = np.frombuffer(chunks[b"PLTE"].ljust(3 * 256, b"\0"), np.uint8).reshape(-1, 3)
        alphas = np.frombuffer(transparency.ljust(256, b"\xff"), np.uint8)
        return palette[samples[..., 0]], alphas[samples] if transparency else None
    if colour in (_GREY_ALPHA, _RGBA):
        return samples[..., :-1], samples[..., -1:]
    alpha, highest = None, np.iinfo(samples.dtype).max
    if len(transparency) == 2 * samples.shape[2]:
        key = np.frombuffer(transparency, ">u2") & (1 << depth) - 1
        alpha = ((samples != key).any(2, keepdims=True) * highest).astype(samples.dtype)
    return samples * samples.dtype.type(highest // ((1 << depth) - 1)), alpha


def _gamma(chunks: dict[bytes, bytes]) -> int:
    stated = int.from_bytes(chunks[b"gAMA"]) if len(chunks[b"gAMA"]) == 4 else 0
    return _SRGB_GAMMA if chunks[b"sRGB"] else stated or _GAMMA_UNIT


def _grey(colours: Array, gamma: int, table_bits: int) -> Array:
    """A file that states a gamma is mixed in linear light, through tables."""
    is_wide, inverse = colours.dtype == np.uint16, round(_GAMMA_UNIT**2 / gamma)
    if all(abs(each - _GAMMA_UNIT) <= _GAMMA_UNIT // 20 for each in (gamma, inverse)):
        return np.asarray((colours @ _GREY_WEIGHTS + (is_wide << 14)) >> 15, colours.dtype)[..., None]
    bits, highest = table_bits if is_wide else 8, np.iinfo(colours.dtype).max
    shift, steps = 8 * colours.itemsize - bits, np.linspace(0, 1, 1 << bits)
    to_linear, from_linear = (
        np.floor(highest * steps ** (power / _GAMMA_UNIT) + 0.5).astype(np.int64)
        for power in (inverse, round(_GAMMA_UNIT**2 / inverse))
    )
    mixed = from_linear[(to_linear[colours >> shift] @ _GREY_WEIGHTS + (1 << 14)) >> 15 >> shift]
    is_grey, level = (colours == colours[..., :1]).all(2), colours[..., 0]
    if shift:  # A grey pixel goes through a table too, which rounds it to 8 bits.
        bounds = ((np.arange(255) * 257 + 128) * ((1 << bits) - 1) + 32768) // 65535 + 1
        level = bounds.searchsorted(level >> shift, "right") * 257
    return np.where(is_grey, level, mixed).astype(colours.dtype)[..., None]
