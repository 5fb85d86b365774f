"""Folds what surrounds a convolution or a matrix product into it: padding, batch norm, scales and biases."""

import itertools
import math

import numpy as np

from tfkiln.analysis import regrouping
from tfkiln.core import Builder, Tensor
from tfkiln.core.activations import ACTIVATIONS
from tfkiln.ir import Array, Op, Value
from tfkiln.ir.dims import symbols_of
from tfkiln.ir.dtypes import F32, F64
from tfkiln.passes.simplify.layout_rules import reshaped
from tfkiln.rewrite.rules import Rules

rules = Rules()

_LINEAR = ("core.conv", "core.matmul")
_LARGEST_RESCALED = 1 << 24
"""Rescaling copies the weights, which a very large layer is spared."""


def _per_channel(value: Value, of: Value) -> Array | None:
    """A finite constant that varies along the last axis of `of` at most, as a scalar or a vector."""
    array = value.constant
    if array is None or of.type.dtype not in (F32, F64) or array.ndim > len(of.type.shape):
        return None
    if array.size != 1 and not array.size == array.shape[-1] == of.type.shape[-1]:
        return None
    return array.reshape(() if array.size == 1 else -1) if np.isfinite(array).all() else None


def _layer(value: Value) -> tuple[Op, Array | None] | None:
    """The product and the bias of `product + bias`, or of a bare product, where nothing else uses either."""
    bias, addition = None, value.producer("core.add")
    if addition and value.sole_user and (bias := _per_channel(addition.operands[1], addition.operands[0])) is not None:
        value = addition.operands[0]
    product = value.producer(*_LINEAR)
    return (product, bias) if product and value.sole_user and product.operands[1].constant is not None else None


def _can_rescale(weights: Value, scale: Array, result: Value) -> bool:
    array = weights.constant
    return array is not None and array.size <= _LARGEST_RESCALED and regrouping.may_fold_scale(array, scale, result)


@rules.on("mul", "div")
def fold_scale(b: Builder, op: Op) -> Tensor | None:
    """(x @ w + c) * s -> x @ (w * s) + c * s"""
    layer, scale = _layer(op.operands[0]), _per_channel(op.operands[1], op.operands[0])
    if layer is None or scale is None or (op.kind == "div" and np.any(np.abs(scale) < 1e-20)):
        return None
    product, bias = layer
    x, weights = b.operands(product)
    by_column = scale[..., None] if product.attrs.get("transpose_y") else scale
    if not _can_rescale(weights.value, 1 / by_column if op.kind == "div" else by_column, op.result):
        return None
    if bias is not None and not regrouping.may_move_terms(weights.value, op.result, bias):
        return None
    apply = np.divide if op.kind == "div" else np.multiply
    b.location = product.location
    result = b.emit(product.kind, x, b.constant(apply(np.asarray(weights.constant), by_column)), **product.attrs)
    return result if bias is None else result + apply(bias, scale)


@rules.on("conv", "matmul")
def fold_input_scale(b: Builder, op: Op) -> Tensor | None:
    """(x * s) @ w -> x @ (w * s), for a scalar"""
    scaling, weights = op.operands[0].producer("core.mul"), op.operands[1]
    if scaling is None or not scaling.result.sole_user or not weights.sole_user:
        return None
    scale = _per_channel(scaling.operands[1], scaling.operands[0])
    if scale is None or scale.ndim or not _can_rescale(weights, scale, op.result):
        return None
    return b.emit(op.kind, b.wrap(scaling.operands[0]), b.constant(np.asarray(weights.constant) * scale), **op.attrs)


@rules.on("add")
def merge_biases(b: Builder, op: Op) -> Tensor | None:
    """x @ w + c + d -> x @ w + (c + d), with the bias as a vector"""
    layer, more = _layer(op.operands[0]), _per_channel(op.operands[1], op.operands[0])
    if layer is None or more is None:
        return None
    product, bias = layer
    if bias is None:
        return b.wrap(product.result) + more if len(op.operands[1].type.shape) > 1 else None
    if not regrouping.may_move_terms(product.operands[1], op.result, bias, more):
        return None
    return b.wrap(product.result) + (bias + more)


@rules.on("conv")
def absorb_padding(b: Builder, op: Op) -> Tensor | None:
    """conv(pad(x, 0)) -> conv(x) with more padding"""
    pad = op.operands[0].producer("core.pad")
    if pad is None or b.wrap(pad.operands[1]).splat != 0:
        return None
    batch, *spatial, channels = pad.attrs["padding"]
    # With open sizes, the result's would come out spelt in another way.
    if batch != (0, 0) or channels != (0, 0) or symbols_of(pad.result.type.shape[1:]):
        return None
    padding = tuple((a + c, d + e) for (a, d), (c, e) in zip(spatial, op.attrs["padding"], strict=True))
    return b.emit("conv", b.wrap(pad.operands[0]), b.wrap(op.operands[1]), **op.attrs | {"padding": padding})


@rules.on("matmul", "normalize", "add", "mul", "max", *ACTIVATIONS)
def work_on_rows_before_merging_them(b: Builder, op: Op) -> Tensor | None:
    """reshape(x, [-1, k]) @ w -> reshape(x @ w), so that the reshape meets the one that undoes it"""
    flat, (x, *others) = op.operands[0].producer("core.reshape"), b.operands(op)
    if flat is None or op.attrs.get("transpose_x"):
        return None
    source = b.wrap(flat.operands[0])
    if not 2 <= x.rank < source.rank or source.shape[-1] != x.shape[-1] or x.shape == source.shape[1:]:
        return None
    if x.shape[-1] == 0:  # Nothing then ties the number of rows to that of `source`.
        return None
    if any(other.constant is None or other.rank > (2 if op.kind == "matmul" else 1) for other in others):
        return None
    return reshaped(b.emit(op.kind, source, *others, **op.attrs), op.result.type.shape)


@rules.on("add", "mul", "div", "max", "min", *ACTIVATIONS)
def finish_layer_before_reshaping(b: Builder, op: Op) -> Tensor | None:
    """reshape(x @ w) + c -> reshape(x @ w + c), so that a bias and an activation stay with their layer"""
    reshape = op.operands[0].producer("core.reshape")
    if reshape is None or not reshape.result.sole_user or reshape.result.type != op.result.type:
        return None
    source = b.wrap(reshape.operands[0])
    if not source.value.sole_user or not _follows_product(source.value):
        return None
    others = [_regrouped(operand, op.result, source) for operand in op.operands[1:]]
    if any(other is None for other in others):
        return None
    return reshaped(b.emit(op.kind, source, *map(b.constant, others), **op.attrs), op.result.type.shape)


def _follows_product(value: Value) -> bool:
    for _ in range(4):
        step = value.producer("core.add", "core.mul", "core.max", "core.clamp")
        if step and all(operand.constant is not None for operand in step.operands[1:]):
            value = step.operands[0]
    return value.producer(*_LINEAR) is not None


def _regrouped(operand: Value, wide: Value, source: Tensor) -> Array | None:
    """A constant that broadcasts against `wide`, as one along the last axis of `source`, of which that is a reshape."""
    array = operand.constant
    if array is None:
        return None
    if array.size == 1:
        return array.reshape(())
    trailing = tuple(itertools.dropwhile(lambda dim: dim == 1, array.shape))
    fits = wide.type.shape[-len(trailing) :] == trailing and math.prod(trailing) == source.shape[-1]
    return array.reshape(-1) if fits else None
