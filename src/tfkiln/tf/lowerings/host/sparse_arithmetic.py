"""Sums, products and reductions of sparse tensors, and the sparse segment ops that embeddings are combined with."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.indexing import Combine
from tfkiln.core.reductions import identity_of
from tfkiln.ir import Dim, Op
from tfkiln.ir.dtypes import I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.gathering import checked_gather, flat_positions
from tfkiln.tf.lowerings.host.rows import check_rising, largest, row_lengths, rows_from_splits
from tfkiln.tf.lowerings.host.sparse import index_matrix, sorting_order
from tfkiln.tf.lowerings.operands import check_indices, fixed, ranked, static_ints, widened, with_trailing_axes
from tfkiln.tf.lowerings.scattering import scatter_nd

_SEGMENT_OPS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")


def _summed(rows: Tensor, values: Tensor, count: Dim) -> Tensor:
    return core.scatter(rows.builder.zeros((count, *values.shape[1:]), values.dtype), rows, values, "add")


def _averaged(sums: Tensor, segments: Tensor, kind: str) -> Tensor:
    if "Sum" in kind:
        return sums
    counts = core.maximum(row_lengths(segments, sums.shape[0]), 1).astype(sums.dtype)
    return sums / with_trailing_axes(counts if "Mean" in kind else core.sqrt(counts), sums.rank)


@lowers(*_SEGMENT_OPS, *(f"{kind}WithNumSegments" for kind in _SEGMENT_OPS))
def segments(b: Builder, x: Tensor, picks: Tensor, ids: Tensor, given: Tensor | None = None, *, op: Op) -> Tensor:
    check_rising(ranked(ids, 1, "the segment ids"), "segment ids are negative or out of order")
    count = b.dim(given or largest(ids, -1) + 1)
    if given:
        check_indices(ids, count, "a segment id")
    return _averaged(_summed(ids, widened(checked_gather(x, picks)), count), ids, op.kind).astype(x.dtype)


@lowers(*(f"{kind}Grad" for kind in _SEGMENT_OPS))
def segments_gradient(b: Builder, gradient: Tensor, picks: Tensor, ids: Tensor, rows: Tensor, *, op: Op) -> Tensor:
    count = b.dim(rows)
    check_indices(picks, count)
    shares = checked_gather(_averaged(widened(gradient), ids, op.kind), ids)
    return _summed(picks, shares, count).astype(gradient.dtype)


@lowers("SparseTensorDenseMatMul")
def matmul(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor, *, adjoint_a: bool, adjoint_b: bool
) -> Tensor:
    indices, outer = core.conform(indices, (values.size, 2), "the indices"), int(adjoint_a)
    dense = core.conj(core.transpose(dense, [1, 0])) if adjoint_b else ranked(dense, 2)
    count = b.dim(shape[outer])
    fits = core.equal(shape[1 - outer], dense.shape[0])
    b.check(fits, "cannot multiply a sparse matrix of shape {} by one of {} rows", shape, b.from_dims(dense.shape[0]))
    check_indices(indices[:, outer], count)
    scales = widened(core.conj(values) if adjoint_a else values)[:, None]
    terms = scales * widened(checked_gather(dense, indices[:, 1 - outer]))
    return _summed(indices[:, outer], terms, count).astype(dense.dtype)


@lowers("SparseTensorDenseAdd")
def add_to_dense(b: Builder, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor) -> Tensor:
    wanted = b.from_dims(dense.shape, shape.dtype)
    b.check(core.equal(core.conform(shape, wanted.shape), wanted), "cannot add shapes {} and {}", shape, wanted)
    return scatter_nd(dense, core.conform(indices, (values.size, dense.rank), "the indices"), values, "add")


@lowers("SparseDenseCwiseAdd", "SparseDenseCwiseMul", "SparseDenseCwiseDiv")
def with_dense(b: Builder, indices: Tensor, values: Tensor, shape: Tensor, dense: Tensor, *, op: Op) -> Tensor:
    indices = index_matrix(indices, shape, values)
    skipped, sizes = fixed(indices.shape[1]) - dense.rank, b.from_dims(dense.shape, shape.dtype)
    b.require(0, "<=", skipped, "cannot broadcast {} to a sparse tensor of lower rank", dense.shape)
    is_repeated = core.equal(sizes, 1)
    b.check(is_repeated | core.equal(sizes, shape[skipped:]), "cannot broadcast {} to {}", sizes, shape)
    at, _ = flat_positions(core.select(is_repeated, 0, indices[:, skipped:]), dense.shape)
    return b.elementwise(op.kind[-3:].lower(), values, core.gather(core.flatten(dense), at))


def _distinct(indices: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of `indices` in order, and for each row which of those it is."""
    b, order = indices.builder, sorting_order(indices)
    rows = core.gather(indices, order)
    differs = core.reduce(core.not_equal(core.pad_along(rows, 0, 1, 0)[:-1], rows), "any", [1])
    is_first = differs | core.equal(b.iota(order.size), 0)
    groups = core.scatter(b.zeros(order.shape, I32), order, core.cumulative(is_first.astype(I32), "sum", 0) - 1)
    return core.gather(rows, core.nonzero(is_first)), groups


def _combined(groups: Tensor, values: Tensor, count: Dim, combine: Combine) -> Tensor:
    start = groups.builder.full([count], identity_of("sum" if combine == "add" else "max", values.dtype), values.dtype)
    return core.scatter(start, groups, values, combine)


def _aligned(left: tuple[Tensor, ...], right: tuple[Tensor, ...]) -> list[Tensor]:
    """The indices that either sparse tensor has, the values of each at those, and whether both have them."""
    b, count = left[0].builder, left[1].size
    b.check(core.equal(left[2], right[2]), "sparse shapes {} and {} differ", left[2], right[2])
    indices, groups = _distinct(core.concat([index_matrix(i, shape, v) for i, v, shape in (left, right)], 0))
    size = indices.shape[0]
    values = _summed(groups[:count], left[1], size), _summed(groups[count:], right[1], size)
    return [indices, *values, row_lengths(groups, size) > 1]


@lowers("SparseSparseMaximum", "SparseSparseMinimum")
def extreme(b: Builder, *parts: Tensor, op: Op) -> list[Tensor]:
    indices, left, right, _ = _aligned(parts[:3], parts[3:])
    return [indices, (core.maximum if op.kind.endswith("Maximum") else core.minimum)(left, right)]


@lowers("SparseAdd")
def add(b: Builder, *parts: Tensor) -> list[Tensor]:
    """The threshold drops only the entries that are a sum of two."""
    indices, left, right, in_both = _aligned(parts[:3], parts[3:6])
    kept = core.nonzero(~in_both | (abs(left + right) >= parts[6]))
    return [core.gather(indices, kept), core.gather(left + right, kept), parts[2]]


@lowers("SparseReduceSumSparse", "SparseReduceMaxSparse")
def reduce_to_sparse(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, axes: Tensor, *, keep_dims: bool, op: Op
) -> list[Tensor]:
    indices = index_matrix(indices, shape, values)
    rank = fixed(indices.shape[1])
    reduced, shape = {core.normal_axis(axis, rank) for axis in static_ints(axes)}, core.conform(shape, [rank])
    if keep_dims:
        is_reduced = b.constant([axis in reduced for axis in range(rank)])
        indices, shape = core.select(is_reduced, 0, indices), core.select(is_reduced, 1, shape)
    else:
        left = b.constant([axis for axis in range(rank) if axis not in reduced], I32)
        indices, shape = core.gather(indices, left, 1), core.gather(shape, left)
    indices, groups = _distinct(indices)
    return [indices, _combined(groups, values, indices.shape[0], "add" if "Sum" in op.kind else "max"), shape]


@lowers("SparseReduceSum", "SparseReduceMax")
def reduce_to_dense(b: Builder, *parts: Tensor, keep_dims: bool, op: Op) -> Tensor:
    indices, values, shape = reduce_to_sparse(b, *parts, keep_dims=keep_dims, op=op)
    return scatter_nd(b.zeros(b.dims(shape), values.dtype), indices, values, "set")


@lowers("SparseSoftmax")
def softmax(b: Builder, indices: Tensor, values: Tensor, shape: Tensor) -> Tensor:
    """The results are in the order of the sorted indices."""
    indices = index_matrix(indices, shape, values)
    order = sorting_order(indices)
    values, (rows, groups) = core.gather(values, order), _distinct(core.gather(indices, order)[:, :-1])
    powers = core.exp(values - core.gather(_combined(groups, values, rows.shape[0], "max"), groups))
    return powers / core.gather(_summed(groups, powers, rows.shape[0]), groups)


def _counted(rows: Tensor, count: Dim, bins: Tensor, size: Dim, weights: Tensor, binary: bool) -> Tensor:
    b = bins.builder
    b.check(bins >= 0, "cannot count a negative value")
    at = core.select(bins < size, rows.astype(I32) * size + bins.astype(I32), -1)
    # Empty weights stand for ones, and whether they are empty may be known only at run time.
    each = core.gather(core.pad_along(core.flatten(weights), 0, 0, 1, 1), b.iota(bins.size))
    updates = b.full(bins.shape, 1, weights.dtype) if binary else each
    counts = core.scatter(b.zeros([count * size], weights.dtype), at, updates, "set" if binary else "add")
    return core.reshape(counts, (count, size))


@lowers("SparseBincount")
def sparse_bincount(
    b: Builder, indices: Tensor, values: Tensor, shape: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    indices = index_matrix(indices, shape, values)
    if indices.shape[1] == 1:
        return _counted(b.zeros(values.shape, I32), 1, values, b.dim(size), weights, binary_output)[0]
    count = b.dim(shape[0])
    check_indices(indices[:, 0], count, "a row")
    return _counted(indices[:, 0], count, values, b.dim(size), weights, binary_output)


@lowers("RaggedBincount")
def ragged_bincount(
    b: Builder, splits: Tensor, values: Tensor, size: Tensor, weights: Tensor, *, binary_output: bool
) -> Tensor:
    rows = rows_from_splits(splits, values.size)
    return _counted(rows, splits.size - 1, core.flatten(values), b.dim(size), weights, binary_output)
