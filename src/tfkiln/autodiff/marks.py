"""Marks in core: ops that pass their operands on unchanged, and say what the gradient through them is."""

from collections.abc import Callable, Sequence

from tfkiln.core import Builder, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Function, Op, OpSpec, Region, Value
from tfkiln.ir.dependencies import symbols_used, values_used
from tfkiln.ir.specs import register_spec
from tfkiln.passes.simplify.dead_code import remove_dead_code

GIVEN = "gradients.given"
"""Its region takes a gradient for each result, and yields those of the operands that `targets` lists, in order."""
REFUSED = "gradients.refused"
"""A gradient that reaches it is an error, with a `cause` and a `remedy`."""
OPENING, CLOSING = "gradients.opening", "gradients.closing"
"""The two ends of a `GIVEN` whose region has not been made yet, because its ops came from inlining a call.

The results of `OPENING` stand for the region's arguments. `CLOSING` takes the marked values, then what it yields.
"""

register_spec(GIVEN, OpSpec(pure=True))
register_spec(REFUSED, OpSpec(pure=True))


def with_gradient(
    b: Builder, values: Sequence[Tensor], targets: Sequence[int], gradients: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """`values` behind a `GIVEN` mark, whose region is traced from `gradients`."""
    types = [value.type for value in values]
    block = Block(types)
    try:
        with b.inside(block) as arguments:
            b.insert("core.yield", gradients(*arguments))
    except Exception:
        block.discard()
        raise
    return b.insert(GIVEN, values, types, {"targets": tuple(targets)}, [block])


def close_regions(function: Function) -> None:
    """Make a `GIVEN` of each pair of `OPENING` and `CLOSING`. They nest as brackets do."""
    openings = []
    for op in function.walk():
        if op.name == OPENING:
            openings.append(op)
        elif op.name == CLOSING:
            _close(openings.pop(), op)


def _close(opening: Op, closing: Op) -> None:
    block, count = Block(result.type for result in opening.results), len(closing.results)
    for result, argument in zip(opening.results, block.arguments, strict=True):
        result.replace_uses(argument)
    inside, bound = set[Value](block.arguments), set[str]()
    ops = opening.block.ops()
    for op in ops[ops.index(opening) + 1 : ops.index(closing)]:
        if inside.intersection(values_used(op)) or bound & symbols_used(op):
            inside.update(block.insert(op).results)
            bound.update(op.binds)
    opening.erase()
    block.insert(Op("core.yield", closing.operands[count:]))
    closing.set_operands(closing.operands[:count])
    closing.name, closing.regions = GIVEN, (Region(block),)
    closing.regions[0].op = closing
    if not all(user.is_inside(closing) for value in inside for user in value.users):
        raise UnsupportedError(
            f"{closing.location}: this custom gradient writes to a variable.", "Give that value as a gradient instead."
        )


def remove_marks(function: Function) -> None:
    for op in function.walk():
        if op.name in (GIVEN, REFUSED):
            op.replace(op.operands)
    remove_dead_code(function)
