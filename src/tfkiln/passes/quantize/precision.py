"""Which ops of an int8 model compute in 16 bits, and which results are worth rounding at all."""

from tfkiln.ir import Function, Op, Role, Value
from tfkiln.passes.quantize.units import LAYERS, has_kernel, integer_operands, keeps_grid

_MOST_STEPS_TO_A_SQUARE = 6


def needing_sixteen_bits(function: Function) -> set[Op]:
    """Loops, whose errors add up, with the layers that feed them. And a norm's variance, which spans many octaves."""
    wide: set[Op] = set()
    for op in function.walk():
        if op.role is Role.LOOP:
            inside = [inner for block in op.blocks for inner in block.walk()]
            wide.update([op], inside, *(_back_to_a_layer(x) for inner in inside for x in inner.operands))
        elif op.name == "core.rsqrt":
            wide.update([op], op.result.users, _back_to_a_square(op.operands[0]))
    return wide


def _back_to_a_layer(value: Value) -> list[Op]:
    ops = []
    while (op := value.op) and op.name.startswith("core.") and op.operands and not op.regions:
        ops.append(op)
        if op.name in LAYERS:
            return ops
        if not keeps_grid(op) and not (op.kind == "add" and op.operands[1].constant is not None):
            break
        value = op.operands[0]
    return []


def _back_to_a_square(value: Value) -> list[Op]:
    ops: list[Op] = []
    while (op := value.op) and op.operands and len(ops) < _MOST_STEPS_TO_A_SQUARE:
        ops.append(op)
        value = op.operands[0]
        if op.name == "core.mul" and op.operands[1] is value:
            return [*ops, *filter(None, [value.producer("core.sub")])]
    return []


def read_only_as_levels(function: Function) -> set[Value]:
    """The values that nothing reads as floats, on their way to a layer with weights or to a trained rounding."""
    found: set[Value] = set()

    def reads_levels(user: Op, value: Value) -> bool:
        if user.name in LAYERS:
            return user.operands[0] is value and user.operands[1].constant is not None
        if not user.name.startswith("core.") or len(user.results) != 1:
            return False
        is_unit = has_kernel(user) and value in integer_operands(user)
        return user.kind == "quantise" or (is_unit and user.result in found)

    for op in reversed(list(function.walk())):
        found.update(x for x in op.results if x.users and all(reads_levels(user, x) for user in x.users))
    return found
