"""Recognises the activations that models spell out, so that the quantiser and the back ends each see one op.

A rule takes only the spellings that agree with its composite at NaN, at the infinities and at both zeros. It leaves an
activation alone if something else uses one of its steps, since that step would then be computed twice.
"""

import math

import numpy as np

from tfkiln import core
from tfkiln.analysis.regrouping import last_bit_shows
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op
from tfkiln.ir.dtypes import F32
from tfkiln.rewrite.patterns import Pattern, constant, node, number, one_of, var
from tfkiln.rewrite.rules import Rules

rules = Rules()

x, slope = var("x"), constant("slope")


def _relu(operand: Pattern) -> Pattern:
    return node("clamp", operand, low=0, high=math.inf)


def _sixth(operand: Pattern) -> Pattern:
    return one_of(operand * (1 / 6), operand / 6)


def _by_sign(below: Pattern) -> Pattern:
    """x from zero up, and `below` under it."""
    return one_of(node("select", x < 0, below, x), node("select", x >= 0, x, below))


def _by_sign_but_for_zero(below: Pattern) -> Pattern:
    """x above zero, and `below` from there down."""
    return one_of(node("select", x > 0, x, below), node("select", x <= 0, below, x))


def _is_float_like(x: Tensor, op: Op) -> bool:
    """A constant of a higher rank, or a larger one, would have broadcast `x`."""
    return x.dtype.is_float and x.type == op.result.type


def _is_float32_like(x: Tensor, op: Op) -> bool:
    return x.dtype == F32 and x.type == op.result.type


@rules.match(node("max", x, number("limit")), node("min", x, number("limit")))
def recognise_clamp(b: Builder, op: Op, x: Tensor, limit: float) -> Tensor | None:
    """max(x, 0) -> clamp(x, 0, inf)"""
    if not _is_float_like(x, op) or not math.isfinite(limit):
        return None
    return core.clamp(x, limit, math.inf) if op.kind == "max" else core.clamp(x, -math.inf, limit)


@rules.match(node("clamp", node("clamp", x, low=var("low"), high=var("high"))), exclusive=True)
def merge_clamps(b: Builder, op: Op, x: Tensor, low: float, high: float) -> Tensor | None:
    """clamp(clamp(x, 0, inf), -inf, 6) -> clamp(x, 0, 6)"""
    low, high = max(low, op.attrs["low"]), min(high, op.attrs["high"])
    return core.clamp(x, low, high) if low < high else None


@rules.match(_by_sign_but_for_zero(x * number("alpha")), exclusive=True)
def recognise_leaky_relu(b: Builder, op: Op, x: Tensor, alpha: float) -> Tensor | None:
    """select(x > 0, x, x * alpha) -> leaky_relu(x, alpha)"""
    return core.leaky_relu(x, alpha) if _is_float_like(x, op) else None


@rules.match(_by_sign(x * number("alpha")), node("max", x, x * number("alpha")), exclusive=True)
def recognise_gentle_leaky_relu(b: Builder, op: Op, x: Tensor, alpha: float) -> Tensor | None:
    """max(x, x * alpha) or select(x < 0, x * alpha, x) -> leaky_relu(x, alpha), where 0 < alpha < 1"""
    return core.leaky_relu(x, alpha) if _is_float_like(x, op) and 0 < alpha < 1 else None


@rules.match(_by_sign(node("expm1", x)), _by_sign_but_for_zero(node("expm1", x)), exclusive=True)
def recognise_elu(b: Builder, op: Op, x: Tensor) -> Tensor | None:
    """select(x < 0, expm1(x), x) -> elu(x)"""
    return core.elu(x) if _is_float_like(x, op) else None


@rules.match(_by_sign(x * var("slope")), exclusive=True)
def recognise_prelu(b: Builder, op: Op, x: Tensor, slope: Tensor) -> Tensor | None:
    """select(x < 0, x * slope, x) -> prelu(x, slope)"""
    return core.prelu(x, slope) if _is_float32_like(x, op) else None


@rules.match(_by_sign_but_for_zero(x * slope), exclusive=True)
def recognise_prelu_of_positive_slopes(b: Builder, op: Op, x: Tensor, slope: Tensor) -> Tensor | None:
    """select(x > 0, x, x * slope) -> prelu(x, slope), where no slope would change the sign of a zero"""
    keeps_zeros = _is_finite(slope) and not np.signbit(np.asarray(slope.constant)).any()
    return core.prelu(x, slope) if _is_float32_like(x, op) and keeps_zeros else None


_NEGATIVE_PART = one_of(-_relu(-x), node("clamp", x, low=-math.inf, high=0))


@rules.match(_relu(x) + _NEGATIVE_PART * slope, _relu(x) - _relu(-x) * slope, exclusive=True)
def recognise_summed_prelu(b: Builder, op: Op, x: Tensor, slope: Tensor) -> Tensor | None:
    """relu(x) + min(x, 0) * slope -> prelu(x, slope, summed)"""
    return core.prelu(x, slope, summed=True) if _is_float32_like(x, op) and _is_finite(slope) else None


@rules.match(_relu(x) + _relu(-x) * slope, exclusive=True)
def recognise_keras_prelu(b: Builder, op: Op, x: Tensor, slope: Tensor) -> Tensor | None:
    """relu(x) + relu(-x) * slope -> prelu(x, -slope, summed)"""
    return core.prelu(x, -slope, summed=True) if _is_float32_like(x, op) and _is_finite(slope) else None


def _is_finite(slope: Tensor) -> bool:
    return slope.constant is not None and bool(np.isfinite(slope.constant).all())


@rules.match(x * node("logistic", x), exclusive=True)
def recognise_swish(b: Builder, op: Op, x: Tensor) -> Tensor | None:
    """x * logistic(x) -> swish(x)"""
    return core.swish(x) if _is_float32_like(x, op) else None


_GATE = node("clamp", x + 3, low=0, high=6)


@rules.match(x * (_GATE * (1 / 6)), exclusive=True)
def recognise_hard_swish(b: Builder, op: Op, x: Tensor) -> Tensor | None:
    """x * (relu6(x + 3) * (1 / 6)) -> hard_swish(x)"""
    return core.hard_swish(x) if _is_float32_like(x, op) else None


@rules.match(x * (_GATE / 6), _sixth(x * _GATE), _sixth(x) * _GATE, exclusive=True)
def recognise_regrouped_hard_swish(b: Builder, op: Op, x: Tensor) -> Tensor | None:
    """x * relu6(x + 3) / 6 -> hard_swish(x), in any other grouping, where a different last bit does no harm"""
    return core.hard_swish(x) if _is_float32_like(x, op) and not last_bit_shows(op.result) else None
