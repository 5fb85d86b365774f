"""How much memory a function's live values take as it runs."""

import math
from collections.abc import Mapping

from tfkiln.analysis.liveness import last_uses
from tfkiln.ir import Block, Op, Value
from tfkiln.ir.dims import evaluate, symbols_of

ORDERED = "ordered"
"""The attribute of a function whose ops must run in the order in which they stand."""
BUDGETED = "budgeted"
"""The attribute of a function that has a memory budget. A back end then prefers less memory to more speed."""


def bytes_of(value: Value, sizes: Mapping[str, int]) -> int:
    """A size that `sizes` does not give counts as 1. Constants are weights, and count as nothing."""
    if value.constant is not None or value.type.dims is None:
        return 0
    known = {name: sizes.get(name, 1) for name in symbols_of(value.type.dims)}
    return math.prod(max(evaluate(dim, known), 0) for dim in value.type.dims) * value.type.dtype.bits // 8


def memory_profile(block: Block, sizes: Mapping[str, int]) -> dict[Op, int]:
    """The bytes that are live while each op runs, before any fusion or reuse in place."""
    live, profile, dying = sum(bytes_of(value, sizes) for value in block.arguments), {}, last_uses(block)
    if block.op is None:  # The caller owns a function's arguments, so they stay live.
        dying = {op: [value for value in values if value.op] for op, values in dying.items()}
    for op in block:
        nested = max((peak_bytes(inner, sizes) for inner in op.blocks), default=0)
        made = sum(bytes_of(value, sizes) for value in op.results)
        profile[op] = live + max(made, nested)
        live += made - sum(bytes_of(value, sizes) for value in dying[op])
    return profile


def peak_bytes(block: Block, sizes: Mapping[str, int]) -> int:
    return max(memory_profile(block, sizes).values())
