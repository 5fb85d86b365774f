"""The loops of one nest as C, in the order that its schedule gives them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from tfkiln.backends.native.codegen.bodies import Body
from tfkiln.backends.native.codegen.elements import c_type, width_of
from tfkiln.backends.native.codegen.reducers import Reducer
from tfkiln.backends.native.schedule.nests import Access
from tfkiln.backends.native.schedule.schedules import WIDEST_VECTOR_BYTES, Schedule, element_type, packed_rows
from tfkiln.ir import Dim
from tfkiln.ir.dims import terms_of
from tfkiln.ir.dtypes import BOOL

_LONGEST_WRITTEN_OUT = 4


@dataclass(frozen=True)
class Range:
    """The part of a loop that is being run, as C.

    It is at most `span` long. It starts at a multiple of `alignment`, and ends at one or at the loop's `extent`.
    """

    first: str
    last: str
    extent: Dim | None
    span: Dim
    alignment: int = 0

    @property
    def multiple(self) -> int:
        """A number that divides its length."""
        return 1 if self.extent is None else math.gcd(self.alignment, *terms_of(self.extent).values())


class LoopWriter:
    """Loop `n` is counted by `j<n>` if it is unrolled or has a partial step, and `u<n>` numbers its copies."""

    def __init__(self, body: Body, schedule: Schedule, ranges: Sequence[Range]) -> None:
        self.body, self.nest, self.lines, self.schedule = body, body.nest, body.lines, schedule
        self.ranges, self.spans = list(ranges), [each.span for each in ranges]
        self.reducers = [Reducer(body, number) for number in self.nest.folds]
        self.point_stores = [store for store in self.nest.stores if store.node not in self.nest.reduced]
        self.final_stores = [store for store in self.nest.stores if store.node in self.nest.reduced]
        terms = [operand for number in self.nest.folds for operand in self.nest.nodes[number].operands]
        picked = [self.nest.scatter.picked] if self.nest.scatter else []
        self.wanted = self.nest.needed_for([*terms, *picked, *(store.node for store in self.point_stores)])
        self.copies: dict[int, int] = {}
        """The unrolled loops that have been opened, whose copies have yet to be entered."""
        self.is_partial = False
        self.scatter_check = ""

    def write(self) -> None:
        if self.body.width:
            self.lines.add(f"KILN_VECTORS(int{8 * self.body.width}_t);")
        self._continue_with(lambda: self._loops(self.schedule.outer, self._tiles))

    def _continue_with(self, inner: Callable[[], None]) -> None:
        """Computes what has become known, and skips the rest of an update whose row is not this call's to write."""
        scatter = self.nest.scatter
        was_known = scatter is None or scatter.picked in self.body.known
        self.body.compute(self.wanted)
        if was_known or scatter is None or scatter.picked not in self.body.known:
            inner()
            return
        with self.body.block(f"if (t{scatter.picked} >= box[0].begin && t{scatter.picked} < box[0].end)"):
            inner()

    def _loops(self, loops: Sequence[int], inner: Callable[[], None]) -> None:
        """`inner` is written once for each form of the loops: whole steps, and what is left over."""
        if not loops:
            inner()
            return
        loop, limits, copies = loops[0], self.ranges[loops[0]], self.schedule.unroll.get(loops[0], 1)

        def rest() -> None:
            self._loops(loops[1:], inner)

        if loop == self.schedule.vector:
            self._vector_loop(loop, copies, rest)
        elif copies == 1:
            if len(loops) == 1 and isinstance(limits.extent, int) and limits.extent <= _LONGEST_WRITTEN_OUT:
                self._unroll_if_whole(limits)
            self._steps(loop, f"for (int64_t i{loop} = {limits.first}; i{loop} < {limits.last}; i{loop}++)", 1, rest)
        elif loop < self.nest.kept:
            head = f"for (int64_t j{loop} = {limits.first}; j{loop} < {limits.last}; j{loop} += {copies})"
            self._steps(loop, head, copies, rest)
        else:
            self.lines.add(f"int64_t j{loop} = {limits.first};")
            self._steps(loop, f"for (; j{loop} + {copies} <= {limits.last}; j{loop} += {copies})", copies, rest)
            self._steps(loop, f"for (int64_t i{loop} = j{loop}; i{loop} < {limits.last}; i{loop}++)", 1, rest)

    def _unroll_if_whole(self, limits: Range) -> None:
        """A very short loop is written out, unless that would repeat vector code or another loop."""
        is_innermost = not self.nest.folds or limits is self.ranges[-1]
        if limits.alignment == 0 and self.schedule.vector is None and is_innermost and not self.schedule.tiles:
            self.lines.add("KILN_UNROLL")

    def _steps(self, loop: int, head: str, copies: int, inner: Callable[[], None], left: str = "") -> None:
        with self.body.block(head):
            if left:
                self.lines.add(f"const int64_t left = {left};")
                self.is_partial = left != "VLANES"
            if copies > 1:
                self.copies[loop] = copies
                inner()
                del self.copies[loop]
            else:
                self.body.entered.add(loop)
                self._continue_with(inner)

    def _vector_loop(self, loop: int, copies: int, inner: Callable[[], None]) -> None:
        limits, lanes = self.ranges[loop], WIDEST_VECTOR_BYTES // self.body.width
        first, last, multiple = limits.first, limits.last, limits.multiple
        is_whole = multiple % lanes == 0
        # Where the remainder is a constant, the C compiler keeps only the code that this build's vectors need.
        is_fixed = isinstance(limits.extent, int) and limits.alignment % lanes == 0
        left = "VLANES" if is_whole else f"{last} - i{loop}"
        if not is_whole and (is_fixed or multiple > 1):
            left = f"{limits.extent if is_fixed else multiple} % VLANES ? {left} : VLANES"
        if copies == 1 and (is_whole or not self.schedule.peels):
            self._steps(loop, f"for (int64_t i{loop} = {first}; i{loop} < {last}; i{loop} += VLANES)", 1, inner, left)
            return
        index, step = (f"j{loop}", f"{copies} * VLANES") if copies > 1 else (f"i{loop}", "VLANES")
        with self.body.block():
            self.lines.add(f"int64_t {index} = {first};")
            self._steps(loop, f"for (; {index} + {step} <= {last}; {index} += {step})", copies, inner, "VLANES")
            if copies == 1 and is_fixed:
                remainder = f"{limits.extent} % VLANES"
                self._steps(loop, f"if ({remainder} && {index} < {last})", 1, inner, remainder)
            elif copies == 1:
                self._steps(loop, f"if ({index} < {last})", 1, inner, f"({last} - {index}) & (VLANES - 1)")
            elif multiple % (copies * lanes):
                is_needed = f"{multiple} % ({step}) && " if multiple > 1 else ""
                head = f"for (int64_t i{loop} = {index}; {is_needed}i{loop} < {last}; i{loop} += VLANES)"
                self._steps(loop, head, 1, inner, left)

    @contextmanager
    def _narrowed(self, loop: int, size: int) -> Iterator[None]:
        """Runs `loop` a tile of `size` at a time."""
        limits = self.ranges[loop]
        if isinstance(limits.span, int) and limits.span <= size:
            yield
            return
        first, last = f"first{loop}", f"last{loop}"
        with self.body.block(f"for (int64_t {first} = {limits.first}; {first} < {limits.last}; {first} += {size})"):
            self.lines.add(f"const int64_t {last} = kiln_size_min({first} + {size}, {limits.last});")
            self.ranges[loop] = replace(
                limits, first=first, last=last, span=size, alignment=math.gcd(limits.alignment, size)
            )
            yield
        self.ranges[loop] = limits

    def _tiles(self) -> None:
        with ExitStack() as tiles:
            for loop in self.schedule.inner:
                tiles.enter_context(self._narrowed(loop, self.schedule.tiles[loop]))
            if self.schedule.block:
                self._fold_in_blocks()
            else:
                with self._packing():
                    self._loops(self.schedule.inner, self._fold_whole if self.reducers else self._point)

    @contextmanager
    def _packing(self) -> Iterator[None]:
        vector, elements = self.schedule.vector, {}
        for number, access in enumerate(self.schedule.packed):
            rows = packed_rows(self.nest, self.spans, self.schedule, access)
            assert vector is not None and rows is not None
            other, columns, dtype = rows[0], self.schedule.tiles[vector], element_type(self.nest, access)
            self.lines.add(f"_Alignas(KILN_CACHE_LINE) {c_type(dtype)} pack{number}[{rows[1] * columns}];")
            row, column = (f"(i{loop} - {self.ranges[loop].first})" for loop in (other, vector))
            elements[access] = f"pack{number}[{row} * {columns} + {column}]"
            if access in self.nest.loads:
                self._copy_tile(number, access, is_out=False)
        self.body.packed = elements
        yield
        self.body.packed = {}
        for number, access in enumerate(self.schedule.packed):
            if any(store.access == access for store in self.nest.stores):
                self._copy_tile(number, access, is_out=True)

    def _copy_tile(self, number: int, access: Access, is_out: bool) -> None:
        vector, rows = self.schedule.vector, packed_rows(self.nest, self.spans, self.schedule, access)
        assert vector is not None and rows is not None
        loops, dtype = (rows[0], vector), access.value.type.dtype
        strides = ", ".join(self.body.names.size(access.position.strides[loop]) for loop in loops)
        memory = f"&{self.body.element(access, dtype)}, (kiln_strides){{{strides}}}"
        pack = f"pack{number}, (kiln_strides){{{self.schedule.tiles[vector]}, 1}}"
        sizes = ", ".join(f"{self.ranges[loop].last} - i{loop}" for loop in loops)
        with self.body.block():
            self.lines.add(*(f"const int64_t i{loop} = {self.ranges[loop].first};" for loop in loops))
            places = f"{memory}, {pack}" if is_out else f"{pack}, {memory}"
            self.lines.add(f"kiln_copy_matrix({places}, {sizes}, {width_of(dtype)});")

    def _point(self) -> None:
        self.body.store_all(self.point_stores)

    # A reduction keeps its state in `a`, which has an entry for each copy of the body and lives in registers. One that
    # runs in blocks adds that to `s`, which has an entry for each place in the tile, and `e` has what that loses.

    @contextmanager
    def _each_copy(self, enters: bool = True) -> Iterator[None]:
        with ExitStack() as loops:
            for loop, count in self.copies.items():
                self.lines.add("KILN_UNROLL")
                loops.enter_context(self.body.block(f"for (int u{loop} = 0; u{loop} < {count}; u{loop}++)"))
                if not enters:
                    continue
                index = f"j{loop} + u{loop} * VLANES" if loop == self.schedule.vector else f"j{loop} + u{loop}"
                if loop < self.nest.kept and loop != self.schedule.vector:
                    # Copies past the end repeat the last iteration, which costs less code than a loop for the rest.
                    index = f"kiln_size_min({index}, {self.ranges[loop].last} - 1)"
                self.lines.add(f"const int64_t i{loop} = {index};")
                self.body.entered.add(loop)
            yield

    @property
    def _folded_copies(self) -> int:
        return self.schedule.unroll.get(self.nest.folded[-1], 1)

    def _register(self, copy: str = "0") -> str:
        """The subscripts in `a` of one `copy` of the last folded loop, for the current copy of the kept ones."""
        return "".join(f"[u{loop}]" for loop in self.copies if loop < self.nest.kept) + f"[{copy}]"

    def _place(self) -> str:
        """The subscripts in `s` of the current copy."""
        subscripts = ""
        for loop in self.schedule.inner:
            place = f"({'j' if loop in self.copies else 'i'}{loop} - {self.ranges[loop].first})"
            place += " / VLANES" if loop == self.schedule.vector else ""
            subscripts += f"[{place} + u{loop}]" if loop in self.copies else f"[{place}]"
        return subscripts

    def _run_in_registers(self, loops: Sequence[int]) -> None:
        """Leaves the result of each copy of the kept loops in its first entry of `a`."""
        dimensions = "".join(f"[{count}]" for count in (*self.copies.values(), self._folded_copies))
        for reducer in self.reducers:
            reducer.declare("a", dimensions)
        with self._each_copy(enters=False), self._each_folded_copy(0) as copy:
            for reducer in self.reducers:
                if self.nest.is_scan and self.schedule.block:
                    reducer.copy(reducer.state("a", self._register(copy)), reducer.state("s", self._place()))
                else:
                    reducer.start(reducer.state("a", self._register(copy)))
        with self.body.block():
            self._loops(loops, self._advance)
        if self._folded_copies > 1:
            with self._each_copy(enters=False), self._each_folded_copy(1) as copy:
                for reducer in self.reducers:
                    reducer.merge(reducer.state("a", self._register()), reducer.state("a", self._register(copy)))

    @contextmanager
    def _each_folded_copy(self, first: int) -> Iterator[str]:
        if self._folded_copies == 1:
            yield "0"
            return
        self.lines.add("KILN_UNROLL")
        with self.body.block(f"for (int u = {first}; u < {self._folded_copies}; u++)"):
            yield "u"

    def _advance(self) -> None:
        last = self.nest.folded[-1]
        register = self._register(f"u{last}" if last in self.copies else "0")
        with self._each_copy():
            self.body.compute(self.wanted)
            for reducer in self.reducers:
                reducer.advance(reducer.state("a", register), self.is_partial and self.schedule.vector == last)
                if self.nest.is_scan:
                    self.body.define(reducer.number, reducer.state("a", register)[0])
            self.body.compute(self.wanted)
            self._point()

    def _fold_whole(self) -> None:
        with self.body.block():
            self._run_in_registers(self.nest.folded)
            self._finish("a", self._register())

    def _fold_in_blocks(self) -> None:
        dimensions, places = "", ""
        for loop in self.schedule.inner:
            span, copies = self.ranges[loop].span, self.schedule.unroll.get(loop, 1)
            most = f"({span} + VLANES - 1) / VLANES" if loop == self.schedule.vector else f"{span} + {copies - 1}"
            dimensions += f"[{most if span != 0 else 1}]"
        for reducer in self.reducers:
            reducer.declare("s", dimensions)
            if reducer.is_compensated:
                reducer.declare("e", dimensions)
        with ExitStack() as loops:
            for loop in self.schedule.inner:
                limits, copies = self.ranges[loop], self.schedule.unroll.get(loop, 1)
                reach = f"p{loop} * VLANES" if loop == self.schedule.vector else f"p{loop} - {copies - 1}"
                head = f"for (int64_t p{loop} = 0; {reach} < {limits.last} - {limits.first}; p{loop}++)"
                loops.enter_context(self.body.block(head))
                places += f"[p{loop}]"
            for reducer in self.reducers:
                reducer.start(reducer.state("s", places))
                if reducer.is_compensated:
                    reducer.start(reducer.state("e", places))
        self._loops(self.nest.folded[:-1], self._blocks)
        if self.final_stores:
            self._finish_tile()

    def _blocks(self) -> None:
        with self._narrowed(self.nest.folded[-1], self.schedule.block), self.body.block(), self._packing():
            self._loops(self.schedule.inner, self._fold_block)

    def _fold_block(self) -> None:
        self._run_in_registers(self.nest.folded[-1:])
        with self._each_copy(enters=False):
            for reducer in self.reducers:
                total, block = reducer.state("s", self._place()), reducer.state("a", self._register())
                if self.nest.is_scan:
                    reducer.copy(total, block)
                elif reducer.is_compensated:
                    reducer.add_compensated(total[0], reducer.state("e", self._place())[0], block[0])
                else:
                    reducer.merge(total, block)

    def _finish_tile(self) -> None:
        """The results are in memory by now, so there is nothing to gain from unrolling."""
        schedule, wanted = self.schedule, self.wanted
        self.schedule, self.wanted = replace(schedule, unroll={}), []
        self._loops(schedule.inner, lambda: self._finish("s", self._place()))
        self.schedule, self.wanted = schedule, wanted

    def _finish(self, letter: str, subscripts: str) -> None:
        if not self.final_stores:
            return
        with self._each_copy():
            for reducer in self.reducers:
                state = reducer.state(letter, subscripts)
                if letter == "s" and reducer.is_compensated:
                    reducer.merge(state, reducer.state("e", subscripts))
                if self.schedule.vector in self.nest.folded:
                    reducer.merge_lanes(state)
                    self.body.define(reducer.number, f"{state[-1]}[0]{' != 0' if reducer.node.dtype == BOOL else ''}")
                else:
                    self.body.define(reducer.number, state[-1])
            self.body.compute(self.nest.needed_for(store.node for store in self.final_stores))
            self.body.store_all(self.final_stores)
