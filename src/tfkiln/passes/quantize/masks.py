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


def soften_masks(function: Function, ranges: Mapping[Value, Range]) -> bool:
    """Says whether any changed, in which case the ranges must be measured again."""
    limits: dict[tuple[Op, Value], float] = {}
    for softmax in function.walk():
        if softmax.name in ("core.softmax", "core.log_softmax"):
            uses, span = _behind(softmax.operands[0], ranges)
            limits |= {use: max(limits.get(use, 0), span + _HIDING) for use in uses}
    for (user, mask), limit in limits.items():
        milder = np.clip(np.asarray(mask.constant), -limit, limit)
        user.replace_operand(mask, Builder(function, before=user).constant(milder).value)
    return bool(limits)


def _behind(start: Value, ranges: Mapping[Value, Range]) -> tuple[list[tuple[Op, Value]], float]:
    """The uses of huge constants that lead to `start`, and the span of the ordinary values that they meet."""
    uses, span, pending = [], 0.0, [start]
    while pending:
        op = pending.pop().producer(*_ON_THE_WAY)
        for value in op.operands if op else ():
            seen = Range.of(value.constant) if value.constant is not None else ranges.get(value, Range())
            if max(-seen.low, seen.high) < _HUGE:
                span += seen.high - seen.low
            elif op and value.constant is not None and value.type.dtype.is_float:
                uses.append((op, value))
            else:
                pending.append(value)
    return uses, span
