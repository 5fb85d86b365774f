"""A schedule: the order, tiles, vectors and unrolling with which a nest runs.

It may change the order in which a sum is added up, and nothing else about a result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tfkiln.backends.native.schedule.nests import Access, Chain, Nest, moving_loops
from tfkiln.ir import Dim, DType
from tfkiln.ir.dtypes import BF16, F16

WIDEST_VECTOR_BYTES = 64
"""The same C is built for every processor, so whatever must hold whole vectors holds a multiple of this."""
SHORT_LOOP = 2


@dataclass(frozen=True)
class Schedule:
    """The loops run in this order, from the outside in:

    1. the kept loops of `order` that have no tile;
    2. the tiles of the others;
    3. with a `block`, the folded loops, the last of them in blocks;
    4. within a tile, the kept loops that have one;
    5. the folded loops, or with a `block`, one block of the last;
    6. the copies of unrolled loops, each with registers of its own;
    7. the lanes of the `vector` loop.

    Only reductions and scans are unrolled. With a `block`, a kept loop that is unrolled or vectorised has a tile.
    """

    order: tuple[int, ...]
    vector: int | None = None
    tiles: Mapping[int, int] = field(default_factory=dict)
    unroll: Mapping[int, int] = field(default_factory=dict)
    block: int = 0
    packed: tuple[Access, ...] = ()
    """These go through a buffer for each tile, in which the vector loop is contiguous."""
    peels: bool = False
    """Whether the last, partial vector has code of its own, so that the others need no test."""
    if_short: "tuple[int, Schedule] | None" = None
    """A loop of open extent, and the schedule to run instead in calls where that is at most `SHORT_LOOP`."""

    @property
    def outer(self) -> list[int]:
        return [loop for loop in self.order if loop not in self.tiles]

    @property
    def inner(self) -> list[int]:
        return [loop for loop in self.order if loop in self.tiles]


@dataclass(frozen=True)
class Plan:
    """How a chain runs. Threads cut each loop of `parallel` at multiples of its grain."""

    schedules: tuple[Schedule, ...]
    parallel: Mapping[int, int]
    cycles: tuple[float, ...]
    """For each stage, an estimate for each of its points."""


def stage_spans(chain: Chain, stage: Nest) -> tuple[Dim, ...]:
    """The most iterations of each loop that a stage runs at a time. One that the chain steps through has 1."""
    if chain.shared == 0:
        return stage.extents
    rows = stage.extents[chain.shared - 1]
    tile = min(chain.tile, max(rows, 2)) if isinstance(rows, int) else chain.tile
    return (*[1] * (chain.shared - 1), tile, *stage.extents[chain.shared :])


def stage_loops(chain: Chain, stage: Nest) -> list[int]:
    """The kept loops that a stage runs itself."""
    is_tiled = chain.shared > 0 and chain.tile > 1
    return list(range(chain.shared - 1 if is_tiled else chain.shared, stage.kept))


def vector_nodes(nest: Nest, loop: int) -> set[int]:
    """The nodes that are vectors if `loop` is the vector loop."""
    return {number for number, loops in enumerate(nest.varies_along) if loop in loops}


def _lane_types(nest: Nest, loop: int) -> set[DType]:
    """The types that must have vectors."""
    numbers = vector_nodes(nest, loop) | {s.node for s in nest.stores if s.access.position.strides[loop] != 0}
    numbers |= set(nest.folds)
    nodes = [nest.nodes[number] for number in numbers]
    return {node.dtype for node in nodes} | {
        nest.nodes[operand].dtype for node in nodes if node.kind != "load" for operand in node.operands
    }


def lane_bytes(nest: Nest, loop: int) -> int:
    """The width of the widest element, which decides the number of lanes. 16-bit floats compute as float32."""
    types = _lane_types(nest, loop)
    return max(4 if dtype in (F16, BF16) and not nest.only_moves else dtype.bits // 8 for dtype in types)


def can_vectorise(nest: Nest, loop: int) -> bool:
    if loop >= nest.kept and (nest.is_scan or loop != len(nest.extents) - 1):
        return False
    if nest.scatter and loop in nest.varies_along[nest.scatter.picked]:
        return False
    if any(store.access.position.strides[loop] == 0 for store in nest.stores if store.node not in nest.reduced):
        return False
    return all(dtype.kind in ("bool", "int", "uint", "float") and dtype.bits >= 8 for dtype in _lane_types(nest, loop))


def element_type(nest: Nest, access: Access) -> DType:
    loads = [node for node in nest.nodes if node.kind == "load" and node.access == access]
    return (loads + [nest.nodes[store.node] for store in nest.stores if store.access == access])[0].dtype


def packed_rows(nest: Nest, spans: Sequence[Dim], schedule: Schedule, access: Access) -> tuple[int, int] | None:
    """If `access` can be packed: the loop that it runs along besides the vector loop, and that loop's span."""
    inside = [*schedule.inner, *(nest.folded[-1:] if schedule.block else nest.folded)]
    loops = [loop for loop in moving_loops(access.position) if loop in inside]
    if schedule.vector not in schedule.tiles or schedule.vector not in loops or len(loops) != 2 or access.position.rows:
        return None
    if element_type(nest, access).bits != access.value.type.dtype.bits:
        return None  # It takes one part of each complex number.
    if any(loop not in inside and schedule.unroll.get(loop, 1) > 1 for loop in moving_loops(access.position)):
        return None  # Each copy of an outer loop would need a tile of its own.
    (other,) = (loop for loop in loops if loop != schedule.vector)
    stores = [store for store in nest.stores if store.access == access]
    if any(store.room != 0 or nest.folds for store in stores) or (nest.folds and other < nest.kept):
        return None
    most = schedule.tiles.get(other) or schedule.block or spans[other]
    span = spans[other]
    if isinstance(most, int) and isinstance(span, int):
        most = min(most, span)
    return (other, most) if isinstance(most, int) and most > 0 else None
