"""A loop nest: what is loaded, computed and stored at each point of an iteration space.

Positions are polynomials in the model's sizes and the loops' indices, so a view is only a change of polynomial.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tfkiln.backends.native import vocabulary
from tfkiln.ir import Dim, DType, Op, Shape, Value
from tfkiln.ir.dims import max_dim, min_dim, product, symbol

Index: TypeAlias = tuple[Dim, ...]

VIEWS = ("core.reshape", "core.broadcast", "core.transpose", "core.reverse", "core.slice", vocabulary.WINDOWS)
FOLDS = ("core.reduce", "core.arg_reduce", "core.cumulative")


def loop_index(depth: int) -> Dim:
    return symbol(f"#{depth}")


@dataclass(frozen=True)
class Row:
    """A part of a position that comes from data: the node `picked` chooses one of `count` rows, `stride` apart."""

    picked: int
    count: Dim
    stride: Dim


@dataclass(frozen=True)
class Access:
    value: Value
    position: Dim
    row: Row | None = None


@dataclass(frozen=True)
class Node:
    """An elementwise op, or a "load", an "index" or a "literal", whose `detail` is an access, a position or bytes."""

    kind: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None


@dataclass(frozen=True)
class Store:
    """Skipped if `room` is negative, or if the access picks a row that is not there."""

    access: Access
    node: int
    room: Dim = 0
    combine: str = "set"


@dataclass
class Nest:
    """Loops from the outermost in. With a `fold`, the last `folded` of them reduce or scan the one stored node."""

    extents: list[Dim]
    nodes: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    updated: list[Value] = field(default_factory=list)
    fold: tuple[str, str] | None = None
    folded: int = 0
    _numbers: dict[Node, int] = field(default_factory=dict)

    @property
    def loads(self) -> list[Access]:
        return [node.detail for node in self.nodes if node.kind == "load"]

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def absorb(self, later: Nest) -> None:
        """Take on the work of a nest over the same space, which reads what this one stores only where it is stored."""
        stored, numbers = {store.access: store.node for store in self.stores}, list[int]()
        for node in later.nodes:
            detail = node.detail
            if node.kind == "load" and detail.row:
                detail = replace(detail, row=replace(detail.row, picked=numbers[detail.row.picked]))
            renumbered = Node(node.kind, node.dtype, tuple(numbers[operand] for operand in node.operands), detail)
            numbers.append(stored[detail] if node.kind == "load" and detail in stored else self.add(renumbered))
        self.stores += [replace(store, node=numbers[store.node]) for store in later.stores]
        self.updated += later.updated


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


def build_nest(root: Op, stored: Container[Value]) -> Nest:
    """The nest that computes the result of `root` from `stored` values."""
    if root.name in FOLDS:
        return _build_fold(root, stored)
    result = root.result
    source = root.operands[-1] if root.name in (vocabulary.WRITE, "core.scatter") else result
    nest, index = _space(source.type.shape, range(len(source.type.shape)))
    tracer, shape = _Tracer(nest, stored), result.type.shape
    if source is result:
        nest.stores.append(Store(Access(result, position_in(shape, index)), tracer.compute(root, index)))
        return nest
    if root.name == vocabulary.WRITE:
        window = [start + at for start, at in zip(root.attrs["starts"], index, strict=True)]
        store = Store(Access(result, position_in(shape, window)), tracer.read(source, index), room=root.attrs["room"])
    else:
        row = Row(tracer.read(root.operands[1], index[:1]), shape[0], product(shape[1:]))
        access = Access(result, position_in(shape[1:], index[1:]), row)
        store = Store(access, tracer.read(source, index), combine=root.attrs["combine"])
    nest.stores, nest.updated = [store], [result]
    return nest


def _build_fold(root: Op, stored: Container[Value]) -> Nest:
    (x,), result = root.operands, root.result
    axes = root.attrs["axes"] if root.kind == "reduce" else (root.attrs["axis"],)
    kept = [axis for axis in range(len(x.type.shape)) if axis not in axes]
    nest, index = _space(x.type.shape, [*kept, *axes])
    nest.fold, nest.folded = (root.kind, root.attrs["kind"]), sum(x.type.shape[axis] != 1 for axis in axes)
    position = position_in(result.type.shape, index if root.kind == "cumulative" else [index[axis] for axis in kept])
    nest.stores.append(Store(Access(result, position), _Tracer(nest, stored).read(x, index)))
    return nest


def _space(shape: Shape, order: Sequence[int]) -> tuple[Nest, Index]:
    """A loop for each axis that is not of size 1, and the index into `shape` that they make."""
    looped = [axis for axis in order if shape[axis] != 1]
    index = tuple(loop_index(looped.index(axis)) if axis in looped else 0 for axis in range(len(shape)))
    return Nest([shape[axis] for axis in looped]), index


class _Tracer:
    """Follows one element back through the ops that are not stored. Fusion keeps those chains short."""

    def __init__(self, nest: Nest, stored: Container[Value]) -> None:
        self.nest, self.stored = nest, stored
        self.seen: dict[tuple[Value, Index], int] = {}

    def read(self, value: Value, index: Index) -> int:
        if (value, index) not in self.seen:
            dtype, constant = value.type.dtype, value.constant
            if constant is not None and constant.size == 1:
                number = self.nest.add(Node("literal", dtype, detail=constant.tobytes()))
            elif value.op and value not in self.stored:
                number = self.compute(value.op, index)
            else:
                number = self.nest.add(Node("load", dtype, detail=Access(value, position_in(value.type.shape, index))))
            self.seen[value, index] = number
        return self.seen[value, index]

    def compute(self, op: Op, index: Index) -> int:
        type = op.result.type
        if op.name in VIEWS:
            return self.read(op.operands[0], _through_view(op, index))
        if op.kind == "iota":
            return self.nest.add(Node("index", type.dtype, detail=index[0]))
        if op.kind == "gather":
            return self._gather(op, index)
        operands = tuple(self.read(x, _broadcast(x.type.shape, type.shape, index)) for x in op.operands)
        return self.nest.add(Node("gelu_tanh" if op.attrs.get("approximate") else op.kind, type.dtype, operands))

    def _gather(self, op: Op, index: Index) -> int:
        (x, indices), axis, batch = op.operands, op.attrs["axis"], op.attrs["batch_dims"]
        end, shape = axis + len(indices.type.shape) - batch, x.type.shape
        row = Row(self.read(indices, (*index[:batch], *index[axis:end])), shape[axis], product(shape[axis + 1 :]))
        access = Access(x, position_in(shape, (*index[:axis], 0, *index[end:])), row)
        return self.nest.add(Node("load", x.type.dtype, detail=access))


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
