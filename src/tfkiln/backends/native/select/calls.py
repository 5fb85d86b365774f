"""The op `native.kernel`: a call of a C function, described as the struct that the function takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from tfkiln.backends.native.schedule.nests import Node
from tfkiln.ir import Dim, Function, OpSpec, Symbolic, Value
from tfkiln.ir.dims import max_dim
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


class Reading(NamedTuple):
    """Which fields of a `kiln_operand` apply. One that `is_scalar` has a number for each row."""

    repeats: bool
    wraps: bool
    is_scalar: bool
    is_short: bool


@dataclass(frozen=True)
class Expression:
    """The body of a `kiln_map_function`, whose result is its last node."""

    nodes: tuple[Node, ...]
    readings: tuple[Reading, ...]

    def __str__(self) -> str:
        return f"map({' '.join(node.kind for node in self.nodes if node.operands)})"


@dataclass(frozen=True)
class Struct:
    """A braced initialiser, or with a `type`, a pointer to a compound literal. An array's fields have no names."""

    type: str
    fields: tuple[tuple[str, Field], ...]

    def leaves(self) -> Iterator[Field]:
        for _, field in self.fields:
            yield from field.leaves() if isinstance(field, Struct) else [field]

    def map(self, change: Callable[[Field], Field]) -> Struct:
        changed = (field.map(change) if isinstance(field, Struct) else change(field) for _, field in self.fields)
        return Struct(self.type, tuple(zip((name for name, _ in self.fields), changed, strict=True)))


Field: TypeAlias = Dim | float | str | Pointer | Slot | Struct | Expression
"""A string is the name of a C constant or function."""


def struct(type: str = "", /, **fields: Field | Value | None) -> Struct:
    """Fields that are None are left out, so C makes them zero. A value stands for its address."""
    given = ((name, field) for name, field in fields.items() if field is not None)
    return Struct(type, tuple((name, Pointer(field) if isinstance(field, Value) else field) for name, field in given))


def structs(type: str, items: Sequence[Struct]) -> Struct:
    return Struct(f"{type}[]", tuple(("", item) for item in items))


@dataclass(frozen=True)
class KernelCall:
    function: str
    layer: Struct
    scratch_floats: Dim = 0
    """What each thread needs."""

    @property
    def functions(self) -> list[str]:
        """Itself, and then the kernels and multipliers that its struct names."""
        return [self.function, *(leaf for leaf in self.layer.leaves() if isinstance(leaf, str) and leaf in _SOURCES)]

    @property
    def sources(self) -> set[str]:
        """The files in `kernels/` that must be linked."""
        return {f"{name}.c" for function in self.functions for name in ("threads", *_SOURCES[function])}

    def render(
        self,
        thread: str,
        operands: Sequence[str],
        results: Sequence[str],
        size: Callable[[Dim], str],
        function_for: Callable[[Expression], str],
    ) -> str:
        """One C statement, given C expressions for the thread, the op's buffers, any size and any map's function."""

        def text(field: Field) -> str:
            if isinstance(field, Struct):
                items = (f".{name} = {text(inner)}" if name else text(inner) for name, inner in field.fields)
                braces = "{" + ", ".join(items) + "}"
                if field.type.endswith("[]"):
                    return f"({field.type}){braces}"
                return f"&({field.type}){braces}" if field.type else braces
            if isinstance(field, Expression):
                return function_for(field)
            if isinstance(field, Slot):
                start = results[0] if field.operand is None else operands[field.operand]
                return f"(void *)({start})" if field.offset == 0 else f"(float *)({start}) + ({size(field.offset)})"
            if isinstance(field, float):
                return _float_literal(field)
            return size(field) if isinstance(field, Symbolic) else str(field)

        return f"{self.function}({thread}, {text(self.layer)});"


def scratch_floats(function: Function) -> Dim:
    """What each thread needs for any op of `function`. It depends only on the sizes of the arguments."""
    needs = dict.fromkeys(
        op.attrs["call"].scratch_floats if op.name == KERNEL else op.attrs.get("scratch_floats", 0)
        for op in function.walk()
    )
    fixed: Dim = max((need for need in needs if isinstance(need, int)), default=0)
    return reduce(max_dim, (need for need in needs if not isinstance(need, int)), fixed)


_DENSE = ("dense", "patches", "panel", "weights")
_SOURCES = {
    "kiln_attention": ("attention", "panel", "rows"),
    **dict.fromkeys(("kiln_best_column", "kiln_best_scores"), ("best_column", "rows", *_DENSE)),
    "kiln_correlate": ("correlation", "panel"),
    "kiln_dense": _DENSE,
    "kiln_multiply_sparse": ("sparse",),
    "kiln_multiply_strided": ("strided", "rows"),
    "kiln_winograd": ("winograd", *_DENSE),
    **dict.fromkeys(("kiln_chain", "kiln_elementwise"), ("chain",)),
    "kiln_integer_dense": ("integer",),
    "kiln_integer_depthwise": ("integer_depthwise",),
    **dict.fromkeys(("kiln_depthwise", "kiln_average_pool", "kiln_max_pool", "kiln_max_pool_over_zeros"), ("sliding",)),
}


def _float_literal(number: float) -> str:
    if math.isfinite(number):
        return f"{np.float32(number)!s}f"
    return '__builtin_nanf("")' if math.isnan(number) else "-" * (number < 0) + "__builtin_inff()"
