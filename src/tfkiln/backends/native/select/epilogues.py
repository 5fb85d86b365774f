"""What a product's kernel can do to its results while they are still in registers."""

import math
from dataclasses import dataclass, field

import numpy as np

from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.backends.native.select.matrices import Matrix
from tfkiln.backends.native.select.plan import Plan
from tfkiln.ir import Array, Op, Value
from tfkiln.ir.dims import product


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
    while _take_linear_step(plan, epilogue, matrix, may_add):
        pass
    for take in (_take_clamp, _take_function, _take_self_gate):
        if take(plan, epilogue):
            break
    # A reshape costs nothing where it is, and a result in its own shape can feed a fused layer.
    while epilogue.ops and epilogue.ops[-1].name == "core.reshape":
        epilogue.result = epilogue.ops.pop().operands[0]
    return epilogue


def other_operand(op: Op | None, name: str, value: Value) -> Value | None:
    """If `op` is this commutative op on `value` and something that does not widen it, then that something."""
    if op is None or op.name != name or op.result.type != value.type or op.operands.count(value) != 1:
        return None
    return op.operands[op.operands[0] is value]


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


def _take_linear_step(plan: Plan, epilogue: Epilogue, matrix: Matrix, may_add: bool) -> bool:
    x, op, columns = epilogue.result, plan.next_op(epilogue.result), matrix.values.shape[1]
    if op is None:
        return False
    term = other_operand(op, "core.add", x)
    factors = per_column(other_operand(op, "core.mul", x), x, columns)
    if (bias := per_column(term, x, columns)) is not None:
        epilogue.bias = bias if epilogue.bias is None else epilogue.bias + bias
    elif may_add and term and product(term.type.shape) == product(x.type.shape) and not epilogue.addend:
        epilogue.addend = term
    elif factors is not None and not epilogue.addend and matrix.scaled(epilogue.scale).can_take(factors):
        epilogue.scale = factors if epilogue.scale is None else epilogue.scale * factors
        epilogue.bias = None if epilogue.bias is None else epilogue.bias * factors
    elif op.name != "core.reshape":
        return False
    epilogue.take(op)
    return True


def _take_clamp(plan: Plan, epilogue: Epilogue) -> bool:
    bounds = {"core.max": -math.inf, "core.min": math.inf}
    while (op := plan.next_op(epilogue.result)) and op.name in bounds and math.isinf(bounds[op.name]):
        bound = scalar_of(other_operand(op, op.name, epilogue.result))
        if bound is None or not math.isfinite(bound):
            break
        low, high = (bounds | {op.name: bound}).values()
        if low > high:
            break
        bounds[op.name] = bound
        epilogue.activation = struct(function="KILN_CLAMP", low=low, high=high)
        epilogue.take(op)
    return epilogue.activation is not None


def _take_function(plan: Plan, epilogue: Epilogue) -> bool:
    op = plan.next_op(epilogue.result)
    if op is None:
        return False
    gelu = "KILN_GELU_TANH" if op.attrs.get("approximate") else "KILN_GELU"
    function = {"core.logistic": "KILN_SIGMOID", "core.tanh": "KILN_TANH", "core.gelu": gelu}.get(op.name)
    if function:
        epilogue.activation = struct(function=function)
        epilogue.take(op)
    return function is not None


def _take_self_gate(plan: Plan, epilogue: Epilogue) -> bool:
    """The activations that use their input more than once."""
    x = epilogue.result
    for first in x.users:
        for match in (_swish, _hard_swish, _leaky_relu):
            found = match(plan, x, first) if first.parent is x.block and first not in plan.claimed else None
            if found and set(x.users) <= set(found[1]):
                epilogue.activation = found[0]
                epilogue.take(*found[1])
                return True
    return False


def _swish(plan: Plan, x: Value, first: Op) -> tuple[Struct, list[Op]] | None:
    """x * logistic(x)"""
    last = plan.next_op(first.result) if first.name == "core.logistic" else None
    if last and other_operand(last, "core.mul", first.result) is x:
        return struct(function="KILN_SWISH"), [first, last]
    return None


def _hard_swish(plan: Plan, x: Value, first: Op) -> tuple[Struct, list[Op]] | None:
    """x * clamp(x + 3, 0, 6) / 6, with its factors in either order."""
    if scalar_of(other_operand(first, "core.add", x)) != 3:
        return None
    ops, steps = [first], list[tuple[str, float | None]]()
    while len(steps) < 4 and (op := plan.next_op(ops[-1].result)) and len(op.operands) == 2:
        so_far = ops[-1].result
        other = other_operand(op, op.name, so_far)
        if op.name == "core.div" and op.operands[0] is so_far and scalar_of(other) == 6:
            steps.append(("mul", _SIXTH))
        else:
            steps.append(("gate", 0) if op.name == "core.mul" and other is x else (op.kind, scalar_of(other)))
        ops.append(op)
    if set(steps[:2]) == {("max", 0), ("min", 6)} and set(steps[2:]) == {("gate", 0), ("mul", _SIXTH)}:
        return struct(function="KILN_HARD_SWISH"), ops
    return None


_SIXTH = float(np.float32(1 / 6))


def _leaky_relu(plan: Plan, x: Value, first: Op) -> tuple[Struct, list[Op]] | None:
    """select(0 < x, x, x * slope)"""
    slope = scalar_of(other_operand(first, "core.mul", x))
    last = plan.next_op(first.result) if slope is not None else None
    if last is None or last.name != "core.select" or last.operands[1:] != (x, first.result):
        return None
    test = last.operands[0].producer("core.less")
    if test and plan.next_op(test.result) and test.operands[1] is x and scalar_of(test.operands[0]) == 0:
        return (
            (struct(function="KILN_LEAKY_RELU", slope=slope), [first, test, last])
            if last.result.type == x.type
            else None
        )
    return None
