"""What a product's kernel can do to its results while they are still in registers."""

import math
from dataclasses import dataclass, field

import numpy as np

from tfkiln.analysis import regrouping
from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.backends.native.select.matrices import Matrix
from tfkiln.backends.native.select.plan import Plan
from tfkiln.ir import Array, Op, Value
from tfkiln.ir.dims import product

_FUNCTIONS = {
    "core.logistic": "KILN_SIGMOID",
    "core.tanh": "KILN_TANH",
    "core.swish": "KILN_SWISH",
    "core.hard_swish": "KILN_HARD_SWISH",
}


@dataclass
class Epilogue:
    """result = activation(product * scale + bias + addend), where `scale` and `bias` have a number for each column."""

    result: Value
    ops: list[Op] = field(default_factory=list)
    scale: Array | None = None
    bias: Array | None = None
    addend: Value | None = None
    activation: Struct | None = None

    def take(self, *ops: Op) -> None:
        self.ops += ops
        self.result = ops[-1].result


def follow_epilogue(plan: Plan, start: Value, matrix: Matrix, may_add: bool = True) -> Epilogue:
    epilogue = Epilogue(start)
    assert start.op
    while _take_linear_step(plan, epilogue, start.op.operands[1], matrix, may_add):
        pass
    _take_activation(plan, epilogue)
    # A reshape costs nothing where it is, and a result in its own shape can feed a fused layer.
    while epilogue.ops and epilogue.ops[-1].name == "core.reshape":
        epilogue.result = epilogue.ops.pop().operands[0]
    return epilogue


def other_operand(op: Op | None, name: str, value: Value) -> Value | None:
    """If `op` is this commutative op on `value` and something that does not widen it, then that something."""
    if op is None or op.name != name or op.result.type != value.type or op.operands.count(value) != 1:
        return None
    left, right = op.operands
    return right if left is value else left


def scalar_of(value: Value | None) -> float | None:
    array = value.constant if value else None
    return float(array.item()) if array is not None and array.size == 1 else None


def per_column(value: Value | None, like: Value, columns: int) -> Array | None:
    """A constant that broadcasts to the same row for every row of `like`, seen as a matrix: that row."""
    array = value.constant if value else None
    if array is None:
        return None
    shape = like.type.shape
    for axis in reversed(range(len(shape) + 1)):
        inner = [dim for dim in shape[axis:] if isinstance(dim, int)]
        if product(shape[axis:]) == columns and math.prod(array.shape[: max(0, array.ndim - len(inner))]) == 1:
            return np.broadcast_to(array.reshape(array.shape[max(0, array.ndim - len(inner)) :]), inner).reshape(
                columns
            )
    return None


def _take_linear_step(plan: Plan, epilogue: Epilogue, weights: Value, matrix: Matrix, may_add: bool) -> bool:
    x, op, columns = epilogue.result, plan.next_op(epilogue.result), matrix.values.shape[1]
    if op is None:
        return False
    term = other_operand(op, "core.add", x)
    factors = per_column(other_operand(op, "core.mul", x), x, columns)
    if (bias := per_column(term, x, columns)) is not None:
        if not regrouping.may_move_terms(weights, op.result, bias):
            return False
        epilogue.bias = bias if epilogue.bias is None else epilogue.bias + bias
    elif may_add and term and product(term.type.shape) == product(x.type.shape) and not epilogue.addend:
        epilogue.addend = term
    elif factors is not None and not epilogue.addend and matrix.scaled(epilogue.scale).can_take(factors, op.result):
        epilogue.scale = factors if epilogue.scale is None else epilogue.scale * factors
        epilogue.bias = None if epilogue.bias is None else epilogue.bias * factors
    elif op.name != "core.reshape":
        return False
    epilogue.take(op)
    return True


def _take_activation(plan: Plan, epilogue: Epilogue) -> None:
    op = plan.next_op(epilogue.result)
    if op and (activation := _describe_activation(op)):
        epilogue.activation = activation
        epilogue.take(op)


def _describe_activation(op: Op) -> Struct | None:
    """The `kiln_activation` that does `op`, if there is one."""
    match op.name:
        case "core.clamp":
            return struct(function="KILN_CLAMP", low=op.attrs["low"], high=op.attrs["high"])
        case "core.leaky_relu" if math.isfinite(op.attrs["alpha"]):
            return struct(function="KILN_LEAKY_RELU", slope=op.attrs["alpha"])
        case "core.gelu":
            return struct(function="KILN_GELU_TANH" if op.attrs["approximate"] else "KILN_GELU")
    return struct(function=_FUNCTIONS[op.name]) if op.name in _FUNCTIONS else None
