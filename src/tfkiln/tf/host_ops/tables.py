"""Lookup tables. A dict takes each key to its row in an array of values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import Array, DType, Op, PartialShape, Shape
from tfkiln.ir.dtypes import I32, dtype_of
from tfkiln.locks import new_lock
from tfkiln.tf.host_ops.arrays import objects, zeros
from tfkiln.tf.host_ops.environment import Environment, Files
from tfkiln.tf.host_ops.formatting import parse_number
from tfkiln.tf.host_ops.registry import host_op, scalar, shared

_SCALAR = PartialShape(())
_WHOLE_LINE, _LINE_NUMBER = -2, -1


class Table:
    """A mutable table. `reserved` are the keys that mark the empty and the deleted slots of a saved dense one."""

    def __init__(self, keys: DType, values: DType, value_shape: Any = (), reserved: Sequence[Array] = ()) -> None:
        self.key_dtype, self.value_dtype = keys, values
        self.key_shape: tuple[int, ...] = reserved[0].shape if reserved else ()
        self.value_shape: tuple[int, ...] = value_shape
        self._reserved = {key for marker in reserved for key in self._hashable(marker)}
        self._lock = new_lock()
        self._rows: dict[Any, int] = {}
        self._free: list[int] = []
        self._values = zeros((1, *value_shape), values.numpy)  # The first row is for keys that are missing.

    def _hashable(self, keys: Array) -> list[Any]:
        if not self.key_shape:
            return keys.ravel().tolist()
        return list(map(tuple, keys.reshape(-1, math.prod(self.key_shape)).tolist()))

    def _checked(self, keys: Array) -> list[Any]:
        listed = self._hashable(keys)
        if self._reserved and not self._reserved.isdisjoint(listed):
            raise InvalidError("a key is one of the two that this table reserves for empty and deleted slots")
        return listed

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def size(self) -> int:
        return len(self._rows)

    def find(self, keys: Array, default: Array) -> Array:
        listed, outer = self._checked(keys), keys.shape[: keys.ndim - len(self.key_shape)]
        with self._lock:
            rows = np.fromiter(map(self._rows.get, listed, itertools.repeat(0)), np.intp, len(listed))
            if default.shape == self.value_shape:
                self._values[0, ...] = default
                return self._values[rows].reshape(outer + self.value_shape)
            found = self._values[rows].reshape(outer + self.value_shape)
        return np.where(rows.reshape(outer + (1,) * len(self.value_shape)), found, default)

    def insert(self, keys: Array, values: Array) -> None:
        listed = self._checked(keys)
        self._store(listed, values.reshape(len(listed), *self.value_shape))

    def _store(self, keys: list[Any], values: Array) -> None:
        with self._lock:
            new = [key for key in dict.fromkeys(keys) if key not in self._rows]
            if len(new) > len(self._free):
                size, more = len(self._values), max(len(new), len(self._values))
                self._values = np.concatenate([self._values, zeros((more, *self.value_shape), self._values.dtype)])
                self._free += range(size, size + more)
            self._rows.update(zip(new, reversed(self._free), strict=False))
            del self._free[len(self._free) - len(new) :]
            self._values[list(map(self._rows.__getitem__, keys))] = values

    def remove(self, keys: Array) -> None:
        with self._lock:
            self._free += [self._rows.pop(key) for key in self._checked(keys) if key in self._rows]

    def fill(self, keys: Array, values: Array) -> None:
        listed = self._hashable(keys)
        values = values.reshape(len(listed), *self.value_shape)
        if self._reserved:
            used = [key not in self._reserved for key in listed]
            listed, values = list(itertools.compress(listed, used)), values[used]
        with self._lock:
            self._free += self._rows.values()
            self._rows.clear()
            self._store(listed, values)

    def export(self) -> tuple[Array, Array]:
        with self._lock:
            keys = np.array(list(self._rows), self.key_dtype.numpy).reshape(len(self._rows), *self.key_shape)
            return keys, self._values[list(self._rows.values())]


class StaticTable(Table):
    """Filled once. Filling it again is allowed, and changes nothing."""

    is_filled = False

    def find(self, keys: Array, default: Array) -> Array:
        if not self.is_filled:
            raise InvalidError("the table has not been initialised. Export the model with its tables' initializer")
        return super().find(keys, default)

    def fill(self, keys: Array, values: Array) -> None:
        with self._lock:
            if self.is_filled:
                return
            super().fill(keys, values)
            if self.size() < keys.size and (clash := super().find(keys, values) != values.reshape(keys.shape)).any():
                raise InvalidError(f"the table is given two values for the key {keys[clash][0]!r}")
            self.is_filled = True


@host_op("HashTableV2", "AnonymousHashTable", shapes=scalar)
def static_table(*, key_dtype: DType, value_dtype: DType, op: Op, host: Environment) -> Table:
    return host.resource(op, lambda: StaticTable(key_dtype, value_dtype))


@host_op("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2", shapes=scalar)
@host_op("AnonymousMutableHashTable", "AnonymousMutableHashTableOfTensors", shapes=scalar)
@host_op("AnonymousMutableDenseHashTable", shapes=scalar)
def mutable_table(
    *reserved: Array,
    key_dtype: DType,
    value_dtype: DType,
    value_shape: PartialShape = _SCALAR,
    op: Op,
    host: Environment,
) -> Table:
    return host.resource(op, lambda: Table(key_dtype, value_dtype, value_shape.dims, reserved))


def _layout(handle: Tensor) -> tuple[Shape, Shape] | None:
    """The shapes of one key and of one value, if the op that made the table can be found."""
    op = handle.value.op
    if op is None or "key_dtype" not in op.attrs:
        return None
    return op.operands[0].type.shape if op.operands else (), op.attrs.get("value_shape", _SCALAR).dims


def _found_shape(handle: Tensor, keys: Tensor, default: Tensor) -> Shape | None:
    if layout := _layout(handle):
        return keys.shape[: keys.rank - len(layout[0])] + layout[1]
    return keys.shape if default.rank == 0 else None


@host_op("LookupTableFindV2", shapes=_found_shape)
def find(table: Array, keys: Array, default: Array) -> Any:
    return table.item().find(keys, default)


@host_op("_EmbeddedLookup", shapes=lambda _, __, wanted, ___: wanted.shape)
def find_embedded(keys: Array, values: Array, wanted: Array, default: Array, *, op: Op, host: Environment) -> Array:
    """For one that native code could not take, as in a loop that calls the host."""

    def filled() -> Table:
        table = Table(dtype_of(keys), dtype_of(values))
        table.fill(keys, values)
        return table

    return host.resource(op, filled).find(wanted, default)


@host_op("LookupTableInsertV2", shapes=scalar)
def insert(table: Array, keys: Array, values: Array) -> None:
    table.item().insert(keys, values)


@host_op("LookupTableRemoveV2", shapes=scalar)
def remove(table: Array, keys: Array) -> None:
    table.item().remove(keys)


@host_op("LookupTableSizeV2", shapes=scalar)
def size(table: Array) -> Any:
    return table.item().size()


@host_op("LookupTableImportV2", "InitializeTableV2", shapes=scalar)
def fill(table: Array, keys: Array, values: Array) -> None:
    table.item().fill(keys, values)


def _exported_shapes(handle: Tensor) -> list[Shape] | None:
    layout = _layout(handle)
    return [(shared(), *shape) for shape in layout] if layout else None


@host_op("LookupTableExportV2", shapes=_exported_shapes)
def export(table: Array) -> Any:
    return table.item().export()


@host_op("InitializeTableFromDataset", shapes=scalar)
def fill_from_dataset(table: Array, dataset: Array) -> None:
    pairs = [(key.item(), value.item()) for key, value in dataset.item().elements()]
    table.item().fill(objects(key for key, _ in pairs), objects(value for _, value in pairs))


def read_vocabulary(files: Files, name: bytes, attrs: dict[str, Any], dtypes: Sequence[DType]) -> list[Array]:
    """The keys and the values in a text file. `attrs` are those of InitializeTableFromTextFile."""
    with files.open(name) as file:
        lines = file.read().replace(b"\r", b"").split(b"\n")
    lines = lines if lines[-1] else lines[:-1]
    if len(lines) < attrs["vocab_size"]:
        raise InvalidError(f"{file.name} has {len(lines)} lines, but the table is to have {attrs['vocab_size']}")
    lines = lines[: attrs["vocab_size"]] if attrs["vocab_size"] > 0 else lines
    if b"" in lines:
        raise InvalidError(f"line {lines.index(b'') + 1} of {file.name} is empty")

    def column(index: int, dtype: DType) -> Array:
        if index == _LINE_NUMBER:
            return np.arange(attrs["offset"], attrs["offset"] + len(lines)).astype(dtype.numpy)
        fields = lines
        if index != _WHOLE_LINE:
            rows = [line.split(attrs["delimiter"].encode()) for line in lines]
            if short := [number for number, row in enumerate(rows, 1) if len(row) <= index]:
                raise InvalidError(f"line {short[0]} of {file.name} has no column {index}")
            fields = [row[index] for row in rows]
        if dtype.is_numeric:
            offset = attrs["offset"] if dtype == I32 else 0  # TensorFlow adds it to no column of another type.
            numbers = np.array([parse_number(field, dtype) for field in fields], dtype.numpy)
            return numbers + offset if offset else numbers
        return objects(fields)

    return list(map(column, (attrs["key_index"], attrs["value_index"]), dtypes))


@host_op("InitializeTableFromTextFileV2", shapes=scalar)
def fill_from_file(handle: Array, name: Array, *, op: Op, host: Environment) -> None:
    table: Table = handle.item()
    table.fill(*read_vocabulary(host.files, name.item(), op.attrs, (table.key_dtype, table.value_dtype)))
