"""Matrix products and convolutions."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkiln.core import windows
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import broadcast_shapes
from tfkiln.core.layout import (
    broadcast_to,
    concat,
    conform,
    dilate,
    pad,
    pad_along,
    reshape,
    reverse,
    slice_along,
    transpose,
    with_dim,
)
from tfkiln.core.tensor import Tensor
from tfkiln.core.windows import Padding
from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Dim, Shape, TensorType
from tfkiln.ir.dims import ceil_div, evaluate, max_dim, product, provably_le
from tfkiln.ir.dtypes import BF16, F16, dtype_of


def _accumulable(x: Array) -> Array:
    return x.astype(np.float32) if dtype_of(x) in (F16, BF16) else x


def contracted_axes(x_rank: int, y_rank: int, transpose_x: bool, transpose_y: bool) -> tuple[int, int]:
    """The axis of each factor along which a matrix product sums."""
    return x_rank - (2 if transpose_x else 1), y_rank - (1 if transpose_y else 2)


def _matmul_type(x: TensorType, y: TensorType, transpose_x: bool, transpose_y: bool) -> TensorType:
    x_axis, y_axis = contracted_axes(len(x.shape), len(y.shape), transpose_x, transpose_y)
    assert x.dtype == y.dtype and x.shape[x_axis] == y.shape[y_axis], f"matmul of {x}, {y}"
    assert y.shape[:-2] in ((), x.shape[:-2]), f"matmul of {x}, {y}"
    rows, columns = x.shape[-1 if transpose_x else -2], y.shape[-2 if transpose_y else -1]
    return TensorType(x.dtype, (*x.shape[:-2], rows, columns))


def _matmul(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Any:
    x, y = _accumulable(x), _accumulable(y)
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


# `y` is one matrix, or has the batch dimensions of `x`.
define("matmul", _matmul_type, evaluate=_matmul)


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """A matrix product of the last two axes. The axes before those broadcast."""
    b = x.builder
    if min(x.rank, y.rank) < 2:
        raise InvalidError(f"cannot multiply shapes {list(x.shape)} and {list(y.shape)} as matrices")
    x_axis, y_axis = contracted_axes(x.rank, y.rank, transpose_x, transpose_y)
    depth = b.unify(x.shape[x_axis], y.shape[y_axis], "cannot multiply shapes {} and {}", x.shape, y.shape)
    x, y = conform(x, with_dim(x.shape, x_axis, depth)), conform(y, with_dim(y.shape, y_axis, depth))
    b.require_broadcastable(x.shape[:-2], y.shape[:-2])
    batch = broadcast_shapes(x.shape[:-2], y.shape[:-2])
    shared = all(dim == 1 for dim in y.shape[:-2])
    y = reshape(y, y.shape[-2:]) if shared else broadcast_to(y, (*batch, *y.shape[-2:]))
    x = broadcast_to(x, (*batch, *x.shape[-2:]))
    return b.emit("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y)


def _conv_type(
    x: TensorType, kernel: TensorType, strides: Sequence[int], padding: Padding, dilations: Sequence[int], groups: int
) -> TensorType:
    assert x.dtype == kernel.dtype and x.shape[-1] == kernel.shape[-2] * groups, f"conv of {x}, {kernel}"
    spatial = windows.output_spatial(x.shape[1:-1], windows.dilated(kernel.shape[:-2], dilations), strides, padding)
    return TensorType(x.dtype, (x.shape[0], *spatial, kernel.shape[-1]))


def _conv(x: Array, kernel: Array, strides: Sequence[int], padding: Any, dilations: Sequence[int], groups: int) -> Any:
    shape: Any = _conv_type(TensorType.of(x), TensorType.of(kernel), strides, padding, dilations, groups).shape
    x, kernel = np.pad(_accumulable(x), [(0, 0), *padding, (0, 0)]), _accumulable(kernel)
    depth, width = kernel.shape[-2], kernel.shape[-1] // groups
    total = np.zeros((np.prod(shape[:-1]), groups, width), x.dtype)
    for position, index in windows.taps(kernel.shape[:-2], strides, dilations, shape[1:-1]):
        seen, weights = x[index].reshape(len(total), groups, depth), kernel[position].reshape(depth, groups, width)
        total += seen * weights if depth == 1 else (seen.swapaxes(0, 1) @ weights.swapaxes(0, 1)).swapaxes(0, 1)
    return total.reshape(shape)


# x is (batch, *spatial, channels) and the kernel is (*window, channels / groups, outputs).
define("conv", _conv_type, evaluate=_conv)


def conv(
    x: Tensor,
    kernel: Tensor,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    b, dilations = x.builder, tuple(dilations or [1] * len(strides))
    x = conform(x, (*x.shape[:-1], kernel.shape[-2] * groups), "the convolution's input")
    for size in windows.output_spatial(x.shape[1:-1], windows.dilated(kernel.shape[:-2], dilations), strides, padding):
        b.require(0, "<=", size, "an input of shape {} is too small for a kernel of shape {}", x.shape, kernel.shape)
    return b.emit("conv", x, kernel, strides=tuple(strides), padding=padding, dilations=dilations, groups=groups)


def _expand_conv_transpose(
    _: Any,
    x: Tensor,
    kernel: Tensor,
    spatial: Shape,
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """Convolves once at the input's size, with channels for each phase of the stride, and then interleaves those."""
    count, depth = len(strides), kernel.shape[-2]
    gaps = [gap if stride == 1 else 1 for gap, stride in zip(dilations, strides, strict=True)]
    for axis in (axis for axis in range(count) if gaps[axis] != dilations[axis]):
        kernel = dilate(kernel, axis, dilations[axis])
    phases = [
        min(size, stride) if isinstance(size, int) else stride
        for size, stride in zip(kernel.shape, strides, strict=False)
    ]
    window, kernel = kernel.shape[:count], _by_phase(kernel, phases, groups)
    spans = windows.dilated(kernel.shape[:count], gaps)
    exact = tuple((span - 1 - low, span - 1 - high) for span, (low, high) in zip(spans, padding, strict=True))
    if set(strides) == {1} and all(provably_le(0, side) for pair in exact for side in pair):
        return conform(conv(x, kernel, strides, exact, gaps, groups), (x.shape[0], *spatial, groups * depth))
    if groups == 1 and all(isinstance(size, int) and size > 0 for size in window):
        x = _convolve_phases(x, kernel, window, phases, gaps)
    else:
        x = conv(x, kernel, [1] * count, tuple((span - 1, span - 1) for span in spans), gaps, groups)
    for axis, (size, stride, (low, _)) in enumerate(zip(spatial, strides, padding, strict=True), 1):
        x = _interleaved(x, axis, phases[axis - 1], product(phases[axis:]) * depth, stride, groups)
        x = slice_along(pad_along(x, axis, 0, max_dim(low + size - x.shape[axis], 0)), axis, low, size)
    return x


def _convolve_phases(x: Tensor, kernel: Tensor, window: Shape, phases: Sequence[int], gaps: Sequence[int]) -> Tensor:
    """Where the stride does not divide the window, the later phases have a tap less. They leave it out, since a weight
    of zero would cost time and would carry an infinity out of its window as a NaN."""
    count, depth = len(phases), kernel.shape[-1] // math.prod(phases)
    longer = [evaluate(size, {}) % each or each for size, each in zip(window, phases, strict=True)]
    lacking = [[0] * long + [1] * (each - long) for long, each in zip(longer, phases, strict=True)]
    parts, first = [], 0
    for lacks, alike in itertools.groupby(itertools.product(*lacking)):
        width = len(list(alike))
        taps = slice_along(kernel[tuple(slice(lack, None) for lack in lacks)], -1, first * depth, width * depth)
        spans = windows.dilated(kernel.shape[:count], gaps)
        padding = tuple((span - 1 - lack, span - 1) for span, lack in zip(spans, lacks, strict=True))
        parts.append(conv(x, taps, [1] * count, padding, gaps))
        first += width
    return concat(parts, -1)


def _by_phase(kernel: Tensor, phases: Sequence[int], groups: int) -> Tensor:
    """The mirrored kernel, from outputs to (groups, *phases, inputs)."""
    count, (*window, depth, outputs) = len(phases), kernel.shape
    pairs = [(ceil_div(size, max(each, 1)), each) for size, each in zip(window, phases, strict=True)]
    filled = pad(
        kernel, [*((0, taps * each - size) for (taps, each), size in zip(pairs, window, strict=True)), (0, 0), (0, 0)]
    )
    split = reshape(filled, (*(size for pair in pairs for size in pair), depth, groups, outputs // groups))
    end = 2 * count
    moved = transpose(split, (*range(0, end, 2), end + 2, end + 1, *range(1, end, 2), end))
    merged = reshape(moved, (*moved.shape[: count + 1], groups * math.prod(phases) * depth))
    return reverse(merged, range(count))


def _interleaved(x: Tensor, axis: int, phases: int, depth: Dim, stride: int, groups: int) -> Tensor:
    """Move the phases of channels (groups, phases, depth) to `axis`. Those that the window does not reach are zeros."""
    if stride == 1:
        return x
    split = reshape(x, (product(x.shape[: axis + 1]), product(x.shape[axis + 1 : -1]) * groups, phases, depth))
    spread = pad_along(transpose(split, (0, 2, 1, 3)), 1, 0, stride - phases)
    return reshape(spread, (*with_dim(x.shape, axis, x.shape[axis] * stride)[:-1], groups * depth))


def _conv_transpose_type(x: TensorType, kernel: TensorType, spatial: Shape, groups: int, **_: Any) -> TensorType:
    return TensorType(x.dtype, (x.shape[0], *spatial, kernel.shape[-2] * groups))


define("conv_transpose", _conv_transpose_type, expand=_expand_conv_transpose)


def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    spatial: Sequence[Dim],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] | None = None,
    groups: int = 1,
) -> Tensor:
    """The gradient of `conv`, with these same arguments, with respect to an input of this `spatial` size."""
    spatial, strides, dilations = tuple(spatial), tuple(strides), tuple(dilations or [1] * len(strides))
    forwards = windows.output_spatial(spatial, windows.dilated(kernel.shape[:-2], dilations), strides, padding)
    x = conform(x, (x.shape[0], *forwards, kernel.shape[-1]), "the transposed convolution's input")
    geometry = {"strides": strides, "padding": padding, "dilations": dilations, "groups": groups}
    return x.builder.emit("conv_transpose", x, kernel, spatial=spatial, **geometry)
