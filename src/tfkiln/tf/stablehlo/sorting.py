"""Sorting by a comparator, and the largest few elements."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.ir import Block, Op, Value
from tfkiln.ir.dtypes import I32
from tfkiln.tf.stablehlo.elementwise import comparable
from tfkiln.tf.stablehlo.lowering import Walk, rule, spelling

_NAN_LAST = ("LT 0 1", "EQ 0 0", "NE 1 1", "and 5 6", "or 4 7", "return 8")
"""How tfkiln's own files spell core's order."""


@rule("sort")
def sort(walk: Walk, op: Op, *operands: Tensor) -> list[Tensor]:
    axis, (comparator,) = op.attrs.get("dimension", -1), op.blocks
    rows = [core.move_axis(x, axis, -1) for x in operands]

    def permuted(x: Tensor, order: Tensor) -> Tensor:
        return core.gather(x, order, -1, batch_dims=x.rank - 1)

    *major, minor = _keys(walk, comparator, rows) or [_ranks(walk, comparator, rows)]
    order = core.argsort(minor)
    for key in reversed(major):
        order = permuted(order, core.argsort(permuted(key, order)))
    return [core.move_axis(permuted(x, order), -1, axis) for x in rows]


def _keys(walk: Walk, comparator: Block, rows: Sequence[Tensor]) -> list[Tensor] | None:
    """What the comparator orders by, most significant first, if it is `a0 < b0 or (a0 == b0 and (a1 < b1 ...))`."""
    if spelling(comparator) == _NAN_LAST:
        return [rows[0]]
    walk.block(comparator, *(x for x in rows for _ in range(2)))  # With one tensor on both sides, equal keys merge.
    comparisons, (rest,) = [], comparator.terminator.operands
    while (either := rest.producer("stablehlo.or")) and (both := either.operands[1].producer("stablehlo.and")):
        less, tie = (value.producer("stablehlo.compare") for value in (either.operands[0], both.operands[0]))
        if (
            not less
            or not tie
            or tie.attrs != less.attrs | {"comparison_direction": "EQ"}
            or tie.operands != less.operands
        ):
            return None
        comparisons.append(less)
        rest = both.operands[1]
    keys = [each and _key(walk, comparator, each) for each in (*comparisons, rest.producer("stablehlo.compare"))]
    return [core.broadcast_to(key, rows[0].shape) for key in keys if key] if all(keys) else None


def _key(walk: Walk, comparator: Block, comparison: Op) -> Tensor | None:
    left, right = comparison.operands
    sides = _sides(comparator, left), _sides(comparator, right)
    direction = comparison.attrs["comparison_direction"]
    if (
        direction not in ("LT", "GT")
        or sides not in (({0}, {1}), ({1}, {0}))
        or walk[left].value is not walk[right].value
    ):
        return None
    key = comparable(walk[left], comparison.attrs)
    if (direction == "LT") == (sides[0] == {0}):
        return key
    return -key if key.dtype.is_float else ~key


def _sides(comparator: Block, value: Value) -> set[int]:
    """Which of the two compared elements `value` depends on."""
    sides = {argument: {place % 2} for place, argument in enumerate(comparator.arguments)}
    for op in comparator:
        used = {side for inner in op.walk() for operand in inner.operands for side in sides.get(operand, ())}
        sides |= dict.fromkeys(op.results, used)
    return sides.get(value, set())


def _ranks(walk: Walk, comparator: Block, rows: Sequence[Tensor]) -> Tensor:
    """For any other comparator: how many elements come before each, by comparing every pair."""
    square = (*rows[0].shape, rows[0].shape[-1])
    pairs = [core.broadcast_to(side, square) for x in rows for side in (x[..., None, :], x[..., None])]
    return core.reduce(core.broadcast_to(walk.block(comparator, *pairs)[0], square).astype(I32), "sum", [-1])


@rule("chlo.top_k", "mhlo.topk", "stablehlo.dynamic_top_k")
def top_k(walk: Walk, op: Op, x: Tensor, *count: Tensor) -> list[Tensor]:
    return core.top_k(x, walk.b.dim(*count) if count else op.results[0].type.shape[-1])
