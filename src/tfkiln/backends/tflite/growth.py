"""Takes the enlarging of lists out of a loop, where it would copy them on every turn.

An inner loop runs for as long as there is room, and the outer one doubles the room.
"""

from collections.abc import Sequence
from functools import partial, reduce

from tfkiln import core
from tfkiln.backends.tflite.chunking import can_test_twice
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Block, Function, Op
from tfkiln.ir.cloning import Cloner


def grow_between_runs(function: Function) -> None:
    for loop in [op for op in function.body.walk_inner_first() if op.name == "core.while" and op.binds]:
        body = loop.blocks[1]
        grows = [op for op in body if op.name == "core.grow" and op.operands[0].owner is body]
        recipes = {op: recipe for op in grows if op.operands[0].sole_user and (recipe := _recipe(op)) is not None}
        if recipes and can_test_twice(loop):
            _nest(Builder(function, before=loop), loop, recipes)


def _recipe(grow: Op) -> list[Op] | None:
    """The ops that compute how many rows `grow` needs, if they are cheap and safe to run ahead of a turn."""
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
    condition, body = loop.blocks

    def entered(block: Block, carried: Sequence[Tensor]) -> Cloner:
        pairs = list(zip(block.arguments, carried, strict=True))
        sizes = (pair for old, new in pairs for pair in zip(old.type.dims or (), new.type.dims or (), strict=True))
        varying = {str(old): new for old, new in sizes if str(old) in loop.binds}
        return Cloner({old: new.value for old, new in pairs}, varying, rebind_in=b.function)

    def rows_needed(grow: Op, carried: Sequence[Tensor]) -> Tensor:
        cloner = entered(body, carried)
        for op in recipes[grow]:
            b.block.insert(cloner.op(op))
        return b.wrap(cloner[grow.operands[1]])

    def has_room(capacities: dict[Op, Tensor], *carried: Tensor) -> Tensor:
        proceeds = b.wrap(entered(condition, carried).inline(condition, b.block)[0])
        fits = (rows_needed(grow, carried) <= capacities[grow] for grow in recipes)
        return reduce(Tensor.__and__, fits, proceeds)

    def turn(*carried: Tensor) -> list[Tensor]:
        cloner = entered(body, carried)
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
        # Read here: a condition that read a list's size would be given a copy of the list on every turn.
        capacities = {grow: b.from_dims(carried[grow.operands[0].index].shape[0]) for grow in recipes}
        b.insert("core.yield", core.while_loop(b, partial(has_room, capacities), turn, carried))
    body.discard()
    loop.regions[1].blocks.clear()
    loop.regions[1].add(run)
