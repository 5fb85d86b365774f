"""The real numbers that a quantised tensor's levels stand for, and the way back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.formats.flatbuffer import Table
from tfkiln.importers.tflite import tensors
from tfkiln.importers.tflite.spelling import Spelling
from tfkiln.ir import OPEN, Array, DType, Shape, TensorType, Value
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, F32, I32
from tfkiln.tf.emitter import Emitter

Rounding: TypeAlias = Callable[[Spelling, Value], Value]

_LANES = 8
_MEETING_TIES = (
    "add",
    "sub",
    "mul",
    "div",
    "mean",
    "sum",
    "concatenation",
    "relu",
    "relu6",
    "leaky_relu",
    "prelu",
    "abs",
)
_NEARLY_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
"""Adding a half itself would carry the float just below it up to 1."""


@dataclass(frozen=True)
class Grid:
    """A level q stands for (q - zero_points) * scales. Both broadcast against the tensor, or its rows of `block`."""

    dtype: DType
    scales: Array
    zero_points: Array
    block: int = 0

    @staticmethod
    def of(tensor: Table, others: Sequence[Table], buffers: Sequence[Array]) -> Grid | None:
        """None if it is not quantised, which old files say by a scale of 0."""
        parameters, dtype = tensor["quantization"], tensors.dtype_of(tensor)
        if not parameters or not dtype.is_integer:
            return None
        if parameters["details"]:
            return Grid._in_blocks(tensor, others, buffers)
        scales, rank = np.array(tensors.listed(parameters["scale"]), np.float32), len(tensors.listed(tensor["shape"]))
        if not scales.any():
            return None
        zero_points = np.resize(np.array(tensors.listed(parameters["zero_point"]) or 0, np.float32), scales.shape)
        axes_after = rank - 1 - parameters["quantized_dimension"] if rank > 1 else 0
        shape = () if scales.size == 1 else (-1, *[1] * axes_after)
        return Grid(dtype, scales.reshape(shape), zero_points.reshape(shape))

    @staticmethod
    def _in_blocks(tensor: Table, others: Sequence[Table], buffers: Sequence[Array]) -> Grid:
        form, details = tensor["quantization"]["details"]
        if form != "BlockwiseQuantization" or math.prod(tensors.listed(details["block_shape"])[:-1]) != 1:
            raise UnsupportedError(
                f"the tensor {tensor['name']} is quantised in a way that tfkiln cannot read.",
                "Convert the model with a scale for each tensor, channel or run of a row.",
            )
        scales, zero_points = (
            np.zeros(1) if at < 0 else tensors.contents(others[at], buffers)
            for at in (details["scales"], details["zero_points"])
        )
        if scales is None or zero_points is None:
            raise ValueError("the scales of a tensor's blocks are not constant")
        scales, zero_points = (array.astype(np.float32).reshape(-1, 1) for array in (scales, zero_points))
        block = details["block_size"] or int(details["block_shape"][-1])
        return Grid(tensors.dtype_of(tensor), scales, zero_points, block)

    def reals(self, levels: Array) -> Array:
        rows = levels.reshape(-1, self.block) if self.block else levels
        return np.asarray((rows.astype(np.float32) - self.zero_points) * self.scales).reshape(levels.shape)

    def to_real(self, emit: Emitter, levels: Value) -> Value:
        if levels.constant is not None:
            return emit.constant(self.reals(levels.constant), F32)
        tf = Spelling(emit, [TensorType(F32)])
        return tf("Mul", tf("Sub", tf("Cast", levels), self.zero_points), self.scales)

    def to_levels(self, emit: Emitter, x: Value, rounding: Rounding) -> Value:
        tf = Spelling(emit, [TensorType(F32)])
        steps = tf("RealDiv", x, self.scales)
        levels = tf("AddV2", rounding(tf, steps), self.zero_points)
        return tf("Cast", tf("ClipByValue", levels, float(self.dtype.lowest), float(self.dtype.highest)), to=self.dtype)

    def moved_from(self, source: Grid, emit: Emitter, levels: Value) -> Value:
        """Levels of up to 16 bits from another grid, by a table of what LiteRT's fixed-point arithmetic gives."""
        tf, shift = Spelling(emit, [TensorType(I32)]), int(self.zero_points) - int(source.zero_points)
        if self.scales == source.scales:
            moved = tf("ClipByValue", tf("AddV2", tf("Cast", levels), shift), self.dtype.lowest, self.dtype.highest)
            return tf("Cast", moved, to=self.dtype)
        steps = np.arange(source.dtype.lowest, source.dtype.highest + 1, dtype=np.int64) - int(source.zero_points)
        table = _fixed_point_product(steps, float(source.scales) / float(self.scales)) + int(self.zero_points)
        table = table.clip(self.dtype.lowest, self.dtype.highest).astype(self.dtype.numpy)
        return tf("GatherV2", table, tf("Sub", tf("Cast", levels), source.dtype.lowest), 0, to=self.dtype)


def round_even(tf: Spelling, x: Value) -> Value:
    return tf("Rint", x)


def round_in_vectors(tf: Spelling, x: Value) -> Value:
    """QUANTIZE rounds ties to even in whole vectors, and away from zero in the few elements that are left over."""
    whole = tf.giving(I32)
    count = whole("Size", x)
    in_vectors = whole(
        "Less", whole("Range", 0, count, 1), whole("Sub", count, whole("FloorMod", count, _LANES)), to=BOOL
    )
    return tf("SelectV2", tf("Reshape", in_vectors, whole("Shape", x), to=BOOL), round_even(tf, x), round_away(tf, x))


def rounding_of(kind: str, shape: Shape) -> Rounding:
    """LiteRT rounds a tie away from zero. Where ties are rare, as after a long sum, rounding to even is as good."""
    if kind != "quantize":
        return round_away if kind in _MEETING_TIES else round_even
    size = product(dim for dim in shape if isinstance(dim, int))
    return round_in_vectors if size % _LANES and OPEN not in shape else round_even


def round_away(tf: Spelling, x: Value) -> Value:
    magnitude = tf("Floor", tf("AddV2", tf("Abs", x), _NEARLY_HALF))
    return tf("SelectV2", tf("Less", x, 0.0, to=BOOL), tf("Neg", magnitude), magnitude)


def _fixed_point_product(x: Array, factor: float) -> Array:
    """By a 31-bit fraction, rounding ties up, and then by a power of two, rounding them away from zero."""
    fraction, exponent = math.frexp(factor)
    high = ((x << min(max(exponent, 0), 15)) * round(fraction * 2**31) + 2**30) >> 31
    return np.asarray(np.sign(high) * np.floor(np.abs(high) * 2.0 ** min(exponent, 0) + 0.5))
