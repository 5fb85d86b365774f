"""TensorFlow fails when a TensorArray's element is written twice, or read twice under `clear_after_read`."""

import math
from collections.abc import Sequence
from itertools import pairwise

from tfkiln.ir import Op, Value

_ANYWHERE = (-math.inf, math.inf)


def may_repeat(maker: Op, uses: Sequence[Op]) -> bool:
    """Whether these writes, or these reads, of one array might meet at an element.

    They cannot in the loops that TensorFlow builds, which touch an array once as a whole or once in each iteration.
    """
    spans = [_span(use, _loops_between(use, maker)) for use in uses]
    ordered = sorted(span for span in spans if span)
    return len(ordered) < len(spans) or any(earlier[1] >= later[0] for earlier, later in pairwise(ordered))


def _loops_between(use: Op, maker: Op) -> list[Op]:
    loops, block = [], use.block
    while block is not maker.block and block.op:
        loops += [block.op] if block.op.name == "tf.WhileRegion" else []
        block = block.op.block
    return loops


def _span(use: Op, loops: Sequence[Op]) -> tuple[float, float] | None:
    """The first and the last element that a use can touch, or None if it might touch one twice by itself."""
    if "Read" not in use.kind and "Write" not in use.kind:
        is_listed = "Gather" in use.kind or "Scatter" in use.kind
        return None if loops or (is_listed and not use.operands[1].producer("tf.Range")) else _ANYWHERE
    index = use.operands[1]
    if not loops:
        return _ANYWHERE if index.constant is None else (int(index.constant), int(index.constant))
    counter, offset = _with_offset(index)
    if len(loops) > 1 or counter.owner is not loops[0].blocks[1]:
        return None
    stepped, step = _with_offset(loops[0].blocks[1].yielded[counter.index])
    if stepped is not counter or step == 0:
        return None
    start = loops[0].operands[counter.index].constant
    return _ANYWHERE if start is None or step < 0 else (int(start) + offset, math.inf)


def _with_offset(index: Value) -> tuple[Value, int]:
    offset = 0
    while (op := index.producer("tf.Add", "tf.AddV2", "tf.Sub")) and (amount := op.operands[1].constant) is not None:
        index, offset = op.operands[0], offset + (-int(amount) if op.kind == "Sub" else int(amount))
    return index, offset
