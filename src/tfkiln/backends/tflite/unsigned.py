"""The uint64 ops in which the top bit matters, from int64 ops. Stateless random numbers are made of these."""

from tfkiln import core
from tfkiln.backends.tflite.lowerings.integers import halves
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op
from tfkiln.ir.dtypes import I64, U32, U64
from tfkiln.rewrite.rules import Rules

rules = Rules()


def _signed(x: Tensor) -> Tensor:
    return core.bitcast(x, I64)


def _in_order(x: Tensor) -> Tensor:
    """Signed integers that compare as `x` does."""
    return _signed(x) + I64.lowest


@rules.on("less", "less_equal", "max", "min")
def compare(b: Builder, op: Op) -> Tensor | None:
    x, y = b.operands(op)
    if x.dtype != U64:
        return None
    if op.kind in ("max", "min"):
        return core.select(x < y if op.kind == "min" else y < x, x, y)
    return b.emit(op.kind, _in_order(x), _in_order(y))


@rules.on("shift_right")
def shift_zeros_in(b: Builder, op: Op) -> Tensor | None:
    x, y = b.operands(op)
    if x.dtype != U64:
        return None
    if y.splat == 32 and x.type == op.result.type:
        return core.bitcast(halves(x)[..., 1], U32).astype(U64)
    bits, count = _signed(x), _signed(y)
    # Adding one just above the copies of the sign bit carries them all out.
    return core.bitcast((bits >> count) + (bits < 0).astype(I64) * (b.constant(2, I64) << 63 - count), U64)


@rules.on("div", "floor_div", "rem", "floor_mod")
def divide(b: Builder, op: Op) -> Tensor | None:
    """Half of the dividend fits int64, and twice its quotient is at most one short."""
    x, y = b.operands(op)
    if x.dtype != U64:
        return None
    y = core.maximum(y, 1)
    estimate = core.bitcast(core.select(_signed(y) < 0, 0, _signed(x >> 1) // _signed(y) * 2), U64)
    quotient = estimate + (y <= x - estimate * y).astype(U64)
    return quotient if op.kind.endswith("div") else x - quotient * y
