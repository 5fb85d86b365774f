"""Lowers the peak of a function's live bytes, by reordering ops and by computing some values twice."""

import bisect
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tfkiln.analysis.memory import bytes_of, peak_bytes
from tfkiln.core import definition_of
from tfkiln.core.indexing import IN_PLACE
from tfkiln.ir import Block, Op, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import is_pure, values_used
from tfkiln.ir.dims import evaluate, product

_NEGLIGIBLE = 1 / 16
"""A value below this share of the mean size is never dropped: a scalar loss is not worth running the model again."""


def reorder(block: Block, sizes: Mapping[str, int]) -> bool:
    """Reorder ops so that a ready op which frees more than it allocates runs first.

    Keep that only if the peak falls.
    """
    original, before = block.ops(), peak_bytes(block, sizes)
    stretches = [(key, list(ops)) for key, ops in itertools.groupby(original, lambda op: is_pure(op) and not op.binds)]
    for is_movable, stretch in stretches:
        for op in _scheduled(stretch, sizes) if is_movable else stretch:
            block.insert(op)
    if peak_bytes(block, sizes) < before:
        return True
    for op in original:
        block.insert(op)
    return False


def _scheduled(ops: list[Op], sizes: Mapping[str, int]) -> list[Op]:
    places = {op: place for place, op in enumerate(ops)}
    needs = {op: {value.op for value in values_used(op) if value.op in places} for op in ops}
    followers: dict[Op | None, list[Op]] = {}
    for op in ops:
        for needed in needs[op]:
            followers.setdefault(needed, []).append(op)
    done: dict[Op, None] = {}

    def priority(op: Op) -> tuple[bool, int]:
        freed = [value for value in values_used(op) if all(user is op or user in done for user in value.users)]
        return sum(bytes_of(v, sizes) for v in op.results) > sum(bytes_of(v, sizes) for v in freed), places[op]

    ready = sorted(priority(op) for op in ops if not needs[op])
    while ready:
        op = ops[heapq.heappop(ready)[1]]
        done[op] = None
        for follower in followers.get(op, ()):
            needs[follower].remove(op)
            if not needs[follower]:
                heapq.heappush(ready, priority(follower))
    return list(done)


def recompute(block: Block, goal: int, sizes: Mapping[str, int], share: float) -> None:
    """Keep the live bytes within `goal` wherever dropping values, and computing them again later, can do that.

    No value is dropped that would cost more than `share` of the block's work.
    """
    _Run(block, goal, sizes, share).go()


class _Run:
    """Simulates running a block in `goal` bytes of memory, and inserts the recomputations that this takes.

    When an op has no room, the value that is dropped is the one that frees the most bytes, for the longest time, for
    the least work. It is computed again just before its next use, with whatever else that needs. The tables are keyed
    by the original values, never by their copies.
    """

    def __init__(self, block: Block, goal: int, sizes: Mapping[str, int], share: float) -> None:
        self.block, self.sizes, self.share, self.ops = block, sizes, share, block.ops()
        self.room = goal - sum(bytes_of(argument, sizes) for argument in block.arguments)
        self.places = {op: place for place, op in enumerate(self.ops)}
        self.bytes = {value: size for op in self.ops for value in op.results if (size := bytes_of(value, sizes))}
        self.needs = {op: [value for value in values_used(op) if value in self.bytes] for op in self.ops}
        self.operands = {op: op.operands for op in self.ops}
        self.work = {op: _work(op, sizes) for op in self.ops if not (op.regions or op.binds) and is_pure(op)}
        """The cost of each op that may be repeated."""
        self.most_work = share * sum(self.work.values())
        self.uses: dict[Value, list[int]] = {value: [] for value in self.bytes}
        for place, op in enumerate(self.ops):
            for value in self.needs[op]:
                self.uses[value].append(place)
        self.held: dict[Value, Value] = {}
        """For each value that is in memory, the original or its latest copy."""

    def go(self) -> None:
        for place, op in enumerate(self.ops):
            recipe = self._recipe(self.needs[op], lambda value: value in self.held)
            assert recipe is not None
            steps = [*sorted(recipe, key=self.places.__getitem__), op]
            awaited = Counter(value for step in steps for value in self.needs[step])
            for step in steps:
                self._make_room(step, place, awaited)
                self._run(step, op)
                awaited -= Counter(self.needs[step])
                for value in (*self.needs[step], *step.results):
                    if value in self.held and value not in awaited and self._next_use(value, place) is None:
                        del self.held[value]

    def _run(self, step: Op, before: Op) -> None:
        run = step
        if step is not before:
            run = self.block.insert(Cloner().op(step), before)
            run.set_operands(self.operands[step])
            run.location = replace(step.location, copy=self.places[before])
        for value in self.needs[step]:
            for inner in run.walk():
                inner.replace_operand(value, self.held[value])
        self.held |= {old: new for old, new in zip(step.results, run.results, strict=True) if old in self.bytes}

    def _make_room(self, op: Op, now: int, awaited: Counter[Value]) -> None:
        inside = max((peak_bytes(block, self.sizes) for block in op.blocks), default=0)
        needed = max(inside, sum(self.bytes.get(result, 0) for result in op.results))
        if _can_overwrite(op):
            dying = (value for value in self.needs[op] if awaited[value] == 1 and not self._lasts(value, now + 1))
            needed -= max(map(self.bytes.__getitem__, dying), default=0)
        while (left := self.room - sum(map(self.bytes.__getitem__, self.held))) < needed:
            least = _NEGLIGIBLE * (self.room - left) / max(len(self.held), 1)
            idle = (value for value in self.held if value not in awaited and self.bytes[value] >= least)
            gains = {value: gain for value in idle if (gain := self._gain(value, now))}
            if not gains:
                for block in op.blocks:
                    recompute(block, left, self.sizes, self.share)
                return
            del self.held[max(gains, key=gains.__getitem__)]

    def _gain(self, value: Value, now: int) -> float:
        then = self._next_use(value, now)
        assert then is not None
        recipe = self._recipe(
            [value], lambda other: other is not value and other in self.held and self._lasts(other, then)
        )
        work = math.inf if recipe is None else sum(map(self.work.__getitem__, recipe))
        return self.bytes[value] * (then - now) / work if work <= self.most_work else 0

    def _lasts(self, value: Value, until: int) -> bool:
        return self._next_use(value, until - 1) is not None

    def _next_use(self, value: Value, after: int) -> int | None:
        uses = self.uses[value]
        return uses[index] if (index := bisect.bisect(uses, after)) < len(uses) else None

    def _recipe(self, wanted: Iterable[Value], is_at_hand: Callable[[Value], bool]) -> set[Op] | None:
        """The ops to repeat in order to have the `wanted` values. None if one of them cannot be repeated."""
        recipe, pending = set[Op](), list(wanted)
        while pending:
            value = pending.pop()
            if value.op not in recipe and not is_at_hand(value):
                if value.op not in self.work:
                    return None
                recipe.add(value.op)
                pending += self.needs[value.op]
        return recipe


def _can_overwrite(op: Op) -> bool:
    """Whether targets mostly fuse `op` or run it in place, so that it can reuse the memory of an operand that dies."""
    definition = definition_of(op)
    return op.kind == "reshape" or op.name in IN_PLACE or bool(definition and definition.elementwise)


def _work(op: Op, sizes: Mapping[str, int]) -> int:
    """An estimate of an op's time: the bytes that it moves, plus for a product an eighth of its multiplications."""
    moved = sum(bytes_of(value, sizes) for value in (*op.operands, *op.results))
    if op.kind == "kernel_gradient":
        return moved + evaluate(product([*op.result.type.shape, *op.operands[1].type.shape[:-1]]), sizes) // 8 + 1
    if op.kind not in ("matmul", "conv", "conv_transpose"):
        return moved + 1
    result, weights = op.result.type.shape, op.operands[1].type.shape
    per_column = product(weights[-2:] if op.kind == "matmul" else weights)
    return moved + evaluate(product(result[:-1]) * per_column, sizes) // 8 + 1
