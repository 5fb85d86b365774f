"""Linear systems, inverses and determinants, over batches of matrices."""

import math

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.triangular import cholesky, column, row, triangular_solve, with_row
from tfkiln.ir import DType
from tfkiln.ir.dtypes import C128, F64, I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.arithmetic import sign
from tfkiln.tf.lowerings.diagonals import diagonal_numbers, diagonal_of, matrix_shape
from tfkiln.tf.lowerings.numbers import is_nan, scale_of, scaled
from tfkiln.tf.lowerings.operands import widened, with_trailing_axes

_MOST_ROOT_STEPS = 100


def square(x: Tensor) -> Tensor:
    size = x.builder.unify(*matrix_shape(x), "a square matrix is needed, not shape {}", x.shape)
    return core.conform(x, (*x.shape[:-2], size, size))


def adjoint_of(x: Tensor) -> Tensor:
    return core.conj(core.move_axis(x, -1, -2))


def identity_like(x: Tensor) -> Tensor:
    return core.broadcast_to(core.equal(diagonal_numbers(x.builder, *x.shape[-2:]), 0).astype(x.dtype), x.shape)


@lowers("Cholesky")
def cholesky_factor(b: Builder, x: Tensor) -> Tensor:
    """A matrix that is not positive definite gives a triangle of NaN."""
    factor = cholesky(square(widened(x)))
    failed = with_trailing_axes(core.reduce(is_nan(factor), "any", [-2, -1]), x.rank)
    lower = diagonal_numbers(b, *factor.shape[-2:]) <= 0
    return core.select(lower, core.select(failed, math.nan, factor), 0).astype(x.dtype)


@lowers("MatrixTriangularSolve")
def solve_triangular(b: Builder, matrix: Tensor, right: Tensor, *, lower: bool, adjoint: bool) -> Tensor:
    matrix, (rows, columns) = square(widened(matrix)), matrix_shape(right)
    b.require_broadcastable(matrix.shape[:-2], right.shape[:-2])
    batch = core.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    matrix = core.broadcast_to(adjoint_of(matrix) if adjoint else matrix, (*batch, *matrix.shape[-2:]))
    spread = core.broadcast_to(widened(right), (*batch, rows, columns))
    return triangular_solve(matrix, spread, lower != adjoint).astype(right.dtype)


def _rows_in_order(x: Tensor, order: Tensor) -> Tensor:
    return core.gather(x, order, x.rank - 2, batch_dims=x.rank - 2)


def _eliminate(x: Tensor) -> list[Tensor]:
    """LU with partial pivoting: both factors in one matrix, the order of the rows, and that order's sign."""
    b, batch, steps = x.builder, x.shape[:-2], x.builder.iota(x.shape[-1])

    def step(index: Tensor, factors: Tensor, order: Tensor, parity: Tensor) -> list[Tensor]:
        sizes = core.select(steps >= index, abs(column(factors, index)[..., 0]), -1)
        best = core.maximum(core.arg_reduce(sizes, "max", -1), index)
        swap = core.select(core.equal(steps, best[..., None]), index, steps)
        swap = core.select(core.equal(steps, index), best[..., None], swap)
        factors, order = _rows_in_order(factors, swap), core.gather(order, swap, -1, len(batch))
        leading = row(factors, index)
        pivot = column(leading, index)
        multipliers = column(factors, index) / core.select(core.equal(pivot, 0), 1, pivot)
        reduced = core.select(core.equal(steps, index), multipliers, factors - multipliers * leading)
        factors = core.select((steps[:, None] > index) & (steps >= index), reduced, factors)
        return [factors, order, core.select(core.equal(best, index), parity, -parity)]

    return core.for_loop(b, x.shape[-1], step, [x, core.broadcast_to(steps, x.shape[:-1]), b.full(batch, 1, I32)])


def _invertible_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    factors, order, _ = _eliminate(x)
    x.builder.check(abs(diagonal_of(factors)) > 0, "the matrix is not invertible")
    return factors, order


def solved(matrix: Tensor, right: Tensor) -> Tensor:
    factors, order = _invertible_factors(matrix)
    right = core.conform(right, (*matrix.shape[:-1], matrix_shape(right)[1]), "the right-hand side")
    lower = core.select(core.equal(diagonal_numbers(matrix.builder, *matrix.shape[-2:]), 0), 1, factors)
    return triangular_solve(factors, triangular_solve(lower, _rows_in_order(right, order), True), False)


@lowers("Lu")
def lu(b: Builder, x: Tensor, *, output_idx_type: DType) -> list[Tensor]:
    factors, order = _invertible_factors(square(x))
    return [factors, order.astype(output_idx_type)]


@lowers("MatrixSolve")
def solve(b: Builder, matrix: Tensor, right: Tensor, *, adjoint: bool) -> Tensor:
    matrix = square(widened(matrix))
    return solved(adjoint_of(matrix) if adjoint else matrix, widened(right)).astype(right.dtype)


@lowers("MatrixInverse")
def inverse(b: Builder, x: Tensor, *, adjoint: bool) -> Tensor:
    return solve(b, x, identity_like(square(x)), adjoint=adjoint)


@lowers("MatrixSquareRoot")
def square_root(b: Builder, x: Tensor) -> Tensor:
    """Denman and Beavers's iteration, which needs an invertible matrix with no negative eigenvalue."""
    matrix = square(widened(x))
    scale = scale_of(matrix, [-2, -1])  # Far from 1, each step would only halve the root.
    matrix = scaled(matrix, 1 / scale)
    identity, tolerance = identity_like(matrix), 1e-9 if x.dtype in (F64, C128) else 1e-4

    def step(count: Tensor, root: Tensor, inverse_root: Tensor, _: Tensor) -> list[Tensor]:
        better = (root + solved(inverse_root, identity)) / 2
        change, size = (core.reduce(abs(y), "max", [-2, -1]) for y in (better - root, better))
        settled = core.reduce(change <= tolerance * size, "all")
        return [count + 1, better, (inverse_root + solved(root, identity)) / 2, settled]

    initial = [b.constant(0, I32), matrix, identity, b.constant(False)]
    _, root, _, settled = core.while_loop(b, lambda n, *rest: (n < _MOST_ROOT_STEPS) & ~rest[-1], step, initial)
    b.check(settled, "no square root of the matrix was found")
    return scaled(root, core.sqrt(scale)).astype(x.dtype)


@lowers("MatrixDeterminant")
def determinant(b: Builder, x: Tensor) -> Tensor:
    phase, logarithm = log_determinant(b, widened(x))
    return (phase * core.exp(logarithm)).astype(x.dtype)


@lowers("LogMatrixDeterminant")
def log_determinant(b: Builder, x: Tensor) -> list[Tensor]:
    factors, _, parity = _eliminate(square(widened(x)))
    pivots = diagonal_of(factors)
    phase = core.reduce(sign(b, pivots), "prod", [-1]) * parity.astype(pivots.dtype)
    return [phase.astype(x.dtype), core.reduce(core.log(abs(pivots)), "sum", [-1]).astype(x.dtype)]


def _bands(diagonals: Tensor, right: Tensor) -> list[Tensor]:
    """The diagonals above, on and below the main one, as columns with an entry for each row."""
    diagonals = core.conform(diagonals, (*right.shape[:-2], 3, matrix_shape(right)[0]), "the diagonals")
    return [diagonals[..., index, :, None] for index in range(3)]


@lowers("TridiagonalMatMul")
def tridiagonal_matmul(b: Builder, above: Tensor, main: Tensor, below: Tensor, right: Tensor) -> Tensor:
    above, main, below = _bands(core.concat([above, main, below], -2), right)
    size, padded = right.shape[-2], core.pad_along(right, -2, 1, 1)
    rows = b.iota(size)[:, None]
    earlier, later = core.slice_along(padded, -2, 0, size), core.slice_along(padded, -2, 2, size)
    return main * right + core.select(rows > 0, below, 0) * earlier + core.select(rows < size - 1, above, 0) * later


def _perturbed(pivot: Tensor, dividends: Tensor, tolerance: Tensor) -> Tensor:
    """As LAPACK's xLAGTS: a pivot that the division would overflow on moves away from zero."""
    tiny = float(np.finfo(tolerance.dtype.numpy).tiny)
    least = core.reduce(abs(dividends), "max", [-1], keepdims=True) * tiny
    nudge = core.maximum(core.maximum(tolerance, tiny), least)
    nudge = core.select(core.real(pivot) < 0, -nudge, nudge).astype(pivot.dtype)
    return core.select(core.equal(pivot, 0) | (abs(pivot) < least), pivot + nudge, pivot)


@lowers("TridiagonalSolve")
def tridiagonal_solve(
    b: Builder, diagonals: Tensor, right: Tensor, *, partial_pivoting: bool, perturb_singular: bool
) -> Tensor:
    """Gaussian elimination. An equation is its three coefficients, then its right-hand sides.

    A singular system gives NaN, unless it is perturbed. That form weighs each pivot against the rest of its row.
    """
    perturbs = partial_pivoting and perturb_singular
    above, main, below = _bands(diagonals, right)
    size, equations = right.shape[-2], core.concat([below, main, above, right], -1)
    is_past_the_corner = (b.iota(size)[:, None] >= size - 1) & core.equal(b.iota(equations.shape[-1]), 2)
    equations = core.select(is_past_the_corner, 0, equations)

    def shifted(equation: Tensor) -> Tensor:
        return core.concat([core.pad_along(equation[..., 1:3], -1, 0, 1), equation[..., 3:]], -1)

    def weight(equation: Tensor) -> Tensor:
        sizes = core.reduce(abs(equation[..., :3]), "sum", [-1], keepdims=True)
        return core.select(sizes > 0, sizes, 1) if perturbs else b.full(sizes.shape, 1, sizes.dtype)

    def eliminate(index: Tensor, pending: Tensor, its_weight: Tensor, triangle: Tensor) -> list[Tensor]:
        following = row(equations, index + 1)
        is_larger = abs(following[..., :1]) / weight(following) > abs(pending[..., :1]) / its_weight
        swaps = (index + 1 < size) & is_larger & partial_pivoting
        leading, other = core.select(swaps, following, pending), core.select(swaps, pending, following)
        multiplier = other[..., :1] / core.select(core.equal(leading[..., :1], 0), 1, leading[..., :1])
        left = core.conform(shifted(other - leading * multiplier), pending.shape)
        return [left, core.select(swaps, its_weight, weight(following)), with_row(triangle, index, leading)]

    first = shifted(row(equations, b.constant(0, I32)))
    *_, triangle = core.for_loop(b, size, eliminate, [first, weight(first), equations])
    # TensorFlow leaves the last row but one out of the largest entry.
    counted = core.not_equal(b.iota(size)[:, None], size - 2)
    entries = core.concat([core.select(counted, abs(triangle[..., :3]), 0), abs(first[..., :3])], -2)
    tolerance = core.reduce(entries, "max", [-2, -1], keepdims=True) * float(np.finfo(entries.dtype.numpy).eps)

    def substitute(step: Tensor, solution: Tensor) -> list[Tensor]:
        index = size - 1 - step
        equation = row(triangle, index)
        known = equation[..., 1:2] * row(solution, index + 1) + equation[..., 2:3] * row(solution, index + 2)
        pivot, dividends = equation[..., :1], equation[..., 3:] - known
        return [with_row(solution, index, dividends / (_perturbed(pivot, dividends, tolerance) if perturbs else pivot))]

    unsolved = b.zeros((*right.shape[:-2], size + 2, right.shape[-1]), right.dtype)
    solution = core.slice_along(core.for_loop(b, size, substitute, [unsolved])[0], -2, 0, size)
    is_singular = core.reduce(~(abs(triangle[..., :1]) > 0), "any", [-2], keepdims=True)
    return solution if perturbs else core.select(is_singular, math.nan, solution)
