"""Primitives that take their positions from data. None goes out of bounds; a lowering checks where TensorFlow does."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tfkiln.core.definitions import define, same_type
from tfkiln.core.layout import conform, normal_axis, with_dim
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Array, Dim, Shape, TensorType
from tfkiln.ir.dtypes import I32

Combine = Literal["set", "add", "mul", "min", "max"]


def _gather_type(x: TensorType, indices: TensorType, axis: int, batch_dims: int) -> TensorType:
    assert x.shape[:batch_dims] == indices.shape[:batch_dims]
    return TensorType(x.dtype, (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :]))


def _gather(x: Array, indices: Array, axis: int, batch_dims: int) -> Any:
    shape = (*x.shape[:axis], *indices.shape[batch_dims:], *x.shape[axis + 1 :])
    if x.size == 0:
        return np.zeros(shape, x.dtype)
    if batch_dims == 0:
        return np.take(x, indices, axis, mode="clip")
    batches = math.prod(x.shape[:batch_dims])
    rows = x.reshape(batches, math.prod(x.shape[batch_dims:axis]), x.shape[axis], -1)
    picks = np.clip(indices, 0, x.shape[axis] - 1).reshape(batches, 1, -1, 1)
    return np.take_along_axis(rows, picks, 2).reshape(shape)


def _gather_dims(x: Array, indices: Array, axis: int, batch_dims: int) -> Any:
    known = all(isinstance(index, int) for index in indices.flat)
    return _gather(x, indices.astype(np.int64), axis, batch_dims) if known else None


define("gather", _gather_type, evaluate=_gather, on_dims=_gather_dims)


def gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """As `tf.gather`, with indices clamped. An empty `x` gives zeros."""
    indices = conform(indices, (*x.shape[:batch_dims], *indices.shape[batch_dims:]), "the index")
    return x.builder.emit("gather", x, indices, axis=normal_axis(axis, x.rank), batch_dims=batch_dims)


def scatter_into(x: Array, indices: Array, updates: Array, combine: Combine) -> Array:
    inside = (indices >= 0) & (indices < len(x))
    if combine == "set":
        x[indices[inside]] = updates[inside]
    else:
        ufunc = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}[combine]
        ufunc.at(x, indices[inside], updates[inside])
    return x


define(
    "scatter",
    same_type,
    evaluate=lambda x, indices, updates, combine: scatter_into(x.copy(), indices, updates, combine),
)


def scatter(x: Tensor, indices: Tensor, updates: Tensor, combine: Combine = "set") -> Tensor:
    """Combine `updates[i]` into row `indices[i]`, in order. Rows that are out of range are left out."""
    (count,) = indices.shape
    updates = conform(updates, (count, *x.shape[1:]), "the update")
    return x.builder.emit("scatter", x, indices, updates, combine=combine)


def _window(shape: Sequence[int], starts: Sequence[Array], axes: Sequence[int], sizes: Sequence[int]) -> Any:
    window = [slice(None)] * len(shape)
    for axis, start, size in zip(axes, starts, sizes, strict=True):
        first = max(0, min(int(start), shape[axis] - size))
        window[axis] = slice(first, first + size)
    return tuple(window)


def _dynamic_slice_type(x: TensorType, *_: TensorType, axes: Sequence[int], sizes: Shape) -> TensorType:
    shape = x.shape
    for axis, size in zip(axes, sizes, strict=True):
        shape = with_dim(shape, axis, size)
    return TensorType(x.dtype, shape)


def _dynamic_slice(x: Array, *starts: Array, axes: Sequence[int], sizes: Sequence[int]) -> Any:
    if any(size > x.shape[axis] for axis, size in zip(axes, sizes, strict=True)):
        return np.zeros([dict(zip(axes, sizes, strict=True)).get(*entry) for entry in enumerate(x.shape)], x.dtype)
    return x[_window(x.shape, starts, axes, sizes)]


define("dynamic_slice", _dynamic_slice_type, evaluate=_dynamic_slice)


def dynamic_slice(x: Tensor, starts: Sequence[Tensor], sizes: Sequence[Dim], axes: Sequence[int] = (0,)) -> Tensor:
    """A window at scalar `starts` along `axes`, moved as needed to fit. One too large to fit reads as zeros."""
    return x.builder.emit("dynamic_slice", x, *starts, axes=tuple(axes), sizes=tuple(sizes))


def update_window(x: Array, update: Array, *starts: Array, axes: Sequence[int]) -> Array:
    if all(update.shape[axis] <= x.shape[axis] for axis in axes):
        x[_window(x.shape, starts, axes, [update.shape[axis] for axis in axes])] = update
    return x


define("dynamic_update_slice", same_type, evaluate=lambda x, *rest, axes: update_window(x.copy(), *rest, axes=axes))


def dynamic_update_slice(x: Tensor, update: Tensor, starts: Sequence[Tensor], axes: Sequence[int] = (0,)) -> Tensor:
    """`update` spans the other axes. Its window is moved as needed to fit; one too large to fit writes nothing."""
    shape = [update.shape[axis] if axis in axes else dim for axis, dim in enumerate(x.shape)]
    return x.builder.emit("dynamic_update_slice", x, conform(update, shape, "the update"), *starts, axes=tuple(axes))


def enlarged(x: Array, rows: Array) -> Array:
    if int(rows) <= len(x):
        return x
    grown = np.full((max(int(rows), 2 * len(x)), *x.shape[1:]), b"" if x.dtype == object else 0, x.dtype)
    grown[: len(x)] = x
    return grown


define(
    "grow",
    lambda x, rows, fresh: TensorType(x.dtype, (fresh, *x.shape[1:])),
    evaluate=enlarged,
    data_dependent=True,
)


def grow(x: Tensor, rows: Tensor) -> Tensor:
    """`x` with at least `rows` rows, with zeros appended if needed. A target may append more than is needed."""
    return x.builder.emit("grow", x, rows)


define("nonzero", lambda mask, fresh: TensorType(I32, (fresh,)), evaluate=np.flatnonzero, data_dependent=True)


def nonzero(mask: Tensor) -> Tensor:
    """The positions at which a vector of bools is true, as int32."""
    assert mask.rank == 1
    return mask.builder.emit("nonzero", mask)


IN_PLACE: dict[str, Callable[..., Array]] = {
    "core.scatter": scatter_into,
    "core.dynamic_update_slice": update_window,
    "core.grow": enlarged,
}
"""The ops whose result can reuse their first operand's memory, each with an evaluation that works in place."""
