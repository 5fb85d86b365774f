"""Gives a list that grows in a counted loop its length and its capacity before the loop starts."""

from dataclasses import dataclass, field
from functools import reduce

from tfkiln import core
from tfkiln.analysis.loops import CountedLoop, counted_loop, is_defined_outside, is_fixed_size, scalar_dim
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, DType, Function, Op, Value
from tfkiln.ir.attributes import substitute_attribute
from tfkiln.ir.dependencies import symbols_mentioned
from tfkiln.ir.dims import max_dim, product, provably_le
from tfkiln.ir.dtypes import I32, I64

LARGEST_RESERVED_IN_VAIN = 1 << 22
"""The most elements to reserve ahead of time for a loop that may stop long before its limit."""


def reserve_capacity(function: Function) -> bool:
    """Reserve each list's buffer before its loop, and say whether anything changed.

    Inner loops go first, so that what they need counts as one step of growth in the loop around them.
    """
    changed = False
    for op in function.body.walk_inner_first():
        if loop := counted_loop(op):
            b = Builder(function, before=op, exact_sizes=True)
            for slot in range(len(op.results)):
                changed |= _reserve(b, loop, slot)
            for slot in range(len(op.results)):
                changed |= _settle_length(b, loop, slot)
    return resolve_sizes(function) or changed


def resolve_sizes(function: Function) -> bool:
    """Replace a symbol that was read from a tensor with that tensor's value, where the value has since become known."""
    changed = False
    for op in function.walk():
        if op.name == "core.size" and (dim := scalar_dim(op.operands[0])) is not None and not op.result.users:
            (name,) = op.binds
            op.erase()
            _substitute(function, {name: max_dim(dim, 0)})
            changed = True
    return changed


def _substitute(function: Function, sizes: dict[str, Dim]) -> None:
    for op in function.walk():
        if op.regions or not symbols_mentioned(op).isdisjoint(sizes):
            op.binds = tuple(name for name in op.binds if name not in sizes)
            op.attrs = {name: substitute_attribute(attribute, sizes) for name, attribute in op.attrs.items()}
            for value in (*op.results, *(argument for block in op.blocks for argument in block.arguments)):
                value.type = value.type.substitute(sizes)


def _trips(b: Builder, loop: CountedLoop, dtype: DType = I32) -> Tensor:
    """The most times that the body can run. A limit or a start may be far too large for `dtype`."""
    limits = [_outside(b, loop, limit) for limit in loop.limits]
    fewest = reduce(core.minimum, [limit.astype(I64) for limit in limits if limit])
    return core.maximum(fewest - loop.start, 0).astype(dtype)


def _outside(b: Builder, loop: CountedLoop, value: Value) -> Tensor | None:
    """The value of a loop-invariant scalar, made available before the loop. None if the loop changes it."""
    if is_defined_outside(value, loop.loop):
        return b.wrap(value)
    dim = scalar_dim(value)
    return b.from_dims(dim, value.type.dtype) if dim is not None and is_fixed_size(dim, loop.loop) else None


def _settle_length(b: Builder, loop: CountedLoop, slot: int) -> bool:
    """Compute, without the loop, the final value of `length + step` or of `max(length, counter + 1)`."""
    op, body = loop.loop, loop.loop.blocks[1]
    result, step = op.results[slot], body.yielded[slot].producer("core.add", "core.max")
    if loop.may_end_early or not step or not result.users or (result.type.dtype, result.type.dims) != (I32, ()):
        return False
    others = [operand for operand in step.operands if operand is not body.arguments[slot]]
    if len(others) != 1:
        return False
    initial = b.wrap(op.operands[slot])
    if step.kind == "add" and (stride := _outside(b, loop, others[0])):
        result.replace_uses((initial + stride * _trips(b, loop)).value)
        return True
    first, line = scalar_dim(initial.value), loop.affine(others[0])
    if step.kind == "max" and first is not None and line and line[0] == 1 and is_fixed_size(line[1], op):
        before_start = loop.start + line[1] - 1
        if provably_le(before_start, first):
            result.replace_uses(core.maximum(initial, _trips(b, loop) + before_start).value)
            return True
    return False


@dataclass
class _Growth:
    """The ops that may enlarge a buffer within one iteration, and the symbols that stand for its capacity."""

    ops: list[Op] = field(default_factory=list)
    symbols: set[str] = field(default_factory=set)

    def trace(self, value: Value, origin: Value) -> bool:
        """Follow `value` back to `origin`, if only writes and growth lie between them."""
        pending, seen = [value], {origin}
        while pending:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            op = value.producer("core.grow", "core.dynamic_update_slice", "core.scatter", "core.if", "core.while")
            if op is None or value.type.dims is None or value.type.shape[1:] != origin.type.shape[1:]:
                return False
            if str(value.type.shape[0]) in op.binds:
                if op.kind == "while":
                    return False
                self.symbols.add(str(value.type.shape[0]))
            if op.kind == "if":
                pending += [arm.yielded[value.index] for arm in op.blocks]
            else:
                pending.append(op.operands[value.index])
            if op.kind == "grow":
                self.ops.append(op)
        return bool(self.ops)


def _reserve(b: Builder, loop: CountedLoop, slot: int) -> bool:
    op, body = loop.loop, loop.loop.blocks[1]
    dims, growth = op.results[slot].type.dims, _Growth()
    if not dims or str(dims[0]) not in op.binds or not growth.trace(body.yielded[slot], body.arguments[slot]):
        return False
    if sum((result.type.dims or ()).count(dims[0]) for result in op.results) > 1:
        return False
    bounds = _Bounds(b, loop)
    needs = [need for grow in growth.ops if (need := bounds.highest(grow.operands[1]))]
    if len(needs) < len(growth.ops):
        return False
    need, initial = reduce(core.maximum, needs), b.wrap(op.operands[slot])
    rows = scalar_dim(need.value)
    if loop.may_end_early and not _is_modest(rows, dims[1:]):
        return False
    if rows is None:
        initial = core.grow(initial, need.astype(I32))
    elif initial.shape[0] == 0:
        initial = b.zeros((max_dim(rows, 0), *initial.shape[1:]), initial.dtype)
    else:
        initial = core.pad_along(initial, 0, 0, max_dim(rows - initial.shape[0], 0))
    op.set_operands([initial.value if index == slot else operand for index, operand in enumerate(op.operands)])
    for grow in growth.ops:
        grow.replace(grow.operands[:1])
    _substitute(b.function, dict.fromkeys(sorted({str(dims[0]), *growth.symbols}), initial.shape[0]))
    return True


def _is_modest(rows: Dim | None, row_shape: tuple[Dim, ...]) -> bool:
    """Whether a buffer is small enough to reserve in vain.

    Symbolic sizes count as small: some tensor already has them.
    """
    fixed = product(dim for dim in (rows, *row_shape) if isinstance(dim, int))
    return rows is not None and provably_le(fixed, LARGEST_RESERVED_IN_VAIN)


@dataclass(frozen=True)
class _Bound:
    """A scalar is at most the larger of `carried + step` and `fixed`, for the carried value in question."""

    step: Tensor | None = None
    fixed: Tensor | None = None

    def __or__(self, other: "_Bound") -> "_Bound":
        return _Bound(_larger(self.step, other.step), _larger(self.fixed, other.fixed))

    def plus(self, amount: Tensor) -> "_Bound":
        return _Bound(self.step and self.step + amount, self.fixed and self.fixed + amount)


def _larger(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    return core.maximum(x, y) if x and y else x or y


class _Bounds:
    """Upper bounds of a loop body's integer scalars over all iterations, computed before the loop in int64."""

    _DEPTH = 12

    def __init__(self, b: Builder, loop: CountedLoop) -> None:
        self.b, self.loop, self.body = b, loop, loop.loop.blocks[1]

    def highest(self, value: Value) -> Tensor | None:
        bound = self._of(value, None, self._DEPTH)
        return bound.fixed if bound else None

    def _of(self, value: Value, carried: Value | None, depth: int) -> _Bound | None:
        if depth == 0 or value.type.dtype not in (I32, I64) or value.type.dims != ():
            return None
        if value is carried:
            return _Bound(step=self.b.constant(0, I64))
        if fixed := _outside(self.b, self.loop, value):
            return _Bound(fixed=fixed.astype(I64))
        if value.owner is self.body:
            return self._of_carried(value, depth - 1)
        if cast := value.producer("core.cast"):
            return self._of(cast.operands[0], carried, depth - 1)
        op = value.producer("core.add", "core.max", "core.select", "core.if")
        if op is None:
            return None
        sources = [arm.yielded[value.index] for arm in op.blocks] or op.operands[-2:]
        left, right = (self._of(source, carried, depth - 1) for source in sources)
        if left is None or right is None:
            return None
        if op.kind != "add":
            return left | right
        moving, amount = (left, right) if left.step else (right, left)
        return moving.plus(amount.fixed) if amount.fixed and not amount.step else None

    def _of_carried(self, argument: Value, depth: int) -> _Bound | None:
        """A loop-carried value rises by at most `step` in each iteration, and the body never sees the last rise."""
        after = self._of(self.body.yielded[argument.index], argument, depth)
        if after is None:
            return None
        start = _larger(self.b.wrap(self.loop.loop.operands[argument.index]).astype(I64), after.fixed)
        assert start
        rise = after.step and core.maximum(after.step, 0) * (_trips(self.b, self.loop, I64) - 1)
        return _Bound(fixed=start + rise if rise else start)
