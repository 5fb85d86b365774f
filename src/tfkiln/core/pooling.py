"""Pools over (batch, *spatial, channels). Padding takes no part in a maximum or in an average."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, Literal

from tfkiln.core import windows
from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import equal, maximum
from tfkiln.core.layout import pad, pad_along, reshape, slice_along, stack, with_dim
from tfkiln.core.linear import conv
from tfkiln.core.tensor import Tensor
from tfkiln.core.windows import Padding
from tfkiln.ir import Dim, Shape, TensorType
from tfkiln.ir.dims import ceil_div


def _pool_type(x: TensorType, window: Sequence[int], strides: Sequence[int], padding: Padding) -> TensorType:
    spatial = windows.output_spatial(x.shape[1:-1], window, strides, padding)
    return TensorType(x.dtype, (x.shape[0], *spatial, x.shape[-1]))


def window_views(
    x: Tensor, fill: float, window: Sequence[int], strides: Sequence[int], padding: Padding
) -> Iterator[Tensor]:
    """What each position in the window sees, in row-major order."""
    spatial = windows.output_spatial(x.shape[1:-1], window, strides, padding)
    padded = pad(x, [(0, 0), *padding, (0, 0)], fill)
    return (padded[index] for _, index in windows.taps(window, strides, [1] * len(window), spatial))


def first_holders(views: Iterable[Tensor], best: Tensor) -> list[Tensor]:
    """For each view, a mask of the positions at which it is the first view to equal `best`."""
    holders, taken = [], None
    for view in views:
        holds = equal(view, best)
        holders.append(holds & ~taken if taken else holds)
        taken = holds | taken if taken else holds
    return holders


def overlap_add(
    pieces: Sequence[Tensor],
    spatial: Shape,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Padding,
    dilations: Sequence[int] | None = None,
) -> Tensor:
    """Adds up one piece for each position in the window, into a tensor of size `spatial`.

    It transposes `window_views`.
    """
    axes = zip(itertools.count(1), spatial, window, strides, padding, dilations or itertools.repeat(1), strict=False)
    for axis, size, span, stride, (low, high), gap in reversed(list(axes)):
        cells, lines = ceil_div(low + size + high, stride), range(0, len(pieces), span)
        padded = (_overlap_along(axis, pieces[at : at + span], cells, stride, gap) for at in lines)
        pieces = [slice_along(whole, axis, low, size) for whole in padded]
    return pieces[0]


def _overlap_along(axis: int, pieces: Sequence[Tensor], cells: Dim, stride: int, gap: int) -> Tensor:
    """Along one axis: pieces that land on the same phase of the stride are added first, then the phases are
    interleaved.
    """
    phases: list[list[Tensor]] = [[] for _ in range(stride)]
    for position, piece in enumerate(pieces):
        shift, phase = divmod(position * gap, stride)
        phases[phase].append(pad_along(piece, axis, shift, cells - shift - piece.shape[axis]))
    zeros = pieces[0].builder.zeros(phases[0][0].shape, pieces[0].dtype)
    sums = [reduce(Tensor.__add__, phase or [zeros]) for phase in phases]
    return reshape(stack(sums, axis + 1), with_dim(zeros.shape, axis, cells * stride))


def window_counts(x: Tensor, window: Sequence[int], strides: Sequence[int], padding: Padding) -> Tensor:
    """How many elements of each window are not padding."""
    present = x.builder.full((1, *x.shape[1:-1], 1), 1, x.dtype)
    return conv(present, x.builder.full((*window, 1, 1), 1, x.dtype), strides, padding)


def _expand_max_pool(_: Builder, x: Tensor, **geometry: Any) -> Tensor:
    return reduce(maximum, window_views(x, x.dtype.lowest, **geometry))


def _expand_avg_pool(b: Builder, x: Tensor, window: Sequence[int], strides: Sequence[int], padding: Padding) -> Tensor:
    total = reduce(Tensor.__add__, window_views(x, 0, window, strides, padding))
    return total / window_counts(x, window, strides, padding)


define("max_pool", _pool_type, expand=_expand_max_pool)
define("avg_pool", _pool_type, expand=_expand_avg_pool)


def pool(
    x: Tensor, kind: Literal["max", "avg"], window: Sequence[int], strides: Sequence[int], padding: Padding
) -> Tensor:
    window = tuple(window)
    for size in windows.output_spatial(x.shape[1:-1], window, strides, padding):
        x.builder.require(0, "<=", size, "an input of shape {} is too small for a window of {}", x.shape, window)
    return x.builder.emit(f"{kind}_pool", x, window=window, strides=tuple(strides), padding=padding)
