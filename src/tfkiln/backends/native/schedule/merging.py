"""Merges nests that run over the same points, so that they make one pass over memory.

Two maps become one. So do a map and the reduction that reads it, two reductions of the same data, and a reduction and a
map of its result.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule.costs import is_light, typical
from tfkiln.backends.native.schedule.nest_ops import replace_with_chain, sole_nest, updates_of
from tfkiln.backends.native.schedule.nests import Chain, Nest, NestBuilder, Node, moving_loops
from tfkiln.ir import Block, Dim, Op, Role, Value
from tfkiln.ir.dims import product, provably_le

_MOST_NODES = 160
_FURTHEST = 24
"""How many ops ahead a nest looks for one to merge with."""
_LONG_FOLD = 64


def merge_nests(block: Block, may_reorder: bool) -> None:
    for op in block:
        if (nest := sole_nest(op)) and nest.extents and not nest.scatter:
            _merge_later_nests(op, nest, may_reorder)


def _merge_later_nests(seed: Op, nest: Nest, may_reorder: bool) -> None:
    def admit(later: Nest, is_next: bool) -> bool:
        nonlocal nest
        merged = _merged(nest, later, is_next) if len(nest.nodes) <= _MOST_NODES else None
        nest = merged or nest
        return merged is not None

    members, waiting = gather_nests(seed, admit, may_reorder)
    if len(members) > 1:
        needed = used_elsewhere(members)
        # Nothing but a failed check would leave a nest with no result in use, and it is then as well off unmerged.
        if stores := tuple(store for store in nest.stores if store.access.value in needed):
            replace_members(members, waiting, Chain((replace(nest, stores=stores).pruned(),)))


def gather_nests(seed: Op, admit: Callable[[Nest, bool], bool], may_reorder: bool) -> tuple[list[Op], list[Op]]:
    """`seed` and the later nests that `admit` takes, and the ops among them that must wait until they have all run.

    `admit` is offered each nest that could run together with those that it has taken, and is told whether no other nest
    has come between.
    """
    members, waiting, is_next = [seed], list[Op](), True
    waiting_before_last, patience, op = 0, _FURTHEST, seed.next
    while op is not None and patience and _is_light_step(op):
        needs_waiting = any(operand.op in waiting for operand in op.operands)
        nest = sole_nest(op)
        if _overwrites_what_is_read(op, *members, *waiting):
            break
        if nest and nest.extents and not needs_waiting and _may_join(op, nest, members) and admit(nest, is_next):
            members.append(op)
            waiting_before_last, patience, is_next = len(waiting), _FURTHEST, True
        else:
            is_waiting = needs_waiting or any(operand.op in members for operand in op.operands)
            is_work = op.name == vocabulary.NEST and not all(map(vocabulary.is_scalar, op.results))
            if (is_waiting and (op.binds or not op.spec.pure)) or (is_work and not may_reorder):
                break
            if is_waiting:
                waiting.append(op)
            is_next = is_next and not is_work
            patience -= 0 if op.role is Role.CONSTANT else 1
        op = op.next
    return members, waiting[:waiting_before_last]


def replace_members(members: Sequence[Op], waiting: Sequence[Op], chain: Chain) -> None:
    merged = replace_with_chain(members, chain)
    after = merged.next
    for op in waiting:
        merged.block.insert(op, after)


def used_elsewhere(members: Sequence[Op]) -> set[Value]:
    results = (result for op in members for result in op.results)
    return {result for result in results if any(user not in members for user in result.users)} | {*updates_of(members)}


def _is_light_step(op: Op) -> bool:
    """Putting a nest off until after a kernel or a loop would keep its operands in memory for too long."""
    if op.regions or op.role is Role.TERMINATOR:
        return False
    return op.name.startswith("core.") or op.name in (
        vocabulary.NEST,
        vocabulary.VIEW,
        vocabulary.EMPTY,
        vocabulary.FITTED,
    )


def _may_join(op: Op, nest: Nest, members: Sequence[Op]) -> bool:
    """Nests that update a buffer in place stay apart from those that otherwise touch it."""
    updated = updates_of(members)
    return (
        not nest.scatter
        and not any(operand in updated for operand in op.operands)
        and not any(operand.op in members for operand in updates_of([op]).values())
        and not any(_overwrites_what_is_read(member, op) for member in members)
    )


def _overwrites_what_is_read(writer: Op, *readers: Op) -> bool:
    overwritten = {
        vocabulary.views_down(operand)[-1] for operand in writer.operands[: len(vocabulary.aliased_results(writer))]
    }
    read = (vocabulary.views_down(operand)[-1] for reader in readers for operand in reader.operands)
    return bool(overwritten) and not overwritten.isdisjoint(read)


def _merged(earlier: Nest, later: Nest, is_next: bool) -> Nest | None:
    if not earlier.folds and not later.folds:
        if later.extents == earlier.extents and (is_next or _shares_data(earlier, later)):
            return _in_one_body(earlier, later)
        aligned = _over_the_loops_of(earlier, later)
        return aligned and _in_one_body(earlier, aligned)
    if earlier.is_scan or later.is_scan:
        return None
    if not later.folds and any(value in _reduced_values(earlier) for value, _ in later.loads):
        return _with_epilogue(earlier, later)
    if is_product(earlier) or is_product(later) or _widest(earlier) != _widest(later):
        return None
    if not earlier.folds:
        aligned = _over_the_loops_of(later, earlier)
        return aligned and _in_one_body(aligned, later)
    if not later.folds:
        aligned = _over_the_loops_of(earlier, later)
        return aligned and _in_one_body(earlier, aligned)
    is_alike = (earlier.extents, earlier.kept) == (later.extents, later.kept)
    return _in_one_body(earlier, later) if is_alike and _shares_data(earlier, later) else None


def is_product(nest: Nest) -> bool:
    return any(nest.nodes[number].detail == "dot" for number in nest.folds)


def _widest(nest: Nest) -> int:
    """A nest's widest type sets how many lanes it has. Complex numbers get none."""
    return max(1000 if node.dtype.is_complex else max(node.dtype.bits, 32) for node in nest.nodes)


def _shares_data(earlier: Nest, later: Nest) -> bool:
    touched = {access for access in earlier.accesses if moving_loops(access.position)}
    return not touched.isdisjoint(later.loads)


def _reduced_values(nest: Nest) -> set[Value]:
    return {store.access.value for store in nest.stores if store.node in nest.reduced}


def _with_epilogue(fold: Nest, later: Nest) -> Nest | None:
    """An epilogue may run one element at a time, so it must be cheap beside the reduction."""
    is_long = typical(product(fold.extents[fold.kept :])) >= _LONG_FOLD
    if not (is_long or is_light(later)) or _widest(later) > _widest(fold):
        return None
    aligned = _over_the_loops_of(fold, later, fold.kept)
    if aligned is None:
        return None
    padding = [0] * len(fold.folded)
    merged = _in_one_body(fold, aligned.with_loops(fold.extents, fold.kept, lambda old: [*old, *padding]), True)
    added = merged.stores[len(fold.stores) :] if merged else ()
    return merged if merged and all(store.node in merged.reduced for store in added) else None


def _in_one_body(earlier: Nest, later: Nest, is_epilogue: bool = False) -> Nest | None:
    """None unless `later` reads what `earlier` stores only at the point where it is stored."""
    ready = (store for store in earlier.stores if (store.node in earlier.reduced) == is_epilogue)
    stored = {store.access: store.node for store in ready}
    written = {store.access.value for store in earlier.stores}
    if any(load.value in written and load not in stored for load in later.loads):
        return None
    body = NestBuilder()
    numbers = body.take(earlier)

    def place(_: int, node: Node) -> int:
        return numbers[stored[node.access]] if node.kind == "load" and node.access in stored else body.add(node)

    body.take(later, place)
    return body.finish(earlier)


def _over_the_loops_of(model: Nest, nest: Nest, count: int | None = None) -> Nest | None:
    """The map `nest` with the first `count` loops of `model` for its own, or with all of them."""
    count = len(model.extents) if count is None else count
    if product(model.extents[:count]) != product(nest.extents):
        return None
    aligned = align(nest, [model], count)
    if aligned is None or len(aligned.extents) != count:
        return None
    return replace(aligned, kept=min(model.kept, count))


def align(nest: Nest, models: Sequence[Nest], count: int) -> Nest | None:
    """`nest` with its kept loops split and reordered, so that its first `count` loops are those of `models`.

    A value that both sides access says which loop is which: a loop is known by its extent and its stride in that value.
    """
    extents = models[0].extents[:count]
    known: dict[Value, Sequence[Dim]] = {}
    for value, position in (access for model in models for access in model.accesses):
        if 0 not in position.strides[:count] and not position.rows:
            known[value] = position.strides[:count]
    for anchor, (value, _) in enumerate(nest.accesses):
        if value in known and (aligned := _align_by(nest.coalesced(), anchor, extents, known[value])):
            return aligned
    return None


def _align_by(nest: Nest, anchor: int, extents: Sequence[Dim], strides: Sequence[Dim]) -> Nest | None:
    for found, (extent, stride) in enumerate(zip(extents, strides, strict=True)):
        for loop in range(found, nest.kept):
            inner = _exact_quotient(stride, nest.accesses[anchor].position.strides[loop])
            outer = inner and _exact_quotient(nest.extents[loop], inner * extent)
            if inner and outer:
                break
        else:
            return None
        if inner != 1:
            nest = nest.split(loop, outer * extent, inner)
        if outer != 1:
            nest, loop = nest.split(loop, outer, extent), loop + 1
        others = (other for other in range(found, len(nest.extents)) if other != loop)
        nest = nest.reordered([*range(found), loop, *others])
    return nest


def _exact_quotient(a: Dim, b: Dim) -> Dim | None:
    if b == 0:
        return None
    quotient = a // b
    return quotient if quotient * b == a and provably_le(0, quotient) else None
