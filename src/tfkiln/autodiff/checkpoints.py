"""Trades time for memory in the gradient of a long loop."""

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

_FEWEST_TURNS = 6
_STRETCH_WITHOUT_BOUND = 32


def checkpoint_loops(function: Function, bounds: Bounds) -> None:
    """Have each loop of `n` turns run in about `sqrt(n)` stretches.

    A gradient records only what an outer loop carries, and runs an inner one again, a stretch at a time. So a loop
    that has an effect, or draws random numbers, is left as it is.
    """
    for loop in function.body.walk_inner_first():
        if loop.name == "core.while" and all(map(_is_repeatable, loop.walk())):
            turns = bounds.turns.get(loop, math.inf)
            if turns >= _FEWEST_TURNS:
                _in_stretches(function, loop, _STRETCH_WITHOUT_BOUND if math.isinf(turns) else math.isqrt(int(turns)))


def _is_repeatable(op: Op) -> bool:
    return op.spec.pure or op.name in ("core.check", "core.require", "core.yield")


def _in_stretches(function: Function, loop: Op, length: int) -> None:
    """Both loops are counted, so that their records get their room before they start."""
    counted = counted_loop(loop)
    limits = counted.known_limits if counted else []
    body = Block(result.type for result in loop.results)
    stretch = body.insert(Cloner(rebind_in=function).op(loop))
    stretch.set_operands(body.arguments)
    body.insert(Op("core.yield", stretch.results, location=loop.location))
    _stop_after(function, stretch, length)
    loop.blocks[1].discard()
    loop.regions = (loop.regions[0], Region(body))
    loop.regions[1].op = loop
    if counted and limits:
        turns = max_dim(reduce(min_dim, limits) - counted.start, 0)
        is_exact = not counted.may_end_early and len(limits) == len(counted.limits)
        _stop_after(function, loop, (turns + length - 1) // length, is_exact)


def _stop_after(function: Function, loop: Op, turns: Dim, and_no_sooner: bool = False) -> None:
    condition, body = loop.blocks
    tested, stepped, _ = carried_values.carry(loop, Builder(function, loop).constant(0, I32).value, TensorType(I32, ()))
    b = Builder(function, condition.terminator)
    has_more = b.wrap(tested) < turns
    condition.terminator.set_operands([(has_more if and_no_sooner else b.wrap(condition.yielded[0]) & has_more).value])
    b = Builder(function, body.terminator)
    carried_values.set_yielded(loop, len(loop.results) - 1, (b.wrap(stepped) + 1).value)
