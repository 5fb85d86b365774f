"""Comparing, cutting, splitting and joining strings."""

from collections.abc import Sequence

import numpy as np

from tfkiln import core
from tfkiln.backends.native.text.calls import (
    Literal,
    Out,
    Rows,
    TextBuilder,
    encoded,
    literal,
    needs,
    single,
    text_kernel,
)
from tfkiln.backends.native.text.handles import byte_lengths
from tfkiln.core import Tensor
from tfkiln.ir import Op
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, I32, I64, STRING
from tfkiln.tf.lowerings.host.rows import row_lengths, splits_from_lengths
from tfkiln.tf.lowerings.operands import check_indices


def _broadcast_together(*tensors: Tensor) -> list[Tensor]:
    shape = core.broadcast_shapes(*(x.shape for x in tensors))
    return [x if x.shape == shape else x.builder.emit("broadcast", x, shape=shape) for x in tensors]


@text_kernel("core.equal", "core.not_equal")
def compare(b: TextBuilder, x: Tensor, y: Tensor, *, op: Op) -> Tensor:
    if x.rank == 0 and y.constant is None:
        x, y = y, x
    if y.rank == 0 and y.constant == b"":  # As in finding padding. This fuses with the loops around it.
        same = core.equal(byte_lengths(x), 0)
    elif y.rank == 0:
        same = b.each("kiln_equal_strings", x, y, 0, gives=BOOL)
    else:
        same = b.each("kiln_equal_strings", *_broadcast_together(x, y), 1, gives=BOOL)
    return same if op.kind == "equal" else ~same


@text_kernel("tf.StringLength")
def length(b: TextBuilder, x: Tensor, *, unit: str) -> Tensor:
    return byte_lengths(x) if unit == "BYTE" else b.each("kiln_count_characters", x, gives=I32)


@text_kernel("tf.StringStrip")
def strip(b: TextBuilder, x: Tensor) -> Tensor:
    return b.each("kiln_strip", x)


@text_kernel("tf.Substr")
def substr(b: TextBuilder, x: Tensor, starts: Tensor, lengths: Tensor, *, unit: str) -> Tensor:
    lengths = core.conform(lengths, starts.shape, "the lengths")
    b.require_broadcastable(x.shape, starts.shape)
    x, starts, lengths = _broadcast_together(x, starts.astype(I64), lengths.astype(I64))
    return b.each("kiln_substr", x, starts, lengths, unit == "BYTE", checks=True)


def _split(b: TextBuilder, x: Tensor, splitter: Literal) -> list[Tensor]:
    needs(x.rank == 1)
    rows = b.count("kiln_count_tokens", x, splitter)
    return rows.sparse(b.make("kiln_find_tokens", x.size, x, splitter, rows.splits, Out(STRING, (rows.total,))))


@text_kernel("tf.StringSplit")
def split_at_any(b: TextBuilder, x: Tensor, delimiters: Tensor, *, skip_empty: bool) -> list[Tensor]:
    return _split(b, x, literal("kiln_splitter", single(delimiters), True, skip_empty, -1))


@text_kernel("tf.StringSplitV2")
def split(b: TextBuilder, x: Tensor, separator: Tensor, *, maxsplit: int) -> list[Tensor]:
    return _split(b, x, literal("kiln_splitter", single(separator), False, False, maxsplit))


def join_last_axis(b: TextBuilder, x: Tensor, separator: Tensor | bytes) -> Tensor:
    return b.make("kiln_join_rows", product(x.shape[:-1]), x.shape[-1], x, separator, Out(STRING, x.shape[:-1]))


@text_kernel("core.add")
def concatenate(b: TextBuilder, x: Tensor, y: Tensor) -> Tensor:
    return join_last_axis(b, core.stack(_broadcast_together(x, y), -1), b"")


@text_kernel("tf.StringJoin")
def join(b: TextBuilder, parts: list[Tensor], *, separator: str) -> Tensor:
    shape = next((part.shape for part in parts if part.rank), ())
    needs(parts and all(part.rank in (0, len(shape)) for part in parts))
    columns = [core.conform(part, shape, "a part to join") if part.rank else b.full(shape, part) for part in parts]
    return join_last_axis(b, core.stack(columns, -1), encoded(separator))


@text_kernel("tf.ReduceJoin")
def reduce_join(b: TextBuilder, x: Tensor, axes: Tensor, *, keep_dims: bool, separator: str) -> Tensor:
    """The axis that is listed first is joined first."""
    listed = [core.normal_axis(axis, x.rank) for axis in np.ravel(b.static(axes)).tolist()]
    needs(len(set(listed)) == len(listed))
    kept = [axis for axis in range(x.rank) if axis not in listed]
    shape = [1 if axis in listed else size for axis, size in enumerate(x.shape) if keep_dims or axis in kept]
    moved = core.transpose(x, [*kept, *reversed(listed)])
    return join_last_axis(b, core.reshape(moved, (*shape, product(moved.shape[len(kept) :]))), encoded(separator))


@text_kernel("tf.UnsortedSegmentJoin")
def segment_join(b: TextBuilder, x: Tensor, segments: Tensor, count: Tensor, *, separator: str) -> Tensor:
    needs(segments.rank <= x.rank)
    total, inner = b.dim(single(count)), x.shape[segments.rank :]
    x = core.reshape(core.conform(x, (*segments.shape, *inner), "the strings"), (segments.size, product(inner)))
    segments = core.flatten(segments)
    check_indices(segments, total, "a segment")
    splits = splits_from_lengths(row_lengths(segments, total)).astype(I64)
    ordered, joined = core.gather(x, core.argsort(segments)), Out(STRING, (total, *inner))
    return b.make("kiln_join_segments", total, splits, product(inner), ordered, encoded(separator), joined)


@text_kernel("tf.StringNGrams")
def ngrams(
    b: TextBuilder,
    tokens: Tensor,
    splits: Tensor,
    *,
    separator: str,
    ngram_widths: Sequence[int],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
) -> list[Tensor]:
    needs(tokens.rank == splits.rank == 1 and all(0 < width < 1 << 16 for width in ngram_widths))
    needs(0 <= pad_width < 1 << 16 or (pad_width < 0 and ngram_widths))
    b.require(1, "<=", splits.size, "row splits cannot be empty")
    marks, widths = b.strings(list(map(encoded, (separator, left_pad, right_pad)))), b.constant(ngram_widths, I64)
    how = literal("kiln_ngrams", marks, widths.size, widths, pad_width, preserve_short_sequences)
    splits = splits.astype(I64)
    counted = b.make(
        "kiln_count_ngrams", how, splits.size - 1, splits, tokens.size, Out(I64, splits.shape), checks=True
    )
    rows = Rows(b, counted)
    grams = b.make("kiln_make_ngrams", how, splits, tokens, rows.total, rows.indices(), Out(STRING, (rows.total,)))
    return [grams, rows.splits]
