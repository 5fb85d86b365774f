"""Cuts a function's layers into chains, which `kernels/chain.h` computes a few lines at a time.

A cut costs a meeting of the threads and a trip through memory. A longer chain costs the lines that two threads both
make, and shorter steps. The cheapest cuts are found by dynamic programming over the layers in their order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfkiln.backends.native.select.calls import Struct, struct, structs
from tfkiln.backends.native.select.layers import Layer, X
from tfkiln.backends.native.select.packing import PANEL, whole_panels
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.views import VIEWS
from tfkiln.backends.native.select.windows import Axis, usual
from tfkiln.ir import Dim, Op, Role
from tfkiln.ir.dependencies import symbol_sources
from tfkiln.ir.dims import max_dim, min_dim, product, symbols_of

_MOST_STAGES = 24
_BUFFER_FLOATS, _COMPACT_BUFFER_FLOATS = 72 << 10, 16 << 10
_CACHED_WEIGHTS = 40 << 10

# In cycles, of two threads together.
_MEETING, _STORED_FLOAT, _FETCHED_WEIGHT, _CALL = 10_000, 0.5, 0.15, 400
_REPEATED_WORK = 1.5
"""What two threads both do is counted for more, because there may be more threads."""


class Lines(NamedTuple):
    """A tensor's rows, as images of `height` lines of `line` rows."""

    images: Dim
    height: Dim
    line: Dim


class Link(NamedTuple):
    """`kiln_link`."""

    input: int
    source: Layer
    column: int


@dataclass(eq=False)
class Stage:
    layer: Layer
    links: list[Link]
    readers: set[Layer] | None
    """None if anything else uses its result."""
    axis: Axis = field(default_factory=Axis)
    """How its lines read those of x."""
    reads: Lines | None = None
    makes: Lines | None = None
    """Both are None without a window, since any lines will then do."""


@dataclass
class Extent:
    """Line i of a chain's result needs a stage's lines from i * scale + first to i * scale + last."""

    lines: Lines
    scale: int = 1
    first: Dim = 0
    length: int = 1
    keeps_lines: bool = False

    @property
    def reach(self) -> int:
        return max(self.length - self.scale, 0)


def call_in_chains(plan: Plan, layers: Sequence[Layer]) -> None:
    """A prologue that joins no chain is left to the loop nests."""
    stages = _link(sorted(layers, key=lambda layer: plan.position(layer.ops[-1])))
    best: list[tuple[float, Chain | None]] = [(0, None)]
    for end in range(1, len(stages) + 1):
        options, awaited = [], set[Layer]()
        for start in reversed(range(max(end - _MOST_STAGES, 0), end)):
            if start < end - 1 and not _can_join(stages[start], awaited):
                break
            awaited.add(stages[start].layer)
            if chain := Chain.of(plan, stages[start:end]):
                options.append((best[start][0] + chain.cost(), chain))
        best.append(min(options, key=lambda option: option[0]))
    end = len(stages)
    while chain := best[end][1]:
        chain.call()
        end -= len(chain.stages)


def _can_join(stage: Stage, later: set[Layer]) -> bool:
    if not stage.readers or not stage.readers <= later:
        return False
    layer = stage.layer
    holder = layer.op.block.op
    # The products of a loop's body have few rows, and each thread keeps its own columns of their weights.
    is_recurrent = holder is not None and holder.role is Role.LOOP and len(layer.result.type.shape) < 4
    return not is_recurrent and all(reader.op.parent is layer.op.parent for reader in later)


def _link(layers: Sequence[Layer]) -> list[Stage]:
    owners = {op: layer for layer in layers for op in layer.ops}
    makers = {layer.result: layer for layer in layers if _can_be_buffered(layer)}
    stages = {layer: Stage(layer, [], _readers(layer, owners)) for layer in layers}
    for layer, stage in stages.items():
        for number, operand in layer.inputs.items():
            if (source := makers.get(operand.start.value)) is None:
                continue
            column, rows = operand.start.offset, _rows_of_x(layer) if number == X else layer.rows
            in_step = (operand.row, operand.step, operand.repeat, operand.period) == (source.columns, 1, None, None)
            if in_step and rows == source.rows and layer.stack == 1 and isinstance(column, int):
                stage.links.append(Link(number, source, column))
            else:
                stages[source].readers = None
        if layer.window:
            _find_lines(stage)
    for layer, stage in stages.items():
        if stage.readers and not all(_reads_only_by_links(stages[reader], layer) for reader in stage.readers):
            stage.readers = None
    return list(stages.values())


def _can_be_buffered(layer: Layer) -> bool:
    return layer.stack == 1 and isinstance(layer.columns, int) and layer.first_column is None


def _rows_of_x(layer: Layer) -> Dim:
    return product(layer.window.x.type.shape[:-1]) if layer.window else layer.rows


def _seen_through(op: Op) -> bool:
    return op.name in VIEWS or op.name == "core.pad"


def _readers(layer: Layer, owners: dict[Op, Layer]) -> set[Layer] | None:
    readers, pending = set[Layer](), list(layer.result.users)
    while pending:
        user = pending.pop()
        if user in owners:
            readers.add(owners[user])
        elif _seen_through(user):
            pending += user.result.users
        else:
            return None
    return readers


def _reads_only_by_links(reader: Stage, source: Layer) -> bool:
    """It might also take a view of the result that has to be stored first, or take the result as its weights."""
    linked = {link.input for link in reader.links if link.source is source}
    others = [operand.start.value for number, operand in reader.layer.inputs.items() if number not in linked]
    for value in (*others, *reader.layer.op.operands[1:] * (reader.layer.depth != 0)):
        while value is not source.result and value.op and _seen_through(value.op):
            value = value.op.operands[0]
        if value is source.result:
            return False
    return bool(linked)


def _find_lines(stage: Stage) -> None:
    window = stage.layer.window
    assert window
    stage.axis, *inner = [axis for axis in window.axes if axis != Axis()] or [Axis()]
    stage.reads = Lines(window.batch, stage.axis.size, product(axis.size for axis in inner))
    stage.makes = Lines(window.batch, stage.axis.out, product(axis.out for axis in inner))


@dataclass
class Chain:
    plan: Plan
    stages: Sequence[Stage]
    extents: dict[Layer, Extent]

    @staticmethod
    def of(plan: Plan, stages: Sequence[Stage]) -> Chain | None:
        """None if the stages do not agree on what a line is, or on how far their windows reach."""
        made: dict[Layer, Lines | None] = {}
        for stage in stages:
            inherited = (made[link.source] for link in stage.links if made.get(link.source))
            made[stage.layer] = stage.makes or next(inherited, None)
        last = stages[-1].layer
        extents = {last: Extent(made[last] or Lines(1, last.rows, 1))}
        for stage in reversed(stages):
            for link in (link for link in stage.links if link.source in made):
                wanted = _extent_read(stage, link, extents[stage.layer])
                joined = wanted and _hull(extents.get(link.source), wanted)
                if joined is None or made[link.source] not in (None, joined.lines):
                    return None
                extents[link.source] = joined
        images = {extent.lines.images for extent in extents.values()}
        known = symbols_of(extent.lines.line for layer, extent in extents.items() if layer is not last)
        is_sized = known <= symbol_sources(plan.function.arguments).keys()  # Scratch is reserved when a call begins.
        return Chain(plan, stages, extents) if len(images) == 1 and is_sized else None

    @property
    def _budget(self) -> int:
        return _COMPACT_BUFFER_FLOATS if self.plan.is_compact else _BUFFER_FLOATS

    def _row_floats(self, stage: Stage) -> int:
        """A window reads many rows at once, which an odd number of cache lines spreads over the cache's sets."""
        columns = usual(stage.layer.columns)
        return columns + PANEL * (columns % 64 == 0 and any(reader.window for reader in stage.readers or ()))

    def _buffers(self) -> list[int]:
        """The buffer of each stage but the last."""
        places = {stage.layer: place for place, stage in enumerate(self.stages)}
        taken_until: list[int] = []
        buffers = []
        for place, stage in enumerate(self.stages[:-1]):
            keeps = self.extents[stage.layer].keeps_lines
            free = (buffer for buffer, end in enumerate(taken_until) if end < place and not keeps)
            buffers.append(next(free, len(taken_until)))
            end = len(places) if keeps else max(places[reader] for reader in stage.readers or ())
            taken_until[buffers[-1] : buffers[-1] + 1] = [end]
        return buffers

    def _floats(self, sizes: Sequence[Dim]) -> Dim:
        """Of all the buffers, given what each stage needs."""
        largest: dict[int, Dim] = {}
        for buffer, size in zip(self._buffers(), sizes, strict=True):
            largest[buffer] = max_dim(largest.get(buffer, 0), size)
        return sum(size + PANEL for size in largest.values())

    def cost(self) -> float:
        """What it costs in a usual call, beyond the arithmetic that its layers need in any case."""
        *inner, last = self.stages
        batch = last.layer.result.type.shape[0] if len(last.layer.result.type.shape) > 2 else 1
        sizes = {layer: [usual(size, batch) for size in extent.lines] for layer, extent in self.extents.items()}
        images, height, line = sizes[last.layer]
        weights = sum(usual(stage.layer.depth) * usual(stage.layer.columns) for stage in self.stages)
        cost = _MEETING + _STORED_FLOAT * images * height * line * usual(last.layer.columns)
        if not inner:
            return cost + _FETCHED_WEIGHT * weights * math.ceil(images * height * line / 120) * (
                weights > _CACHED_WEIGHTS
            )
        if any(_has_too_few_rows(stage.layer, math.prod(sizes[stage.layer])) for stage in self.stages):
            return math.inf

        def floats(step: int) -> int:
            extents = ((stage, self.extents[stage.layer], sizes[stage.layer]) for stage in inner)
            needs = [
                min(step * at.scale + at.reach, size[1]) * size[2] * self._row_floats(stage)
                for stage, at, size in extents
            ]
            return usual(self._floats(needs))

        fixed, each = floats(0), max(floats(1) - floats(0), 1)
        if fixed + each > 2 * self._budget:
            return math.inf
        steps = images * max(math.ceil(height / max((self._budget - fixed) // each, 1)), 2 if images == 1 else 1)
        cost += steps * (_CALL * len(self.stages) + _FETCHED_WEIGHT * weights * (weights > _CACHED_WEIGHTS))
        for stage in inner:
            reach, (_, lines, rows) = self.extents[stage.layer].reach, sizes[stage.layer]
            cost += _REPEATED_WORK * stage.layer.cycles * min(reach, lines) * rows * (images % 2)
        return cost

    def call(self) -> None:
        *inner, last = (stage.layer for stage in self.stages)
        if not inner:
            if last.x:
                last.call(self.plan)
            return
        extents = [(self.extents[stage.layer], self._row_floats(stage)) for stage in self.stages[:-1]]
        one_line = self._floats([_most_lines(at, at.scale + at.reach) * at.lines.line * row for at, row in extents])
        whole = self._floats([product(at.lines) * row for at, row in extents])
        buffer_floats = max_dim(min_dim(whole, self._budget) if isinstance(whole, int) else self._budget, one_line)
        kernel_floats = whole_panels(max(stage.layer.scratch_floats for stage in self.stages))
        described = struct(
            "kiln_chain_plan",
            images=self.extents[last].lines.images,
            kernel_floats=kernel_floats,
            buffer_floats=buffer_floats,
            stage_count=len(self.stages),
            stages=structs("kiln_stage", list(map(self._describe, self.stages, [*self._buffers(), 0]))),
        )
        heaviest = max((*inner, last), key=lambda layer: layer.cycles * usual(layer.rows))
        covered = [heaviest.op, *(op for layer in (*inner, last) for op in layer.ops)]
        self.plan.call("kiln_chain", described, last.result, covered, kernel_floats + buffer_floats)

    def _describe(self, stage: Stage, buffer: int) -> Struct:
        places = {stage.layer: place for place, stage in enumerate(self.stages)}
        layer, extent = stage.layer, self.extents[stage.layer]
        links = [link for link in stage.links if link.source in places]
        listed = [struct(input=link.input, stage=places[link.source], column=link.column) for link in links]
        return struct(
            kernel=layer.kernel,
            layer=layer.describe([link.input for link in links], writes=stage is self.stages[-1]),
            height=extent.lines.height,
            line=extent.lines.line,
            row=self._row_floats(stage),
            stride=stage.axis.stride,
            before=stage.axis.before,
            span=stage.axis.span,
            scale=extent.scale,
            reach=extent.reach,
            buffer=buffer,
            cycles=float(layer.cycles),
            link_count=len(links),
            links=structs("kiln_link", listed) if links else None,
        )


def _most_lines(extent: Extent, wanted: int) -> int:
    return min(extent.lines.height, wanted) if isinstance(extent.lines.height, int) else wanted


def _has_too_few_rows(layer: Layer, rows: int) -> bool:
    """As `kiln_least_share` says, for two threads. They would share each stage, and the chain would gain nothing."""
    return rows < 2 * (6 if usual(layer.depth) * usual(layer.columns) <= 80 << 10 else 48)


def _extent_read(stage: Stage, link: Link, own: Extent) -> Extent | None:
    if link.input != X or stage.reads is None:
        return Extent(own.lines, own.scale, own.first, own.length)
    axis = stage.axis
    if axis.has_only_padding_in_a_window:
        return None
    first, length = own.first * axis.stride - axis.before, (own.length - 1) * axis.stride + axis.span
    return Extent(stage.reads, own.scale * axis.stride, first, length, keeps_lines=axis.span > axis.stride)


def _hull(one: Extent | None, other: Extent) -> Extent | None:
    """Of what two readers need."""
    if one is None:
        return other
    shift = other.first - one.first
    if (one.lines, one.scale) != (other.lines, other.scale) or not isinstance(shift, int):
        return None
    low, high = min(shift, 0), max(one.length, shift + other.length)
    return Extent(one.lines, one.scale, one.first + low, high - low, keeps_lines=high - low > one.scale)
