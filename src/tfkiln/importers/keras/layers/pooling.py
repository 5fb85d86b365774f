"""Pooling over windows, over whole images, and to a given size."""

from typing import Literal

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, defines, in_each_rank
from tfkiln.importers.keras.graph import Tensor, op
from tfkiln.importers.keras.ops import DataFormat, Ints

_LARGEST_ADAPTED = 1 << 16


def pool(kind: str, x: Tensor, window: Ints, strides: Ints | None, padding: str) -> Tensor:
    """`kind` is "MaxPool" or "AvgPool". The channels are last."""
    window = ops.per_axis(window, x.rank - 2)
    strides = ops.per_axis(strides or window, x.rank - 2)
    if x.rank == 3:
        return ops.squeeze(pool(kind, ops.expand_dims(x, 1), [1, *window], [1, *strides], padding), 1)
    attrs = {"ksize": [1, *window, 1], "strides": [1, *strides, 1], "padding": padding.upper()}
    return op(f"{kind}3D" if x.rank == 5 else kind, x, **attrs)


def _entered(call: Call, x: Tensor, data_format: DataFormat) -> Tensor:
    return ops.channels_last(ops.ranked(x, call.rank + 2), data_format)


@defines(*in_each_rank("MaxPooling{}"), *in_each_rank("AveragePooling{}"))
def pooling(
    call: Call,
    x: Tensor,
    *,
    pool_size: Ints,
    strides: Ints | None,
    padding: Literal["valid", "same"],
    data_format: DataFormat = None,
) -> Tensor:
    kind = "MaxPool" if "Max" in call.layer.kind else "AvgPool"
    return ops.in_format(pool(kind, _entered(call, x, data_format), pool_size, strides, padding), data_format)


@defines(*in_each_rank("GlobalMaxPooling{}"), *in_each_rank("GlobalAveragePooling{}"))
def global_pooling(call: Call, x: Tensor, *, data_format: DataFormat = None, keepdims: bool = False) -> Tensor:
    mask, x, axes = x.mask, _entered(call, x, data_format), list(range(1, call.rank + 1))
    if mask and call.layer.kind == "GlobalAveragePooling1D":
        mask = ops.expand_dims(mask, 2)
        y = ops.reduced("Sum", ops.where(mask, x, 0.0), 1, keepdims) / ops.reduced(
            "Sum", mask.astype(x.dtype), 1, keepdims
        )
    else:
        y = ops.reduced("Max" if "Max" in call.layer.kind else "Mean", x, axes, keepdims)
    return ops.in_format(y, data_format) if keepdims else y


@defines(*in_each_rank("AdaptiveMaxPooling{}"), *in_each_rank("AdaptiveAveragePooling{}"))
def adaptive_pooling(call: Call, x: Tensor, *, output_size: Ints, data_format: DataFormat = None) -> Tensor:
    """Along each axis the windows have one of two sizes, so pool with both and pick."""
    kind, x = "MaxPool" if "Max" in call.layer.kind else "AvgPool", _entered(call, x, data_format)
    for axis, count in enumerate(ops.per_axis(output_size, call.rank), 1):
        size = ops.fixed_size(x, axis)
        if not 0 < count <= _LARGEST_ADAPTED:
            raise UnsupportedError(f"an output size of {count} is not supported.")
        starts = np.arange(count) * size // count
        lengths = -(-np.arange(1, count + 1) * size // count) - starts
        pooled, indices, offset = [], starts.copy(), 0
        for length in np.unique(lengths).tolist():
            pooled.append(pool(kind, x, [length if at == axis else 1 for at in range(1, x.rank - 1)], 1, "valid"))
            indices[lengths == length] += offset
            offset += size - length + 1
        x = op("GatherV2", ops.concat(pooled, axis), indices.tolist(), axis)
    return ops.in_format(x, data_format)
