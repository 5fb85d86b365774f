"""The reference back end, which also runs what stays on the host: NumPy, one op at a time.

A function is translated once into lists of steps, with a numbered slot for each value and each kernel already chosen.
The only optimisation is that an array which nothing else can see is updated in place. Without that, filling a list
would take quadratic time.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from tfkiln import cancellation
from tfkiln.analysis.liveness import last_uses
from tfkiln.core import definition_of
from tfkiln.core.definitions import Definition
from tfkiln.core.failures import failure
from tfkiln.core.indexing import IN_PLACE
from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Block, Function, Op, Role, Value
from tfkiln.ir.attributes import substitute_attribute, symbolic_parts
from tfkiln.ir.dependencies import symbol_sources, values_used
from tfkiln.ir.dims import symbols_of
from tfkiln.passes.legalise import legalise

Kernel: TypeAlias = Callable[..., Sequence[Array]]
"""From an op's operands to its results. It writes to no operand."""

_SIZES_REMEMBERED = 16


@dataclass(slots=True)
class Frame:
    """One call's values, by slot. `private` are the slots whose memory no other value, and no caller, can see."""

    arrays: list[Any]
    sizes: dict[str, int]
    private: set[int]


Step: TypeAlias = Callable[[Frame], None]


class Interpreter:
    """Modifies `function`. `host_kernel` gives the kernel of each op that is not core's.

    `observe` is told of each op without regions once it has run, with the sizes that are bound by then.
    """

    def __init__(
        self,
        function: Function,
        host_kernel: Callable[[Op], Kernel] | None = None,
        observe: Callable[[Op, dict[str, int]], None] | None = None,
    ) -> None:
        legalise(function, _can_evaluate)
        self._host_kernel, self._observe = host_kernel, observe
        self._slots = {value: slot for slot, value in enumerate(_values_of(function))}
        self._constants = [value.constant for value in self._slots][len(function.arguments) :]
        self._steps = [
            *self._binding(function.arguments, list(symbol_sources(function.arguments))),
            *self._block(function.body),
        ]
        self._results = self._reader(function.results)

    def __call__(self, *arguments: Array) -> list[Array]:
        """Run the function. The results are fresh arrays, which the caller may change."""
        frame = Frame([*arguments, *self._constants], {}, set())
        assert len(frame.arrays) == len(self._slots)
        with np.errstate(all="ignore"):
            for step in self._steps:
                step(frame)
        return [np.array(result, order="C") for result in self._results(frame.arrays)]

    def _reader(self, values: Sequence[Value]) -> Callable[[list[Any]], Sequence[Array]]:
        return itemgetter(*map(self._slots.__getitem__, values)) if len(values) > 1 else itemgetter(self._span(values))

    def _span(self, neighbours: Sequence[Value]) -> slice:
        """The slots of an op's results, or of a block's arguments."""
        first = self._slots[neighbours[0]] if neighbours else 0
        return slice(first, first + len(neighbours))

    def _block(self, block: Block, inherited: Sequence[Value] = ()) -> list[Step]:
        dying, steps = last_uses(block, inherited), list[Step]()
        for op in block.ops()[:-1]:
            if op.role is not Role.CONSTANT:
                steps += self._op(op, dying[op])
                if self._observe and op.results and not op.regions:
                    steps.append(partial(_report, self._observe, op))
                if dead := [self._slots[value] for value in dying[op] if _is_worth_freeing(value)]:
                    steps.append(partial(_free, dead))
        return steps

    def _op(self, op: Op, dying: list[Value]) -> list[Step]:
        if op.role is Role.LOOP:
            return [self._loop(op, dying)]
        if op.role is Role.BRANCH:
            return [self._branch(op, dying)]
        if op.name in ("core.check", "core.require"):
            return [self._check(op) if op.operands else _requirement(op)]
        if op.name in IN_PLACE:
            return [self._update(op, dying), *self._binding(op.results, op.binds)]
        return [self._computation(op), *self._unsharing(op), *self._binding(op.results, op.binds)]

    def _computation(self, op: Op) -> Step:
        operands, results = self._reader(op.operands), self._span(op.results)
        if definition := definition_of(op):
            kernel_for = _for_sizes(op.attrs, partial(_core_kernel, op, definition))
        else:
            assert self._host_kernel is not None, f"no kernel for {op.name}"
            kernel = _with_ranks_checked(op, self._host_kernel(op))
            kernel_for = _for_sizes({}, lambda _: kernel)

        def run(frame: Frame) -> None:
            frame.arrays[results] = kernel_for(frame.sizes)(*operands(frame.arrays))

        return run

    def _unsharing(self, op: Op) -> list[Step]:
        """Steps that stop an operand from counting as private: a result may be a view of it, or a table may keep it."""
        exposed = [self._slots[value] for value in op.operands if _may_be_private(value)]
        results, may_hold = self._span(op.results), not op.spec.pure

        def run(frame: Frame) -> None:
            if may_hold:
                frame.private.difference_update(exposed)
            for slot in frame.private.intersection(exposed):
                operand, made = frame.arrays[slot], frame.arrays[results]
                frame.arrays[results] = [x.copy() if np.may_share_memory(x, operand) else x for x in made]

        return [run] if exposed else []

    def _update(self, op: Op, dying: list[Value]) -> Step:
        update, operands = partial(IN_PLACE[op.name], **op.attrs), self._reader(op.operands)
        target, result = self._slots[op.operands[0]], self._slots[op.result]
        consumes = op.operands[0] in dying and op.operands.count(op.operands[0]) == 1

        def run(frame: Frame) -> None:
            array, *rest = operands(frame.arrays)
            frame.arrays[result] = update(array if consumes and target in frame.private else array.copy(), *rest)
            frame.private.add(result)

        return run

    def _check(self, op: Op) -> Step:
        holds, shown = self._slots[op.operands[0]], self._reader(op.operands[1:])

        def run(frame: Frame) -> None:
            if not frame.arrays[holds]:
                raise failure(op, shown(frame.arrays))

        return run

    def _binding(self, values: Sequence[Value], names: Sequence[str]) -> list[Step]:
        sources = symbol_sources(values).items()
        places = [(name, self._slots[value], axis) for name, (value, axis) in sources if name in names]

        def run(frame: Frame) -> None:
            for name, slot, axis in places:
                frame.sizes[name] = frame.arrays[slot].shape[axis]

        return [run] if places else []

    def _loop(self, op: Op, dying: list[Value]) -> Step:
        condition, body = op.blocks
        captured = {value for block in op.blocks for inner in block for value in values_used(inner)}
        carried, seen = self._span(body.arguments), self._span(condition.arguments)
        proceed = self._slots[condition.yielded[0]]

        def show(frame: Frame) -> None:
            frame.arrays[seen] = frame.arrays[carried]

        test = [show, *self._block(condition)]
        enter = self._handover(op.operands, body.arguments, [v for v in dying if v not in captured], op.binds)
        repeat = self._handover(body.yielded, body.arguments, last_uses(body)[body.terminator], op.binds)
        first, iteration = [*enter, *test], [*self._block(body), *repeat, *test]
        leave = self._handover(body.arguments, op.results, body.arguments, ())

        def run(frame: Frame) -> None:
            _run(first, frame)
            while frame.arrays[proceed]:
                cancellation.check()
                _run(iteration, frame)
            _run(leave, frame)

        return run

    def _branch(self, op: Op, dying: list[Value]) -> Step:
        taken = self._slots[op.operands[0]]
        then, otherwise = (
            self._block(arm, dying)
            + self._handover(arm.yielded, op.results, last_uses(arm, dying)[arm.terminator], op.binds)
            for arm in op.blocks
        )
        return lambda frame: _run(then if frame.arrays[taken] else otherwise, frame)

    def _handover(
        self, sources: Sequence[Value], targets: Sequence[Value], dying: Sequence[Value], binds: Sequence[str]
    ) -> list[Step]:
        """A step that passes values into a region, out of it, or on to the next iteration.

        A value stays private only if it goes to one target and its source dies.
        """
        read, span = self._reader(sources), self._span(targets)
        touched = {self._slots[value] for value in (*sources, *targets)}
        moves = [
            (self._slots[source], self._slots[target])
            for source, target in zip(sources, targets, strict=True)
            if source in dying and sources.count(source) == 1
        ]

        def run(frame: Frame) -> None:
            moved = [to for at, to in moves if at in frame.private]
            frame.private -= touched
            frame.private.update(moved)
            frame.arrays[span] = read(frame.arrays)

        return [run, *self._binding(targets, binds)]


def _run(steps: Sequence[Step], frame: Frame) -> None:
    for step in steps:
        step(frame)


def _report(observe: Callable[[Op, dict[str, int]], None], op: Op, frame: Frame) -> None:
    observe(op, frame.sizes)


def _free(slots: Sequence[int], frame: Frame) -> None:
    for slot in slots:
        frame.arrays[slot] = None


def _values_of(function: Function) -> Iterator[Value]:
    yield from function.arguments
    for op in function.walk():
        yield from op.results
        for block in op.blocks:
            yield from block.arguments


def _can_evaluate(op: Op) -> bool:
    definition = definition_of(op)
    return definition is not None and definition.evaluate is not None


def _is_worth_freeing(value: Value) -> bool:
    return value.constant is None and not (value.type.dims == () and value.type.dtype.is_numeric)


def _may_be_private(value: Value) -> bool:
    return value.op.name in IN_PLACE or bool(value.op.regions) if value.op else value.block.op is not None


def _for_sizes(attrs: dict[str, Any], make: Callable[[dict[str, Any]], Any]) -> Callable[[dict[str, int]], Any]:
    """A function of a call's sizes, which gives what `make` makes of the attributes at those sizes."""
    names = sorted(symbols_of(symbolic_parts(tuple(attrs.values()))))
    if not names:
        made = make(attrs)
        return lambda _: made

    @lru_cache(_SIZES_REMEMBERED)
    def made_for(*numbers: int) -> Any:
        sizes = dict(zip(names, numbers, strict=True))
        return make({name: substitute_attribute(attribute, sizes) for name, attribute in attrs.items()})

    return lambda sizes: made_for(*map(sizes.__getitem__, names))


def _core_kernel(op: Op, definition: Definition, attrs: dict[str, Any]) -> Kernel:
    if len(op.results) != 1:
        return lambda *operands: definition.run(operands, attrs, [result.type for result in op.results])
    assert definition.evaluate is not None
    evaluate, dtype = partial(definition.evaluate, **attrs), op.result.type.dtype.numpy
    return lambda *operands: [np.asarray(evaluate(*operands), dtype)]


def _requirement(op: Op) -> Step:
    attrs_for = _for_sizes(op.attrs, itemgetter("left", "relation", "right", "shown"))

    def run(frame: Frame) -> None:
        left, relation, right, shown = attrs_for(frame.sizes)
        if left > right or (left < right and relation == "=="):
            raise failure(op, shown)

    return run


def _with_ranks_checked(op: Op, kernel: Kernel) -> Kernel:
    ranks = [None if result.type.dims is None else len(result.type.dims) for result in op.results]

    def run(*operands: Array) -> Sequence[Array]:
        results = kernel(*operands)
        if [array.ndim for array in results] != ranks:
            for value, rank, array in zip(op.results, ranks, results, strict=True):
                if rank not in (None, array.ndim):
                    shape = list(array.shape)
                    raise InvalidError(f"{op.location}: gave shape {shape}, where the model records {value.type}")
        return results

    return run
