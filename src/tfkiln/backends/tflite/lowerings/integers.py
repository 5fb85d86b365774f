"""Division, powers and bitwise ops, where LiteRT's integer kernels have gaps."""

from tfkiln import core
from tfkiln.backends.tflite.lowering import INTEGER, NUMBER, lowers
from tfkiln.backends.tflite.lowerings.elementwise import elementwise
from tfkiln.backends.tflite.vocabulary import UNFUSED, tfl
from tfkiln.core import Builder, Tensor
from tfkiln.ir import TensorType
from tfkiln.ir.dtypes import BOOL, F32, I32, I64, U32

_REFINEMENTS = 4


def _is_harmless(y: Tensor) -> bool:
    return y.dtype.is_float or (y.constant is not None and not ((y.constant == 0) | (y.constant == -1)).any())


def _divisor(y: Tensor) -> Tensor:
    """1 in place of 0 and of -1. A kernel fails on the one, and traps on the other if the dividend is the lowest."""
    return y if _is_harmless(y) else core.select(core.equal(y, 0) | core.equal(y, -1), 1, y)


def _signed(quotient: Tensor, y: Tensor) -> Tensor:
    """Makes up for `_divisor`."""
    return quotient if _is_harmless(y) else core.select(core.equal(y, -1), -quotient, quotient)


@lowers("div", dtypes=NUMBER)
def _div(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == I64:
        return _signed(_exact_quotient(x - core.rem(x, y), _divisor(y)), y)
    return _signed(elementwise("div", out, x, _divisor(y), **UNFUSED), y)


@lowers("floor_div", dtypes=NUMBER)
def _floor_div(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == I64:
        return x / y - core.not_equal(x % y, core.rem(x, y)).astype(I64)
    return core.floor(x / y) if x.dtype == F32 else _signed(elementwise("floor_div", out, x, _divisor(y)), y)


def _exact_quotient(multiple: Tensor, y: Tensor) -> Tensor:
    """No kernel divides int64. Each estimate in float32 gains 21 bits, and aims low so as never to overflow."""
    divisor, estimates = y.astype(F32), []
    for _ in range(_REFINEMENTS):
        estimates.append(core.round_even(multiple.astype(F32) / divisor * (1 - 2.0**-21)).astype(I64))
        multiple = multiple - estimates[-1] * y
    return sum(estimates[1:], estimates[0])


@lowers("floor_mod", dtypes=NUMBER)
def _floor_mod(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    return elementwise("floor_mod", out, x, _divisor(y))


@lowers("rem", dtypes=NUMBER)
def _rem(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype.is_integer:
        floored = x % y
        return core.select(core.not_equal(floored, 0) & core.not_equal(x < 0, y < 0), floored - y, floored)
    # With a divisor of the dividend's sign, rounding down and truncating agree.
    return x % core.select(x < 0, -abs(y), abs(y))


@lowers("pow", dtypes=NUMBER)
def _pow(b: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == F32:
        return elementwise("pow", out, x, y)

    # The kernel for int32 goes through floating point, and there is none for int64.
    def square_and_multiply(power: Tensor, base: Tensor, exponent: Tensor) -> list[Tensor]:
        return [core.select(core.equal(exponent % 2, 1), power * base, power), base * base, exponent // 2]

    def any_left(power: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
        return core.reduce(exponent > 0, "any")

    initial = [b.full(out.shape, 1, x.dtype), x, core.maximum(y, 0)]
    power: Tensor = core.while_loop(b, any_left, square_and_multiply, initial)[0]
    return power


@lowers("not", dtypes=(BOOL, *INTEGER))
def _not(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    return tfl("logical_not", out, x) if x.dtype == BOOL else -1 - x


@lowers("xor", dtypes=(BOOL, U32, *INTEGER))
def _xor(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == I64:
        return _joined(halves(x) ^ halves(y))
    return core.not_equal(x, y) if x.dtype == BOOL else elementwise("bitwise_xor", out, x, y)


@lowers("and", dtypes=(BOOL, *INTEGER))
def _and(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == BOOL:
        return elementwise("logical_and", out, x, y)
    if x.dtype == I64:
        return _joined(halves(x) & halves(y))
    # a + b - (a ^ b) is twice a & b, which loses the top bit unless the bottom one is taken off first.
    high_x, high_y = x >> 1, y >> 1
    return high_x + high_y - (high_x ^ high_y) + (x - 2 * high_x) * (y - 2 * high_y)


@lowers("or", dtypes=(BOOL, *INTEGER))
def _or(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    return elementwise("logical_or", out, x, y) if x.dtype == BOOL else (x ^ y) + (x & y)


@lowers("shift_left", dtypes=INTEGER)
def _shift_left(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    return x * _power_of_two(y)


@lowers("shift_right", dtypes=INTEGER)
def _shift_right(_: Builder, out: TensorType, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == I32:
        return elementwise("right_shift", out, x, y)
    return core.select(y < 63, x // _power_of_two(core.minimum(y, 62)), -(x < 0).astype(I64))


def _power_of_two(exponent: Tensor) -> Tensor:
    dtype = exponent.dtype
    powers = [*(1 << bit for bit in range(dtype.bits - 1)), dtype.lowest]
    return core.gather(exponent.builder.constant(powers, dtype), exponent)


def halves(x: Tensor) -> Tensor:
    """The low and the high word, along a new last axis."""
    return tfl("bitcast", TensorType(I32, (*x.shape, 2)), x)


def _joined(halves: Tensor) -> Tensor:
    return tfl("bitcast", TensorType(I64, halves.shape[:-1]), halves)
