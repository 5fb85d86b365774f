"""Products, solvers and Fourier transforms."""

import numpy as np
import tensorflow as tf
from support.harness import agrees, both_raise, normal
from support.known_failures import litert_fails, tflite_refuses
from tensorflow import raw_ops as raw


def test_matrix_products():
    def function(x, y):
        plain = tf.matmul(x[0], y[0], transpose_b=True), tf.matmul(x[0], y[0], transpose_a=True, a_is_sparse=True)
        batched = tf.matmul(x, y[:1], adjoint_b=True), raw.BatchMatMul(x=x, y=y, adj_x=True)
        small = tf.cast(x * 20, tf.int32)
        return plain, batched, raw.BatchMatMulV3(x=small, y=small, Tout=tf.int32, adj_y=True), tf.linalg.cross(x, y)

    agrees(
        function,
        normal(2, 4, 3),
        normal(2, 4, 3, seed=1),
        also=[(normal(1, 0, 3), normal(1, 0, 3))],
        known_failures=litert_fails(1, "XNNPack delegate failed to reshape"),
    )


def test_einsum():
    def function(x, y):
        two = ["abc,dbc->ad", "abc,abd->adc", "...c,...c->...", "abc,def->fa", "a...,b...->b...a", "abc,abc->"]
        one = ["abc->cab", "abb->ab", "abb->", "abc->aab", "...c->..."]
        return [raw.Einsum(inputs=[x, y], equation=e) for e in two], [raw.Einsum(inputs=[x], equation=e) for e in one]

    agrees(function, normal(2, 3, 3), normal(2, 3, 3, seed=1))


def solvers(x, right):
    positive = tf.matmul(x, x, adjoint_b=True) + tf.eye(tf.shape(x)[-1], dtype=x.dtype)
    triangular = [tf.linalg.triangular_solve(positive, right[0], *flags) for flags in ((True, False), (True, True))]
    general = tf.linalg.solve(x, right, adjoint=True), tf.linalg.inv(x), tf.linalg.lu(x)
    return tf.linalg.cholesky(positive), triangular, general, tf.linalg.det(x), tf.linalg.slogdet(x)


def test_solvers():
    agrees(solvers, normal(2, 4, 4), normal(2, 4, 3), also=[(normal(1, 1, 1), normal(1, 1, 2))], shapes=["open"])


def test_complex_solvers():
    x = normal(1, 3, 3, dtype=np.float64) + 1j * normal(1, 3, 3, dtype=np.float64, seed=1)
    agrees(
        solvers,
        x,
        x[..., :2] * 1j,
        shapes=["static"],
        known_failures=tflite_refuses(
            "AddV2 BatchMatMulV2 Cholesky LogMatrixDeterminant Lu MatrixDeterminant "
            "MatrixInverse MatrixSolve MatrixTriangularSolve",
            "complex128",
        ),
    )


def test_matrices_without_factors():
    singular = np.float32([[1, 2], [2, 4]])
    agrees(lambda x: [tf.linalg.cholesky(x - 1)[1], tf.linalg.det(x)], singular, shapes=["static"])
    both_raise(tf.linalg.inv, singular, match="not invertible", shapes=["static"])


def test_tridiagonal_systems():
    def function(diagonals, right):
        return tf.linalg.tridiagonal_solve(diagonals, right), tf.linalg.tridiagonal_matmul(diagonals, right)

    agrees(function, normal(2, 3, 6), normal(2, 6, 2), shapes=["static"])


def test_singular_tridiagonal_systems():
    def function(diagonals, right):
        diagonals, options = tf.stop_gradient(diagonals), [{"perturb_singular": True}, {"partial_pivoting": False}]
        return [raw.TridiagonalSolve(diagonals=diagonals, rhs=right, **each) for each in options]

    singular, needs_a_swap = [[1, 0, 2, 0], [1, 1, 4, 3], [0, 1, 0, 1]], [[1, 1, 1, 0], [0, 2, 3, 4], [0, 1, 1, 1]]
    agrees(
        function, np.float32(singular), normal(4, 2), also=[(np.float32(needs_a_swap), normal(4, 2))], shapes=["open"]
    )


def test_real_transforms():
    def function(x):
        spectra = [tf.signal.rfft(x, [length]) for length in (16, 67, 200)]
        back = [tf.signal.irfft(spectra[2], [length]) for length in (15, 200)]
        return [abs(spectrum) for spectrum in spectra], back

    agrees(function, normal(2, 100), shapes=["static"])


def test_transforms_of_open_length():
    def function(x):
        return tf.signal.fft(x), tf.signal.ifft(x)

    x = normal(2, 70).astype(np.complex64) * (1 + 2j)
    agrees(function, x, also=[(x[:, :1],), (x[:1, :13],)], shapes=["open"], known_failures=tflite_refuses("FFT IFFT"))


def test_transforms_of_several_axes():
    def function(x):
        z, signal = tf.complex(x, x[::-1]), tf.signal
        real = signal.irfft2d(signal.rfft2d(x) * z[..., :3]), signal.irfft3d(signal.rfft3d(x))
        return [transform(z) for transform in (signal.fft2d, signal.ifft2d, signal.fft3d, signal.ifft3d)], real

    agrees(function, normal(2, 3, 4), shapes=["static"])


def test_decompositions():
    """Vectors are compared without their signs."""

    def function(x):
        values, left, right = tf.linalg.svd(x)
        spectrum, vectors = tf.linalg.eigh(x[:, :3])
        fitted = (
            tf.linalg.lstsq(x, x[..., :1] ** 2, 0.5),
            tf.linalg.lstsq(tf.linalg.matrix_transpose(x), x[:, :3], fast=False),
        )
        return (
            tf.linalg.qr(x, True),
            values,
            abs(left),
            tf.matmul(left, right, adjoint_b=True),
            spectrum,
            abs(vectors),
            fitted,
        )

    agrees(function, normal(2, 5, 3), shapes=["static"])


def test_decompositions_at_any_scale():
    def function(x, scale):
        scale = tf.stop_gradient(scale)
        positive = (tf.matmul(x, x, transpose_a=True) + 1) * scale
        values = tf.linalg.svd(x * scale, compute_uv=False), tf.linalg.eigvalsh(positive)
        fitted = tf.linalg.lstsq(x * tf.sqrt(scale), x[:, :1] ** 2, fast=False)
        return [each / scale for each in values], tf.linalg.sqrtm(positive) / tf.sqrt(scale), fitted * tf.sqrt(scale)

    agrees(function, normal(4, 3), np.float32(1e30), also=[(normal(4, 3), np.float32(1e-30))], shapes=["open"])


def test_singular_values_far_apart_and_of_any_shape():
    graded = np.diag(np.float32([1e-28, 1, 1e-25]))
    agrees(lambda x: tf.math.log(tf.linalg.svd(x, compute_uv=False)), graded, also=[(normal(2, 5),)], shapes=["open"])


def test_complex_decompositions():
    def function(parts):
        x = tf.complex(parts[0], parts[1])
        (values, left, right), (spectrum, vectors) = tf.linalg.svd(x), tf.linalg.eigh(x[:3])
        fitted = tf.linalg.lstsq(x, x[:, :1] ** 2, 0.5)
        factors, polar = tf.linalg.qr(tf.stop_gradient(x)), tf.matmul(left, right, adjoint_b=True)
        return factors, values, polar, spectrum, abs(vectors), tf.stop_gradient(fitted)

    agrees(function, normal(2, 4, 3), shapes=["static"])


def test_matrix_square_root():
    agrees(
        lambda x: tf.linalg.sqrtm(tf.matmul(x, x, transpose_a=True) + x[:, :3] / 9), normal(2, 6, 3), shapes=["open"]
    )
