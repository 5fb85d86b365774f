"""Slices. Bounds that follow from sizes stay symbolic. Only a size that depends on data gets a new symbol."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Op, Shape
from tfkiln.ir.dims import ceil_div, max_dim, min_dim, provably_le, substitute, symbol_name
from tfkiln.ir.dtypes import I32, I64
from tfkiln.tf import vocabulary
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import Entry, as_size, check_indices, entries, expect, ranked, static_ints


@dataclass(frozen=True)
class Span:
    """What a slice takes of one axis: `size` elements, `stride` apart, upwards from `start`; then maybe flipped."""

    start: Entry
    size: Dim
    stride: int = 1
    flipped: bool = False

    @property
    def reach(self) -> Dim:
        return self.size if self.stride == 1 else max_dim((self.size - 1) * self.stride + 1, 0)


@dataclass(frozen=True)
class Window:
    """The part of a tensor that a slice takes, and the shape that it is given in."""

    spans: list[Span]
    shape: Shape

    def read(self, x: Tensor) -> Tensor:
        moving = {axis: span for axis, span in enumerate(self.spans) if isinstance(span.start, Tensor)}
        if moving:
            starts = [x.builder.tensor(span.start, I32) for span in moving.values()]
            x = core.dynamic_slice(x, starts, [span.reach for span in moving.values()], list(moving))
        firsts = tuple(0 if isinstance(span.start, Tensor) else span.start for span in self.spans)
        sizes, strides = tuple(span.size for span in self.spans), tuple(span.stride for span in self.spans)
        if sizes != x.shape or any(stride != 1 for stride in strides):
            x = x.builder.emit("slice", x, starts=firsts, sizes=sizes, strides=strides)
        return core.reshape(self._flip(x), self.shape)

    def write(self, x: Tensor, update: Tensor) -> Tensor:
        b = x.builder
        update = self._spread(core.broadcast_to(update, self.shape))
        if any(span.stride != 1 for span in self.spans):
            between = Window([Span(span.start, span.reach) for span in self.spans], update.shape).read(x)
            update = core.select(self._spread(b.full(self.shape, b.constant(True))), update, between)
        axes = [axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]]
        starts = [b.tensor(self.spans[axis].start, I32) for axis in axes]
        return core.dynamic_update_slice(x, update, starts, axes) if axes else update

    def among_zeros(self, update: Tensor, shape: Shape) -> Tensor:
        update = core.conform(update, self.shape, "the gradient")
        starts = [span.start for span in self.spans if not isinstance(span.start, Tensor)]
        if len(starts) < len(self.spans):
            return self.write(update.builder.zeros(shape, update.dtype), update)
        spread = self._spread(update)
        return core.pad(spread, [(at, dim - at - n) for at, dim, n in zip(starts, shape, spread.shape, strict=True)])

    def _flip(self, x: Tensor) -> Tensor:
        return core.reverse(x, [axis for axis, span in enumerate(self.spans) if span.flipped])

    def _spread(self, values: Tensor) -> Tensor:
        """The window's values at the distances that they have in the whole, with zeros between."""
        values = self._flip(core.reshape(values, [span.size for span in self.spans]))
        for axis, span in enumerate(self.spans):
            if span.stride != 1:
                values = core.slice_along(core.dilate(values, axis, span.stride), axis, 0, span.reach)
        return values


def strided_window(b: Builder, op: Op, shape: Shape, begin: Tensor, end: Tensor, strides: Tensor) -> Window:
    """The window that a StridedSlice, or an op with the same masks, picks in a tensor of this shape."""
    attrs = vocabulary.attributes(op)
    spans, result, extents = [], list[Dim](), iter(shape)
    for item in _subscripts(attrs, len(shape), entries(begin), entries(end), static_ints(strides)):
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            spans.append(_range_span(b, item.start, item.stop, item.step or 1, next(extents)))
            result.append(spans[-1].size)
        else:
            spans.append(_index_span(b, item, next(extents)))
    return Window(spans, tuple(result))


def _subscripts(
    attrs: dict[str, Any], rank: int, begin: Sequence[Entry], end: Sequence[Entry], strides: Sequence[int]
) -> Iterator[Entry | slice | None]:
    """Decodes the masks into what stood between the brackets in Python, with the ellipsis spelled out."""
    expect(len(begin) == len(end) == len(strides), "begin, end and strides must be equally long")

    def marked(mask: str) -> set[int]:
        return {index for index in range(len(strides)) if attrs[f"{mask}_mask"] >> index & 1}

    ellipses, shrunk, from_start, to_end = map(marked, ("ellipsis", "shrink_axis", "begin", "end"))
    new = marked("new_axis") - ellipses
    unmentioned = rank - (len(strides) - len(new) - len(ellipses))
    expect(len(ellipses) <= 1, "a slice can have only one ellipsis")
    expect(unmentioned >= 0, f"too many indices for a tensor of rank {rank}")
    for index, stride in enumerate(strides):
        if index in ellipses:
            yield from [slice(None)] * unmentioned
        elif index in new:
            yield None
        elif index in shrunk:
            expect(stride > 0, "an index cannot have a stride below 1")
            yield begin[index]
        else:
            expect(stride != 0, "a slice's stride cannot be 0")
            yield slice(None if index in from_start else begin[index], None if index in to_end else end[index], stride)
    if not ellipses:
        yield from [slice(None)] * unmentioned


def _from_start(index: Dim, extent: Dim) -> Dim:
    """A negative index counts from the end."""
    name = symbol_name(extent)
    if index == extent or provably_le(0, substitute(index, {name: extent + 1}) if name else index):
        return index  # Where the axis is empty, it does not matter from which end one counts.
    return index + extent * min_dim(max_dim(-index, 0), 1)


def _tensor_from_start(index: Tensor, extent: Dim) -> Tensor:
    return core.select(index < 0, index + extent, index)


def _index_span(b: Builder, index: Entry, extent: Dim) -> Span:
    message = "index {} is out of range for a size of {}"
    if isinstance(index, Tensor):
        b.check((index >= -extent) & (index < extent), message, index, b.from_dims(extent))
        return Span(_tensor_from_start(index, extent), 1)
    start = _from_start(index, extent)
    b.require(0, "<=", start, message, index, extent)
    b.require(start + 1, "<=", extent, message, index, extent)
    return Span(start, 1)


_FAR = 2**31 - 1
"""Exporters write the largest integer for "to the end"."""


def _range_span(b: Builder, begin: Entry | None, end: Entry | None, step: int, extent: Dim) -> Span:
    # Going down from `begin` to `end` covers the same ground as going up from `end + 1` to `begin + 1`.
    stride, flipped = abs(step), step < 0
    low, high = (end, begin) if flipped else (begin, end)
    low = None if isinstance(low, int) and low <= -_FAR else low
    high = None if isinstance(high, int) and high >= _FAR else high
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return _moving_span(b, low, high, stride, flipped, extent)
    first = 0 if low is None else _from_start(low, extent) + int(flipped)
    stop = extent if high is None else _from_start(high, extent) + int(flipped)
    # A bound that is given may lie outside the axis, and is then clamped to its end.
    lengths = [stop - first]
    if low is not None:
        lengths.append(stop)
    if high is not None:
        lengths.append(extent - first)
    if low is not None and high is not None:
        lengths.append(extent)
    length = reduce(min_dim, lengths)
    size = ceil_div(length if length == extent else max_dim(length, 0), stride)
    if size == 0:
        return Span(0, 0)
    if flipped and stride > 1:
        first = (stop if high is None else min_dim(stop, extent)) - Span(0, size, stride).reach
    return Span(min_dim(max_dim(first, 0), extent) if first != 0 else 0, size, stride, flipped)


def _moving_span(b: Builder, low: Entry | None, high: Entry | None, stride: int, flipped: bool, extent: Dim) -> Span:
    """A span whose bounds are tensors.

    TensorFlow cuts a range short at the ends of the axis, so even `x[i : i + 2]` has a size that depends on data.
    """
    dtype = next(bound.dtype for bound in (low, high) if isinstance(bound, Tensor))

    def clamped(bound: Entry | None, default: Dim) -> Tensor:
        if bound is None:
            return b.from_dims(default, dtype)
        position = core.minimum(_tensor_from_start(b.tensor(bound, dtype), extent), extent - int(flipped))
        return core.maximum(position + 1 if flipped else position, 0)

    first, stop = clamped(low, 0), clamped(high, extent)
    length = core.maximum(stop - first, 0)
    size = b.dim(length if stride == 1 else (length + (stride - 1)) / stride)
    if flipped and stride > 1:
        first = stop - Span(0, size, stride).reach
    return Span(entries(first)[0], size, stride, flipped)


@lowers("StridedSlice")
def strided_slice(b: Builder, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, *, op: Op) -> Tensor:
    return strided_window(b, op, x.shape, begin, end, strides).read(x)


@lowers("StridedSliceGrad")
def strided_slice_grad(
    b: Builder, shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, gradient: Tensor, *, op: Op
) -> Tensor:
    dims = b.dims(shape)
    return strided_window(b, op, dims, begin, end, strides).among_zeros(gradient, dims)


@lowers("TensorStridedSliceUpdate")
def strided_update(
    b: Builder, x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, new: Tensor, *, op: Op
) -> Tensor:
    return strided_window(b, op, x.shape, begin, end, strides).write(x, new)


@lowers("Slice")
def plain_slice(b: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    starts, sizes = (entries(core.conform(bounds, [x.rank], "a list of bounds")) for bounds in (begin, size))
    spans = [_sized_span(b, *axis) for axis in zip(starts, sizes, x.shape, strict=True)]
    return Window(spans, tuple(span.size for span in spans)).read(x)


def _sized_span(b: Builder, start: Entry, asked: Entry, extent: Dim) -> Span:
    """A size of -1 means all that is left."""
    if isinstance(asked, Tensor):
        asked = core.select(core.equal(asked, -1), extent - start, asked)
    elif asked == -1:
        asked = extent - start
    size = extent if asked == extent else as_size(b, asked)
    if isinstance(start, Tensor):
        check_indices(start, extent - size + 1, "the start of a slice")
    else:
        message = "cannot take {} elements from position {} of {}"
        b.require(0, "<=", start, message, size, start, extent)
        b.require(start + size, "<=", extent, message, size, start, extent)
    return Span(start, size)


def _moving_axes(x: Tensor, begin: Tensor, sizes: Shape) -> tuple[list[Tensor], list[int]]:
    """The axes along which a window can move.

    XLA moves a window until it fits, so one that spans an axis starts at 0.
    """
    b, starts = x.builder, entries(core.conform(begin, [x.rank], "the list of starts"))
    expect(len(sizes) == x.rank, f"a window of shape {list(sizes)} does not fit shape {list(x.shape)}")
    for size, extent in zip(sizes, x.shape, strict=True):
        b.require(size, "<=", extent, "a window of shape {} does not fit shape {}", sizes, x.shape)
    axes = [axis for axis in range(x.rank) if sizes[axis] != x.shape[axis]]
    return [b.tensor(starts[axis], I64 if begin.dtype == I64 else I32) for axis in axes], axes


@lowers("XlaDynamicSlice")
def dynamic_slice(b: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    sizes = b.dims(size)
    starts, axes = _moving_axes(x, begin, sizes)
    return core.dynamic_slice(x, starts, [sizes[axis] for axis in axes], axes) if axes else x


@lowers("XlaDynamicUpdateSlice")
def dynamic_update_slice(b: Builder, x: Tensor, update: Tensor, begin: Tensor) -> Tensor:
    starts, axes = _moving_axes(x, begin, ranked(update, x.rank, "the update").shape)
    return core.dynamic_update_slice(x, update, starts, axes) if axes else update
