"""Composites for narrow weights and integer activations. With no `evaluate`, they are not folded away."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import clamp, floor, round_even, select
from tfkiln.core.layout import reshape
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Array, DType, Op, TensorType, Value
from tfkiln.ir.dtypes import F32, I8, I16, I64, U8, dtype_named

LEVEL_TYPES = (I8, U8, I16)

_INT16_HEADROOM = 2
"""Sixteen bits can spare one for values beyond those that calibration saw."""

_NEARLY_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
"""Adding a half itself would carry the float just below it up to 1."""

_LITERT_LANES = 8


@dataclass(frozen=True)
class Grid:
    """The integer q, which is called a level, stands for (q - zero_point) * scale."""

    scale: float
    zero_point: int
    dtype: DType = I8

    @staticmethod
    def covering(low: float, high: float, dtype: DType = I8) -> "Grid":
        """Zero is always on the grid, so that padding is exact. An int16 grid is symmetric, as its kernels require."""
        low, high = min(low, 0.0), max(high, 0.0)
        if dtype == I16:
            return Grid(float(np.float32(max(_INT16_HEADROOM * max(-low, high) / I16.highest, 1e-14))), 0, I16)
        scale = float(np.float32(max((high - low) / 255, 1e-12)))
        return Grid(scale, round(dtype.lowest - low / scale), dtype)

    @staticmethod
    def of(op: Op) -> "Grid":
        """The grid of an op that quantises or dequantises."""
        levels = op.operands[0] if op.kind in ("dequantise", "dequantize") else op.result
        return Grid(op.attrs["scale"], op.attrs["zero_point"], dtype_named(levels.type.dtype.name))

    @property
    def limits(self) -> tuple[float, float]:
        low, high = self.reals(np.array([self.dtype.lowest, self.dtype.highest])).tolist()
        return low, high

    def recast(self, dtype: DType) -> "Grid":
        """A grid of another type over the same range. Between int8 and uint8, it holds the very same numbers."""
        if dtype.bits == self.dtype.bits:
            return Grid(self.scale, int(self.zero_point + dtype.lowest - self.dtype.lowest), dtype)
        return Grid.covering(*self.limits, dtype)

    def levels(self, x: Array) -> Array:
        levels = np.clip(np.rint(x / self.scale) + self.zero_point, self.dtype.lowest, self.dtype.highest)
        return np.asarray(levels, self.dtype.numpy)

    def reals(self, q: Array) -> Array:
        return np.asarray((q.astype(np.float32) - self.zero_point) * self.scale)


def _away_from_zero(x: Tensor, half: float = _NEARLY_HALF) -> Tensor:
    magnitude = floor(abs(x) + half)
    return select(x < 0, -magnitude, magnitude)


def _round_in_vectors(x: Tensor, grid: Grid) -> Tensor:
    """Ties go to even in whole vectors, and away from zero in the few elements that are left over."""
    steps, is_in_vector = x / grid.scale, x.builder.iota(x.size) < x.size - x.size % _LITERT_LANES
    return select(reshape(is_in_vector, x.shape), round_even(steps), _away_from_zero(steps)) + grid.zero_point


def _round_mean(x: Tensor, grid: Grid) -> Tensor:
    """A mean of levels is often halfway between two, and float32 may put it just short of that."""
    return _away_from_zero(x / grid.scale + grid.zero_point, 0.5 + 2.0 ** (-6 if grid.dtype == I16 else -11))


def _round_in_fixed_point(x: Tensor, grid: Grid, step: float) -> Tensor:
    """For multiples of `step`: by a 31-bit fraction with ties up, then by a power of two with ties away from zero."""
    fraction, exponent = math.frexp(step / grid.scale)
    factor = round(fraction * 2**31) << min(max(exponent, 0), 15)
    high = (round_even(x / step).astype(I64) * factor + 2**30) >> 31
    return _away_from_zero(high.astype(F32) * 2.0 ** min(exponent, 0)) + grid.zero_point


_ROUNDINGS: dict[str, Callable[..., Tensor]] = {
    "even": lambda x, grid: round_even(x / grid.scale) + grid.zero_point,
    "away": lambda x, grid: _away_from_zero(x / grid.scale) + grid.zero_point,
    "in_vectors": _round_in_vectors,
    "mean": _round_mean,
    "fixed_point": _round_in_fixed_point,
}
"""All but the first are how one kernel of LiteRT or another finds a level. They serve files that were made for it."""


def _expand_quantize(
    _: Builder, x: Tensor, scale: float, zero_point: int, dtype: DType = I8, rounding: str = "even", **how: float
) -> Tensor:
    levels = _ROUNDINGS[rounding](x, Grid(scale, zero_point, dtype), **how)
    return clamp(levels, dtype.lowest, dtype.highest).astype(dtype)


def _expand_dequantize(_: Builder, q: Tensor, scale: float, zero_point: int) -> Tensor:
    return (q.astype(F32) - zero_point) * scale


define("quantise", lambda x, dtype=I8, **_: TensorType(dtype, x.shape), expand=_expand_quantize)
define("dequantise", lambda q, **_: TensorType(F32, q.shape), expand=_expand_dequantize)


def quantize(x: Tensor, grid: Grid, **rounding: Any) -> Tensor:
    """float32 to levels, saturating. Ties go to even unless a `rounding` is named."""
    dtype = {} if grid.dtype == I8 else {"dtype": grid.dtype}
    return x.builder.emit("quantise", x, scale=grid.scale, zero_point=grid.zero_point, **dtype, **rounding)


def dequantize(q: Tensor, grid: Grid) -> Tensor:
    return q.builder.emit("dequantise", q, scale=grid.scale, zero_point=grid.zero_point)


def rounded(x: Tensor, grid: Grid) -> Tensor:
    return dequantize(quantize(x, grid), grid)


def grid_of(value: Value) -> Grid | None:
    """The grid that a float32 value lies on, if it is made from levels."""
    source = value.producer("core.dequantise")
    return Grid.of(source) if source else None


@dataclass(frozen=True)
class NarrowWeights:
    """float32 weights in fewer bits: float16 `values` with no scales, or (`values` - `zero_point`) * `scales`.

    Integer values are int8, of which `bits` are used. Only those of old files are uint8, and have a zero point.
    `scales` is positive and has the rank of `values`, and each of its sizes divides the matching size of `values`. It
    is 1 on an axis that shares one scale, and depth / block on an axis that is cut into blocks.
    """

    values: Array
    scales: Array | None
    bits: int
    zero_point: int = 0
    keeps_inputs: bool = False
    """Whether a kernel that multiplies floats by these weights is forbidden to round the floats first."""

    @staticmethod
    def of(value: Value) -> "NarrowWeights | None":
        op = value.producer("core.widen_weights")
        if op is None:
            return None
        values, scales, *_ = *(operand.constant for operand in op.operands), None
        assert values is not None
        return NarrowWeights(values, scales, **op.attrs)

    @property
    def is_symmetric(self) -> bool:
        return self.values.dtype == np.int8 and not self.zero_point

    def widened(self) -> Array:
        reals, scales = self.values.astype(np.float32), self.scales
        if scales is None:
            return reals
        for axis, (size, count) in enumerate(zip(reals.shape, scales.shape, strict=True)):
            scales = scales.repeat(size // count, axis) if count > 1 else scales
        return np.asarray((reals - self.zero_point) * scales)

    def emit(self, b: Builder) -> Tensor:
        # `b.constant` would turn a splat into a broadcast.
        arrays = [b.emit("constant", value=array) for array in (self.values, self.scales) if array is not None]
        unusual = {"zero_point": self.zero_point, "keeps_inputs": self.keeps_inputs}
        return b.emit("widen_weights", *arrays, bits=self.bits, **{name: at for name, at in unusual.items() if at})


def _expand_widen_weights(
    _: Builder, values: Tensor, scales: Tensor | None = None, *, zero_point: int = 0, **__: Any
) -> Tensor:
    if scales is None:
        return values.astype(F32)
    steps = values.astype(F32) - zero_point if zero_point else values.astype(F32)
    counts = zip(values.shape, scales.shape, strict=True)
    blocks = reshape(steps, [dim for size, count in counts for dim in (count, size // count)])
    return reshape(blocks * reshape(scales, [dim for count in scales.shape for dim in (count, 1)]), values.shape)


define("widen_weights", lambda values, *_, **__: TensorType(F32, values.shape), expand=_expand_widen_weights)
