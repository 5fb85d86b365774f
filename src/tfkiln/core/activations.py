"""Composites on single elements and on the last axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define, same_type
from tfkiln.core.elementwise import (
    clamp,
    define_elementwise,
    exp,
    expm1,
    floor,
    log,
    logistic,
    maximum,
    minimum,
    not_equal,
    rem,
    rounded_to,
    rsqrt,
    select,
    tanh,
    unary,
)
from tfkiln.core.reductions import mean, reduce
from tfkiln.core.tensor import Operand, Tensor
from tfkiln.ir import Array
from tfkiln.ir.dtypes import F32, F64

ACTIVATIONS = ("clamp", "leaky_relu", "elu", "prelu", "swish", "hard_swish", "gelu", "logistic", "tanh")
"""The ops that usually follow a layer. The first operand of each is the layer's result, and `prelu` has a second."""


def horner(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The polynomial with these coefficients, highest power first."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _overshoots(remainder: Tensor, y: Tensor) -> Tensor:
    return not_equal(remainder, 0) & not_equal(remainder < 0, y < 0)


def _expand_floor_div(_: Builder, x: Tensor, y: Tensor) -> Tensor:
    return floor(x / y) if x.dtype.is_float else x / y - _overshoots(rem(x, y), y).astype(x.dtype)


def _expand_floor_mod(_: Builder, x: Tensor, y: Tensor) -> Tensor:
    remainder = rem(x, y)
    return select(_overshoots(remainder, y), remainder + y, remainder)


def _floor_div(x: Array, y: Array) -> Any:
    return x // y if x.dtype.kind in "iu" else np.floor(x / y)


define_elementwise("floor_div", _floor_div, on_dims=lambda a, b: a // b if b != 0 else None, expand=_expand_floor_div)
define_elementwise("floor_mod", np.mod, on_dims=lambda a, b: a % b if b != 0 else None, expand=_expand_floor_mod)


def _erfc_of_positive(x: Tensor) -> Tensor:
    """erfc(x) = exp(-x^2) * t * p(t) with t = 2 / (2 + x), where p is smooth over the whole range, so it fits well."""
    limit, degree = (26.0, 22) if x.dtype == F64 else (10.0, 9)

    def scaled(t: Array) -> Any:
        return np.array([math.erfc(at) * math.exp(at * at) for at in 2 / t - 2]) / t

    fit = np.polynomial.Chebyshev.interpolate(scaled, degree, (2 / (2 + limit), 1))
    offset, scale = fit.mapparms()
    t = 2 / (2 + minimum(x, limit + 2))
    return exp(-x * x) * t * horner(t * scale + offset, np.polynomial.chebyshev.cheb2poly(fit.coef)[::-1].tolist())


def _expand_erfc(_: Builder, x: Tensor) -> Tensor:
    wide = x.astype(F64 if x.dtype == F64 else F32)
    tail = _erfc_of_positive(abs(wide))
    return select(wide < 0, 2 - tail, tail).astype(x.dtype)


def _expand_erf(b: Builder, x: Tensor) -> Tensor:
    # Near zero 1 - erfc(x) cancels, and the Taylor series converges fast.
    terms = reversed(range(13 if x.dtype == F64 else 6))
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in terms]
    return select(abs(x) < 0.5, x * horner(x * x, series), 1 - _expand_erfc(b, x))


define_elementwise("erf", np.vectorize(math.erf, [float]), expand=_expand_erf)
define_elementwise("erfc", np.vectorize(math.erfc, [float]), expand=_expand_erfc)
erf, erfc = unary("erf"), unary("erfc")


def _expand_gelu(_: Builder, x: Tensor, approximate: bool) -> Tensor:
    if approximate:
        return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


define_elementwise("gelu", None, expand=_expand_gelu)


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    return x.builder.elementwise("gelu", x, approximate=approximate)


def relu(x: Tensor) -> Tensor:
    return clamp(x, 0, math.inf) if x.dtype.is_float else maximum(x, 0)


def _expand_prelu(_: Builder, x: Tensor, slope: Tensor, summed: bool) -> Tensor:
    return relu(x) + relu(-x) * -slope if summed else select(x < 0, x * slope, x)


def _prelu(x: Array, slope: Array, summed: bool) -> Any:
    return np.maximum(x, 0) + np.maximum(-x, 0) * -slope if summed else np.where(x < 0, x * slope, x)


define_elementwise("prelu", _prelu, expand=_expand_prelu)
define_elementwise(
    "leaky_relu",
    lambda x, alpha: np.where(x > 0, x, x * x.dtype.type(alpha)),
    expand=lambda _, x, alpha: select(x > 0, x, x * alpha),
)
define_elementwise("elu", lambda x: np.where(x < 0, np.expm1(x), x), expand=lambda _, x: select(x < 0, expm1(x), x))
define_elementwise("swish", None, expand=lambda _, x: x * logistic(x))
define_elementwise("hard_swish", None, expand=lambda _, x: x * (clamp(x + 3, 0, 6) * (1 / 6)))
elu, swish, hard_swish = unary("elu"), unary("swish"), unary("hard_swish")


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    return x.builder.elementwise("leaky_relu", x, alpha=rounded_to(x.dtype, alpha))


def prelu(x: Tensor, slope: Operand, summed: bool = False) -> Tensor:
    """x * slope below zero, and x from there up.

    Keras computes it `summed`, as a positive part plus a negative part. With finite slopes, the only difference is that
    the sum turns -0 into +0.
    """
    return x.builder.elementwise("prelu", x, slope, summed=summed)


def _expand_softmax(_: Builder, x: Tensor) -> Tensor:
    weights = exp(x - reduce(x, "max", [-1], keepdims=True))
    return weights / reduce(weights, "sum", [-1], keepdims=True)


def _expand_log_softmax(_: Builder, x: Tensor) -> Tensor:
    shifted = x - reduce(x, "max", [-1], keepdims=True)
    return shifted - log(reduce(exp(shifted), "sum", [-1], keepdims=True))


def _expand_normalize(_: Builder, x: Tensor, epsilon: float) -> Tensor:
    centred = x - mean(x, [-1], keepdims=True)
    return centred * rsqrt(mean(centred * centred, [-1], keepdims=True) + epsilon)


define("softmax", same_type, expand=_expand_softmax)
define("log_softmax", same_type, expand=_expand_log_softmax)
define("normalize", same_type, expand=_expand_normalize)
define("stop_gradient", same_type, evaluate=lambda x: x, expand=lambda _, x: x, moves_data=True)


def softmax(x: Tensor) -> Tensor:
    return x.builder.emit("softmax", x)


def log_softmax(x: Tensor) -> Tensor:
    return x.builder.emit("log_softmax", x)


def normalize(x: Tensor, epsilon: float) -> Tensor:
    """Layer normalisation of the last axis, before its scale and offset."""
    return x.builder.emit("normalize", x, epsilon=epsilon)


def stop_gradient(x: Tensor) -> Tensor:
    return x.builder.emit("stop_gradient", x) if x.dtype.is_float or x.dtype.is_complex else x
