"""Turns elementwise ops, views and reductions into loop nests.

A value is computed inside the nests that read it if that repeats no work. Otherwise it is stored by a nest of its own,
and neighbouring nests over the same space then become one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule.nests import FOLDS, VIEWS, Nest, build_nest, loop_index, position_in, regrouped
from tfkiln.core import definition_of
from tfkiln.ir import Block, Dim, Function, Op, Role, Symbolic, Value
from tfkiln.ir.dims import product, provably_le, substitute

_LONGEST_CHAIN = 48
_MOST_NODES = 160
_WRITERS = (vocabulary.WRITE, "core.scatter")
_UPDATES = (*_WRITERS, "core.grow")


class Reading(NamedTuple):
    """The nest of `root` reads a value through `views`. If `flat`, one of them has joined axes."""

    root: Op
    views: tuple[Op, ...] = ()
    flat: bool = False


def fuse(function: Function) -> None:
    stored, taken_out = _choose_stored(function)
    roots = [op for op in function.walk() if _is_root(op, stored)]
    for root, nest in [(root, build_nest(root, stored)) for root in roots]:
        _replace(root, nest, may_view=root not in taken_out)
    for op in reversed(list(function.walk())):
        if _is_fusible(op):
            op.erase()
    for block in [function.body, *(block for op in function.walk() for block in op.blocks)]:
        _merge_neighbours(block)


def _is_fusible(op: Op) -> bool:
    definition = definition_of(op)
    return op.name in (*VIEWS, "core.iota", "core.gather") or (definition is not None and definition.elementwise)


def _is_root(op: Op, stored: set[Value]) -> bool:
    return op.name in (*FOLDS, *_WRITERS) or (_is_fusible(op) and op.result in stored)


def _choose_stored(function: Function) -> tuple[set[Value], set[Op]]:
    """The values to store, and the ops whose result must be a copy and not a view.

    Goes backwards, so that all the readings of a value are known when it comes up.
    """
    order = {op: position for position, op in enumerate(function.walk())}
    stored: set[Value] = set()
    taken_out: set[Op] = set()
    readings: dict[Value, set[Reading]] = {}
    depths: dict[Value, int] = {}
    for op in reversed(order):
        mine, depth = {Reading(op)}, 0
        if not _is_fusible(op):
            stored.update(op.results)
        elif _outlasts_its_source(op, order):
            stored.add(op.result)
            taken_out.add(op)
        elif op.result in stored or not _can_inline(op, readings.get(op.result, set()), depths.get(op.result, 0)):
            stored.add(op.result)
        else:
            mine, depth = readings.get(op.result, set()), depths.get(op.result, 0)
        for at, operand in enumerate(op.operands):
            if _needs_memory(op, at):
                stored.add(operand)
            else:
                readings.setdefault(operand, set()).update(_passed_on(op, operand, mine))
                depths[operand] = max(depths.get(operand, 0), depth + 1)
    return stored, taken_out


def _needs_memory(op: Op, operand: int) -> bool:
    return operand == 0 if op.name in (*_WRITERS, "core.gather") else not (_is_fusible(op) or op.name in FOLDS)


def _passed_on(op: Op, operand: Value, readings: set[Reading]) -> Iterator[Reading]:
    if op.name not in (*VIEWS, "core.gather"):
        return iter(readings)
    joins = op.kind == "reshape" and regrouped(operand.type.shape, op.result.type.shape) is None
    return (Reading(root, (*views, op), flat or joins) for root, views, flat in readings)


def _can_inline(op: Op, readings: set[Reading], depth: int) -> bool:
    if depth > _LONGEST_CHAIN:
        return False
    if any(reading.flat for reading in readings) and not _ignores_shape(op):
        return False
    if op.name in VIEWS or op.kind == "iota":
        return True
    work = sum(_iterations(reading.root) for reading in readings)
    is_local = all(reading.root.block is op.block for reading in readings)
    return is_local and provably_le(work, product(op.result.type.shape))


def _iterations(root: Op) -> Dim:
    covered = root.operands[-1] if root.name in (*FOLDS, *_WRITERS) else root.result
    return product(covered.type.shape)


def _ignores_shape(op: Op) -> bool:
    """Whether a position in its result is the same position in each operand, or does not matter there."""
    if op.kind in ("reshape", "iota"):
        return True
    shapes = (operand.type.shape for operand in op.operands)
    is_pointwise = op.kind == "broadcast" or op.name not in (*VIEWS, "core.gather")
    return is_pointwise and all(shape == op.result.type.shape or product(shape) == 1 for shape in shapes)


def _outlasts_its_source(op: Op, order: dict[Op, int]) -> bool:
    """Whether `op` takes a part of a buffer that is updated in place while the part may still be read.

    Copying the part at once then saves the update from copying the whole.
    """
    if op.name not in ("core.slice", "core.gather"):
        return False
    source = op.operands[0]
    while outer := source.producer(vocabulary.FITTED, *VIEWS):
        source = outer.operands[0]
    updates = [order[user] for user in source.users if user.name in _UPDATES and user.operands[0] is source]
    pending, seen = [op] if updates else [], set[Op]()
    while pending:
        for user in pending.pop().result.users.keys() - seen:
            if order[user] >= min(updates) or user.regions or user.block is not op.block:
                return True
            seen.add(user)
            pending += [user] if _is_fusible(user) or user.name == vocabulary.FITTED else []
    return False


def _replace(root: Op, nest: Nest, may_view: bool) -> None:
    updated = root.operands[: len(nest.updated)]
    lies = _where_it_lies(nest) if may_view else None
    if lies is None:
        _take_over([root], vocabulary.NEST, [*updated, *_loaded(nest)], nest=nest)
    elif nest.loads[0].position == lies + nest.stores[0].access.position:
        _take_over([root], vocabulary.VIEW, _loaded(nest), offset=lies)
    elif isinstance(product(nest.extents), Symbolic):
        # Axes that turn out to be of size 1, as a batch often does, can make a transpose or a slice move nothing.
        _take_over([root], vocabulary.NEST, _loaded(nest), nest=nest, unless_dense=lies)
    else:
        _take_over([root], vocabulary.NEST, _loaded(nest), nest=nest)


def _where_it_lies(nest: Nest) -> Dim | None:
    """If the nest only copies elements of a buffer, the position of the first."""
    if nest.fold or nest.updated or not nest.extents or [node.kind for node in nest.nodes] != ["load"]:
        return None
    (load,), origin = nest.loads, {str(loop_index(depth)): 0 for depth in range(len(nest.extents))}
    dense = position_in(tuple(nest.extents), [loop_index(depth) for depth in range(len(nest.extents))])
    assert nest.stores[0].access.position == dense
    return None if vocabulary.is_scalar(load.value) else substitute(load.position, origin)


def _loaded(nest: Nest) -> list[Value]:
    return list(dict.fromkeys(load.value for load in nest.loads))


def _take_over(old: list[Op], name: str, operands: list[Value], **attrs: object) -> Op:
    """A new op in place of the last of `old`. It keeps their very results, which nests refer to."""
    new = old[-1].block.insert(Op(name, operands, (), attrs, location=old[-1].location), old[-1])
    for op in old:
        new.results += op.results
        op.results = []
        op.erase()
    for result in new.results:
        result.owner = new
    return new


def _merge_neighbours(block: Block) -> None:
    earlier = None
    for op in block:
        if op.name == vocabulary.NEST and op.attrs["nest"].extents:
            earlier = _merged(earlier, op) if earlier and _can_merge(earlier, op) else op
        elif earlier and not _can_pass(earlier, op):
            earlier = None


def _can_pass(nest: Op, op: Op) -> bool:
    """Whether `nest` can wait until after `op`, at no cost."""
    if op.regions or op.role is Role.TERMINATOR or op.name == "native.kernel":
        return False
    return not any(operand.op is nest for operand in op.operands) and not _overwrites_what_is_read(op, nest)


def _overwrites_what_is_read(writer: Op, reader: Op) -> bool:
    overwritten = {
        vocabulary.views_down(operand)[-1] for operand in writer.operands[: len(vocabulary.aliased_results(writer))]
    }
    return any(vocabulary.views_down(operand)[-1] in overwritten for operand in reader.operands)


def _can_merge(earlier: Op, later: Op) -> bool:
    first, second = earlier.attrs["nest"], later.attrs["nest"]
    if first.extents != second.extents or first.fold or second.fold or len(first.nodes) > _MOST_NODES:
        return False
    if any("unless_dense" in op.attrs for op in (earlier, later)):
        return False
    if any(store.access.row for store in first.stores + second.stores):
        return False
    plain = {store.access for store in first.stores if store.access.value not in first.updated}
    return (
        all(load in plain for load in second.loads if load.value.op is earlier)
        and not any(operand.op is earlier for operand in later.operands[: len(second.updated)])
        and not _overwrites_what_is_read(later, earlier)
        and not _overwrites_what_is_read(earlier, later)
    )


def _merged(earlier: Op, later: Op) -> Op:
    nest = earlier.attrs["nest"]
    updated = [operand for op in (earlier, later) for operand in op.operands[: len(op.attrs["nest"].updated)]]
    nest.absorb(later.attrs["nest"])
    merged = _take_over([earlier, later], vocabulary.NEST, [*updated, *_loaded(nest)], nest=nest)
    merged.results = [result for result in merged.results if result.users or result in nest.updated]
    nest.stores = [store for store in nest.stores if store.access.value in merged.results]
    return merged
