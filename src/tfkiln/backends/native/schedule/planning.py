"""Chooses a schedule for each nest: it lists a few that suit the nest's strides, and takes the cheapest."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tfkiln.analysis.memory import ORDERED
from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule.chains import chain_nests
from tfkiln.backends.native.schedule.complex_parts import with_real_arithmetic
from tfkiln.backends.native.schedule.costs import (
    Machine,
    body_cycles,
    bytes_each,
    cycles_each,
    is_light,
    memory_cycles_each,
    typical,
)
from tfkiln.backends.native.schedule.merging import is_product, merge_nests
from tfkiln.backends.native.schedule.nest_ops import chain_of
from tfkiln.backends.native.schedule.nests import Chain, Nest, moving_loops
from tfkiln.backends.native.schedule.partials import split_nests
from tfkiln.backends.native.schedule.schedules import (
    SHORT_LOOP,
    WIDEST_VECTOR_BYTES,
    Plan,
    Schedule,
    can_vectorise,
    lane_bytes,
    packed_rows,
    stage_loops,
    stage_spans,
)
from tfkiln.ir import Dim, Function
from tfkiln.ir.dims import product

_MOST_PARALLEL_LOOPS = 6
_CYCLES_FOR_TWO_THREADS = 6000
_ENOUGH_GRAINS, _SMALLEST_CUT = 64, 512
_ACCUMULATORS = 4
_TERMS_IN_A_BLOCK = 32
"""Each lane adds up about this many floats plainly. The blocks are then added with compensation."""
_ROWS_IN_A_BLOCK = 8
"""Walking down columns reads this many streams at once, which a cache has places for even at a stride of 4,096."""
_PRODUCT_ROWS, _PRODUCT_VECTORS = 6, 2


def merge_and_split(function: Function, machine: Machine) -> None:
    """Decide which passes over memory the function makes, by merging, chaining and splitting its nests."""
    may_reorder = ORDERED not in function.attrs
    for block in [function.body, *(block for op in function.walk() for block in op.blocks)]:
        merge_nests(block, may_reorder)
        chain_nests(block, machine, may_reorder)
        split_nests(block)


def schedule_nests(function: Function, machine: Machine) -> None:
    """Give each nest a `plan`: its loop order, tiles, vector loop, unrolling and parallel loops."""
    for op in function.walk():
        if op.name == vocabulary.NEST:
            chain = chain_of(op)
            stages = (with_real_arithmetic(stage.coalesced(chain.shared)) for stage in chain.stages)
            chain = op.attrs["chain"] = replace(chain, stages=tuple(stages))
            op.attrs["plan"] = _plan(chain, machine)


def _plan(chain: Chain, machine: Machine) -> Plan:
    schedules, cycles = [], []
    for stage in chain.stages:
        spans = stage_spans(chain, stage)
        schedules.append(cheapest_schedule(stage, spans, stage_loops(chain, stage), machine))
        cycles.append(max(cycles_each(stage, spans, schedules[-1], machine), memory_cycles_each(stage)))
    sizes = [product(stage.extents) for stage in chain.stages]
    is_fixed = all(isinstance(size, int) for size in sizes)
    is_small = (
        is_fixed and sum(typical(n) * each for n, each in zip(sizes, cycles, strict=True)) < _CYCLES_FOR_TWO_THREADS
    )
    return Plan(tuple(schedules), {} if is_small else _parallel_loops(chain, schedules[0]), tuple(cycles))


def _parallel_loops(chain: Chain, schedule: Schedule) -> dict[int, int]:
    """The outer loops that threads may cut, each with its grain. The others keep bounds that the compiler sees."""
    nest = chain.stages[0]
    if nest.scatter:
        return {}
    parallel, grains = dict[int, int](), 1
    for loop in range(chain.shared) if len(chain.stages) > 1 else range(nest.kept):
        grain = _grain(chain, schedule, loop)
        extent, inside = nest.extents[loop], product(nest.extents[loop:])
        if isinstance(extent, int) and (extent <= grain or (isinstance(inside, int) and inside < _SMALLEST_CUT)):
            continue
        parallel[loop] = grain
        grains *= math.ceil(extent / grain) if isinstance(extent, int) else 1
        if grains >= _ENOUGH_GRAINS or len(parallel) == _MOST_PARALLEL_LOOPS:
            break
    return parallel


def _grain(chain: Chain, schedule: Schedule, loop: int) -> int:
    if len(chain.stages) > 1:
        return chain.tile if loop == chain.shared - 1 else 1
    if loop == schedule.vector:
        vectors = WIDEST_VECTOR_BYTES // lane_bytes(chain.stages[0], loop) * schedule.unroll.get(loop, 1)
        return max(vectors, min(schedule.tiles.get(loop, 0), 64) // vectors * vectors)
    # Threads that took a few rows of a tile each would each pack it all.
    return max(schedule.tiles[loop] // 2, 1) if loop in schedule.tiles else schedule.unroll.get(loop, 1)


def cheapest_schedule(nest: Nest, spans: Sequence[Dim], loops: Sequence[int], machine: Machine) -> Schedule:
    """`loops` are the kept loops that the nest runs itself, and not the chain around it."""
    candidates = list(_candidates(nest, spans, loops, machine))
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda schedule: cycles_each(nest, spans, schedule, machine))


def _candidates(nest: Nest, spans: Sequence[Dim], loops: Sequence[int], machine: Machine) -> Iterator[Schedule]:
    contiguous = [loop for loop in loops if any(position.strides[loop] == 1 for _, position in nest.accesses)]
    for vector in dict.fromkeys([*loops[:-3:-1], *contiguous]):
        if not can_vectorise(nest, vector):
            continue
        if nest.scatter:
            yield Schedule(tuple(loops), vector, peels=is_light(nest))
        elif nest.folds:
            yield from _across(nest, spans, loops, vector, machine)
        else:
            yield from _maps(nest, spans, loops, vector, machine)
    if nest.folds and can_vectorise(nest, nest.folded[-1]):
        yield _along(nest, spans, loops, nest.folded[-1], machine)
    if nest.is_scan:
        yield Schedule(tuple(loops), unroll=dict.fromkeys(loops[-1:], 2))
    elif nest.folds:
        yield _along(nest, spans, loops, None, machine)
    else:
        yield Schedule(tuple(loops))


def _innermost(loops: Sequence[int], *last: int) -> tuple[int, ...]:
    return (*(loop for loop in loops if loop not in last), *last)


def _whole_vectors(nest: Nest, vector: int, elements: int) -> int:
    lanes = WIDEST_VECTOR_BYTES // lane_bytes(nest, vector)
    return max(elements // lanes, 1) * lanes


def _with_packing(nest: Nest, spans: Sequence[Dim], schedule: Schedule, machine: Machine) -> Schedule:
    """Packs the accesses that are not contiguous along the vector loop, as far as they fit in the first cache."""
    assert schedule.vector is not None
    packed, room = [], machine.stack_bytes
    for access in dict.fromkeys(nest.accesses):
        rows = packed_rows(nest, spans, schedule, access)
        if rows and (access.position.strides[schedule.vector] != 1 or is_product(nest)):
            room -= rows[1] * schedule.tiles[schedule.vector] * bytes_each(access.value.type.dtype)
            packed += [access] if room >= 0 else []
    return replace(schedule, packed=tuple(packed))


def _maps(nest: Nest, spans: Sequence[Dim], loops: Sequence[int], vector: int, machine: Machine) -> Iterator[Schedule]:
    """Where an access runs along another loop than the vector loop, the two are tiled, with and without packing."""
    peels = is_light(nest)
    strided = [position for _, position in nest.accesses if position.strides[vector] not in (0, 1, -1)]
    others = [loop for position in strided for loop in loops if position.strides[loop] in (1, -1)]
    if vector != loops[-1]:
        others.append(loops[-1])
    if not others:
        yield Schedule(tuple(loops), vector, peels=peels)
        return
    other = max(others, key=others.count)
    elements = machine.stack_bytes // 2 // lane_bytes(nest, vector) // max(len(strided), 1)
    rows = max(min(typical(spans[other]), 64 if elements >= 4096 else 32), 1)
    tiles = {other: rows, vector: _whole_vectors(nest, vector, min(elements // rows, 512))}
    if typical(spans[vector]) < tiles[vector] // 2 and isinstance(spans[vector], int):
        columns = _whole_vectors(nest, vector, typical(spans[vector]) + _whole_vectors(nest, vector, 1) - 1)
        tiles = {other: max(min(elements // columns, 512), 1), vector: columns}
    tiled = Schedule(_innermost(loops, other, vector), vector, tiles, peels=peels)
    yield tiled
    yield _with_packing(nest, spans, tiled, machine)


def _copies(nest: Nest, vectors: int) -> int:
    """How many sets of accumulators hide the latency of a reduction. A long body hides it by itself."""
    wanted = _ACCUMULATORS // len(nest.folds) if is_light(nest) else 2 if body_cycles(nest) < 6 else 1
    return 1 << max(min(wanted, vectors).bit_length() - 1, 0)


def _is_float_sum(nest: Nest) -> bool:
    return any(nest.nodes[at].detail in ("add", "dot") and nest.nodes[at].dtype.is_float for at in nest.folds)


def _along(nest: Nest, spans: Sequence[Dim], loops: Sequence[int], vector: int | None, machine: Machine) -> Schedule:
    """Each result is reduced by itself, in the lanes of `vector` if there is one."""
    last, terms = nest.folded[-1], product(spans[nest.kept :])
    lanes = 1 if vector is None else machine.vector_bytes // lane_bytes(nest, vector)
    copies = _copies(nest, typical(spans[last]) // lanes // 2)
    block = _TERMS_IN_A_BLOCK * copies * lanes
    is_short = isinstance(terms, int) and terms <= 2 * block and len(nest.folded) == 1
    is_blocked = _is_float_sum(nest) and not is_short and not (isinstance(terms, int) and terms <= _TERMS_IN_A_BLOCK)
    return Schedule(tuple(loops), vector, unroll={last: copies}, block=block if is_blocked else 0)


def _across(
    nest: Nest, spans: Sequence[Dim], loops: Sequence[int], vector: int, machine: Machine
) -> Iterator[Schedule]:
    """Each lane has a result of its own."""
    width, terms, order = lane_bytes(nest, vector), product(spans[nest.kept :]), _innermost(loops, vector)
    vectors = typical(spans[vector]) * width // machine.vector_bytes
    if is_product(nest) and (rows := _sharing_loop(nest, spans, loops, vector)) is not None:
        columns = _PRODUCT_VECTORS * WIDEST_VECTOR_BYTES // width
        # A block of the packed operand takes half of the stack. The rows of the other should stay in the second cache.
        block = machine.stack_bytes // 2 // (columns * width)
        height = min(max(machine.level_2_bytes // 2 // (max(typical(terms), 1) * width), block * 3 // 4), block)
        tiles = {rows: max(height // _PRODUCT_ROWS, 1) * _PRODUCT_ROWS, vector: columns}
        unroll = {rows: min(_PRODUCT_ROWS, typical(spans[rows])), vector: max(min(_PRODUCT_VECTORS, vectors), 1)}
        tiled = Schedule(_innermost(loops, rows, vector), vector, tiles, unroll, block)
        if not isinstance(spans[rows], int):
            for_one_row = cheapest_schedule(nest, [*spans[:rows], 1, *spans[rows + 1 :]], loops, machine)
            tiled = replace(tiled, if_short=(rows, for_one_row))
        yield _with_packing(nest, spans, tiled, machine)
        return
    unroll = {vector: _copies(nest, vectors)}
    if isinstance(terms, int) and terms <= _TERMS_IN_A_BLOCK:
        yield Schedule(order, vector, unroll=unroll)
        tile = _whole_vectors(nest, vector, min(machine.stack_bytes // 2 // width // max(terms, 1), 256))
        yield _with_packing(nest, spans, Schedule(order, vector, {vector: tile}, unroll), machine)
        return
    tile = _whole_vectors(nest, vector, machine.stack_bytes // 8 // width // len(nest.folds))
    is_narrow = isinstance(spans[vector], int) and vectors <= 2 * _ACCUMULATORS
    yield Schedule(order, vector, {vector: tile}, unroll, _TERMS_IN_A_BLOCK if is_narrow else _ROWS_IN_A_BLOCK)


def _sharing_loop(nest: Nest, spans: Sequence[Dim], loops: Sequence[int], vector: int) -> int | None:
    """A kept loop whose iterations all use the same vectors, as the rows of a product do."""
    folded = [position for _, position in nest.loads if position.strides[nest.folded[-1]] != 0]
    moved = {loop for position in folded if position.strides[vector] != 0 for loop in moving_loops(position)}
    sharing = (loop for loop in reversed(loops) if loop not in moved and loop != vector)
    return next((loop for loop in sharing if typical(spans[loop]) > SHORT_LOOP), None)
