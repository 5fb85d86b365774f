"""QR, eigenvalues, singular values and least squares.

An eigenvector or a singular vector is defined only up to its sign, and that may differ from TensorFlow's.
"""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.triangular import column, row, with_column
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Dim
from tfkiln.ir.dims import min_dim
from tfkiln.ir.dtypes import F64, I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.diagonals import diagonal_numbers, diagonal_of, matrix_shape
from tfkiln.tf.lowerings.operands import fixed, scalar, widened
from tfkiln.tf.lowerings.solvers import adjoint_of, identity_like, square

_MOST_SWEEPS = 30


def _real(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        raise UnsupportedError("this decomposition is supported for real matrices only.", "Cut the model around it.")
    return widened(x)


def _eye(x: Tensor, rows: Dim, columns: Dim) -> Tensor:
    """One for each matrix of `x`."""
    return identity_like(x.builder.zeros((*x.shape[:-2], rows, columns), x.dtype))


def _householder(x: Tensor, width: Dim) -> tuple[Tensor, Tensor]:
    """The first `width` columns of Q, and as many rows of R."""
    b, (rows, columns) = x.builder, x.shape[-2:]
    steps, count = b.iota(rows)[:, None], min_dim(rows, columns)

    def reflected(matrix: Tensor, normal: Tensor) -> Tensor:
        return matrix - 2 * normal * core.matmul(normal, matrix, transpose_x=True)

    def clear_column(index: Tensor, upper: Tensor, normals: Tensor) -> list[Tensor]:
        below, head = core.select(steps > index, column(upper, index), 0), row(column(upper, index), index)
        rest = core.reduce(below * below, "sum", [-2], keepdims=True)
        length = core.sqrt(head * head + rest)
        head = head + core.select(head >= 0, length, -length)
        normal = core.select(core.equal(steps, index), head, below) * core.rsqrt(head * head + rest)
        normal = core.select(rest > 0, normal, 0)
        return [reflected(upper, normal), with_column(normals, index, normal)]

    upper, normals = core.for_loop(b, count, clear_column, [x, b.zeros(x.shape, x.dtype)])
    (q,) = core.for_loop(b, count, lambda i, q: [reflected(q, column(normals, count - 1 - i))], [_eye(x, rows, width)])
    return q, core.select(diagonal_numbers(b, width, columns) >= 0, upper[..., :width, :], 0)


@lowers("Qr")
def qr(b: Builder, x: Tensor, *, full_matrices: bool) -> list[Tensor]:
    rows, columns = matrix_shape(x)
    return [part.astype(x.dtype) for part in _householder(_real(x), rows if full_matrices else min_dim(rows, columns))]


def _orthogonalise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Jacobi's one-sided method: `x @ v` with orthogonal columns, longest first, and that rotation `v`.

    Each round turns disjoint pairs of columns at once; in `size` rounds every pair has met.
    """
    b, (rows, size) = x.builder, x.shape[-2:]
    steps, tolerance = b.iota(size), 1e-15 if x.dtype == F64 else 3e-7

    def turn(index: Tensor, both: Tensor, moved: Tensor) -> list[Tensor]:
        partners = (index - steps) % size
        other = core.gather(both, partners, -1)
        ours, theirs = both[..., :rows, :], other[..., :rows, :]
        own, its, shared = (core.reduce(p, "sum", [-2], True) for p in (ours * ours, theirs * theirs, ours * theirs))
        turns = core.not_equal(partners, steps) & (abs(shared) > tolerance * core.sqrt(own) * core.sqrt(its))
        ratio = (its - own) / (2 * shared)
        tangent = 1 / (abs(ratio) + core.sqrt(1 + ratio * ratio))
        is_positive = core.select(core.equal(ratio, 0), steps < partners, ratio > 0)
        tangent = core.select(turns, core.select(is_positive, tangent, -tangent), 0)
        return [(both - tangent * other) * core.rsqrt(1 + tangent * tangent), moved | core.reduce(turns, "any")]

    def sweep(count: Tensor, both: Tensor, _: Tensor) -> list[Tensor]:
        return [count + 1, *core.for_loop(b, size, turn, [both, b.constant(False)])]

    initial = [b.constant(0, I32), core.concat([x, _eye(x, size, size)], -2), b.constant(True)]
    both = core.while_loop(b, lambda count, _, moved: moved & (count < _MOST_SWEEPS), sweep, initial)[1]
    lengths = core.reduce(both[..., :rows, :] * both[..., :rows, :], "sum", [-2])
    both = core.gather(both, core.argsort(-lengths), -1, batch_dims=x.rank - 2)
    return both[..., :rows, :], both[..., rows:, :]


def _svd(x: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = matrix_shape(x)
    if fixed(min_dim(rows, columns) - columns) < 0:
        values, right, left = _svd(adjoint_of(x), full)
        return values, left, right
    scaled, right = _orthogonalise(x)
    # QR normalises the columns, and completes them to a basis where some are zero.
    left, upper = _householder(scaled, rows if full else columns)
    signs = core.pad_along(diagonal_of(upper) < 0, -1, 0, left.shape[-1] - columns)
    return abs(diagonal_of(upper)), core.select(signs[..., None, :], -left, left), right


@lowers("Svd")
def svd(b: Builder, x: Tensor, *, compute_uv: bool, full_matrices: bool) -> list[Tensor]:
    values, left, right = (part.astype(x.dtype) for part in _svd(_real(x), full_matrices))
    return [values, left, right] if compute_uv else [values, *[b.zeros([0], x.dtype)] * 2]


@lowers("SelfAdjointEigV2")
def eigh(b: Builder, x: Tensor, *, compute_v: bool) -> list[Tensor]:
    """Shifted until it is positive, a symmetric matrix has its singular vectors for eigenvectors."""
    lower = square(_real(x))
    matrix = core.select(diagonal_numbers(b, *lower.shape[-2:]) <= 0, lower, adjoint_of(lower))
    shift = core.sqrt(core.reduce(matrix * matrix, "sum", [-2, -1], keepdims=True))
    vectors = core.reverse(_orthogonalise(matrix + shift * identity_like(matrix))[1], [-1])
    values = core.reduce(vectors * core.matmul(matrix, vectors), "sum", [-2])
    return [values.astype(x.dtype), vectors.astype(x.dtype) if compute_v else b.zeros([0], x.dtype)]


@lowers("MatrixSolveLs")
def least_squares(b: Builder, matrix: Tensor, right: Tensor, regulariser: Tensor, *, fast: bool) -> Tensor:
    """Where there are many solutions, the shortest. Only the fast form is regularised."""
    values, left, basis = _svd(_real(matrix), full=False)
    negligible = values[..., :1] * values.shape[-1] * (2.0**-52 if values.dtype == F64 else 2.0**-23)
    damping = scalar(regulariser).astype(values.dtype) if fast else 0
    inverses = core.select(values > negligible, values / (values * values + damping), 0)
    projected = core.matmul(left, widened(right), transpose_x=True)
    return core.matmul(basis, inverses[..., None] * projected).astype(right.dtype)
