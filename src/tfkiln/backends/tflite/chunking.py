"""Runs a loop that fills lists in chunks of turns.

A turn that copies its lists is slow when they are long, and one that writes in place (see `in_place`) has its kernels
prepared anew. With chunks, a turn copies a few rows, and only each chunk is written in place.
"""

from tfkiln import core
from tfkiln.analysis.loops import CountedLoop, counted_loop, is_in_range
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Function, Op, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dims import provably_le
from tfkiln.ir.dtypes import F32

ROWS = 32


def mark_safe_reads(function: Function) -> None:
    """Note the slices that need no clamping, while loops can still be analysed."""
    for op in function.walk():
        if op.name == "core.dynamic_slice" and op.operands[0].type.dtype == F32:
            x, *starts = op.operands
            windows = zip(starts, op.attrs["axes"], op.attrs["sizes"], strict=True)
            op.attrs["in_range"] = all(is_in_range(start, x.type.shape[axis] - size) for start, axis, size in windows)


def can_test_twice(loop: Op) -> bool:
    """Nested loops test the condition twice where a run begins or ends, so it must give the same answer each time."""
    return not any(op.name in ("core.random", "tfl.custom") for op in loop.blocks[0].walk())


def run_in_chunks(function: Function) -> None:
    for loop in [op for op in function.body.walk_inner_first() if op.name == "core.while" and not op.binds]:
        if can_test_twice(loop) and (counted := counted_loop(loop)):
            writes = {slot: write for slot in range(len(loop.results)) if (write := _row_write(counted, slot))}
            if writes:
                _nest(Builder(function, before=loop), counted, writes)


def add_spare_rows(function: Function) -> None:
    """A body is prepared even if it never runs, and DYNAMIC_UPDATE_SLICE cannot be prepared on a list of no rows."""
    for loop in [op for op in function.walk() if op.name == "core.while"]:
        condition, body = loop.blocks
        for slot, rows in enumerate(body.arguments):
            write = body.yielded[slot].producer("core.dynamic_update_slice")
            if write is None or write.operands[0] is not rows or provably_le(1, height := rows.type.shape[0]):
                continue
            holders = condition.arguments[slot], rows, write.result
            others = [user for value in holders for user in value.users if user not in (write, body.terminator)]
            if str(height) in loop.binds or not all(
                op.attrs.get("axes") == (0,) and (op is write or op.kind == "dynamic_slice") for op in (write, *others)
            ):
                continue
            padded = core.pad_along(Builder(function, before=loop).wrap(loop.operands[slot]), 0, 0, 1)
            loop.set_operands(padded.value if at == slot else x for at, x in enumerate(loop.operands))
            result, users = loop.results[slot], list(loop.results[slot].users)
            for value in (*holders, result):
                value.type = padded.type
            trimmed = Builder(function, before=loop.next).wrap(result)[:height]
            for user in users:
                user.replace_operand(result, trimmed.value)


def _row_write(counted: CountedLoop, slot: int) -> Op | None:
    """The op that writes the row with the counter's number, if the loop does nothing else with a long list."""
    condition, body = counted.loop.blocks
    rows, write = body.arguments[slot], body.yielded[slot].producer("core.dynamic_update_slice")
    if write is None or rows.users != {write: 1} or write.result.users != {body.terminator: 1}:
        return None
    if write.attrs["axes"] != (0,) or condition.arguments[slot].users or provably_le(rows.type.shape[0], ROWS):
        return None
    _, row, index = write.operands
    is_next_row = row.type.shape[0] == 1 and counted.affine(index) == (1, 0)
    return write if is_next_row and is_in_range(index, rows.type.shape[0] - 1) else None


def _nest(b: Builder, counted: CountedLoop, writes: dict[int, Op]) -> None:
    loop = counted.loop

    def proceed(*carried: Tensor) -> Tensor:
        values = dict(zip(loop.blocks[0].arguments, (x.value for x in carried), strict=True))
        cloner = Cloner(values, rebind_in=b.function)
        return b.wrap(cloner.inline(loop.blocks[0], b.block)[0])

    def run_chunk(*carried: Tensor) -> list[Tensor]:
        first, results = carried[counted.slot], list(carried)
        for slot in writes:
            results[slot] = core.dynamic_slice(carried[slot], [first], [ROWS])
        inner = Cloner(rebind_in=b.function).op(loop)
        inner.set_operands(result.value for result in results)
        last = first + ROWS
        b.block.insert(inner)
        _confine(b.function, inner, counted.slot, writes, first.value, last.value)
        results = [b.wrap(result) for result in inner.results]
        for slot in writes:
            results[slot] = core.dynamic_update_slice(carried[slot], results[slot], [first])
        return results

    # The spare rows make room for the last chunk.
    initial = [core.pad_along(x, 0, 0, ROWS) if slot in writes else x for slot, x in enumerate(b.operands(loop))]
    results = core.while_loop(b, proceed, run_chunk, initial)
    for slot in writes:
        results[slot] = results[slot][: loop.results[slot].type.shape[0]]
    loop.replace([result.value for result in results])


def _confine(function: Function, loop: Op, counter: int, slots: dict[int, Op], first: Value, end: Value) -> None:
    """Make `loop` stop when its counter reaches `end`, and write to lists that begin at row `first`."""
    condition, body = loop.blocks
    b = Builder(function, before=condition.terminator)
    proceeds = b.wrap(condition.yielded[0]) & (b.wrap(condition.arguments[counter]) < b.wrap(end))
    condition.terminator.set_operands([proceeds.value])
    for slot in slots:
        write, chunk = body.yielded[slot].op, loop.operands[slot].type
        assert write is not None
        b = Builder(function, before=write)
        write.set_operands([*write.operands[:2], (b.wrap(body.arguments[counter]) - b.wrap(first)).value])
        for value in (condition.arguments[slot], body.arguments[slot], write.result, loop.results[slot]):
            value.type = chunk
