"""Products, convolutions, triangular systems and Fourier transforms."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Tensor, windows
from tfkiln.core.fourier import fft, irfft, rfft
from tfkiln.ir import Dim, Op
from tfkiln.ir.dims import product, provably_le
from tfkiln.ir.dtypes import BOOL, I32
from tfkiln.tf.lowerings import solvers
from tfkiln.tf.lowerings.diagonals import diagonal_numbers
from tfkiln.tf.lowerings.xla_ops import padded
from tfkiln.tf.stablehlo.layout import dense_attribute
from tfkiln.tf.stablehlo.lowering import Walk, rule


@rule("dot_general", "dot")
def dot(walk: Walk, op: Op, x: Tensor, y: Tensor) -> Tensor:
    numbers, dtype = op.attrs.get("dot_dimension_numbers", {}), op.result.type.dtype
    x_batch, y_batch = numbers.get("lhs_batching_dimensions", []), numbers.get("rhs_batching_dimensions", [])
    x_summed = numbers.get("lhs_contracting_dimensions", [x.rank - 1])
    y_summed = numbers.get("rhs_contracting_dimensions", [0])
    x, y = (each.astype(I32 if dtype == BOOL else dtype) for each in (x, y))
    # JAX's einsum puts the operands in either order. Kernels want weights on the right, and attention's on the left.
    if y.producer("softmax") or (x.constant is not None and y.constant is None):
        swapped = _product(y, y_batch, y_summed, x, x_batch, x_summed)
        shared, middle = len(x_batch), y.rank - len(y_summed)
        result = core.transpose(swapped, [*range(shared), *range(middle, swapped.rank), *range(shared, middle)])
    else:
        result = _product(x, x_batch, x_summed, y, y_batch, y_summed)
    return result > 0 if dtype == BOOL else result


def _product(
    x: Tensor, x_batch: list[int], x_summed: list[int], y: Tensor, y_batch: list[int], y_summed: list[int]
) -> Tensor:
    """Its axes are the batch's, then the other ones of `x`, then those of `y`."""
    x_free = [axis for axis in range(x.rank) if axis not in (*x_batch, *x_summed)]
    y_free = [axis for axis in range(y.rank) if axis not in (*y_batch, *y_summed)]
    batch, rows = [x.shape[axis] for axis in x_batch], [x.shape[axis] for axis in x_free]
    depth, columns = product(x.shape[axis] for axis in x_summed), [y.shape[axis] for axis in y_free]
    left = core.transpose(x, [*x_batch, *x_free, *x_summed])
    left = core.reshape(left, (*batch, product(rows), depth) if batch or not rows else (*rows, depth))
    right = core.reshape(core.transpose(y, [*y_batch, *y_summed, *y_free]), (*batch, depth, product(columns)))
    return core.reshape(core.matmul(left, right), (*batch, *rows, *columns))


@rule("convolution", "dynamic_conv")
def convolution(walk: Walk, op: Op, x: Tensor, kernel: Tensor, *dynamic_padding: Tensor) -> Tensor:
    numbers, dtype, count = op.attrs["dimension_numbers"], op.result.type.dtype, x.rank - 2

    def channels_last(side: str) -> list[int]:
        spatial = numbers[f"{side}_spatial_dimensions"]
        return [numbers[f"{side}_batch_dimension"], *spatial, numbers[f"{side}_feature_dimension"]]

    features = numbers["kernel_input_feature_dimension"], numbers["kernel_output_feature_dimension"]
    x = core.transpose(x.astype(dtype), channels_last("input"))
    kernel = core.transpose(kernel.astype(dtype), [*numbers["kernel_spatial_dimensions"], *features])
    kernel = core.reverse(kernel, [axis for axis, flag in enumerate(op.attrs.get("window_reversal", ())) if flag])
    strides, gaps, dilations = (
        op.attrs.get(name) or [1] * count for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    amounts = (
        walk.integers(*dynamic_padding)
        if dynamic_padding
        else dense_attribute(op, "padding", (count, 2)).ravel().tolist()
    )
    groups = op.attrs["feature_group_count"]
    if (batch_groups := op.attrs["batch_group_count"]) > 1:  # Each part of the batch becomes a group of channels.
        parts = core.move_axis(core.reshape(x, (batch_groups, -1, *x.shape[1:])), 0, -2)
        x, groups = core.reshape(parts, (*parts.shape[:-2], batch_groups * x.shape[-1])), batch_groups
    y = _convolved(x, kernel, strides, amounts[::2], amounts[1::2], gaps, dilations, groups)
    return core.transpose(y, map(channels_last("output").index, range(y.rank)))


def _convolved(
    x: Tensor,
    kernel: Tensor,
    strides: Sequence[int],
    lows: Sequence[Dim],
    highs: Sequence[Dim],
    gaps: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """`gaps` dilate the input, which is how StableHLO writes a transposed convolution."""
    count, spans = len(strides), windows.dilated(kernel.shape[:-2], dilations)
    if count == 0:
        return _convolved(x[:, None], kernel[None], [1], [0], [0], [1], [1], groups)[:, 0]
    if set(gaps) == {1} and all(provably_le(0, amount) for amount in (*lows, *highs)):
        return core.conv(x, kernel, strides, tuple(zip(lows, highs, strict=True)), dilations, groups)
    forward = tuple((span - 1 - low, span - 1 - high) for span, low, high in zip(spans, lows, highs, strict=True))
    if set(strides) == {1} == {groups} and all(provably_le(0, amount) for pair in forward for amount in pair):
        axes = zip(x.shape[1:-1], gaps, spans, forward, strict=True)
        spatial = [(size - 1) * gap + span - low - high for size, gap, span, (low, high) in axes]
        mirrored = core.move_axis(core.reverse(kernel, range(count)), -1, -2)
        return core.conv_transpose(x, mirrored, spatial, gaps, forward, dilations)
    x = padded(x, x.builder.zeros((), x.dtype), [0, *lows, 0], [0, *highs, 0], [0, *(gap - 1 for gap in gaps), 0])
    return core.conv(x, kernel, strides, ((0, 0),) * count, dilations, groups)


@rule("cholesky")
def cholesky(walk: Walk, op: Op, x: Tensor) -> Tensor:
    if op.attrs.get("lower"):
        return solvers.cholesky_factor(walk.b, x)
    return solvers.adjoint_of(solvers.cholesky_factor(walk.b, solvers.adjoint_of(x)))


@rule("triangular_solve")
def triangular_solve(walk: Walk, op: Op, matrix: Tensor, right: Tensor) -> Tensor:
    """x @ a = b is solved as a.T @ x.T = b.T."""
    lower, how, is_left = op.attrs["lower"], op.attrs["transpose_a"], op.attrs["left_side"]
    if op.attrs["unit_diagonal"]:
        matrix = core.select(core.equal(diagonal_numbers(walk.b, *matrix.shape[-2:]), 0), 1, matrix)
    matrix = core.conj(matrix) if how == "ADJOINT" else matrix
    if (how == "NO_TRANSPOSE") != is_left:
        matrix, lower = core.move_axis(matrix, -1, -2), not lower
    right = right if is_left else core.move_axis(right, -1, -2)
    solution = solvers.solve_triangular(walk.b, matrix, right, lower=lower, adjoint=False)
    return solution if is_left else core.move_axis(solution, -1, -2)


@rule("fft")
def fourier_transform(walk: Walk, op: Op, x: Tensor) -> Tensor:
    kind, lengths = op.attrs["fft_type"], op.attrs["fft_length"]
    x = rfft(x) if kind == "RFFT" else x
    for axis in range(-len(lengths), -1 if "R" in kind else 0):
        x = core.move_axis(fft(core.move_axis(x, axis, -1), inverse=kind.startswith("I")), -1, axis)
    return irfft(x, lengths[-1]) if kind == "IRFFT" else x
