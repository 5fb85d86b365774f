"""The gradient of a convolution with respect to its kernel."""

from collections.abc import Sequence
from typing import Any

from tfkiln.core import windows
from tfkiln.core.definitions import define
from tfkiln.core.layout import move_axis, pad, reshape, stack
from tfkiln.core.linear import matmul
from tfkiln.core.reductions import reduce
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Shape, TensorType
from tfkiln.ir.dims import product


def _kernel_gradient_type(x: TensorType, gradient: TensorType, window: Shape, groups: int, **_: Any) -> TensorType:
    return TensorType(x.dtype, (*window, x.shape[-1] // groups, gradient.shape[-1]))


def _expand_kernel_gradient(
    _: Any,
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


define("kernel_gradient", _kernel_gradient_type, expand=_expand_kernel_gradient)


def kernel_gradient(
    x: Tensor,
    gradient: Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    padding: windows.Padding,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    geometry = {"window": tuple(window), "strides": tuple(strides), "dilations": tuple(dilations)}
    return x.builder.emit("kernel_gradient", x, gradient, **geometry, padding=tuple(padding), groups=groups)
