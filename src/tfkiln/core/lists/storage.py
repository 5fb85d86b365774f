"""The two ways to store elements that are not plain columns of tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.core.folding import is_tracked
from tfkiln.core.lists.columns import Column, Even, where, with_room
from tfkiln.ir import Dim, DType, Shape

if TYPE_CHECKING:
    from tfkiln.core.lists.variant import Variant


@dataclass(frozen=True)
class Repeated:
    """Storage for a list whose elements are all the same small integer tensor, with entries known at compile time.

    A loop saves shapes in lists for its gradient. This keeps them known when they are popped.
    """

    entries: tuple[Dim, ...]
    shape: Shape
    dtype: DType

    @staticmethod
    def of(item: core.Lowered) -> Repeated | None:
        if not isinstance(item, Tensor) or not item.dtype.is_integer or not is_tracked(item.type):
            return None
        entries = item.builder.known_entries(item)
        known = tuple(entry for entry in entries if entry is not None)
        return Repeated(known, item.shape, item.dtype) if len(known) == len(entries) else None

    @property
    def layout(self) -> Hashable:
        return self

    def leaves(self) -> list[Tensor]:
        return []

    def with_leaves(self, _: Iterator[Tensor]) -> Repeated:
        return self

    def item(self, b: core.Builder) -> Tensor:
        return b.from_dims(np.asarray(self.entries, object).reshape(self.shape), self.dtype)

    def spelt_out(self, length: Tensor) -> Even:
        b = length.builder
        (slots,) = with_room(b.zeros([0], self.dtype), length).shape
        filled = b.iota(slots) < length
        return Even(where(filled, core.broadcast_to(self.item(b), (slots, *self.shape))), filled)


@dataclass(frozen=True, eq=False)
class Nested:
    """Storage for a list of lists or of optionals, which share the layout of `sample`. Each leaf has a column."""

    sample: Variant
    columns: tuple[Column, ...]

    @staticmethod
    def empty(slots: Tensor, sample: Variant) -> Nested:
        return Nested(sample, tuple(Even.empty(slots, leaf.shape, leaf.dtype) for leaf in sample.leaves()))

    @property
    def layout(self) -> Hashable:
        return self.sample.layout, tuple(column.layout for column in self.columns)

    def leaves(self) -> list[Tensor]:
        return [leaf for column in self.columns for leaf in column.leaves()]

    def with_leaves(self, leaves: Iterator[Tensor]) -> Nested:
        return replace(self, columns=tuple(column.with_leaves(leaves) for column in self.columns))

    def map_slots(self, change: Callable[[Tensor], Tensor]) -> Nested:
        return replace(self, columns=tuple(column.map_slots(change) for column in self.columns))

    def blank(self, slots: Tensor, unbound: Set[str]) -> Nested:
        sample = self.sample.placeholder(slots.builder, unbound)
        if sample.layout != self.sample.layout:
            return Nested.empty(slots, sample)
        return Nested(sample, tuple(column.blank(slots, unbound) for column in self.columns))

    def joined(self, other: Nested, unbound: Set[str]) -> Nested:
        pairs = zip(self.columns, other.columns, strict=True)
        return replace(self, columns=tuple(ours.joined(theirs, unbound) for ours, theirs in pairs))

    def is_set(self, index: Tensor) -> Tensor:
        return self.columns[0].is_set(index)

    def get(self, index: Tensor, _: object = None) -> Variant:
        return self.sample.with_leaves(column.get(index, None) for column in self.columns)

    def set(self, index: Tensor, item: Variant) -> Nested:
        pairs = zip(self.columns, item.leaves(), strict=True)
        return replace(self, columns=tuple(column.set(index, leaf) for column, leaf in pairs))


Storage: TypeAlias = Column | Nested | Repeated
