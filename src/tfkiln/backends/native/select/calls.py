"""The op `native.kernel`: a call of a C function, described as the struct that the function takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tfkiln.ir import Dim, OpSpec, Symbolic, Value
from tfkiln.ir.specs import register_spec

KERNEL = "native.kernel"
register_spec(KERNEL, OpSpec(pure=True))


@dataclass(frozen=True)
class Pointer:
    """The address of a float inside a value."""

    value: Value
    offset: Dim = 0


@dataclass(frozen=True)
class Slot:
    """A `Pointer` once its value has become the op's operand number `operand`, or for None, the op's result."""

    operand: int | None
    offset: Dim


@dataclass(frozen=True)
class Struct:
    """A braced initialiser, or with a `type`, a pointer to a compound literal."""

    type: str
    fields: tuple[tuple[str, Field], ...]

    def leaves(self) -> Iterator[Field]:
        for _, field in self.fields:
            yield from field.leaves() if isinstance(field, Struct) else [field]

    def map(self, change: Callable[[Field], Field]) -> Struct:
        changed = (field.map(change) if isinstance(field, Struct) else change(field) for _, field in self.fields)
        return Struct(self.type, tuple(zip((name for name, _ in self.fields), changed, strict=True)))


Field: TypeAlias = Dim | float | str | Pointer | Slot | Struct
"""A string is the name of a C constant."""


def struct(type: str = "", /, **fields: Field | Value | None) -> Struct:
    """Fields that are None are left out, so C makes them zero. A value stands for its address."""
    given = ((name, field) for name, field in fields.items() if field is not None)
    return Struct(type, tuple((name, Pointer(field) if isinstance(field, Value) else field) for name, field in given))


@dataclass(frozen=True)
class KernelCall:
    function: str
    layer: Struct
    scratch_floats: int = 0
    """What each thread needs."""

    @property
    def sources(self) -> tuple[str, ...]:
        """The files in `kernels/` that must be linked."""
        return tuple(f"{name}.c" for name in ("threads", *_SOURCES[self.function]))

    def render(self, thread: str, operands: Sequence[str], results: Sequence[str], size: Callable[[Dim], str]) -> str:
        """One C statement, given C expressions for the thread, the op's buffers and any size."""

        def text(field: Field) -> str:
            if isinstance(field, Struct):
                braces = "{" + ", ".join(f".{name} = {text(inner)}" for name, inner in field.fields) + "}"
                return f"&({field.type}){braces}" if field.type else braces
            if isinstance(field, Slot):
                start = results[0] if field.operand is None else operands[field.operand]
                return start if field.offset == 0 else f"(float *)({start}) + ({size(field.offset)})"
            if isinstance(field, float):
                return _float_literal(field)
            return size(field) if isinstance(field, Symbolic) else str(field)

        return f"{self.function}({thread}, {text(self.layer)});"


_SOURCES = {
    "kiln_attention": ("attention", "panel", "rows"),
    "kiln_best_column": ("best_column", "dense", "panel", "rows", "weights"),
    "kiln_dense": ("dense", "panel", "weights"),
    "kiln_integer_dense": ("integer", "dense", "panel", "weights"),
    "kiln_integer_winograd": ("winograd", "integer", "dense", "panel", "weights"),
    "kiln_matmul": ("matmul", "panel", "rows"),
    "kiln_round": ("integer", "dense", "panel", "weights"),
    "kiln_separable": ("separable", "dense", "panel", "weights"),
    "kiln_slide": ("sliding", "panel"),
    "kiln_winograd": ("winograd", "dense", "panel", "weights"),
}


def _float_literal(number: float) -> str:
    if math.isfinite(number):
        return f"{np.float32(number)!s}f"
    return '__builtin_nanf("")' if math.isnan(number) else "-" * (number < 0) + "__builtin_inff()"
