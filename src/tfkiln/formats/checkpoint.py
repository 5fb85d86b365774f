"""TensorFlow's checkpoints ("tensor bundles"): an index, and shards of raw data that are mapped and never copied."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import google_crc32c
import numpy as np
import numpy.typing as npt
from google.protobuf.message import DecodeError

from tfkiln.errors import Error, did_you_mean
from tfkiln.files import staged
from tfkiln.formats.mapping import MappedFile, file_behind
from tfkiln.formats.protos import message_class, read_bytes
from tfkiln.formats.table import masked, read_table, varint, write_table
from tfkiln.formats.tensors import checked_shape, dtype_number, numpy_dtype, split_strings

Array: TypeAlias = npt.NDArray[Any]
Extents: TypeAlias = tuple[tuple[int, int], ...]
"""A part of a tensor: a start and a length for each axis."""

_WHOLE_AXIS = -1
_ALIGNMENT = 64
_CHUNK_ELEMENTS = 1 << 20


class Checkpoint(Mapping[str, Array]):
    """The tensors saved under a path prefix, by key. Each is read-only, and checked when it is first asked for."""

    def __init__(self, prefix: str | Path) -> None:
        self.prefix = Path(prefix)
        self._index_path = Path(f"{prefix}.index")
        data = read_bytes(self._index_path)
        try:
            table = read_table(data)
            header = message_class("BundleHeaderProto").FromString(table.pop(b"", b""))
            self._entries = {key: message_class("BundleEntryProto").FromString(value) for key, value in table.items()}
        except (Error, DecodeError) as error:
            raise _damaged(self._index_path, str(error).split(", so ")[0]) from error
        if header.endianness:
            raise Error(f"{self._index_path} is from a big-endian machine. Save it again on a little-endian one.")
        self._shard_count = header.num_shards
        self._shards: dict[int, Array] = {}
        self._arrays: dict[bytes, Array] = {}

    def __iter__(self) -> Iterator[str]:
        # The keys of slices start with a zero byte.
        return (key.decode(errors="surrogateescape") for key in self._entries if key[0])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and _encoded(key) in self._entries

    def __getitem__(self, key: str) -> Array:
        if key not in self:
            raise KeyError(key)
        return self.read(key)

    def describe(self, key: str) -> tuple[int, tuple[int, ...]]:
        """A tensor's `DataType` number and shape. Its data is found to be there, but is not read."""
        entry = self._entry(key)
        for stored in [_slice_key(key, _extents(part)) for part in entry.slices] or [_encoded(key)]:
            self._bytes(stored)
        return entry.dtype, _shape(entry)

    def read(self, key: str, part: Extents | None = None) -> Array:
        """A tensor or a part of it, however it was cut up when saved."""
        entry = self._entry(key)
        shape = _shape(entry)
        wanted = self._bounds(part or ((0, _WHOLE_AXIS),) * len(shape), shape)
        if not entry.slices:
            whole = self._array(_encoded(key))
            return whole[tuple(wanted)] if part else whole
        pieces = {_slice_key(key, extents): self._bounds(extents, shape) for extents in map(_extents, entry.slices)}
        for stored, bounds in pieces.items():
            if bounds == wanted:
                return self._piece(stored, bounds, entry)
        return self._assemble(key, pieces, wanted)

    def _assemble(self, key: str, pieces: Mapping[bytes, Sequence[slice]], wanted: Sequence[slice]) -> Array:
        entry = self._entry(key)
        overlaps = {stored: _overlap(bounds, wanted) for stored, bounds in pieces.items()}
        if sum(math.prod(_sizes(overlap)) for overlap in overlaps.values()) != math.prod(_sizes(wanted)):
            raise _damaged(self._index_path, f"the slices of {key!r} do not cover it")
        arrays = {s: self._piece(s, pieces[s], entry) for s, overlap in overlaps.items() if all(_sizes(overlap))}
        whole = np.zeros(_sizes(wanted), numpy_dtype(entry.dtype))
        for stored, array in arrays.items():
            whole[_within(overlaps[stored], wanted)] = array[_within(overlaps[stored], pieces[stored])]
        whole.flags.writeable = False
        return whole

    def _piece(self, stored: bytes, bounds: Sequence[slice], entry: Any) -> Array:
        array = self._array(stored)
        if array.shape != _sizes(bounds) or array.dtype != numpy_dtype(entry.dtype):
            raise _damaged(self._index_path, "a slice does not fit its tensor")
        return array

    def _bounds(self, extents: Extents, shape: tuple[int, ...]) -> list[slice]:
        bounds = [
            slice(at, size if n == _WHOLE_AXIS else at + n) for (at, n), size in zip(extents, shape, strict=False)
        ]
        if len(extents) != len(shape) or not all(
            0 <= b.start <= b.stop <= n for b, n in zip(bounds, shape, strict=True)
        ):
            raise _damaged(self._index_path, f"the slice {extents} is not within the shape {list(shape)}")
        return bounds

    def _entry(self, key: str) -> Any:
        if key not in self:
            raise Error(
                f"the checkpoint {self.prefix} has no tensor {key!r}, so it may be another model's."
                + did_you_mean(key, self)
            )
        return self._entries[_encoded(key)]

    def _shard_path(self, number: int) -> Path:
        # The index says how many shards there are, so those left by an earlier save are never looked at.
        return Path(f"{self.prefix}.data-{number:05}-of-{self._shard_count:05}")

    def _bytes(self, stored: bytes) -> Array:
        if stored not in self._entries:
            raise _damaged(self._index_path, "a slice is missing")
        entry = self._entries[stored]
        if entry.shard_id not in self._shards:
            self._shards[entry.shard_id] = _mapped(self._shard_path(entry.shard_id))
        shard = self._shards[entry.shard_id]
        if file := file_behind(shard):
            file.check_unchanged()
        if not 0 <= entry.offset <= entry.offset + entry.size <= len(shard):
            read_bytes(self._shard_path(entry.shard_id), 256)  # Says so if it is a Git LFS pointer.
            raise _damaged(self._shard_path(entry.shard_id), "it is cut short")
        return shard[entry.offset : entry.offset + entry.size]

    def _array(self, stored: bytes) -> Array:
        if stored not in self._arrays:
            data, entry = self._bytes(stored), self._entries[stored]
            dtype, shape = numpy_dtype(entry.dtype), _shape(entry)
            if dtype.hasobject:
                strings = split_strings(data.data, math.prod(shape), gap=4)
                array, crc = np.fromiter(strings, object), _string_checksums(strings)[1]
                array.flags.writeable = False
            elif len(data) == math.prod(shape) * dtype.itemsize:
                array, crc = data.view(dtype), google_crc32c.value(data)
            else:
                raise _damaged(self._index_path, f"{len(data)} bytes cannot have the shape {list(shape)}")
            if masked(crc) != entry.crc32c:
                name = stored.decode(errors="replace")
                raise _damaged(self._shard_path(entry.shard_id), f"{name!r} fails its checksum")
            self._arrays[stored] = array.reshape(shape)
        return self._arrays[stored]


def parse_slice(spec: str) -> Extents | None:
    """The part that a restore op names as in "10 4 0,5:-": the whole shape, then "start,length" or "-" per axis."""
    if not spec:
        return None
    try:
        axes = [f"0,{_WHOLE_AXIS}" if axis == "-" else axis for axis in spec.split(" ")[-1].split(":")]
        return tuple((int(start), int(length)) for start, length in (axis.split(",") for axis in axes))
    except ValueError as error:
        raise Error(f"{spec!r} is not a slice of a variable, so the model is damaged. Export it again.") from error


def _damaged(path: Path, why: str) -> Error:
    return Error(f"{path} is damaged: {why}. Copy or download it again.")


def _encoded(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _mapped(path: Path) -> Array:
    try:
        data = MappedFile.open(path) if path.stat().st_size else b""
    except OSError as error:
        raise Error(f"cannot read {path}, a part of the checkpoint: {error.strerror}. Copy it again.") from error
    return np.frombuffer(data, np.uint8)


def _shape(entry: Any) -> tuple[int, ...]:
    return checked_shape([dim.size for dim in entry.shape.dim], 1)


def _extents(part: Any) -> Extents:
    return tuple((axis.start, axis.length if axis.HasField("length") else _WHOLE_AXIS) for axis in part.extent)


def _sizes(bounds: Sequence[slice]) -> tuple[int, ...]:
    return tuple(max(axis.stop - axis.start, 0) for axis in bounds)


def _overlap(first: Sequence[slice], second: Sequence[slice]) -> list[slice]:
    return [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)]


def _within(inner: Sequence[slice], outer: Sequence[slice]) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def _slice_key(key: str, extents: Extents) -> bytes:
    """A zero, the name, the rank and the extents, in TensorFlow's order-preserving code."""
    name = b"".join({0: b"\0\xff", 0xFF: b"\xff\0"}.get(byte, bytes([byte])) for byte in _encoded(key))
    rank = bytes([1, len(extents) & 0xFF]) if extents else b"\0"
    return b"\0" + name + b"\0\1" + rank + b"".join(_ordered(number) for axis in extents for number in axis)


def _ordered(number: int) -> bytes:
    """Two's complement, with as many of the leading bits flipped as there are bytes."""
    length = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * length) ^ ((1 << length) - 1) << 7 * length).to_bytes(length, "big")


def _string_checksums(strings: Sequence[bytes]) -> tuple[bytes, int]:
    """The checksum that is stored after the lengths, and that of the whole tensor."""
    crc = google_crc32c.value(np.array([len(string) for string in strings], "<u4").tobytes())
    of_lengths = struct.pack("<I", masked(crc))
    return of_lengths, google_crc32c.extend(crc, of_lengths + b"".join(strings))


def write_checkpoint(prefix: str | Path, tensors: Mapping[str, Array]) -> None:
    """Write `prefix.index` and one shard, whole or not at all. Each tensor is asked for once, and is streamed."""
    prefix = Path(prefix)
    header = message_class("BundleHeaderProto")(num_shards=1, version={"producer": 1})
    table = {b"": header.SerializeToString()}
    with staged(Path(f"{prefix}.index")) as index, staged(Path(f"{prefix}.data-00000-of-00001")) as shard:
        with shard.open("wb") as file:
            for key in sorted(tensors):
                table[_encoded(key)] = _write_tensor(file, np.asarray(tensors[key])).SerializeToString()
        index.write_bytes(write_table(table))


def _write_tensor(file: BinaryIO, array: Array) -> Any:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset, crc = file.tell(), 0
    if array.dtype.kind in "OSU":
        strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
        of_lengths, crc = _string_checksums(strings)
        file.writelines([*(varint(len(string)) for string in strings), of_lengths, *strings])
    else:
        elements = array.reshape(-1) if array.flags.c_contiguous else array.flat
        for start in range(0, array.size, _CHUNK_ELEMENTS):
            chunk = elements[start : start + _CHUNK_ELEMENTS].tobytes()
            crc = google_crc32c.extend(crc, chunk)
            file.write(chunk)
    return message_class("BundleEntryProto")(
        dtype=dtype_number(array.dtype),
        shape={"dim": [{"size": size} for size in array.shape]},
        offset=offset,
        size=file.tell() - offset,
        crc32c=masked(crc),
    )
