"""Inserts the copies after which every op that updates or hands on a buffer is the last to need it."""

from collections import defaultdict

from tfkiln.backends.native import vocabulary
from tfkiln.ir import Block, Function, Op, Role, Value


def insert_copies(function: Function) -> None:
    """Copy a buffer wherever an op would update it in place, or pass it on, while something else still needs it."""
    for result in function.results:
        _prefer_own_memory(result)
    everything = list(function.walk())
    order = {op: position for position, op in enumerate(everything)}
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in everything:
        for operand in op.operands:
            for value in vocabulary.views_down(operand):
                readers[value].append(op)
    for op in everything:
        operands = list(op.operands)
        for at, alias in enumerate(vocabulary.aliased_results(op)):
            if not vocabulary.is_scalar(alias) and not _can_take(op, operands, at, readers, order):
                operands[at] = _copy(operands[at], op)
        op.set_operands(operands)
    finish = function.body.terminator
    finish.set_operands([value if _outlives_call(value) else _copy(value, finish) for value in finish.operands])


def _prefer_own_memory(result: Value) -> None:
    """A result that might only have been a view would be copied even when it was not. So it is always computed."""
    for value in vocabulary.views_down(result):
        if value.op and "unless_dense" in value.op.attrs:
            del value.op.attrs["unless_dense"]
            return


def _copy(value: Value, before: Op) -> Value:
    return before.block.insert(Op(vocabulary.COPY, [value], [value.type], location=before.location), before).result


def _outlives_call(value: Value) -> bool:
    source = vocabulary.views_down(value)[-1]
    return source.op is not None and not vocabulary.is_scalar(source)


def _can_take(op: Op, operands: list[Value], at: int, readers: dict[Value, list[Op]], order: dict[Op, int]) -> bool:
    *views, source = vocabulary.views_down(operands[at])
    if not _is_owned(source) or any(not (view.op and view.op.attrs.get("offset") == 0) for view in views):
        return False
    if any(other != at and source in vocabulary.views_down(operand) for other, operand in enumerate(operands)):
        return False
    blocks = _blocks_between(op, source.block)
    if any(block.op and block.op.role is not Role.BRANCH for block in blocks):
        return False
    other_arms = {arm for block in blocks if block.op for arm in block.op.blocks if arm is not block}
    later = (reader for reader in readers[source] if order[reader] > order[op])
    return all(other_arms.intersection(_blocks_between(reader, source.block)) for reader in later)


def _is_owned(value: Value) -> bool:
    if vocabulary.is_scalar(value):
        return False
    if value.op:
        return value.constant is None
    loop = value.block.op
    return loop is not None and value.block is loop.blocks[1]


def _blocks_between(op: Op, outer: Block) -> list[Block]:
    """Those that hold `op` and are inside `outer`."""
    blocks, block = [], op.block
    while block is not outer:
        assert block.op is not None
        blocks.append(block)
        block = block.op.block
    return blocks
