"""Loads a built function into this process. Nothing here needs the compiler's passes."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfkiln.backends.native.toolchain import Toolchain, is_intact
from tfkiln.backends.target import Image
from tfkiln.errors import InvalidError
from tfkiln.ir import Array
from tfkiln.ir.dtypes import dtype_named

Executable: TypeAlias = Callable[..., Sequence[Array]]

ENTRY = "kiln_entry"
make_dense = partial(np.require, requirements=["C", "A"])


class Parts(NamedTuple):
    """Threads may each take a part of the batch, of at least `least_rows`. `batched` marks the inputs that have it."""

    least_rows: int
    batched: Sequence[bool]


@dataclass(frozen=True)
class Program:
    """A shared library, and what its entry needs. `inputs` and `outputs` have the dtype's name and the rank of each."""

    library: Path
    constants: Sequence[Array]
    inputs: Sequence[tuple[str, int]]
    outputs: Sequence[tuple[str, int]]
    slot_count: int
    parts: Parts | None

    def image(self) -> Image:
        return Image([str(self.library), self.inputs, self.outputs, self.slot_count, self.parts], self.constants)

    @classmethod
    def from_image(cls, image: Image) -> "Program | None":
        """None if its library has left the cache."""
        library, *layout = image.header
        return cls(Path(library), image.arrays, *layout) if is_intact(Path(library)) else None


class _Description(ctypes.Structure):
    """`kiln_program` in bridge.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("function", "constants", "seconds", "ranks", "widths", "batched")),
        *((name, ctypes.c_int) for name in ("inputs", "outputs", "dimensions", "slots", "threads", "least_rows")),
        *((name, ctypes.py_object) for name in ("dtypes", "empty", "make_dense", "error")),
    )


def bridge_library(toolchain: Toolchain) -> Path:
    return toolchain.shared_library('#include "bridge.c"\n', ["context.c", "threads.c"])


def load(program: Program, threads: int | None = None, seconds: Array | None = None) -> Executable:
    """A built-in function from arrays to a tuple of new arrays. It releases the GIL, and calls may overlap."""
    library, tensors = ctypes.CDLL(str(program.library)), [*program.inputs, *program.outputs]
    constants = [make_dense(constant) for constant in program.constants]
    dtypes = [dtype_named(name).numpy for name, _ in tensors]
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
        dtypes=tuple(dtypes[len(program.inputs) :]),
        empty=np.empty,
        make_dense=make_dense,
        error=InvalidError,
    )
    bind = ctypes.PyDLL(str(bridge_library(Toolchain()))).kiln_bind
    bind.argtypes, bind.restype = (ctypes.c_void_p, ctypes.py_object), ctypes.py_object
    executable: Executable = bind(ctypes.byref(description), (description, tables, constants))
    return executable
