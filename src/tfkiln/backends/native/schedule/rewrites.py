"""Restates core's remaining primitives as views, writes into windows and reductions, which all fuse into loop nests."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from tfkiln import core
from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule import fourier
from tfkiln.core import Builder, Tensor, with_dim
from tfkiln.core.elementwise import broadcast_shapes
from tfkiln.core.resizing import Sampling
from tfkiln.ir import Dim, DType, Op, Shape, TensorType
from tfkiln.ir.dims import max_dim, min_dim, product, provably_le
from tfkiln.ir.dtypes import BF16, BOOL, F16, F32, F64, I32, I64, U32, U64
from tfkiln.rewrite.rules import Rules

INDEXING = Rules()
"""Applied before kernels are chosen, so that they read windows where those lie."""
REMAINDER = Rules(INDEXING, fourier.rules)

_TOP_BIT = 1 << 63
_HEAPS_IN_A_ROW, _MOST_ROW_GROUPS = 16, 32


def _insert(b: Builder, name: str, operands: Sequence[Tensor], dtype: DType, shape: Shape, **attrs: Any) -> Tensor:
    (result,) = b.insert(name, operands, [TensorType(dtype, shape)], attrs)
    return result


def _fitted(x: Tensor, axis: int, size: Dim) -> Tensor:
    if provably_le(size, x.shape[axis]):
        return x
    shape = with_dim(x.shape, axis, max_dim(x.shape[axis], size))
    return _insert(x.builder, vocabulary.FITTED, [x], x.dtype, shape, axis=axis, size=size)


def _as_index(index: Tensor) -> Tensor:
    if index.dtype == U64:
        index = core.minimum(index, _TOP_BIT - 1)
    return index if index.dtype in (I32, I64) else index.astype(I64)


def _start(start: Tensor, extent: Dim, size: Dim) -> Dim:
    """Where a window starts once it has been moved to fit."""
    return min_dim(start.builder.emit("size", _as_index(start)).shape[0], max_dim(extent - size, 0))


def _window(x: Tensor, starts: Sequence[Tensor], axes: Sequence[int], sizes: Sequence[Dim]) -> Tensor:
    firsts, shape = [0 * dim for dim in x.shape], list(x.shape)
    for start, axis, size in zip(starts, axes, sizes, strict=True):
        firsts[axis], shape[axis] = _start(start, x.shape[axis], size), size
        x = _fitted(x, axis, size)
    return x.builder.emit("slice", x, starts=tuple(firsts), sizes=tuple(shape), strides=(1,) * x.rank)


def _write(x: Tensor, update: Tensor, starts: Sequence[Dim], room: Dim = 0) -> Tensor:
    room = 0 if provably_le(0, room) else room
    return _insert(x.builder, vocabulary.WRITE, [x, update], x.dtype, x.shape, starts=tuple(starts), room=room)


@INDEXING.on("dynamic_slice")
def slice_at_symbols(b: Builder, op: Op) -> Tensor:
    x, *starts = b.operands(op)
    return _window(x, starts, op.attrs["axes"], op.attrs["sizes"])


@INDEXING.on("gather")
def gather_from_something(b: Builder, op: Op) -> Tensor | None:
    """One row is a slice. Otherwise there must be a row to clamp the indices to."""
    (x, indices), axis = b.operands(op), op.attrs["axis"]
    if indices.size == 1:
        row = _window(x, [core.reshape(indices, ())], [axis], [1])
        return b.emit("reshape", row, shape=op.result.type.shape)
    rows, picks = _fitted(x, axis, 1), _as_index(indices)
    return None if rows is x and picks is indices else b.emit("gather", rows, picks, **op.attrs)


@INDEXING.on("resize")
def shrink_in_one_pass(b: Builder, op: Op) -> Tensor | None:
    """Core's expansion resizes every row and then picks among them, which is wasteful if the result has fewer.

    An image of open size that is brought to a fixed one is usually being shrunk. Its bytes are converted once picked.
    """
    (x,), size = b.operands(op), op.attrs["size"]
    if not isinstance(size[0], int) or provably_le(x.shape[1], size[0]) or op.attrs["method"] != "bilinear":
        return None
    alignment = {name: op.attrs[name] for name in ("align_corners", "half_pixel_centers")}
    (top, bottom, down), (left, right, across) = (
        Sampling(b, x.shape[axis], size[axis - 1], **alignment).neighbours() for axis in (1, 2)
    )
    cast = x.value.producer("core.cast")
    image = _fitted(_fitted(b.wrap(cast.operands[0]) if cast else x, 1, 1), 2, 1)

    def resized(rows: Tensor) -> Tensor:
        low, high = (core.gather(core.gather(image, rows, 1), at, 2).astype(x.dtype) for at in (left, right))
        return low + (high - low) * across.astype(x.dtype)[:, None]

    upper, lower = resized(top), resized(bottom)
    return upper + (lower - upper) * down.astype(x.dtype)[:, None, None]


@REMAINDER.on("reduce")
def count_ones(b: Builder, op: Op) -> Tensor | None:
    """A weighted mean with no weights, as in Keras's group norm, divides by the sum of a tensor of ones."""
    (x,) = b.operands(op)
    if op.attrs["kind"] != "sum" or x.splat != 1 or not x.dtype.is_float:
        return None
    return b.full(op.result.type.shape, b.tensor(product(x.shape[axis] for axis in op.attrs["axes"]), x.dtype))


@REMAINDER.on("dynamic_update_slice")
def write_at_symbols(b: Builder, op: Op) -> Tensor:
    x, update, *starts = b.operands(op)
    firsts, axes = [0 * dim for dim in x.shape], op.attrs["axes"]
    for start, axis in zip(starts, axes, strict=True):
        firsts[axis] = _start(start, x.shape[axis], update.shape[axis])
    spare: list[Dim] = [0, *(x.shape[axis] - update.shape[axis] for axis in axes)]
    return _write(x, update, firsts, reduce(min_dim, spare))


@REMAINDER.on("concat")
def write_each_part(b: Builder, op: Op) -> Tensor:
    axis, type = op.attrs["axis"], op.result.type
    whole, starts = _insert(b, vocabulary.EMPTY, [], type.dtype, type.shape), [0 * dim for dim in type.shape]
    for part in b.operands(op):
        whole = _write(whole, part, starts)
        starts[axis] += part.shape[axis]
    return whole


@REMAINDER.on("pad")
def write_into_padding(b: Builder, op: Op) -> Tensor:
    x, value = b.operands(op)
    return _write(b.full(op.result.type.shape, value), x, [low for low, _ in op.attrs["padding"]])


def _accumulable(x: Tensor) -> Tensor:
    return x.astype(F32) if x.dtype in (F16, BF16) else x


WIDENING = Rules()
"""Products of 16-bit floats and of complex numbers become those of float32 or float64, which have faster code."""


@WIDENING.on("matmul", "conv")
def widen_products(b: Builder, op: Op) -> Tensor | None:
    dtype = op.result.type.dtype
    if dtype not in (F16, BF16):
        return None
    return b.emit(op.kind, *map(_accumulable, b.operands(op)), **op.attrs).astype(dtype)


def _dot(x: Tensor, y: Tensor, axes: Sequence[int]) -> Tensor:
    space = broadcast_shapes(x.shape, y.shape)
    shape = tuple(size for axis, size in enumerate(space) if axis not in axes)
    return _insert(x.builder, vocabulary.DOT, [x, y], x.dtype, shape, space=space, axes=tuple(axes))


@WIDENING.on("matmul")
def multiply_parts(b: Builder, op: Op) -> Tensor | None:
    if not op.result.type.dtype.is_complex:
        return None
    (p, q), (r, s) = ((core.real(x), core.imag(x)) for x in b.operands(op))

    def times(x: Tensor, y: Tensor) -> Tensor:
        return b.emit("matmul", x, y, **op.attrs)

    return core.make_complex(times(p, r) - times(q, s), times(p, s) + times(q, r))


@REMAINDER.on("matmul")
def sum_products(b: Builder, op: Op) -> Tensor:
    def swapped(matrix: Tensor, swap: bool) -> Tensor:
        return core.move_axis(matrix, -1, -2) if swap else matrix

    x, y = b.operands(op)
    x, y = swapped(x, op.attrs["transpose_x"]), swapped(y, op.attrs["transpose_y"])
    return _dot(core.expand_dims(x, -1), core.expand_dims(y, -3), [x.rank - 1])


@REMAINDER.on("conv")
def sum_over_windows(b: Builder, op: Op) -> Tensor:
    (x, kernel), shape, groups = b.operands(op), op.result.type.shape, op.attrs["groups"]
    *window, depth, outputs = kernel.shape
    x = core.pad(x, [(0, 0), *op.attrs["padding"], (0, 0)])
    steps = {name: op.attrs[name] for name in ("strides", "dilations")}
    seen = _insert(b, vocabulary.WINDOWS, [x], x.dtype, (*shape[:-1], *window, x.shape[-1]), **steps)
    seen = core.move_axis(b.emit("reshape", seen, shape=(*seen.shape[:-1], groups, depth, 1)), -3, -2)
    kernel = b.emit("reshape", kernel, shape=(*window, depth, groups, outputs // groups))
    return b.emit("reshape", _dot(seen, kernel, range(len(shape) - 1, seen.rank - 2)), shape=shape)


@REMAINDER.on("softmax", "log_softmax")
def expand_softmax(b: Builder, op: Op) -> Tensor:
    """As core does, with an exponential that need not handle overflow, and one division for each row."""
    (x,) = b.operands(op)
    shifted = x - core.reduce(x, "max", [-1], keepdims=True)
    weights = _insert(b, vocabulary.QUICK_EXP, [shifted], F32, shifted.shape)
    total = core.reduce(weights, "sum", [-1], keepdims=True)
    return weights * (1 / total) if op.kind == "softmax" else shifted - core.log(total)


def _sortable(x: Tensor) -> Tensor:
    """In the same order, and of one of the types that `support/ordering.h` takes."""
    if x.dtype == U64:
        return core.bitcast(x ^ _TOP_BIT, I64)
    if x.dtype.is_float:
        return _accumulable(x)
    return x.astype(I64 if x.dtype in (U32, I64) else I32)


def _first_in_order(x: Tensor, count: Dim, descending: bool) -> Tensor:
    """A few are selected with heaps, and more by sorting the whole row. The size of the scratch tells which."""
    *outer, columns = x.shape
    room = min_dim(columns, _HEAPS_IN_A_ROW * count) if descending else columns
    scratch = TensorType(U64, (min_dim(product(outer), _MOST_ROW_GROUPS), room, 2))
    types = [TensorType(I32, (*outer, count)), scratch]
    return x.builder.insert(vocabulary.ORDER, [_sortable(x)], types, {"descending": descending})[0]


@REMAINDER.on("argsort")
def sort_rows(b: Builder, op: Op) -> Tensor:
    (x,) = b.operands(op)
    return _first_in_order(x, x.shape[-1], descending=False)


@REMAINDER.on("top_k")
def select_largest(b: Builder, op: Op) -> list[Tensor]:
    (x,) = b.operands(op)
    positions = _first_in_order(x, op.attrs["k"], descending=True)
    return [core.gather(x, positions, -1, batch_dims=x.rank - 1), positions]


@REMAINDER.on("size", "grow", "scatter")
def widen_index(b: Builder, op: Op) -> None:
    operands, at = list(op.operands), 0 if op.kind == "size" else 1
    operands[at] = _as_index(b.wrap(operands[at])).value
    op.set_operands(operands)


@REMAINDER.on("check")
def show_printable(b: Builder, op: Op) -> None:
    def printable(x: Tensor) -> Tensor:
        if x.dtype in (BOOL, I32, I64, U64, F32, F64):
            return x
        return x.astype(I64) if x.dtype.is_integer else core.real(x).astype(F64)

    op.set_operands(printable(x).value for x in b.operands(op))
