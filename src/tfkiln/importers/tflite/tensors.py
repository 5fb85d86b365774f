"""A file's tensors: their types, their contents, and the real numbers that quantised ones stand for."""

import math
from collections.abc import Sequence

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_model import decode_strings, unpack_nibbles
from tfkiln.ir import OPEN, Array, DType, TensorType, Value
from tfkiln.ir.dtypes import DTYPES, F32, I8, STRING, U8, dtype_named
from tfkiln.tf.emitter import Emitter


def dtype_of(tensor: Table) -> DType:
    if all(dtype.name != tensor["type"] for dtype in DTYPES):
        raise UnsupportedError(f"the tensor {tensor['name']} is {tensor['type']}, which tfkiln cannot read.")
    return {"int4": I8, "uint4": U8}.get(tensor["type"]) or dtype_named(tensor["type"])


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
        return np.full(shape, _zero_point(tensor), dtype.numpy)
    if not data.size and not tensor["sparsity"]:
        return np.zeros(shape, dtype.numpy) if 0 in shape else None
    if tensor["type"] in ("int4", "uint4"):
        values = unpack_nibbles(data, math.prod(shape), signed=dtype == I8)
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


def _zero_point(tensor: Table) -> int:
    zero_points = tensor["quantization"]["zero_point"] if is_quantized(tensor) else None
    return 0 if zero_points is None else int(zero_points[0])


def is_quantized(tensor: Table) -> bool:
    parameters = tensor["quantization"]
    has_scales = parameters and (
        parameters["details"] or (parameters["scale"] is not None and parameters["scale"].size)
    )
    return bool(has_scales) and dtype_of(tensor).is_integer


def dequantized(array: Array, tensor: Table, tensors: Sequence[Table], buffers: Sequence[Array]) -> Array:
    parameters = tensor["quantization"]
    if parameters["details"]:
        _, blocks = parameters["details"]
        scales = contents(tensors[blocks["scales"]], buffers)
        if scales is None or blocks["zero_points"] >= 0:
            raise UnsupportedError(
                f"the tensor {tensor['name']} has blocks with zero points, which tfkiln cannot read."
            )
        in_blocks = array.reshape(-1, blocks["block_size"]) * scales.reshape(-1, 1).astype(np.float32)
        return np.asarray(in_blocks.reshape(array.shape))
    axis = parameters["quantized_dimension"] if array.ndim > 1 else 0
    along = [-1 if at == axis else 1 for at in range(array.ndim)]
    zero_points = 0 if parameters["zero_point"] is None else parameters["zero_point"].astype(np.float32).reshape(along)
    return np.asarray((array.astype(np.float32) - zero_points) * parameters["scale"].reshape(along))


def _grid(emit: Emitter, tensor: Table) -> tuple[Value, Value]:
    (scale,) = tensor["quantization"]["scale"]
    return emit.constant(scale, F32), emit.constant(_zero_point(tensor), F32)


def to_real(emit: Emitter, levels: Value, tensor: Table) -> Value:
    (scale, zero_point), real = _grid(emit, tensor), TensorType(F32)
    return emit.value("Mul", [emit.value("Sub", [emit.value("Cast", [levels], real), zero_point], real), scale], real)


def to_levels(emit: Emitter, x: Value, tensor: Table) -> Value:
    (scale, zero_point), real, dtype = _grid(emit, tensor), TensorType(F32), dtype_of(tensor)
    steps = emit.value("Rint", [emit.value("RealDiv", [x, scale], real)], real)
    levels = emit.value("AddV2", [steps, zero_point], real)
    limits = [emit.constant(limit, F32) for limit in (dtype.lowest, dtype.highest)]
    return emit.value("Cast", [emit.value("ClipByValue", [levels, *limits], real)], TensorType(dtype))
