"""Rewrites of loops and branches, and of what a loop's counter decides."""

from tfkiln import core
from tfkiln.analysis.loops import CountedLoop, counted_loop, counters, scalar_dim
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Function, Op, Role, TensorType
from tfkiln.ir.dims import is_near_overflow, min_dim
from tfkiln.ir.dtypes import BOOL, I32, I64
from tfkiln.rewrite.patterns import var
from tfkiln.rewrite.rules import Rules

rules = Rules()

_MOST_SPECULATED = 10
# These are defined for all inputs on every target. Integer division, for one, is not.
_CHEAP = {
    "constant",
    "dims",
    "reduce",
    "cast",
    "add",
    "sub",
    "and",
    "or",
    "not",
    "equal",
    "not_equal",
    "less",
    "less_equal",
}


def merge_counters(function: Function) -> None:
    """Express all of a loop's counters by one of them.

    TensorFlow gives each loop a counter besides the user's. Counters stay as far apart as they start.
    """
    for loop in function.walk():
        if loop.name == "core.while":
            first: dict[TensorType, tuple[int, Dim]] = {}
            for slot, start in counters(loop).items():
                kept, origin = first.setdefault(loop.results[slot].type, (slot, start))
                if kept != slot and not is_near_overflow(start - origin, loop.results[slot].type.dtype.bits):
                    _express_by(function, loop, slot, kept, start - origin)
            counted = counted_loop(loop)
            if counted and counted.trips is not None and (final := loop.results[counted.slot]).users:
                b = Builder(function, loop)
                final.replace_uses(b.from_dims(counted.start + counted.trips, final.type.dtype).value)


def _express_by(function: Function, loop: Op, slot: int, kept: int, offset: Dim) -> None:
    for values, before in ((loop.results, loop.next), *((block.arguments, block.first) for block in loop.blocks)):
        counter = Builder(function, before).wrap(values[kept])
        shifted = counter if offset == 0 else counter + offset
        for test in list(values[slot].users):
            # The condition has to compare the counter itself, for the loop to be seen as counted.
            limit = scalar_dim(test.operands[1]) if test.name == "core.less" else None
            if limit is not None and not is_near_overflow(limit - offset, counter.dtype.bits):
                test.replace([(Builder(function, test).wrap(values[kept]) < limit - offset).value])
        values[slot].replace_uses(shifted.value)


def _enclosing_loops(op: Op) -> list[CountedLoop]:
    """The counted loops whose bodies `op` is in, innermost first."""
    loops, block = [], op.block
    while holder := block.op:
        if holder.role is Role.LOOP and block is holder.blocks[1] and (counted := counted_loop(holder)):
            loops.append(counted)
        block = holder.block
    return loops


@rules.on("less", "less_equal")
def decide_by_counter(b: Builder, op: Op) -> Tensor | None:
    """i < n -> true, in the body of a loop that counts i up to n"""
    if op.result.type.dims != ():
        return None
    left, right = op.operands
    for loop in _enclosing_loops(op):
        if left is loop.counter and right in loop.limits:
            return b.constant(True, BOOL)
        if (low := loop.affine(left)) and (high := loop.affine(right)):
            slope, gap = high[0] - low[0], high[1] - low[1]
            if op.kind == "less":
                gap -= 1
            if loop.is_never_negative(slope, gap):
                return b.constant(True, BOOL)
            if loop.is_never_negative(-slope, -gap - 1):
                return b.constant(False, BOOL)
    return None


@rules.match((var("i") < var("first")) & (var("i") < var("second")))
def merge_limits(b: Builder, op: Op, i: Tensor, first: Tensor, second: Tensor) -> Tensor | None:
    """i < m and i < n -> i < min(m, n)"""
    m, n = scalar_dim(first.value), scalar_dim(second.value)
    return None if m is None or n is None else i < min_dim(m, n)


@rules.on("if")
def take_known_branch(b: Builder, op: Op) -> list[Tensor] | None:
    """if true then x else y -> x"""
    condition = op.operands[0].constant
    if condition is None or op.binds:
        return None
    arm = op.blocks[0 if condition else 1]
    for inner in arm.ops()[:-1]:
        op.block.insert(inner, op)
    return [b.wrap(value) for value in arm.yielded]


@rules.on("if")
def evaluate_both_arms(b: Builder, op: Op) -> list[Tensor] | None:
    """if c then x else y -> select(c, x, y), for a little arithmetic that gives scalars, as in a short-circuit `and`"""
    work = [inner for arm in op.blocks for inner in arm.ops()[:-1]]
    if len(work) > _MOST_SPECULATED or not all(map(_is_cheap, work)) or not op.results:
        return None
    if any(result.type.dims != () or result.type.dtype not in (BOOL, I32, I64) for result in op.results):
        return None
    for inner in work:
        op.block.insert(inner, op)
    pairs = zip(*(arm.yielded for arm in op.blocks), strict=True)
    return [core.select(b.wrap(op.operands[0]), b.wrap(x), b.wrap(y)) for x, y in pairs]


def _is_cheap(op: Op) -> bool:
    is_small = all(value.type.dims is not None and len(value.type.dims) <= 1 for value in (*op.operands, *op.results))
    is_numeric = all(operand.type.dtype.is_numeric for operand in op.operands)
    return is_small and is_numeric and op.kind in _CHEAP and op.name.startswith("core.")
