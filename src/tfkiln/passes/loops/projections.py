"""Lifts a recurrent layer's input projection out of its loop, where it becomes one large product."""

import itertools

import numpy as np

from tfkiln import core
from tfkiln.analysis import regrouping
from tfkiln.analysis.loops import CountedLoop, counted_loop, is_defined_outside
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op, Value
from tfkiln.rewrite.patterns import node, var
from tfkiln.rewrite.rules import Rules

rules = Rules()

_ROW = node("reshape", node("dynamic_slice", var("sequence"), var("index"), axes=(0,), sizes=(1,)))


def _sequence_behind(row: Value, op: Op) -> tuple[CountedLoop, Value, Value] | None:
    """The loop, the sequence and the index, if `row` is `sequence[index]` in a loop that visits all of it."""
    read, holder = _ROW.match(row), op.block.op
    loop = counted_loop(holder) if read and holder else None
    if read is None or loop is None:
        return None
    sequence, index = read["sequence"], read["index"]
    if sequence.type.shape[1:] != row.type.shape or not is_defined_outside(sequence, loop.loop):
        return None
    return (loop, sequence, index) if sequence.type.shape[0] in loop.known_limits and not loop.may_end_early else None


def _row_of(b: Builder, sequence: Tensor, index: Value) -> Tensor:
    return core.reshape(core.dynamic_slice(b.wrap(sequence.value), [b.wrap(index)], [1]), sequence.shape[1:])


@rules.on("matmul")
def lift_projection(b: Builder, op: Op) -> Tensor | None:
    """xs[i] @ w -> (xs @ w)[i], with one large product before the loop"""
    row, weights = op.operands
    found = _sequence_behind(row, op)
    if not found or op.attrs["transpose_x"] or len(weights.type.shape) != 2:
        return None
    loop, sequence, index = found
    if not is_defined_outside(weights, loop.loop):
        return None
    outside = Builder(b.function, loop.loop)
    outside.location = op.location
    return _row_of(b, outside.emit("matmul", outside.wrap(sequence), outside.wrap(weights), **op.attrs), index)


@rules.on("add")
def lift_bias(b: Builder, op: Op) -> Tensor | None:
    """(xs @ w)[i] + y + c -> (xs @ w + c)[i] + y, where y may be absent"""
    total, bias = op.operands
    if bias.constant is None or np.ndim(bias.constant) > 1 or total.type != op.result.type or not total.sole_user:
        return None
    inner = total.producer("core.add")
    for row, rest in itertools.permutations(inner.operands) if inner else [(total, None)]:
        found = _sequence_behind(row, op) if row.sole_user and row.type == total.type else None
        projection = found and found[1].sole_user and found[1].producer("core.matmul")
        if not found or not projection:
            continue
        if rest is None or regrouping.may_move_terms(projection.operands[1], op.result, bias.constant):
            loop, sequence, index = found
            outside = Builder(b.function, loop.loop)
            outside.location = op.location
            biased = _row_of(b, outside.wrap(sequence) + bias.constant, index)
            return biased if rest is None else biased + b.wrap(rest)
    return None
