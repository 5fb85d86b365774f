"""Arithmetic, comparisons and logic."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.ir.dims import provably_different
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import is_finite, is_nan, truncated, unsigned, zero_where
from tfkiln.tf.lowerings.operands import lowers_to, with_trailing_axes


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: x if x.dtype.is_integer else function(x)


def _dividing(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def divide(x: Tensor, y: Tensor) -> Tensor:
        if y.dtype.is_integer:
            y.builder.check(core.not_equal(y, 0), "integer division by zero")
        return function(x, y)

    return divide


def _shifting(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: function(x, core.clamp(y, 0, x.dtype.bits - 1))


lowers_to(
    Abs=abs,
    ComplexAbs=abs,
    Neg=operator.neg,
    Square=lambda x: x * x,
    Reciprocal=lambda x: 1 / x,
    Inv=lambda x: 1 / x,
    Floor=core.floor,
    Ceil=core.ceil,
    Round=_rounding(core.round_even),
    Rint=core.round_even,
    Sub=operator.sub,
    Mul=operator.mul,
    MulNoNan=lambda x, y: zero_where(core.equal(y, 0), x * y),
    Div=_dividing(operator.truediv),
    RealDiv=_dividing(operator.truediv),
    DivNoNan=lambda x, y: zero_where(core.equal(y, 0), x / y),
    Xdivy=lambda x, y: zero_where(core.equal(x, 0), x / y),
    TruncateDiv=_dividing(lambda x, y: truncated(x / y)),
    FloorDiv=_dividing(operator.floordiv),
    FloorMod=_dividing(operator.mod),
    Mod=_dividing(core.rem),
    TruncateMod=_dividing(core.rem),
    Maximum=core.maximum,
    Minimum=core.minimum,
    ClipByValue=lambda x, low, high: core.maximum(core.minimum(x, high), low),
    Less=operator.lt,
    LessEqual=operator.le,
    Greater=operator.gt,
    GreaterEqual=operator.ge,
    IsNan=is_nan,
    IsInf=lambda x: core.equal(abs(x), x.dtype.highest),
    IsFinite=is_finite,
    LogicalNot=operator.invert,
    LogicalAnd=operator.and_,
    LogicalOr=operator.or_,
    Invert=operator.invert,
    BitwiseAnd=operator.and_,
    BitwiseOr=operator.or_,
    BitwiseXor=operator.xor,
    LeftShift=_shifting(operator.lshift),
    RightShift=_shifting(operator.rshift),
    SelectV2=core.select,
    Real=core.real,
    Imag=core.imag,
    Complex=core.make_complex,
    Angle=lambda x: core.atan2(core.imag(x), core.real(x)),
    Conj=core.conj,
)


@lowers("Add", "AddV2")
def add(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return x + y


@lowers("AddN", "AccumulateNV2")
def add_all(b: Builder, terms: list[Any]) -> Lowered:
    def plus(x: Any, y: Any) -> Any:
        return x + core.conform(y, x.shape, "a term") if isinstance(x, Tensor) else x.add(y)

    total: Lowered = functools.reduce(plus, terms)
    return total


@lowers("SquaredDifference")
def squared_difference(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    difference = x - y
    return difference * core.conj(difference)


@lowers("Sign")
def sign(b: Builder, x: Tensor) -> Tensor:
    return zero_where(core.equal(x, 0), x / abs(x).astype(x.dtype)) if x.dtype.is_complex else core.sign(x)


@lowers("Pow")
def power(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if y.dtype.kind == "int":
        b.check(y >= 0, "integers cannot be raised to negative powers")
    return x**y


def _cannot_broadcast(x: Tensor, y: Tensor) -> bool:
    """Whether the shapes provably do not broadcast, for the comparisons that then answer rather than fail.

    Sizes that could still go either way are required to broadcast.
    """
    return any(
        provably_different(ours, theirs) and provably_different(ours, 1) and provably_different(theirs, 1)
        for ours, theirs in zip(reversed(x.shape), reversed(y.shape), strict=False)
    )


@lowers("Equal")
def equal(b: Builder, x: Tensor, y: Tensor, *, incompatible_shape_error: bool) -> Tensor:
    return b.constant(False) if not incompatible_shape_error and _cannot_broadcast(x, y) else core.equal(x, y)


@lowers("NotEqual")
def not_equal(b: Builder, x: Tensor, y: Tensor, *, incompatible_shape_error: bool) -> Tensor:
    return b.constant(True) if not incompatible_shape_error and _cannot_broadcast(x, y) else core.not_equal(x, y)


@lowers("ApproximateEqual")
def approximately_equal(b: Builder, x: Tensor, y: Tensor, *, tolerance: float) -> Tensor:
    return abs(x - core.conform(y, x.shape)) <= tolerance


@lowers("Select")
def select_rows(b: Builder, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """The condition is a scalar, has the shape of `x`, or has an entry for each of its rows."""
    y = core.conform(y, x.shape, "the other choice")
    if condition.rank:
        condition = core.conform(condition, x.shape[:1] if condition.rank == 1 else x.shape, "the condition")
    return core.select(with_trailing_axes(condition, x.rank) if condition.rank else condition, x, y)


@lowers("PopulationCount")
def population_count(b: Builder, x: Tensor) -> Tensor:
    width = x.dtype.bits
    bits = core.bitcast(x, unsigned(width))
    for step in (1 << exponent for exponent in range(width.bit_length() - 1)):
        mask = ((1 << width) - 1) // ((1 << step) + 1)  # Alternate runs of `step` ones and zeros.
        bits = (bits & mask) + ((bits >> step) & mask)
    return bits.astype(unsigned(8))


@lowers("NextAfter")
def next_after(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    bits = core.bitcast(x, unsigned(x.dtype.bits))
    neighbour = core.bitcast(core.select(core.equal(x < y, x > 0), bits + 1, bits - 1), x.dtype)
    sign_bit = 1 << x.dtype.bits - 1
    smallest = core.bitcast((core.bitcast(y, bits.dtype) & sign_bit) | 1, x.dtype)
    stepped = core.select(core.equal(x, y), y, core.select(core.equal(x, 0), smallest, neighbour))
    return core.select(is_nan(x) | is_nan(y), x + y, stepped)
