"""Vectors of lists, whose length is known at compile time."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.core.compound import layouts_of, leaves_of
from tfkiln.core.lists import variant
from tfkiln.core.lists.variant import Variant, as_variant
from tfkiln.errors import UnsupportedError
from tfkiln.ir import DType, Op, Shape
from tfkiln.tf.lowering import lowers, lowers_lists
from tfkiln.tf.lowerings.gathering import checked_gather
from tfkiln.tf.lowerings.lists.ops import as_list, push_back
from tfkiln.tf.lowerings.operands import expect
from tfkiln.tf.lowerings.slicing import strided_slice


@dataclass(frozen=True, eq=False)
class Vector(Variant):
    items: tuple[Variant, ...]

    @staticmethod
    def of(items: Iterable[Lowered]) -> Vector:
        return Vector(tuple(map(as_variant, items)))

    @property
    def shape(self) -> Shape:
        return (len(self.items),)

    @property
    def layout(self) -> Hashable:
        return tuple(layouts_of(self.items))

    def leaves(self) -> list[Tensor]:
        return leaves_of(self.items)

    def with_leaves(self, leaves: Iterator[Tensor]) -> Vector:
        return Vector.of(item.with_leaves(leaves) for item in self.items)

    def widen(self, b: Builder, other: Lowered, unbound: Set[str]) -> Vector:
        return Vector.of(ours.widen(b, theirs, unbound) for ours, theirs in self.paired_with(other))

    def placeholder(self, b: Builder, unbound: Set[str]) -> Vector:
        return Vector.of(item.placeholder(b, unbound) for item in self.items)

    def add(self, other: Lowered) -> Vector:
        return Vector.of(ours.add(theirs) for ours, theirs in self.paired_with(other))

    def zeros_like(self) -> Vector:
        return Vector.of(item.zeros_like() for item in self.items)

    def paired_with(self, other: Lowered) -> Iterable[tuple[Variant, Variant]]:
        if not isinstance(other, Vector) or other.shape != self.shape:
            raise variant.mismatch()
        return zip(self.items, other.items, strict=True)


@lowers_lists("Pack")
def pack(b: Builder, items: list[Lowered]) -> Vector:
    if any(item.shape for item in items):
        raise _only_vectors()
    return Vector.of(items)


@lowers_lists("Unpack")
def unpack(b: Builder, lists: Lowered) -> tuple[Variant, ...]:
    return _vector(lists).items


@lowers_lists("StridedSlice")
def sliced(b: Builder, lists: Lowered, begin: Tensor, end: Tensor, strides: Tensor, *, op: Op) -> Variant:
    return _picked(lists, strided_slice(b, _numbers(b, lists), begin, end, strides, op=op))


@lowers_lists("GatherV2")
def gathered(b: Builder, lists: Lowered, indices: Tensor, _: Tensor) -> Variant:
    return _picked(lists, checked_gather(_numbers(b, lists), indices))


@lowers("TensorListPushBackBatch")
def push_back_each(b: Builder, lists: Lowered, rows: Tensor) -> Vector:
    items = _vector(lists).items
    expect(rows.rank > 0, "a scalar has no row for each list")
    rows = core.conform(rows, (len(items), *rows.shape[1:]), "what is pushed")
    return Vector.of(push_back(b, item, rows[index]) for index, item in enumerate(items))


@lowers("TensorListConcatLists")
def concat_lists(b: Builder, first: Lowered, second: Lowered, *, element_dtype: DType) -> Variant:
    if isinstance(first, Vector):
        return Vector.of(concat_lists(b, *pair, element_dtype=element_dtype) for pair in first.paired_with(second))
    return as_list(first, element_dtype).followed_by(as_list(second, element_dtype))


def _numbers(b: Builder, lists: Lowered) -> Tensor:
    return b.constant(range(len(_vector(lists).items)))


def _picked(lists: Lowered, numbers: Tensor) -> Variant:
    items = _vector(lists).items
    if numbers.constant is None or numbers.rank > 1:
        raise _only_vectors()
    chosen = [items[number] for number in numbers.constant.flat]
    return Vector.of(chosen) if numbers.rank else chosen[0]


def _vector(lists: Lowered) -> Vector:
    if not isinstance(lists, Vector):
        raise _only_vectors()
    return lists


def _only_vectors() -> UnsupportedError:
    return UnsupportedError(
        "a tensor of lists must be a vector that is stacked, and picked from, by constants.",
        "Keep the lists in a list.",
    )
