"""Layers that only move or repeat elements."""

from collections.abc import Sequence
from typing import TypeAlias

from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, defines, in_each_rank
from tfkiln.importers.keras.graph import Tensor, op
from tfkiln.importers.keras.layers.images import Interpolation, resize
from tfkiln.importers.keras.ops import DataFormat, Ints

Margins: TypeAlias = int | Sequence[Ints]


@defines("Flatten")
def flatten(call: Call, x: Tensor, *, data_format: DataFormat = None) -> Tensor:
    batch, *rest = (x := ops.channels_last(x, data_format) if x.rank > 1 else x).sizes
    return ops.reshape(x, [batch, ops.product(rest)])


@defines("Reshape")
def reshape(call: Call, x: Tensor, *, target_shape: Sequence[int]) -> Tensor:
    """The open size is worked out within one example, so that an empty batch has one too."""
    batch, *rest = x.sizes
    others = ops.product([size for size in target_shape if size != -1])
    return ops.reshape(x, [batch, *(ops.product(rest) // others if size == -1 else size for size in target_shape)])


@defines("Permute")
def permute(call: Call, x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return ops.transpose(x, [0, *dims])


@defines("RepeatVector")
def repeat_vector(call: Call, x: Tensor, *, n: int) -> Tensor:
    return op("Tile", ops.expand_dims(ops.ranked(x, 2), 1), [1, n, 1])


def _margins(call: Call, x: Tensor, margins: Margins, data_format: DataFormat) -> list[list[int]]:
    """Before and after each axis of `x`."""
    rank = ops.ranked(x, call.rank + 2).rank - 2
    sides: Sequence[Ints] = [margins] * rank if isinstance(margins, int) else margins
    pairs = [ops.per_axis(side, 2) for side in ([margins] if rank == 1 and len(sides) == 2 else sides)]  # type: ignore[arg-type]
    return [[0, 0], [0, 0], *pairs] if data_format == "channels_first" else [[0, 0], *pairs, [0, 0]]


@defines(*in_each_rank("ZeroPadding{}"))
def zero_padding(call: Call, x: Tensor, *, padding: Margins, data_format: DataFormat = None) -> Tensor:
    return op("Pad", x, _margins(call, x, padding, data_format))


@defines(*in_each_rank("Cropping{}"))
def cropping(call: Call, x: Tensor, *, cropping: Margins, data_format: DataFormat = None) -> Tensor:
    return ops.index(x, *(slice(start, -end or None) for start, end in _margins(call, x, cropping, data_format)))


@defines(*in_each_rank("UpSampling{}"))
def upsampling(
    call: Call, x: Tensor, *, size: Ints, data_format: DataFormat = None, interpolation: Interpolation = "nearest"
) -> Tensor:
    x, factors = ops.channels_last(ops.ranked(x, call.rank + 2), data_format), ops.per_axis(size, call.rank)
    if call.rank == 2:
        y = resize(x, [x.size(axis) * factor for axis, factor in enumerate(factors, 1)], interpolation)
        return ops.in_format(y.astype(x.dtype) if call.is_keras_3 and x.dtype.is_float else y, data_format)
    for axis, factor in enumerate(factors, 1):
        x = ops.repeat(x, factor, axis)
    return ops.in_format(x, data_format)
