"""Reductions over segments, and counting into bins."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.indexing import Combine
from tfkiln.ir import Dim, DType, Op
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F64, I32, I64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import finite_range
from tfkiln.tf.lowerings.operands import as_index, expect, ranked, widened, with_trailing_axes
from tfkiln.tf.lowerings.scattering import scatter_rows

_COMBINES: dict[str, Combine] = {"Sum": "add", "Mean": "add", "Prod": "mul", "Max": "max", "Min": "min"}


def _reduction_of(op: Op) -> str:
    return op.kind.removesuffix("V2").rpartition("Segment")[2]


def reduce_segments(x: Tensor, ids: Tensor, count: Dim, combine: Combine, finite: bool = True) -> Tensor:
    """An id out of range is left out. With `finite`, a maximum starts from the lowest finite number."""
    lowest, highest = finite_range(x.dtype) if finite else (x.dtype.lowest, x.dtype.highest)
    start = {"add": 0, "mul": 1, "max": lowest, "min": highest}[combine]
    wide = widened(x)
    totals = x.builder.full((count, *x.shape[ids.rank :]), start, wide.dtype)
    return scatter_rows(totals, ids, wide, combine).astype(x.dtype)


@lowers("UnsortedSegmentSum", "UnsortedSegmentProd", "UnsortedSegmentMax", "UnsortedSegmentMin")
@lowers("SegmentSumV2", "SegmentProdV2", "SegmentMaxV2", "SegmentMinV2")
def unsorted_segments(b: Builder, x: Tensor, ids: Tensor, num_segments: Tensor, *, op: Op) -> Tensor:
    count, ids = b.dim(num_segments), as_index(ids)
    b.check(ids < count, "a segment id is not below {}", b.from_dims(count, I64))
    return reduce_segments(x, ids, count, _COMBINES[_reduction_of(op)])


@lowers("SegmentSum", "SegmentMean", "SegmentProd", "SegmentMax", "SegmentMin")
def sorted_segments(b: Builder, x: Tensor, ids: Tensor, *, op: Op) -> Tensor:
    reduction, (length,) = _reduction_of(op), ranked(ids, 1, "the list of segment ids").shape
    b.check(ids >= core.pad_along(ids, 0, 1, 0)[:length], "segment ids must be sorted and not negative")
    count = b.dim(core.maximum(core.reduce(ids, "max"), -1) + 1)
    totals = reduce_segments(x, ids, count, _COMBINES[reduction], finite=False)
    sizes = with_trailing_axes(reduce_segments(b.full([length], 1, I32), ids, count, "add"), x.rank)
    if reduction == "Mean":
        return totals / core.maximum(sizes, 1).astype(x.dtype)
    return core.select(sizes > 0, totals, 0) if reduction in ("Max", "Min") else totals


def _weights_or_ones(weights: Tensor, values: Tensor) -> Tensor:
    """The weights, or ones if they are empty."""
    b = values.builder
    if weights.size == 0:
        return b.full(values.shape, 1, weights.dtype)
    if weights.shape == values.shape:
        return weights
    b.require(weights.size * (weights.size - values.size), "==", 0, "there must be a weight for each value, or none")
    padded = core.pad_along(core.flatten(weights), 0, 0, values.size, 1)
    return core.reshape(padded[: values.size], values.shape)


@lowers("Bincount")
def bincount(b: Builder, values: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    b.check(values >= 0, "the values to count cannot be negative")
    return reduce_segments(_weights_or_ones(weights, values), values, b.dim(size), "add")


@lowers("DenseBincount")
def bincount_by_row(b: Builder, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool) -> Tensor:
    expect(values.rank <= 2, "the values to count must be a vector or a matrix")
    b.check(values >= 0, "the values to count cannot be negative")
    bins = b.dim(size)
    weights = b.full(values.shape, 1, weights.dtype) if binary_output else _weights_or_ones(weights, values)
    shape = (*values.shape[:-1], bins)
    if values.rank == 2:
        values = core.select(values < bins, values + b.iota(shape[0], values.dtype)[:, None] * bins, -1)
    counts = core.reshape(reduce_segments(weights, values, product(shape), "add"), shape)
    return core.minimum(counts, 1) if binary_output else counts


@lowers("HistogramFixedWidth")
def histogram(b: Builder, values: Tensor, value_range: Tensor, nbins: Tensor, *, dtype: DType) -> Tensor:
    """Values outside the range count in its first or last bin."""
    bins, value_range = b.dim(nbins), core.conform(value_range, [2], "the range")
    low, high = value_range[0], value_range[1]
    b.require(1, "<=", bins, "a histogram needs a bin")
    b.check(low < high, "the range from {} to {} is empty", low, high)
    b.check(core.equal(values, values), "a histogram's values cannot be NaN")
    width = high.astype(F64) / bins - low.astype(F64) / bins
    ids = core.minimum((core.maximum(values, low) - low).astype(F64) / width, bins - 1).astype(I32)
    return reduce_segments(b.full(values.shape, 1, dtype), ids, bins, "add")
