"""Calls a library from `--to c`, through the functions that its header declares."""

import ctypes
import json
import os
import shutil
import weakref
from collections.abc import Generator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from tfkiln import cancellation
from tfkiln.backends.native.export.interface import MANIFEST
from tfkiln.backends.native.loader import load_copy, shared_workers
from tfkiln.errors import Error, InvalidError, check_choice
from tfkiln.formats.string_arrays import ADDRESS, addresses_of, as_bytes, as_strings
from tfkiln.importers.locating import locate
from tfkiln.ir import Array, TensorType
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import STRING, dtype_named
from tfkiln.locks import new_lock
from tfkiln.runtime.feeds import gather_as_held, whole_feed

_SHOULD_STOP = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)

_loaded: weakref.WeakValueDictionary[tuple[int, ...], ctypes.CDLL] = weakref.WeakValueDictionary()


class _Options(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int),
        ("seed", ctypes.c_uint64),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("allocator", ctypes.c_void_p * 3),
    )


def is_library(path: Path) -> bool:
    """A folder that also holds a model is that model. Its library is native code, which nobody has asked to run."""
    if not (path / MANIFEST).is_file():
        return False
    try:
        locate(path)
    except Error:
        return True
    return False


class Library:
    """One instance of the model. It is called as a compiled model is, and its calls take turns."""

    def __init__(self, folder: Path) -> None:
        self.host_ops: set[str] = set()
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            self._name, self._described = manifest["name"], manifest["signatures"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(f"{folder} has no readable {MANIFEST}. Write it with `tfkiln convert --to c`.") from error
        self._library, self._lock = _open(folder, self._name), new_lock()
        self._is_busy, self._interruptions = False, list[BaseException]()
        self._model, workspace = ctypes.c_void_p(), np.empty(manifest["workspace_bytes"], np.uint8)
        options = _Options(workspace=workspace.ctypes.data, workspace_bytes=workspace.size)
        self._check(self._function("create")(ctypes.byref(options), ctypes.byref(self._model)))
        weakref.finalize(self, _destroy, self._function("destroy"), self._model, workspace).atexit = False
        if hasattr(self._library, f"{self._name}_stop_when"):  # Libraries from tfkiln 0.1 have none of these.
            self._function("use_workers")(self._model, shared_workers(self._library, f"{self._name}_workers"))
            watcher = _watch(self._interruptions)
            next(watcher)
            self._should_stop = _SHOULD_STOP(watcher.send)
            self._function("stop_when")(self._model, self._should_stop, None)
        self.signatures = {key: partial(self._call, signature) for key, signature in self._described.items()}

    def __call__(self, feed: Any = None, /, **named: Any) -> dict[str, Array]:
        return self.signatures[self.key_of(None)](feed, **named)

    def key_of(self, chosen: str | None) -> str:
        """By default the sole signature, or else `serving_default`."""
        key = chosen or (next(iter(self.signatures)) if len(self.signatures) == 1 else "serving_default")
        if not chosen and key not in self.signatures:
            raise Error(f"there is no default signature. Choose one of {list(self.signatures)}, or use run.signatures.")
        check_choice("signature", key, list(self.signatures))
        return key

    def types(self, key: str, side: Literal["inputs", "outputs"]) -> dict[str, TensorType]:
        return {port["name"]: _type_of(port) for port in self._described[key][side]}

    def reset(self) -> None:
        with self._lock:
            self._enter(self._function("reset"))

    def _function(self, name: str) -> Any:
        return self._library[f"{self._name}_{name}"]

    def _enter(self, function: Any, *arguments: Any) -> None:
        if self._is_busy:
            raise Error("this library is in the middle of a call, which a signal or a fork interrupted. Load another.")
        try:
            self._is_busy = True
            status = function(self._model, *arguments)
        finally:
            self._is_busy = False
        self._check(status)

    def _check(self, status: int) -> None:
        if self._interruptions:
            raise self._interruptions.pop()
        if status:
            explain = self._function("error")
            explain.restype = ctypes.c_char_p
            raise InvalidError(explain(self._model).decode(errors="replace"))

    def _call(self, signature: Any, feed: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        ports = signature["inputs"]
        feed = named if feed is None else dict(whole_feed(feed, named, [port["name"] for port in ports]))
        feed |= {
            port["name"]: _flat(port, feed[port["name"]]) for port in ports if port["flat"] and port["name"] in feed
        }
        types = {port["name"]: _type_of(port) for port in ports if not port["optional"] or port["name"] in feed}
        given = zip(types.items(), gather_as_held(feed, types, {}), strict=True)
        arrays = {name: addresses_of(array) if type.dtype == STRING else array for (name, type), array in given}
        inputs, outputs = np.zeros(1, _struct(ports)), np.zeros(1, _struct(signature["outputs"]))
        for name, array in arrays.items():
            inputs[0][f"_{name}"] = (array.ctypes.data, array.shape)
        with self._lock:
            self._enter(self._library[signature["function"]], inputs.ctypes, outputs.ctypes)
            return {
                port["name"]: _copied(port, *made) for port, made in zip(signature["outputs"], outputs[0], strict=True)
            }


def _watch(interruptions: list[BaseException]) -> Generator[bool, None, None]:
    """Answers the library's question whether to stop, and keeps the exception that is the reason.

    A signal's handler runs as soon as Python does, before a function could have entered a `try`, and ctypes would drop
    what it raised. A generator wakes up inside its `try`.
    """
    should_stop = False
    while True:
        try:
            while True:
                yield should_stop
                cancellation.check()
                should_stop = False
        except GeneratorExit:
            return
        except BaseException as error:
            interruptions[:], should_stop = [error], True


def _open(folder: Path, name: str) -> ctypes.CDLL:
    """Instances share one private copy, and with it the weights, for as long as the file stays the same."""
    try:
        with (folder / f"lib{name}.so").open("rb") as file:
            status = os.fstat(file.fileno())
            version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns

            def write(copy: BinaryIO) -> None:
                file.seek(0)
                shutil.copyfileobj(file, copy)
                if copy.tell() != status.st_size or os.fstat(file.fileno()).st_mtime_ns != status.st_mtime_ns:
                    raise Error(f"{file.name} changed while it was being loaded. Load it again.")

            library = _loaded[version] = _loaded.get(version) or load_copy(write)
            return library
    except OSError as error:
        cause = error.strerror or error
        raise Error(f"cannot load lib{name}.so: {cause}. Build it for this machine: make -C {folder}") from error


def _destroy(destroy: Any, model: ctypes.c_void_p, _workspace: Array) -> None:
    destroy(model)


def _flat(port: Any, value: Any) -> Array:
    return np.ravel(as_strings(port["name"], value) if port["dtype"] == STRING.name else value)


def _type_of(port: Any) -> TensorType:
    sizes = (symbol(f"{port['name']}[{axis}]") if size is None else size for axis, size in enumerate(port["shape"]))
    return TensorType(dtype_named(port["dtype"]), tuple(sizes))


def _struct(ports: list[Any]) -> np.dtype[Any]:
    members = [(f"_{port['name']}", [("data", np.uintp), ("shape", np.int64, (len(port["shape"]),))]) for port in ports]
    return np.dtype(members, align=True)


def _copied(port: Any, data: int, shape: Array) -> Array:
    dtype = dtype_named(port["dtype"])
    array = np.empty(shape.tolist(), ADDRESS if dtype == STRING else dtype.numpy)
    ctypes.memmove(array.ctypes.data, int(data), array.nbytes)
    return as_bytes(array) if dtype == STRING else array
