"""Files in the cache of whole models: a checksum, a line of JSON, and arrays of bytes, each padded to stay aligned."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any

import google_crc32c
import numpy as np

from tfkiln.errors import Error
from tfkiln.files import MODEL_CACHE, cache_folder, evict, staged
from tfkiln.ir import Array

_CAPACITY = 4 << 30
_ALIGNMENT = 64
_CHECKSUM_BYTES = 4


def write_entry(name: str, header: dict[str, Any], arrays: Sequence[Array]) -> None:
    """A full or read-only cache only costs the next start its speed."""
    pieces = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in arrays]
    line, checksum = f"{json.dumps([header, [len(piece) for piece in pieces]])}\n", 0
    with contextlib.suppress(Error, OSError):
        with staged(cache_folder(MODEL_CACHE) / name) as draft, draft.open("wb") as file:
            file.write(bytes(_CHECKSUM_BYTES))
            for piece in (np.frombuffer(line.encode(), np.uint8), *pieces):
                for part in (piece, np.zeros(-(file.tell() + len(piece)) % _ALIGNMENT, np.uint8)):
                    checksum = google_crc32c.extend(checksum, part)
                    file.write(part.data)
            file.seek(0)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))
        evict(cache_folder(MODEL_CACHE), _CAPACITY)


def read_entry(name: str) -> tuple[dict[str, Any], list[Array]] | None:
    """None if it is absent or damaged."""
    try:
        path = cache_folder(MODEL_CACHE) / name
        with path.open("rb") as file:
            checksum, line = int.from_bytes(file.read(_CHECKSUM_BYTES)), file.readline()
            data = _aligned(os.fstat(file.fileno()).st_size)
            file.seek(0)
            file.readinto(data.data)
        os.utime(path)
    except OSError:
        return None
    if not line or checksum != google_crc32c.extend(0, data[_CHECKSUM_BYTES:]):
        return None
    (header, sizes), arrays, end = json.loads(line), [], _CHECKSUM_BYTES + len(line)
    for size in sizes:
        end += -end % _ALIGNMENT + size
        arrays.append(data[end - size : end])
    return header, arrays


def _aligned(size: int) -> Array:
    """Read into, not mapped: NumPy's memory gets huge pages, which kernels that stream weights gain from."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]
