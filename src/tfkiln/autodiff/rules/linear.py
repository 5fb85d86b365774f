"""Gradients of products, convolutions, pools and factorisations."""

import math

from tfkiln import core
from tfkiln.autodiff.protocol import Gradients, Step, rule
from tfkiln.core import Tensor, conj, matmul, select
from tfkiln.core.kernel_gradient import kernel_gradient
from tfkiln.core.pooling import first_holders, overlap_add, window_counts, window_views
from tfkiln.core.tensor import Operand
from tfkiln.core.triangular import triangular_solve
from tfkiln.errors import UnsupportedError
from tfkiln.ir.dims import product


@rule("matmul")
def of_product(s: Step, x: Tensor, y: Tensor) -> Gradients:
    transpose_x, transpose_y = s.attrs["transpose_x"], s.attrs["transpose_y"]

    def of_x() -> Tensor:
        return matmul(conj(y), s.g, transpose_y, True) if transpose_x else matmul(s.g, conj(y), False, not transpose_y)

    def of_y() -> Tensor:
        left, g = conj(_transposed(x) if transpose_x else x), s.g
        if y.rank < x.rank:  # One matrix serves the whole batch.
            left, g = (core.reshape(t, (product(t.shape[:-1]), t.shape[-1])) for t in (left, g))
        return matmul(g, left, True) if transpose_y else matmul(left, g, True)

    return [of_x, of_y]


def _transposed(x: Tensor) -> Tensor:
    return core.move_axis(x, -1, -2)


@rule("conv")
def of_convolution(s: Step, x: Tensor, kernel: Tensor) -> Gradients:
    g, scales = _without_channel_scales(s.g)
    return [
        lambda: core.conv_transpose(g, kernel * scales, x.shape[1:-1], **s.attrs),
        lambda: kernel_gradient(x, g, _window(kernel), **s.attrs) * scales,
    ]


def _without_channel_scales(g: Tensor) -> tuple[Tensor, Operand]:
    """Splits off a batch normalisation's scales, since scaling the kernel costs less than scaling the gradient."""
    if product_op := g.producer("mul"):
        whole, scales = g.builder.operands(product_op)
        if whole.shape == g.shape and scales.rank and scales.size == scales.shape[-1]:
            return whole, core.flatten(scales)
    return g, 1


@rule("conv_transpose")
def of_transposed_convolution(s: Step, x: Tensor, kernel: Tensor) -> Gradients:
    geometry = {name: value for name, value in s.attrs.items() if name != "spatial"}
    return [lambda: core.conv(s.g, kernel, **geometry), lambda: kernel_gradient(s.g, x, _window(kernel), **geometry)]


def _window(kernel: Tensor) -> list[int]:
    window = [size for size in kernel.shape[:-2] if isinstance(size, int)]
    if len(window) < kernel.rank - 2:
        raise UnsupportedError("the gradient of a kernel needs its window's size.", "Fix it with --shape.")
    return window


@rule("max_pool")
def of_max_pool(s: Step, x: Tensor) -> Gradients:
    """Differentiating the expansion would keep a tensor of the input's size for each position in the window."""

    def spread() -> Tensor:
        holders = first_holders(window_views(x, x.dtype.lowest, **s.attrs), s.y)
        return overlap_add([select(holds, s.g, 0) for holds in holders], x.shape[1:-1], **s.attrs)

    return [spread]


@rule("avg_pool")
def of_average_pool(s: Step, x: Tensor) -> Gradients:
    taps = math.prod(s.attrs["window"])
    return [lambda: overlap_add([s.g / window_counts(x, **s.attrs)] * taps, x.shape[1:-1], **s.attrs)]


def _triangle(x: Tensor, lower: bool) -> Tensor:
    columns = x.builder.iota(x.shape[-1])
    return select(columns <= columns[:, None] if lower else columns >= columns[:, None], x, 0)


@rule("triangular_solve")
def of_solution(s: Step, matrix: Tensor, right: Tensor) -> Gradients:
    lower = s.attrs["lower"]
    of_right = triangular_solve(conj(_transposed(matrix)), s.g, not lower)
    return [lambda: _triangle(-matmul(of_right, conj(s.y), False, True), lower), of_right]


@rule("cholesky")
def of_factor(s: Step, x: Tensor) -> Gradients:
    """The gradient is symmetric, as TensorFlow's is, though only the lower triangle is read."""
    adjoint = conj(_transposed(s.y))
    middle = matmul(adjoint, s.g)
    middle = _triangle(middle, True) - 0.5 * _triangle(_triangle(middle, True), False)
    half = triangular_solve(adjoint, conj(_transposed(triangular_solve(adjoint, middle, False))), False)
    return [lambda: 0.5 * (half + conj(_transposed(half)))]
