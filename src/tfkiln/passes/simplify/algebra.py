"""Folding and algebraic identities. Apart from a cube, none changes how a result is rounded."""

import math
from typing import Any

from tfkiln import core
from tfkiln.analysis.regrouping import last_bit_shows
from tfkiln.core import Builder, Tensor, folding
from tfkiln.core.definitions import DEFINITIONS
from tfkiln.ir import DType, Op
from tfkiln.ir.dims import provably_le
from tfkiln.ir.dtypes import BOOL
from tfkiln.rewrite.patterns import node, var
from tfkiln.rewrite.rules import Rules

rules = Rules()

ELEMENTWISE = tuple(name for name, definition in DEFINITIONS.items() if definition.elementwise)
_FOLDABLE = [name for name, definition in DEFINITIONS.items() if definition.evaluate and not definition.data_dependent]


def like_result(x: Tensor, op: Op) -> Tensor:
    """`x`, broadcast as an elementwise `op` would have broadcast it."""
    shape = op.result.type.shape
    return x if x.shape == shape else x.builder.emit("broadcast", x, shape=shape)


@rules.on(*(name for name in _FOLDABLE if name != "core.constant"))
def fold(b: Builder, op: Op) -> list[Tensor] | None:
    """2 + 3 -> 5"""
    if not all(operand.producer("core.constant", "core.dims") for operand in op.operands):
        return None
    if not op.operands and folding.is_symbolic(op.attrs):
        return None
    results = b.emit_all(op.kind, *b.operands(op), **op.attrs)
    if unfolded := results[0].producer(op.kind):
        unfolded.erase()
        return None
    return results


@rules.on("check")
def drop_passed_check(b: Builder, op: Op) -> list[Tensor] | None:
    """check(true) -> nothing"""
    return [] if op.operands[0].constant else None


@rules.on("require")
def drop_proved_requirement(b: Builder, op: Op) -> list[Tensor] | None:
    """require(n <= n + 1) -> nothing"""
    left, right = op.attrs["left"], op.attrs["right"]
    return [] if left == right or (op.attrs["relation"] == "<=" and provably_le(left, right)) else None


@rules.on("stop_gradient")
def drop_stop_gradient(b: Builder, op: Op) -> Tensor:
    """stop_gradient(x) -> x, since gradients are taken before optimising"""
    return b.wrap(op.operands[0])


@rules.on("add", "mul", "and", "or", "max", "min")
def constant_last(b: Builder, op: Op) -> Tensor | None:
    """c + x -> x + c"""
    x, y = b.operands(op)
    return b.emit(op.kind, y, x) if x.constant is not None and y.constant is None else None


@rules.on("add", "sub", "mul", "div", "pow", "and", "or")
def drop_neutral(b: Builder, op: Op) -> Tensor | None:
    """x + 0 -> x, x * 1 -> x, x and true -> x"""
    x, y = b.operands(op)
    neutral = 0 if op.kind in ("add", "sub", "or") else 1
    if op.kind == "and" and x.dtype != BOOL:
        neutral = -1  # All bits are set.
    if y.splat == neutral:
        return like_result(x, op)
    return like_result(y, op) if op.kind in ("add", "mul", "and", "or") and x.splat == neutral else None


@rules.on("and", "or")
def absorb(b: Builder, op: Op) -> Tensor | None:
    """x and false -> false, x or x -> x"""
    x, y = b.operands(op)
    absorbs = x.dtype == BOOL and y.splat == (op.kind == "or")
    return like_result(y, op) if absorbs or x.value is y.value else None


@rules.on("sub")
def subtract_by_adding(b: Builder, op: Op) -> Tensor | None:
    """x - c -> x + (-c)"""
    x, y = b.operands(op)
    return x + -y if y.constant is not None and x.constant is None and x.dtype.is_float else None


@rules.on("div")
def divide_by_multiplying(b: Builder, op: Op) -> Tensor | None:
    """x / 8 -> x * 0.125, where the reciprocal is exact"""
    x, y = b.operands(op)
    divisor: Any = y.splat
    if divisor is None or not x.dtype.is_float or math.frexp(divisor)[0] != 0.5 or not 2**-12 <= divisor <= 2**12:
        return None
    return like_result(x * (1 / float(divisor)), op)


@rules.on("pow")
def multiply_out(b: Builder, op: Op) -> Tensor | None:
    """x ** 3 -> x * x * x"""
    x, y = b.operands(op)
    if y.splat == 2:
        return like_result(x * x, op)
    return like_result(x * x * x, op) if y.splat == 3 and not last_bit_shows(op.result) else None


@rules.on("select")
def select_known(b: Builder, op: Op) -> Tensor | None:
    """select(true, x, y) -> x, select(c, x, x) -> x"""
    condition, x, y = b.operands(op)
    if x.value is y.value:
        return like_result(x, op)
    return None if condition.splat is None else like_result(x if condition.splat else y, op)


@rules.on("select")
def select_by_logic(b: Builder, op: Op) -> Tensor | None:
    """select(c, x, false) -> c and x, select(c, true, y) -> c or y"""
    condition, x, y = b.operands(op)
    if x.dtype != BOOL or not condition.shape == x.shape == y.shape:
        return None
    if y.value is condition.value or y.splat == 0:
        return condition & x
    return condition | y if x.value is condition.value or x.splat == 1 else None


@rules.match(*(node(kind, node(kind, var("x"))) for kind in ("not", "neg")))
def cancel_twice(b: Builder, op: Op, x: Tensor) -> Tensor:
    """-(-x) -> x"""
    return x


@rules.match(node("cast", node("cast", var("x"), dtype=var("between"))))
def drop_exact_cast(b: Builder, op: Op, x: Tensor, between: DType) -> Tensor | None:
    """int32(int64(x)) -> int32(x), where the inner cast loses nothing"""
    exact = x.dtype == BOOL or (x.dtype.kind == between.kind and x.dtype.bits < between.bits)
    return x.astype(op.result.type.dtype) if exact else None


@rules.on(*ELEMENTWISE)
def broadcast_afterwards(b: Builder, op: Op) -> Tensor | None:
    """broadcast(x) + y -> broadcast(x + y)"""
    inner = [operand.producer("core.broadcast") for operand in op.operands]
    if not any(inner):
        return None
    operands = [b.wrap(made.operands[0] if made else value) for made, value in zip(inner, op.operands, strict=True)]
    shape = core.broadcast_shapes(*(operand.shape for operand in operands))
    # A size that is spelt in a new way would cost more than the broadcast does.
    if any(ours not in (1, wanted) for ours, wanted in zip(shape[::-1], op.result.type.shape[::-1], strict=False)):
        return None
    return like_result(b.emit(op.kind, *operands, **op.attrs), op)
