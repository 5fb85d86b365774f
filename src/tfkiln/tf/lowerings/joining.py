"""Joining, splitting, repeating and padding."""

import itertools
from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim
from tfkiln.ir.dtypes import I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import (
    as_index,
    as_size,
    check_indices,
    entries,
    expect,
    positions,
    ranked,
    scalar,
    static_int,
    static_ints,
)


@lowers("Pack", "ParallelConcat")
def pack(b: Builder, parts: list[Tensor], *, axis: int | None = None) -> Tensor:
    return core.concat(parts, 0) if axis is None else core.stack(parts, axis)


@lowers("Unpack")
def unpack(b: Builder, x: Tensor, *, num: int, axis: int) -> list[Tensor]:
    axis = core.normal_axis(axis, x.rank)
    x = core.conform(x, core.with_dim(x.shape, axis, num), "the tensor to unstack")
    return [x[(slice(None),) * axis + (index,)] for index in range(num)]


@lowers("ConcatV2")
def concat(b: Builder, parts: list[Tensor], axis: Tensor) -> Tensor:
    return core.concat(parts, static_int(axis))


@lowers("Concat")
def concat_axis_first(b: Builder, axis: Tensor, parts: list[Tensor]) -> Tensor:
    return concat(b, parts, axis)


@lowers("ConcatOffset")
def concat_offsets(b: Builder, axis: Tensor, shapes: list[Tensor]) -> list[Tensor]:
    sizes = [b.dims(shape) for shape in shapes]
    rank = len(sizes[0])
    along = core.normal_axis(static_int(axis), rank)
    starts = itertools.accumulate((size[along] for size in sizes[:-1]), initial=0)
    return [b.from_dims(core.with_dim((0,) * rank, along, start), shapes[0].dtype) for start in starts]


def pieces(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    x.builder.require(sum(sizes), "==", x.shape[axis], "cannot split shape {} into sizes {}", x.shape, tuple(sizes))
    starts = itertools.accumulate(sizes, initial=0)
    return [core.slice_along(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def equal_pieces(x: Tensor, axis: int, count: int) -> list[Tensor]:
    axis = core.normal_axis(axis, x.rank)
    return pieces(x, axis, [x.shape[axis] // count] * count)


@lowers("Split")
def split(b: Builder, axis: Tensor, x: Tensor, *, num_split: int) -> list[Tensor]:
    return equal_pieces(x, static_int(axis), num_split)


@lowers("SplitV")
def split_unevenly(b: Builder, x: Tensor, size_splits: Tensor, axis: Tensor, *, num_split: int) -> list[Tensor]:
    along = core.normal_axis(static_int(axis), x.rank)
    size_splits = core.conform(as_index(size_splits), [num_split], "the list of sizes")
    asked = entries(size_splits)
    if -1 not in asked and any(isinstance(entry, Tensor) for entry in asked):
        rest = x.shape[along] - core.reduce(core.maximum(size_splits, 0), "sum")
        asked = [core.select(core.equal(e, -1), rest, e) if isinstance(e, Tensor) else e for e in asked]
    expect(asked.count(-1) <= 1, "only one size may be -1")
    sizes = [0 if entry == -1 else as_size(b, entry) for entry in asked]
    if -1 in asked:
        sizes[asked.index(-1)] = as_size(b, x.shape[along] - sum(sizes))
    return pieces(x, along, sizes)


def _interleaved(outer: Sequence[Dim], inner: Sequence[Dim]) -> list[Dim]:
    return [dim for pair in zip(outer, inner, strict=True) for dim in pair]


@lowers("Tile")
def tile(b: Builder, x: Tensor, multiples: Tensor) -> Tensor:
    counts = b.dims(core.conform(multiples, [x.rank], "the list of multiples"))
    # An axis is split in two only where it is both repeated and longer than 1, which keeps the rank low.
    before: list[Dim] = []
    after: list[Dim] = []
    for count, dim in zip(counts, x.shape, strict=True):
        before += [dim] if 1 in (count, dim) else [1, dim]
        after += [count * dim] if 1 in (count, dim) else [count, dim]
    repeated = core.broadcast_to(core.reshape(x, before), after)
    return core.reshape(repeated, [count * dim for count, dim in zip(counts, x.shape, strict=True)])


@lowers("TileGrad")
def tile_grad(b: Builder, gradient: Tensor, multiples: Tensor) -> Tensor:
    counts = b.dims(multiples)
    sizes = [dim // count for dim, count in zip(gradient.shape, counts, strict=True)]
    return core.reduce(core.reshape(gradient, _interleaved(counts, sizes)), "sum", range(0, 2 * len(sizes), 2))


def padding_pairs(paddings: Tensor, rank: int) -> list[tuple[Dim, Dim]]:
    amounts = paddings.builder.dims(core.conform(paddings, [rank, 2], "the list of paddings"))
    return list(zip(amounts[::2], amounts[1::2], strict=True))


@lowers("Pad", "PadV2")
def pad(b: Builder, x: Tensor, paddings: Tensor, value: Tensor | None = None) -> Tensor:
    return core.pad(x, padding_pairs(paddings, x.rank), value and ranked(value, 0, "the padding value"))


@lowers("MirrorPad")
def mirror_pad(b: Builder, x: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    edge = int(mode == "REFLECT")
    for axis, (low, high) in enumerate(padding_pairs(paddings, x.rank)):
        if (low, high) == (0, 0):
            continue
        for amount in (low, high):
            b.require(amount + edge, "<=", x.shape[axis], "cannot mirror {} of shape {}", amount, x.shape)
        head = core.slice_along(x, axis, edge, low)
        tail = core.slice_along(x, axis, x.shape[axis] - edge - high, high)
        x = core.concat([core.reverse(head, [axis]), x, core.reverse(tail, [axis])], axis)
    return x


@lowers("MirrorPadGrad")
def mirror_pad_grad(b: Builder, gradient: Tensor, paddings: Tensor, *, mode: str) -> Tensor:
    edge = int(mode == "REFLECT")
    for axis, (low, high) in enumerate(padding_pairs(paddings, gradient.rank)):
        if (low, high) == (0, 0):
            continue
        size = gradient.shape[axis] - low - high
        for amount in (low, high):
            b.require(amount + edge, "<=", size, "cannot mirror {} of a size of {}", amount, size)
        head, middle, tail = pieces(gradient, axis, [low, size, high])
        head = core.pad_along(core.reverse(head, [axis]), axis, edge, size - edge - low)
        tail = core.pad_along(core.reverse(tail, [axis]), axis, size - edge - high, edge)
        gradient = middle + head + tail
    return gradient


@lowers("Roll")
def roll(b: Builder, x: Tensor, shifts: Tensor, axes: Tensor) -> Tensor:
    expect(shifts.shape == axes.shape, "there must be one shift for each axis")
    for shift, axis in zip(entries(shifts), static_ints(axes), strict=True):
        axis = core.normal_axis(axis, x.rank)
        size = x.shape[axis]
        if size == 0:
            continue
        if isinstance(shift, int) and isinstance(size, int):
            x = core.concat(pieces(x, axis, [size - shift % size, shift % size])[::-1], axis)
        else:
            # The shift is reduced first, so that the difference cannot overflow.
            offset = scalar(b.tensor(shift, shifts.dtype)) % size
            x = core.gather(x, (b.iota(size, offset.dtype) - offset) % size, axis)
    return x


@lowers("ReverseSequence")
def reverse_sequence(b: Builder, x: Tensor, lengths: Tensor, *, seq_dim: int, batch_dim: int) -> Tensor:
    expect(seq_dim != batch_dim, "the batch and the sequence must be different axes")
    order = [batch_dim, seq_dim, *(axis for axis in range(x.rank) if axis not in (batch_dim, seq_dim))]
    rows = core.transpose(x, order)
    lengths = core.conform(lengths, rows.shape[:1], "the list of lengths")
    check_indices(lengths, rows.shape[1] + 1, "a length")
    steps, lengths = positions(b, rows.shape[:2], 1), lengths.astype(I32)[:, None]
    rows = core.gather(rows, core.select(steps < lengths, lengths - 1 - steps, steps), 1, batch_dims=1)
    return core.transpose(rows, map(order.index, range(x.rank)))
