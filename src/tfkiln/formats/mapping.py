"""Weights are mapped from their files, so that converting streams them. A compiled model takes copies instead."""

import mmap
import os
import weakref
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import numpy.typing as npt

from tfkiln.errors import Error

Array: TypeAlias = npt.NDArray[Any]

_CHUNK_BYTES = 1 << 22


class MappedFile(mmap.mmap):
    """It outlasts the renaming or deletion of its file, but shows what is written into it. The file is not empty."""

    path: Path
    _descriptor: int
    _version: tuple[int, int]

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("rb") as file:
            mapped = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapped.path, mapped._descriptor = path, os.dup(file.fileno())
        weakref.finalize(mapped, os.close, mapped._descriptor)
        mapped._version = mapped._current_version()
        return mapped

    def check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise Error(f"{self.path} has changed since the model was loaded. Load it again.")

    def release(self) -> None:
        """Stop counting the pages that were read towards this process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.madvise(mmap.MADV_DONTNEED)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


def file_behind(array: Array) -> MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, MappedFile) else None


class Copier:
    """Copies arrays out of their files. Views of the same bytes share one copy, and keep their strides."""

    def __init__(self) -> None:
        self._copies: dict[tuple[MappedFile, int, int], Array] = {}

    def __call__(self, array: Array) -> Array:
        file = file_behind(array)
        if file is None:
            return array
        low, high = np.lib.array_utils.byte_bounds(array)
        if (file, low, high) not in self._copies:
            self._copies[file, low, high] = _copied(file, low, high)
        return np.ndarray(
            array.shape, array.dtype, self._copies[file, low, high], array.ctypes.data - low, array.strides
        )


def _copied(file: MappedFile, low: int, high: int) -> Array:
    """The bytes between two addresses. They are never all in memory twice."""
    whole = np.frombuffer(file, np.uint8)
    source, copy = whole[low - whole.ctypes.data : high - whole.ctypes.data], np.empty(high - low, np.uint8)
    for start in range(0, len(copy), _CHUNK_BYTES):
        file.check_unchanged()
        file.release()
        copy[start : start + _CHUNK_BYTES] = source[start : start + _CHUNK_BYTES]
    file.check_unchanged()
    file.release()
    copy.flags.writeable = False
    return copy
