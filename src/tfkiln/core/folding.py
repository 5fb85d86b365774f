"""What is known of a value at compile time: all of it, or for a small integer tensor, some entries as dimensions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfkiln.core import overflow
from tfkiln.core.definitions import Definition
from tfkiln.ir import Array, Dim, DType, TensorType, Value
from tfkiln.ir.attributes import symbolic_parts
from tfkiln.ir.dims import is_near_overflow
from tfkiln.ir.dtypes import BOOL, I32, I64

LARGEST_TRACKED = 64
LARGEST_FOLDED = 1 << 16
"""Folding may make a constant this large, or as large as its operands together."""
LARGEST_BROADCAST = 256
_MODULAR = ("add", "sub", "mul", "neg", "reduce")
"""These give the same bits whether their operands wrap around before them or their result does after."""


@dataclass(frozen=True)
class UnknownEntry:
    """Stands for the element of `value` at flat position `index`."""

    value: Value
    index: int
    expected: Dim | None = None
    """What it is unless the arithmetic that led to it has overflowed."""


@dataclass(frozen=True)
class _Computed:
    """An `UnknownEntry` of an op that has yet to be inserted."""

    expected: Dim | None = None


def is_tracked(type: TensorType) -> bool:
    return type.dtype in (I32, I64, BOOL) and type.is_static and _static_size(type) <= LARGEST_TRACKED


def has_unknown(entries: Array) -> bool:
    return any(isinstance(entry, UnknownEntry | _Computed) for entry in entries.flat)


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
    """Follows the entries of small integer tensors, so that Shape, StridedSlice, Pack, Reshape chains resolve.

    Arithmetic becomes a dimension only where that gives the tensor's value. Where it might overflow instead, the op is
    kept, and the dimension is what its result is expected to be.
    """

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._partly_known: dict[Value, Array] = {}
        self._int32_sizes: set[Dim] = set()

    def note_int32_sizes(self, dims: Iterable[Dim]) -> None:
        """These were measured from a tensor as int32, so they fit."""
        self._int32_sizes.update(dims)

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
        placed = [
            UnknownEntry(value, index, entry.expected) if isinstance(entry, _Computed) else entry
            for index, entry in enumerate(entries.flat)
        ]
        self._partly_known[value] = objects(placed, entries.shape)

    def through(
        self, definition: Definition, operands: Sequence[Value], attrs: dict[str, Any], type: TensorType
    ) -> Array | None:
        """The entries of an op's result, if anything can be said of them."""
        rule = definition.evaluate if definition.moves_data else definition.on_dims
        if rule is None or not is_tracked(type) or not all(is_tracked(operand.type) for operand in operands):
            return None
        if is_symbolic(attrs):
            return None
        entries = [self.of(operand) for operand in operands]
        if definition.moves_data or definition.kind == "gather":
            moved = rule(*entries, **attrs)
            return None if moved is None else objects(moved, type.shape)
        dtype = operands[-1].type.dtype
        if definition.elementwise:
            groups = zip(*(array.flat for array in np.broadcast_arrays(*entries)), strict=True)
            results = [self._elementwise(definition, group, attrs, dtype, type.dtype) for group in groups]
            return objects(results, type.shape)
        (items,) = entries
        expected = [_expected(entry) for entry in items.flat]
        totals = None if None in expected else rule(objects(expected, items.shape), **attrs)
        if totals is None:
            return None
        results = [self._result(definition, list(items.flat), total, dtype, type.dtype) for total in np.ravel(totals)]
        return objects(results, type.shape)

    def _elementwise(
        self, definition: Definition, operands: Sequence[Any], attrs: dict[str, Any], given: DType, gives: DType
    ) -> Any:
        assert definition.on_dims is not None
        expected = [_expected(operand) for operand in operands]
        if None in expected:
            return _Computed()
        result = definition.on_dims(*(objects(entry, ()) for entry in expected), **attrs)
        return (
            _Computed()
            if result is None
            else self._result(definition, operands, objects(result, ()).item(), given, gives)
        )

    def _result(self, definition: Definition, operands: Sequence[Any], exact: Dim, given: DType, gives: DType) -> Any:
        """The entry for what is `exact` in unbounded integers."""
        sizes, dims = self._int32_sizes, [_expected(operand) for operand in operands]
        if not any(isinstance(operand, UnknownEntry) for operand in operands):
            if all(isinstance(dim, int) for dim in dims):
                return exact if gives == BOOL else wrapped(exact, gives)
            if self._is_exact(definition.kind, dims, exact, gives) and overflow.has_int32_constants(exact):
                return exact
        overflows_soon = given == I32 and not all(
            overflow.is_moderate(d) or overflow.fits_int32(d, sizes) for d in dims
        )
        if overflows_soon and not overflow.is_polynomial(exact):
            return _Computed()  # As in a hash, where wrapping around is meant.
        return _Computed(exact if overflow.can_be_size(exact, sizes) else None)

    def _is_exact(self, kind: str, operands: Sequence[Any], result: Dim, dtype: DType) -> bool:
        """Whether a `core.dims` of `result` has the op's value on every target."""
        sizes = self._int32_sizes
        if self._exact:
            return not is_near_overflow(result, I32.bits)
        if kind in _MODULAR or (kind == "cast" and dtype == I32):
            return (dtype == I32 and overflow.is_moderate(result)) or overflow.fits_int32(result, sizes)
        if kind in ("equal", "not_equal") and operands[0] == operands[1]:
            return True
        return kind == "select" or all(overflow.fits_int32(operand, sizes) for operand in operands)


def wrapped(number: Any, dtype: DType) -> int:
    return int((int(number) - dtype.lowest) % (1 << dtype.bits) + dtype.lowest)


def _expected(entry: Any) -> Any:
    return entry.expected if isinstance(entry, UnknownEntry) else entry


def _static_size(type: TensorType) -> int:
    return math.prod(dim for dim in type.shape if isinstance(dim, int))
