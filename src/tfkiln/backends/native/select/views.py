"""Sees a value as strides into another, so that kernels read through reshapes, transposes, slices and broadcasts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tfkiln.backends.native.select.calls import Pointer
from tfkiln.ir import Block, Dim, Op, Shape, Value
from tfkiln.ir.dims import max_dim, min_dim, product

VIEWS = ("core.reshape", "core.transpose", "core.slice", "core.broadcast")


@dataclass(frozen=True)
class View:
    """Elements in row-major order, as nested runs of (size, stride), outermost first. A reshape changes none of it."""

    start: Pointer
    runs: tuple[tuple[Dim, Dim], ...]

    @staticmethod
    def whole(value: Value) -> View:
        return View.strided(Pointer(value), [product(value.type.shape)], [1])

    @staticmethod
    def strided(start: Pointer, shape: Iterable[Dim], strides: Iterable[Dim]) -> View:
        runs: list[tuple[Dim, Dim]] = []
        for size, stride in zip(shape, strides, strict=True):
            if size != 1:
                joined = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
                runs.append((joined * size, stride))
        return View(start, tuple(runs))

    def strides(self, shape: Sequence[Dim]) -> Shape | None:
        """One stride for each axis of `shape`, or None if an axis would need two. An axis of size 1 gets 0."""
        runs, strides, inner = list(self.runs), list[Dim](), product([])
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs:
                return None
            strides.append(runs[-1][1] * inner)
            inner *= size
            if inner == runs[-1][0]:
                runs, inner = runs[:-1], 1
        return None if runs else tuple(reversed(strides))

    def transposed(self, shape: Shape, axes: Sequence[int]) -> View | None:
        strides = self.strides(shape)
        if strides is None:
            return None
        return View.strided(self.start, (shape[axis] for axis in axes), (strides[axis] for axis in axes))


def view_of(value: Value, reader: Block | None = None) -> View:
    """Where the elements of `value` are, as far back as strides can say.

    Rows that were gathered outside the `reader`'s block are left gathered, since a loop reads them in every iteration.
    """
    ops = []
    while (op := value.producer(*VIEWS)) and not (reader and op.block is not reader and _gathers_rows(op)):
        ops.append(op)
        value = op.operands[0]
    view = View.whole(value)
    for op in reversed(ops):
        view = _through(view, op) or _through(View.whole(op.operands[0]), op) or View.whole(op.result)
    return view


def _gathers_rows(op: Op) -> bool:
    return op.kind == "transpose" and op.attrs["axes"][-1] == len(op.attrs["axes"]) - 1


def _through(view: View, op: Op) -> View | None:
    before, after = op.operands[0].type.shape, op.result.type.shape
    if op.kind == "reshape":
        return view
    if op.kind == "transpose":
        return view.transposed(before, op.attrs["axes"])
    if op.kind == "broadcast":
        return broadcast_view(view, before, after)
    strides = view.strides(before)
    if strides is None:
        return None
    offset = view.start.offset + sum(at * stride for at, stride in zip(op.attrs["starts"], strides, strict=True))
    steps = (stride * step for stride, step in zip(strides, op.attrs["strides"], strict=True))
    return View.strided(Pointer(view.start.value, offset), after, steps)


def broadcast_view(view: View, before: Shape, after: Shape) -> View | None:
    if before == after:
        return view
    strides = view.strides(before)
    if strides is None:
        return None
    # A size that is spelt differently is either the same or 1, and only the first may move on.
    added = len(after) - len(before)
    pairs = zip(before, after[added:], strides, strict=True)
    moves = (stride if have == want else stride * min_dim(max_dim(have - 1, 0), 1) for have, want, stride in pairs)
    return View.strided(view.start, after, [*[0] * added, *moves])
