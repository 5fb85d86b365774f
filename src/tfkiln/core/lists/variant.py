"""What lists and optionals have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Set

from tfkiln.core import Builder, Compound, Lowered, Tensor, conform
from tfkiln.errors import UnsupportedError
from tfkiln.ir.dims import symbols_of


class Variant(Compound):
    @abstractmethod
    def with_leaves(self, leaves: Iterator[Tensor]) -> Variant: ...

    @abstractmethod
    def placeholder(self, b: Builder, unbound: Set[str]) -> Variant:
        """An empty value in this layout, made without this one's leaves and without the symbols in `unbound`."""

    @abstractmethod
    def add(self, other: Lowered) -> Variant: ...

    @abstractmethod
    def zeros_like(self) -> Variant: ...


def as_variant(value: Lowered) -> Variant:
    if not isinstance(value, Variant):
        raise mismatch()
    return value


def mismatch() -> UnsupportedError:
    return UnsupportedError(
        "a list or an optional meets a variant of another kind here, such as one that a dataset made.",
        "Stack the list into a tensor first.",
    )


def placeholder(b: Builder, like: Lowered, unbound: Set[str]) -> Lowered:
    if not isinstance(like, Tensor):
        return as_variant(like).placeholder(b, unbound)
    return zeros_for(b, like, unbound)


def zeros_for(b: Builder, like: Tensor, unbound: Set[str]) -> Tensor:
    """Zeros in the shape of `like`, where a size that uses an `unbound` symbol is 0."""
    return b.zeros([0 if symbols_of([dim]) & unbound else dim for dim in like.type.dims or ()], like.dtype)


def add(ours: Lowered, theirs: Lowered) -> Lowered:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours + conform(theirs, ours.shape)
    return as_variant(ours).add(theirs)


def zeros_like(value: Lowered) -> Lowered:
    return (
        value.builder.zeros(value.shape, value.dtype) if isinstance(value, Tensor) else as_variant(value).zeros_like()
    )
