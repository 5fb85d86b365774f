"""Calls a library from `--to c`, through the functions that its header declares."""

import ctypes
import json
import tempfile
import threading
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.backends.native.export.interface import MANIFEST
from tfkiln.errors import Error, InvalidError
from tfkiln.ir import Array, TensorType
from tfkiln.ir.dims import symbol
from tfkiln.ir.dtypes import dtype_named
from tfkiln.runtime.feeds import gather_feed, whole_feed


class _Options(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int),
        ("seed", ctypes.c_uint64),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("allocator", ctypes.c_void_p * 3),
    )


class Library:
    """One instance of the model. It is called as a compiled model is, and its calls take turns."""

    def __init__(self, folder: Path) -> None:
        self.host_ops: set[str] = set()
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            self._name, described = manifest["name"], manifest["signatures"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Error(f"{folder} has no readable {MANIFEST}. Write it with `tfkiln convert --to c`.") from error
        self._library, self._lock = _open(folder, self._name), threading.Lock()
        self._model, workspace = ctypes.c_void_p(), np.empty(manifest["workspace_bytes"], np.uint8)
        options = _Options(workspace=workspace.ctypes.data, workspace_bytes=workspace.size)
        self._check(self._function("create")(ctypes.byref(options), ctypes.byref(self._model)))
        weakref.finalize(self, _destroy, self._function("destroy"), self._model, workspace).atexit = False
        self.signatures = {key: partial(self._call, signature) for key, signature in described.items()}

    def __call__(self, feed: Any = None, /, **named: Any) -> dict[str, Array]:
        key = next(iter(self.signatures)) if len(self.signatures) == 1 else "serving_default"
        if key not in self.signatures:
            raise Error(
                f"there is no default signature. Call run.signatures[key], with one of {list(self.signatures)}."
            )
        return self.signatures[key](feed, **named)

    def reset(self) -> None:
        with self._lock:
            self._check(self._function("reset")(self._model))

    def _function(self, name: str) -> Any:
        return self._library[f"{self._name}_{name}"]

    def _check(self, status: int) -> None:
        if status:
            explain = self._function("error")
            explain.restype = ctypes.c_char_p
            raise InvalidError(explain(self._model).decode(errors="replace"))

    def _call(self, signature: Any, feed: Mapping[str, Any] | None = None, /, **named: Any) -> dict[str, Array]:
        ports = signature["inputs"]
        feed = named if feed is None else dict(whole_feed(feed, named, [port["name"] for port in ports]))
        feed |= {port["name"]: np.ravel(feed[port["name"]]) for port in ports if port["flat"] and port["name"] in feed}
        types = {port["name"]: _type_of(port) for port in ports if not port["optional"] or port["name"] in feed}
        arrays = dict(zip(types, gather_feed(feed, types, {}), strict=True))
        inputs, outputs = np.zeros(1, _struct(ports)), np.zeros(1, _struct(signature["outputs"]))
        for name, array in arrays.items():
            inputs[0][f"_{name}"] = (array.ctypes.data, array.shape)
        with self._lock:
            self._check(self._library[signature["function"]](self._model, inputs.ctypes, outputs.ctypes))
            return {
                port["name"]: _copied(port, *made) for port, made in zip(signature["outputs"], outputs[0], strict=True)
            }


def _open(folder: Path, name: str) -> ctypes.CDLL:
    """Under a new name, because the loader would take a rebuilt library for one that it already has."""
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch) / "library.so"
        link.symlink_to((folder / f"lib{name}.so").resolve())
        try:
            return ctypes.CDLL(str(link))
        except OSError as error:
            cause = str(error).removeprefix(f"{link}: ")
            raise Error(f"cannot load lib{name}.so: {cause}. Build it for this machine: make -C {folder}") from error


def _destroy(destroy: Any, model: ctypes.c_void_p, _workspace: Array) -> None:
    destroy(model)


def _type_of(port: Any) -> TensorType:
    sizes = (symbol(f"{port['name']}[{axis}]") if size is None else size for axis, size in enumerate(port["shape"]))
    return TensorType(dtype_named(port["dtype"]), tuple(sizes))


def _struct(ports: list[Any]) -> np.dtype[Any]:
    members = [(f"_{port['name']}", [("data", np.uintp), ("shape", np.int64, (len(port["shape"]),))]) for port in ports]
    return np.dtype(members, align=True)


def _copied(port: Any, data: int, shape: Array) -> Array:
    array = np.empty(shape.tolist(), dtype_named(port["dtype"]).numpy)
    ctypes.memmove(array.ctypes.data, int(data), array.nbytes)
    return array
