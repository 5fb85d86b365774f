"""The `tfl` stage as MLIR text holds it, and the way from there to a file's tables."""

import re
from collections.abc import Iterator

import numpy as np

from tfkiln.backends.tensorflow.raiser import open_type
from tfkiln.backends.tflite.converter import to_tfl
from tfkiln.backends.tflite.grids import Quantized
from tfkiln.backends.tflite.serialise import serialise
from tfkiln.formats.flatbuffer import Table, with_defaults
from tfkiln.formats.flatbuffer_model import as_bytes
from tfkiln.formats.flatbuffer_tflite import SCHEMA
from tfkiln.ir import Array, Module, TensorType, Value
from tfkiln.ir.dtypes import opaque_dtype

_UNIFORM = re.compile(r"!quant\.uniform<i(?P<bits>\d+):f32(?::(?P<axis>\d+)|:\{(?P<blocks>[^}]*)\})?, (?P<grid>.*)>")
_SCALE = re.compile(r"([-+.e\d]+)(?::(-?\d+))?")


def tfl_stage(core_module: Module) -> Module:
    """The ops that a `.tflite` file would hold. Their types have no symbols: sizes are tensors by then."""
    module = to_tfl(core_module)
    module.variables = {}  # The initializer assigns them.
    for function in module.functions.values():
        function.attrs.pop("tfl.sizes", None)
        function.symbols_made = 0
    for op in module.walk():
        op.binds = ()
    for value in _values(module):
        value.type = _spelt(open_type(value.type))
    return module


def tables_of(module: Module) -> tuple[Table, list[Array]]:
    """What reading the `.tflite` file would give, for a module that was parsed from this stage's text."""
    for value in _values(module):
        value.type = _parsed(value.type)
    model, buffers = serialise(module, strip_debug_info=False)
    return with_defaults(SCHEMA, "Model", model), [np.empty(0, np.uint8), *map(as_bytes, buffers)]


def _values(module: Module) -> Iterator[Value]:
    for function in module.functions.values():
        yield from function.arguments
    for op in module.walk():
        yield from (*op.results, *(argument for block in op.blocks for argument in block.arguments))


def _spelt(type: TensorType) -> TensorType:
    """With MLIR's quantised types: one scale, one for each index along an axis, or one for each block."""
    if not isinstance(dtype := type.dtype, Quantized):
        return type

    def grid(scales: Array) -> str:
        return f"{{{', '.join(map(grid, scales))}}}" if scales.ndim else f"{scales:.8e}:{dtype.zero_point}"

    axes, scales = dtype.varying_axes, dtype.scales.squeeze()
    blocks = ", ".join(f"{axis}:{type.shape[axis] // dtype.scales.shape[axis]}" for axis in axes)
    along = "" if not axes else f":{axes[0]}" if scales.shape == (type.shape[axes[0]],) else f":{{{blocks}}}"
    return TensorType(opaque_dtype(f"!quant.uniform<i{dtype.bits}:f32{along}, {grid(scales)}>"), type.dims)


def _parsed(type: TensorType) -> TensorType:
    if not (match := _UNIFORM.fullmatch(type.dtype.mlir)):
        return type
    blocks = {int(axis): int(size) for axis, size in re.findall(r"(\d+):(\d+)", match["blocks"] or "")}
    blocks |= {int(match["axis"]): 1} if match["axis"] else {}
    shape = [size // blocks[axis] if axis in blocks else 1 for axis, size in enumerate(type.shape)] if blocks else []
    scales, zero_points = zip(*_SCALE.findall(match["grid"]), strict=True)
    bits, grid = int(match["bits"]), np.array(scales, np.float32).reshape(np.array(shape, int))
    dtype = Quantized(f"int{bits}", "int", bits, match[0], scales=grid, zero_point=int(zero_points[0] or 0))
    return TensorType(dtype, type.dims)
