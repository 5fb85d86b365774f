"""Checkpointing, which trades time for memory in the gradient of a long loop."""

import math
from functools import reduce

from tfkiln.analysis.bounds import Bounds
from tfkiln.analysis.loops import counted_loop
from tfkiln.core import Builder
from tfkiln.ir import Block, Dim, Function, Op, Region, TensorType
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dims import max_dim, min_dim
from tfkiln.ir.dtypes import I32
from tfkiln.passes.loops import carried_values

_FEWEST_ITERATIONS = 6
_SEGMENT_WITHOUT_BOUND = 32


def checkpoint_loops(function: Function, bounds: Bounds) -> None:
    """Split each loop of `n` iterations into an outer loop over about `sqrt(n)` segments, and an inner loop.

    The gradient records only what the outer loop carries, and runs the inner one again, a segment at a time. So a loop
    that has an effect, or draws random numbers, is left as it is.
    """
    for loop in function.body.walk_inner_first():
        if loop.name == "core.while" and all(map(_is_repeatable, loop.walk())):
            count = bounds.trip_counts.get(loop, math.inf)
            if count >= _FEWEST_ITERATIONS:
                _in_segments(function, loop, _SEGMENT_WITHOUT_BOUND if math.isinf(count) else math.isqrt(int(count)))


def _is_repeatable(op: Op) -> bool:
    return op.spec.pure or op.name in ("core.check", "core.require", "core.yield")


def _in_segments(function: Function, loop: Op, length: int) -> None:
    """Both loops are counted, so that their tapes can be reserved before they start."""
    counted = counted_loop(loop)
    limits = counted.known_limits if counted else []
    body = Block(result.type for result in loop.results)
    segment = body.insert(Cloner(rebind_in=function).op(loop))
    segment.set_operands(body.arguments)
    body.insert(Op("core.yield", segment.results, location=loop.location))
    _stop_after(function, segment, length)
    loop.blocks[1].discard()
    loop.regions = (loop.regions[0], Region(body))
    loop.regions[1].op = loop
    if counted and limits:
        count = max_dim(reduce(min_dim, limits) - counted.start, 0)
        is_exact = not counted.may_end_early and len(limits) == len(counted.limits)
        _stop_after(function, loop, (count + length - 1) // length, is_exact)


def _stop_after(function: Function, loop: Op, count: Dim, is_exact: bool = False) -> None:
    """End `loop` after at most `count` iterations. If the count `is_exact`, it replaces the loop's own condition."""
    condition, body = loop.blocks
    tested, stepped, _ = carried_values.carry(loop, Builder(function, loop).constant(0, I32).value, TensorType(I32, ()))
    b = Builder(function, condition.terminator)
    has_more = b.wrap(tested) < count
    condition.terminator.set_operands([(has_more if is_exact else b.wrap(condition.yielded[0]) & has_more).value])
    b = Builder(function, body.terminator)
    carried_values.set_yielded(loop, len(loop.results) - 1, (b.wrap(stepped) + 1).value)
