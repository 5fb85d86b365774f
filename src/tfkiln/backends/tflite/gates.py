"""Reads a gate of a recurrent cell as `x @ w + h @ u + b`, however the model spells that."""

from dataclasses import dataclass

import numpy as np

from tfkiln.analysis.loops import CountedLoop
from tfkiln.ir import Array, Op, Value

_DEEPEST = 8


@dataclass(frozen=True)
class Affine:
    """`weights` are (outputs, inputs). A tensor from outside the loop stands for this iteration's row of it."""

    weights: dict[Value, Array]
    bias: Array


def unshaped(value: Value) -> Value:
    return op.operands[0] if (op := value.producer("core.reshape")) else value


def affine(counted: CountedLoop, value: Value, depth: int = 0) -> Affine | None:
    op = (_row_source(counted, value) or value).op
    if op is None or depth > _DEEPEST or not isinstance(value.type.shape[-1], int):
        return None
    if op.name == "core.matmul":
        return _product(counted, op)
    if op.name == "core.add":
        first, second = (_term(counted, operand, op, depth + 1) for operand in op.operands)
        if first and second and not first.weights.keys() & second.weights.keys():
            return Affine(first.weights | second.weights, first.bias + second.bias)
    if op.name == "core.slice" and (columns := _columns(op)) and (whole := affine(counted, op.operands[0], depth + 1)):
        return Affine({x: weights[columns] for x, weights in whole.weights.items()}, whole.bias[columns])
    return None


def _term(counted: CountedLoop, value: Value, total: Op, depth: int) -> Affine | None:
    if (bias := value.constant) is not None and bias.size in (1, *bias.shape[-1:]):
        return Affine({}, np.resize(bias, np.array(total.result.type.shape[-1:])))
    return affine(counted, value, depth) if value.type == total.result.type else None


def _columns(cut: Op) -> slice | None:
    (*_, start), (*others, size) = cut.attrs["starts"], cut.attrs["sizes"]
    is_plain = set(cut.attrs["strides"]) == {1} and tuple(others) == cut.operands[0].type.shape[:-1]
    return slice(start, start + size) if is_plain and isinstance(start, int) else None


def _product(counted: CountedLoop, op: Op) -> Affine | None:
    x, matrix = op.operands[0], op.operands[1].constant
    if op.attrs["transpose_x"] or matrix is None or matrix.ndim != 2:
        return None
    matrix, joined = matrix if op.attrs["transpose_y"] else matrix.T, x.producer("core.concat")
    is_joined_here = joined and joined.block is counted.loop.blocks[1] and joined.attrs["axis"] == 1
    parts = joined.operands if joined and is_joined_here else (x,)
    sources, widths = [_row_source(counted, part) or part for part in parts], [part.type.shape[-1] for part in parts]
    if len(set(sources)) < len(parts) or not all(isinstance(width, int) for width in widths):
        return None
    pieces = np.split(matrix, np.cumsum(np.array(widths))[:-1], axis=1)
    return Affine(dict(zip(sources, pieces, strict=True)), np.zeros(len(matrix), matrix.dtype))


def _row_source(counted: CountedLoop, value: Value) -> Value | None:
    """The tensor that `value` is a row of, if the loop goes through all its rows in order."""
    read = unshaped(value).producer("core.dynamic_slice")
    if read is None or (read.attrs["axes"], read.attrs["sizes"]) != ((0,), (1,)):
        return None
    rows, index = read.operands
    is_whole = counted.start == 0 and counted.trips == rows.type.shape[0] and rows.type.shape[1:] == value.type.shape
    return rows if is_whole and counted.affine(index) == (1, 0) and rows.block is not counted.loop.blocks[1] else None
