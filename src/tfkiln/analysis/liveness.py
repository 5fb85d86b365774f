"""Where values are used for the last time."""

from collections.abc import Iterable

from tfkiln.ir import Block, Op, Value
from tfkiln.ir.dependencies import values_used


def last_uses(block: Block, inherited: Iterable[Value] = ()) -> dict[Op, list[Value]]:
    """For each op, the values that nothing after it needs, including its own unused results.

    It covers the values that `block` defines, and those `inherited`, which are outer values whose last use is the
    block's op. Only a block that runs at most once may inherit any.
    """
    mortal = {*block.arguments, *inherited, *(result for op in block for result in op.results)}
    dying = {}
    for op in reversed(block):
        dying[op] = [value for value in (*values_used(op), *op.results) if value in mortal]
        mortal.difference_update(dying[op])
    return dying
