"""Loads shared libraries from private copies, so that what later happens to their files cannot reach this process."""

import _ctypes
import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from tfkiln.backends.native.compilers import temporary_places
from tfkiln.files import draft_folder

_serial_numbers = itertools.count()
_first_with_workers: list[tuple[ctypes.CDLL, int]] = []


def load_copy(write: Callable[[BinaryIO], object]) -> ctypes.CDLL:
    """`write` puts the library's bytes in a file. It is unloaded when the result goes, or else raises `OSError`."""
    library = _from_memory(write) or _from_temporary_file(write)
    if sys.platform != "win32":
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def shared_workers(library: ctypes.CDLL, function: str) -> ctypes.c_void_p:
    """The threads that all native code in this process shares: those of the first library to offer any.

    They run that library's code, so it stays loaded.
    """
    if not _first_with_workers:
        offer = library[function]
        offer.restype = ctypes.c_void_p
        _first_with_workers.append((library, offer()))
    return ctypes.c_void_p(_first_with_workers[0][1])


def _from_memory(write: Callable[[BinaryIO], object]) -> ctypes.CDLL | None:
    """This needs no folder that can be written, or that allows execution."""
    if not hasattr(os, "memfd_create"):
        return None
    with suppress(OSError), os.fdopen(os.memfd_create("tfkiln"), "wb") as file:
        write(file)
        file.flush()
        # The loader takes a path that it has seen for the library that it has, and descriptors' numbers are used
        # again. So each path is spelt differently, with a serial number in binary.
        padding = f"{next(_serial_numbers):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/fd/{padding}{file.fileno()}")
    return None


def _from_temporary_file(write: Callable[[BinaryIO], object]) -> ctypes.CDLL:
    failure = OSError("there is no temporary folder to copy it to")
    for place in temporary_places():
        with draft_folder(place) as folder:
            path = folder / "library.so"
            try:
                with path.open("wb") as file:
                    write(file)
                return ctypes.CDLL(str(path))
            except OSError as error:
                failure = OSError(str(error).removeprefix(f"{path}: "))
    raise failure
