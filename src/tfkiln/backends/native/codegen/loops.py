"""A loop nest as a C function that covers a range of its rows, so that threads can share it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from tfkiln.backends.native.codegen import elements
from tfkiln.backends.native.codegen.bodies import Body, Names, can_vectorise
from tfkiln.backends.native.codegen.elements import c_type, literal, scalar_form
from tfkiln.backends.native.codegen.spaces import Space
from tfkiln.backends.native.codegen.text import Lines
from tfkiln.backends.native.schedule.nests import Nest
from tfkiln.core.reductions import identity_of
from tfkiln.ir import Dim, DType, Value
from tfkiln.ir.dims import ceil_div, product
from tfkiln.ir.dtypes import BOOL, C128, F32, F64

PARAMETERS = "(const kiln_thread *thread, const void *job, ptrdiff_t begin, ptrdiff_t end)"

_GRAIN = 16
"""Threads share a single loop in pieces of a cache line, which are whole vectors on every target."""
_SHORTEST_VECTOR = 4
_COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}
_CYCLES = dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "gelu", "gelu_tanh"), 24)
_CYCLES |= dict.fromkeys(("pow", "sin", "cos", "atan2", "erfc", "rem"), 100) | {"literal": 0}


class Loop:
    """`text` is the function's body. It depends on no value and no symbol, so that like nests share it."""

    def __init__(self, nest: Nest) -> None:
        self.nest, self.space = nest, Space(nest)
        self.arguments: dict[Dim | tuple[Value, Dim], str] = {}
        self._written = {store.access.value for store in nest.stores}
        self._lines, self._vector_loop = Lines(), self._choose_vector_loop()
        self._body = Body(nest, self.space, self, self._lines, self._vector_loop)
        with self._kept_loops():
            self._fold() if nest.fold else self._map()
        self.text = self._prologue() + "".join(f"    {line}\n" for line in str(self._lines).splitlines())

    def size(self, dim: Dim) -> str:
        return str(dim) if isinstance(dim, int) else self.arguments.setdefault(dim, f"n{len(self.arguments)}")

    def address(self, value: Value, offset: Dim = 0) -> str:
        return self.arguments.setdefault((value, offset), f"p{len(self.arguments)}")

    def call(self, function: str, names: Names) -> str:
        arguments = ", ".join(
            f"{{.from = {names.address(*key)}}}" if isinstance(key, tuple) else f"{{.size = {names.size(key)}}}"
            for key in self.arguments
        )
        extents, kept = self.space.extents, self.space.kept
        if kept == 1:
            count, each = ceil_div(extents[0], self._grain), self._grain * product(extents[1:])
        else:
            count, each = product(extents[: max(kept - 1, 0)]), product(extents[max(kept - 1, 0) :])
        is_ordered = any(store.access.row for store in self.nest.stores)
        cycles = "0" if is_ordered else f"{self._cycles_each():.3g} * {names.size(each)}"
        return f"kiln_loop(thread, {function}, (kiln_argument[]){{{arguments}}}, {names.size(count)}, {cycles});"

    def _cycles_each(self) -> float:
        cycles = sum(_CYCLES.get(node.kind, 1) for node in self.nest.nodes) + len(self.nest.stores)
        return cycles / (2 if self._vector_loop is None else 10)

    @property
    def _grain(self) -> int:
        return _GRAIN if self._vector_loop == 0 else 1

    def _choose_vector_loop(self) -> int | None:
        """The innermost loop or, in a reduction, the innermost kept one if more loads run along that."""
        nest, space = self.nest, self.space
        dtype = nest.nodes[nest.stores[0].node].dtype
        if nest.fold and not (nest.fold[0] == "reduce" and nest.fold[1] in ("sum", "max", "min") and dtype == F32):
            return None
        if nest.stores[0].combine != "set" and dtype != F32:
            return None

        def is_suitable(loop: int) -> bool:
            extent = space.extents[loop]
            return not (isinstance(extent, int) and extent < _SHORTEST_VECTOR) and can_vectorise(nest, space, loop)

        def merit(loop: int) -> tuple[int, int]:
            strides = [space.strides[load.position][loop] for load in nest.loads]
            return strides.count(0) + strides.count(1), loop

        candidates = {len(space.extents) - 1, space.kept - 1} - {-1}
        return max(filter(is_suitable, candidates), key=merit, default=None)

    def _prologue(self) -> str:
        lines = ["const kiln_argument *arguments = job;"]
        for at, (key, name) in enumerate(self.arguments.items()):
            if not isinstance(key, tuple):
                lines.append(f"const int64_t {name} = arguments[{at}].size;")
            elif key[0] in self._written:
                lines.append(f"{c_type(key[0].type.dtype)} *restrict {name} = arguments[{at}].to;")
            else:
                lines.append(f"const {c_type(key[0].type.dtype)} *restrict {name} = arguments[{at}].from;")
        return "".join(f"    {line}\n" for line in lines)

    @contextmanager
    def _loop(self, loop: int, first: str = "0", end: str = "") -> Iterator[None]:
        extent, index = self.space.extents[loop], f"i{loop}"
        step = f"{index} += KILN_LANES" if loop == self._vector_loop else f"{index}++"
        with self._lines.block(f"for (int64_t {index} = {first}; {index} < {end or self.size(extent)}; {step})"):
            if loop == self._vector_loop:
                left = f"{self.size(extent)} - {index}"
                whole = f"{extent} % KILN_LANES ? {left} : KILN_LANES" if isinstance(extent, int) else left
                self._lines.add(f"const int64_t left = {whole};")
            yield

    @contextmanager
    def _kept_loops(self) -> Iterator[None]:
        """All but the last count together as the rows from `begin` to `end`. A sole loop is itself the range."""
        extents, last = self.space.extents, self.space.kept - 1
        if last < 0:
            yield
        elif last == 0:
            self._lines.add(f"const int64_t stop = kiln_size_min(end * {self._grain}, {self.size(extents[0])});")
            with self._loop(0, f"begin * {self._grain}", "stop"):
                yield
        else:
            self._lines.add("int64_t i0 = begin;")
            for loop in reversed(range(1, last)):
                extent = self.size(extents[loop])
                self._lines.add(f"int64_t i{loop} = i0 % {extent};", f"i0 /= {extent};")
            with self._lines.block("for (int64_t row = begin; row < end; row++)"):
                with self._loop(last):
                    yield
                for loop in reversed(range(1, last)):
                    self._lines.add(f"if (++i{loop} < {self.size(extents[loop])}) continue;", f"i{loop} = 0;")
                self._lines.add("i0++;")

    @contextmanager
    def _folded_loops(self) -> Iterator[None]:
        with ExitStack() as loops:
            for loop in range(self.space.kept, len(self.space.extents)):
                loops.enter_context(self._loop(loop))
            self._body.compute()
            yield

    def _map(self) -> None:
        self._body.compute()
        as_vector = self._vector_loop is not None
        for store in self.nest.stores:
            self._body.store(store, self._body.vector(store.node) if as_vector else f"t{store.node}", as_vector)

    def _fold(self) -> None:
        assert self.nest.fold is not None
        (op, kind), (store,) = self.nest.fold, self.nest.stores
        dtype = self.nest.nodes[store.node].dtype
        if op == "arg_reduce":
            self._find_extreme(kind, dtype)
        elif self._vector_loop is None:
            self._fold_elements(kind, dtype, is_scan=op == "cumulative")
        else:
            self._fold_vectors(kind)

    def _fold_elements(self, kind: str, dtype: DType, is_scan: bool) -> None:
        (store,), wide = self.nest.stores, F64 if dtype.is_float else C128 if dtype.is_complex else dtype
        element, total = (
            scalar_form("cast", wide, [f"t{store.node}"], dtype),
            scalar_form("cast", dtype, ["total"], wide),
        )
        self._lines.add(f"{c_type(wide)} total = {_identity(kind, wide)};")
        with self._folded_loops():
            self._lines.add(f"total = {scalar_form(_COMBINE[kind], wide, ['total', element], wide)};")
            if is_scan:
                self._body.store(store, total, as_vector=False)
        if not is_scan:
            self._body.store(store, total, as_vector=False)

    def _fold_vectors(self, kind: str) -> None:
        (store,), identity = self.nest.stores, elements.splat(_identity(kind, F32), F32)
        across_lanes = self._vector_loop != self.space.kept - 1
        term = self._body.vector(store.node)
        term = f"vselect(vfirst_lanes(left), {term}, {identity})" if across_lanes else term
        self._lines.add("vtotal total = {.terms = 0};" if kind == "sum" else f"vfloat total = {identity};")
        with self._folded_loops():
            self._lines.add(f"total = {'vtotal_add' if kind == 'sum' else f'v{kind}'}(total, {term});")
        total = "vtotal_value(total)" if kind == "sum" else "total"
        self._body.store(store, f"v{kind}_lanes({total})" if across_lanes else total, as_vector=not across_lanes)

    def _find_extreme(self, kind: str, dtype: DType) -> None:
        (store,), position = self.nest.stores, f"i{self.space.kept}" if self.nest.folded else "0"
        self._lines.add(f"{c_type(dtype)} best = {_identity(kind, dtype)};", "int64_t found = 0;")
        pair = ["best", f"t{store.node}"][:: 1 if kind == "max" else -1]
        with self._folded_loops():
            is_better = scalar_form("less", BOOL, pair, dtype)
            with self._lines.block(f"if (__builtin_expect({is_better}, false))"):
                self._lines.add(f"best = t{store.node};", f"found = {position};")
        self._body.store(store, "(int32_t)found", as_vector=False)


def _identity(kind: str, dtype: DType) -> str:
    return literal(np.asarray(identity_of(kind, dtype), dtype.numpy).tobytes(), dtype)  # type: ignore[arg-type]
