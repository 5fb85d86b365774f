"""`tf.sparse.bincount`: how often each number occurs in each row, as a sparse tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import OPEN, Array, Op
from tfkiln.tf.host_ops.registry import host_op, sparse
from tfkiln.tf.vocabulary import attributes


def _counted(op: Op, rows: Array, values: Array, weights: Array, batch: Sequence[int]) -> Sequence[Any]:
    """`batch` has the number of rows, or nothing if the values are a plain vector."""
    attrs = attributes(op)
    if values.size and values.min() < 0:
        raise InvalidError("the numbers to count must not be negative")
    if weights.size not in (0, values.size):
        raise InvalidError(f"there are {weights.size} weights for {values.size} numbers")
    limit = attrs["maxlength"]
    kept = np.flatnonzero((values < limit) | (limit < 0))
    indices, places = np.unique(np.stack([rows[kept], values[kept]], 1), axis=0, return_inverse=True)
    counts = np.zeros(len(indices), weights.dtype)
    np.add.at(counts, places.ravel(), weights[kept] if weights.size else 1)
    width = limit if limit >= 0 else max(values.max(initial=0) + 1, attrs["minlength"])
    return indices[:, 1 - len(batch) :], np.ones_like(counts) if attrs["binary_output"] else counts, [*batch, width]


@host_op("DenseCountSparseOutput", shapes=lambda values, _: sparse((*values.shape[:-1], OPEN)))
def count_dense(values: Array, weights: Array, *, op: Op) -> Sequence[Any]:
    if values.ndim not in (1, 2):
        raise InvalidError(f"the numbers to count must be a vector or a matrix, but have shape {list(values.shape)}")
    rows = np.arange(values.size) // max(values.shape[-1], 1)
    return _counted(op, rows, values.ravel(), weights.ravel(), values.shape[:-1])


def _sparse_shapes(_: Tensor, __: Tensor, shape: Tensor, ___: Tensor) -> list[Any]:
    return sparse((OPEN,) * len(shape.builder.known_entries(shape)))


@host_op("SparseCountSparseOutput", shapes=_sparse_shapes)
def count_sparse(indices: Array, values: Array, shape: Array, weights: Array, *, op: Op) -> Sequence[Any]:
    rows = indices[:, 0] if len(shape) > 1 else np.zeros(len(values), np.int64)
    return _counted(op, rows, values, weights, shape[:-1].tolist()[:1])


@host_op("RaggedCountSparseOutput", shapes=lambda splits, *_: sparse((splits.size - 1, OPEN)))
def count_ragged(splits: Array, values: Array, weights: Array, *, op: Op) -> Sequence[Any]:
    return _counted(op, np.arange(len(splits) - 1).repeat(np.diff(splits)), values, weights, [len(splits) - 1])
