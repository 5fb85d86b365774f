"""The gradient of a convolution with respect to its kernel."""

from collections.abc import Sequence

from tfkiln.core import windows
from tfkiln.core.layout import move_axis, pad, reshape, stack
from tfkiln.core.linear import matmul
from tfkiln.core.reductions import reduce
from tfkiln.core.tensor import Tensor
from tfkiln.ir.dims import product


def kernel_gradient(
    x: Tensor,
    gradient: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    padding: windows.Padding,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """One matrix product for each position in the window: of the inputs at that position, and the gradient."""
    depth, outputs, count = x.shape[-1] // groups, gradient.shape[-1], product(gradient.shape[:-1])
    rows = reshape(gradient, (count, groups, outputs // groups))

    def correlated(seen: Tensor) -> Tensor:
        seen = reshape(seen, (count, groups, depth))
        if groups == 1:
            return matmul(seen[:, 0], rows[:, 0], transpose_x=True)
        if depth == 1:
            return reshape(reduce(seen * rows, "sum", [0]), (1, outputs))
        grouped = matmul(move_axis(seen, 1, 0), move_axis(rows, 1, 0), transpose_x=True)
        return reshape(move_axis(grouped, 0, 1), (depth, outputs))

    padded = pad(x, [(0, 0), *padding, (0, 0)])
    taps = windows.taps(window, strides, dilations, gradient.shape[1:-1])
    return reshape(stack([correlated(padded[index]) for _, index in taps]), (*window, depth, outputs))
