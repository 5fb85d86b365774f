"""The geometry of sliding windows, for convolutions and pools. Tensors are (batch, *spatial, channels)."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from tfkiln.ir import Dim, Shape
from tfkiln.ir.dims import ceil_div, max_dim

Padding: TypeAlias = tuple[tuple[Dim, Dim], ...]
"""A (low, high) pair for each spatial axis."""


def dilated(window: Sequence[Dim], dilations: Sequence[int]) -> Shape:
    return tuple((size - 1) * dilation + 1 for size, dilation in zip(window, dilations, strict=True))


def same_padding(spatial: Shape, window: Sequence[Dim], strides: Sequence[int]) -> Padding:
    """The padding that TensorFlow calls SAME. `window` is the size after dilation."""
    totals = (
        max_dim((ceil_div(size, stride) - 1) * stride + span - size, 0)
        for size, span, stride in zip(spatial, window, strides, strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def padding_name(spatial: Shape, window: Sequence[Dim], strides: Sequence[int], padding: Padding) -> str | None:
    """TensorFlow's word for this padding, if it has one. `window` is after dilation."""
    if all(pair == (0, 0) for pair in padding):
        return "VALID"
    return "SAME" if padding == same_padding(spatial, window, strides) else None


def output_spatial(spatial: Shape, window: Sequence[Dim], strides: Sequence[int], padding: Padding) -> Shape:
    """The spatial sizes of the result. `window` is the size after dilation."""
    if padding == same_padding(spatial, window, strides):  # The same sizes as below, in a far shorter form.
        return tuple(ceil_div(size, stride) for size, stride in zip(spatial, strides, strict=True))
    return tuple(
        (low + size + high - span) // stride + 1
        for size, span, stride, (low, high) in zip(spatial, window, strides, padding, strict=True)
    )


def taps(
    window: Sequence[int], strides: Sequence[int], dilations: Sequence[int], output: Sequence[Dim]
) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each position in the window, with the index that picks its elements from the padded input."""
    for position in itertools.product(*map(range, window)):
        axes = zip(position, strides, dilations, output, strict=True)
        index = [slice(at * gap, at * gap + count * stride, stride) for at, stride, gap, count in axes]
        yield position, (slice(None), *index)
