"""The statements at one point of a loop nest."""

from typing import Protocol

from tfkiln.backends.native.codegen import elements
from tfkiln.backends.native.codegen.elements import VECTOR_TYPES, c_type
from tfkiln.backends.native.codegen.spaces import Space
from tfkiln.backends.native.codegen.text import Lines
from tfkiln.backends.native.schedule.nests import Access, Nest, Node, Store
from tfkiln.ir import Dim, DType, Value
from tfkiln.ir.dtypes import BOOL, F32, I32, I64


class Names(Protocol):
    """How the surrounding C spells sizes and addresses."""

    def size(self, dim: Dim) -> str: ...

    def address(self, value: Value, offset: Dim = 0) -> str: ...


def varying_nodes(nest: Nest, space: Space, loop: int) -> set[int]:
    varying: set[int] = set()
    for number, node in enumerate(nest.nodes):
        inputs, position = node.operands, node.detail if node.kind == "index" else None
        if node.kind == "load":
            inputs, position = (node.detail.row.picked,) if node.detail.row else (), node.detail.position
        if varying.intersection(inputs) or (position is not None and space.strides[position][loop] != 0):
            varying.add(number)
    return varying


def can_vectorise(nest: Nest, space: Space, loop: int) -> bool:
    varying = varying_nodes(nest, space, loop)
    rows = [access.row for access in (*nest.loads, *(store.access for store in nest.stores)) if access.row]
    nodes = [nest.nodes[number] for number in {*varying, *(store.node for store in nest.stores)}]
    dtypes = {node.dtype for node in nodes} | {nest.nodes[at].dtype for node in nodes for at in node.operands}
    return dtypes <= VECTOR_TYPES.keys() and not any(row.picked in varying for row in rows)


class Body:
    """Loop `n` has the index `i<n>`. Along `vector_loop`, if there is one, `left` elements remain."""

    def __init__(self, nest: Nest, space: Space, names: Names, lines: Lines, vector_loop: int | None = None) -> None:
        self.nest, self.space, self.names, self.lines, self.vector_loop = nest, space, names, lines, vector_loop
        self.vectors = set() if vector_loop is None else varying_nodes(nest, space, vector_loop)

    def compute(self) -> None:
        for number, node in enumerate(self.nest.nodes):
            if number not in self.vectors:
                self.lines.add(f"const {c_type(node.dtype)} t{number} = {self._scalar(node)};")
            elif node.kind == "load":
                self.lines.add(f"const {VECTOR_TYPES[node.dtype]} t{number} = {self._load_vector(node.detail)};")
            else:
                self._compute_vector(f"t{number}", node)

    def vector(self, number: int) -> str:
        return f"t{number}" if number in self.vectors else elements.splat(f"t{number}", self.nest.nodes[number].dtype)

    def store(self, store: Store, value: str, as_vector: bool) -> None:
        access, dtype = store.access, store.access.value.type.dtype
        conditions = [f"{self.names.size(store.room)} >= 0"] if store.room != 0 else []
        if access.row:
            conditions.append(
                f"t{access.row.picked} >= 0 && t{access.row.picked} < {self.names.size(access.row.count)}"
            )
        element = self._element(access)
        if store.combine != "set" and as_vector:
            value = str(elements.vector_form(store.combine, dtype, [self._load_vector(access), value], dtype))
        elif store.combine != "set":
            value = elements.scalar_form(store.combine, dtype, [element, value], dtype)
        statement = f"{element} = {value};"
        if as_vector:
            put, cast = "vput_bools" if dtype == BOOL else "vput", "(vfloat)" * (dtype == I32)
            statement = f"{put}(&{element}, {self._step(access.position)}, left, {cast}({value}));"
        self.lines.add(f"if ({' && '.join(conditions)}) {statement}" if conditions else statement)

    def _scalar(self, node: Node) -> str:
        if node.kind == "literal":
            return elements.literal(node.detail, node.dtype)
        if node.kind == "load":
            return self._element(node.detail)
        if node.kind == "index":
            return elements.scalar_form("cast", node.dtype, [self._position(node.detail)], I64)
        return elements.scalar_form(node.kind, node.dtype, [f"t{at}" for at in node.operands], self._source(node))

    def _compute_vector(self, name: str, node: Node) -> None:
        type = VECTOR_TYPES[node.dtype]
        if node.kind == "index":
            counted = f"vcount_from({self._position(node.detail)}, {self._step(node.detail)})"
            form = counted if node.dtype == I32 else elements.vector_form("cast", node.dtype, [counted], I32)
        else:
            form = elements.vector_form(
                node.kind, node.dtype, list(map(self.vector, node.operands)), self._source(node)
            )
        if form:
            self.lines.add(f"const {type} {name} = {form};")
            return
        lane = elements.scalar_form(node.kind, node.dtype, list(map(self._lane, node.operands)), self._source(node))
        self.lines.add(f"{type} {name} = {{0}};", f"KILN_EACH_LANE {name}[lane] = {'-' * (node.dtype == BOOL)}{lane};")

    def _lane(self, number: int) -> str:
        if number not in self.vectors:
            return f"t{number}"
        return f"(t{number}[lane] != 0)" if self.nest.nodes[number].dtype == BOOL else f"t{number}[lane]"

    def _source(self, node: Node) -> DType:
        return self.nest.nodes[node.operands[-1]].dtype

    def _load_vector(self, access: Access) -> str:
        dtype = access.value.type.dtype
        get = "vget_bools" if dtype == BOOL else "vget" if dtype == F32 else "(vint)vget"
        return f"{get}(&{self._element(access)}, {self._step(access.position)}, left)"

    def _step(self, position: Dim) -> str:
        assert self.vector_loop is not None
        return self.names.size(self.space.strides[position][self.vector_loop])

    def _moves(self, position: Dim) -> list[str]:
        strides = enumerate(self.space.strides[position])
        return [f"i{at}" if step == 1 else f"i{at} * {self.names.size(step)}" for at, step in strides if step != 0]

    def _position(self, position: Dim) -> str:
        return f"({' + '.join([self.names.size(self.space.offsets[position]), *self._moves(position)])})"

    def _element(self, access: Access) -> str:
        moves = self._moves(access.position)
        if row := access.row:
            moves.append(
                f"kiln_nearest_row(t{row.picked}, {self.names.size(row.count)}) * {self.names.size(row.stride)}"
            )
        return f"{self.names.address(access.value, self.space.offsets[access.position])}[{' + '.join(moves) or 0}]"
