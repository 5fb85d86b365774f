"""Ops that take their positions from data, and checks. Core clamps an index where LiteRT's GATHER fails."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tfkiln import core
from tfkiln.backends.tflite.lowering import MOVABLE, NUMBER, lowers
from tfkiln.backends.tflite.vocabulary import indices, keep, tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.core.indexing import Combine
from tfkiln.ir import Dim, Shape, TensorType
from tfkiln.ir.dtypes import F16, I16, I32, I64

_COMBINATIONS = {"add": Tensor.__add__, "mul": Tensor.__mul__, "min": core.minimum, "max": core.maximum}


def clamped(index: Tensor, last: Dim) -> Tensor:
    """As int32 or int64."""
    wide = index if index.dtype == I32 else index.astype(I64)
    return core.maximum(core.minimum(wide, last), 0)


def take(x: Tensor, positions: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """A gather whose positions are known to be in range."""
    shape = (*x.shape[:axis], *positions.shape[batch_dims:], *x.shape[axis + 1 :])
    return tfl("gather", TensorType(x.dtype, shape), x, positions, axis=axis, batch_dims=batch_dims)


@lowers("gather", dtypes=(*MOVABLE, F16), data=slice(1), moves=True)
def _gather(b: Builder, out: TensorType, x: Tensor, positions: Tensor, axis: int, batch_dims: int) -> Tensor:
    if 0 in x.shape:
        return b.zeros(out.shape, out.dtype)
    if x.dtype == F16:  # LiteRT 1.2 and those before it gather no float16, and no version of the operator says so.
        bits = core.bitcast(x, I16) if x.constant is None else b.emit("constant", value=x.constant.view(np.int16))
        return core.bitcast(take(bits, clamped(positions, x.shape[axis] - 1), axis, batch_dims), F16)
    return take(x, clamped(positions, x.shape[axis] - 1), axis, batch_dims)


@lowers("dynamic_slice", data=slice(1), moves=True)
def _dynamic_slice(
    b: Builder, out: TensorType, x: Tensor, *starts: Tensor, axes: Sequence[int], sizes: Shape, in_range: bool = False
) -> Tensor:
    """By GATHER, whose result has a shape before it runs. That of SLICE has none, which slows the whole subgraph."""
    if 0 in x.shape:
        return b.zeros(out.shape, out.dtype)
    for axis, start, size in zip(axes, starts, sizes, strict=True):
        first = start if in_range else clamped(start, x.shape[axis] - size)
        window = take(x, first if size == 1 else first + b.iota(size, first.dtype), axis)
        x = core.reshape(window, core.with_dim(x.shape, axis, size))
    return x


@lowers("dynamic_update_slice", data=slice(2), moves=True)
def _dynamic_update_slice(
    b: Builder, out: TensorType, x: Tensor, update: Tensor, *starts: Tensor, axes: Sequence[int]
) -> Tensor:
    if 0 in x.shape:
        return x
    given = {
        axis: start if start.dtype == I32 else clamped(start, x.shape[axis]).astype(I32)
        for axis, start in zip(axes, starts, strict=True)
    }
    corner = [given.get(axis) or b.constant(0, I32) for axis in range(x.rank)]
    packed = tfl("pack", indices(x.rank), *corner, values_count=x.rank, axis=0)
    return tfl("dynamic_update_slice", out, x, update, packed)


@lowers("grow", dtypes=NUMBER, data=slice(1), moves=True)
def _grow(b: Builder, out: TensorType, x: Tensor, rows: Tensor) -> list[Tensor]:
    missing = core.maximum(rows.astype(I32) - x.shape[0], 0)
    padding = missing * vector(b, [(0, 1), *[(0, 0)] * (x.rank - 1)])
    return b.insert("tfl.pad", [x, padding], [out], binds=(str(out.shape[0]),))


@lowers("nonzero")
def _nonzero(b: Builder, out: TensorType, mask: Tensor) -> Tensor:
    (found,) = b.insert("tfl.where", [mask], [TensorType(I64, (*out.shape, 1))], binds=(str(out.shape[0]),))
    return core.reshape(found.astype(I32), out.shape)


@lowers("scatter", dtypes=NUMBER, data=slice(0, 3, 2))
def _scatter(b: Builder, out: TensorType, x: Tensor, rows: Tensor, updates: Tensor, combine: Combine) -> Tensor:
    height, count = x.shape[0], rows.shape[0]
    if 0 in x.shape or count == 0:
        return x
    # What is out of range goes to a spare row. So does one more update, since the kernels fail on having none.
    wide = rows if rows.dtype == I32 else rows.astype(I64)
    rows = core.pad_along(core.select((wide >= 0) & (wide < height), wide, height).astype(I32), 0, 0, 1, height)
    if combine == "set":
        return _set_rows(x, rows, updates)
    if combine == "add":
        spare = TensorType(x.dtype, (height + 1, *x.shape[1:]))
        operands = core.expand_dims(rows, 1), core.pad_along(updates, 0, 0, 1), vector(b, spare.shape)
        return x + tfl("scatter_nd", spare, *operands)[:height]

    # The segment kernels for the others lose infinities and NaN.
    order = core.argsort(rows)
    rows, updates = take(rows, order), take(core.pad_along(updates, 0, 0, 1), order)
    totals = _scan_segments(rows, updates, _COMBINATIONS[combine])
    return _set_rows(x, rows, _COMBINATIONS[combine](take(core.pad_along(x, 0, 0, 1), rows), totals))


def _set_rows(x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """The last update of a row wins. `rows` ends with the one after the last of `x`, for which no update is needed."""
    b, height = x.builder, x.shape[0]
    sources = b.iota(rows.size) + height
    last = tfl("unsorted_segment_max", indices(height + 1), sources, rows, b.from_dims(height + 1))
    return take(core.concat([x, updates], 0), core.maximum(last[:height], b.iota(height)))


def _scan_segments(ids: Tensor, x: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Combines each row with all before it that have its id. `ids` are sorted, and each round reaches twice as far."""
    b, positions = x.builder, x.builder.iota(ids.size)

    def double(reach: Tensor, partial: Tensor) -> list[Tensor]:
        earlier = core.maximum(positions - reach, 0)
        joins = core.reshape(
            (positions >= reach) & core.equal(take(ids, earlier), ids), (ids.size, *[1] * (x.rank - 1))
        )
        return [reach * 2, core.select(joins, combine(take(partial, earlier), partial), partial)]

    scanned: Tensor = core.while_loop(b, lambda reach, _: reach < ids.size, double, [b.constant(1, I32), x])[1]
    return scanned


@lowers("check")
def _check(b: Builder, out: None, holds: Tensor, *shown: Tensor, message: str) -> list[Tensor]:
    """No builtin asserts, but GATHER fails the call when its index is out of range."""
    keep(take(b.constant([0], I32), (~holds).astype(I32)))
    return []


@lowers("require")
def _require(b: Builder, out: None, left: Dim, relation: Literal["==", "<="], right: Dim, **_: Any) -> list[Tensor]:
    sides = b.from_dims(left), b.from_dims(right)
    b.check(core.equal(*sides) if relation == "==" else sides[0] <= sides[1], "")
    return []
