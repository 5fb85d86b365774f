"""Ragged tensors, which are flat values and, for each ragged axis, the splits between its rows."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, DType
from tfkiln.ir.dims import max_dim, provably_le
from tfkiln.ir.dtypes import I32, I64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.host.rows import (
    check_rising,
    fill_empty_rows,
    largest,
    row_lengths,
    splits_from_lengths,
    spread,
)
from tfkiln.tf.lowerings.operands import Entry, check_indices, entries, expect, ranked, with_trailing_axes

_PAST_THE_END = (1 << 31) - 2


def _lengths(splits: Tensor) -> Tensor:
    return splits[1:] - splits[:-1]


def checked_splits(nested: Sequence[Tensor], values: Tensor) -> list[Tensor]:
    """The splits as int32, with checks that each level stays within the next."""
    totals = [*(splits.size - 1 for splits in nested[1:]), values.shape[0]]
    for splits, total in zip(nested, totals, strict=True):
        values.builder.require(1, "<=", ranked(splits, 1, "the row splits").size, "row splits cannot be empty")
        check_rising(core.pad_along(splits, 0, 0, 1, total), "row splits must rise from 0 to the number of values")
    return [splits.astype(I32) for splits in nested]


def _nested_splits(b: Builder, partitions: Sequence[Tensor], kinds: Sequence[str]) -> list[Tensor]:
    nested: list[Tensor] = []
    count: Dim = 0
    for partition, kind in zip(partitions, kinds, strict=True):
        expect(kind in ("FIRST_DIM_SIZE", "VALUE_ROWIDS", "ROW_SPLITS"), f"rows cannot be given as {kind}")
        if kind == "FIRST_DIM_SIZE":
            count = b.dim(partition)
        elif kind == "VALUE_ROWIDS":
            check_rising(partition, "row ids are negative or out of order")
            nested.append(splits_from_lengths(row_lengths(partition, count)))
            count = partition.size
        else:
            nested.append(partition)
    return nested


def _extent(b: Builder, asked: Entry, natural: Entry) -> Dim:
    """The size of an axis: the one that was asked for or, if that is negative, the natural one."""
    if not isinstance(asked, Tensor) and (asked == -1 or provably_le(0, asked)):
        chosen = natural if asked == -1 else asked
        return b.dim(chosen) if isinstance(chosen, Tensor) else chosen
    size = b.tensor(asked, I32).astype(I32)
    return b.dim(core.select(size < 0, natural, size))


@lowers("RaggedTensorToTensor")
def to_tensor(
    b: Builder,
    shape: Tensor,
    values: Tensor,
    default: Tensor,
    partitions: list[Tensor],
    *,
    row_partition_types: Sequence[str],
) -> Tensor:
    """Works out which value goes to each position of the result, one ragged axis at a time."""
    nested = checked_splits(_nested_splits(b, partitions, row_partition_types), values)
    natural = [nested[0].size - 1, *(largest(_lengths(splits)) for splits in nested), *values.shape[1:]]
    asked = entries(shape) if shape.rank else [-1] * len(natural)
    expect(len(asked) == len(natural), f"a ragged tensor of rank {len(natural)} cannot take {len(asked)} sizes")
    dims = [_extent(b, *pair) for pair in zip(asked, natural, strict=True)]
    sources = b.iota(dims[0])
    for splits, width in zip(nested, dims[1:], strict=False):
        # Indices are clamped, so a row past the end is empty; and what is missing at one level is past the next's end.
        start, stop = core.gather(splits, sources)[..., None], core.gather(splits, sources + 1)[..., None]
        sources = core.select(start + b.iota(width) < stop, start + b.iota(width), _PAST_THE_END)
    values = core.conform(values, (values.shape[0], *dims[len(nested) + 1 :]), "the values")
    default = core.broadcast_to(default, values.shape[1:]) if default.size != 1 else core.reshape(default, ())
    return core.select(with_trailing_axes(sources < _PAST_THE_END, len(dims)), core.gather(values, sources), default)


@lowers("RaggedTensorToSparse")
def to_sparse(b: Builder, nested: list[Tensor], values: Tensor) -> list[Tensor]:
    nested = checked_splits(nested, values)
    owners, columns = b.iota(values.size), list[Tensor]()
    for size in reversed(values.shape[1:]):
        divisor = max_dim(size, 1)
        owners, columns = owners / divisor, [owners % divisor, *columns]
    total = values.shape[0]
    for splits in reversed(nested):
        b.check(core.equal(splits[-1], total), "row splits must end at {}", b.from_dims(total))
        rows, places = spread(splits, total)
        owners, columns, total = core.gather(rows, owners), [core.gather(places, owners), *columns], splits.size - 1
    sizes = [total, *(largest(_lengths(splits)) for splits in nested), *values.shape[1:]]
    shape = core.stack([b.tensor(size, I32) for size in sizes])
    return [core.stack([owners, *columns], 1).astype(I64), core.flatten(values), shape.astype(I64)]


@lowers("RaggedRange")
def ranges(b: Builder, starts: Tensor, limits: Tensor, deltas: Tensor, *, Tsplits: DType) -> list[Tensor]:
    b.check(core.not_equal(deltas, 0), "the step of a range cannot be 0")
    shape = core.broadcast_shapes(starts.shape, limits.shape, deltas.shape) or (1,)
    starts, limits, deltas = (ranked(core.broadcast_to(x, shape), 1) for x in (starts, limits, deltas))
    spans, steps = core.maximum((limits - starts) * core.sign(deltas), 0), abs(deltas)
    lengths = core.ceil(spans / steps) if spans.dtype.is_float else (spans + (steps - 1)) / steps
    b.check(lengths.astype(I64) < _PAST_THE_END, "a range is too long")
    splits = splits_from_lengths(lengths.astype(I32))
    rows, places = spread(splits, b.dim(splits[-1]))
    return [splits.astype(Tsplits), core.gather(starts, rows) + places.astype(starts.dtype) * core.gather(deltas, rows)]


@lowers("RaggedGather")
def gather(b: Builder, nested: list[Tensor], values: Tensor, indices: Tensor, *, Tsplits: DType) -> list[Tensor]:
    nested = checked_splits(nested, values)
    check_indices(indices, nested[0].size - 1)
    gathered, count = [], indices.shape[0] if indices.rank else 1
    for size in indices.shape[1:]:
        gathered.append(b.iota(count + 1) * size)
        count = count * size
    picks = core.flatten(indices)
    for splits in nested:
        gathered.append(splits_from_lengths(core.gather(_lengths(splits), picks)))
        rows, places = spread(gathered[-1], b.dim(gathered[-1][-1]))
        picks = core.gather(core.gather(splits, picks), rows) + places
    levels = gathered if indices.rank else gathered[1:]
    return [*(splits.astype(Tsplits) for splits in levels), core.gather(values, picks)]


@lowers("RaggedFillEmptyRows")
def fill_rows(b: Builder, rows: Tensor, values: Tensor, count: Tensor, default: Tensor) -> list[Tensor]:
    added, order, filled, is_empty, destinations = fill_empty_rows(rows, values, b.dim(count), default)
    return [core.gather(core.concat([rows, added.astype(I64)], 0), order), filled, is_empty, destinations.astype(I64)]
