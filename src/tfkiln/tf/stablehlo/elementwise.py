"""Elementwise ops. Where core leaves a result unspecified, these give XLA's."""

import math
import operator
from collections.abc import Callable
from typing import Any

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.core.rounding import round_half_away
from tfkiln.ir import DType, Op
from tfkiln.ir.dims import provably_le
from tfkiln.ir.dtypes import BOOL, dtype_named
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf.lowerings import casts
from tfkiln.tf.lowerings.numbers import is_finite, is_nan, unsigned
from tfkiln.tf.lowerings.operands import widened
from tfkiln.tf.stablehlo import idioms
from tfkiln.tf.stablehlo.lowering import Broadcast, Lazy, Walk, rule
from tfkiln.tf.stablehlo.reductions import average_pool

_COMPARISONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "EQ": core.equal,
    "NE": core.not_equal,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}
_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def _on_elements(function: Callable[..., Tensor], *operands: Lazy) -> Lazy:
    """The operands have one shape, but for scalars. Broadcasts among them are put off until after `function`."""
    shape = max((x.shape for x in operands), key=len)

    def compact(x: Lazy) -> Tensor:
        if isinstance(x, Broadcast):
            return x.source
        return core.conform(x, shape, "an operand") if x.rank else x

    result = function(*map(compact, operands))
    return result if result.shape == shape else Broadcast(result, shape)


def _register(functions: dict[str, Callable[..., Tensor]]) -> None:
    for kind, function in functions.items():
        rule(kind, lazy=True)(lambda walk, op, *operands, function=function: _on_elements(function, *operands))


def _as_tensorflows(kind: str) -> Callable[..., Tensor]:
    return lambda *operands: all_lowerings()[kind].function(operands[0].builder, *operands)


def _or_logical(arithmetic: Callable[..., Tensor], logical: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: logical(x, y) if x.dtype == BOOL else arithmetic(x, y)


def _signed(bits: int) -> DType:
    return dtype_named(f"int{bits}")


def _all_ones(x: Tensor) -> Tensor:
    return ~x.builder.zeros((), x.dtype)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_integer:
        return idioms.quotient(x, y) or x / y
    return x / y if y.splat else core.select(core.equal(y, 0), _all_ones(x), x / y)


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_integer:
        return core.rem(x, y)
    size = x.builder.known_entries(x)[0] if x.shape == () else None
    if size is not None and provably_le(0, size) and y.splat and y.splat > 0:
        return x % y  # The builder follows sizes through this one.
    return core.select(core.equal(y, 0), x, core.rem(x, y))


def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.kind != "int":
        return x**y
    return core.select(y < 0, core.select(core.equal(abs(x), 1), x ** (y & 1), 0), x**y)


def _shift(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Zeros come in, and a shift by the whole width or more leaves only those."""

    def shifted(x: Tensor, amount: Tensor) -> Tensor:
        width = x.dtype.bits
        bits, amount = core.bitcast(x, unsigned(width)), core.bitcast(amount, unsigned(width))
        return core.bitcast(core.select(amount < width, function(bits, amount & (width - 1)), 0), x.dtype)

    return shifted


def _shift_right_arithmetic(x: Tensor, amount: Tensor) -> Tensor:
    width = x.dtype.bits
    amount = core.minimum(core.bitcast(amount, unsigned(width)), width - 1).astype(_signed(width))
    return core.bitcast(core.bitcast(x, _signed(width)) >> amount, x.dtype)


def _count_ones(x: Tensor) -> Tensor:
    return _as_tensorflows("PopulationCount")(x).astype(x.dtype)


def _leading_zeros(x: Tensor) -> Tensor:
    bits = core.bitcast(x, unsigned(x.dtype.bits))
    for step in range(x.dtype.bits.bit_length() - 1):
        bits |= bits >> (1 << step)
    return _count_ones(~bits).astype(x.dtype)


def _sign(x: Tensor) -> Tensor:
    """Unlike TensorFlow's, it keeps NaN and the sign of a zero."""
    if x.dtype.is_float:
        return core.select(abs(x) > 0, core.sign(x), x)
    return _as_tensorflows("Sign")(x)


_register(
    {
        "add": _or_logical(operator.add, operator.or_),
        "multiply": _or_logical(operator.mul, operator.and_),
        "maximum": _or_logical(idioms.maximum, operator.or_),
        "minimum": _or_logical(core.minimum, operator.and_),
        "subtract": operator.sub,
        "remainder": _remainder,
        "power": _power,
        "negate": operator.neg,
        "abs": abs,
        "sign": _sign,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "not": operator.invert,
        "shift_left": _shift(operator.lshift),
        "shift_right_logical": _shift(operator.rshift),
        "shift_right_arithmetic": _shift_right_arithmetic,
        "popcnt": _count_ones,
        "count_leading_zeros": _leading_zeros,
        "floor": core.floor,
        "ceil": core.ceil,
        "round_nearest_even": core.round_even,
        "round_nearest_afz": round_half_away,
        "is_finite": is_finite,
        "sqrt": core.sqrt,
        "rsqrt": core.rsqrt,
        "cbrt": lambda x: _sign(x) * abs(x) ** (1 / 3),
        "exponential": core.exp,
        "exponential_minus_one": core.expm1,
        "log": core.log,
        "log_plus_one": core.log1p,
        "logistic": core.logistic,
        "tanh": core.tanh,
        "sine": core.sin,
        "cosine": core.cos,
        "atan2": core.atan2,
        "real": core.real,
        "imag": core.imag,
        "complex": core.make_complex,
        "clamp": lambda low, x, high: core.clamp(x, low, high),
        "select": idioms.choice,
        **dict.fromkeys(("tan", "mhlo.tan"), _as_tensorflows("Tan")),
        **dict.fromkeys(("chlo.erf", "mhlo.erf"), core.erf),
    }
)


@rule("divide", lazy=True)
def divide(walk: Walk, op: Op, x: Lazy, y: Lazy) -> Lazy:
    total = op.operands[0].producer("stablehlo.reduce_window")
    if total and op.result.type.dtype.is_float and (pooled := average_pool(walk, total, _source(y))):
        return pooled
    return _on_elements(_divide, x, y)


def _source(x: Lazy) -> Tensor:
    return x.source if isinstance(x, Broadcast) else x


def in_total_order(x: Tensor) -> Tensor:
    """Integers that compare as floats do in IEEE's total order, where -0 is below 0 and NaN beyond infinity."""
    bits = core.bitcast(x, _signed(x.dtype.bits))
    return core.select(bits < 0, bits ^ bits.dtype.highest, bits)


def comparable(x: Tensor, attrs: dict[str, Any]) -> Tensor:
    """What a `compare` with these attributes orders."""
    if x.dtype.is_float and attrs.get("compare_type") == "TOTALORDER":
        return in_total_order(x)
    return x.astype(_signed(32)) if x.dtype == BOOL else x


@rule("compare", lazy=True)
def compare(walk: Walk, op: Op, x: Lazy, y: Lazy) -> Lazy:
    function = _COMPARISONS[op.attrs["comparison_direction"]]
    return _on_elements(lambda x, y: function(comparable(x, op.attrs), comparable(y, op.attrs)), x, y)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """A float that an integer type cannot hold becomes the nearest that it can, and NaN becomes 0."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return core.not_equal(x, 0)
    x = x if dtype.is_complex else core.real(x)
    if not (x.dtype.is_float and dtype.is_integer):
        return x.astype(dtype)
    x, beyond = widened(x), float(dtype.highest + 1)
    inside = core.select(x < beyond, core.maximum(x, float(dtype.lowest)), 0).astype(dtype)
    return core.select(x >= beyond, dtype.highest, inside)


@rule("convert", lazy=True)
def convert(walk: Walk, op: Op, x: Lazy) -> Lazy:
    return _on_elements(lambda x: converted(x, op.result.type.dtype), x)


@rule("bitcast_convert")
def bitcast(walk: Walk, op: Op, x: Tensor) -> Tensor:
    return casts.bitcast(walk.b, x, type=op.result.type.dtype)


@rule("reduce_precision")
def reduce_precision(walk: Walk, op: Op, x: Tensor) -> Tensor:
    """Rounds to the nearest even, overflows to infinity and flushes what would be subnormal to zero."""
    mantissa, exponent = _MANTISSA_BITS[x.dtype.name], op.attrs["exponent_bits"]
    y, dropped = x, mantissa - op.attrs["mantissa_bits"]
    if dropped > 0:
        bits = core.bitcast(x, unsigned(x.dtype.bits))
        bits += ((1 << dropped - 1) - 1) + (bits >> dropped & 1)
        y = core.select(is_nan(x), x, core.bitcast(bits >> dropped << dropped, x.dtype))
    if exponent < x.dtype.bits - 1 - mantissa:
        bias = 2 ** (exponent - 1) - 1
        y = core.select(abs(y) >= 2.0 ** (bias + 1), y * math.inf, core.select(abs(y) < 2.0 ** (1 - bias), y * 0, y))
    return y


@rule("map")
def map_elements(walk: Walk, op: Op, *operands: Tensor) -> Tensor:
    return core.broadcast_to(walk.block(op.blocks[0], *operands)[0], operands[0].shape)
