"""Lets layers write their results straight into the concatenation of channels that they are part of.

The whole is made first, and each part is written as soon as it exists. Whatever else reads a part, or a concatenation
inside this one, reads it as a slice of the whole. So a block that keeps appending channels copies nothing.
"""

from collections.abc import Iterator

from tfkiln import core
from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.select.maps import is_mappable
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Block, Function, Op, Value
from tfkiln.ir.dims import evaluate
from tfkiln.ir.dtypes import F32

_LAYERS = ("core.conv", "core.matmul", "core.max_pool", "core.avg_pool")
_FEWEST_CHANNELS = 16
"""Narrower parts would share their cache lines."""


def concatenate_in_place(function: Function) -> None:
    placed: set[Value] = set()
    for number, op in reversed(list(enumerate(function.body.walk()))):
        if op.parent and _joins_channels(op) and op.result not in placed:
            columns = dict(_parts(op.result, placed))
            if any(_is_made_by_a_layer(part, op.block) for part in columns):
                _build_whole(function, op, columns, number)


def _joins_channels(op: Op) -> bool:
    if op.name != "core.concat" or op.result.type.dtype != F32 or op.attrs["axis"] != len(op.result.type.shape) - 1:
        return False
    return len(op.result.type.shape) > 2 and all(isinstance(part.type.shape[-1], int) for part in op.operands)


def _parts(value: Value, placed: set[Value]) -> Iterator[tuple[Value, int]]:
    """Each concatenation and each part that may live in the whole, with its first column. None lives in two places."""
    pending = [(value, 0)]
    while pending:
        part, column = pending.pop()
        if part in placed:
            continue
        placed.add(part)
        yield part, column
        if part.op and part.block is value.block and _joins_channels(part.op):
            for operand in part.op.operands:
                pending.append((operand, column))
                column += evaluate(operand.type.shape[-1], {})


def _is_made_by_a_layer(value: Value, block: Block, depth: int = 6) -> bool:
    op = value.op
    if op is None or op.block is not block or evaluate(value.type.shape[-1], {}) < _FEWEST_CHANNELS:
        return False
    if op.name in _LAYERS:
        return True
    inner = (x for x in op.operands if x.type == value.type)
    return depth > 0 and is_mappable(op) and any(_is_made_by_a_layer(x, block, depth - 1) for x in inner)


def _build_whole(function: Function, root: Op, columns: dict[Value, int], number: int) -> None:
    block, type = root.block, root.result.type
    joins = {part.op for part in columns if part.op and part.block is block and _joins_channels(part.op)}
    early = {part for part in columns if _is_made_by_a_layer(part, block)}
    written: set[Value] = set()
    whole: Tensor | None = None

    def write(before: Op, part: Value, column: int) -> Tensor:
        b = Builder(function, before)
        b.location = part.op.location if part.op else before.location
        # The attribute keeps two wholes of one type from being merged.
        old = whole or b.insert(vocabulary.EMPTY, [], [type], {"number": number})[0]
        starts = (*[0] * (len(type.shape) - 1), column)
        made = b.insert(vocabulary.WRITE, [old, b.wrap(part)], [type], {"starts": starts, "room": 0})
        return made[0]

    for op in block.ops():
        if op in joins:
            column = columns[op.result]
            for part in op.operands:
                if part not in written or columns[part] != column:
                    whole = write(
                        op, _as_slice(function, op, whole, part, columns) if part in written else part, column
                    )
                column += evaluate(part.type.shape[-1], {})
            written.add(op.result)
        else:
            for user in op.walk():
                for part in written.intersection(user.operands):
                    user.replace_operand(part, _as_slice(function, op, whole, part, columns))
            if op.next and op.results and op.results[0] in early:
                whole = write(op.next, op.result, columns[op.result])
                written.add(op.result)
    for op in reversed(block.ops()):
        if op in joins:
            op.erase()


def _as_slice(function: Function, before: Op, whole: Tensor | None, part: Value, columns: dict[Value, int]) -> Value:
    assert whole
    b = Builder(function, before)
    return core.slice_along(b.wrap(whole.value), -1, columns[part], part.type.shape[-1]).value
