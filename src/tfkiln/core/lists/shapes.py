"""What a model says about the shape of a list's elements, which is often not much."""

from typing import TypeAlias

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import Dim, Shape
from tfkiln.ir.dtypes import I32

Hint: TypeAlias = tuple[Tensor, ...] | None
"""An `element_shape`: an int32 scalar for each axis, -1 where the size is left open. None leaves the rank open."""


def hint_of(element_shape: Tensor) -> Hint:
    dims = element_shape.type.dims
    if not dims or not isinstance(dims[0], int):
        return None
    return tuple(element_shape[axis].astype(I32) for axis in range(dims[0]))


def exactly(b: Builder, shape: Shape) -> Hint:
    return tuple(b.from_dims(dim) for dim in shape)


def known_size(scalar: Tensor) -> Dim | None:
    """The scalar's value as a size, or None if that depends on data."""
    (entry,) = scalar.builder.known_entries(scalar)
    return None if isinstance(entry, int) and entry < 0 else entry


def is_open(size: Tensor) -> bool:
    return size.constant is not None and bool(size.constant < 0)


def merged(ours: Hint, theirs: Hint) -> Hint:
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    if len(ours) != len(theirs):
        raise InvalidError(f"the elements of this list have rank {len(ours)}, not {len(theirs)}")
    return tuple(map(_merged_size, ours, theirs))


def _merged_size(ours: Tensor, theirs: Tensor) -> Tensor:
    if is_open(theirs) or known_size(ours) is not None:
        return ours
    return theirs if is_open(ours) or known_size(theirs) is not None else core.maximum(ours, theirs)


def full_shape(b: Builder, hint: Hint) -> Shape:
    """The shape of the zeros that a list gives when nothing has been written to it."""
    if hint is None or any(map(is_open, hint)):
        raise InvalidError("this list is read before anything is written to it, and its element_shape is not complete")
    return tuple(map(b.dim, hint))


def fitted(x: Tensor, hint: Hint, leading: int = 0) -> Tensor:
    """Require the axes of `x` after the `leading` ones to have the sizes that `hint` is known to give."""
    if hint is None:
        return x
    if x.rank != leading + len(hint):
        raise InvalidError(f"an element has shape {list(x.shape[leading:])}, but its list holds rank {len(hint)}")
    sizes = [
        dim if (known := known_size(size)) is None else known for dim, size in zip(x.shape[leading:], hint, strict=True)
    ]
    return core.conform(x, (*x.shape[:leading], *sizes), "what this list holds")


def matches(b: Builder, hint: Hint, shape: tuple[Dim | None, ...]) -> Tensor:
    """Whether `hint` allows the sizes that `shape` gives."""
    allowed = b.constant(True)
    if hint is not None and len(hint) != len(shape):
        return b.constant(False)
    for size, dim in zip(hint or (), shape, strict=False):
        if dim is not None and not is_open(size):
            allowed &= (size < 0) | core.equal(size, dim)
    return allowed
