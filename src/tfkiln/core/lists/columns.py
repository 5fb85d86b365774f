"""How a list stores tensors: stacked if they have one shape, or else end to end in a heap.

A column has a slot for each element, and may have spare ones. It does not know the list's length, and checks no bounds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.core.lists.shapes import Hint, fitted, known_size, matches
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Dim, DType, Shape
from tfkiln.ir.dims import max_dim, product, provably_different, provably_le, symbols_of
from tfkiln.ir.dtypes import BOOL, I32

Sizes: TypeAlias = tuple[Dim | None, ...]
"""The sizes that a column's elements share, with None on the axes along which they differ."""

_UNSET_ELEMENT = "element {} of this list was never written, and is asked for in another shape than the others have"
_UNEVEN = "the elements of this list differ in shape, so they cannot be joined"


@dataclass(frozen=True, eq=False)
class Even:
    """Elements of one shape, stacked in `rows`. Slots that are not `filled` hold zeros.

    Few programs can tell an unset element from a written one, so `filled` usually ends up as dead code.
    """

    rows: Tensor
    filled: Tensor

    @staticmethod
    def of(rows: Tensor) -> Even:
        return Even(rows, rows.builder.full(rows.shape[:1], True, BOOL))

    @staticmethod
    def empty(slots: Tensor, shape: Shape, dtype: DType) -> Even:
        b, count = slots.builder, known_size(slots)
        column = Even(b.zeros((count or 0, *shape), dtype), b.zeros([count or 0], BOOL))
        return column.map_slots(lambda x: with_room(x, slots))

    @property
    def layout(self) -> Hashable:
        return self.rows.dtype, self.rows.rank

    @property
    def sizes(self) -> Sizes:
        return self.rows.shape[1:]

    def leaves(self) -> list[Tensor]:
        return [self.rows, self.filled]

    def with_leaves(self, leaves: Iterator[Tensor]) -> Even:
        return Even(next(leaves), next(leaves))

    def map_slots(self, change: Callable[[Tensor], Tensor]) -> Even:
        """Apply `change` to each tensor that has a row for each slot."""
        return Even(change(self.rows), change(self.filled))

    def blank(self, slots: Tensor, unbound: Set[str]) -> Even:
        """An empty column like this one.

        A size that uses an `unbound` symbol becomes 0, so the first write of another size makes the column uneven.
        """
        shape = tuple(dim or 0 for dim in bound_sizes(self.sizes, unbound))
        return Even.empty(slots, shape, self.rows.dtype)

    def joined(self, other: Column, unbound: Set[str]) -> Column:
        sizes = common_sizes(self.sizes, other.sizes)
        return self if isinstance(other, Even) else self.uneven().joined_to(bound_sizes(sizes, unbound))

    def is_set(self, index: Tensor) -> Tensor:
        return index.builder.constant(True) if self.filled.splat else row(self.filled, index)

    def written(self, index: Tensor) -> Tensor:
        return row(self.rows, index)

    def get(self, index: Tensor, hint: Hint) -> Tensor:
        item, asked = row(self.rows, index), _asked(hint, self.sizes)
        if self.filled.splat:
            return item
        if asked == self.sizes:
            _check_unset(self, index, hint, asked)
            return item
        if any(provably_different(want or 0, have) for want, have in zip(asked, item.shape, strict=True)):
            return self.uneven().get(index, hint)
        # The sizes may well be equal at run time. If they are not, only an unset element can have those asked for.
        b, shape = index.builder, tuple(size or 0 for size in asked)
        b.check(matches(b, hint, self.sizes) | ~self.is_set(index), "element {} is not of its element_shape", index)
        _check_unset(self, index, hint, asked)
        enough = core.pad_along(core.flatten(item), 0, 0, max_dim(product(shape) - item.size, 0))
        return core.reshape(enough[: product(shape)], shape)

    def set(self, index: Tensor, item: Tensor) -> Column:
        if item.shape != self.sizes:
            return self._retyped(item.shape).set(index, item)
        filled = self.filled if self.filled.splat else with_row(self.filled, index, item.builder.constant(True))
        return Even(with_row(self.rows, index, item), filled)

    def gather(self, indices: Tensor, hint: Hint) -> Tensor:
        count = counting(indices)
        rows = fitted(core.gather(self.rows, indices) if count is None else first_rows(self.rows, count), hint, 1)
        rows.builder.check(
            matches(rows.builder, hint, rows.shape[1:]), "this list's elements are not of its element_shape"
        )
        return rows

    def scatter(self, indices: Tensor, items: Tensor) -> Column:
        if items.shape[1:] != self.sizes:
            return self._retyped(items.shape[1:]).scatter(indices, items)
        written = Even.of(items)
        if counting(indices) == self.rows.shape[0]:
            return written
        return Even(core.scatter(self.rows, indices, items), core.scatter(self.filled, indices, written.filled))

    def zeros_like(self) -> Even:
        return Even(self.rows.builder.zeros(self.rows.shape, self.rows.dtype), self.filled)

    def uneven(self) -> Uneven:
        b, (slots, *shape) = self.rows.builder, self.rows.shape
        latest = b.from_dims(shape)
        offsets = b.iota(slots) * product(shape)
        places = core.concat([offsets[:, None], core.broadcast_to(latest, (slots, len(shape)))], 1)
        heap = b.zeros([0], self.rows.dtype) if self._is_blank() else core.flatten(self.rows)
        # The mask may have been given more slots than the rows, or fewer.
        filled = with_room(self.filled, b.from_dims(slots))
        return Uneven(self.sizes, heap, b.from_dims(heap.size), latest, Even(places, filled))

    def _is_blank(self) -> bool:
        return self.filled.shape == (0,) or (self.filled.splat is not None and not self.filled.splat)

    def _retyped(self, shape: Shape) -> Column:
        """A column with the same elements that can take one of this shape."""
        if not self._is_blank():
            return self.uneven()
        return Even(self.rows.builder.zeros((self.rows.shape[0], *shape), self.rows.dtype), self.filled)


@dataclass(frozen=True, eq=False)
class Uneven:
    """Elements of different shapes, end to end in `heap`. A write appends to the part of the heap that is `used`.

    A row of `places` is an element's offset, and then its shape. `latest` is the shape last written, which an unset
    element takes if nothing else gives it one.
    """

    sizes: Sizes
    heap: Tensor
    used: Tensor
    latest: Tensor
    places: Even

    @staticmethod
    def split(x: Tensor, lengths: Tensor) -> Uneven:
        b, (count,), rest = x.builder, lengths.shape, x.shape[1:]
        offsets = (core.cumulative(lengths, "sum", 0) - lengths) * product(rest)
        others = core.broadcast_to(b.from_dims(rest), (count, len(rest)))
        places = Even.of(core.concat([offsets[:, None], lengths[:, None], others], 1))
        return Uneven((None, *rest), core.flatten(x), b.from_dims(x.size), b.from_dims((0, *rest)), places)

    @property
    def layout(self) -> Hashable:
        return self.heap.dtype, self.sizes

    def leaves(self) -> list[Tensor]:
        return [self.heap, self.used, self.latest, *self.places.leaves()]

    def with_leaves(self, leaves: Iterator[Tensor]) -> Uneven:
        return Uneven(self.sizes, next(leaves), next(leaves), next(leaves), self.places.with_leaves(leaves))

    def map_slots(self, change: Callable[[Tensor], Tensor]) -> Uneven:
        return replace(self, places=self.places.map_slots(change))

    def blank(self, slots: Tensor, unbound: Set[str]) -> Uneven:
        b, sizes = slots.builder, bound_sizes(self.sizes, unbound)
        latest = b.from_dims([size or 0 for size in sizes])
        return Uneven(sizes, b.zeros([0], self.heap.dtype), b.from_dims(0), latest, self.places.blank(slots, unbound))

    def joined(self, other: Column, unbound: Set[str]) -> Uneven:
        return self.joined_to(bound_sizes(other.sizes, unbound))

    def joined_to(self, sizes: Sizes) -> Uneven:
        return replace(self, sizes=common_sizes(self.sizes, sizes))

    def is_set(self, index: Tensor) -> Tensor:
        return self.places.is_set(index)

    def written(self, index: Tensor) -> Tensor:
        place = row(self.places.rows, index)
        return self._item(place[0], place[1:])

    def get(self, index: Tensor, hint: Hint) -> Tensor:
        if (asked := _asked(hint, self.sizes)) != self.sizes:
            return self.joined_to(asked).get(index, hint)
        _check_unset(self, index, hint, asked)
        place, is_set = row(self.places.rows, index), self.is_set(index)
        return where(is_set, self._item(place[0], core.select(is_set, place[1:], self._hinted(hint, self.latest))))

    def set(self, index: Tensor, item: Tensor) -> Uneven:
        column = self._appended(item, item.shape)
        place = core.concat([self.used[None], column.latest], 0)
        return replace(column, places=_even(self.places.set(index, place)))

    def gather(self, indices: Tensor, hint: Hint) -> Tensor:
        places, filled = (core.gather(x, indices) for x in self.places.leaves())
        shape = self._shape(self._shared_sizes(places, filled, hint, 0))
        items = core.gather(self.heap, places[:, :1] + indices.builder.iota(product(shape)))
        return fitted(core.reshape(where(filled, items), (*indices.shape, *shape)), hint, 1)

    def scatter(self, indices: Tensor, items: Tensor) -> Uneven:
        b, (count, *shape) = items.builder, items.shape
        column = self._appended(items, tuple(shape))
        offsets = self.used + b.iota(count) * product(shape)
        places = core.concat([offsets[:, None], core.broadcast_to(column.latest, (count, len(shape)))], 1)
        return replace(column, places=_even(self.places.scatter(indices, places)))

    def concat(self, count: Dim, hint: Hint, unset_lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        """The first `count` elements joined along their first axis, and the length of each."""
        b = self.heap.builder
        places, filled = (first_rows(x, count) for x in self.places.leaves())
        shared = self._shared_sizes(places, filled, hint, 1)
        lengths = core.select(filled, places[:, 1], shared[0] if unset_lengths is None else unset_lengths)
        rest = self._shape(shared, 1)
        ends, total = core.cumulative(lengths, "sum", 0), b.dim(core.reduce(lengths, "sum"))
        owners = core.cumulative(core.scatter(b.zeros([total], I32), ends, b.full([count], 1), "add"), "sum", 0)
        shifts = places[:, 0] - (ends - lengths) * product(rest)
        starts = core.gather(shifts, owners) + b.iota(total) * product(rest)
        items = core.gather(self.heap, starts[:, None] + b.iota(product(rest)))
        return core.reshape(where(core.gather(filled, owners), items), (total, *rest)), lengths

    def zeros_like(self) -> Uneven:
        return replace(self, heap=self.heap.builder.zeros(self.heap.shape, self.heap.dtype))

    def uneven(self) -> Uneven:
        return self

    def _item(self, offset: Tensor, sizes: Tensor) -> Tensor:
        shape = self._shape(sizes)
        return core.reshape(core.dynamic_slice(self.heap, [offset], [product(shape)]), shape)

    def _appended(self, x: Tensor, shape: Shape) -> Uneven:
        used = self.used + x.size
        heap = core.dynamic_update_slice(with_room(self.heap, used), core.flatten(x), [self.used])
        return replace(self.joined_to(shape), heap=heap, used=used, latest=x.builder.from_dims(shape))

    def _shape(self, sizes: Tensor, first: int = 0) -> Shape:
        known = list(enumerate(self.sizes))[first:]
        return tuple(sizes.builder.dim(sizes[axis]) if dim is None else dim for axis, dim in known)

    def _hinted(self, hint: Hint, otherwise: Tensor) -> Tensor:
        if not hint or len(hint) != len(self.sizes):
            return otherwise
        sizes = core.stack(hint)
        return core.select(sizes >= 0, sizes, otherwise)

    def _shared_sizes(self, places: Tensor, filled: Tensor, hint: Hint, first: int) -> Tensor:
        """The shape that these elements must all have, from axis `first` on."""
        largest = core.reduce(where(filled, places[:, 1:]), "max", [0])
        sizes = self._hinted(hint, core.select(core.reduce(filled, "any"), largest, self.latest))
        places.builder.check(~filled[:, None] | core.equal(places[:, 1 + first :], sizes[first:]), _UNEVEN)
        return sizes


Column: TypeAlias = Even | Uneven


def row(x: Tensor, index: Tensor) -> Tensor:
    return core.reshape(core.dynamic_slice(x, [index], [1]), x.shape[1:])


def with_row(x: Tensor, index: Tensor, item: Tensor) -> Tensor:
    return core.dynamic_update_slice(x, item[None], [index])


def first_rows(x: Tensor, count: Dim) -> Tensor:
    """The first `count` rows.

    Unlike a plain slice, it stays in bounds on a target that keeps running after a check of `count` has failed.
    """
    if provably_le(count, x.shape[0]):
        return x[:count]
    return core.dynamic_slice(x, [x.builder.constant(0, I32)], [count])


def with_room(x: Tensor, rows: Tensor) -> Tensor:
    """`x` with at least so many rows."""
    wanted, have = known_size(rows), x.shape[0]
    if wanted is not None and provably_le(wanted, have):
        return x
    if wanted is not None and (have == 0 or provably_le(have, wanted)):
        return core.pad_along(x, 0, 0, wanted - have)
    return core.grow(x, rows)


def where(kept: Tensor, x: Tensor) -> Tensor:
    """`x` with zeros where `kept` is false. `kept` has the leading axes of `x`."""
    if kept.splat:
        return x
    return core.select(core.reshape(kept, kept.shape + (1,) * (x.rank - kept.rank)), x, x.builder.zeros((), x.dtype))


def counting(indices: Tensor) -> Dim | None:
    """`n`, if `indices` is known to be `range(n)`."""
    (count,) = indices.shape
    if indices.constant is not None:
        return count if np.array_equal(indices.constant, np.arange(len(indices.constant))) else None
    return count if indices.producer("iota") else None


def common_sizes(ours: Sizes, theirs: Sizes) -> Sizes:
    if len(ours) != len(theirs):
        raise UnsupportedError(
            f"this list holds elements of rank {len(ours)} and of rank {len(theirs)}.",
            "Reshape them to one rank, or keep a list for each.",
        )
    return tuple(size if size == other else None for size, other in zip(ours, theirs, strict=True))


def bound_sizes(sizes: Sizes, unbound: Set[str]) -> Sizes:
    return tuple(None if size is None or symbols_of([size]) & unbound else size for size in sizes)


def _asked(hint: Hint, sizes: Sizes) -> Sizes:
    """The shape that a read asks for: the sizes that the elements share, replaced by those that `hint` is known to
    give.
    """
    if hint is None or len(hint) != len(sizes):
        return sizes
    pairs = zip(map(known_size, hint), sizes, strict=True)
    return tuple(have if want is None or have is None else want for want, have in pairs)


def _check_unset(column: Column, index: Tensor, hint: Hint, sizes: Sizes) -> None:
    """Fail if an unset element is read in a shape that differs from that of the written ones.

    TensorFlow would give zeros of the shape asked for, which would make the size of every read depend on data.
    """
    b = index.builder
    allowed = matches(b, hint, sizes)
    if not allowed.splat and not (is_set := column.is_set(index)).splat:
        b.check(allowed | is_set, _UNSET_ELEMENT, index)


def _even(column: Column) -> Even:
    assert isinstance(column, Even)
    return column
