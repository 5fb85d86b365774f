"""Ops that sort, search, or find what is distinct."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.searching import insertion_points
from tfkiln.ir import DType, Op
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, F32, I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import is_finite
from tfkiln.tf.lowerings.operands import expect, ranked, static_ints


@lowers("TopK", "TopKV2")
def top_k(b: Builder, x: Tensor, count: Tensor | None = None, *, k: int = 0, index_type: DType = I32) -> list[Tensor]:
    expect(x.rank > 0, "the input cannot be a scalar")
    values, indices = core.top_k(x, b.dim(count.astype(I32)) if count else k)
    return [values, indices.astype(index_type)]


@lowers("ApproxTopK")
def approximate_top_k(b: Builder, x: Tensor, *, k: int, reduction_dimension: int, is_max_k: bool) -> list[Tensor]:
    """The exact top k, which is what TensorFlow gives on a CPU."""
    rows = core.move_axis(x, reduction_dimension, -1)
    values, indices = core.top_k(rows if is_max_k else -rows, k)
    return [core.move_axis(found, -1, reduction_dimension) for found in (values if is_max_k else -values, indices)]


@lowers("NthElement")
def nth_element(b: Builder, x: Tensor, n: Tensor, *, reverse: bool) -> Tensor:
    expect(x.rank > 0, "the input cannot be a scalar")
    b.check((n >= 0) & (n < x.shape[-1]), "there is no element number {}", n)
    indices = core.gather(core.argsort(x), x.shape[-1] - 1 - n if reverse else n, -1)
    return core.gather(x, indices, -1, batch_dims=x.rank - 1)


@lowers("InTopK", "InTopKV2")
def in_top_k(b: Builder, predictions: Tensor, targets: Tensor, count: Tensor | None = None, *, k: int = 0) -> Tensor:
    batch, classes = ranked(predictions, 2, "the predictions").shape
    targets = core.conform(targets, [batch], "the list of targets")
    better = predictions > core.gather(predictions, targets, 1, batch_dims=1)[:, None]
    is_usable = (targets >= 0) & (targets < classes) & core.reduce(is_finite(predictions), "all", [1])
    return is_usable & (core.reduce(better.astype(targets.dtype), "sum", [1]) < (count or k))


@lowers("LowerBound", "UpperBound")
def search_sorted(b: Builder, rows: Tensor, values: Tensor, *, out_type: DType, op: Op) -> Tensor:
    values = core.conform(ranked(values, 2), (ranked(rows, 2).shape[0], values.shape[1]), "the values")
    return insertion_points(rows, values, op.kind == "UpperBound").astype(out_type)


@lowers("Bucketize")
def bucketize(b: Builder, x: Tensor, *, boundaries: tuple[float, ...]) -> Tensor:
    expect(list(boundaries) == sorted(boundaries), "the boundaries must be sorted")
    x = x.astype(F32) if x.dtype.is_integer else x
    return insertion_points(b.constant(boundaries, x.dtype), x, after_equal=True)


def _lexical_order(rows: Tensor) -> Tensor:
    b, (count, width) = rows.builder, rows.shape
    if width == 1:
        return core.argsort(rows[:, 0])

    def sort_by_column(index: Tensor, order: Tensor) -> list[Tensor]:
        return [core.gather(order, core.argsort(core.gather(core.gather(rows, index, 1), order)))]

    order: Tensor = core.for_loop(b, width, sort_by_column, [b.iota(count)])[0]
    return order


def first_occurrences(x: Tensor) -> Tensor:
    """For each row, the position of the first one that equals it."""
    b, count = x.builder, x.shape[0]
    rows = core.reshape(x.astype(I32) if x.dtype == BOOL else x, (count, product(x.shape[1:])))
    order, steps = _lexical_order(rows), b.iota(count)
    in_order = core.gather(rows, order)
    starts_run = core.reduce(core.not_equal(in_order, core.gather(in_order, steps - 1)), "any", [1])
    run_starts = core.cumulative(core.select(starts_run, steps, 0), "max", 0)
    return core.scatter(steps, order, core.gather(order, run_starts))


@lowers("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def unique(b: Builder, x: Tensor, axes: Tensor | None = None, *, out_idx: DType, op: Op) -> list[Tensor]:
    listed = static_ints(axes) if axes else []
    expect(len(listed) == 1 or (not listed and x.rank == 1), "unique takes a vector, or one axis")
    axis = listed[0] if listed else 0
    firsts = first_occurrences(core.move_axis(x, axis, 0))
    is_first = core.equal(firsts, b.iota(firsts.shape[0]))
    kept = core.nonzero(is_first)
    classes = core.gather(core.cumulative(is_first.astype(I32), "sum", 0) - 1, firsts)
    counts = core.scatter(b.zeros(kept.shape, out_idx), classes, b.full(classes.shape, 1, out_idx), "add")
    return [core.gather(x, kept, axis), classes.astype(out_idx), counts][: len(op.results)]


@lowers("ListDiff")
def list_difference(b: Builder, x: Tensor, y: Tensor, *, out_idx: DType) -> list[Tensor]:
    (removed,) = ranked(y, 1).shape
    kept = core.nonzero(first_occurrences(core.concat([y, ranked(x, 1)], 0))[removed:] >= removed)
    return [core.gather(x, kept), kept.astype(out_idx)]
