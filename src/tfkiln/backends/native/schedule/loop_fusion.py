"""Turns elementwise ops, views and reductions into loop nests.

A value is computed inside the nests that read it if that repeats no work, or only work that costs less than a pass over
memory. Otherwise it is stored by a nest of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule.nest_ops import replace_with, replace_with_chain
from tfkiln.backends.native.schedule.nests import Chain, Nest
from tfkiln.backends.native.schedule.tracing import FOLDING_OPS, VIEWS, WRITERS, build_nest, iteration_space, regrouped
from tfkiln.core import definition_of
from tfkiln.ir import Function, Op, Value
from tfkiln.ir.dims import product, provably_different, provably_le

_LONGEST_CHAIN = 48
_MOST_REPEATS = 4
_CHEAP = ("add", "sub", "mul", "neg", "cast", "max", "min")
_UPDATES = (*WRITERS, "core.grow")


class Reading(NamedTuple):
    """The nest of `root` reads a value through `views`.

    If `flat`, one of them has joined axes. If `gathered`, one of them picks its rows by data. If `repeats`, the nest
    may take an element more than once.
    """

    root: Op
    views: tuple[Op, ...] = ()
    flat: bool = False
    gathered: bool = False
    repeats: bool = False


def fuse(function: Function) -> None:
    """Fuse elementwise ops, views and reductions into loop nests."""
    stored, taken_out = _choose_stored(function)
    roots = [op for op in function.walk() if _is_root(op, stored)]
    for root, nest in [(root, build_nest(root, stored)) for root in roots]:
        _replace(root, nest, may_view=root not in taken_out)
    for op in reversed(list(function.walk())):
        if _is_fusible(op):
            op.erase()


def _is_fusible(op: Op) -> bool:
    definition = definition_of(op)
    is_elementwise = op.name == vocabulary.QUICK_EXP or (definition is not None and definition.elementwise)
    return is_elementwise or op.name in (*VIEWS, "core.iota", "core.gather")


def _is_root(op: Op, stored: set[Value]) -> bool:
    return op.name in (*FOLDING_OPS, *WRITERS) or (_is_fusible(op) and op.result in stored)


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
                readings.setdefault(operand, set()).update(_passed_on(op, at, mine))
                depths[operand] = max(depths.get(operand, 0), depth + 1)
    return stored, taken_out


def _needs_memory(op: Op, operand: int) -> bool:
    return operand == 0 if op.name in WRITERS else not (_is_fusible(op) or op.name in FOLDING_OPS)


def _passed_on(op: Op, at: int, readings: set[Reading]) -> Iterator[Reading]:
    shape, is_view = op.operands[at].type.shape, op.name in (*VIEWS, "core.gather")
    joins = op.kind == "reshape" and regrouped(shape, op.result.type.shape) is None
    picks = op.kind == "gather" and at == 0
    spreads = op.kind not in ("reshape", "slice") and (picks or product(shape) != product(iteration_space(op)))
    for root, views, flat, gathered, repeats in readings:
        yield Reading(root, (*views, op) if is_view else views, flat or joins, gathered or picks, repeats or spreads)


def _can_inline(op: Op, readings: set[Reading], depth: int) -> bool:
    if depth > _LONGEST_CHAIN:
        return False
    if any(reading.flat for reading in readings) and not _ignores_shape(op):
        return False
    if op.kind == "iota":
        return not any(reading.gathered for reading in readings)
    if op.name in VIEWS:
        return True
    if any(reading.root.block is not op.block for reading in readings):
        return False
    if len(readings) == 1 and not any(reading.repeats for reading in readings):
        return True
    if op.kind == "gather" and len(readings) <= _MOST_REPEATS and all(reading.gathered for reading in readings):
        return True  # A gather of a gather only composes their indices.
    size, work = product(op.result.type.shape), [product(iteration_space(reading.root)) for reading in readings]
    if _is_worth_repeating(op, readings):
        return all(provably_le(each, size) for each in work)
    return provably_le(sum(work), size)


def _is_worth_repeating(op: Op, readings: set[Reading]) -> bool:
    """Whether it is cheap and reads no more than its stored result would be, as `x - mean` does in a norm."""
    if op.kind not in _CHEAP or len(readings) > _MOST_REPEATS:
        return False
    large = {operand for operand in op.operands if product(operand.type.shape) == product(op.result.type.shape)}
    return len(large) <= 1 and any(reading.root.name in FOLDING_OPS for reading in readings)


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
    updaters = (user for user in source.users if user.name in _UPDATES or vocabulary.IN_PLACE in user.attrs)
    updates = [order[user] for user in updaters if user.operands[0] is source]
    pending, seen = [op] if updates else [], set[Op]()
    while pending:
        for user in pending.pop().result.users.keys() - seen:
            if order[user] >= min(updates) or user.regions or user.block is not op.block:
                return True
            seen.add(user)
            pending += [user] if _is_fusible(user) or user.name == vocabulary.FITTED else []
    return False


def _replace(root: Op, nest: Nest, may_view: bool) -> None:
    chain = Chain((nest,))
    if root.name in WRITERS:
        replace_with_chain([root], chain, {root.result: root.operands[0]})
    elif not (may_view and _only_copies(nest)):
        replace_with_chain([root], chain)
    elif nest.loads[0].position.strides == nest.stores[0].access.position.strides:
        replace_with([root], vocabulary.VIEW, chain.loaded, offset=nest.loads[0].position.offset)
    elif _may_move_nothing(nest):
        # Axes that turn out to be of size 1, as a batch often does, can make a transpose or a slice move nothing.
        replace_with_chain([root], chain).attrs["unless_dense"] = nest.loads[0].position.offset
    else:
        replace_with_chain([root], chain)


def _may_move_nothing(nest: Nest) -> bool:
    """Its source must then outlive its result, so it matters to know when that cannot be."""
    loops = zip(nest.extents, nest.loads[0].position.strides, nest.stores[0].access.position.strides, strict=True)
    return not any(provably_le(2, extent) and provably_different(source, target) for extent, source, target in loops)


def _only_copies(nest: Nest) -> bool:
    is_one_load = [node.kind for node in nest.nodes] == ["load"]
    return is_one_load and bool(nest.extents) and not vocabulary.is_scalar(nest.loads[0].value)
