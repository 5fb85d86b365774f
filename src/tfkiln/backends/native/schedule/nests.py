"""A loop nest: what is loaded, computed and stored at each point of an iteration space.

Every position is an affine function of the loops' indices, whose coefficients are polynomials in the model's sizes. So
a view is only a change of coefficients, and so is reordering, splitting or joining loops.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from tfkiln.ir import Dim, DType, Value
from tfkiln.ir.dims import product

FOLDS = ("reduce", "scan")


@dataclass(frozen=True)
class Position:
    """`offset`, plus each loop's index times its stride, plus each gathered row times its entry of `rows`."""

    offset: Dim
    strides: tuple[Dim, ...]
    rows: tuple[Dim, ...] = ()


class Access(NamedTuple):
    value: Value
    position: Position


@dataclass(frozen=True)
class Node:
    """An elementwise op, or one of these kinds:

    - "load": the element of the value `detail` at `position`. Its operands are the gathered rows.
    - "index": `position` itself.
    - "literal": the element whose bytes are `detail`.
    - "row": its operand, clamped to the nearest of `detail` rows.
    - "reduce" and "scan": its operand combined over the folded loops by the elementwise op `detail`. A reduction may
      also be a "dot" of two operands, or the "argmax" or "argmin" of a value and an index.
    """

    kind: str
    dtype: DType
    operands: tuple[int, ...] = ()
    detail: Any = None
    position: Position | None = None

    @property
    def access(self) -> Access:
        assert self.position is not None
        return Access(self.detail, self.position)


@dataclass(frozen=True)
class Scatter:
    """The node `picked` chooses one of `count` rows, which are `stride` apart. Any other row is left out."""

    picked: int
    count: Dim
    stride: Dim
    combine: str


@dataclass(frozen=True)
class Store:
    """Skipped if `room` is negative."""

    access: Access
    node: int
    room: Dim = 0
    scatter: Scatter | None = None


@dataclass(frozen=True)
class Nest:
    """The first `kept` loops are independent, and the others are folded. Nodes come after their operands.

    With `ragged`, loop 0 numbers the parts of a reduction that is that long, and the first folded loop covers one part.
    That loop's bounds depend on loop 0, so the chain around the nest steps through loop 0.
    """

    extents: tuple[Dim, ...]
    kept: int
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    ragged: Dim | None = None

    @property
    def folded(self) -> range:
        return range(self.kept, len(self.extents))

    @cached_property
    def folds(self) -> list[int]:
        return [number for number, node in enumerate(self.nodes) if node.kind in FOLDS]

    @cached_property
    def loads(self) -> list[Access]:
        return [node.access for node in self.nodes if node.kind == "load"]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads, *(store.access for store in self.stores)]

    @property
    def scatter(self) -> Scatter | None:
        """A nest that scatters has no other store."""
        return self.stores[0].scatter

    @property
    def is_scan(self) -> bool:
        return any(self.nodes[number].kind == "scan" for number in self.folds)

    @property
    def only_moves(self) -> bool:
        return all(node.kind in ("load", "literal") for node in self.nodes) and not self.scatter

    @property
    def summary(self) -> str:
        """What it computes, in a few words."""
        computed = (node for node in self.nodes if node.operands and node.kind not in ("load", "row"))
        kinds = (f"{node.kind}_{node.detail}" if node.kind in FOLDS else node.kind for node in computed)
        return " ".join(dict.fromkeys(kinds)) or "move"

    @cached_property
    def reduced(self) -> set[int]:
        """The nodes that are known only once the folded loops have ended."""
        found: set[int] = set()
        for number, node in enumerate(self.nodes):
            if node.kind == "reduce" or found.intersection(node.operands):
                found.add(number)
        return found

    @cached_property
    def varies_along(self) -> list[frozenset[int]]:
        """For each node, the loops that it depends on."""
        loops: list[frozenset[int]] = []
        for node in self.nodes:
            if node.kind in FOLDS:
                loops.append(frozenset(range(self.kept if node.kind == "reduce" else len(self.extents))))
            else:
                moving = moving_loops(node.position) if node.position else ()
                loops.append(frozenset(moving).union(*(loops[operand] for operand in node.operands)))
        return loops

    def needed_for(self, numbers: Iterable[int]) -> list[int]:
        """These nodes and all that they are computed from, in order. It does not look behind a reduction."""
        needed = set(numbers)
        for number in reversed(range(len(self.nodes))):
            if number in needed and self.nodes[number].kind != "reduce":
                needed.update(self.nodes[number].operands)
        return sorted(needed)

    def with_accesses(self, change: Callable[[Access], Access]) -> Nest:
        def changed(node: Node) -> Node:
            value, position = change(node.access)
            return replace(node, detail=value, position=position)

        nodes = tuple(changed(node) if node.kind == "load" else node for node in self.nodes)
        return replace(self, nodes=nodes, stores=tuple(replace(s, access=change(s.access)) for s in self.stores))

    def with_loops(self, extents: Sequence[Dim], kept: int, strides: Callable[[Sequence[Dim]], Sequence[Dim]]) -> Nest:
        """The same work in other loops. `strides` gives a position's new strides from its old ones."""

        def moved(position: Position) -> Position:
            return Position(position.offset, tuple(strides(position.strides)), position.rows)

        nodes = tuple(replace(node, position=moved(node.position)) if node.position else node for node in self.nodes)
        stores = tuple(replace(s, access=Access(s.access.value, moved(s.access.position))) for s in self.stores)
        return Nest(tuple(extents), kept, nodes, stores, self.ragged)

    def reordered(self, order: Sequence[int], kept: int | None = None) -> Nest:
        extents = [self.extents[loop] for loop in order]
        return self.with_loops(extents, self.kept if kept is None else kept, lambda old: [old[loop] for loop in order])

    def split(self, loop: int, outer: Dim, inner: Dim) -> Nest:
        extents = [*self.extents[:loop], outer, inner, *self.extents[loop + 1 :]]
        return self.with_loops(
            extents,
            self.kept + 1 if loop < self.kept else self.kept,
            lambda old: [*old[:loop], old[loop] * inner, *old[loop:]],
        )

    def can_join(self, outer: int) -> bool:
        """Whether loop `outer` only carries on where the next one ends."""
        if outer + 1 == self.kept or (self.ragged is not None and outer in (0, self.kept)):
            return False
        positions = [node.position for node in self.nodes if node.position] + [s.access.position for s in self.stores]
        return all(runs_on(position, outer, self.extents[outer + 1]) for position in positions)

    def joined(self, outer: int) -> Nest:
        extents = [*self.extents[:outer], product(self.extents[outer : outer + 2]), *self.extents[outer + 2 :]]
        return self.with_loops(
            extents, self.kept - 1 if outer < self.kept else self.kept, lambda old: [*old[:outer], *old[outer + 1 :]]
        )

    def coalesced(self, first: int = 0) -> Nest:
        """With the loops from `first` on joined wherever that is possible."""
        nest = self
        for outer in reversed(range(first, len(self.extents) - 1)):
            if nest.can_join(outer):
                nest = nest.joined(outer)
        return nest

    def pruned(self) -> Nest:
        """Without the nodes that no store needs."""
        live = {store.node for store in self.stores} | {s.scatter.picked for s in self.stores if s.scatter}
        for number in reversed(range(len(self.nodes))):
            if number in live:
                live.update(self.nodes[number].operands)
        if len(live) == len(self.nodes):
            return self
        body = NestBuilder()
        body.take(self, lambda number, node: body.add(node) if number in live else -1)
        return body.finish(self)


@dataclass
class NestBuilder:
    """Collects the body of a nest, in which equal nodes are one node."""

    numbers: dict[Node, int] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    def add(self, node: Node) -> int:
        if node not in self.numbers:
            self.numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self.numbers[node]

    def cast(self, number: int, dtype: DType) -> int:
        return number if self.nodes[number].dtype == dtype else self.add(Node("cast", dtype, (number,)))

    def take(self, nest: Nest, place: Callable[[int, Node], int] | None = None) -> list[int]:
        """Adds the nodes and stores of `nest`, and gives the nodes' new numbers.

        `place` is given each node's old number and the node with its operands renumbered, and gives its new number.
        """
        numbers: list[int] = []
        for number, node in enumerate(nest.nodes):
            renumbered = replace(node, operands=tuple(numbers[operand] for operand in node.operands))
            numbers.append(place(number, renumbered) if place else self.add(renumbered))
        for store in nest.stores:
            scatter = store.scatter and replace(store.scatter, picked=numbers[store.scatter.picked])
            self.stores.append(replace(store, node=numbers[store.node], scatter=scatter))
        return numbers

    def finish(self, loops: Nest) -> Nest:
        return replace(loops, nodes=tuple(self.nodes), stores=tuple(self.stores))


@dataclass(frozen=True)
class Chain:
    """Nests whose first `shared` loops are the same. All of them run on one tile of those, then on the next.

    A tile is `tile` iterations of the last shared loop. `locals` has the values that only the stages use, with their
    elements for each tile; they live on the stack, and their positions count from the start of the tile.
    """

    stages: tuple[Nest, ...]
    shared: int = 0
    tile: int = 1
    locals: tuple[tuple[Value, int], ...] = ()

    @property
    def stored(self) -> list[Value]:
        """What it writes to memory."""
        values = dict.fromkeys(store.access.value for stage in self.stages for store in stage.stores)
        return [value for value in values if value not in dict(self.locals)]

    @property
    def loaded(self) -> list[Value]:
        """What it reads and has not written itself."""
        written = {store.access.value for stage in self.stages for store in stage.stores}
        return list(dict.fromkeys(x for stage in self.stages for x, _ in stage.loads if x not in written))


def moving_loops(position: Position) -> list[int]:
    return [loop for loop, stride in enumerate(position.strides) if stride != 0]


def runs_on(position: Position, outer: int, inner_extent: Dim) -> bool:
    return position.strides[outer] == position.strides[outer + 1] * inner_extent


def dense_strides(extents: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(product(extents[loop + 1 :]) for loop in range(len(extents)))
