"""The models that the fast tokenisers carry as constants: flatbuffers that hold a double-array trie."""

import struct
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from flatbuffers import number_types
from flatbuffers.table import Table

from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Op
from tfkiln.tf.host_ops.environment import Environment

_T = TypeVar("_T")

_IS_VALUE, _HAS_VALUE, _HAS_WIDE_OFFSET = 1 << 31, 1 << 8, 1 << 9
_LONGEST_KEY, _MOST_NODES = 512, 1 << 24


class Fields:
    """The root table of a flatbuffer, whose fields are asked for by their numbers."""

    def __init__(self, model: Array) -> None:
        data = model.tobytes()
        self._table = Table(data, struct.unpack_from("<I", data)[0])

    def _place(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def integer(self, field: int) -> int:
        return int(self._table.GetSlot(4 + 2 * field, 0, number_types.Int32Flags))

    def flag(self, field: int) -> bool:
        return bool(self._table.GetSlot(4 + 2 * field, False, number_types.BoolFlags))

    def vector(self, field: int, dtype: Any = np.uint8) -> Array:
        if not (place := self._place(field)):
            return np.zeros(0, dtype)
        return np.frombuffer(self._table.Bytes, dtype, self._table.VectorLen(place), self._table.Vector(place))

    def string(self, field: int) -> bytes:
        return self.vector(field).tobytes()

    def strings(self, field: int) -> list[bytes]:
        count = len(self.vector(field, np.uint32))
        return [self._table.String(self._table.Vector(self._place(field)) + 4 * at) for at in range(count)]

    def trie(self, field: int, *more_roots: tuple[int, bytes]) -> dict[bytes, int]:
        """Each of `more_roots` is a node to start from, with its key."""
        return dict(_trie_entries(self.vector(field, np.uint32).tolist(), [(0, b""), *more_roots]))


def _trie_entries(units: list[int], pending: list[tuple[int, bytes]]) -> Iterator[tuple[bytes, int]]:
    """In the layout of Darts-clone, a node's child for a byte lies at the node's base XOR that byte, and holds it."""
    children: dict[int, list[int]] = {}
    for place, unit in enumerate(units):
        if not unit & _IS_VALUE and unit & 0xFF:
            children.setdefault(place ^ (unit & 0xFF), []).append(place)
    for _ in range(_MOST_NODES):
        if not pending:
            return
        place, key = pending.pop()
        if len(key) > _LONGEST_KEY:
            break
        unit = units[place]
        base = place ^ (unit >> 10 << (8 if unit & _HAS_WIDE_OFFSET else 0))
        if unit & _HAS_VALUE:
            yield key, units[base] & ~_IS_VALUE
        pending += [(child, key + bytes([units[child] & 0xFF])) for child in children.get(base, ())]
    raise ValueError("its trie does not end")


def read_once(read: Callable[[Fields], _T], model: Array, op: Op, host: Environment) -> _T:
    """What `read` makes of the model, kept for as long as the op is given the same array."""
    kept: list[tuple[Array, _T]] = host.resource(op, list)
    if kept and (latest := kept[0])[0] is model:
        return latest[1]
    try:
        result = read(Fields(model))
    except (struct.error, IndexError, ValueError, TypeError) as error:
        raise InvalidError(f"the tokeniser's model is damaged: {error}") from None
    kept[:] = [(model, result)]
    return result
