"""Ops that take their positions from data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.core.indexing import Combine
from tfkiln.ir import Dim, Op, Shape, Value
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, I32
from tfkiln.tf.lowerings.operands import positions, with_trailing_axes
from tfkiln.tf.stablehlo.layout import sliced
from tfkiln.tf.stablehlo.lowering import Walk, combiner, rule, spelling, unsupported

_COMBINES: dict[str | None, Combine] = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


def _narrowed(index: Tensor) -> Tensor:
    """As int32. An index that does not fit stays out of range on the same side."""
    if index.dtype.highest > I32.highest:
        index = core.clamp(index, max(index.dtype.lowest, -1), I32.highest)
    return index.astype(I32)


def _window(x: Tensor, starts: Sequence[Tensor], sizes: Sequence[Dim]) -> Tensor:
    axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    for axis in axes:
        x.builder.require(sizes[axis], "<=", x.shape[axis], "cannot take {} from shape {}", tuple(sizes), x.shape)
    corner = [_narrowed(starts[axis]) for axis in axes]
    return core.dynamic_slice(x, corner, [sizes[axis] for axis in axes], axes) if axes else x


@rule("dynamic_slice")
def dynamic_slice(walk: Walk, op: Op, x: Tensor, *starts: Tensor) -> Tensor:
    return _window(x, starts, op.attrs["slice_sizes"])


@rule("real_dynamic_slice")
def real_dynamic_slice(walk: Walk, op: Op, x: Tensor, starts: Tensor, limits: Tensor, strides: Tensor) -> Tensor:
    """With open sizes, this also stands for `dynamic_slice`: the limits are then the starts plus known sizes."""
    addition = op.operands[2].producer("stablehlo.add")
    is_window = addition and addition.operands[0] is op.operands[1] and set(walk.integers(strides)) <= {1}
    if not addition or not is_window or None not in walk.b.known_entries(starts):
        return sliced(x, walk.integers(starts), walk.integers(limits), walk.integers(strides))
    sizes = walk.b.dims(walk[addition.operands[1]])
    starts = walk[_unclamped(walk, op.operands[1], [whole - size for whole, size in zip(x.shape, sizes, strict=True)])]
    return _window(x, [starts[axis] for axis in range(x.rank)], sizes)


def _unclamped(walk: Walk, starts: Value, highest: list[Dim]) -> Value:
    """Core keeps a window inside its tensor anyway, and a loop's passes want to see the bare counter."""
    if clamp := starts.producer("stablehlo.clamp"):
        low, inner, high = clamp.operands
        if set(walk.b.known_entries(walk[low])) == {0} and walk.b.known_entries(walk[high]) == highest:
            return inner
    return starts


@rule("dynamic_update_slice")
def dynamic_update_slice(walk: Walk, op: Op, x: Tensor, update: Tensor, *starts: Tensor) -> Tensor:
    axes = [axis for axis in range(x.rank) if update.shape[axis] != x.shape[axis]]
    return core.dynamic_update_slice(x, update, [_narrowed(starts[axis]) for axis in axes], axes) if axes else update


def _starts(
    indices: Tensor, vector_axis: int, axes: Sequence[int], batching: Mapping[int, int]
) -> tuple[Shape, dict[int, Tensor]]:
    """The shape of the batch of windows, and for some axes of the operand, where each window starts.

    `axes` are those that an index vector's entries are for, and `batching` pairs others with axes of `indices`.
    """
    vectors = core.move_axis(indices, vector_axis, -1) if vector_axis < indices.rank else indices[..., None]
    batch = vectors.shape[:-1]
    starts = {axis: _narrowed(vectors[..., entry]) for entry, axis in enumerate(axes)}
    for axis, paired in batching.items():
        starts[axis] = core.broadcast_to(positions(indices.builder, batch, paired - (paired > vector_axis)), batch)
    return batch, starts


def _flat_positions(x: Tensor, batch: Shape, starts: Mapping[int, Tensor], sizes: Sequence[Dim]) -> Tensor:
    """Of each element of each window, in the axes of `starts` merged into one. The shape is (*batch, *window)."""
    b, shape = x.builder, (*batch, *(sizes[axis] for axis in starts))
    flat = None
    for place, (axis, start) in enumerate(starts.items(), len(batch)):
        position = with_trailing_axes(start, len(shape))
        position = position if sizes[axis] == 1 else position + positions(b, shape, place)
        flat = position if flat is None else flat * x.shape[axis] + position
    return b.zeros(shape, I32) if flat is None else core.broadcast_to(flat, shape)


def _merged(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With `axes` first, as one."""
    moved = core.transpose(x, [*axes, *(axis for axis in range(x.rank) if axis not in axes)])
    return core.reshape(moved, (product(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))


@rule("gather", "dynamic_gather")
def gather(walk: Walk, op: Op, x: Tensor, indices: Tensor, *dynamic_sizes: Tensor) -> Tensor:
    sizes = walk.b.dims(*dynamic_sizes) if dynamic_sizes else op.attrs["slice_sizes"]
    return gathered(x, indices, op.attrs["dimension_numbers"], sizes)


def gathered(x: Tensor, indices: Tensor, numbers: Mapping[str, Any], sizes: Sequence[Dim]) -> Tensor:
    batching = dict(zip(numbers["operand_batching_dims"], numbers["start_indices_batching_dims"], strict=True))
    batch, starts = _starts(indices, numbers["index_vector_dim"], numbers["start_index_map"], batching)
    starts = {axis: starts[axis] for axis in sorted(starts) if sizes[axis] != x.shape[axis]}
    others = [axis for axis in range(x.rank) if axis not in starts]
    x = x[tuple(slice(None if axis in starts else sizes[axis]) for axis in range(x.rank))]
    if len(starts) == 1 and sizes[axis := min(starts)] == 1:  # The common case needs no clamp, and no copy of `x`.
        picked, labels = (
            core.gather(x, starts[axis][..., None], axis),
            [*range(axis), *range(-len(batch), 0), *range(axis, x.rank)],
        )
    else:
        starts = {axis: core.clamp(start, 0, x.shape[axis] - sizes[axis]) for axis, start in starts.items()}
        picked = core.gather(_merged(x, list(starts)), _flat_positions(x, batch, starts, sizes))
        labels = [*range(-len(batch), 0), *starts, *others]
    # Each axis of `picked` has a label: a negative one for the batch, and otherwise an axis of the operand.
    dropped = {*numbers["collapsed_slice_dims"], *batching}
    picked = core.squeeze(picked, [place for place, label in enumerate(labels) if label in dropped])
    labels = [label for label in labels if label not in dropped]
    return core.transpose(picked, map(labels.index, _interleaved(labels, numbers["offset_dims"])))


def _interleaved(labels: Sequence[int], window_places: Sequence[int]) -> list[int]:
    """The labels in StableHLO's order: the window's at `window_places`, and the batch's in between."""
    window, batch = (iter(sorted(label for label in labels if (label >= 0) == side)) for side in (True, False))
    return [next(window if place in window_places else batch) for place in range(len(labels))]


@rule("scatter")
def scatter(walk: Walk, op: Op, x: Tensor, indices: Tensor, updates: Tensor, *more: Tensor) -> Tensor:
    if more:
        raise unsupported("a scatter into several tensors at once")
    return scattered(x, indices, updates, op.attrs["scatter_dimension_numbers"], partial(_combined, walk, op))


def scattered(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    numbers: Mapping[str, Any],
    scatter_rows: Callable[[Tensor, Tensor, Tensor], Tensor],
    whole_windows: bool = True,
) -> Tensor:
    """XLA leaves out a window that does not lie wholly inside. LiteRT leaves out only the elements outside."""
    batching = dict(zip(numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"], strict=True))
    batch, given = _starts(indices, numbers["index_vector_dim"], numbers["scattered_dims_to_operand_dims"], batching)
    spanned = [axis for axis in range(x.rank) if axis not in (*numbers["inserted_window_dims"], *batching)]
    labels = _interleaved([*range(-len(batch), 0), *spanned], numbers["update_window_dims"])
    sizes = [updates.shape[labels.index(axis)] if axis in spanned else 1 for axis in range(x.rank)]
    cut = [axis for axis in range(x.rank) if axis in given or sizes[axis] != x.shape[axis]]
    starts = {axis: given.get(axis) or x.builder.zeros(batch, I32) for axis in cut}
    order = [*cut, *(axis for axis in range(x.rank) if axis not in cut)]

    flat = _flat_positions(x, batch, starts, sizes)
    if len(cut) != 1 or sizes[cut[0]] != 1:  # Otherwise core leaves out just the same rows.
        for place, (axis, start) in enumerate(starts.items(), len(batch)):
            first, extent = with_trailing_axes(start, flat.rank), sizes[axis]
            if not whole_windows:
                first, extent = first + positions(x.builder, flat.shape, place), 1
            flat = core.select((first >= 0) & (first <= x.shape[axis] - extent), flat, -1)
    rows = _merged(x, cut)
    updates = core.transpose(
        updates, [labels.index(label) for label in (*range(-len(batch), 0), *order) if label in labels]
    )
    rows = scatter_rows(rows, core.flatten(flat), core.reshape(updates, (flat.size, *rows.shape[1:])))
    return core.transpose(core.reshape(rows, [x.shape[axis] for axis in order]), map(order.index, range(x.rank)))


def _combined(walk: Walk, op: Op, rows: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    (region,) = op.blocks
    if spelling(region) == ("return 1",):
        return core.scatter(rows, indices, updates)
    if rows.dtype != BOOL and (combine := _COMBINES.get(combiner(region))):
        return core.scatter(rows, indices, updates, combine)

    def step(number: Tensor, rows: Tensor) -> list[Tensor]:
        index, update = (core.dynamic_slice(each, [number], [1]) for each in (indices, updates))
        (row,) = walk.block(region, core.gather(rows, index), update)
        return [core.scatter(rows, index, core.broadcast_to(row, update.shape))]

    result: Tensor = core.for_loop(walk.b, indices.size, step, [rows])[0]
    return result
