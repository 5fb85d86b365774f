"""Adds and removes loop-carried values, and the results of branches. It works on any vocabulary."""

from collections.abc import Collection, Sequence

from tfkiln.ir import Op, Role, TensorType, Value


def carry(loop: Op, initial: Value, type: TensorType | None = None) -> tuple[Value, Value, Value]:
    """Add a loop-carried value, and give it as the condition, the body and the ops after the loop see it.

    The body passes it on unchanged until `set_yielded` is called.
    """
    type = type or initial.type
    condition, body = loop.blocks
    loop.set_operands([*loop.operands, initial])
    arguments = condition.add_argument(type), body.add_argument(type)
    body.terminator.set_operands([*body.yielded, arguments[1]])
    return *arguments, loop.add_result(type)


def set_yielded(loop: Op, index: int, value: Value) -> None:
    terminator = loop.blocks[1].terminator
    operands = list(terminator.operands)
    operands[index] = value
    terminator.set_operands(operands)


def merge(branch: Op, values: Sequence[Value], type: TensorType | None = None) -> Value:
    """Add a result to a branch, which is `values[i]` when region `i` is taken."""
    for block, value in zip(branch.blocks, values, strict=True):
        block.terminator.set_operands([*block.yielded, value])
    return branch.add_result(type or values[0].type)


def suppliers(op: Op) -> list[Op]:
    """The ops whose operands become the results of a loop or a branch, position by position."""
    if op.role is Role.LOOP:
        return [op, op.blocks[1].terminator]
    return [arm.terminator for arm in op.blocks]


def drop(op: Op, indices: Collection[int]) -> None:
    """Remove the loop-carried values, or the results of a branch, at these positions."""

    def kept(values: Sequence[Value]) -> list[Value]:
        return [value for index, value in enumerate(values) if index not in indices]

    for supplier in suppliers(op):
        supplier.set_operands(kept(supplier.operands))
    if op.role is Role.LOOP:
        for block in op.blocks:
            block.arguments = kept(block.arguments)
    op.results = kept(op.results)
