"""The real numbers that a quantised tensor's levels stand for, and the way back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfkiln.core import quantized
from tfkiln.core.quantized import NarrowWeights
from tfkiln.errors import UnsupportedError
from tfkiln.formats.flatbuffer import Table
from tfkiln.importers.tflite import tensors
from tfkiln.importers.tflite.spelling import Spelling
from tfkiln.ir import OPEN, Array, DType, Shape, TensorType, Value
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, F32, I8, U8
from tfkiln.tf.emitter import Emitter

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

    @property
    def uniform(self) -> quantized.Grid | None:
        """The same grid as core has it, if it has one scale for the whole tensor and up to 16 bits."""
        if self.scales.ndim or self.dtype not in quantized.LEVEL_TYPES or not 0 < self.scales < np.inf:
            return None
        return quantized.Grid(float(self.scales), int(self.zero_points), self.dtype)

    def reals(self, levels: Array) -> Array:
        rows = levels.reshape(-1, self.block) if self.block else levels
        return np.asarray((rows.astype(np.float32) - self.zero_points) * self.scales).reshape(levels.shape)

    def narrow(self, levels: Array, bits: int) -> NarrowWeights | None:
        """None if core has no narrow form for weights on this grid."""
        zero_point, scales = int(self.zero_points.flat[0]), self.scales
        is_usual = self.dtype == U8 and self.uniform is not None if zero_point else self.dtype in (I8, U8)
        if not is_usual or np.any(self.zero_points != zero_point) or not np.all((scales > 0) & (scales < np.inf)):
            return None
        if self.block and (levels.shape[-1] % self.block or scales.size * self.block != levels.size):
            return None
        shape = (*levels.shape[:-1], -1) if self.block else (1,) * (levels.ndim - scales.ndim) + scales.shape
        scales = scales.reshape(shape)
        fits = all(size % count == 0 for size, count in zip(levels.shape, scales.shape, strict=True))
        return NarrowWeights(levels, scales, bits, zero_point) if fits else None

    def to_real(self, emit: Emitter, levels: Value, folds: bool = True) -> Value:
        """Unless it `folds`, a constant stays on its grid too."""
        tf, uniform = Spelling(emit, [TensorType(F32)]), self.uniform
        if levels.constant is not None and (folds or not uniform):
            return emit.constant(self.reals(levels.constant), F32)
        if uniform:
            return tf("_LiteRtDequantize", levels, scale=uniform.scale, zero_point=uniform.zero_point)
        return tf("Mul", tf("Sub", tf("Cast", levels), self.zero_points), self.scales)

    def to_levels(self, emit: Emitter, x: Value, rounding: str, **how: float) -> Value:
        """`rounding` is one of those of `core.quantise`."""
        tf = Spelling(emit, [TensorType(F32)])
        if uniform := self.uniform:
            attrs: dict[str, Any] = vars(uniform) | how
            return tf("_LiteRtQuantize", x, to=self.dtype, rounding=rounding, **attrs)
        steps = tf("RealDiv", x, self.scales)
        levels = tf("AddV2", tf("Rint", steps) if rounding == "even" else round_away(tf, steps), self.zero_points)
        return tf("Cast", tf("ClipByValue", levels, float(self.dtype.lowest), float(self.dtype.highest)), to=self.dtype)


def widened(emit: Emitter, weights: NarrowWeights) -> Value:
    arrays = [array for array in (weights.values, weights.scales) if array is not None]
    tf = Spelling(emit, [TensorType(F32)])
    return tf(
        "_LiteRtWeights", *arrays, bits=weights.bits, zero_point=weights.zero_point, keeps_inputs=weights.keeps_inputs
    )


def rounding_of(kind: str, shape: Shape) -> str:
    """LiteRT rounds a tie away from zero. Where ties are rare, as after a long sum, rounding to even is as good."""
    if kind != "quantize":
        return "away" if kind in _MEETING_TIES else "even"
    size = product(dim for dim in shape if isinstance(dim, int))
    return "in_vectors" if size % _LANES and OPEN not in shape else "even"


def round_away(tf: Spelling, x: Value) -> Value:
    magnitude = tf("Floor", tf("AddV2", tf("Abs", x), _NEARLY_HALF))
    return tf("SelectV2", tf("Less", x, 0.0, to=BOOL), tf("Neg", magnitude), magnitude)
