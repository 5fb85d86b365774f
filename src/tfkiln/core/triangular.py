"""Cholesky factors and triangular systems, over batches of matrices. Each reads one triangle of its matrix."""

import math

from tfkiln.core.builder import Builder
from tfkiln.core.control import for_loop
from tfkiln.core.definitions import define, same_type
from tfkiln.core.elementwise import conj, real, select, sqrt
from tfkiln.core.indexing import dynamic_slice, dynamic_update_slice
from tfkiln.core.layout import conform
from tfkiln.core.linear import matmul
from tfkiln.core.tensor import Tensor
from tfkiln.ir import TensorType


def row(x: Tensor, index: Tensor) -> Tensor:
    """One row of `x`, as a matrix."""
    return dynamic_slice(x, [index], [1], [x.rank - 2])


def column(x: Tensor, index: Tensor) -> Tensor:
    """One column of `x`, as a matrix."""
    return dynamic_slice(x, [index], [1], [x.rank - 1])


def with_row(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return dynamic_update_slice(x, values, [index], [x.rank - 2])


def with_column(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return dynamic_update_slice(x, values, [index], [x.rank - 1])


def _expand_cholesky(b: Builder, x: Tensor) -> Tensor:
    rows = b.iota(x.shape[-1])[:, None]

    def add_column(index: Tensor, factor: Tensor) -> list[Tensor]:
        left = column(x, index) - matmul(factor, conj(row(factor, index)), transpose_y=True)
        pivot = real(row(left, index))
        scale = select(pivot > 0, sqrt(pivot), math.nan).astype(x.dtype)
        return [with_column(factor, index, select(rows >= index, left / scale, 0))]

    factor: Tensor = for_loop(b, x.shape[-1], add_column, [b.zeros(x.shape, x.dtype)])[0]
    return factor


def _expand_triangular_solve(b: Builder, matrix: Tensor, right: Tensor, lower: bool) -> Tensor:
    size = matrix.shape[-1]

    def add_row(step: Tensor, solution: Tensor) -> list[Tensor]:
        index = step if lower else size - 1 - step
        equation, solved = row(matrix, index), b.iota(size) < index if lower else b.iota(size) > index
        left = row(right, index) - matmul(select(solved, equation, 0), solution)
        return [with_row(solution, index, left / column(equation, index))]

    solution: Tensor = for_loop(b, size, add_row, [b.zeros(right.shape, right.dtype)])[0]
    return solution


def _solution_type(matrix: TensorType, right: TensorType, lower: bool) -> TensorType:
    assert matrix.shape[:-1] == right.shape[:-1], f"triangular_solve of {matrix}, {right}"
    return right


define("cholesky", same_type, expand=_expand_cholesky)
define("triangular_solve", _solution_type, expand=_expand_triangular_solve)


def cholesky(x: Tensor) -> Tensor:
    """The lower factor. Where a matrix is not positive definite, its last diagonal element is NaN."""
    return x.builder.emit("cholesky", x)


def triangular_solve(matrix: Tensor, right: Tensor, lower: bool) -> Tensor:
    right = conform(right, (*matrix.shape[:-1], right.shape[-1]), "the right-hand side")
    return matrix.builder.emit("triangular_solve", matrix, right, lower=lower)
