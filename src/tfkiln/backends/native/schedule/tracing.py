"""Builds the nest for one op, by following an element of its result back to values that are in memory.

While tracing, an index is a polynomial in the model's sizes and in two more kinds of symbol: `#n` is the index of loop
n, and `@n` is the row that node n picks.
"""

from collections.abc import Container, Sequence
from typing import TypeAlias

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule.nests import Access, Nest, NestBuilder, Node, Position, Scatter, Store
from tfkiln.ir import Dim, DType, Op, Shape, Symbolic, Value
from tfkiln.ir.dims import Monomial, max_dim, min_dim, product, symbol, terms_of
from tfkiln.ir.dtypes import BF16, BOOL, C128, F16, F32, F64, I32, I64

Index: TypeAlias = tuple[Dim, ...]

VIEWS = ("core.reshape", "core.broadcast", "core.transpose", "core.reverse", "core.slice", vocabulary.WINDOWS)
FOLDING_OPS = ("core.reduce", "core.arg_reduce", "core.cumulative", vocabulary.DOT)
WRITERS = (vocabulary.WRITE, "core.scatter")

_COMBINE = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}


def build_nest(root: Op, stored: Container[Value]) -> Nest:
    """The nest that computes the result of `root` from `stored` values."""
    if root.name in FOLDING_OPS:
        return _build_fold(root, stored)
    result, shape = root.result, root.result.type.shape
    source = root.operands[-1] if root.name in WRITERS else result
    tracer = _Tracer(source.type.shape, range(len(source.type.shape)), stored)
    index = tracer.index
    if root.name == vocabulary.WRITE:
        window = [start + at for start, at in zip(root.attrs["starts"], index, strict=True)]
        store = Store(tracer.access(result, window), tracer.read(source, index), room=root.attrs["room"])
    elif root.name == "core.scatter":
        scatter = Scatter(tracer.read(root.operands[1], index[:1]), shape[0], product(shape[1:]), root.attrs["combine"])
        store = Store(tracer.access(result, (0, *index[1:])), tracer.read(source, index), scatter=scatter)
    else:
        store = Store(tracer.access(result, index), tracer.compute(root, index))
    return Nest(tracer.extents, len(tracer.extents), tuple(tracer.body.nodes), (store,))


def iteration_space(root: Op) -> Shape:
    if root.name == vocabulary.DOT:
        return tuple(root.attrs["space"])
    return (root.operands[-1] if root.name in (*FOLDING_OPS, *WRITERS) else root.result).type.shape


def _build_fold(root: Op, stored: Container[Value]) -> Nest:
    result, space = root.result, iteration_space(root)
    axes = root.attrs["axes"] if "axes" in root.attrs else (root.attrs["axis"],)
    kept = [axis for axis in range(len(space)) if axis not in axes]
    tracer = _Tracer(space, [*kept, *axes], stored)
    body, index = tracer.body, tracer.index
    terms = [tracer.read(x, _broadcast(x.type.shape, space, index)) for x in root.operands]
    is_trivial = all(space[axis] == 1 for axis in axes)
    if root.kind == "arg_reduce":
        folded = tracer.position_node(index[axes[0]], I32)
        if not is_trivial:
            values = body.cast(terms[0], _comparable(root.operands[0].type.dtype))
            folded = body.add(Node("reduce", I32, (values, folded), f"arg{root.attrs['kind']}"))
    elif root.name == vocabulary.DOT:
        dtype = result.type.dtype
        folded = body.add(Node("mul", dtype, tuple(terms)) if is_trivial else Node("reduce", dtype, (*terms,), "dot"))
    elif is_trivial:
        folded = terms[0]
    else:
        kind, combine = "reduce" if root.kind == "reduce" else "scan", _COMBINE[root.attrs["kind"]]
        dtype = _accumulator(result.type.dtype, kind, combine)
        folded = body.cast(body.add(Node(kind, dtype, (body.cast(terms[0], dtype),), combine)), result.type.dtype)
    store = Store(tracer.access(result, index if root.kind == "cumulative" else [index[a] for a in kept]), folded)
    count = sum(space[axis] != 1 for axis in kept)
    return Nest(tracer.extents, count, tuple(body.nodes), (store,)).pruned().coalesced(count)


def _accumulator(dtype: DType, kind: str, combine: str) -> DType:
    """Sums of floats are compensated. Products and running sums cannot be, so they are kept in double precision."""
    if dtype.is_complex:
        return C128
    if dtype in (F16, BF16):
        return F32
    return F64 if dtype.is_float and (combine == "mul" or (kind, combine) == ("scan", "add")) else dtype


def _comparable(dtype: DType) -> DType:
    """A type in the same order whose lanes are no narrower than an index."""
    return F32 if dtype in (F16, BF16) else I32 if dtype.bits < 32 or dtype == BOOL else dtype


def position_in(shape: Shape, index: Sequence[Dim]) -> Dim:
    position: Dim = 0
    for size, at in zip(shape, index, strict=True):
        position = position * size + at
    return position


def regrouped(source: Shape, target: Shape) -> list[range] | None:
    """For each axis of `source`, the axes of `target` that a reshape splits it into. None if it joins axes."""
    groups, end = [], 0
    for size in source:
        start = end
        while product(target[start:end]) != size:
            if end == len(target):
                return None
            end += 1
        groups.append(range(start, end))
    return groups if product(target[end:]) == 1 else None


class _Tracer:
    """Has a loop for each axis of `space` that is not of size 1, in `order`. Fusion keeps its recursion shallow."""

    def __init__(self, space: Shape, order: Sequence[int], stored: Container[Value]) -> None:
        looped = [axis for axis in order if space[axis] != 1]
        self.extents = tuple(space[axis] for axis in looped)
        self.index = tuple(symbol(f"#{looped.index(axis)}") if axis in looped else 0 for axis in range(len(space)))
        self.body = NestBuilder()
        self._stored = stored
        self._seen: dict[tuple[Value, Index], int] = {}

    def access(self, value: Value, index: Sequence[Dim]) -> Access:
        return Access(value, self._affine(position_in(value.type.shape, index))[0])

    def position_node(self, position: Dim, dtype: DType) -> int:
        counted = Node("index", I64 if dtype.bits > 32 else I32, position=self._affine(position)[0])
        return self.body.cast(self.body.add(counted), dtype)

    def read(self, value: Value, index: Index) -> int:
        if (value, index) not in self._seen:
            dtype, constant = value.type.dtype, value.constant
            if constant is not None and constant.size == 1 and dtype.is_numeric:
                number = self.body.add(Node("literal", dtype, detail=constant.tobytes()))
            elif value.op and value not in self._stored:
                number = self.compute(value.op, index)
            else:
                position, rows = self._affine(position_in(value.type.shape, index))
                number = self.body.add(Node("load", dtype, rows, value, position))
            self._seen[value, index] = number
        return self._seen[value, index]

    def compute(self, op: Op, index: Index) -> int:
        type = op.result.type
        if op.name in VIEWS:
            return self.read(op.operands[0], _through_view(op, index))
        if op.kind == "iota":
            return self.position_node(index[0], type.dtype)
        if op.kind == "gather":
            return self._gather(op, index)
        operands = tuple(self.read(x, _broadcast(x.type.shape, type.shape, index)) for x in op.operands)
        return self.body.add(Node("gelu_tanh" if op.attrs.get("approximate") else op.kind, type.dtype, operands))

    def _gather(self, op: Op, index: Index) -> int:
        (x, indices), axis, batch = op.operands, op.attrs["axis"], op.attrs["batch_dims"]
        end = axis + len(indices.type.shape) - batch
        picked = self.read(indices, (*index[:batch], *index[axis:end]))
        row = self.body.add(Node("row", indices.type.dtype, (picked,), x.type.shape[axis]))
        return self.read(x, (*index[:axis], symbol(f"@{row}"), *index[end:]))

    def _affine(self, position: Dim) -> tuple[Position, tuple[int, ...]]:
        """Also gives the nodes that pick its rows."""
        coefficients: dict[str, Dim] = {}
        for atoms, factor in terms_of(position).items():
            variable = next((atom.text for atom in atoms if atom.text[0] in "#@"), "")
            rest: Monomial = tuple(atom for atom in atoms if atom.text != variable)
            coefficients[variable] = coefficients.get(variable, 0) + (Symbolic({rest: factor}) if rest else factor)
        rows = [name for name in coefficients if name.startswith("@")]
        strides = tuple(coefficients.get(f"#{loop}", 0) for loop in range(len(self.extents)))
        affine = Position(coefficients.get("", 0), strides, tuple(coefficients[name] for name in rows))
        return affine, tuple(int(name[1:]) for name in rows)


def _broadcast(source: Shape, target: Shape, index: Index) -> Index:
    """A size that is spelt differently is either the same or 1, and only in the first case does its index move."""
    added = len(target) - len(source)
    axes = zip(source, target[added:], index[added:], strict=True)
    return tuple(at if have == want else at * min_dim(max_dim(have - 1, 0), 1) for have, want, at in axes)


def _through_view(op: Op, index: Index) -> Index:
    source, target, attrs = op.operands[0].type.shape, op.result.type.shape, op.attrs
    if op.kind == "broadcast":
        return _broadcast(source, target, index)
    if op.kind == "transpose":
        return tuple(index[attrs["axes"].index(axis)] for axis in range(len(index)))
    if op.kind == "reverse":
        return tuple(source[axis] - 1 - at if axis in attrs["axes"] else at for axis, at in enumerate(index))
    if op.kind == "slice":
        return tuple(
            start + at * step for start, at, step in zip(attrs["starts"], index, attrs["strides"], strict=True)
        )
    if op.kind == "windows":
        count = len(attrs["strides"])
        axes = zip(index[1:], attrs["strides"], index[1 + count :], attrs["dilations"], strict=False)
        return (index[0], *(at * stride + tap * gap for at, stride, tap, gap in axes), index[-1])
    if (groups := regrouped(source, target)) is not None:
        return tuple(position_in(target[at.start : at.stop], index[at.start : at.stop]) for at in groups)
    # The whole position rides on the last axis. Fusion has seen to it that all that follows treats it as one long row.
    return (*[0] * (len(source) - 1), position_in(target, index))[: len(source)]
