"""Lists an HDF5 file with h5py. `hdf5.py` runs this in a process of its own: python -m ... FILE MOST_BYTES

The output is a line of JSON, then the contents of the datasets that do not lie in the file as plain arrays.
"""

import json
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

MOST_OBJECTS = 50_000

_SPARE_MEMORY_BYTES = 1 << 30
_SLOWEST_BYTES_A_SECOND = 1 << 24


class _RefusedError(Exception):
    """Its message follows the file's name."""


class _Lister:
    def __init__(self, file: h5py.File, most_bytes: int, starting: Callable[[int], None]) -> None:
        self.file, self.room, self.starting = file, most_bytes, starting
        self.groups: dict[str, dict[str, Any]] = {"": _attributes(file)}
        self.datasets: dict[str, dict[str, Any]] = {}
        self.unpacked: list[bytes] = []
        self.unpacked_bytes = 0

    def add_all(self) -> None:
        links: list[tuple[bytes, int]] = []

        def note(name: bytes, info: Any) -> bool:
            self.starting(0)
            links.append((name, info.type))
            return len(links) > MOST_OBJECTS

        if self.file.id.links.visit(note, info=True):
            raise _RefusedError(f"holds more than {MOST_OBJECTS} groups and arrays, which is the limit.")
        for name, type in links:
            if type != h5py.h5l.TYPE_HARD:
                raise _RefusedError(f"holds a link at {_text(name)!r}, which Keras never writes. Do not trust it.")
            self.starting(0)
            member = self.file[name]
            if isinstance(member, h5py.Dataset):
                self.datasets[_text(name)] = self._dataset(_text(name), member)
            else:
                self.groups[_text(name)] = _attributes(member)

    def _dataset(self, name: str, dataset: h5py.Dataset) -> dict[str, Any]:
        if dataset.is_virtual or dataset.external:
            raise _RefusedError(f"keeps {name!r} in another file, which Keras never does. Do not trust it.")
        dtype, shape = dataset.dtype, dataset.shape
        self.room -= dataset.nbytes
        if self.room < 0:
            raise _RefusedError("declares far more data than it has room for. Do not trust it.")
        if h5py.check_string_dtype(dtype):
            self.starting(64 * dataset.size)
            return {"shape": shape, "strings": [_text(item) for item in np.ravel(dataset[()])]}
        is_bfloat16 = dtype.kind == "V" and dtype.itemsize == 2 and dataset.attrs.get("dtype") == "bfloat16"
        if dtype.kind not in "biuf" and not is_bfloat16:
            return {"shape": shape}
        entry = {"shape": shape, "dtype": "bfloat16" if is_bfloat16 else dtype.str}
        offset = dataset.id.get_offset() if dataset.id.get_storage_size() == dataset.nbytes else None
        if offset is not None and (is_bfloat16 or dataset.id.get_type() == h5py.h5t.py_create(dtype)):
            return entry | {"offset": offset}
        self.starting(dataset.nbytes)
        self.unpacked.append(np.asarray(dataset[()]).tobytes())
        self.unpacked_bytes += dataset.nbytes
        return entry | {"unpacked_at": self.unpacked_bytes - dataset.nbytes}


def _attributes(group: Any) -> dict[str, Any]:
    """Only text and lists of text, which is all that Keras keeps in them."""
    found: dict[str, Any] = {}
    for name, value in group.attrs.items():
        if isinstance(value, str | bytes):
            found[_text(name)] = _text(value)
        elif isinstance(value, np.ndarray) and value.ndim == 1 and (value.dtype.kind in "OS" or not value.size):
            found[_text(name)] = [_text(item) for item in value]
    return found


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def listing(path: str, most_bytes: int, starting: Callable[[int], None] = lambda size: None) -> list[bytes]:
    """The pieces of the output. `starting` is told each object's size. An exception means a damaged file."""
    starting(0)
    with h5py.File(path, "r", locking=False) as file:
        lister = _Lister(file, most_bytes, starting)
        try:
            lister.add_all()
        except _RefusedError as error:
            return [json.dumps({"refusal": str(error)}).encode(), b"\n"]
        starting(most_bytes)
    return [json.dumps({"groups": lister.groups, "datasets": lister.datasets}).encode(), b"\n", *lister.unpacked]


def _watch(size: int) -> None:
    """End this process if it spends too long on one object. Only processor time counts."""
    signal.setitimer(signal.ITIMER_PROF, 1 + size / _SLOWEST_BYTES_A_SECOND)


def _limit(which: int, most: int) -> None:
    with suppress(ValueError, OSError):  # It is lower already, or this system has no such limit.
        resource.setrlimit(which, (most, most))


if __name__ == "__main__":
    budget = int(sys.argv[2])
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_AS, _SPARE_MEMORY_BYTES + 2 * budget)
    sys.stdout.buffer.writelines(listing(sys.argv[1], budget, _watch))
