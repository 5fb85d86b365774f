"""Attribute values that keep MLIR's exact spelling. Most subclass a plain value, so passes need not know of them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tfkiln.ir.attributes import SymbolRef
from tfkiln.ir.types import TensorType

# Keys of `Module.attrs` that hold parts of a module and not attributes of it.
GLOBALS = "tfkiln.globals"
"""A block of the top-level ops that are not functions, such as `tf_saved_model.global_tensor`."""
NESTED = "tfkiln.nested"
"""A tuple of the modules inside this one."""


class TypedInt(int):
    """An integer whose type is not `i64`."""

    type: str

    def __new__(cls, value: int, type: str = "i32") -> TypedInt:
        self = super().__new__(cls, value)
        self.type = type
        return self


class TypedFloat(float):
    """A float whose type is not the one that a plain float is printed with."""

    type: str

    def __new__(cls, value: float, type: str = "f64") -> TypedFloat:
        self = super().__new__(cls, value)
        self.type = type
        return self


class DenseArray(tuple[Any, ...]):
    """`array<i32: 1, 2>`"""

    type: str

    def __new__(cls, items: Iterable[Any], type: str = "i32") -> DenseArray:
        self = super().__new__(cls, items)
        self.type = type
        return self


@dataclass(frozen=True)
class Unit:
    """MLIR's unit attribute, which has no value: only its presence matters."""


UNIT = Unit()


@dataclass(frozen=True)
class Verbatim:
    """An attribute that is carried as its text: one of a dialect that we do not know, or a constant without data."""

    text: str


@dataclass(frozen=True)
class BoundFunction(SymbolRef):
    """`#tf_type.func<@name, {attrs}>`"""

    attrs: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class FunctionType:
    inputs: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
