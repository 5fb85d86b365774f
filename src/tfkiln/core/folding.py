"""What is known of a value at compile time: all of it, or for a small integer tensor, some entries as dimensions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfkiln.core.definitions import Definition
from tfkiln.ir import Array, Dim, DType, TensorType, Value
from tfkiln.ir.attributes import symbolic_parts
from tfkiln.ir.dims import is_near_overflow
from tfkiln.ir.dtypes import BOOL, I32, I64

LARGEST_TRACKED = 64
LARGEST_FOLDED = 1 << 16
"""Folding may make a constant this large, or as large as its operands together."""
LARGEST_BROADCAST = 256


@dataclass(frozen=True)
class UnknownEntry:
    """Stands for the element of `value` at flat position `index`."""

    value: Value
    index: int


def is_tracked(type: TensorType) -> bool:
    return type.dtype in (I32, I64, BOOL) and type.is_static and _static_size(type) <= LARGEST_TRACKED


def has_unknown(entries: Array) -> bool:
    return any(isinstance(entry, UnknownEntry) for entry in entries.flat)


def objects(items: Any, shape: Any) -> Array:
    return np.asarray(items, object).reshape(shape)


def is_worth_folding(definition: Definition, operands: Sequence[Array], types: Sequence[TensorType]) -> bool:
    if definition.data_dependent:
        return True
    limit = LARGEST_BROADCAST if definition.kind == "broadcast" else LARGEST_FOLDED
    return sum(map(_static_size, types)) <= max(limit, len(types) * sum(operand.size for operand in operands))


def is_symbolic(attrs: dict[str, Any]) -> bool:
    return any(True for attribute in attrs.values() for _ in symbolic_parts(attribute))


class Entries:
    """Follows the entries of small integer tensors, so that Shape, StridedSlice, Pack, Reshape chains resolve."""

    def __init__(self) -> None:
        self._partly_known: dict[Value, Array] = {}

    def of(self, value: Value) -> Array:
        """An object array of dimensions and `UnknownEntry`s."""
        if (constant := value.constant) is not None:
            return constant.astype(object)
        if op := value.producer("core.dims"):
            return objects(op.attrs["values"], value.type.shape)
        if value in self._partly_known:
            return self._partly_known[value]
        return objects([UnknownEntry(value, index) for index in range(_static_size(value.type))], value.type.shape)

    def remember(self, value: Value, entries: Array) -> None:
        self._partly_known[value] = entries

    def through(
        self, definition: Definition, operands: Sequence[Value], attrs: dict[str, Any], type: TensorType
    ) -> Array | None:
        """The entries of an op's result, if anything can be said of them."""
        rule = definition.evaluate if definition.moves_data else definition.on_dims
        if rule is None or not is_tracked(type) or not all(is_tracked(operand.type) for operand in operands):
            return None
        entries = [self.of(operand) for operand in operands]
        if is_symbolic(attrs) or (not definition.moves_data and any(map(has_unknown, entries))):
            return None
        result = rule(*entries, **attrs)
        if result is None:
            return None
        result = objects(result, type.shape)
        is_arithmetic = not definition.moves_data and type.dtype != BOOL
        return None if is_arithmetic and any(_may_wrap(entry, type.dtype) for entry in result.flat) else result


def _may_wrap(entry: Dim, dtype: DType) -> bool:
    """Dimensions are exact, so arithmetic that may wrap around is left to the tensors."""
    return not dtype.lowest <= entry <= dtype.highest if isinstance(entry, int) else is_near_overflow(entry, dtype.bits)


def _static_size(type: TensorType) -> int:
    return math.prod(dim for dim in type.shape if isinstance(dim, int))
