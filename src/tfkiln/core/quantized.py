"""Composites for narrow weights and int8 activations. With no `evaluate`, they are not folded away."""

from dataclasses import dataclass

import numpy as np

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import clamp, round_even
from tfkiln.core.layout import reshape
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Array, Op, TensorType, Value
from tfkiln.ir.dtypes import F32, I8


@dataclass(frozen=True)
class Grid:
    """The int8 value q stands for (q - zero_point) * scale."""

    scale: float
    zero_point: int

    @staticmethod
    def covering(low: float, high: float) -> "Grid":
        """Zero is always on the grid, so that padding is exact."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32(max((high - low) / 255, 1e-12)))
        return Grid(scale, round(-128 - low / scale))

    @staticmethod
    def of(op: Op) -> "Grid":
        """The grid of a `quantise` or a `dequantise` op."""
        return Grid(op.attrs["scale"], op.attrs["zero_point"])

    def levels(self, x: Array) -> Array:
        return np.asarray(np.clip(np.rint(x / self.scale) + self.zero_point, -128, 127), np.int8)

    def reals(self, q: Array) -> Array:
        return np.asarray((q.astype(np.float32) - self.zero_point) * self.scale)


def _expand_quantize(_: Builder, x: Tensor, scale: float, zero_point: int) -> Tensor:
    return clamp(round_even(x / scale) + zero_point, -128, 127).astype(I8)


def _expand_dequantize(_: Builder, q: Tensor, scale: float, zero_point: int) -> Tensor:
    return (q.astype(F32) - zero_point) * scale


define("quantise", lambda x, **_: TensorType(I8, x.shape), expand=_expand_quantize)
define("dequantise", lambda q, **_: TensorType(F32, q.shape), expand=_expand_dequantize)


def quantize(x: Tensor, grid: Grid) -> Tensor:
    """float32 to int8, saturating."""
    return x.builder.emit("quantise", x, scale=grid.scale, zero_point=grid.zero_point)


def dequantize(q: Tensor, grid: Grid) -> Tensor:
    return q.builder.emit("dequantise", q, scale=grid.scale, zero_point=grid.zero_point)


@dataclass(frozen=True)
class NarrowWeights:
    """float32 weights in fewer bits: float16 with no scales, or int8 `values`, of which `bits` are used, times
    `scales`.

    `scales` is positive and has the rank of `values`, and each of its sizes divides the matching size of `values`. It
    is 1 on an axis that shares one scale, and depth / block on an axis that is cut into blocks.
    """

    values: Array
    scales: Array | None
    bits: int

    @staticmethod
    def of(value: Value) -> "NarrowWeights | None":
        op = value.producer("core.widen_weights")
        if op is None:
            return None
        values, scales, *_ = *(operand.constant for operand in op.operands), None
        assert values is not None
        return NarrowWeights(values, scales, op.attrs["bits"])

    def emit(self, b: Builder) -> Tensor:
        # `b.constant` would turn a splat into a broadcast.
        arrays = [b.emit("constant", value=array) for array in (self.values, self.scales) if array is not None]
        return b.emit("widen_weights", *arrays, bits=self.bits)


def _expand_widen_weights(_: Builder, values: Tensor, scales: Tensor | None = None, *, bits: int) -> Tensor:
    if scales is None:
        return values.astype(F32)
    counts = zip(values.shape, scales.shape, strict=True)
    blocks = reshape(values.astype(F32), [dim for size, count in counts for dim in (count, size // count)])
    return reshape(blocks * reshape(scales, [dim for count in scales.shape for dim in (count, 1)]), values.shape)


define("widen_weights", lambda values, *_, bits: TensorType(F32, values.shape), expand=_expand_widen_weights)
