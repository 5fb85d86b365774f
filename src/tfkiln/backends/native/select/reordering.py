"""Moves a pointwise layer to where it has the fewest rows: before rows are repeated, and after they are averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tfkiln import core
from tfkiln.analysis import regrouping
from tfkiln.backends.native.select.windows import usual
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Array, Dim, Op, Value
from tfkiln.ir.dims import product, symbols_of
from tfkiln.ir.dtypes import F32, I64
from tfkiln.rewrite.rules import Rules

rules = Rules()

_FEWEST_WEIGHTS = 256
"""With fewer, a product costs no more than moving its rows does."""


def _pointwise_weights(op: Op) -> Array | None:
    """The matrix of a product or a convolution that treats each row by itself, if it is constant."""
    weights, attrs = op.operands[1].constant, op.attrs
    if weights is None or op.result.type.dtype != F32 or weights.size < _FEWEST_WEIGHTS:
        return None
    if op.kind == "matmul":
        return None if attrs["transpose_x"] or weights.ndim > 2 else weights.T if attrs["transpose_y"] else weights
    is_plain = attrs["groups"] == 1 and set(attrs["strides"]) == {1} and set(attrs["padding"]) == {(0, 0)}
    return weights.reshape(weights.shape[-2:]) if is_plain and set(weights.shape[:-2]) == {1} else None


def _times(x: Tensor, weights: Array) -> Tensor:
    return core.matmul(x, x.builder.emit("constant", value=weights))


def _rows(value: Value) -> Dim:
    return product(value.type.shape[:-1])


@dataclass(frozen=True)
class _Repetition:
    """`steps` make a value's rows from those of `source`, by repeating them or by blending them."""

    source: Value
    steps: Sequence[Op]

    @staticmethod
    def behind(value: Value, may_blend: bool) -> "_Repetition | None":
        steps, source = list[Op](), value
        while source.sole_user and (op := source.op) and _moves_whole_rows(op, may_blend):
            steps.insert(0, op)
            source = op.operands[0]
        # A constant table is multiplied in every call unless it is folded, which only a small one is.
        if not steps or (source.constant is not None and source.constant.size > 2**14):
            return None
        found = _Repetition(source, steps)
        return found if not found.is_decided or 2 * usual(_rows(source)) <= usual(_rows(value)) else None

    @property
    def is_decided(self) -> bool:
        """Whether it is known before the call that there are more rows after than before."""
        before, after = _rows(self.source), _rows(self.steps[-1].result)
        return symbols_of([before]) == symbols_of([after]) or not any(op.kind == "gather" for op in self.steps)

    def applied_to(self, x: Tensor) -> Tensor:
        b = x.builder
        for op in self.steps:
            shape = {"shape": (*op.result.type.shape[:-1], x.shape[-1])} if "shape" in op.attrs else {}
            x = b.emit(op.kind, x, *b.operands(op)[1:], **op.attrs | shape)
        return x


def _moves_whole_rows(op: Op, may_blend: bool) -> bool:
    if op.name not in ("core.reshape", "core.broadcast", "core.gather", "core.resize"):
        return False
    before, after = op.operands[0].type.shape, op.result.type.shape
    if min(len(before), len(after)) < 2 or before[-1] != after[-1]:
        return False
    if op.kind == "gather":
        return bool(op.attrs["axis"] < len(before) - 1)
    return op.kind != "resize" or op.attrs["method"] == "nearest" or may_blend


@rules.on("conv", "matmul")
def multiply_before_repeating(b: Builder, op: Op) -> Tensor | None:
    """concat(upsample(x), y) @ w -> upsample(x @ w1) + y @ w2, and the same for rows that are gathered"""
    weights, x = _pointwise_weights(op), op.operands[0]
    if weights is None or not x.sole_user:
        return None
    concat = x.producer("core.concat")
    parts = concat.operands if concat and concat.attrs["axis"] == len(x.type.shape) - 1 else (x,)
    if not any(_Repetition.behind(part, may_blend=True) for part in parts):
        return None
    may_regroup = regrouping.may_distribute(weights, op.result)
    repetitions = [_Repetition.behind(part, may_regroup) for part in parts]
    moved = [repetition for repetition in repetitions if repetition]
    if not moved or (len(parts) > 1 and not may_regroup) or not all(isinstance(p.type.shape[-1], int) for p in parts):
        return None
    blocks = np.split(weights, np.cumsum([usual(part.type.shape[-1]) for part in parts[:-1]], dtype=int))
    terms = list(zip(parts, repetitions, blocks, strict=True))

    def reordered() -> list[Tensor]:
        products = [each.applied_to(_times(b.wrap(each.source), block)) for _, each, block in terms if each]
        if rest := [(b.wrap(part), block) for part, each, block in terms if not each]:
            products.append(_times(core.concat([part for part, _ in rest], -1), np.vstack([w for _, w in rest])))
        return [reduce(Tensor.__add__, products)]

    if all(repetition.is_decided for repetition in moved):
        return reordered()[0]

    def as_it_is() -> list[Tensor]:
        repeated = [each.applied_to(b.wrap(each.source)) if each else b.wrap(part) for part, each, _ in terms]
        return [_times(b.emit("stop_gradient", core.concat(repeated, -1)), weights)]  # So that it matches no more.

    fewer = b.tensor(2 * sum(_rows(each.source) for each in moved), I64) <= b.tensor(len(moved) * _rows(x), I64)
    chosen: Tensor = core.branch(fewer, reordered, as_it_is)[0]
    return chosen


@rules.on("avg_pool")
def average_before_multiplying(b: Builder, op: Op) -> Tensor | None:
    """avg_pool(x @ w + c) -> avg_pool(x) @ w + c"""
    value, bias = op.operands[0], None
    if (addition := value.producer("core.add")) and value.sole_user:
        value, bias = addition.operands[0], addition.operands[1].constant
        if bias is None or bias.ndim > 1 or value.type != addition.result.type:
            return None
    layer = value.producer("core.conv", "core.matmul") if value.sole_user else None
    weights = _pointwise_weights(layer) if layer else None
    if layer is None or weights is None or 2 * usual(_rows(op.result)) > usual(_rows(value)):
        return None
    if not regrouping.may_distribute(weights, op.result):
        return None
    if bias is not None and not regrouping.may_move_terms(weights, op.result, bias):
        return None
    b.location = layer.location
    y = _times(b.emit("avg_pool", b.wrap(layer.operands[0]), **op.attrs), weights)
    return y if bias is None else y + bias


@rules.on("conv")
def repeat_channels_for_a_multiplier(b: Builder, op: Op) -> Tensor | None:
    """A depthwise convolution with a few outputs for each channel fills its vectors once the channels are repeated."""
    (x, kernel), groups = b.operands(op), op.attrs["groups"]
    outputs = kernel.shape[-1]
    if x.dtype != F32 or kernel.shape[-2] != 1 or not isinstance(outputs, int) or not 1 < outputs // groups < 8:
        return None
    repeated = core.reshape(core.broadcast_to(x[..., None], (*x.shape, outputs // groups)), (*x.shape[:-1], outputs))
    return b.emit("conv", repeated, kernel, **op.attrs | {"groups": outputs})
