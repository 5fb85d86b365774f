"""The values that an op's attributes may have.

They are immutable: bool, int, float, str, DType, TensorType, a symbolic dimension, a NumPy array, the classes here, and
tuples of those. Bytes that are not UTF-8 are a str with surrogate escapes. An array is never written to, and a splat
has zero strides.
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
    """Identifies an array by where its elements are.

    It keeps the array alive, so that no other can reuse the address.
    """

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
    """A hashable key that is equal only for equal attributes.

    Large arrays are compared by address, so that weights are never read.
    """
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
