"""The grids and the narrow weights of a file, which stay as they are through every target."""

from typing import Any

from tfkiln.core import Builder, Tensor
from tfkiln.core.quantized import Grid, NarrowWeights, dequantize, quantize
from tfkiln.ir import DType
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect


@lowers("_LiteRtQuantize")
def to_levels(
    b: Builder, x: Tensor, *, scale: float, zero_point: int, dtype: DType, rounding: str, step: float = 0.0
) -> Tensor:
    how: dict[str, Any] = {} if rounding == "even" else {"rounding": rounding}
    return quantize(x, Grid(scale, zero_point, dtype), **how, **({"step": step} if step else {}))


@lowers("_LiteRtDequantize")
def to_reals(b: Builder, q: Tensor, *, scale: float, zero_point: int) -> Tensor:
    return dequantize(q, Grid(scale, zero_point, q.dtype))


@lowers("_LiteRtWeights")
def widen_weights(
    b: Builder, values: Tensor, scales: Tensor | None = None, *, bits: int, zero_point: int, keeps_inputs: bool
) -> Tensor:
    expect(values.constant is not None, "narrow weights must be constant")
    assert values.constant is not None
    return NarrowWeights(values.constant, scales.constant if scales else None, bits, zero_point, keeps_inputs).emit(b)
