"""A TensorList as a value: a length, and storage that is chosen by what is written."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.core.lists import variant
from tfkiln.core.lists.columns import Column, Even, Uneven, counting, row, where, with_room, with_row
from tfkiln.core.lists.shapes import Hint, exactly, fitted, full_shape, is_open, known_size, merged
from tfkiln.core.lists.storage import Nested, Repeated, Storage
from tfkiln.core.lists.variant import Variant, as_variant
from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.ir import Dim, DType
from tfkiln.ir.dims import provably_le, symbols_of
from tfkiln.ir.dtypes import I32

_OUT_OF_RANGE = "there is no element {} in a list of {}"


@dataclass(frozen=True, eq=False)
class TensorList(Variant):
    """`storage` is None until the first write, and from then on has at least `length` slots.

    `limit` is the most elements that may be pushed, or -1. The slots past the end are unset unless `has_stale_tail`.
    Popping does not clear them, so that a loop which only pops never writes.
    """

    element_dtype: DType
    length: Tensor
    limit: Tensor
    declared: Hint
    storage: Storage | None = None
    has_stale_tail: bool = False

    @staticmethod
    def unset(dtype: DType, length: Tensor, declared: Hint) -> TensorList:
        return TensorList(dtype, length, length.builder.constant(-1, I32), declared)

    @property
    def builder(self) -> Builder:
        return self.length.builder

    # As a value that loops and branches carry

    @property
    def layout(self) -> Hashable:
        rank = None if self.declared is None else len(self.declared)
        return self.element_dtype, rank, self.storage and self.storage.layout, self.has_stale_tail

    def leaves(self) -> list[Tensor]:
        return [self.length, self.limit, *(self.declared or ()), *(self.storage.leaves() if self.storage else ())]

    def with_leaves(self, leaves: Iterator[Tensor]) -> TensorList:
        length, limit = next(leaves), next(leaves)
        declared = self.declared and tuple(next(leaves) for _ in self.declared)
        storage = self.storage and self.storage.with_leaves(leaves)
        return replace(self, length=length, limit=limit, declared=declared, storage=storage)

    def widen(self, b: Builder, other: Lowered, unbound: Set[str]) -> TensorList:
        if not isinstance(other, TensorList) or other.element_dtype != self.element_dtype:
            raise variant.mismatch()
        if self.layout == other.layout:
            return self
        same_rank = (
            self.declared is not None and other.declared is not None and len(self.declared) == len(other.declared)
        )
        return replace(
            self,
            declared=self.declared if same_rank else None,
            storage=self._joined(other.storage, unbound) if other.storage else self.storage,
            has_stale_tail=self.has_stale_tail or other.has_stale_tail,
        )

    def placeholder(self, b: Builder, unbound: Set[str]) -> TensorList:
        declared = self.declared and (b.constant(-1, I32),) * len(self.declared)
        return TensorList.unset(self.element_dtype, b.constant(0, I32), declared).widen(b, self, unbound)

    def _joined(self, theirs: Storage, unbound: Set[str]) -> Storage:
        if self.storage and self.storage.layout == theirs.layout:
            return self.storage
        is_empty = known_size(self.length) == 0
        if isinstance(theirs, Repeated):
            if self.storage is None and is_empty and not symbols_of(theirs.entries) & unbound:
                return theirs
            return self._slots() or Even.empty(self.length, theirs.shape, theirs.dtype)
        ours = self._slots()
        if ours is None:
            return theirs.blank(self.length, unbound)
        if not isinstance(ours, Nested) and not isinstance(theirs, Nested):
            return ours.joined(theirs, unbound)
        if not isinstance(ours, Nested) or not isinstance(theirs, Nested):
            raise variant.mismatch()
        ours = self._relaid(ours, theirs.sample.placeholder(self.builder, unbound))
        return ours.joined(theirs, unbound) if ours.sample.layout == theirs.sample.layout else ours

    def _relaid(self, nested: Nested, other: Variant) -> Nested:
        """The storage of the inner values, converted to a layout that could hold `other` too."""
        b = self.builder
        sample = as_variant(nested.sample.placeholder(b, set()).widen(b, other, set()))
        if sample.layout == nested.sample.layout:
            return nested
        relaid = replace(self, storage=Nested.empty(self.length, sample))
        if known_size(self.length) != 0:
            relaid = relaid._updated_from(self, lambda _, __, item: item)
        assert isinstance(relaid.storage, Nested)
        return relaid.storage

    # Single elements

    def get(self, index: Tensor, hint: Hint = None) -> Lowered:
        self.check_bounds(index)
        return self._read(index, hint)

    def peek(self, index: Tensor) -> Tensor:
        """Read a tensor that the caller knows to have been written, with no checks."""
        item = self.storage.written(index) if isinstance(self.storage, Even | Uneven) else self._read(index, None)
        assert isinstance(item, Tensor)
        return item

    def set(self, index: Tensor, item: Lowered) -> TensorList:
        self.check_bounds(index)
        return self._written(index, item)

    def set_or_extend(self, index: Tensor, item: Lowered) -> TensorList:
        self.builder.check(index >= 0, _OUT_OF_RANGE, index, self.length)
        return self.extended(index + 1)._written(index, item)

    def push(self, item: Lowered) -> TensorList:
        length = self.length + 1
        if not is_open(self.limit):
            self.builder.check(
                (self.limit < 0) | (length <= self.limit), "this list is full at {} elements", self.limit
            )
        repeated = Repeated.of(item)
        if repeated and (repeated == self.storage or (self.storage is None and known_size(self.length) == 0)):
            return replace(self, length=length, storage=repeated)
        return self._lengthened(length)._written(self.length, item)

    def pop(self, hint: Hint) -> tuple[TensorList, Lowered]:
        self.builder.check(self.length > 0, "cannot pop from an empty list")
        last = self.length - 1
        return replace(self, length=core.maximum(last, 0), has_stale_tail=True), self._read(last, hint)

    def check_bounds(self, indices: Tensor) -> None:
        count = counting(indices) if indices.rank else None
        if count is None:
            self.builder.check((indices >= 0) & (indices < self.length), _OUT_OF_RANGE, indices, self.length)
        else:
            last = self.builder.from_dims(count - 1)
            self.builder.check(last < self.length, _OUT_OF_RANGE, last, self.length)

    def _read(self, index: Tensor, hint: Hint) -> Lowered:
        b, hint = self.builder, merged(self.declared, hint)
        if self.storage is None:
            return b.zeros(full_shape(b, hint), self.element_dtype)
        return self.storage.item(b) if isinstance(self.storage, Repeated) else self.storage.get(index, hint)

    def _written(self, index: Tensor, item: Lowered) -> TensorList:
        storage = self._slots()
        if isinstance(item, Tensor):
            item = fitted(item, self.declared)
            return replace(self, storage=self._column(item.shape).set(index, item))
        if storage is None:
            storage = Nested.empty(self.length, as_variant(item))
        if not isinstance(storage, Nested):
            raise variant.mismatch()
        b, inner = self.builder, as_variant(item)
        while inner.layout != storage.sample.layout:
            storage = replace(self, storage=storage)._relaid(storage, inner)
            inner = as_variant(inner.widen(b, storage.sample.placeholder(b, set()), set()))
        return replace(self, storage=storage.set(index, inner))

    # The length

    def extended(self, length: Tensor) -> TensorList:
        """The list with unset elements appended, if it is shorter than `length`."""
        (shortfall,) = self.builder.known_entries(length - self.length)
        if shortfall is not None and provably_le(shortfall, 0):
            return self
        return self._swept()._lengthened(core.maximum(self.length, length))

    def resized(self, length: Tensor) -> TensorList:
        """The list cut or extended to `length`.

        The tail is cleared only if the list really shrinks, because older graphs resize before every write.
        """

        def shrunk() -> list[Lowered]:
            return [replace(self, length=length, has_stale_tail=True)._swept()]

        (cut,) = core.branch(length < self.length, shrunk, lambda: [self._swept()])
        return replace(cut, length=self.length)._lengthened(length)  # type: ignore[no-any-return]

    def _lengthened(self, length: Tensor) -> TensorList:
        slots = self._slots()
        return replace(self, length=length, storage=slots and slots.map_slots(lambda x: with_room(x, length)))

    def _swept(self) -> TensorList:
        slots = self._slots()
        if slots and self.has_stale_tail:
            slots = slots.map_slots(lambda x: where(self.builder.iota(x.shape[0]) < self.length, x))
        return replace(self, storage=slots, has_stale_tail=False)

    # Many elements at once

    def gather(self, indices: Tensor, hint: Hint) -> Tensor:
        b, hint = self.builder, merged(self.declared, hint)
        if self.storage is None:
            return b.zeros((*indices.shape, *full_shape(b, hint)), self.element_dtype)
        return self._column().gather(indices, hint)

    def scatter(self, indices: Tensor, items: Tensor) -> TensorList:
        items = fitted(items, self.declared, 1)
        items = core.conform(items, (*indices.shape, *items.shape[1:]), "what is scattered")
        return replace(self, storage=self._column(items.shape[1:]).scatter(indices, items))

    def concat(self, hint: Hint, unset_lengths: Tensor | None) -> tuple[Tensor, Tensor]:
        b, hint = self.builder, merged(self.declared, hint)
        count, column = b.dim(self.length), self._column() if self.storage else None
        if column is None:
            leading = b.constant(0, I32) if unset_lengths is not None or count == 0 else None
            shape = full_shape(b, (leading, *hint[1:]) if hint and leading else hint)
            column = Even.empty(self.length, shape, self.element_dtype)
        if not column.sizes:
            raise InvalidError("the elements of this list are scalars, which can be stacked but not concatenated")
        if isinstance(column, Uneven) or unset_lengths is not None:
            return column.uneven().joined_to((None, *column.sizes[1:])).concat(count, hint, unset_lengths)
        rows = fitted(column.rows[:count], hint and (b.constant(-1, I32), *hint[1:]), 1)
        return core.reshape(rows, (count * rows.shape[1], *rows.shape[2:])), b.full([count], rows.shape[1])

    def followed_by(self, other: TensorList) -> TensorList:
        return self.extended(self.length + other.length)._updated_from(other, lambda _, __, item: item, self.length)

    def _slots(self) -> Column | Nested | None:
        return self.storage.spelt_out(self.length) if isinstance(self.storage, Repeated) else self.storage

    def _column(self, shape: tuple[Dim, ...] = ()) -> Column:
        """The storage of a list of tensors. If it has none yet, it is for elements of this shape."""
        slots = self._slots()
        if isinstance(slots, Nested):
            raise UnsupportedError(
                "a list of lists is used as a tensor of lists.", "Read the inner lists one at a time, and stack those."
            )
        return slots or Even.empty(self.length, shape, self.element_dtype)

    # Arithmetic, for gradients

    def zeros_like(self) -> TensorList:
        slots = self._slots()
        if isinstance(slots, Nested):
            return self._updated_from(self, lambda _, __, item: variant.zeros_like(item))
        return replace(self, storage=slots and slots.zeros_like())

    def add(self, other: Lowered) -> TensorList:
        if not isinstance(other, TensorList):
            raise variant.mismatch()
        b, ours, theirs = self.builder, self._slots(), other._slots()
        b.check(core.equal(self.length, other.length), "cannot add lists of {} and {}", self.length, other.length)
        total = replace(self, declared=merged(self.declared, other.declared))
        if ours is None or theirs is None:
            return total if theirs is None else replace(total, storage=theirs, has_stale_tail=other.has_stale_tail)
        if isinstance(ours, Even) and isinstance(theirs, Even) and ours.sizes == theirs.sizes:
            rows = self._combined(ours.rows, theirs.rows, lambda x, y: x + y)
            filled = self._combined(ours.filled, theirs.filled, lambda x, y: x | y)
            return replace(
                total, storage=Even(rows, filled), has_stale_tail=self.has_stale_tail or other.has_stale_tail
            )
        return total._updated_from(other, TensorList._plus)

    def _combined(self, x: Tensor, y: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Combine two lists' buffers row by row.

        The gradient of a read is a list with one element set. In a loop, adding that must touch only its one row.
        """
        b = self.builder
        for whole, sparse in ((x, y), (y, x)):
            write = sparse.producer("dynamic_update_slice")
            if write and b.wrap(write.operands[0]).splat == 0 and write.operands[1].type.shape[0] == 1:
                _, item, index = b.operands(write)
                return with_row(whole, index, combine(row(whole, index), item[0]))
        count = x.shape[0] if x.shape == y.shape else b.dim(self.length)
        return combine(x[:count], y[:count])

    def _plus(self, index: Tensor, item: Lowered) -> Lowered:
        if isinstance(item, Tensor):
            return variant.add(item, self._read(index, exactly(self.builder, item.shape)))
        slots = self._slots()
        assert slots is not None
        return core.branch(slots.is_set(index), lambda: [variant.add(self._read(index, None), item)], lambda: [item])[0]  # type: ignore[no-any-return]

    def _updated_from(
        self, source: TensorList, new_item: Callable[[TensorList, Tensor, Lowered], Lowered], offset: Tensor | int = 0
    ) -> TensorList:
        """The slow and general way: a loop that writes `new_item` of each element that is set in `source`."""
        slots = source._slots()
        if slots is None:
            return self

        def step(index: Tensor, target: TensorList) -> list[Any]:
            def write() -> list[Lowered]:
                return [target._written(index + offset, new_item(target, index, slots.get(index, None)))]

            return core.branch(slots.is_set(index), write, lambda: [target])

        return core.for_loop(self.builder, source.length, step, [self])[0]  # type: ignore[no-any-return]
