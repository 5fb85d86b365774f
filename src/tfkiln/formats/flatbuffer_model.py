"""`.tflite` files: the structure is packed first, and the weights are streamed after it, each aligned."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tfkiln.errors import Error
from tfkiln.formats.flatbuffer import Blank, Table, pack, unpack
from tfkiln.formats.flatbuffer_tflite import IDENTIFIER, SCHEMA, VERSION
from tfkiln.formats.mapping import MappedFile

Array: TypeAlias = npt.NDArray[Any]

ALIGNMENT = 64
LARGEST_FLATBUFFER = (1 << 31) - 1
_BYTES_AT_ONCE = 1 << 20


def write_model(model: Table, buffers: Sequence[Array], path: Path) -> None:
    """`buffers` are those numbered from 1; the first is empty by convention.

    An offset may point anywhere further on, so each buffer is an ordinary vector although it is written later. Only
    in a file too large for offsets do buffers lie outside the flatbuffer, which needs LiteRT 2.14 or later.
    """
    blanks = [Blank() for _ in buffers]
    model = model | {"version": VERSION}
    head = pack(SCHEMA, "Model", model | {"buffers": [{}, *({"data": blank} for blank in blanks)]}, IDENTIFIER)
    starts, end = _layout(len(head), buffers)
    if end <= LARGEST_FLATBUFFER:
        for blank, start in zip(blanks, starts, strict=True):
            struct.pack_into("<I", head, blank.position, start - 4 - blank.position)
    else:
        outside = [{"offset": blank, "size": array.nbytes} for blank, array in zip(blanks, buffers, strict=True)]
        head = pack(SCHEMA, "Model", model | {"buffers": [{}, *outside]}, IDENTIFIER)
        starts, end = _layout(len(head), buffers)
        for blank, start in zip(blanks, starts, strict=True):
            struct.pack_into("<Q", head, blank.position, start)
    with path.open("wb") as file:
        file.write(head)
        for array, start in zip(buffers, starts, strict=True):
            file.write(bytes(start - 4 - file.tell()) + struct.pack("<I", array.nbytes & 0xFFFFFFFF))
            file.writelines(piece.data for piece in _pieces(array))
        file.write(bytes(end - file.tell()))


def read_model(path: Path) -> tuple[Table, list[Array]]:
    """The structure, and the bytes of each buffer, which are mapped and not read."""
    try:
        data = MappedFile.open(path)
        if data[4:8] != IDENTIFIER:
            raise Error(f"{path} is not a TFLite file. Check that it was copied or downloaded whole.")
        model = unpack(SCHEMA, "Model", data)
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


def unpack_nibbles(data: Array, count: int, signed: bool) -> Array:
    """As bytes."""
    high_aligned = np.stack([data << 4, data], -1).ravel()[:count]
    return np.asarray(high_aligned.view(np.int8 if signed else np.uint8) >> 4)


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
