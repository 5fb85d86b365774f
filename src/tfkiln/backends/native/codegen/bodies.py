"""The statements at one point of a loop nest."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from tfkiln.backends.native.codegen import vectors
from tfkiln.backends.native.codegen.elements import c_type, literal, scalar_form
from tfkiln.backends.native.codegen.text import Lines
from tfkiln.backends.native.codegen.vectors import VECTOR_TYPES
from tfkiln.backends.native.schedule.nests import FOLDS, Access, Nest, Node, Position, Store
from tfkiln.backends.native.schedule.schedules import lane_bytes, vector_nodes
from tfkiln.ir import Dim, DType, Value
from tfkiln.ir.dtypes import BOOL, I64, U64


class Names(Protocol):
    """How the surrounding C spells sizes and addresses."""

    def size(self, dim: Dim) -> str: ...

    def address(self, value: Value, offset: Dim = 0) -> str: ...


class Body:
    """Node `n` is the variable `t<n>`, and loop `n` has the index `i<n>`. Along `vector_loop`, `left` elements remain.

    Each node is written as soon as the loops that it depends on have been entered, which hoists it out of the others.
    """

    def __init__(self, nest: Nest, names: Names, lines: Lines, vector_loop: int | None = None) -> None:
        self.nest, self.names, self.lines, self.vector_loop = nest, names, lines, vector_loop
        self.vectors = set() if vector_loop is None else vector_nodes(nest, vector_loop)
        self.width = 0 if vector_loop is None else lane_bytes(nest, vector_loop)
        self.entered: set[int] = set()
        self.known: set[int] = set()
        self.packed: dict[Access, str] = {}
        """The element of a buffer that stands in for an access, and that is contiguous along the vector loop."""
        self.local_rows: dict[Value, tuple[int, str]] = {}
        """For a value that holds only a tile: the tiled loop, and the index at which the tile starts."""

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        """A block of C. What is entered or computed in it is forgotten at its end."""
        entered, known = set(self.entered), set(self.known)
        with self.lines.block(head):
            yield
        self.entered, self.known = entered, known

    def compute(self, wanted: Iterable[int]) -> None:
        """Those of `wanted` that can be computed by now. Reductions are for the caller to `define`."""
        for number in wanted:
            node = self.nest.nodes[number]
            is_ready = self.nest.varies_along[number] <= self.entered and self.known.issuperset(node.operands)
            if is_ready and number not in self.known and node.kind not in FOLDS:
                self.define(number, self._vector(node) if number in self.vectors else self._scalar(node))

    def define(self, number: int, expression: str) -> None:
        dtype = self.nest.nodes[number].dtype
        type = VECTOR_TYPES[dtype] if number in self.vectors else c_type(dtype)
        self.lines.add(f"const {type} t{number} = {expression};")
        self.known.add(number)

    def operand(self, number: int, as_vector: bool) -> str:
        if as_vector and number not in self.vectors:
            return vectors.splat(f"t{number}", self.nest.nodes[number].dtype)
        return f"t{number}"

    def apply(self, kind: str, dtype: DType, operands: list[str], source: DType, as_vector: bool) -> str:
        """One of the ops that have a form for every vector type."""
        if not as_vector:
            return scalar_form(kind, dtype, operands, source)
        form = vectors.vector_form(kind, dtype, operands, source, self.width)
        return (
            form
            or f"VBUILD({VECTOR_TYPES[dtype]}, {scalar_form(kind, dtype, [f'{x}[lane]' for x in operands], source)})"
        )

    def store(self, store: Store) -> None:
        """A scatter's row is for the caller to check."""
        access, dtype = store.access, self.nest.nodes[store.node].dtype
        as_vector = self.vector_loop is not None and access.position.strides[self.vector_loop] != 0
        rows = [f"(int64_t)t{store.scatter.picked} * {self.names.size(store.scatter.stride)}"] if store.scatter else []
        element, value = self.element(access, dtype, rows), self.operand(store.node, as_vector)
        if store.scatter and store.scatter.combine != "set":
            old = self._get(access, dtype, element) if as_vector else element
            self.lines.add(f"const __auto_type old = {old};")
            value = self.apply(store.scatter.combine, dtype, ["old", value], dtype, as_vector)
        statement = self._put(access, dtype, element, value) if as_vector else f"{element} = {value};"
        self._add_store(store, statement)

    def store_all(self, stores: Sequence[Store]) -> None:
        """The two parts of a complex vector go out together, so that whole vectors are written."""
        pending = list(stores)
        while pending:
            store = pending.pop(0)
            (value, position), dtype = store.access, self.nest.nodes[store.node].dtype
            if (
                dtype.bits == value.type.dtype.bits
                or self.vector_loop is None
                or position.strides[self.vector_loop] != 2
            ):
                self.store(store)
                continue
            parts = ", ".join(self.operand(part.node, as_vector=True) for part in (store, pending.pop(0)))
            self._add_store(store, f"VPUT_PAIRS(&{self.element(store.access, dtype)}, left, {parts});")

    def _add_store(self, store: Store, statement: str) -> None:
        self.lines.add(statement if store.room == 0 else f"if ({self.names.size(store.room)} >= 0) {statement}")

    def element(self, access: Access, dtype: DType, rows: Iterable[str] = ()) -> str:
        """At the first lane. A complex value may be taken as its parts, or as words to move."""
        if access in self.packed:
            return self.packed[access]
        value, position = access
        moves = [*self._moves(position, self.local_rows.get(value)), *rows]
        if dtype == value.type.dtype:
            return f"{self.names.address(value, position.offset)}[{' + '.join(moves) or 0}]"
        moves.append(self.names.size(position.offset))
        type = "kiln_any_word" if dtype == U64 else c_type(dtype)
        return f"(({type} *){self.names.address(value)})[{' + '.join(moves)}]"

    def _moves(self, position: Position, start: tuple[int, str] | None = None) -> list[str]:
        moves = []
        for loop, stride in enumerate(position.strides):
            index = f"(i{loop} - {start[1]})" if start and loop == start[0] else f"i{loop}"
            moves += [] if stride == 0 else [index if stride == 1 else f"{index} * {self.names.size(stride)}"]
        return moves

    def _index(self, position: Position) -> str:
        return f"({' + '.join([self.names.size(position.offset), *self._moves(position)])})"

    def _rows(self, node: Node) -> list[str]:
        strides = map(self.names.size, node.access.position.rows)
        return [f"(int64_t){self._lane(row)} * {stride}" for row, stride in zip(node.operands, strides, strict=True)]

    def _source(self, node: Node) -> DType:
        return self.nest.nodes[node.operands[-1]].dtype

    def _lane(self, number: int) -> str:
        if number not in self.vectors:
            return f"t{number}"
        return f"(t{number}[lane] != 0)" if self.nest.nodes[number].dtype == BOOL else f"t{number}[lane]"

    def _scalar(self, node: Node) -> str:
        """For a node that is a vector, this is its lane number `lane`."""
        if node.kind == "literal":
            return literal(node.detail, node.dtype)
        if node.kind == "load":
            return self.element(node.access, node.dtype, self._rows(node))
        if node.position:
            return scalar_form("cast", node.dtype, [self._index(node.position)], I64)
        if node.kind == "row":
            return f"kiln_nearest_row({self._lane(node.operands[0])}, {self.names.size(node.detail)})"
        return scalar_form(node.kind, node.dtype, list(map(self._lane, node.operands)), self._source(node))

    def _vector(self, node: Node) -> str:
        type = VECTOR_TYPES[node.dtype]
        if node.kind == "load":
            return self._load(node)
        if node.position:
            unsigned, step = f"vuint{node.dtype.bits}", self._step(node.position)
            counted = f"VLANE_NUMBERS({unsigned}) * VSPLAT({unsigned}, {step})"
            return f"({type})(VSPLAT({unsigned}, {self._index(node.position)}) + {counted})"
        operands = [self.operand(number, True) for number in node.operands]
        if node.kind == "row":
            last = f"kiln_size_min({self.names.size(node.detail)} - 1, INT{node.dtype.bits}_MAX)"
            at_most = self.apply("min", node.dtype, [operands[0], vectors.splat(last, node.dtype)], node.dtype, True)
            return f"{at_most} & ({type})({operands[0]} > 0)"
        form = vectors.vector_form(node.kind, node.dtype, operands, self._source(node), self.width)
        if form is not None:
            return form
        lane = f"-{self._scalar(node)}" if node.dtype == BOOL else self._scalar(node)
        return f"({{ {type} lanes = {{0}}; KILN_EACH_LANE lanes[lane] = {lane}; lanes; }})"

    def _load(self, node: Node) -> str:
        if self.vectors.isdisjoint(node.operands):
            return self._get(node.access, node.dtype, self._scalar(node))
        step = self._step(node.access.position)
        rows = self._rows(node) + ([] if step == "0" else [f"VLANE_WITHIN(left) * {step}"])
        element = self.element(node.access, node.dtype, rows)
        return f"VBUILD({VECTOR_TYPES[node.dtype]}, {'-' if node.dtype == BOOL else ''}{element})"

    def _step(self, position: Position) -> str:
        assert self.vector_loop is not None
        return self.names.size(position.strides[self.vector_loop])

    def _get(self, access: Access, dtype: DType, element: str) -> str:
        step = "1" if access in self.packed else self._step(access.position)
        type, address = (
            ("vint8", f"(const int8_t *)&{element}") if dtype == BOOL else (VECTOR_TYPES[dtype], f"&{element}")
        )
        if step in ("1", "-1"):
            got = f"{'VGET' if step == '1' else 'VGET_REVERSED'}({type}, {address}, left)"
        else:
            got = (
                f"{'VGET_INTERLEAVED' if step in ('2', '3', '4') else 'VGET_STRIDED'}({type}, {address}, {step}, left)"
            )
        return vectors.from_bytes(got, self.width) if dtype == BOOL else got

    def _put(self, access: Access, dtype: DType, element: str, value: str) -> str:
        step = "1" if access in self.packed else self._step(access.position)
        value = vectors.to_bytes(value, self.width) if dtype == BOOL else value
        return (
            f"VPUT(&{element}, left, {value});" if step == "1" else f"VPUT_STRIDED(&{element}, {step}, left, {value});"
        )
