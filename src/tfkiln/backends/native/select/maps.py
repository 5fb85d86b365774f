"""Elementwise ops that a layer's kernel takes in, as a function that is written for them (`kernels/map.h`)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tfkiln.backends.native.schedule.nests import Node
from tfkiln.backends.native.select.calls import Expression, Pointer, Reading, Struct, struct, structs
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.views import View, broadcast_view, view_of
from tfkiln.core import Builder
from tfkiln.core.activations import ACTIVATIONS
from tfkiln.ir import Array, Block, Dim, Function, Op, Region, Shape, TensorType, Value
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, F32
from tfkiln.passes.legalise import legalise

MOST_OPERANDS, MOST_OPS = 8, 48
_ARITHMETIC = {"add", "sub", "mul", "div", "max", "min", "neg", "abs", "floor", "ceil", "round", "sqrt", "rsqrt"}
_FUNCTIONS = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "logistic", "erf", "gelu", "swish"}
_LOGIC = {"less", "less_equal", "equal", "not_equal", "and", "or", "not", "select", "cast"}
_ON_VECTORS = _ARITHMETIC | _FUNCTIONS | _LOGIC


@dataclass(frozen=True)
class Operand:
    """`kiln_operand`: a value as a matrix, which may be broadcast along its rows or its columns."""

    start: Pointer
    row: Dim
    step: Dim = 1
    """From one column to the next."""
    repeat: Dim | None = None
    period: Dim | None = None
    columns: Dim | None = None

    @property
    def is_plain(self) -> bool:
        return self == Operand(self.start, self.row)

    @property
    def reading(self) -> Reading:
        return Reading(self.repeat is not None, self.period is not None, self.step == 0, self.columns is not None)

    def describe_matrix(self) -> Struct:
        return struct(values=self.start, row=self.row)

    def describe(self, is_linked: bool) -> Struct:
        matrix = struct(row=0) if is_linked else self.describe_matrix()
        return struct(matrix=matrix, repeat=self.repeat, period=self.period, columns=self.columns)


def matrix_of(value: Value, rows: Dim, columns: Dim) -> Operand:
    """`value` as rows of consecutive elements: in place if it is such a view, and else once it has been stored."""
    view = view_of(value)
    strides = view.strides([rows, columns])
    if strides is None or 1 not in (strides[1], columns):
        return Operand(Pointer(value), columns)
    return Operand(view.start, columns if rows == 1 else strides[0])


def per_column(value: Value, shape: Shape, columns: Dim) -> Array | None:
    """A constant that broadcasts to the same row for every row of `shape`, seen as a matrix: that row."""
    array = value.constant
    if array is None or not isinstance(columns, int):
        return None
    for axis in reversed(range(len(shape) + 1)):
        inner = [dim for dim in shape[axis:] if isinstance(dim, int)]
        outer_rank = max(0, array.ndim - len(inner))
        if product(shape[axis:]) == columns and math.prod(array.shape[:outer_rank]) == 1:
            return np.broadcast_to(array.reshape(array.shape[outer_rank:]), inner).reshape(columns)
    return None


def operand_of(plan: Plan, value: Value, shape: Shape, columns: Dim) -> Operand | None:
    """`value`, broadcast to `shape`, as a matrix with so many columns. None if a map cannot read it."""
    if value.type.dtype != F32:
        return None
    pad = value.producer("core.pad")
    if pad and value.type.shape == shape and shape[-1] == columns and _only_appends_zero_columns(pad):
        *outer, width = pad.operands[0].type.shape
        inner = matrix_of(pad.operands[0], product(outer), width)
        return Operand(inner.start, inner.row, columns=width)
    for view in (view_of(value), View.whole(value)):
        spread = broadcast_view(view, value.type.shape, shape)
        if spread and (found := _as_operand(spread, columns)):
            return found
    row = per_column(value, shape, columns)
    return None if row is None else Operand(Pointer(plan.constant(np.ascontiguousarray(row))), 0)


def _only_appends_zero_columns(pad: Op) -> bool:
    *outer, (low, _) = pad.attrs["padding"]
    fill = pad.operands[1].constant
    return fill is not None and not any(fill.tobytes()) and low == 0 and all(pair == (0, 0) for pair in outer)


def _as_operand(view: View, columns: Dim) -> Operand | None:
    runs, step = list(view.runs), product([])
    if columns != 1:
        if not runs:
            return None
        size, step = runs.pop()
        if step not in (0, 1) or size // columns * columns != size:
            return None
        if size != columns:
            runs.append((size // columns, step * columns))
    repeat = runs.pop()[0] if len(runs) > 1 and runs[-1][1] == 0 else None
    period = None
    if len(runs) == 2 and runs[0][1] == 0:
        runs, period = runs[1:], runs[1][0]
    if len(runs) > 1:
        return None
    return Operand(view.start, runs[0][1] if runs else columns, step, repeat, period)


def is_mappable(op: Op) -> bool:
    values = (*op.operands, *op.results)
    is_known = op.name.startswith("core.") and (op.kind in _ON_VECTORS or op.kind in ACTIVATIONS)
    return is_known and all(value.type.dtype in (F32, BOOL) for value in values)


def is_literal(value: Value) -> bool:
    return value.constant is not None and value.constant.size == 1


@dataclass(frozen=True)
class Map:
    """`kiln_map`."""

    expression: Expression
    operands: tuple[Operand, ...]

    @staticmethod
    def of(ops: Sequence[Op], own: Value | None, read: Mapping[tuple[Op, Value], Operand]) -> Map:
        """Of `ops`, which are in order. They start from `own`, and from what they `read` of other values."""
        operands = tuple(dict.fromkeys(read[op, x] for op in ops for x in op.operands if (op, x) in read))
        body = Function("map", Region(Block([TensorType(F32, ())] * (len(operands) + 1))))
        b = Builder(body)
        *loaded, first = map(b.wrap, body.arguments)
        made = {} if own is None else {own: first}
        for op in ops:
            inputs = [
                made[x]
                if x in made
                else loaded[operands.index(read[op, x])]
                if (op, x) in read
                else b.constant(np.asarray(x.constant).reshape(()))
                for x in op.operands
            ]
            made[op.result] = inputs[0] if op.kind == "reshape" else b.emit(op.kind, *inputs, **op.attrs)
        body.body.insert(Op("func.return", [made[ops[-1].result].value]))
        legalise(body, lambda op: op.kind in _ON_VECTORS)
        return Map(Expression(_nodes_of(body), tuple(operand.reading for operand in operands)), operands)

    @property
    def cycles(self) -> float:
        """For 16 elements."""
        return 2 + sum(16 if node.kind in _FUNCTIONS else 1 for node in self.expression.nodes if node.operands)

    def describe(self, linked: set[int]) -> Struct:
        operands = [operand.describe(at in linked) for at, operand in enumerate(self.operands)]
        listed = structs("kiln_operand", operands) if operands else None
        return struct(function=self.expression, operands=listed, operand_count=len(operands))


def _nodes_of(body: Function) -> tuple[Node, ...]:
    """The last is the result. A load's detail is the number of its operand, or None for the map's own input."""
    nodes: list[Node] = []
    numbers: dict[Value, int] = {}

    def number_of(value: Value) -> int:
        if value not in numbers:
            node = partial(Node, dtype=value.type.dtype)
            if value.op is None:
                made = node("load", detail=None if value is body.arguments[-1] else value.index)
            elif value.constant is not None:
                made = node("literal", detail=value.constant.tobytes())
            else:
                kind = "gelu_tanh" if value.op.attrs.get("approximate") else value.op.kind
                made = node(kind, operands=tuple(map(number_of, value.op.operands)))
            numbers[value] = len(nodes)
            nodes.append(made)
        return numbers[value]

    number_of(body.results[0])
    return tuple(nodes)
