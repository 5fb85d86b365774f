"""Arithmetic, comparisons and casts."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

from tfkiln import core
from tfkiln.backends.tflite.lowering import DEQUANTIZERS, FLOAT, NUMBER, is_between_grids, lowers
from tfkiln.backends.tflite.vocabulary import UNFUSED, tfl
from tfkiln.core import Builder, Tensor
from tfkiln.ir import DType, TensorType
from tfkiln.ir.dtypes import BF16, BOOL, C64, C128, F16, F32, I4, I32, I64, STRING, U4, U64

_MOST_AXES_IN_XNNPACK = 6
_BROADCASTS_FIVE_AXES = ("add", "sub", "mul", "div", "maximum", "minimum", "select_v2")
_CLAMPS: dict[tuple[float, float], str] = {(0, math.inf): "relu", (0, 6): "relu6", (-1, 1): "relu_n1_to_1"}


def elementwise(kind: str, out: TensorType, *operands: Tensor, **options: Any) -> Tensor:
    """Kernels broadcast only so many axes, but take operands of one shape at any rank."""
    if len(operands) > 1 and len(out.shape) > (5 if kind in _BROADCASTS_FIVE_AXES else 4):
        operands = tuple(core.broadcast_to(operand, out.shape) for operand in operands)
    return tfl(kind, out, *operands, **options)


def _builtin(kind: str, dtypes: Collection[DType], builtin: str = "", **fixed: Any) -> None:
    @lowers(kind, dtypes=dtypes)
    def lower(_: Builder, out: TensorType, *operands: Tensor, **attrs: Any) -> Tensor:
        return elementwise(builtin or kind, out, *operands, **attrs, **fixed)


for _kind in ("floor", "ceil", "round", "sqrt", "exp", "tanh", "logistic", "gelu", "elu", "leaky_relu"):
    _builtin(_kind, FLOAT)
for _kind in ("add", "sub", "mul"):
    _builtin(_kind, NUMBER, **UNFUSED)
for _kind in ("neg", "less", "less_equal"):
    _builtin(_kind, NUMBER)
for _kind in ("equal", "not_equal"):
    _builtin(_kind, (*NUMBER, BOOL, STRING))
_builtin("max", NUMBER, "maximum")
_builtin("min", NUMBER, "minimum")
_builtin("real", (C64, C128))
_builtin("imag", (C64, C128))


@lowers("hard_swish", when=is_between_grids)
def _hard_swish(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    return tfl("hard_swish", out, x)


@lowers("prelu", when=lambda op: is_between_grids(op) and len(op.result.type.shape) <= 4)
def _prelu(_: Builder, out: TensorType, x: Tensor, slope: Tensor, summed: bool) -> Tensor:
    return tfl("prelu", out, x, slope)


@lowers("clamp", dtypes=FLOAT)
def _clamp(_: Builder, out: TensorType, x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) in _CLAMPS:
        return tfl(_CLAMPS[low, high], out, x)
    if low > -math.inf:
        x = tfl("relu", out, x) if low == 0 else core.maximum(x, low)
    return x if high == math.inf else core.minimum(x, high)


@lowers("bitcast")
def _bitcast(_: Builder, out: TensorType, x: Tensor, dtype: DType) -> Tensor:
    inner = x.value.producer("tfl.bitcast")
    if inner and inner.operands[0].type == out:
        return x.builder.wrap(inner.operands[0])
    return tfl("bitcast", out, x)


@lowers("complex", dtypes=FLOAT)
def _complex(_: Builder, out: TensorType, *parts: Tensor) -> Tensor:
    return tfl("bitcast", out, core.stack([core.broadcast_to(part, out.shape) for part in parts], -1))


@lowers("select", data=slice(1, None), moves=True)
def _select(_: Builder, out: TensorType, *operands: Tensor) -> Tensor:
    return elementwise("select_v2", out, *operands)


@lowers("atan2", dtypes=FLOAT)
def _atan2(_: Builder, out: TensorType, *operands: Tensor) -> Tensor:
    return tfl("atan2", out, *(core.broadcast_to(operand, out.shape) for operand in operands))


@lowers("abs", dtypes=(*NUMBER, C64, C128))
def _abs(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    if x.dtype.is_integer:
        return core.maximum(x, -x)
    return tfl("complex_abs" if x.dtype.is_complex else "abs", out, x)


@lowers("sign", dtypes=NUMBER)
def _sign(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    if x.dtype.is_integer:
        return core.clamp(x, -1, 1)
    return core.select(core.equal(x, x), tfl("sign", out, x), x)


@lowers("rsqrt", dtypes=FLOAT)
def _rsqrt(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    if x.value.producer(*DEQUANTIZERS):
        return tfl("rsqrt", out, x)
    return 1 / core.sqrt(x)  # XNNPACK's RSQRT gives NaN for 0.


def _outside_xnnpack(kind: str, _: Builder, out: TensorType, x: Tensor) -> Tensor:
    """XNNPACK's sine is far outside [-1, 1] beyond 10^9, and its logarithm of NaN or infinity is 88.

    LiteRT's own kernels are exact, and they run whatever has a rank that XNNPACK does not take.
    """
    deep = core.reshape(x, (*[1] * _MOST_AXES_IN_XNNPACK, x.size))
    return core.reshape(tfl(kind, deep.type, deep), out.shape)


for _kind in ("sin", "cos", "log"):
    lowers(_kind, dtypes=FLOAT)(partial(_outside_xnnpack, _kind))


@lowers("expm1", dtypes=FLOAT)
def _expm1(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    power = core.exp(x)
    return core.select(abs(x) < 0.25, x * core.horner(x, [1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1]), power - 1)


@lowers("log1p", dtypes=FLOAT)
def _log1p(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    ratio = x / (x + 2)  # log(1 + x) is 2 atanh(ratio), whose series converges fast.
    return core.select(abs(x) < 0.25, ratio * core.horner(ratio * ratio, [2 / 7, 2 / 5, 2 / 3, 2]), core.log(x + 1))


@lowers("cast")
def _cast(b: Builder, out: TensorType, x: Tensor, dtype: DType) -> Tensor | None:
    if (x.dtype, dtype) != (I4, F32) and {x.dtype, dtype} & {C128, I4, U4}:
        return x.astype(F32).astype(dtype) if x.dtype == I4 else None
    if dtype == U64:
        return core.bitcast(x.astype(I64), U64) if not x.dtype.is_float else None
    if x.dtype == U64:
        signed = core.bitcast(x, I64)
        if dtype.is_integer or dtype == BOOL:
            return signed.astype(dtype)
        return (signed.astype(F32) + (signed < 0).astype(F32) * 2.0**64).astype(dtype) if dtype.bits <= 32 else None
    if {x.dtype, dtype} & {F16, BF16} and F32 not in (x.dtype, dtype):
        return x.astype(F32).astype(dtype)
    return tfl("cast", out, x)


@lowers("quantise")
def _quantize(_: Builder, out: TensorType, x: Tensor, scale: float, zero_point: int, **__: Any) -> Tensor:
    return tfl("quantize", out, x, scale=scale, zero_point=zero_point)


@lowers("dequantise")
def _dequantize(_: Builder, out: TensorType, x: Tensor, **grid: float) -> Tensor:
    return tfl("dequantize", out, x, **grid)


@lowers("iota")
def _iota(b: Builder, out: TensorType, size: Any, dtype: DType) -> Tensor:
    start, limit, step = (b.from_dims(bound) for bound in (0, size, 1))
    return tfl("range", TensorType(I32, out.shape), start, limit, step).astype(dtype)
