"""Splits a nest in two where that fills the vectors or the threads better.

A reduction with few results first reduces parts of its data, side by side, and then their partial results. The number
of parts depends on the sizes alone, so the sum is the same on any number of threads.
"""

from dataclasses import replace

from tfkiln.backends.native.schedule.chains import reduces_columns
from tfkiln.backends.native.schedule.costs import typical
from tfkiln.backends.native.schedule.merging import is_product
from tfkiln.backends.native.schedule.nest_ops import insert_chain, replace_with_chain, sole_nest, updates_of
from tfkiln.backends.native.schedule.nests import (
    Access,
    Chain,
    Nest,
    NestBuilder,
    Node,
    Position,
    Store,
    dense_strides,
    moving_loops,
    runs_on,
)
from tfkiln.core.reductions import identity_bytes
from tfkiln.ir import Block, Dim, Op, TensorType, Value
from tfkiln.ir.dims import ceil_div, min_dim, product
from tfkiln.ir.dtypes import BOOL

_MOST_PARTS, _ENOUGH_TASKS = 32, 16
_PART_ELEMENTS, _PART_TERMS = 1 << 15, 128
"""A part has at least this many elements in all, and this many for each partial result."""
_COLUMNS_A_TASK = 64
_SHORT_LOOP, _LONGEST_JOINED = 64, 4096


def split_nests(block: Block) -> None:
    for op in block:
        if (nest := sole_nest(op)) and nest.extents:
            nests = _in_two_steps(nest.coalesced(), op)
            updates = updates_of([op])
            *earlier, last = (*_with_broadcasts_expanded(nests[0], op), *nests[1:])
            for step in earlier:
                chain = Chain((step,), shared=0 if step.ragged is None else 1)
                insert_chain(chain, op, {value: updates.pop(value) for value in chain.stored if value in updates})
            op.attrs["updated"] = ()
            replace_with_chain([op], Chain((last,)), updates)


def _in_two_steps(nest: Nest, op: Op) -> list[Nest]:
    if not nest.folds or nest.is_scan:
        return [nest]
    keeps_run = _has_runs_between_results(nest)
    first = nest
    if keeps_run:
        first = nest.reordered([*range(nest.kept), nest.folded[-1], *nest.folded[:-1]], nest.kept + 1)
    parts = _count_parts(first)
    if parts == 1 and not keeps_run:
        return [nest]
    results = first.extents[: first.kept]
    strides = dense_strides(results)
    stored = Position(0, (*strides, *[0] * len(first.folded)))
    # The second step folds over the parts, and over the run if the first step kept it.
    folded = [(parts, product(results))] if parts != 1 else []
    folded += [(results[-1], 1)] if keeps_run else []
    loaded = Position(0, (*strides[: nest.kept], *(stride for _, stride in folded)))
    if parts != 1:
        first, stored = _in_parts(first, parts), Position(0, (product(results), *stored.strides))
    body = NestBuilder()
    numbers = body.take(replace(first, stores=tuple(s for s in first.stores if s.node not in first.reduced)))
    partial_loads: dict[int, list[Node]] = {}
    for number in nest.folds:
        for partial in _partial_results(body, numbers[number]):
            value = Value(TensorType(body.nodes[partial].dtype, (parts, *results)), op)
            body.stores.append(Store(Access(value, stored), partial))
            partial_loads.setdefault(number, []).append(Node("load", value.type.dtype, (), value, loaded))
    second = _final_step(nest, [extent for extent, _ in folded], partial_loads)
    return [body.finish(first).pruned().coalesced(), second.coalesced()]


def _has_runs_between_results(nest: Nest) -> bool:
    """Whether each result takes a short run from every row, as the groups of a group norm do."""
    run = nest.extents[-1]
    if len(nest.folded) < 2 or nest.kept == 0 or not isinstance(run, int) or run > _SHORT_LOOP:
        return False
    return any((at.strides[nest.kept - 1], at.strides[-1]) == (run, 1) for _, at in nest.loads)


def _count_parts(nest: Nest) -> Dim:
    results = nest.extents[: nest.kept]
    known = typical(product(extent for extent in results if isinstance(extent, int)))
    tasks = known
    if is_product(nest):
        known = tasks = typical(product(results))
    elif reduces_columns(nest):
        tasks //= _COLUMNS_A_TASK
        known *= 1 if isinstance(results[-1], int) else 16
    if tasks >= _ENOUGH_TASKS:
        return 1
    terms = max(typical(product(nest.extents[nest.kept + 1 :])), 1)
    least = max(_PART_ELEMENTS // (max(known, 1) * terms), _PART_TERMS // terms, 1)
    length = nest.extents[nest.kept]
    if isinstance(length, int):
        return 1 << max(min(length // least, _MOST_PARTS).bit_length() - 1, 0)
    return min_dim(ceil_div(length, least), _MOST_PARTS)


def _in_parts(nest: Nest, parts: Dim) -> Nest:
    kept, length = nest.kept, nest.extents[nest.kept]
    split = nest.split(kept, parts, ceil_div(length, parts))
    order = [kept, *range(kept), *range(kept + 1, len(split.extents))]
    return replace(split.reordered(order, kept + 1), ragged=length)


def _partial_results(body: NestBuilder, number: int) -> list[int]:
    """The operands of the reduction over the parts. An argmax needs each part's maximum, NaNs apart, as well."""
    node = body.nodes[number]
    if node.detail not in ("argmax", "argmin"):
        return [number]
    x, kind = node.operands[0], node.detail.removeprefix("arg")
    dtype = body.nodes[x].dtype
    if dtype.is_float:
        worst = body.add(Node("literal", dtype, detail=identity_bytes(kind, dtype)))
        x = body.add(Node("select", dtype, (body.add(Node("equal", BOOL, (x, x))), x, worst)))
    return [body.add(Node("reduce", dtype, (x,), kind)), number]


def _final_step(nest: Nest, folded: list[Dim], partial_loads: dict[int, list[Node]]) -> Nest:
    """The reductions of the partial results, and all that `nest` did with its own."""
    stores = tuple(store for store in nest.stores if store.node in nest.reduced)
    loops = replace(nest, stores=stores).with_loops(
        [*nest.extents[: nest.kept], *folded], nest.kept, lambda old: [*old[: nest.kept], *[0] * len(folded)]
    )
    body = NestBuilder()

    def place(number: int, node: Node) -> int:
        if number not in partial_loads:
            return body.add(node)
        operands = tuple(map(body.add, partial_loads[number]))
        return body.add(Node("reduce", node.dtype, operands, "add" if node.detail == "dot" else node.detail))

    body.take(loops, place)
    return body.finish(loops).pruned()


def _with_broadcasts_expanded(nest: Nest, op: Op) -> list[Nest]:
    """Joins a short last loop to the one before it, by first spelling out the small operands that keep them apart."""
    outer, inner = nest.kept - 2, nest.kept - 1
    first_free = 0 if nest.ragged is None else 1
    if outer < first_free or any(node.kind == "index" for node in nest.nodes):
        return [nest]
    run, joined = nest.extents[inner], product(nest.extents[outer : nest.kept])
    longest_run = _SHORT_LOOP if nest.folds else _SHORT_LOOP // 4 - 1
    if not (isinstance(run, int) and isinstance(joined, int) and run <= longest_run and joined <= _LONGEST_JOINED):
        return [nest]
    apart = [access for access in dict.fromkeys(nest.accesses) if not runs_on(access.position, outer, run)]
    if not all(access in nest.loads and _is_small(nest, access.position) for access in apart):
        return [nest]
    copies, expanded = [], {}
    for value, position in apart:
        loops = sorted({*moving_loops(position), outer, inner})
        extents = tuple(nest.extents[loop] for loop in loops)
        copy, strides = Value(TensorType(value.type.dtype, extents), op), dense_strides(extents)
        source = Position(position.offset, tuple(position.strides[loop] for loop in loops))
        load = Node("load", value.type.dtype, (), value, source)
        copies.append(Nest(extents, len(extents), (load,), (Store(Access(copy, Position(0, strides)), 0),)))
        by_loop = dict(zip(loops, strides, strict=True))
        everywhere = tuple(by_loop.get(loop, 0) for loop in range(len(nest.extents)))
        expanded[Access(value, position)] = Access(copy, Position(0, everywhere))
    return [*copies, nest.with_accesses(lambda access: expanded.get(access, access)).coalesced()]


def _is_small(nest: Nest, position: Position) -> bool:
    """Whether it would be read many times over, even when spelt out along the last two kept loops."""
    others = [loop for loop in range(len(nest.extents)) if loop not in (nest.kept - 2, nest.kept - 1)]
    if position.rows or any(position.strides[loop] != 0 for loop in nest.folded):
        return False
    return typical(product(nest.extents[loop] for loop in others if position.strides[loop] == 0)) >= _SHORT_LOOP
