"""Reads HDF5 files.

The HDF5 library can crash, or loop for ever, on a damaged file. So it runs in a process of its own, under limits, and
only lists what the file holds. The arrays are then read from the places that it gives.
"""

import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt

from tfkiln.errors import Error

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MOST_EXPANSION = 16
_SPARE_BYTES = 1 << 26
# No filter is loaded from a shared library, and NumPy reserves no memory for threads.
_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1"}


def most_unpacked(packed_bytes: int) -> int:
    """Weights barely compress, so a file that unpacks to more than this is built to exhaust memory."""
    return _SPARE_BYTES + _MOST_EXPANSION * packed_bytes


class Hdf5File:
    """`groups` gives each group's attributes. Paths have no leading slash. `shown` names the file in messages."""

    def __init__(
        self, file: BinaryIO, shown: str | Path, most_bytes: int, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        """`meanwhile` is work to do while the other process starts."""
        self._file, self._shown, self._meanwhile = file, shown, meanwhile
        header, _, self._unpacked = self._listing(most_bytes).partition(b"\n")
        listed = json.loads(header)
        if "refusal" in listed:
            raise Error(f"{shown} {listed['refusal']}")
        self.groups: dict[str, dict[str, str | list[str]]] = listed["groups"]
        self.datasets = {name: Dataset(self, name, entry) for name, entry in listed["datasets"].items()}

    def _listing(self, most_bytes: int) -> bytes:
        if importlib.util.find_spec("h5py") is None:
            raise Error("this needs the package h5py. Install it with: pip install h5py")
        # -P and the filter keep the current folder, where a model may have brought Python files, off the path.
        command = [sys.executable, "-P", "-m", "tfkiln.formats.hdf5_listing", str(self._file.name), str(most_bytes)]
        environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        with Popen(command, env=environment, stdin=DEVNULL, stdout=PIPE, stderr=DEVNULL) as lister:
            self._meanwhile()
            listing, _ = lister.communicate()
        if lister.returncode:
            raise self.damaged()
        return listing

    def damaged(self) -> Error:
        return Error(f"{self._shown} is damaged or cut short. Copy or download it again.")

    def read(self, entry: dict[str, Any]) -> npt.NDArray[Any]:
        shape = entry["shape"]
        if "strings" in entry:
            return np.array([text.encode(errors="surrogateescape") for text in entry["strings"]], object).reshape(shape)
        if "dtype" not in entry:
            raise self.damaged()
        dtype = _dtype(entry["dtype"])
        if "unpacked_at" in entry:
            array = np.frombuffer(self._unpacked, dtype, math.prod(shape), entry["unpacked_at"]).reshape(shape).copy()
        else:
            array = np.empty(shape, dtype)
            self._file.seek(min(entry["offset"], os.fstat(self._file.fileno()).st_size))
            if self._file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:  # type: ignore[attr-defined]
                raise self.damaged()
        return array if dtype.isnative else array.astype(dtype.newbyteorder())


@dataclass(frozen=True, eq=False)
class Dataset:
    file: Hdf5File
    path: str
    entry: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.entry["shape"] or ())

    def read(self) -> npt.NDArray[Any]:
        """A copy in memory. Strings are bytes."""
        return self.file.read(self.entry)


def _dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        scalar: type[np.generic] = ml_dtypes.bfloat16
        return np.dtype(scalar)
    return np.dtype(name)
