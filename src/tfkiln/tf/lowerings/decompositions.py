"""QR, eigenvalues, singular values and least squares.

An eigenvector or a singular vector is defined only up to its sign, or its phase, and that may differ from TensorFlow's.
Whatever is squared is first divided by its largest entry, so a matrix may have any scale that its dtype holds.
"""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.triangular import column, row, with_column
from tfkiln.ir import Dim
from tfkiln.ir.dims import min_dim, provably_le
from tfkiln.ir.dtypes import F32, F64, I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.diagonals import diagonal_numbers, diagonal_of, matrix_shape
from tfkiln.tf.lowerings.numbers import scale_of, scaled, squared_size
from tfkiln.tf.lowerings.operands import scalar, widened
from tfkiln.tf.lowerings.solvers import adjoint_of, identity_like, square

_MOST_SWEEPS = 30
_NEGLIGIBLE = {F32: 1e-36, F64: 1e-300}
"""Inner products below this have lost their digits to underflow."""


def _eye(x: Tensor, rows: Dim, columns: Dim) -> Tensor:
    """An identity matrix for each matrix of `x`."""
    return identity_like(x.builder.zeros((*x.shape[:-2], rows, columns), x.dtype))


def _column_sums(x: Tensor) -> Tensor:
    return core.reduce(x, "sum", [-2], keepdims=True)


def _householder(x: Tensor, width: Dim) -> tuple[Tensor, Tensor]:
    """The first `width` columns of Q, and as many rows of R, whose diagonal is real."""
    b, (rows, columns) = x.builder, x.shape[-2:]
    steps, count = b.iota(rows)[:, None], min_dim(rows, columns)

    def reflected(matrix: Tensor, normal: Tensor, strength: Tensor) -> Tensor:
        return matrix - strength * normal * core.matmul(core.conj(normal), matrix, transpose_x=True)

    def clear_column(index: Tensor, upper: Tensor, normals: Tensor, strengths: Tensor) -> list[Tensor]:
        tail = core.select(steps >= index, column(upper, index), 0)
        tail = scaled(tail, 1 / scale_of(tail, [-2]))
        head, below = row(tail, index), core.select(steps > index, tail, 0)
        rest = _column_sums(squared_size(below))
        is_clear = core.equal(rest, 0) & core.equal(core.imag(head), 0)
        length = core.sqrt(core.select(is_clear, 1, squared_size(head) + rest))
        image = core.select(core.real(head) >= 0, -length, length).astype(x.dtype)
        normal = core.select(core.equal(steps, index), 1, below / (head - image))
        strength = core.select(is_clear, 0, (image - head) / image)
        upper = reflected(upper, normal, core.conj(strength))
        return [upper, with_column(normals, index, normal), with_column(strengths, index, strength)]

    def undo(step: Tensor, q: Tensor) -> list[Tensor]:
        return [reflected(q, column(normals, count - 1 - step), column(strengths, count - 1 - step))]

    initial = [x, b.zeros(x.shape, x.dtype), b.zeros((*x.shape[:-2], 1, columns), x.dtype)]
    upper, normals, strengths = core.for_loop(b, count, clear_column, initial)
    (q,) = core.for_loop(b, count, undo, [_eye(x, rows, width)])
    return q, core.select(diagonal_numbers(b, width, columns) >= 0, upper[..., :width, :], 0)


@lowers("Qr")
def qr(b: Builder, x: Tensor, *, full_matrices: bool) -> list[Tensor]:
    rows, columns = matrix_shape(x)
    factors = _householder(widened(x), rows if full_matrices else min_dim(rows, columns))
    return [factor.astype(x.dtype) for factor in factors]


def _orthogonalise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Jacobi's one-sided method, for entries of at most about 1: `x @ v` with orthogonal columns, and that unitary `v`.

    Each round rotates disjoint pairs of columns at once; in `size` rounds every pair has met.
    """
    b, (rows, size) = x.builder, x.shape[-2:]
    steps, tolerance = b.iota(size), 1e-15 if core.real(x).dtype == F64 else 3e-7

    def rotate(index: Tensor, both: Tensor, moved: Tensor) -> list[Tensor]:
        partners = (index - steps) % size
        other = core.gather(both, partners, -1)
        ours, theirs = both[..., :rows, :], other[..., :rows, :]
        own, its = _column_sums(squared_size(ours)), _column_sums(squared_size(theirs))
        shared = _column_sums(ours * core.conj(theirs))
        rotates = core.not_equal(partners, steps) & (abs(shared) > tolerance * core.sqrt(own) * core.sqrt(its))
        rotates &= abs(shared) > _NEGLIGIBLE[own.dtype]
        overlap = core.select(rotates, abs(shared), 1)
        ratio = (its - own) / (2 * overlap)
        tangent = 1 / (abs(ratio) + core.sqrt(1 + ratio * ratio))
        is_positive = core.select(core.equal(ratio, 0), steps < partners, ratio > 0)
        tangent = core.select(rotates, core.select(is_positive, tangent, -tangent), 0)
        rotated = both - scaled(scaled(shared, 1 / overlap), tangent) * other
        return [scaled(rotated, core.rsqrt(1 + tangent * tangent)), moved | core.reduce(tangent * tangent > 0, "any")]

    def sweep(count: Tensor, both: Tensor, _: Tensor) -> list[Tensor]:
        return [count + 1, *core.for_loop(b, size, rotate, [both, b.constant(False)])]

    initial = [b.constant(0, I32), core.concat([x, _eye(x, size, size)], -2), b.constant(True)]
    both = core.while_loop(b, lambda count, _, moved: moved & (count < _MOST_SWEEPS), sweep, initial)[1]
    return both[..., :rows, :], both[..., rows:, :]


def _reordered(x: Tensor, order: Tensor) -> Tensor:
    """`x` with its last axis in the given order."""
    return core.gather(x, order, -1, batch_dims=order.rank - 1)


def _svd(x: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The decomposition of a matrix of any shape. The method is fastest with few columns."""
    rows, columns = matrix_shape(x)
    if provably_le(rows + 1, columns):
        values, right, left = _svd(adjoint_of(x), full)
        return values, left, right
    count, scale = min_dim(rows, columns), scale_of(x, [-2, -1])
    orthogonal, right = _orthogonalise(scaled(x, 1 / scale))
    peaks = scale_of(orthogonal, [-2])
    lengths = peaks * core.sqrt(_column_sums(squared_size(scaled(orthogonal, 1 / peaks))))
    order = core.argsort(-lengths[..., 0, :])
    # QR normalises the columns, and completes them to a basis where some are zero.
    left, upper = _householder(_reordered(orthogonal, order)[..., :count], rows if full else count)
    diagonal, right = core.real(diagonal_of(upper)), _reordered(right, order)
    signs = core.pad_along(diagonal < 0, -1, 0, left.shape[-1] - count)
    left = core.select(signs[..., None, :], -left, left)
    return abs(diagonal) * scale[..., 0], left, right if full else right[..., :count]


@lowers("Svd")
def svd(b: Builder, x: Tensor, *, compute_uv: bool, full_matrices: bool) -> list[Tensor]:
    values, left, right = (part.astype(x.dtype) for part in _svd(widened(x), full_matrices))
    return [values, left, right] if compute_uv else [values, *[b.zeros([0], x.dtype)] * 2]


@lowers("SelfAdjointEigV2")
def eigh(b: Builder, x: Tensor, *, compute_v: bool) -> list[Tensor]:
    """Shifts a Hermitian matrix until it is positive definite, so that its singular vectors are its eigenvectors."""
    lower = square(widened(x))
    above = diagonal_numbers(b, *lower.shape[-2:])
    matrix = core.select(
        above < 0, lower, core.select(above > 0, adjoint_of(lower), core.real(lower).astype(lower.dtype))
    )
    scale = scale_of(matrix, [-2, -1])
    matrix = scaled(matrix, 1 / scale)
    shift = core.sqrt(core.reduce(squared_size(matrix), "sum", [-2, -1], keepdims=True))
    _, vectors = _orthogonalise(matrix + scaled(identity_like(matrix), shift))
    values = (core.real(_column_sums(core.conj(vectors) * core.matmul(matrix, vectors))) * scale)[..., 0, :]
    order = core.argsort(values)
    vectors = _reordered(vectors, order).astype(x.dtype) if compute_v else b.zeros([0], x.dtype)
    return [_reordered(values, order).astype(x.dtype), vectors]


@lowers("MatrixSolveLs")
def least_squares(b: Builder, matrix: Tensor, right: Tensor, regulariser: Tensor, *, fast: bool) -> Tensor:
    """Where there are many solutions, it gives the shortest. Only the op's fast form is regularised."""
    values, left, basis = _svd(widened(matrix), full=False)
    counts = values > values[..., :1] * (2.0**-52 if values.dtype == F64 else 2.0**-23) * values.shape[-1]
    values, damping = core.select(counts, values, 1), scalar(regulariser).astype(values.dtype) if fast else 0
    inverses = core.select(counts, 1 / (values + damping / values), 0)
    projected = core.matmul(core.conj(left), widened(right), transpose_x=True)
    return core.matmul(basis, scaled(projected, inverses[..., None])).astype(right.dtype)
