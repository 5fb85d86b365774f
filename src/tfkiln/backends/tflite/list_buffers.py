"""What a loop carries in place of a long list: a window onto it, or a journal of its writes. See `list_writes`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from tfkiln import core
from tfkiln.analysis.loops import is_defined_outside, is_fixed_size, is_in_range, scalar_dim
from tfkiln.backends.tflite.lowerings.indexing import clamped, take
from tfkiln.backends.tflite.vocabulary import vector
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Op, TensorType, Value
from tfkiln.ir.dims import min_dim
from tfkiln.ir.dtypes import BOOL, I32

_WIDEST_SPAN = 64
_UNUSED = -1


@dataclass(frozen=True)
class LoopList:
    """A carried value that the body changes by `write` alone, along one axis, and of which it reads single rows."""

    loop: Op
    slot: int
    write: Op
    reads: list[Op]

    @property
    def axis(self) -> int:
        return int(self.write.attrs["axes"][0])

    @property
    def length(self) -> Dim:
        return self.write.result.type.shape[self.axis]

    @property
    def height(self) -> Dim:
        """How many rows one iteration writes."""
        return self.write.operands[1].type.shape[self.axis]


class Buffer(NamedTuple):
    """One level's stand-in for a list. Its loop carries `parts`. `base` is where a window begins in the list."""

    parts: list[Tensor]
    base: Tensor | int = 0


class Buffering(Protocol):
    @property
    def rows(self) -> LoopList: ...

    def entering(self, whole: Tensor) -> Tensor:
        """The list as the outermost level carries it."""

    def leaving(self, whole: Tensor) -> Tensor: ...

    def opened(self, level: int, outer: Buffer, carried: Sequence[Tensor]) -> Buffer:
        """The buffer with which a run of this level starts. The outermost buffer is the list itself."""

    def merged(self, outer: Buffer, inner: Buffer, held: Tensor | None) -> list[Tensor]:
        """The parts of `outer`, after the writes of `inner`. It holds `held` iterations, or None if it is the list."""

    def read(self, buffers: Sequence[Buffer], index: Tensor) -> Tensor:
        """`buffers` go from the outermost to the innermost."""

    def written(self, innermost: Buffer, rows: Tensor, index: Tensor, held: Tensor) -> list[Tensor]: ...


def at_most(b: Builder, size: Dim, limit: int) -> Dim:
    """min(size, limit), as the size of a slice, which LiteRT knows when it allocates. It runs MINIMUM only later."""
    if isinstance(size, int):
        return min_dim(size, limit)
    least, bounds = b.function.fresh_symbol(), (vector(b, [bound]) for bound in (0, limit, 1))
    types = [TensorType(BOOL, (least,))]
    b.insert("tfl.strided_slice", [b.zeros([size], BOOL), *bounds], types, {"begin_mask": 1}, binds=(str(least),))
    return least


@dataclass(frozen=True)
class _Index:
    """`offset`, plus each of `terms` times its factor. A term is a carried value, or one from before the loop."""

    terms: dict[Value, int]
    offset: Dim = 0

    @staticmethod
    def of(value: Value, loop: Op, depth: int = 6) -> _Index | None:
        if (dim := scalar_dim(value)) is not None:
            return _Index({}, dim)
        if value.type != TensorType(I32, ()) or depth == 0:
            return None
        if value.owner is loop.blocks[1] or is_defined_outside(value, loop):
            return _Index({value: 1})
        op = value.producer("core.add", "core.sub")
        left, right = (_Index.of(operand, loop, depth - 1) for operand in op.operands) if op else (None, None)
        if op is None or left is None or right is None:
            return None
        sign = 1 if op.kind == "add" else -1
        terms = {term: left.terms.get(term, 0) + sign * right.terms.get(term, 0) for term in left.terms | right.terms}
        return _Index(terms, left.offset + sign * right.offset)

    def stride(self, loop: Op) -> int | None:
        """What each iteration adds, if that is always the same."""
        body, total = loop.blocks[1], 0
        for term in (term for term in self.terms if term.owner is body):
            after = _Index.of(body.yielded[term.index], loop)
            if after is None or after.terms != {term: 1} or not isinstance(after.offset, int):
                return None
            total += self.terms[term] * after.offset
        return total if is_fixed_size(self.offset, loop) else None

    def value(self, b: Builder, loop: Op, carried: Sequence[Tensor]) -> Tensor:
        total = b.from_dims(self.offset)
        for term, factor in self.terms.items():
            x = carried[term.index] if term.owner is loop.blocks[1] else b.wrap(term)
            total += x if factor == 1 else x * factor
        return total


@dataclass(frozen=True)
class Window:
    """For a list that is walked at a steady pace: the rows that the next iterations will touch.

    DYNAMIC_UPDATE_SLICE cannot be prepared on a tensor with no rows, so the nest carries the list with spare rows.
    An index that is out of range finds the window at that end of the list, and is clamped as it would have been.
    """

    rows: LoopList
    lowest: Sequence[_Index]
    """For each level, the first row that a run touches, by the values that it starts with."""
    sizes: Sequence[Dim]

    @staticmethod
    def onto(b: Builder, rows: LoopList, most_iterations: Sequence[int]) -> Window | None:
        indices = [_Index.of(op.operands[-1], rows.loop) for op in (rows.write, *rows.reads)]
        written = indices[0]
        if written is None or (stride := written.stride(rows.loop)) is None:
            return None
        distances = [index.offset - written.offset for index in indices if index and index.terms == written.terms]
        near = [each for each in (*distances, rows.height - 1) if isinstance(each, int) and abs(each) <= _WIDEST_SPAN]
        if len(near) <= len(indices) or abs(stride) > _WIDEST_SPAN:
            return None
        travels = [stride * (count - 1) for count in most_iterations]
        lowest = [replace(written, offset=written.offset + min(near) + min(travel, 0)) for travel in travels]
        spans = (abs(travel) + max(near) - min(near) + 1 for travel in travels)
        return Window(rows, lowest, [at_most(b, rows.length, span) + rows.height for span in spans])

    def entering(self, whole: Tensor) -> Tensor:
        return core.pad_along(whole, self.rows.axis, 0, self.rows.height)

    def leaving(self, whole: Tensor) -> Tensor:
        return core.slice_along(whole, self.rows.axis, 0, self.rows.length)

    def opened(self, level: int, outer: Buffer, carried: Sequence[Tensor]) -> Buffer:
        (rows,), axis, size = outer.parts, self.rows.axis, self.sizes[level]
        b = rows.builder
        start = clamped(self.lowest[level].value(b, self.rows.loop, carried) - outer.base, rows.shape[axis] - size)
        return Buffer([take(rows, start + b.iota(size), axis)], start + outer.base)

    def merged(self, outer: Buffer, inner: Buffer, held: Tensor | None) -> list[Tensor]:
        assert isinstance(inner.base, Tensor)
        return [core.dynamic_update_slice(outer.parts[0], inner.parts[0], [inner.base - outer.base], [self.rows.axis])]

    def read(self, buffers: Sequence[Buffer], index: Tensor) -> Tensor:
        place = core.minimum(index, self.rows.length - 1) - buffers[-1].base
        return core.dynamic_slice(buffers[-1].parts[0], [place], [1], [self.rows.axis])

    def written(self, innermost: Buffer, rows: Tensor, index: Tensor, held: Tensor) -> list[Tensor]:
        last = self.rows.length - self.rows.height
        index = index if is_in_range(self.rows.write.operands[-1], last) else core.minimum(index, last)
        return self.merged(innermost, Buffer([rows], index), held)


@dataclass(frozen=True)
class Journal:
    """For any other list: the rows that were written, oldest first, and where each belongs."""

    rows: LoopList
    blanks: Sequence[Buffer]

    @staticmethod
    def of(b: Builder, rows: LoopList, iterations: Sequence[Dim]) -> Journal:
        type = rows.write.result.type
        row = [dim for axis, dim in enumerate(type.shape) if axis != rows.axis]
        counts = [count * rows.height for count in iterations]
        return Journal(rows, [Buffer([b.zeros([n, *row], type.dtype), b.full([n], _UNUSED, I32)]) for n in counts])

    def entering(self, whole: Tensor) -> Tensor:
        return whole

    def leaving(self, whole: Tensor) -> Tensor:
        return whole

    def opened(self, level: int, outer: Buffer, carried: Sequence[Tensor]) -> Buffer:
        return self.blanks[level]

    def merged(self, outer: Buffer, inner: Buffer, held: Tensor | None) -> list[Tensor]:
        if held is None:
            (rows, indices), whole = inner.parts, core.move_axis(outer.parts[0], self.rows.axis, 0)
            return [core.move_axis(core.scatter(whole, indices, rows), 0, self.rows.axis)]
        position = held if self.rows.height == 1 else held * self.rows.height
        return [
            core.dynamic_update_slice(old, new, [position]) for old, new in zip(outer.parts, inner.parts, strict=True)
        ]

    def read(self, buffers: Sequence[Buffer], index: Tensor) -> Tensor:
        b, axis, index = index.builder, self.rows.axis, clamped(index, self.rows.length - 1).astype(I32)
        row = core.move_axis(core.dynamic_slice(buffers[0].parts[0], [index], [1], [axis]), axis, 0)
        for rows, indices in (journal.parts for journal in buffers[1:]):
            newest = core.reduce(core.select(core.equal(indices, index), b.iota(indices.size), _UNUSED), "max")
            row = core.select(newest > _UNUSED, core.dynamic_slice(rows, [newest], [1]), row)
        return core.move_axis(row, 0, axis)

    def written(self, innermost: Buffer, rows: Tensor, index: Tensor, held: Tensor) -> list[Tensor]:
        first = clamped(index, self.rows.length - self.rows.height).astype(I32)
        entry = [core.move_axis(rows, self.rows.axis, 0), first + index.builder.iota(self.rows.height)]
        return self.merged(innermost, Buffer(entry), held)
