"""Attributes are plain, immutable Python values, and the few classes here.

bool, int, float, str (bytes that are not UTF-8 as surrogate escapes), DType, TensorType, a symbolic dimension, a NumPy
array (never written to; a splat has zero strides), and tuples of those.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfkiln.ir.dims import Dim, Shape, Symbolic, substitute

_LARGEST_COMPARED_BY_CONTENT = 256


@dataclass(frozen=True)
class SymbolRef:
    """Names a function of the module."""

    name: str


@dataclass(frozen=True)
class PartialShape:
    """TensorFlow's shape attribute: `OPEN` for an unknown size, and no `dims` for an unknown rank."""

    dims: Shape | None


@dataclass(frozen=True)
class _Address:
    """Where an array's elements are. It keeps the array alive, so that no other can come to lie there."""

    place: tuple[Any, ...]
    array: Any = field(compare=False)


def symbolic_parts(attribute: Any) -> Iterator[Symbolic]:
    if isinstance(attribute, Symbolic):
        yield attribute
    elif isinstance(attribute, tuple):
        for item in attribute:
            yield from symbolic_parts(item)


def substitute_attribute(attribute: Any, sizes: Mapping[str, Dim]) -> Any:
    if isinstance(attribute, Symbolic):
        return substitute(attribute, sizes)
    if type(attribute) is tuple:
        return tuple(substitute_attribute(item, sizes) for item in attribute)
    return attribute


def attribute_key(attribute: Any) -> Any:
    """Hashable, and equal only for equal attributes. Large arrays go by address, so that weights stay unread."""
    if isinstance(attribute, np.ndarray):
        if attribute.size > _LARGEST_COMPARED_BY_CONTENT:
            return _Address((attribute.dtype, attribute.shape, attribute.strides, attribute.ctypes.data), attribute)
        content = tuple(attribute.flat) if attribute.dtype == object else attribute.tobytes()
        return attribute.dtype, attribute.shape, content
    if isinstance(attribute, float):
        return attribute.hex()
    if isinstance(attribute, tuple | list):
        return tuple(map(attribute_key, attribute))
    if isinstance(attribute, dict):
        return tuple(sorted((name, attribute_key(item)) for name, item in attribute.items()))
    return attribute
