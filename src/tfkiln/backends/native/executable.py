"""Loads a built function into this process. Nothing here needs the compiler's passes."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfkiln import cancellation
from tfkiln.backends.native.loader import load_copy, shared_workers
from tfkiln.backends.native.text.crossing import Crossing
from tfkiln.backends.native.toolchain import Toolchain
from tfkiln.backends.target import Image
from tfkiln.errors import Error, InvalidError
from tfkiln.formats.string_arrays import ADDRESS
from tfkiln.ir import Array
from tfkiln.ir.dtypes import dtype_named
from tfkiln.locks import new_lock

Executable: TypeAlias = Callable[..., Sequence[Array]]

ENTRY = "kiln_entry"
make_dense = partial(np.require, requirements=["C", "A"])

_bridge_lock = new_lock()


class Parts(NamedTuple):
    """Threads may each take a part of the batch, of at least `least_rows`. `batched` marks the inputs that have it."""

    least_rows: int
    batched: Sequence[bool]


@dataclass(frozen=True)
class Program:
    """A shared library, and what its entry needs. `inputs` and `outputs` have the dtype's name and the rank of each."""

    code: bytes
    constants: Sequence[Array]
    inputs: Sequence[tuple[str, int]]
    outputs: Sequence[tuple[str, int]]
    slot_count: int
    parts: Parts | None

    def image(self) -> Image:
        layout = [self.inputs, self.outputs, self.slot_count, self.parts]
        return Image(layout, [np.frombuffer(self.code, np.uint8), *self.constants])

    @classmethod
    def from_image(cls, image: Image) -> "Program":
        code, *constants = image.arrays
        return cls(code.tobytes(), constants, *image.header)


class _Description(ctypes.Structure):
    """`kiln_program` in bridge.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("function", "constants", "seconds", "ranks", "widths", "batched")),
        *((name, ctypes.c_int) for name in ("inputs", "outputs", "dimensions", "slots", "threads", "least_rows")),
        ("head_bytes", ctypes.c_ssize_t),
        ("workers", ctypes.c_void_p),
        ("ndarray", ctypes.py_object),
        *((name, ctypes.py_object) for name in ("dtypes", "empty", "adopt", "make_dense", "error", "check", "finish")),
    )


def _adopt(owner: object, address: int, size: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array in memory that lasts as long as `owner` does."""
    interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
    return np.ndarray(shape, dtype, np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)))


def _load_code(code: bytes) -> ctypes.CDLL:
    try:
        return load_copy(lambda file: file.write(code))
    except OSError as error:
        raise Error(
            f"cannot load the compiled model: {error}. Check that CC builds for this machine, and set TMPDIR to a "
            "folder from which programs may run."
        ) from error


def load_bridge() -> ctypes.CDLL:
    with _bridge_lock:  # A second copy would be unloaded while its functions were in use.
        return _bridge()


@cache
def _bridge() -> ctypes.CDLL:
    return _load_code(Toolchain().shared_library('#include "bridge.c"\n', ["context.c", "threads.c"]))


def load(program: Program, threads: int | None = None, seconds: Array | None = None) -> Executable:
    """A built-in function from arrays to a tuple of new arrays. It releases the GIL, and calls may overlap."""
    library, bridge, tensors = _load_code(program.code), load_bridge(), [*program.inputs, *program.outputs]
    constants = [make_dense(constant) for constant in program.constants]
    dtypes = [ADDRESS if name == "string" else dtype_named(name).numpy for name, _ in tensors]
    strings = Crossing(library, program.inputs, program.outputs)
    least_rows, batched = program.parts or (0, [])
    tables: dict[str, Any] = {
        "constants": np.array([constant.ctypes.data for constant in constants], np.uintp),
        "seconds": np.zeros(0) if seconds is None else seconds,
        "ranks": np.array([rank for _, rank in tensors], np.intc),
        "widths": np.array([dtype.itemsize for dtype in dtypes], np.intc),
        "batched": np.array(batched, bool),
    }
    description = _Description(
        function=ctypes.c_void_p.in_dll(library, ENTRY),
        **{name: table.ctypes.data for name, table in tables.items()},
        inputs=len(program.inputs),
        outputs=len(program.outputs),
        dimensions=sum(rank for _, rank in tensors),
        slots=program.slot_count,
        threads=threads or 0,
        least_rows=least_rows,
        workers=shared_workers(bridge, "kiln_bridge_workers"),
        head_bytes=object.__basicsize__,
        ndarray=np.ndarray,
        dtypes=tuple(dtypes),
        empty=np.empty,
        adopt=_adopt,
        make_dense=make_dense,
        error=InvalidError,
        finish=strings.finish if strings.outputs else None,
        check=cancellation.check,
    )
    bind = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object)(("kiln_bind", bridge))
    executable: Executable = bind(ctypes.byref(description), (description, tables, constants, library))
    return strings.around(executable)
