"""`.tflite` files: the structure is packed first, and the weights are streamed after it, each aligned."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import numpy.typing as npt

from tfkiln.errors import Error
from tfkiln.formats.flatbuffer import Blank, Table, pack, unpack
from tfkiln.formats.flatbuffer_runtimes import WITH_OUTSIDE_BUFFERS, oldest_runtime
from tfkiln.formats.flatbuffer_tflite import IDENTIFIER, SCHEMA, VERSION
from tfkiln.formats.mapping import MappedFile

Array: TypeAlias = npt.NDArray[Any]

ALIGNMENT = 64
LARGEST_FLATBUFFER = (1 << 31) - 1
OLDEST_RUNTIME = "min_runtime_version"
_BYTES_AT_ONCE = 1 << 20
_MOST_BYTES_UNPACKED = 1 << 28


def write_model(model: Table, buffers: Sequence[Array], path: Path, packed: Sequence[tuple[str, bytes]] = ()) -> None:
    """`buffers` are those numbered from 1; the first is empty by convention. `packed` holds files, by name.

    An offset may point anywhere further on, so each buffer is an ordinary vector although it is written later. Only
    in a file too large for offsets do buffers lie outside the flatbuffer, which needs TensorFlow 2.14 or later.
    """
    blanks = [Blank() for _ in buffers]
    head = _packed(model, [{"data": blank} for blank in blanks])
    starts, end = _layout(len(head), buffers)
    if end <= LARGEST_FLATBUFFER:
        for blank, start in zip(blanks, starts, strict=True):
            struct.pack_into("<I", head, blank.position, start - 4 - blank.position)
    else:
        outside = [{"offset": blank, "size": array.nbytes} for blank, array in zip(blanks, buffers, strict=True)]
        head = _packed(model | {"operator_codes": [*model["operator_codes"], WITH_OUTSIDE_BUFFERS]}, outside)
        starts, end = _layout(len(head), buffers)
        for blank, start in zip(blanks, starts, strict=True):
            struct.pack_into("<Q", head, blank.position, start)
    with path.open("wb") as file:
        file.write(head)
        for array, start in zip(buffers, starts, strict=True):
            file.write(bytes(start - 4 - file.tell()) + struct.pack("<I", array.nbytes & 0xFFFFFFFF))
            file.writelines(piece.data for piece in _pieces(array))
        file.write(bytes(end - file.tell()))
        if packed:
            _append_archive(file, packed)


def _packed(model: Table, buffers: list[Table]) -> bytearray:
    """With the metadata that names the oldest runtime, in a last buffer of 16 bytes."""
    release = np.frombuffer(f"{oldest_runtime(model).tensorflow}.0".encode().ljust(16, b"\0"), np.uint8)
    metadata = [entry for entry in model.get("metadata") or () if entry["name"] != OLDEST_RUNTIME]
    metadata.append({"name": OLDEST_RUNTIME, "buffer": len(buffers) + 1})
    whole = model | {"version": VERSION, "metadata": metadata, "buffers": [{}, *buffers, {"data": release}]}
    return pack(SCHEMA, "Model", whole, IDENTIFIER)


def _append_archive(file: BinaryIO, packed: Sequence[tuple[str, bytes]]) -> None:
    """The files are not compressed, because the libraries that read them map them."""
    import zipfile

    with zipfile.ZipFile(file, "w") as archive:
        for name, data in packed:
            archive.writestr(zipfile.ZipInfo(name), data)


def read_packed_files(path: Path) -> list[tuple[str, bytes]]:
    """The files in the zip archive that may follow the flatbuffer."""
    import zipfile
    import zlib

    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError):
        return []
    with archive:
        if sum(entry.file_size for entry in archive.infolist()) > path.stat().st_size + _MOST_BYTES_UNPACKED:
            raise Error(f"the files packed in {path} unpack to over {_MOST_BYTES_UNPACKED >> 20} MiB. Pack less.")
        try:
            return [(entry.filename, archive.read(entry)) for entry in archive.infolist()]
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
            raise Error(f"the files packed in {path} are damaged. Copy or download it again.") from error


def read_model(path: Path) -> tuple[Table, list[Array]]:
    """The structure, and the bytes of each buffer, which are mapped and not read."""
    try:
        data = MappedFile.open(path)
        if data[4:8] != IDENTIFIER:
            raise Error(f"{path} is not a TFLite file. Check that it was copied or downloaded whole.")
        model = unpack(SCHEMA, "Model", data)
        for operator in (operator for graph in model["subgraphs"] or () for operator in graph["operators"] or ()):
            if (offset := operator["large_custom_options_offset"]) > 1:
                operator["custom_options"] = np.frombuffer(
                    data, np.uint8, operator["large_custom_options_size"], offset
                )
        return model, [_contents(buffer, data) for buffer in model["buffers"] or ()]
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, OverflowError) as error:
        raise Error(f"{path} is damaged or cut short. Copy or convert it again.") from error


def encode(array: Array) -> Array:
    """An array whose bytes, in row-major order, are what a buffer holds. Most arrays are that already."""
    if array.dtype.hasobject:
        strings = list(array.flat)
        offsets = np.cumsum([4 * (len(strings) + 2), *map(len, strings)])
        return np.frombuffer(np.array([len(strings), *offsets], "<i4").tobytes() + b"".join(strings), np.uint8)
    return pack_nibbles(array) if array.dtype.name in ("int4", "uint4") else array


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pack_nibbles(array: Array) -> Array:
    nibbles = np.pad(array.astype(np.uint8, order="C").ravel() & 15, (0, array.size % 2))
    return np.asarray(nibbles[::2] | nibbles[1::2] << 4)


def unpack_bits(data: Array, bits: int, count: int, signed: bool) -> Array:
    """Integers of 2 or 4 bits, as bytes."""
    high_aligned = np.stack([data << shift for shift in range(8 - bits, -1, -bits)], -1).ravel()[:count]
    return np.asarray(high_aligned.view(np.int8 if signed else np.uint8) >> 8 - bits)


def decode_strings(data: Array) -> Array:
    count = int(data[:4].view("<i4")[0])
    offsets = data[4 : 4 * count + 8].view("<i4")
    return np.fromiter((data[offsets[index] : offsets[index + 1]].tobytes() for index in range(count)), object)


def _layout(position: int, buffers: Sequence[Array]) -> tuple[list[int], int]:
    """Where each buffer starts, after its length, and where the file ends: XNNPACK reads a little past a tensor."""
    starts = []
    for array in buffers:
        starts.append((position + 4 + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
        position = starts[-1] + array.nbytes
    return starts, position + 16


def _pieces(array: Array) -> Iterator[Array]:
    """Its bytes. A transposed view is copied a little at a time."""
    array = np.atleast_1d(array.squeeze())
    rows = max(1, _BYTES_AT_ONCE * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), rows):
        yield as_bytes(array[start : start + rows])


def _contents(buffer: Table, data: mmap.mmap) -> Array:
    if buffer["offset"] > 1:
        return np.frombuffer(data, np.uint8, buffer["size"], buffer["offset"])
    return np.empty(0, np.uint8) if buffer["data"] is None else buffer["data"]
