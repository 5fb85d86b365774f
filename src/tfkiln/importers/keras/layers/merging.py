"""Layers that merge several tensors. Until Keras 3.4 a step was masked if any input masked it, and now if all do."""

from functools import partial, reduce
from string import ascii_lowercase, ascii_uppercase

from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, defines
from tfkiln.importers.keras.graph import Tensor, op
from tfkiln.importers.keras.nests import leaves
from tfkiln.ir.dtypes import BOOL

_OPS = {"Add": "AddV2", "Average": "AddV2", "Subtract": "Sub", "Multiply": "Mul", "Maximum": "Maximum"}
_OPS |= {"Minimum": "Minimum"}
_SKIPS_MASKED_SINCE = (3, 4)


def _alike(xs: list[Tensor] | Tensor) -> list[Tensor]:
    """Keras 3 lets integers meet floats."""
    return [x.astype(ops.common_dtype(*leaves(xs))) for x in leaves(xs)]


@defines(*_OPS)
def merge(call: Call, inputs: list[Tensor] | Tensor) -> Tensor:
    inputs, kind = _alike(inputs), call.layer.kind
    xs = [ops.with_rank(x, max(x.rank for x in inputs), at=1) for x in inputs]
    masks = [x.mask.astype(BOOL) for x in inputs if x.mask]
    skips_masked = call.version >= _SKIPS_MASKED_SINCE
    if skips_masked:
        mask = reduce(Tensor.__or__, masks) if len(masks) == len(inputs) else None
    else:
        mask = reduce(Tensor.__and__, masks) if masks else None
    if skips_masked and kind == "Multiply":
        y = reduce(Tensor.__mul__, [_where_unmasked(x, 1) for x in xs])
        y = _where_unmasked(y.with_mask(mask), 0) if all(x.mask for x in xs) else y
    elif skips_masked and kind in ("Maximum", "Minimum"):
        y = reduce(partial(_extreme_of_unmasked, kind), xs)
    else:
        y = reduce(partial(op, _OPS[kind]), xs)
    return (y.astype(y.dtype if y.dtype.is_float else call.dtype) / len(xs) if kind == "Average" else y).with_mask(mask)


def _where_unmasked(x: Tensor, otherwise: Tensor | float) -> Tensor:
    return ops.where(ops.expand_dims(x.mask, -1), x, otherwise) if x.mask else x


def _extreme_of_unmasked(kind: str, x: Tensor, y: Tensor) -> Tensor:
    other = _where_unmasked(y, x)
    return op(kind, _where_unmasked(x, other), other).with_mask(x.mask and y.mask and x.mask | y.mask)


@defines("Concatenate")
def concatenate(call: Call, inputs: list[Tensor] | Tensor, *, axis: int) -> Tensor:
    xs = _alike(inputs)
    y = ops.concat(xs, axis)
    if not any(x.mask for x in xs):
        return y
    masks = [x.mask.astype(BOOL) if x.mask else ops.full(x, x.sizes[:-1], True, BOOL) for x in xs]
    if ops.normal_axis(axis, y.rank) < y.rank - 1:
        return y.with_mask(ops.concat(masks, axis % y.rank))
    return y.with_mask(reduce(Tensor.__or__ if call.version >= _SKIPS_MASKED_SINCE else Tensor.__and__, masks))


@defines("Dot")
def dot(call: Call, inputs: list[Tensor], *, axes: ops.Ints, normalize: bool) -> Tensor:
    left, right = inputs
    left_axis, right_axis = map(ops.normal_axis, ops.per_axis(axes, 2), (left.rank, right.rank))
    if normalize:
        least = ops.EPSILON**2 if call.is_keras_3 else 1e-12
        left, right = ops.l2_normalize(left, left_axis, least), ops.l2_normalize(right, right_axis, least)
    ours, theirs = ascii_lowercase[1 : left.rank - 1], ascii_uppercase[: right.rank - 2]
    left, right = ops.move_axis(left, left_axis, -1), ops.move_axis(right, right_axis, 1)
    y = ops.einsum(f"a{ours}z,az{theirs}->a{ours}{theirs}", left, right)
    return ops.with_rank(y, 2, at=1)
