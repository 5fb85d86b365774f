"""Takes the enlarging of lists out of a loop, where it would copy them in every iteration.

An inner loop runs for as long as there is room, and the outer one doubles the room.
"""

from collections.abc import Sequence
from functools import partial, reduce

from tfkiln import core
from tfkiln.backends.tflite.loops import condition_of, entering
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Block, Function, Op


def grow_between_runs(function: Function) -> None:
    for loop in [op for op in function.body.walk_inner_first() if op.name == "core.while" and op.binds]:
        body = loop.blocks[1]
        grows = [op for op in body if op.name == "core.grow" and op.operands[0].owner is body]
        recipes = {op: recipe for op in grows if op.operands[0].sole_user and (recipe := _recipe(op)) is not None}
        if recipes and _can_test_twice(loop):
            _nest(Builder(function, before=loop), loop, recipes)


def _can_test_twice(loop: Op) -> bool:
    """Nested loops test the condition twice where a run begins or ends, so it must give the same answer each time."""
    return not any(op.name in ("core.random", "tfl.custom") for op in loop.blocks[0].walk())


def _recipe(grow: Op) -> list[Op] | None:
    """The ops that compute how many rows `grow` needs, if they are cheap and safe to run ahead of an iteration."""
    needed, recipe = {grow.operands[1]}, []
    for op in reversed(grow.block):
        if needed.intersection(op.results):
            needed.update(op.operands)
            recipe.append(op)
    is_scalar = all(value.type.dims == () for value in needed)
    return (
        recipe[::-1]
        if is_scalar and all(op.spec.pure and not op.regions and op.kind != "dims" for op in recipe)
        else None
    )


def _nest(b: Builder, loop: Op, recipes: dict[Op, list[Op]]) -> None:
    body = loop.blocks[1]

    def rows_needed(grow: Op, carried: Sequence[Tensor]) -> Tensor:
        cloner = entering(loop, body, carried)
        for op in recipes[grow]:
            b.block.insert(cloner.op(op))
        return b.wrap(cloner[grow.operands[1]])

    def has_room(capacities: dict[Op, Tensor], *carried: Tensor) -> Tensor:
        proceeds = condition_of(loop, carried)
        fits = (rows_needed(grow, carried) <= capacities[grow] for grow in recipes)
        return reduce(Tensor.__and__, fits, proceeds)

    def iterate(*carried: Tensor) -> list[Tensor]:
        cloner = entering(loop, body, carried)
        for op in body.ops()[:-1]:
            if op in recipes:
                rows = cloner.values[op.result] = cloner[op.operands[0]]
                cloner.sizes[op.binds[0]] = rows.type.shape[0]
            else:
                b.block.insert(cloner.op(op))
        return [b.wrap(cloner[value]) for value in body.yielded]

    run = Block(argument.type for argument in body.arguments)
    with b.inside(run) as carried:
        for grow in recipes:
            slot = grow.operands[0].index
            carried[slot] = core.grow(carried[slot], 2 * rows_needed(grow, carried))
        # Read here: a condition that read a list's size would be given a copy of the list in every iteration.
        capacities = {grow: b.from_dims(carried[grow.operands[0].index].shape[0]) for grow in recipes}
        b.insert("core.yield", core.while_loop(b, partial(has_room, capacities), iterate, carried))
    body.discard()
    loop.regions[1].blocks.clear()
    loop.regions[1].add(run)
