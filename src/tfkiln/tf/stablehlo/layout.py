"""Constants, and the ops that rearrange elements in ways that sizes alone decide."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.core.folding import is_tracked
from tfkiln.errors import InvalidError
from tfkiln.ir import Dim, Op, Shape
from tfkiln.ir.dtypes import I32
from tfkiln.tf.lowerings.operands import fixed
from tfkiln.tf.lowerings.xla_ops import padded
from tfkiln.tf.stablehlo.lowering import Broadcast, Lazy, Walk, rule


def dense_attribute(op: Op, name: str, shape: Sequence[int]) -> np.ndarray:
    """Zeros if it is absent."""
    elements = np.asarray(op.attrs.get(name, 0))
    return (
        elements.reshape(shape) if elements.size == math.prod(shape) else np.broadcast_to(elements.reshape(()), shape)
    )


@rule("constant")
def constant(walk: Walk, op: Op) -> Lazy:
    type = op.result.type
    elements = dense_attribute(op, "value", list(map(fixed, type.shape)))
    if type.shape and op.attrs["value"].size == 1 and not is_tracked(type):
        return Broadcast(walk.b.constant(elements.flat[0], type.dtype), type.shape)
    return walk.b.constant(elements, type.dtype)


@rule("get_dimension_size", lazy=True)
def size(walk: Walk, op: Op, x: Lazy) -> Tensor:
    return walk.b.from_dims(x.shape[op.attrs["dimension"]])


def _result_shape(walk: Walk, op: Op, has_sizes: bool) -> Shape:
    """The dynamic form of an op takes the shape as its last operand."""
    return walk.shape(walk[op.operands[-1]], op.result) if has_sizes else op.result.type.shape


@rule("iota", "dynamic_iota")
def iota(walk: Walk, op: Op, *sizes: Tensor) -> Lazy:
    shape, axis = _result_shape(walk, op, bool(sizes)), op.attrs["iota_dimension"]
    steps = walk.b.iota(shape[axis], I32).astype(op.result.type.dtype)
    return _spread(steps, [axis], shape)


@rule("broadcast_in_dim", "dynamic_broadcast_in_dim", lazy=True)
def broadcast(walk: Walk, op: Op, x: Lazy, *sizes: Lazy) -> Lazy:
    source, axes = x.source if isinstance(x, Broadcast) else x, op.attrs["broadcast_dimensions"]
    return _spread(source, axes[len(axes) - source.rank :], _result_shape(walk, op, bool(sizes)))


def _spread(x: Tensor, axes: Sequence[int], shape: Shape) -> Lazy:
    """`axes` says where in `shape` each axis of `x` goes."""
    x = core.transpose(x, sorted(range(x.rank), key=axes.__getitem__))
    sizes = dict(zip(sorted(axes), x.shape, strict=True))
    if any(size not in (1, shape[axis]) for axis, size in sizes.items()):  # Only the call can tell if it is 1.
        return core.broadcast_to(core.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)
    first = min((axis for axis, size in sizes.items() if size != 1), default=len(shape))
    x = core.reshape(x, [sizes.get(axis, 1) for axis in range(first, len(shape))])
    return x if x.shape == shape else Broadcast(x, shape)


@rule("reshape", "dynamic_reshape", lazy=True)
def reshape(walk: Walk, op: Op, x: Lazy, *sizes: Lazy) -> Lazy:
    shape = _result_shape(walk, op, bool(sizes))
    if isinstance(x, Broadcast) and x.source.rank == 0:
        return _spread(x.source, [], shape)
    return core.reshape(walk[op.operands[0]], shape)


@rule("transpose")
def transpose(walk: Walk, op: Op, x: Tensor) -> Tensor:
    return core.transpose(x, op.attrs["permutation"])


@rule("reverse")
def reverse(walk: Walk, op: Op, x: Tensor) -> Tensor:
    return core.reverse(x, op.attrs["dimensions"])


@rule("concatenate")
def concatenate(walk: Walk, op: Op, *parts: Tensor) -> Tensor:
    return core.concat(parts, op.attrs["dimension"])


def sliced(x: Tensor, starts: Sequence[Dim], limits: Sequence[Dim], strides: Sequence[Dim]) -> Tensor:
    for axis, (start, limit, stride) in enumerate(zip(starts, limits, map(fixed, strides), strict=True)):
        if stride < 1:
            raise InvalidError(f"a slice cannot have a stride of {stride}")
        for low, high in pairwise((0, start, limit, x.shape[axis])):
            x.builder.require(low, "<=", high, "cannot slice from {} to {} of shape {}", start, limit, x.shape)
    return x[tuple(map(slice, starts, limits, strides))]


@rule("slice")
def static_slice(walk: Walk, op: Op, x: Tensor) -> Tensor:
    return sliced(x, op.attrs["start_indices"], op.attrs["limit_indices"], op.attrs["strides"])


@rule("pad")
def pad(walk: Walk, op: Op, x: Tensor, value: Tensor) -> Tensor:
    return padded(x, value, *(op.attrs[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding")))


@rule("dynamic_pad")
def dynamic_pad(walk: Walk, op: Op, x: Tensor, value: Tensor, *amounts: Tensor) -> Tensor:
    return padded(x, value, *map(walk.integers, amounts))
