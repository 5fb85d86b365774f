"""Rewrites that merge data movement, or move it to where it cancels."""

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Op, Value
from tfkiln.passes.simplify.algebra import ELEMENTWISE
from tfkiln.rewrite.patterns import node, var
from tfkiln.rewrite.rules import Rules

rules = Rules()

_TRANSPOSED = node("transpose", var("x"), axes=var("order"))


def reshaped(x: Tensor, shape: tuple[Dim, ...]) -> Tensor:
    """A reshape whose sizes are already known to agree."""
    return x if x.shape == shape else x.builder.emit("reshape", x, shape=shape)


@rules.on("reshape", "broadcast", "slice", "pad")
def drop_idle_movement(b: Builder, op: Op) -> Tensor | None:
    """reshape(x, x.shape) -> x"""
    return b.wrap(op.operands[0]) if op.operands[0].type == op.result.type else None


@rules.match(*(node(kind, node(kind, var("x"))) for kind in ("reshape", "broadcast")))
def merge_repeats(b: Builder, op: Op, x: Tensor) -> Tensor:
    """reshape(reshape(x, r), s) -> reshape(x, s)"""
    return b.emit(op.kind, x, **op.attrs)


@rules.match(*(node(kind, node("broadcast", var("x"))) for kind in ("reshape", "transpose", "slice", "reverse")))
def move_splat(b: Builder, op: Op, x: Tensor) -> Tensor | None:
    """transpose(broadcast(scalar)) -> broadcast(scalar)"""
    return b.full(op.result.type.shape, x) if x.rank == 0 else None


@rules.on("transpose", "broadcast")
def movement_of_unit_axes(b: Builder, op: Op) -> Tensor | None:
    """transpose(x[1, n], [1, 0]) -> reshape(x, [n, 1])"""
    (x,), shape = b.operands(op), op.result.type.shape
    if op.kind == "transpose":
        moved = [axis for axis in op.attrs["axes"] if x.shape[axis] != 1]
        return reshaped(x, shape) if moved == sorted(moved) else None
    return reshaped(x, shape) if shape == (1,) * (len(shape) - x.rank) + x.shape else None


@rules.match(node("transpose", _TRANSPOSED))
def merge_transposes(b: Builder, op: Op, x: Tensor, order: tuple[int, ...]) -> Tensor:
    """transpose(transpose(x, p), q) -> transpose(x, p[q])"""
    return core.transpose(x, [order[axis] for axis in op.attrs["axes"]])


def _common_transpose(op: Op, operands: tuple[Value, ...]) -> tuple[int, ...] | None:
    """The permutation of `operands`, if each is so transposed or is constant, and only `op` uses one of them."""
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


@rules.match(node("reduce", _TRANSPOSED), node("mean", _TRANSPOSED))
def reduce_before_transposing(b: Builder, op: Op, x: Tensor, order: tuple[int, ...]) -> Tensor:
    """sum(transpose(x, p), a) -> transpose(sum(x, p[a]))"""
    reduced = tuple(sorted(order[axis] for axis in op.attrs["axes"]))
    kept = [axis for axis in order if axis not in reduced]
    result = b.emit(op.kind, x, **op.attrs | {"axes": reduced})
    return core.transpose(result, [sorted(kept).index(axis) for axis in kept])


def _swaps_last_axes(order: tuple[int, ...]) -> bool:
    rank = len(order)
    return order == (*range(rank - 2), rank - 1, rank - 2)


@rules.match(node("matmul", _TRANSPOSED, var("y")))
def absorb_left_transpose(b: Builder, op: Op, x: Tensor, order: tuple[int, ...], y: Tensor) -> Tensor | None:
    """matmul(transpose(x), y) -> matmul(x, y, transpose_x)"""
    if not _swaps_last_axes(order):
        return None
    return b.emit("matmul", x, y, **op.attrs | {"transpose_x": not op.attrs["transpose_x"]})


@rules.match(node("matmul", var("x"), node("transpose", var("y"), axes=var("order"))))
def absorb_right_transpose(b: Builder, op: Op, x: Tensor, y: Tensor, order: tuple[int, ...]) -> Tensor | None:
    """matmul(x, transpose(y)) -> matmul(x, y, transpose_y)"""
    if not _swaps_last_axes(order):
        return None
    return b.emit("matmul", x, y, **op.attrs | {"transpose_y": not op.attrs["transpose_y"]})


_PRODUCT = node("matmul", var("x"), var("y"), transpose_x=var("transpose_x"), transpose_y=var("transpose_y"))


@rules.match(node("transpose", _PRODUCT), exclusive=True)
def swap_factors(b: Builder, op: Op, x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor | None:
    """transpose(x @ y) -> transpose(y) @ transpose(x)"""
    if not _swaps_last_axes(op.attrs["axes"]) or y.rank != x.rank or y.constant is not None:
        return None
    return b.emit("matmul", y, x, transpose_x=not transpose_y, transpose_y=not transpose_x)
