"""TensorFlow divides integers in float64, which LiteRT lacks. A quotient that is cast straight back does without it."""

import math

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op
from tfkiln.ir.dtypes import F32, F64, I32
from tfkiln.rewrite.rules import Rules

rules = Rules()


@rules.on("cast")
def divide_without_float64(b: Builder, op: Op) -> Tensor | None:
    """int32(ceil(float64(x) / float64(y))) -> x // y + (x % y != 0)"""
    (quotient,), dtype = b.operands(op), op.result.type.dtype
    if quotient.dtype != F64 or not (dtype.is_integer or dtype == F32):
        return None
    rounding = quotient.producer("floor", "ceil")
    if (parts := _parts(b.operands(rounding)[0] if rounding else quotient)) is None:
        return None
    x, y = parts
    if dtype == F32 and not rounding:
        return x.astype(F32) / y.astype(F32)
    if x.dtype != I32 or y.dtype != I32:  # Of wider integers, float64's quotient is not exact.
        return None
    if dtype != I32 and (y.constant is None or np.isin(y.constant, (0, -1)).any()):  # It may not fit an int32.
        return None
    if not rounding:
        return (x / y).astype(dtype)
    return (x // y if rounding.kind == "floor" else x // y + core.not_equal(x % y, 0).astype(I32)).astype(dtype)


def _parts(quotient: Tensor) -> tuple[Tensor, Tensor] | None:
    """The dividend and the divisor, as integers. Halving may be spelt as a product."""
    b, op = quotient.builder, quotient.producer("div", "mul")
    if op is None:
        return None
    x, y = b.operands(op)
    if op.kind == "mul":
        x, factor = (x, y.splat) if x.constant is None else (y, x.splat)
        if factor is None or math.frexp(factor)[0] != 0.5 or x.type != quotient.type:
            return None
        y = b.constant(1 / float(factor), F64)
    dividend, divisor = _whole(x), _whole(y)
    return None if dividend is None or divisor is None else (dividend, divisor)


def _whole(x: Tensor) -> Tensor | None:
    if (array := x.constant) is not None:
        is_whole = (np.abs(array) <= I32.highest).all() and (array == np.floor(array)).all()
        return x.builder.constant(array.astype(np.int32)) if is_whole else None
    cast = x.producer("cast")
    return x.builder.wrap(cast.operands[0]) if cast and cast.operands[0].type.dtype.is_integer else None
