"""Files in the cache of whole models: a checksum, a line of JSON, and arrays of bytes, each padded to stay aligned."""

import json
import os
from pathlib import Path

import google_crc32c
import numpy as np

from tfkiln.backends.target import Image
from tfkiln.cache_folders import CacheFolder
from tfkiln.ir import Array

MODELS = CacheFolder("models-2", capacity=4 << 30)
_ALIGNMENT = 64
_CHECKSUM_BYTES = 4


def has_entry(key: str) -> bool:
    return MODELS.find(key) is not None


def write_entry(key: str, image: Image) -> None:
    pieces = [np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in image.arrays]
    line = f"{json.dumps([image.header, [len(piece) for piece in pieces]])}\n"

    def write(path: Path) -> None:
        checksum = 0
        with path.open("wb") as file:
            file.write(bytes(_CHECKSUM_BYTES))
            for piece in (np.frombuffer(line.encode(), np.uint8), *pieces):
                for part in (piece, np.zeros(-(file.tell() + len(piece)) % _ALIGNMENT, np.uint8)):
                    checksum = google_crc32c.extend(checksum, part)
                    file.write(part.data)
            file.seek(0)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))

    MODELS.store(key, write)


def read_entry(key: str) -> Image | None:
    """None if it is absent or damaged. Its arrays are flat bytes."""
    path = MODELS.find(key)
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            checksum, line = int.from_bytes(file.read(_CHECKSUM_BYTES)), file.readline()
            data = _aligned(os.fstat(file.fileno()).st_size)
            file.seek(0)
            file.readinto(data.data)
    except OSError:
        return None
    if not line or checksum != google_crc32c.extend(0, data[_CHECKSUM_BYTES:]):
        return None
    (header, sizes), arrays, end = json.loads(line), [], _CHECKSUM_BYTES + len(line)
    for size in sizes:
        end += -end % _ALIGNMENT + size
        arrays.append(data[end - size : end])
    return Image(header, arrays)


def _aligned(size: int) -> Array:
    """Read into, not mapped: NumPy's memory gets huge pages, which kernels that stream weights gain from."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]
