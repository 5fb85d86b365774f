"""A chain of loop nests as a C function that covers a box of its parallel loops, and the call that runs it."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from tfkiln.backends.native.codegen.bodies import Body, Names
from tfkiln.backends.native.codegen.elements import c_type
from tfkiln.backends.native.codegen.loops import LoopWriter, Range
from tfkiln.backends.native.codegen.text import Lines
from tfkiln.backends.native.schedule.nests import Chain, Nest
from tfkiln.backends.native.schedule.schedules import SHORT_LOOP, Plan, Schedule, stage_loops, stage_spans
from tfkiln.ir import Dim, Value
from tfkiln.ir.dims import product

PARAMETERS = "(const kiln_argument *arguments, const kiln_range *box)"

_SCATTERED_ROW = 16
"""Each thread reads every index of a scatter, and takes the rows in its own range. That pays for rows this long."""


class ChainFunction:
    """`text` is the function's body. It depends on no value and no symbol, so that like chains share it."""

    def __init__(self, chain: Chain, plan: Plan) -> None:
        self.chain, self.plan = chain, plan
        self._arguments: dict[Dim | tuple[Value, Dim], str] = {}
        self._locals = {value: f"local{number}" for number, (value, _) in enumerate(chain.locals)}
        self._lines = Lines()
        for value, size in chain.locals:
            self._lines.add(f"_Alignas(KILN_CACHE_LINE) {c_type(value.type.dtype)} {self._locals[value]}[{size}];")
        self._write_stages()
        self.text = "".join(f"    {line}\n" for line in (*self._prologue(), *str(self._lines).splitlines()))

    def size(self, dim: Dim) -> str:
        return str(dim) if isinstance(dim, int) else self._arguments.setdefault(dim, f"n{len(self._arguments)}")

    def address(self, value: Value, offset: Dim = 0) -> str:
        return self._locals.get(value) or self._arguments.setdefault((value, offset), f"x{len(self._arguments)}")

    def call(self, function: str, names: Names) -> str:
        """One statement. It costs nothing if there is nothing to store, though other sizes may then be huge."""
        listed = ", ".join(
            f"{{.from = {names.address(*key)}}}" if isinstance(key, tuple) else f"{{.size = {names.size(key)}}}"
            for key in self._arguments
        )
        arguments, first = f"(kiln_argument[]){{{listed}}}", self.chain.stages[0]
        costs = zip(self.plan.cycles, self.chain.stages, strict=True)
        if first.scatter or self.plan.parallel:
            cycles = " + ".join(f"{each:.3e} * {names.size(product(stage.extents))}" for each, stage in costs)
            if first.scatter:
                rows, length = names.size(first.scatter.count), names.size(first.scatter.stride)
                cycles = f"({length} < {_SCATTERED_ROW} ? 0 : {cycles})"
                loops = [f"{{{rows}, kiln_groups_of({rows}, kiln_threads_for(thread, {cycles}))}}"]
            else:
                loops = [f"{{{names.size(first.extents[at])}, {grain}}}" for at, grain in self.plan.parallel.items()]
            box = f"{len(loops)}, (kiln_parallel_loop[]){{{', '.join(loops)}}}"
            call = f"kiln_run_nest(thread, {function}, {arguments}, {box}, {cycles});"
        else:
            call = f"{function}({arguments}, NULL);"
        # The braces let the stack space of the arguments be used again.
        return f"{self._unless_empty(names)}{{ {call} }}"

    def _unless_empty(self, names: Names) -> str:
        conditions = []
        for stage in self.chain.stages:
            for store in stage.stores:
                extents = stage.extents[: stage.kept] if store.node in stage.reduced else stage.extents
                if store.access.value not in self._locals:
                    conditions.append(_all_positive([*extents, store.scatter.count if store.scatter else 1], names))
        return f"if ({' || '.join(f'({each})' for each in dict.fromkeys(conditions))}) " if all(conditions) else ""

    def _prologue(self) -> list[str]:
        lines, written = [], self.chain.stored
        for at, (key, name) in enumerate(self._arguments.items()):
            if not isinstance(key, tuple):
                lines.append(f"const int64_t {name} = arguments[{at}].size;")
            elif key[0] in written:
                lines.append(f"{c_type(key[0].type.dtype)} *const {name} = arguments[{at}].to;")
            else:
                lines.append(f"const {c_type(key[0].type.dtype)} *const {name} = arguments[{at}].from;")
        for at, loop in enumerate(self.plan.parallel):
            lines.append(f"const int64_t begin{loop} = box[{at}].begin, end{loop} = box[{at}].end;")
        return lines

    def _range(self, stage: Nest, loop: int) -> Range:
        extent = stage.extents[loop]
        if loop in self.plan.parallel:
            return Range(f"begin{loop}", f"end{loop}", extent, extent, self.plan.parallel[loop])
        if stage.ragged is not None and loop == stage.kept:
            return Range(
                "0",
                f"kiln_size_min({self.size(extent)}, {self.size(stage.ragged)} - i0 * {self.size(extent)})",
                None,
                extent,
            )
        return Range("0", self.size(extent), extent, extent)

    def _write_stages(self) -> None:
        chain, first = self.chain, self.chain.stages[0]
        shared = [self._range(first, loop) for loop in range(chain.shared)]
        with ExitStack() as loops:
            for loop, limits in enumerate(shared):
                is_tiled = loop == chain.shared - 1 and chain.tile > 1
                index, step = ("start", chain.tile) if is_tiled else (f"i{loop}", 1)
                head = f"for (int64_t {index} = {limits.first}; {index} < {limits.last}; {index} += {step})"
                loops.enter_context(self._lines.block(head))
                if is_tiled:
                    self._lines.add(f"const int64_t stop = kiln_size_min(start + {chain.tile}, {limits.last});")
                    span, alignment = stage_spans(chain, first)[loop], math.gcd(limits.alignment, chain.tile)
                    shared[loop] = replace(limits, first="start", last="stop", span=span, alignment=alignment)
            for stage, schedule in zip(chain.stages, self.plan.schedules, strict=True):
                ranges = [*shared, *(self._range(stage, loop) for loop in range(chain.shared, len(stage.extents)))]
                if schedule.if_short:
                    loop, instead = schedule.if_short
                    self._write_stage(stage, instead, ranges, f"if ({self.size(stage.extents[loop])} <= {SHORT_LOOP})")
                    self._write_stage(stage, schedule, ranges, "else")
                else:
                    inner = stage.extents[chain.shared : stage.kept] if len(chain.stages) > 1 else ()
                    has_points = _all_positive(inner, self)
                    self._write_stage(stage, schedule, ranges, f"if ({has_points})" if has_points else "")

    def _write_stage(self, stage: Nest, schedule: Schedule, ranges: Sequence[Range], head: str) -> None:
        ranges = list(ranges)
        chain, body = self.chain, Body(stage, self, self._lines, schedule.vector)
        body.entered = set(range(stage.kept)) - set(stage_loops(chain, stage))
        if chain.shared:
            last = chain.shared - 1
            body.local_rows = dict.fromkeys(self._locals, (last, "start" if chain.tile > 1 else f"i{last}"))
        if stage.folds and (has_terms := _all_positive(stage.extents[stage.kept + 1 :], self)):
            # One empty loop makes the others pointless, however long they are.
            limits = ranges[stage.kept]
            ranges[stage.kept] = replace(limits, last=f"({has_terms} ? {limits.last} : 0)", extent=None)
        with self._lines.block(head):
            LoopWriter(body, schedule, ranges).write()


def _all_positive(sizes: Iterable[Dim], names: Names) -> str:
    """A condition, or nothing if it is sure to hold."""
    doubtful = dict.fromkeys(size for size in sizes if not isinstance(size, int) or size <= 0)
    return " && ".join(f"{names.size(size)} > 0" for size in doubtful)
