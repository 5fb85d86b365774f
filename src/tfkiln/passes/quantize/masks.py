"""An attention mask of -1e9 would leave no levels for the scores beside it. A much milder one hides as well."""

from collections.abc import Mapping

import numpy as np

from tfkiln.core import Builder
from tfkiln.ir import Function, Op, Value
from tfkiln.passes.quantize.ranges import Range

_HUGE = 1e4
_HIDING = 12
"""A score this far below the others gets less weight than one level of a 16-bit softmax."""

_ON_THE_WAY = ("core.add", "core.sub", "core.mul", "core.select", "core.reshape", "core.broadcast", "core.slice")


def soften_masks(function: Function, ranges: Mapping[Value, Range]) -> dict[Value, Range]:
    """If any changed, the ranges must be measured again. Gives what they must then cover besides, since the samples may
    have hidden nothing."""
    limits: dict[tuple[Op, Value], float] = {}
    covered: dict[Value, Range] = {}
    for softmax in function.walk():
        if softmax.name in ("core.softmax", "core.log_softmax"):
            uses, way, span = _behind(softmax.operands[0], ranges)
            limit = span + _HIDING
            limits |= {use: max(limits.get(use, 0), limit) for use in uses}
            if uses:
                covered |= {value: Range(-limit, limit, energy=1) for value in way if _is_zero(ranges[value])}
                covered[softmax.operands[0]] = Range(low=-limit)
    for (user, mask), limit in limits.items():
        milder = np.clip(np.asarray(mask.constant), -limit, limit)
        user.replace_operand(mask, Builder(function, before=user).constant(milder).value)
    return covered


def _is_zero(seen: Range) -> bool:
    return seen.low == seen.high == 0


def _behind(start: Value, ranges: Mapping[Value, Range]) -> tuple[list[tuple[Op, Value]], list[Value], float]:
    """The uses of huge constants that lead to `start`, the values on their way, and the span of the scores."""
    uses, way, span, pending = [], [], 0.0, [start]
    while pending:
        if (op := pending.pop().producer(*_ON_THE_WAY)) is None:
            continue
        seen = [Range.of(x.constant) if x.constant is not None else ranges.get(x, Range()) for x in op.operands]
        is_product = op.kind == "mul"
        if is_product and not any({each.low, each.high} <= {-1, 0, 1} for each in seen):  # No factor is a mask.
            continue
        way.append(op.result)
        for value, each in zip(op.operands, seen, strict=True):
            is_huge = max(-each.low, each.high) >= _HUGE
            if value.constant is not None and is_huge and value.type.dtype.is_float:
                uses.append((op, value))
            elif is_huge or (_is_zero(each) and value in ranges and not is_product):
                pending.append(value)
            else:
                span += each.high - each.low
    return uses, way, span
