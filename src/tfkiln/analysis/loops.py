"""Counted loops in core, and the scalars that move in step with their counter."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from tfkiln.ir import Dim, Op, Value
from tfkiln.ir.dependencies import symbols_bound
from tfkiln.ir.dims import is_near_overflow, max_dim, min_dim, provably_le, symbols_of
from tfkiln.ir.dtypes import I32, I64


@dataclass(frozen=True)
class CountedLoop:
    """Carried value number `slot` goes up by one from `start`, and the loop ends once it reaches any of `limits`."""

    loop: Op
    slot: int
    start: Dim
    limits: tuple[Value, ...]
    """Scalars that do not change as the loop runs. A constant may still be inside the condition."""
    may_end_early: bool

    @property
    def counter(self) -> Value:
        """The counter, as the body sees it."""
        return self.loop.blocks[1].arguments[self.slot]

    @property
    def known_limits(self) -> list[Dim]:
        return [dim for limit in self.limits if (dim := scalar_dim(limit)) is not None]

    @property
    def trips(self) -> Dim | None:
        """How many times the body runs, if sizes alone decide that."""
        if self.may_end_early or len(self.known_limits) < len(self.limits):
            return None
        return max_dim(reduce(min_dim, self.known_limits) - self.start, 0)

    def affine(self, value: Value, depth: int = 6) -> tuple[int, Dim] | None:
        """`(a, b)` such that a scalar in the body is `a * counter + b`, and is far from wrapping around."""
        if value is self.counter:
            return 1, 0
        if (dim := scalar_dim(value)) is not None:
            return 0, dim
        op = value.producer("core.add", "core.sub", "core.cast")
        if op is None or depth == 0 or value.type.dtype not in (I32, I64):
            return None
        parts = [part for operand in op.operands if (part := self.affine(operand, depth - 1))]
        if len(parts) < len(op.operands):
            return None
        slope, offset = parts[0]
        if op.kind != "cast":
            sign = -1 if op.kind == "sub" else 1
            slope, offset = slope + sign * parts[1][0], offset + sign * parts[1][1]
        return None if is_near_overflow(slope * self.start + offset, value.type.dtype.bits) else (slope, offset)

    def is_never_negative(self, slope: int, offset: Dim) -> bool:
        """Whether `slope * counter + offset` is at least 0 whenever the body runs."""
        extremes = [self.start] if slope >= 0 else [limit - 1 for limit in self.known_limits]
        return any(provably_le(0, slope * extreme + offset) for extreme in extremes)


def scalar_dim(value: Value) -> Dim | None:
    if value.type.dims != () or value.type.dtype not in (I32, I64):
        return None
    if value.constant is not None:
        return int(value.constant)
    op = value.producer("core.dims")
    return op.attrs["values"][0] if op else None


def counters(loop: Op) -> dict[int, Dim]:
    """The loop-carried scalars that go up by one in each iteration: the position of each, and its known start."""
    body, found = loop.blocks[1], {}
    for slot, (initial, before, after) in enumerate(zip(loop.operands, body.arguments, body.yielded, strict=True)):
        step, start = after.producer("core.add"), scalar_dim(initial)
        if step and start is not None and before in step.operands and 1 in map(scalar_dim, step.operands):
            found[slot] = start
    return found


def counted_loop(loop: Op) -> CountedLoop | None:
    if loop.name != "core.while":
        return None
    condition = loop.blocks[0]
    tests = list(_conjuncts(condition.yielded[0]))
    for slot, start in counters(loop).items():
        comparisons = (op for test in tests if (op := test.producer("core.less")))
        bounds = (op.operands[1] for op in comparisons if op.operands[0] is condition.arguments[slot])
        if limits := tuple(bound for bound in bounds if _is_fixed(bound, loop)):
            return CountedLoop(loop, slot, start, limits, may_end_early=len(limits) < len(tests))
    return None


def is_defined_outside(value: Value, op: Op) -> bool:
    holder = value.block.op
    return holder is None or (holder is not op and not holder.is_inside(op))


def _is_fixed(value: Value, loop: Op) -> bool:
    """Whether `value` is from before the loop, or is a scalar made of sizes that the loop does not change."""
    if is_defined_outside(value, loop):
        return True
    dim = scalar_dim(value)
    return dim is not None and is_fixed_size(dim, loop)


def is_fixed_size(dim: Dim, loop: Op) -> bool:
    return isinstance(dim, int) or symbols_of([dim]).isdisjoint(symbols_bound(loop))


def _conjuncts(value: Value) -> Iterator[Value]:
    pending = [value]
    while pending:
        value = pending.pop()
        if op := value.producer("core.and"):
            pending.extend(op.operands)
        else:
            yield value


def is_in_range(index: Value, last: Dim) -> bool:
    """Whether `index` moves with the counter of the loop that it is in, and stays between 0 and `last`."""
    loop = index.block.op
    counted = counted_loop(loop) if loop and loop.blocks[-1] is index.block else None
    if counted is None or (line := counted.affine(index)) is None:
        return False
    return counted.is_never_negative(*line) and counted.is_never_negative(-line[0], last - line[1])
