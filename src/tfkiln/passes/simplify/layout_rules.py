"""Rewrites that merge data movement, or move it to where it cancels."""

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Op, Value
from tfkiln.passes.simplify.algebra import ELEMENTWISE
from tfkiln.rewrite.driver import Rules

rules = Rules()


def reshaped(x: Tensor, shape: tuple[Dim, ...]) -> Tensor:
    """A reshape whose sizes are already known to agree."""
    return x if x.shape == shape else x.builder.emit("reshape", x, shape=shape)


@rules.on("reshape", "broadcast", "slice", "pad")
def drop_idle_movement(b: Builder, op: Op) -> Tensor | None:
    """reshape(x, x.shape) -> x"""
    return b.wrap(op.operands[0]) if op.operands[0].type == op.result.type else None


@rules.on("reshape", "broadcast")
def merge_repeats(b: Builder, op: Op) -> Tensor | None:
    """reshape(reshape(x, r), s) -> reshape(x, s)"""
    inner = op.operands[0].producer(op.name)
    return b.emit(op.kind, b.wrap(inner.operands[0]), **op.attrs) if inner else None


@rules.on("reshape", "transpose", "slice", "reverse")
def move_splat(b: Builder, op: Op) -> Tensor | None:
    """transpose(broadcast(scalar)) -> broadcast(scalar)"""
    inner = op.operands[0].producer("core.broadcast")
    if inner is None or inner.operands[0].type.shape != ():
        return None
    return b.full(op.result.type.shape, b.wrap(inner.operands[0]))


@rules.on("transpose", "broadcast")
def movement_of_unit_axes(b: Builder, op: Op) -> Tensor | None:
    """transpose(x[1, n], [1, 0]) -> reshape(x, [n, 1])"""
    (x,), shape = b.operands(op), op.result.type.shape
    if op.kind == "transpose":
        moved = [axis for axis in op.attrs["axes"] if x.shape[axis] != 1]
        return reshaped(x, shape) if moved == sorted(moved) else None
    return reshaped(x, shape) if shape == (1,) * (len(shape) - x.rank) + x.shape else None


@rules.on("transpose")
def merge_transposes(b: Builder, op: Op) -> Tensor | None:
    """transpose(transpose(x, p), q) -> transpose(x, p[q])"""
    inner = op.operands[0].producer("core.transpose")
    if inner is None:
        return None
    return core.transpose(b.wrap(inner.operands[0]), [inner.attrs["axes"][axis] for axis in op.attrs["axes"]])


def _common_transpose(op: Op, operands: tuple[Value, ...]) -> tuple[int, ...] | None:
    """The permutation of `operands`, if each is so transposed or is constant, and one transpose is `op`'s alone."""
    transposes = [operand.producer("core.transpose") for operand in operands if operand.constant is None]
    if not all(transposes) or not any(inner and inner.result.sole_user is op for inner in transposes):
        return None
    axes, *others = {inner.attrs["axes"] for inner in transposes if inner}
    return axes if not others and len(axes) == len(op.result.type.shape) else None


def _untransposed(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if inner := x.producer("transpose"):
        return x.builder.wrap(inner.operands[0])
    if x.rank == 0:
        return x
    return core.transpose(reshaped(x, (1,) * (len(axes) - x.rank) + x.shape), np.argsort(axes).tolist())


@rules.on(*ELEMENTWISE, "concat")
def sink_transposes(b: Builder, op: Op) -> Tensor | None:
    """transpose(x, p) + transpose(y, p) -> transpose(x + y, p)"""
    axes = _common_transpose(op, op.operands)
    if axes is None:
        return None
    attrs = {"axis": axes[op.attrs["axis"]]} if op.kind == "concat" else op.attrs
    return core.transpose(b.emit(op.kind, *(_untransposed(x, axes) for x in b.operands(op)), **attrs), axes)


@rules.on("pad")
def sink_transpose_past_pad(b: Builder, op: Op) -> Tensor | None:
    """pad(transpose(x, p)) -> transpose(pad(x), p)"""
    axes, (x, value) = _common_transpose(op, op.operands[:1]), b.operands(op)
    if axes is None:
        return None
    padding = [op.attrs["padding"][axis] for axis in np.argsort(axes)]
    return core.transpose(core.pad(_untransposed(x, axes), padding, value), axes)


@rules.on("reduce", "mean")
def reduce_before_transposing(b: Builder, op: Op) -> Tensor | None:
    """sum(transpose(x, p), a) -> transpose(sum(x, p[a]))"""
    inner = op.operands[0].producer("core.transpose")
    if inner is None:
        return None
    reduced = tuple(sorted(inner.attrs["axes"][axis] for axis in op.attrs["axes"]))
    kept = [axis for axis in inner.attrs["axes"] if axis not in reduced]
    result = b.emit(op.kind, b.wrap(inner.operands[0]), **op.attrs | {"axes": reduced})
    return core.transpose(result, [sorted(kept).index(axis) for axis in kept])


@rules.on("matmul")
def absorb_transposes(b: Builder, op: Op) -> Tensor | None:
    """matmul(x, transpose(y)) -> matmul(x, y, transpose_y)"""
    for index, flag in enumerate(("transpose_x", "transpose_y")):
        inner, rank = op.operands[index].producer("core.transpose"), len(op.operands[index].type.shape)
        if inner and inner.attrs["axes"] == (*range(rank - 2), rank - 1, rank - 2):
            operands = b.operands(op)
            operands[index] = b.wrap(inner.operands[0])
            return b.emit("matmul", *operands, **op.attrs | {flag: not op.attrs[flag]})
    return None


@rules.on("transpose")
def swap_factors(b: Builder, op: Op) -> Tensor | None:
    """transpose(x @ y) -> transpose(y) @ transpose(x)"""
    product, rank = op.operands[0].producer("core.matmul"), len(op.result.type.shape)
    if not product or not product.result.sole_user or op.attrs["axes"] != (*range(rank - 2), rank - 1, rank - 2):
        return None
    x, y = b.operands(product)
    if y.rank != x.rank or y.constant is not None:
        return None
    flags = product.attrs
    return b.emit("matmul", y, x, transpose_x=not flags["transpose_y"], transpose_y=not flags["transpose_x"])
