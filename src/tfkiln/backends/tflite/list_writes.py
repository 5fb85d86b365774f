"""Fills a list without copying all of it in every iteration.

LiteRT copies what a loop carries, and the format lets no operator overwrite its operand. So the loop becomes a nest.
The innermost level carries a buffer of a few rows for each list, each level around it a larger one, and only the
outermost the list itself. A row is copied a few times at each level, however long the list is.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import islice
from typing import NamedTuple

from tfkiln import core
from tfkiln.backends.tflite.list_buffers import Buffer, Buffering, Journal, LoopList, Window, at_most
from tfkiln.backends.tflite.loops import condition_of, entering
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Function, Op
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dims import max_dim, product, provably_le, symbols_of
from tfkiln.ir.dtypes import I32

_MOST_ITERATIONS = (32, 256, 2048, 16384)
"""Of one run at each level, from the innermost."""
_SEARCHED_LEVELS = 3
"""A read searches the journal of every level, which must therefore not be too long."""
_SHORTEST = 2 * _MOST_ITERATIONS[0]
_SMALLEST_BYTES = 1 << 14
"""A list of no more rows or bytes than these is quicker to copy."""


def buffer_list_writes(function: Function) -> None:
    for loop in [op for op in function.body.walk_inner_first() if op.name == "core.while"]:
        if lists := [found for slot in range(len(loop.results)) if (found := _list_in(loop, slot))]:
            _Nest(Builder(function, before=loop), loop, lists).replace_loop()


def _list_in(loop: Op, slot: int) -> LoopList | None:
    condition, body = loop.blocks
    before, write = body.arguments[slot], body.yielded[slot].producer("core.dynamic_update_slice")
    if write is None or write.operands[0] is not before or len(write.attrs["axes"]) != 1:
        return None
    if condition.arguments[slot].users or before in body.yielded or body.yielded.count(write.result) > 1:
        return None
    reads = [user for value in (before, write.result) for user in value.users if user not in (write, body.terminator)]
    found, type = LoopList(loop, slot, write, reads), before.type
    if any(op.kind != "dynamic_slice" or (*op.attrs["axes"], *op.attrs["sizes"]) != (found.axis, 1) for op in reads):
        return None
    is_small = provably_le(product(type.shape) * type.dtype.bits, 8 * _SMALLEST_BYTES)
    is_regular = isinstance(found.height, int) and found.height > 0 and symbols_of(type.shape).isdisjoint(loop.binds)
    return found if is_regular and not is_small and not provably_le(found.length, _SHORTEST) else None


class _Progress(NamedTuple):
    proceeds: Tensor
    """The original condition, which is computed once after each iteration."""
    held: Tensor
    """How many iterations the buffers hold."""
    buffers: list[Buffer]
    carried: list[Tensor]
    """What the original loop carries. Its lists here stay as they were before the nest."""


class _Nest:
    def __init__(self, b: Builder, loop: Op, lists: Sequence[LoopList]) -> None:
        self.b, self.loop = b, loop
        self.others = [slot for slot in range(len(loop.results)) if slot not in {rows.slot for rows in lists}]
        longest = reduce(max_dim, (rows.length for rows in lists))
        limits = [limit for limit in _MOST_ITERATIONS if not provably_le(longest, 2 * limit)]
        windows = [Window.onto(b, rows, limits) for rows in lists]
        journalled = [rows for rows, window in zip(lists, windows, strict=True) if window is None]
        self.iterations: Sequence[Dim] = limits
        if journalled:  # A journal has a row for each iteration, so that of a short list must not have them all.
            first, *rest = limits[: _SEARCHED_LEVELS if any(rows.reads for rows in journalled) else None]
            self.iterations = [first, *(at_most(b, 2 * journalled[0].length + first, limit) for limit in rest)]
        self.lists: list[Buffering] = [
            window or Journal.of(b, rows, self.iterations) for rows, window in zip(lists, windows, strict=True)
        ]

    def replace_loop(self) -> None:
        def flush(proceeds: Tensor, *carried: Tensor) -> list[Tensor]:
            wholes = [Buffer([carried[each.rows.slot]]) for each in self.lists]
            run = self._run(len(self.iterations) - 1, proceeds, carried, [wholes])
            for each, whole, buffer in zip(self.lists, wholes, run.buffers, strict=True):
                (run.carried[each.rows.slot],) = each.merged(whole, buffer, None)
            return [run.proceeds, *run.carried]

        b, initial = self.b, self.b.operands(self.loop)
        proceeds = condition_of(self.loop, initial)
        for each in self.lists:
            initial[each.rows.slot] = each.entering(initial[each.rows.slot])
        nest = core.while_loop(b, lambda go, *_: go, flush, [proceeds, *initial])[0].value.op
        results = list(map(b.wrap, _with_the_sizes_of(self.loop, nest).results[1:]))
        for each in self.lists:
            results[each.rows.slot] = each.leaving(results[each.rows.slot])
        self.loop.replace([result.value for result in results])

    def _run(self, level: int, proceeds: Tensor, carried: Sequence[Tensor], outer: list[list[Buffer]]) -> _Progress:
        """Iterate until the buffers of this level are used up. `outer` has those of each level around it."""
        opened = [each.opened(level, buffer, carried) for each, buffer in zip(self.lists, outer[-1], strict=True)]

        def packed(now: _Progress) -> list[Tensor]:
            parts = (part for buffer in now.buffers for part in buffer.parts)
            return [now.proceeds, now.held, *parts, *(now.carried[slot] for slot in self.others)]

        def unpacked(proceeds: Tensor, held: Tensor, *state: Tensor) -> _Progress:
            rest = iter(state)
            buffers = [Buffer(list(islice(rest, len(buffer.parts))), buffer.base) for buffer in opened]
            changed = dict(zip(self.others, rest, strict=True))
            return _Progress(proceeds, held, buffers, [changed.get(slot, x) for slot, x in enumerate(carried)])

        def step(*state: Tensor) -> list[Tensor]:
            now = unpacked(*state)
            if level == 0:
                return packed(self._iterate(now, outer))
            run = self._run(level - 1, now.proceeds, now.carried, [*outer, now.buffers])
            pairs = zip(self.lists, now.buffers, run.buffers, strict=True)
            buffers = [Buffer(each.merged(ours, inner, now.held)) for each, ours, inner in pairs]
            return packed(_Progress(run.proceeds, now.held + run.held, buffers, run.carried))

        last = self.b.from_dims(self.iterations[level] - (self.iterations[level - 1] if level else 1))
        start = packed(_Progress(proceeds, self.b.constant(0, I32), opened, list(carried)))
        return unpacked(*core.while_loop(self.b, lambda go, held, *_: go & (held <= last), step, start))

    def _iterate(self, now: _Progress, outer: list[list[Buffer]]) -> _Progress:
        """The original body and condition, with each access to a list made to its buffers."""
        body, buffers = self.loop.blocks[1], []
        # The copy of the body sees each list as it was, since its accesses are about to be redirected.
        lists = {each.rows.slot: self.b.operands(self.loop)[each.rows.slot] for each in self.lists}
        cloner = entering(self.loop, body, [lists.get(slot, x) for slot, x in enumerate(now.carried)])
        carried = list(map(self.b.wrap, cloner.inline(body, self.b.block)))
        for each, innermost, *others in zip(self.lists, now.buffers, *outer, strict=True):
            write = cloner[each.rows.write.result].op
            assert write is not None
            b = Builder(self.b.function, before=write)
            (written,), (_, rows, index) = _with(b, [innermost]), b.operands(write)
            written = written._replace(parts=each.written(written, rows, index, b.wrap(now.held.value)))
            for original in each.rows.reads:
                read = cloner[original.result].op
                assert read is not None
                b, seen = Builder(b.function, before=read), written if read.operands[0] is write.result else innermost
                read.replace([each.read(_with(b, [*others, seen]), b.operands(read)[1]).value])
            write.erase()
            carried[each.rows.slot] = now.carried[each.rows.slot]
            buffers.append(written)
        return _Progress(condition_of(self.loop, carried), now.held + 1, buffers, carried)


def _with(b: Builder, buffers: Sequence[Buffer]) -> list[Buffer]:
    """The same buffers, for ops to be built on them where `b` inserts."""
    return [Buffer([b.wrap(part.value) for part in buffer.parts], buffer.base) for buffer in buffers]


def _with_the_sizes_of(loop: Op, nest: Op) -> Op:
    """The ops that follow still name the sizes that `loop` bound, so the nest must bind them under those names."""
    names = {
        str(new): old
        for before, after in zip(loop.results, nest.results[1:], strict=True)
        for old, new in zip(before.type.dims or (), after.type.dims or (), strict=True)
        if str(new) in nest.binds
    }
    renamed = loop.block.insert(Cloner(sizes=names).op(nest), nest)
    nest.erase()
    return renamed
