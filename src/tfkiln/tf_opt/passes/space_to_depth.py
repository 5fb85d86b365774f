"""A strided first convolution becomes an unstrided one on an input whose blocks the host has moved into channels."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfkiln.ir import Module, Op, TensorType, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import I64
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.passes.replicas import replica_slots
from tfkiln.tf_opt.passes.devices import replicate_of, set_operand

_MOST_CHANNELS = 8
"""With more, a TPU's matrix unit is busy enough as it is."""
_BLOCKS_TO_CHANNELS = (0, 2, 1, 3, 4, 5)


@dataclass(frozen=True)
class _Axis:
    """A spatial axis. The kernel gets `front` zeros, so that the padding before the image is whole blocks."""

    block: int
    size: int
    low: int
    high: int
    kernel: int

    @property
    def front(self) -> int:
        return -self.low % self.block

    @property
    def taps(self) -> int:
        return -(-(self.front + self.kernel) // self.block)

    @property
    def kernel_padding(self) -> tuple[int, int]:
        return self.front, self.taps * self.block - self.front - self.kernel

    @property
    def padding(self) -> tuple[int, int]:
        outputs = (self.low + self.size + self.high - self.kernel) // self.block + 1
        low = (self.low + self.front) // self.block
        return low, outputs + self.taps - 1 - low - self.size // self.block


def move_space_to_depth(module: Module) -> None:
    mentions = Counter(name for op in module.walk() for name in functions_named(op))
    for cluster in [op for op in module.walk() if op.name == "tf_device.cluster_func"]:
        name = cluster.attrs["func"].name
        if mentions[name] == 1 and name in module.functions:
            for argument in module.functions[name].arguments:
                _transform(cluster, argument)


def _transform(cluster: Op, argument: Value) -> None:
    chain, pad = [argument], None
    while (user := chain[-1].sole_user) and (user.name == "tf.Cast" or (user.name == "tf.Pad" and not pad)):
        pad = user if user.name == "tf.Pad" else pad
        chain.append(user.result)
    convolutions = list(chain[-1].users)
    geometries = {_geometry(op, argument, chain[-1], pad) for op in convolutions}
    axes = geometries.pop() if len(geometries) == 1 else None
    if axes is None or any(axis.size % axis.block or min(axis.padding) < 0 for axis in axes):
        return
    if pad is None and any(axis.padding != (0, 0) for axis in axes):
        return
    block = axes[0].block
    batch, height, width, channels = _static_shape(argument)
    shape = (batch, height // block, width // block, channels * block * block)
    _rearrange_on_host(cluster, argument.index, TensorType(argument.type.dtype, shape), block)
    for value in chain:
        if pad and value is pad.result:
            padding = [(0, 0), *(axis.padding for axis in axes), (0, 0)]
            set_operand(pad, 1, Emitter.ahead_of(pad).constant(padding))
            shape = tuple(size + sum(pair) for size, pair in zip(shape, padding, strict=True))
        value.type = TensorType(value.type.dtype, shape)
    for op in convolutions:
        op.attrs["strides"] = (1, 1, 1, 1)
        (_rearrange_kernel if op.name == "tf.Conv2D" else _restore_gradient)(op, *axes)


def _static_shape(value: Value) -> Any:
    return value.type.dims if value.type.is_static else ()


def _geometry(op: Op, image: Value, padded: Value, pad: Op | None) -> tuple[_Axis, _Axis] | None:
    """None unless `op` is a plain convolution of `padded`, or its kernel's gradient, with square strides."""
    if op.name not in ("tf.Conv2D", "tf.Conv2DBackpropFilter") or padded in op.operands[1:]:
        return None
    attrs = vocabulary.attributes(op)
    shape, kernel = _static_shape(image), _static_shape(op.operands[1] if op.name == "tf.Conv2D" else op.result)
    padding = pad.operands[1].constant if pad else np.zeros((4, 2), int)
    block = attrs["strides"][1]
    if (attrs["padding"], attrs["data_format"], tuple(attrs["dilations"])) != ("VALID", "NHWC", (1, 1, 1, 1)):
        return None
    if block == 1 or tuple(attrs["strides"]) != (1, block, block, 1) or len(shape) != 4 or len(kernel) != 4:
        return None
    if padding is None or padding[[0, 3]].any() or shape[3] != kernel[2] or shape[3] > _MOST_CHANNELS:
        return None
    sides = zip(shape[1:3], padding[1:3].tolist(), kernel[:2], strict=True)
    rows, columns = (_Axis(block, size, low, high, taps) for size, (low, high), taps in sides)
    return rows, columns


def _rearrange_on_host(cluster: Op, position: int, type: TensorType, block: int) -> None:
    value, user, slots = cluster.operands[position], cluster, range(position, position + 1)
    if (replicate := replicate_of(value)) and value.users == {cluster: 1}:
        value.type, user, slots = type, replicate, replica_slots(replicate, value)
    for slot in slots:
        source = user.operands[slot]
        emit = Emitter.behind(source.op) if source.op else Emitter.ahead_of(user)
        set_operand(user, slot, emit.value("SpaceToDepth", [source], type, block_size=block, data_format="NHWC"))


def _reshape(emit: Emitter, x: Value, *shape: int) -> Value:
    return emit.value("Reshape", [x, emit.constant(shape, I64)], TensorType(x.type.dtype, shape))


def _swap_blocks(emit: Emitter, x: Value) -> Value:
    shape = tuple(x.type.shape[axis] for axis in _BLOCKS_TO_CHANNELS)
    return emit.value("Transpose", [x, emit.constant(_BLOCKS_TO_CHANNELS)], TensorType(x.type.dtype, shape))


def _rearrange_kernel(conv: Op, rows: _Axis, columns: _Axis) -> None:
    emit, kernel, block = Emitter.ahead_of(conv), conv.operands[1], rows.block
    channels, outputs = _static_shape(kernel)[2:]
    padding = emit.constant([rows.kernel_padding, columns.kernel_padding, (0, 0), (0, 0)])
    type = TensorType(kernel.type.dtype, (rows.taps * block, columns.taps * block, channels, outputs))
    padded = emit.value("Pad", [kernel, padding], type)
    blocks = _swap_blocks(emit, _reshape(emit, padded, rows.taps, block, columns.taps, block, channels, outputs))
    set_operand(conv, 1, _reshape(emit, blocks, rows.taps, columns.taps, block * block * channels, outputs))


def _restore_gradient(op: Op, rows: _Axis, columns: _Axis) -> None:
    """Compute the gradient of the rearranged kernel, and undo the rearrangement."""
    emit, original, block = Emitter.ahead_of(op), op.result.type, rows.block
    channels, outputs = _static_shape(op.result)[2:]
    shape = (rows.taps, columns.taps, block * block * channels, outputs)
    operands = [op.operands[0], emit.constant(shape), op.operands[2]]
    gradient = emit.value(op.name, operands, TensorType(original.dtype, shape), **op.attrs)
    blocks = _swap_blocks(emit, _reshape(emit, gradient, rows.taps, columns.taps, block, block, channels, outputs))
    padded = _reshape(emit, blocks, rows.taps * block, columns.taps * block, channels, outputs)
    size = emit.constant(original.shape)
    op.replace([emit.value("Slice", [padded, emit.constant([rows.front, columns.front, 0, 0], I64), size], original)])
