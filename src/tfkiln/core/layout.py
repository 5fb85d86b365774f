"""Primitives that rearrange elements in ways that sizes alone decide."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfkiln.core.definitions import define, same_type
from tfkiln.core.tensor import Operand, Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Dim, Shape, TensorType
from tfkiln.ir.dims import is_broadcast_of, product


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def with_dim(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


def _retyped(x: TensorType, shape: Shape) -> TensorType:
    return TensorType(x.dtype, shape)


define("reshape", _retyped, evaluate=lambda x, shape: x.reshape(shape), moves_data=True)


def reshape(x: Tensor, shape: Iterable[Dim]) -> Tensor:
    """The same elements in another shape. One size may be -1, as in NumPy."""
    b, shape = x.builder, tuple(shape)
    asked = shape
    if -1 in shape:
        rest = product(dim for dim in shape if dim != -1)
        shape = with_dim(shape, shape.index(-1), x.size // rest if rest != 0 else 0)
    b.require(x.size, "==", product(shape), "cannot reshape {} to {}", x.shape, asked)
    return _relabelled(x, shape)


def conform(x: Tensor, shape: Iterable[Dim], what: str = "a tensor") -> Tensor:
    """Require `x` to have this shape, and give it with exactly this shape in its type."""
    shape = tuple(shape)
    if len(shape) != x.rank:
        raise InvalidError(f"{what} has shape {list(x.shape)}, where {list(shape)} is needed")
    for actual, wanted in zip(x.shape, shape, strict=True):
        x.builder.require(actual, "==", wanted, what + " has shape {}, where {} is needed", x.shape, shape)
    return _relabelled(x, shape)


def _relabelled(x: Tensor, shape: Shape) -> Tensor:
    if inner := x.producer("reshape"):
        x = x.builder.wrap(inner.operands[0])
    return x if shape == x.shape else x.builder.emit("reshape", x, shape=shape)


def expand_dims(x: Tensor, axis: int) -> Tensor:
    axis = normal_axis(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = {normal_axis(axis, x.rank) for axis in axes}
    for axis in sorted(axes):
        x.builder.require(x.shape[axis], "==", 1, "cannot squeeze axis {} of shape {}", axis, x.shape)
    return _relabelled(x, tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))


def flatten(x: Tensor) -> Tensor:
    return reshape(x, [x.size])


define("broadcast", _retyped, evaluate=lambda x, shape: np.broadcast_to(x, shape), moves_data=True)


def broadcast_to(x: Tensor, shape: Iterable[Dim]) -> Tensor:
    shape = tuple(shape)
    if x.rank > len(shape):
        raise InvalidError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
    for have, want in zip(reversed(x.shape), reversed(shape), strict=False):
        if not is_broadcast_of(want, have):
            x.builder.require((have - 1) * (have - want), "==", 0, "cannot broadcast {} to {}", x.shape, shape)
    return x if shape == x.shape else x.builder.emit("broadcast", x, shape=shape)


define(
    "transpose",
    lambda x, axes: _retyped(x, tuple(x.shape[axis] for axis in axes)),
    evaluate=lambda x, axes: x.transpose(axes),
    moves_data=True,
)


def transpose(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = tuple(normal_axis(axis, x.rank) for axis in axes)
    if sorted(axes) != list(range(x.rank)):
        raise InvalidError(f"{list(axes)} is not a permutation of the axes of shape {list(x.shape)}")
    return x if axes == tuple(range(x.rank)) else x.builder.emit("transpose", x, axes=axes)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.rank))
    axes.insert(normal_axis(destination, x.rank), axes.pop(normal_axis(source, x.rank)))
    return transpose(x, axes)


define("reverse", same_type, evaluate=lambda x, axes: np.flip(x, axes), moves_data=True)


def reverse(x: Tensor, axes: Iterable[int]) -> Tensor:
    axes = tuple(sorted({normal_axis(axis, x.rank) for axis in axes if x.shape[normal_axis(axis, x.rank)] != 1}))
    return x.builder.emit("reverse", x, axes=axes) if axes else x


def _slice(x: Array, starts: Sequence[int], sizes: Sequence[int], strides: Sequence[int]) -> Any:
    return x[tuple(slice(at, at + size * step, step) for at, size, step in zip(starts, sizes, strides, strict=True))]


# Built by indexing a tensor. Strides are positive.
define("slice", lambda x, starts, sizes, strides: _retyped(x, sizes), evaluate=_slice, moves_data=True)


def slice_along(x: Tensor, axis: int, start: Dim, size: Dim, stride: int = 1) -> Tensor:
    """A slice of one axis. The caller must have made sure that it is within bounds."""
    return x[(slice(None),) * normal_axis(axis, x.rank) + (slice(start, start + size * stride, stride),)]


def _concat_type(*parts: TensorType, axis: int) -> TensorType:
    assert len({(part.dtype, with_dim(part.shape, axis, 0)) for part in parts}) == 1, f"concat of {parts}"
    return _retyped(parts[0], with_dim(parts[0].shape, axis, sum(part.shape[axis] for part in parts)))


define("concat", _concat_type, evaluate=lambda *parts, axis: np.concatenate(parts, axis), moves_data=True)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    b, axis = parts[0].builder, normal_axis(axis, parts[0].rank)
    common = with_dim(parts[0].shape, axis, 0)
    for part in parts[1:]:
        if part.rank != len(common):
            raise InvalidError(f"cannot join shapes {list(parts[0].shape)} and {list(part.shape)}")
        pairs = zip(common, with_dim(part.shape, axis, 0), strict=True)
        common = tuple(b.unify(*pair, "cannot join shapes {} and {}", parts[0].shape, part.shape) for pair in pairs)
    parts = [_relabelled(part, with_dim(common, axis, part.shape[axis])) for part in parts]
    filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    return filled[0] if len(filled) == 1 else b.emit("concat", *filled, axis=axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([expand_dims(part, axis) for part in parts], axis)


def _pad_type(x: TensorType, value: TensorType, padding: Sequence[tuple[Dim, Dim]]) -> TensorType:
    return _retyped(x, tuple(low + dim + high for dim, (low, high) in zip(x.shape, padding, strict=True)))


def _pad(x: Array, value: Array, padding: Sequence[tuple[int, int]]) -> Array:
    padded = np.full([low + dim + high for dim, (low, high) in zip(x.shape, padding, strict=True)], value, x.dtype)
    padded[tuple(slice(low, low + dim) for dim, (low, _) in zip(x.shape, padding, strict=True))] = x
    return padded


define("pad", _pad_type, evaluate=_pad, moves_data=True)


def pad(x: Tensor, padding: Iterable[Sequence[Dim]], value: Operand | None = None) -> Tensor:
    """`padding` has a (low, high) pair for each axis, none negative."""
    b, padding = x.builder, tuple((low, high) for low, high in padding)
    if all(pair == (0, 0) for pair in padding):
        return x
    return b.emit("pad", x, b.zeros((), x.dtype) if value is None else b.tensor(value, x.dtype), padding=padding)


def pad_along(x: Tensor, axis: int, low: Dim, high: Dim, value: Operand | None = None) -> Tensor:
    axis = normal_axis(axis, x.rank)
    return pad(x, [(low, high) if index == axis else (0, 0) for index in range(x.rank)], value)


def dilate(x: Tensor, axis: int, factor: int) -> Tensor:
    """Put `factor - 1` zeros after each element along `axis`."""
    spread = pad_along(expand_dims(x, axis + 1), axis + 1, 0, factor - 1)
    return reshape(spread, with_dim(x.shape, axis, x.shape[axis] * factor))
