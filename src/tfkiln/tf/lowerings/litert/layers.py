"""MediaPipe's pooling with positions and its inverse, and the sparse embedding."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor, windows
from tfkiln.core.pooling import overlap_add, window_views
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32, I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import check_indices, expect, ranked, with_trailing_axes

_LARGEST_WINDOW = 1024


def _check_window(window: Sequence[int], strides: Sequence[int]) -> None:
    is_usable = min(*window, *strides) > 0 and max(window[0] * window[1], *strides) <= _LARGEST_WINDOW
    expect(is_usable, f"a pool cannot have a window of {window} and strides of {strides}")


@lowers("_LiteRtArgMaxPool")
def arg_max_pool(b: Builder, x: Tensor, *, window: Sequence[int], strides: Sequence[int], same: bool) -> list[Tensor]:
    """The maxima, and where each is in its window, row by row. Of equals, XNNPACK takes the first column's."""
    _check_window(window, strides)
    spatial = ranked(x, 4).shape[1:3]
    padding = windows.same_padding(spatial, window, strides) if same else ((0, 0), (0, 0))
    best = core.pool(x, "max", window, strides, padding)
    for size in best.shape[1:3]:
        b.require(1, "<=", size, "an input of shape {} is too small for a window of {}", x.shape, tuple(window))
    views = list(window_views(x, F32.lowest, window, strides, padding))
    places = b.zeros(best.shape, I32)
    for place in sorted(range(len(views)), key=lambda place: place % window[1])[::-1]:
        places = core.select(core.equal(views[place], best), place, places)
    return [best, places]


@lowers("_LiteRtUnpool")
def unpool(b: Builder, x: Tensor, places: Tensor, *, window: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Each value at its place in a window of zeros."""
    _check_window(window, strides)
    expect(tuple(window) == tuple(strides), "the windows of an unpooling must tile its result")
    pieces = [core.select(core.equal(places.astype(I32), place), x, 0) for place in range(window[0] * window[1])]
    spatial = tuple(size * span for size, span in zip(ranked(x, 4).shape[1:3], window, strict=True))
    return overlap_add(pieces, spatial, window, strides, ((0, 0), (0, 0)))


@lowers("_LiteRtUnpoolFlat")
def unpool_flat(
    b: Builder, x: Tensor, places: Tensor, *, window: Sequence[int], strides: Sequence[int], same: bool
) -> Tensor:
    """TensorFlow Addons' form, whose `places` count through a whole image."""
    _check_window(window, strides)
    batch, *sides, channels = ranked(x, 4).shape
    spatial = [
        n * step if same else (n - 1) * step + span for n, step, span in zip(sides, strides, window, strict=True)
    ]
    size = product([*spatial, channels])
    check_indices(places, size)
    rows = core.flatten(places.astype(I32) + with_trailing_axes(b.iota(batch) * size, 4))
    return core.reshape(
        core.scatter(b.zeros([batch * size], x.dtype), rows, core.flatten(x)), (batch, *spatial, channels)
    )


@lowers("_LiteRtSparseEmbedding")
def sparse_embedding(
    b: Builder, ids: Tensor, indices: Tensor, dense_shape: Tensor, weights: Tensor, table: Tensor, *, combiner: str
) -> Tensor:
    """Combines the rows that a sparse tensor of ids names, along its last axis."""
    shape = b.dims(dense_shape)[:-1]
    expect(table.rank > 1 and weights.rank == 1, "a sparse embedding needs a table and a list of weights")
    check_indices(ids, table.shape[0])
    bags = b.zeros(ranked(ids, 1, "the list of ids").shape, I32)
    for axis, size in enumerate(shape):
        bags = bags * size + ranked(indices, 2, "the indices")[:, axis]

    def summed(values: Tensor) -> Tensor:
        return core.scatter(b.zeros((product(shape), *values.shape[1:]), F32), bags, values, "add")

    weights = with_trailing_axes(weights, table.rank)
    total = summed(core.gather(table, ids) * weights)
    if combiner != "SUM":
        divisor = summed(weights) if combiner == "MEAN" else core.sqrt(summed(weights * weights))
        total = core.select(summed(b.full(weights.shape, 1, F32)) > 0, total / divisor, 0)
    return core.reshape(total, (*shape, *table.shape[1:]))
