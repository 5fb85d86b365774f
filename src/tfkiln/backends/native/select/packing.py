"""Lays weights out as `kernels/weights.h` reads them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from tfkiln.ir import Array

PANEL = 16
WIDEST_TILE = 2 * PANEL  # In columns, on any target.
_CACHE_LINE = 64
_SMALLEST_TO_NARROW = 2**16  # Fewer weights than this stay in the cache, where widening them would only cost time.


@dataclass(frozen=True)
class Packed:
    panels: Array
    """A row for each panel."""
    format: str
    depth: int
    block: int


def whole_panels(columns: int) -> int:
    return columns + -columns % PANEL


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """NumPy aligns to 16 bytes, which would leave every row of a panel in two cache lines."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.zeros(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size].view(dtype).reshape(shape)


def aligned(array: Array) -> Array:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def in_panels(matrices: Array) -> Array:
    """(..., depth, columns) -> (..., panels, depth, 16), with zeros past the last column."""
    *stack, depth, columns = matrices.shape
    whole, rest = divmod(columns, PANEL)
    packed = aligned_zeros((*stack, whole + bool(rest), depth, PANEL), matrices.dtype)
    packed[..., :whole, :, :] = matrices[..., : whole * PANEL].reshape(*stack, depth, whole, PANEL).swapaxes(-2, -3)
    if rest:
        packed[..., whole, :, :rest] = matrices[..., whole * PANEL :]
    return packed


def pack(matrices: Array, format: str = "KILN_FLOAT32") -> Packed:
    depth = matrices.shape[-2]
    return Packed(in_panels(matrices).reshape(-1, depth * PANEL), format, depth, depth)


def pack_narrowly(matrices: Array) -> Packed:
    """In half the bytes if that loses nothing, as for a model that was trained in half precision."""
    if matrices.dtype == np.float16:
        return pack(matrices.view(np.uint16), "KILN_FLOAT16")
    bits = matrices.view(np.uint32)
    if matrices.size < _SMALLEST_TO_NARROW or np.any(bits[..., 0, :] & 0x1FFF):  # One row is enough to rule most out.
        return pack(matrices)
    if not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF:
        return pack((bits >> 16).astype(np.uint16), "KILN_BFLOAT16")
    with np.errstate(over="ignore", invalid="ignore"):
        halves = matrices.astype(np.float16)
    fits = np.array_equal(halves, matrices) and np.isfinite(matrices).all()
    return pack(halves.view(np.uint16), "KILN_FLOAT16") if fits else pack(matrices)


def headed(heads: Array, rows: Array, blocks: int) -> Array:
    """The bytes of each block of each panel, after those of its head."""
    heads = heads.view(np.int8).reshape(math.prod(heads.shape[:-2]), blocks, -1)
    rows = rows.view(np.int8).reshape(len(heads), blocks, -1)
    panels = aligned_zeros((len(heads), blocks, heads.shape[2] + rows.shape[2]), np.int8)
    return np.concatenate([heads, rows], 2, out=panels).reshape(len(heads), -1)


def pack_int8(values: Array, scales: Array) -> Packed:
    """`values` is (..., depth, columns), and `scales` has a row for each block of its rows."""
    depth, blocks = values.shape[-2], scales.shape[-2]
    return Packed(headed(in_panels(scales), in_panels(values), blocks), "KILN_INT8", depth, depth // blocks)


def pack_int4(values: Array, scales: Array) -> Packed:
    paired = pack_int8(values[..., ::2, :] & 15 | values[..., 1::2, :] << 4, scales)
    return Packed(paired.panels, "KILN_INT4", 2 * paired.depth, 2 * paired.block)
