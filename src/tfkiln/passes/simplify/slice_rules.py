"""Rewrites of slices, concatenations and gathers. Together they let a key-value cache be updated in place."""

import itertools

from tfkiln import core
from tfkiln.analysis.loops import scalar_dim
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Op, Shape
from tfkiln.ir.dims import product, provably_le
from tfkiln.passes.simplify.algebra import like_result
from tfkiln.passes.simplify.layout_rules import reshaped
from tfkiln.rewrite.patterns import node, one_of, var
from tfkiln.rewrite.rules import Rules

rules = Rules()


@rules.match(node("slice", node("slice", var("x"), starts=var("bases"), strides=var("steps"))))
def merge_slices(b: Builder, op: Op, x: Tensor, bases: Shape, steps: tuple[int, ...]) -> Tensor:
    """x[a:][b:] -> x[a + b:]"""
    starts = tuple(base + start * step for base, step, start in zip(bases, steps, op.attrs["starts"], strict=True))
    strides = tuple(step * stride for step, stride in zip(steps, op.attrs["strides"], strict=True))
    return b.emit("slice", x, starts=starts, sizes=op.attrs["sizes"], strides=strides)


@rules.on("slice")
def slice_one_part(b: Builder, op: Op) -> Tensor | None:
    """concat([x, y])[len(x):] -> y"""
    inner = op.operands[0].producer("core.concat")
    if inner is None or op.attrs["strides"][inner.attrs["axis"]] != 1:
        return None
    axis, parts = inner.attrs["axis"], b.operands(inner)
    start, size = op.attrs["starts"][axis], op.attrs["sizes"][axis]
    for part, end in zip(parts, itertools.accumulate(part.shape[axis] for part in parts), strict=True):
        offset = start - (end - part.shape[axis])
        if provably_le(0, offset) and provably_le(start + size, end):
            return b.emit("slice", part, **op.attrs | {"starts": core.with_dim(op.attrs["starts"], axis, offset)})
    return None


@rules.on("slice")
def slice_each_part(b: Builder, op: Op) -> Tensor | None:
    """concat([x, y], 0)[:, s] -> concat([x[:, s], y[:, s]], 0), where the whole is only ever sliced"""
    inner = op.operands[0].producer("core.concat")
    if inner is None or any(user.name != "core.slice" for user in inner.result.users):
        return None
    axis, sizes = inner.attrs["axis"], op.attrs["sizes"]
    if sizes[axis] != inner.result.type.shape[axis] or len(inner.operands) > 2:
        return None
    parts = [
        b.emit("slice", part, **op.attrs | {"sizes": core.with_dim(sizes, axis, part.shape[axis])})
        for part in b.operands(inner)
    ]
    return b.emit("concat", *parts, axis=axis)


@rules.match(node("slice", node("reshape", node("concat").named("source"))))
def slice_before_stacking(b: Builder, op: Op, source: Tensor) -> Tensor | None:
    """concat(xs)[None][:, s] -> concat(xs)[s][None]"""
    if op.operands[0].type.shape != (1, *source.shape) or op.attrs["sizes"][0] != 1:
        return None
    return reshaped(b.emit("slice", source, **{name: axes[1:] for name, axes in op.attrs.items()}), op.attrs["sizes"])


@rules.on("slice")
def slice_rows_first(b: Builder, op: Op) -> Tensor | None:
    """(x @ w + bias)[:, -1] -> x[:, -1] @ w + bias, as when only the last token's logits are wanted"""
    (whole,), sizes = op.operands, op.attrs["sizes"]
    value = whole
    biases: list[Tensor] = []
    while value.sole_user and (inner := value.producer("core.reshape", "core.add")):
        if inner.operands[0].type.shape[-1:] != sizes[-1:] or any(len(x.type.shape) > 1 for x in inner.operands[1:]):
            return None
        value, biases = inner.operands[0], [*b.operands(inner)[1:], *biases]
    matmul = value.producer("core.matmul")
    if matmul is None or not value.sole_user or matmul.block is not op.block or matmul.attrs["transpose_x"]:
        return None
    x, weights = b.operands(matmul)
    if weights.rank != 2 or sizes[-1] == 0 or (whole.type.shape[-1], op.attrs["strides"][-1]) != (sizes[-1], 1):
        return None
    rows = reshaped(x, (*whole.type.shape[:-1], x.shape[-1]))
    rows = b.emit("slice", rows, **op.attrs | {"sizes": (*sizes[:-1], x.shape[-1])})
    rows = reshaped(rows, (product(sizes[:-1]), x.shape[-1]))
    return reshaped(sum(biases, b.emit("matmul", rows, weights, **matmul.attrs)), sizes)


@rules.on("concat")
def rejoin(b: Builder, op: Op) -> Tensor | None:
    """concat([x[:n], x[n:]]) -> x"""
    slices = [inner for operand in op.operands if (inner := operand.producer("core.slice"))]
    if len(slices) < len(op.operands) or {inner.operands[0].type for inner in slices} != {op.result.type}:
        return None
    axis, whole = op.attrs["axis"], slices[0].operands[0]
    offset: Dim = 0
    for inner in slices:
        if inner.operands[0] is not whole or (inner.attrs["starts"][axis], inner.attrs["strides"][axis]) != (offset, 1):
            return None
        offset += inner.attrs["sizes"][axis]
    return b.wrap(whole)


@rules.match(node("gather", var("table"), node("broadcast", var("indices")), axis=0, batch_dims=0))
def gather_once(b: Builder, op: Op, table: Tensor, indices: Tensor) -> Tensor:
    """table[broadcast(i)] -> broadcast(table[i])"""
    return like_result(core.gather(table, indices), op)


_IOTA = node("iota", size=var("count"))
_POSITIONS = one_of(_IOTA, node("reshape", _IOTA)).named("positions")


@rules.match(node("reduce", (var("low") <= _POSITIONS) & (var("high") > _POSITIONS), kind="all"))
def bound_positions(b: Builder, op: Op, positions: Tensor, count: Dim, low: Tensor, high: Tensor) -> Tensor | None:
    """all(0 <= iota(n) and iota(n) < m) -> n <= m, which is how a table of positions is checked"""
    limit = scalar_dim(high.value)
    if op.result.type.shape != () or scalar_dim(low.value) != 0 or not isinstance(limit, int) or limit < 0:
        return None
    return b.from_dims(count, positions.dtype) <= limit


@rules.on("dynamic_update_slice")
def overwrite_whole(b: Builder, op: Op) -> Tensor | None:
    """dynamic_update_slice(x, y) -> y, where y is as large as x"""
    return b.wrap(op.operands[1]) if op.operands[1].type == op.result.type else None


@rules.on("dynamic_slice")
def slice_at_known_start(b: Builder, op: Op) -> Tensor | None:
    """dynamic_slice(x, 2, n) -> x[2 : 2 + n]"""
    x, *starts = b.operands(op)
    if x.type == op.result.type:
        return x
    window = [slice(None)] * x.rank
    for axis, start, size in zip(op.attrs["axes"], starts, op.attrs["sizes"], strict=True):
        (first,) = b.known_entries(start)
        if first is None or not provably_le(0, first) or not provably_le(first + size, x.shape[axis]):
            return None
        window[axis] = slice(first, first + size)
    return x[tuple(window)]
