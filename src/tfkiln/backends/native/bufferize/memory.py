"""Gives each buffer a slot of the arena. Buffers whose lives do not overlap share one.

A value that is updated in place stays in its buffer. One that goes round a loop, or out of a branch, from another
buffer than it is expected in gets there by an exchange of the two slots' memory, and never by a copy.

Slots waste room where sizes differ, so under a memory budget or on a microcontroller, the buffers of fixed size are
packed into one slot.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from tfkiln.analysis.memory import BUDGETED
from tfkiln.backends.native import vocabulary
from tfkiln.core import with_dim
from tfkiln.ir import Dim, Function, Op, Role, Shape, Value
from tfkiln.ir.dims import evaluate, product, symbols_of

FIRST_SLOT = 1  # The one before holds the kernels' scratch.
ALIGNMENT = 64
_TYPICAL_SIZE = 16


@dataclass(eq=False)
class Buffer:
    first: int
    last: int
    values: list[Value] = field(default_factory=list)
    is_exchanged: bool = False
    slot: int = -1
    offset: int | None = None
    """Where it begins in its slot, if it is one of those packed."""
    result: int | None = None
    """The function's result that it is, if the caller may supply its memory and so spare a copy."""


class MemoryPlan:
    """`exchanges` has, for a region's terminator, the pairs of buffers to exchange in turn."""

    def __init__(self, function: Function, is_packed: bool = False) -> None:
        everything = list(function.walk())
        self._order = {op: position for position, op in enumerate(everything)}
        self.buffers: dict[Value, Buffer] = {}
        self.exchanges: dict[Op, list[tuple[Buffer, Buffer]]] = {}
        for op in everything:
            self._place(op)
        for op in everything:
            self._keep_alive(op)
        buffers = list(dict.fromkeys(self.buffers.values()))
        is_packed = is_packed or BUDGETED in function.attrs
        self.packed_bytes = _pack(list(filter(_can_be_packed, buffers))) if is_packed else 0
        self.slot_count = _share_slots(buffers)
        for index, result in reversed(list(enumerate(function.results))):
            buffer = self.buffers.get(vocabulary.views_down(result)[-1])
            if buffer and _is_all_of(result, buffer):
                buffer.result = index
        self.direct_results = [buffer.result for buffer in buffers if buffer.result is not None]

    def _place(self, op: Op) -> None:
        handed = [
            pair
            for pair in zip(op.operands, vocabulary.aliased_results(op), strict=False)
            if not vocabulary.is_scalar(pair[1])
        ]
        moves = []
        for operand, alias in handed:
            buffer = self.buffers[vocabulary.views_down(operand)[-1]]
            if alias in self.buffers:
                moves.append((buffer, self.buffers[alias]))
                continue
            self._put(alias, buffer)
            if op.role is Role.LOOP:
                self._put(op.blocks[0].arguments[alias.index], buffer)
                self._put(op.results[alias.index], buffer)
        self.exchanges[op] = _as_exchanges(moves)
        if op.regions or op.name in (vocabulary.VIEW, "core.constant"):
            return
        for result in op.results:
            if result not in self.buffers and not vocabulary.is_scalar(result):
                self._put(result, Buffer(self._order[op], self._order[op]))

    def _put(self, value: Value, buffer: Buffer) -> None:
        self.buffers[value] = buffer
        buffer.values.append(value)

    def _keep_alive(self, op: Op) -> None:
        """Until `op`, and through any loop around it that began later. Regions that run side by side share nothing."""
        used = [value for operand in op.operands for value in vocabulary.views_down(operand)]
        for buffer in (self.buffers[value] for value in (*used, *op.results) if value in self.buffers):
            buffer.last = max(buffer.last, self._end_of(op))
            holder = op.block.op
            while holder:
                if holder.name == vocabulary.SIDE_BY_SIDE:
                    buffer.first = min(buffer.first, self._order[holder])
                if holder.role is not Role.BRANCH and buffer.first <= self._order[holder]:
                    buffer.last = max(buffer.last, self._end_of(holder))
                holder = holder.block.op

    def _end_of(self, op: Op) -> int:
        return self._order[op.blocks[-1].terminator if op.regions else op]


def stored_shape(value: Value) -> Shape:
    """The shape that there must be room for when `value` is made."""
    if op := value.producer(vocabulary.FITTED):
        return with_dim(value.type.shape, op.attrs["axis"], op.attrs["size"])
    return (op.operands[0] if (op := value.producer("core.nonzero")) else value).type.shape


def stored_bytes(value: Value) -> Dim:
    return product(stored_shape(value)) * max(value.type.dtype.bits // 8, 1)


def _is_all_of(result: Value, buffer: Buffer) -> bool:
    """Whether the buffer gets its memory once, outside any region, and holds nothing but `result`."""
    size = stored_bytes(result)
    if buffer.offset is not None or buffer.is_exchanged or not result.type.dtype.is_numeric:
        return False
    return all(
        value.op
        and not (value.op.regions or value.op.binds)
        and value.block is result.block
        and stored_bytes(value) == size
        for value in buffer.values
    )


def _as_exchanges(moves: list[tuple[Buffer, Buffer]]) -> list[tuple[Buffer, Buffer]]:
    """Exchanges after which the contents of each source are in its target."""
    exchanges = []
    while moves:
        (source, target), *rest = moves
        moves = [(source if other is target else other, to) for other, to in rest]
        if source is not target:
            source.is_exchanged = target.is_exchanged = True
            exchanges.append((source, target))
    return exchanges


def _typical_bytes(buffer: Buffer) -> int:
    sizes = [stored_bytes(value) for value in buffer.values]
    typical = dict.fromkeys(symbols_of(sizes), _TYPICAL_SIZE)
    return max(evaluate(size, typical) for size in sizes)


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _can_be_packed(buffer: Buffer) -> bool:
    return not buffer.is_exchanged and all(isinstance(stored_bytes(value), int) for value in buffer.values)


def _pack(buffers: list[Buffer]) -> int:
    """Gives the bytes that they span. Which order leaves the fewest gaps depends on the function, so two are tried."""
    sizes = {buffer: aligned(_typical_bytes(buffer)) for buffer in buffers}
    orders = sorted(buffers, key=lambda each: -sizes[each]), sorted(buffers, key=lambda each: (-each.last, each.first))
    ends = min((_lowest_ends(order, sizes) for order in orders), key=lambda ends: max(ends.values(), default=0))
    for buffer, end in ends.items():
        buffer.slot, buffer.offset = FIRST_SLOT, end - sizes[buffer]
    return max(ends.values(), default=0)


def _lowest_ends(buffers: list[Buffer], sizes: dict[Buffer, int]) -> dict[Buffer, int]:
    """Each in turn takes the lowest gap among those that are live with it."""
    ends: dict[Buffer, int] = {}
    for buffer in buffers:
        start, beside = 0, (other for other in ends if other.first <= buffer.last and buffer.first <= other.last)
        for other in sorted(beside, key=lambda other: ends[other] - sizes[other]):
            if ends[other] - sizes[other] < start + sizes[buffer]:
                start = max(start, ends[other])
        ends[buffer] = start + sizes[buffer]
    return ends


def _share_slots(buffers: list[Buffer]) -> int:
    """Largest first, each in the smallest slot that is free. Exchanged memory moves about, so it is not shared."""
    lives: defaultdict[int, int] = defaultdict(int)  # For each slot, a bit for each op during which it is taken.
    loose = [buffer for buffer in buffers if buffer.offset is None]
    if len(loose) < len(buffers):
        lives[FIRST_SLOT] = -1
    for buffer in sorted(loose, key=_typical_bytes, reverse=True):
        life = -1 if buffer.is_exchanged else (2 << buffer.last) - (1 << buffer.first)
        free = (slot for slot in reversed(lives) if not lives[slot] & life)
        buffer.slot = next(free, FIRST_SLOT + len(lives))
        lives[buffer.slot] |= life
    return FIRST_SLOT + len(lives)
