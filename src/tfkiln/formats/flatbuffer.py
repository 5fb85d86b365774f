"""FlatBuffers tables as dicts, by a schema given as data.

Code generated from a schema would take longer to import than a small model takes to convert.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import flatbuffers
import numpy as np
from flatbuffers import number_types

Table: TypeAlias = dict[str, Any]

_SCALARS = {
    "bool": number_types.BoolFlags,
    "int8": number_types.Int8Flags,
    "uint8": number_types.Uint8Flags,
    "uint16": number_types.Uint16Flags,
    "int32": number_types.Int32Flags,
    "uint32": number_types.Uint32Flags,
    "int64": number_types.Int64Flags,
    "uint64": number_types.Uint64Flags,
    "float32": number_types.Float32Flags,
}


class Field(NamedTuple):
    name: str
    slot: int
    type: str
    default: int


@dataclass(eq=False)
class Blank:
    """A number, or an offset, that is known only once the buffer is packed. `pack` says where it goes."""

    position: int = 0


@dataclass(frozen=True)
class Schema:
    """A table lists its fields in order, as `name:type` or `name:type=default`, with `-` for a slot that is not used.

    A type is a scalar, `string`, an enum, a table, `[type]` or a union. An enum's value is its name, and a union's is
    a pair of a table's name and that table.
    """

    tables: Mapping[str, str]
    enums: Mapping[str, Sequence[str]]
    unions: Mapping[str, Mapping[str, int]]
    _parsed: dict[str, list[Field]] = field(default_factory=dict)

    def fields(self, table: str) -> list[Field]:
        if table not in self._parsed:
            fields, slot = [], 0
            for word in self.tables[table].split():
                name, _, declared = word.partition(":")
                type, _, default = declared.partition("=")
                slot += type in self.unions  # Its tag comes first.
                if type:
                    fields.append(Field(name, slot, type, int(default or 0)))
                slot += 1
            self._parsed[table] = fields
        return self._parsed[table]


def pack(schema: Schema, root: str, table: Table, identifier: bytes) -> bytearray:
    packer = _Packer(schema)
    packer.builder.Finish(packer.table(root, table), identifier)
    packed = bytearray(packer.builder.Output())
    for blank in packer.blanks:
        blank.position = len(packed) - blank.position
    return packed


def unpack(schema: Schema, root: str, data: Any) -> Table:
    """Vectors of scalars are arrays that share `data`. Raises ValueError if it is damaged."""
    try:
        return _Unpacker(schema, data).read(root, 0)  # type: ignore[no-any-return]
    except (struct.error, IndexError, TypeError) as error:
        raise ValueError(str(error)) from error


def with_defaults(schema: Schema, type: str, value: Any, default: int = 0) -> Any:
    """`value` as `unpack` would give it, had it been packed."""
    if value is None:
        return default if type in _SCALARS else schema.enums[type][0] if type in schema.enums else None
    if type in schema.unions:
        return value[0], with_defaults(schema, *value)
    if type in schema.tables:
        fields = schema.fields(type)
        return {key: with_defaults(schema, held, value.get(key), absent) for key, _, held, absent in fields}
    if type.startswith("["):
        element = type[1:-1]
        return np.asarray(value, element) if element in _SCALARS else [with_defaults(schema, element, x) for x in value]
    return value


class _Packer:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.builder = flatbuffers.Builder(1 << 16)
        self.blanks: list[Blank] = []
        self.vectors: dict[tuple[str, bytes], int] = {}

    def table(self, name: str, table: Table) -> int:
        builder, schema, fields = self.builder, self.schema, self.schema.fields(name)
        present = [(field, table[field.name]) for field in fields if table.get(field.name) is not None]
        inline = [(field, self._inline(field.type, value)) for field, value in present]
        builder.StartObject(fields[-1].slot + 1 if fields else 0)
        for (key, slot, type, default), value in inline:
            if isinstance(value, Blank):
                builder.PrependSlot(_SCALARS.get(type, _SCALARS["uint32"]), slot, 0, None)
                value.position = builder.Offset()
                self.blanks.append(value)
            elif type in _SCALARS or type in schema.enums:
                builder.PrependSlot(_SCALARS.get(type, _SCALARS["int8"]), slot, value, default)
            else:
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
                if type in schema.unions:
                    builder.PrependUint8Slot(slot - 1, schema.unions[type][table[key][0]], 0)
        return int(builder.EndObject())

    def _inline(self, type: str, value: Any) -> Any:
        """What a table holds for `value`: a number, or the offset at which this packs it."""
        if type in _SCALARS or isinstance(value, Blank):
            return value
        if type in self.schema.enums:
            return self.schema.enums[type].index(value)
        if type in self.schema.unions:
            return self.table(*value)
        if type == "string":
            return self.builder.CreateSharedString(value, errors="surrogateescape")
        return self._vector(type[1:-1], value) if type.startswith("[") else self.table(type, value)

    def _vector(self, element: str, items: Any) -> int:
        if element in _SCALARS:
            array = np.asarray(items, element)
            key = element, array.tobytes()
            if key not in self.vectors:
                self.vectors[key] = self.builder.CreateNumpyVector(array)
            return self.vectors[key]
        offsets = [self._inline(element, item) for item in items]
        self.builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.builder.PrependUOffsetTRelative(offset)
        return int(self.builder.EndVector())


class _Unpacker:
    def __init__(self, schema: Schema, data: Any) -> None:
        self.schema = schema
        self.data = data

    def read(self, type: str, position: int) -> Any:
        if type in _SCALARS:
            return _SCALARS[type].packer_type.unpack_from(self.data, position)[0]
        if type in self.schema.enums:
            return self.schema.enums[type][self.read("uint8", position)]
        position += self.read("uint32", position)
        if type == "string":
            return self._vector("uint8", position).tobytes().decode(errors="surrogateescape")
        return self._vector(type[1:-1], position) if type.startswith("[") else self._table(type, position)

    def _vector(self, element: str, position: int) -> Any:
        count = self.read("uint32", position)
        if element in _SCALARS:
            return np.frombuffer(self.data, element, count, position + 4)
        return [self.read(element, position + 4 + 4 * index) for index in range(count)]

    def _table(self, name: str, position: int) -> Table:
        """Absent scalars have their defaults, and all else that is absent is None."""
        schema, view, table = self.schema, flatbuffers.Table(self.data, position), dict[str, Any]()
        for key, slot, type, default in schema.fields(name):
            offset = view.Offset(4 + 2 * slot)
            if not offset:
                table[key] = with_defaults(schema, type, None, default)
            elif type in schema.unions:
                tag = view.GetSlot(2 + 2 * slot, 0, _SCALARS["uint8"])
                member = next((member for member, number in schema.unions[type].items() if number == tag), None)
                table[key] = member and (member, self.read(member, position + offset))
            else:
                table[key] = self.read(type, position + offset)
        return table
