"""Sparse tensors, which are a matrix of indices, a vector of values and a dense shape: ops that rearrange them."""

import functools
import itertools
import operator
from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim
from tfkiln.ir.dims import provably_le
from tfkiln.ir.dtypes import I32, I64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.gathering import flat_positions
from tfkiln.tf.lowerings.host.rows import fill_empty_rows
from tfkiln.tf.lowerings.operands import entries, expect, fixed, ranked, scalar, static_int


def index_matrix(indices: Tensor, shape: Tensor, values: Tensor | None = None) -> Tensor:
    """`indices`, typed with a row for each value and a fixed number of columns."""
    count, columns = ranked(indices, 2, "the indices").shape
    rank = indices.builder.unify(columns, shape.size, "indices of shape {} do not fit the dense shape", indices.shape)
    return core.conform(indices, (count if values is None else values.size, fixed(rank)), "the indices")


def sorting_order(indices: Tensor) -> Tensor:
    """The stable order that puts index rows in row-major order."""
    order = indices.builder.iota(indices.shape[0])
    for axis in reversed(range(fixed(indices.shape[1]))):
        order = core.gather(order, core.argsort(core.gather(indices[:, axis], order)))
    return order


def _sizes(shape: Tensor) -> list[Tensor]:
    return [shape.builder.tensor(entry, I64) for entry in entries(shape)]


def _product(b: Builder, sizes: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, sizes) if sizes else b.constant(1, I64)


def _known(size: Tensor) -> Dim | None:
    return size.builder.known_entries(size)[0]


@lowers("SparseToDense")
def to_dense(
    b: Builder, indices: Tensor, shape: Tensor, values: Tensor, default: Tensor, *, validate_indices: bool
) -> Tensor:
    indices = index_matrix(indices if indices.rank == 2 else core.reshape(indices, (indices.size, 1)), shape)
    dims = b.dims(core.conform(shape, indices.shape[1:], "the dense shape"))
    at, flat = flat_positions(indices, dims)
    if validate_indices:
        b.check(core.pad_along(at, 0, 1, 0, -1)[:-1] < at, "sparse indices are repeated or out of order")
    values = values if values.rank else b.full(at.shape, values)
    return core.reshape(core.scatter(b.full(flat, scalar(default)), at, values), dims)


def _resolve(b: Builder, asked: list[Tensor], total: Tensor) -> list[Tensor]:
    """The shape that was asked for, with its -1 replaced by the size that gives `total` elements."""
    sizes = []
    for axis, size in enumerate(asked):
        known = _known(size)
        if known is None or not provably_le(0, known):
            rest = total / core.maximum(_product(b, asked[:axis] + asked[axis + 1 :]), 1)
            size = rest if known == -1 else core.select(size < 0, rest, size)
        sizes.append(size)
    return sizes


def _same(first: Tensor, second: Tensor) -> bool:
    return first.value is second.value or (_known(first) is not None and _known(first) == _known(second))


@lowers("SparseReshape")
def reshape(b: Builder, indices: Tensor, shape: Tensor, new_shape: Tensor) -> list[Tensor]:
    indices = index_matrix(indices, shape)
    old, asked = _sizes(core.conform(shape, indices.shape[1:])), _sizes(new_shape)
    total = _product(b, old)
    new = _resolve(b, asked, total)
    fits = core.equal(_product(b, new), total)
    b.check(fits, "cannot reshape a sparse tensor from {} to {}", shape, new_shape)
    # Leading sizes that stay the same keep their coordinates, and that is most reshapes in feature columns.
    kept = next((axis for axis, pair in enumerate(zip(old, new, strict=False)) if not _same(*pair)), len(new))
    kept = min(kept, len(old) - 1, len(new) - 1)
    if len(old) == len(new) == kept + 1:
        return [indices, core.stack(new)]
    position = indices[:, kept]
    for axis in range(kept + 1, len(old)):
        position = position * old[axis] + indices[:, axis]
    columns: list[Tensor] = []
    for size in reversed(new[kept + 1 :]):
        divisor = core.maximum(size, 1)
        quotient = position / divisor
        position, columns = quotient, [position - quotient * divisor, *columns]
    return [core.concat([indices[:, :kept], core.stack([position, *columns], 1)], 1), core.stack(new)]


@lowers("SparseFillEmptyRows")
def fill_rows(b: Builder, indices: Tensor, values: Tensor, shape: Tensor, default: Tensor) -> list[Tensor]:
    indices = index_matrix(indices, shape)
    added, order, filled, is_empty, destinations = fill_empty_rows(indices[:, 0], values, b.dim(shape[0]), default)
    more = core.pad_along(added.astype(I64)[:, None], 1, 0, indices.shape[1] - 1)
    return [core.gather(core.concat([indices, more], 0), order), filled, is_empty, destinations.astype(I64)]


@lowers("SparseFillEmptyRowsGrad", "RaggedFillEmptyRowsGrad")
def fill_rows_gradient(b: Builder, destinations: Tensor, gradient: Tensor) -> list[Tensor]:
    of_defaults = core.scatter(gradient, destinations, b.zeros(destinations.shape, gradient.dtype))
    return [core.gather(gradient, destinations), core.reduce(of_defaults, "sum")]


@lowers("SparseReorder")
def reorder(b: Builder, indices: Tensor, values: Tensor, shape: Tensor) -> list[Tensor]:
    indices = index_matrix(indices, shape, values)
    order = sorting_order(indices)
    return [core.gather(indices, order), core.gather(values, order)]


@lowers("SparseSlice")
def window(b: Builder, indices: Tensor, values: Tensor, shape: Tensor, start: Tensor, size: Tensor) -> list[Tensor]:
    moved = index_matrix(indices, shape, values) - start
    inside = core.nonzero(core.reduce((moved >= 0) & (moved < size), "all", [1]))
    return [core.gather(moved, inside), core.gather(values, inside), core.clamp(shape - start, 0, size)]


@lowers("SparseSplit")
def split(b: Builder, axis: Tensor, indices: Tensor, values: Tensor, shape: Tensor, *, num_split: int) -> list[Tensor]:
    rank = fixed(index_matrix(indices, shape).shape[1])
    along = core.normal_axis(static_int(axis), rank)
    is_axis, extent = core.equal(b.iota(rank), along), shape[along]
    b.check(extent >= num_split, f"cannot split a size of {{}} into {num_split}", extent)
    bounds = [extent / num_split * part + core.minimum(extent % num_split, part) for part in range(num_split + 1)]
    parts = [
        window(b, indices, values, shape, core.select(is_axis, start, 0), core.select(is_axis, stop - start, shape))
        for start, stop in itertools.pairwise(bounds)
    ]
    return [part[component] for component in range(3) for part in parts]


@lowers("SparseConcat")
def concat(
    b: Builder, indices: list[Tensor], values: list[Tensor], shapes: list[Tensor], *, concat_dim: int
) -> list[Tensor]:
    indices = list(map(index_matrix, indices, shapes, values))
    rank = fixed(indices[0].shape[1])
    expect(all(part.shape[1] == rank for part in indices), "the sparse tensors differ in rank")
    is_axis = core.equal(b.iota(rank, I32), core.normal_axis(concat_dim, rank))
    moved, offset = [], b.zeros([rank], I64)
    for part, shape in zip(indices, shapes, strict=True):
        b.check(is_axis | core.equal(shape, shapes[0]), "cannot join sparse shapes {} and {}", shapes[0], shape)
        moved.append(part + offset)
        offset = offset + core.select(is_axis, shape, 0)
    shape = core.select(is_axis, offset, shapes[0])
    return [*reorder(b, core.concat(moved, 0), core.concat(values, 0), shape), shape]
