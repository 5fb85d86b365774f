"""A file's tensors: their types and their contents."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_model import decode_strings, unpack_bits
from tfkiln.ir import OPEN, Array, DType, TensorType
from tfkiln.ir.dtypes import DTYPES, I8, STRING, U8, dtype_named

_PACKED = {"int2": (I8, 2), "int4": (I8, 4), "uint4": (U8, 4)}
"""The types that are stored several to a byte: the dtype that holds one, and its bits."""


def listed(items: Any) -> list[Any]:
    """A vector of a table, which is None if it was left out."""
    return [] if items is None else list(items)


def dtype_of(tensor: Table) -> DType:
    if tensor["type"] in _PACKED:
        return _PACKED[tensor["type"]][0]
    if all(dtype.name != tensor["type"] for dtype in DTYPES):
        raise UnsupportedError(f"the tensor {tensor['name']} is {tensor['type']}, which tfkiln cannot read.")
    return dtype_named(tensor["type"])


def type_of(tensor: Table) -> TensorType:
    shape = tensor["shape"] if tensor["shape_signature"] is None else tensor["shape_signature"]
    return TensorType(
        dtype_of(tensor), () if shape is None else tuple(OPEN if size < 0 else int(size) for size in shape)
    )


def contents(tensor: Table, buffers: Sequence[Array]) -> Array | None:
    """None for a tensor that an op computes, or that is fed."""
    data, dtype = buffers[tensor["buffer"]], dtype_of(tensor)
    shape = () if tensor["shape"] is None else tuple(tensor["shape"].tolist())
    if tensor["external_buffer"]:
        raise UnsupportedError(f"the tensor {tensor['name']} is in another file.", "Convert the model without that.")
    if tensor["is_variable"]:
        zero_points = listed(tensor["quantization"] and tensor["quantization"]["zero_point"])
        return np.full(shape, zero_points[0] if zero_points and dtype.is_integer else 0, dtype.numpy)
    if not data.size and not tensor["sparsity"]:
        return np.zeros(shape, dtype.numpy) if 0 in shape else None
    if tensor["type"] in _PACKED:
        values = unpack_bits(data, _PACKED[tensor["type"]][1], math.prod(shape), signed=dtype == I8)
    else:
        values = decode_strings(data) if dtype == STRING else data.view(dtype.numpy)
    return _densified(values, shape, tensor["sparsity"]) if tensor["sparsity"] else values.reshape(shape)


def _densified(values: Array, shape: tuple[int, ...], sparsity: Table) -> Array:
    """Each level is an axis, or an axis of the blocks, and lists either all its indices or those that are there."""
    paths = np.zeros((1, 0), np.int64)
    for level in sparsity["dim_metadata"]:
        if level["format"] == "DENSE":
            counts = level["dense_size"]
            if len(paths) * counts > math.prod(shape):
                raise ValueError("a sparse tensor has more elements than its shape")
            indices = np.tile(np.arange(counts), len(paths))
        else:
            counts, indices = np.diff(level["array_segments"][1]["values"]), level["array_indices"][1]["values"]
            if counts.min(initial=0) < 0 or counts.sum() != len(indices):
                raise ValueError("a sparse tensor's segments do not cover its indices")
        paths = np.column_stack([np.repeat(paths, counts, 0), indices])
    levels = np.argsort(sparsity["traversal_order"])
    positions = [paths[:, level] for level in levels[: len(shape)]]
    for block, level in enumerate(levels[len(shape) :]):
        axis = sparsity["block_map"][block]
        positions[axis] = positions[axis] * sparsity["dim_metadata"][level]["dense_size"] + paths[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(positions)] = values[: len(paths)]
    return dense
