"""Ragged tensors as variants, which is how `map_fn` passes a ragged tensor's rows through its lists.

A row is a slice of the flat values, so no variant is left when the function has been lowered. That holds only while
the variants stay among lists, loops and branches. In a function that also hands any to the host, as a dataset does,
they are the host's objects throughout.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, replace

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.core.lists import variant
from tfkiln.core.lists.columns import Column, Even, Uneven
from tfkiln.core.lists.storage import Nested
from tfkiln.core.lists.tensor_list import TensorList
from tfkiln.errors import UnsupportedError
from tfkiln.ir import DType, Op, Role, Shape
from tfkiln.ir.dtypes import I32, VARIANT
from tfkiln.tf.lowering import lowers, lowers_lists
from tfkiln.tf.lowerings.host.kept import for_the_host
from tfkiln.tf.lowerings.host.ragged import checked_splits
from tfkiln.tf.lowerings.host.rows import splits_from_lengths
from tfkiln.tf.lowerings.operands import expect

_PASSING_VARIANTS = (
    *("RaggedTensorToVariant", "RaggedTensorFromVariant", "RaggedTensorToVariantGradient", "EmptyTensorList"),
    *("AddN", "ZerosLike", "Shape", "Size", "Identity", "IdentityN", "StopGradient"),
    *("OptionalNone", "OptionalFromValue", "OptionalHasValue", "OptionalGetValue"),
)
_MOVING_MANY_ELEMENTS = ("TensorListGather", "TensorListScatter", "TensorListConcat", "TensorListSplit")


@dataclass(frozen=True, eq=False)
class Ragged(variant.Variant):
    """One ragged tensor. `lengths` has the int32 lengths of the rows of each ragged axis, outermost first.

    Unlike splits, lengths need no adjusting when a tensor is cut into rows or put together from them.
    """

    values: Tensor
    lengths: tuple[Tensor, ...] = ()

    @property
    def layout(self) -> Hashable:
        return self.values.dtype, self.values.rank, len(self.lengths)

    def leaves(self) -> list[Tensor]:
        return [*self.lengths, self.values]

    def with_leaves(self, leaves: Iterator[Tensor]) -> Ragged:
        lengths = tuple(next(leaves) for _ in self.lengths)
        return Ragged(next(leaves), lengths)

    def widen(self, b: Builder, other: Lowered, unbound: Set[str]) -> Ragged:
        if not isinstance(other, Ragged) or other.layout != self.layout:
            raise variant.mismatch()
        return self

    def placeholder(self, b: Builder, unbound: Set[str]) -> Ragged:
        return self.with_leaves(variant.zeros_for(b, leaf, unbound) for leaf in self.leaves())

    def add(self, other: Lowered) -> Ragged:
        if not isinstance(other, Ragged):
            raise variant.mismatch()
        return replace(self, values=self.values + core.conform(other.values, self.values.shape))

    def zeros_like(self) -> Ragged:
        return replace(self, values=self.values.builder.zeros(self.values.shape, self.values.dtype))


@dataclass(frozen=True, eq=False)
class Rows(variant.Variant):
    """A vector of variants, kept as the list of its elements."""

    items: TensorList

    @property
    def shape(self) -> Shape:
        return (self.items.builder.dim(self.items.length),)

    @property
    def layout(self) -> Hashable:
        return Rows, self.items.layout

    def leaves(self) -> list[Tensor]:
        return self.items.leaves()

    def with_leaves(self, leaves: Iterator[Tensor]) -> Rows:
        return Rows(self.items.with_leaves(leaves))

    def widen(self, b: Builder, other: Lowered, unbound: Set[str]) -> Rows:
        return Rows(self.items.widen(b, _rows(other).items, unbound))

    def placeholder(self, b: Builder, unbound: Set[str]) -> Rows:
        return Rows(self.items.placeholder(b, unbound))

    def add(self, other: Lowered) -> Rows:
        return Rows(self.items.add(_rows(other).items))

    def zeros_like(self) -> Rows:
        return Rows(self.items.zeros_like())


def holds_ragged(items: TensorList) -> bool:
    return isinstance(items.storage, Nested) and isinstance(items.storage.sample, Ragged)


def _rows(value: Lowered) -> Rows:
    if not isinstance(value, Rows):
        raise variant.mismatch()
    return value


def _keeps_variants_from_host(op: Op) -> bool:
    """Of the function that `op` is in."""
    body = op.block
    while body.op:
        body = body.op.block
    ends = (*body.arguments, *body.yielded)
    return all(value.type.dtype != VARIANT for value in ends) and all(map(_only_passes_variants, body.walk()))


def _only_passes_variants(op: Op) -> bool:
    if op.role is not Role.PLAIN or all(value.type.dtype != VARIANT for value in (*op.operands, *op.results)):
        return True
    if op.kind.startswith(_MOVING_MANY_ELEMENTS):
        return op.attrs.get("element_dtype") != VARIANT
    return op.kind in _PASSING_VARIANTS or op.kind.startswith("TensorList")


def _lengths(splits: Tensor) -> Tensor:
    return splits[1:] - splits[:-1]


@lowers("RaggedTensorToVariant")
def to_variant(b: Builder, nested: list[Tensor], values: Tensor, *, batched_input: bool, op: Op) -> Sequence[Lowered]:
    if not _keeps_variants_from_host(op):
        return for_the_host(b, nested, values, op=op)
    nested = checked_splits(nested, values) if nested else []
    for splits in nested:
        b.check(core.equal(splits[0], 0), "row splits must start at 0")
    whole = Ragged(values, tuple(map(_lengths, nested)))
    if not batched_input:
        return [whole]
    if not nested:
        expect(values.rank > 0, "a scalar has no rows")
        return [_as_rows(Ragged(b.zeros(values.shape[1:], values.dtype)), [Even.of(values)], values)]
    columns: list[Column] = []
    bounds = nested[0]  # Where each row begins, among the rows of the next level.
    for lengths, splits in zip(whole.lengths[1:], nested[1:], strict=True):
        columns.append(Uneven.split(lengths, _lengths(bounds)))
        bounds = core.gather(splits, bounds)
    columns.append(Uneven.split(values, _lengths(bounds)))
    return [_as_rows(Ragged(values, whole.lengths[1:]), columns, whole.lengths[0])]


def _as_rows(sample: Ragged, columns: Sequence[Column], counted: Tensor) -> Rows:
    """There is an element for each row of `counted`."""
    empty = TensorList.unset(VARIANT, counted.builder.from_dims(counted.shape[0]), ())
    return Rows(replace(empty, storage=Nested(sample, tuple(columns))))


@lowers_lists("TensorListFromTensor")
def as_list(b: Builder, rows: Lowered, _: Tensor) -> TensorList:
    return _rows(rows).items


def _columns(rows: Rows) -> tuple[Column, ...]:
    if not isinstance(rows.items.storage, Nested) or not holds_ragged(rows.items):
        raise UnsupportedError("no row of this ragged tensor is ever written.", "Write one before stacking the list.")
    return rows.items.storage.columns


def _joined(rows: Rows, column: Column, unset_lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The elements of a column end to end, and the length of each."""
    return column.uneven().joined_to((None, *column.sizes[1:])).concat(rows.shape[0], None, unset_lengths)


@lowers("RaggedTensorFromVariant")
def from_variant(
    b: Builder, packed: Lowered, *, output_ragged_rank: int, Tvalues: DType, Tsplits: DType, op: Op
) -> Sequence[Tensor]:
    if isinstance(packed, Tensor):
        return for_the_host(b, packed, op=op)
    if not isinstance(packed, Ragged):
        rows = _rows(packed)
        columns = _columns(rows)
        if output_ragged_rank == 0 and len(columns) == 1:
            packed = Ragged(columns[0].gather(b.iota(rows.shape[0]), None))
        else:
            expect(bool(columns[-1].sizes), "rows that are scalars cannot make a ragged tensor")
            (*lengths, values), counts = zip(*(_joined(rows, column) for column in columns), strict=True)
            packed = Ragged(values, (counts[0], *lengths))
    expect(len(packed.lengths) == output_ragged_rank, f"this is not a tensor with {output_ragged_rank} ragged axes")
    expect(packed.values.dtype == Tvalues, f"this ragged tensor holds {packed.values.dtype}, not {Tvalues}")
    return [*(splits_from_lengths(lengths).astype(Tsplits) for lengths in packed.lengths), packed.values]


@lowers("RaggedTensorToVariantGradient")
def to_variant_gradient(b: Builder, gradient: Lowered, splits: Tensor, shape: Tensor) -> Tensor:
    """A row that no gradient reached gets zeros."""
    if isinstance(gradient, Tensor):
        raise UnsupportedError(
            "the gradient of a ragged map_fn cannot be compiled in a function that also uses a dataset.",
            "Export the two as separate signatures.",
        )
    dims = b.dims(shape)
    if isinstance(gradient, Ragged):
        return core.reshape(gradient.values, dims)
    rows = _rows(gradient)
    column = _columns(rows)[-1]
    if splits.size == 0:  # The rows were those of a dense tensor.
        return core.reshape(column.gather(b.iota(rows.shape[0]), None), dims)
    lengths = core.conform(_lengths(splits).astype(I32), rows.shape, "the rows")
    return core.reshape(_joined(rows, column, lengths)[0], dims)
