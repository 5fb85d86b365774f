"""Keeps narrow weights narrow through layout ops, and drops roundings that change nothing."""

from dataclasses import replace

import numpy as np

from tfkiln.core import Builder, Tensor
from tfkiln.core.quantized import Grid, NarrowWeights, grid_of
from tfkiln.ir import Op
from tfkiln.rewrite.rules import Rules

rules = Rules()


@rules.on("transpose")
def transpose_weights(b: Builder, op: Op) -> Tensor | None:
    """transpose(widen_weights(w)) -> widen_weights(transpose(w))"""
    if (weights := NarrowWeights.of(op.operands[0])) is None:
        return None
    scales = None if weights.scales is None else weights.scales.transpose(op.attrs["axes"])
    return replace(weights, values=weights.values.transpose(op.attrs["axes"]), scales=scales).emit(b)


@rules.on("reshape")
def reshape_weights(b: Builder, op: Op) -> Tensor | None:
    """reshape(widen_weights(w)) -> widen_weights(reshape(w)), where only axes of size 1 come or go"""
    weights, shape = NarrowWeights.of(op.operands[0]), op.attrs["shape"]
    if weights is None or [size for size in shape if size != 1] != list(weights.values.squeeze().shape):
        return None
    scales = weights.scales
    if scales is not None:
        counts = (count for count, size in zip(scales.shape, weights.values.shape, strict=True) if size != 1)
        scales = scales.reshape([1 if size == 1 else next(counts) for size in shape])
    return replace(weights, values=weights.values.reshape(shape), scales=scales).emit(b)


@rules.on("concat")
def stack_weights(b: Builder, op: Op) -> Tensor | None:
    """concat(widen_weights(w), widen_weights(v)) -> widen_weights(concat(w, v)), with a scale for each row"""
    parts = [part for value in op.operands if (part := NarrowWeights.of(value))]
    forms = {(part.values.dtype, part.bits, part.zero_point, part.keeps_inputs) for part in parts}
    if op.attrs["axis"] != 0 or len(parts) < len(op.operands) or len(forms) > 1:
        return None
    scaled = [(part.values, part.scales) for part in parts if part.scales is not None]
    if any(scales.size != len(scales) for _, scales in scaled) or parts[0].values.dtype == np.uint8:
        return None
    rows = [scales.repeat(len(values) // len(scales), 0) for values, scales in scaled]
    values = np.concatenate([part.values for part in parts])
    return replace(parts[0], values=values, scales=np.concatenate(rows) if rows else None).emit(b)


@rules.on("quantise")
def saturate_instead(b: Builder, op: Op) -> Tensor | None:
    """quantise(clamp(x)) -> quantise(x), where the grid ends within the clamp"""
    limits, grid = op.operands[0].producer("core.clamp"), Grid.of(op)
    if limits is None or limits.attrs["low"] > grid.limits[0] or limits.attrs["high"] < grid.limits[1]:
        return None
    return b.emit("quantise", b.wrap(limits.operands[0]), **op.attrs)


@rules.on("quantise")
def keep_levels(b: Builder, op: Op) -> Tensor | None:
    """quantise(dequantise(q)) -> q, on one grid"""
    source = op.operands[0].op
    return b.wrap(source.operands[0]) if source and grid_of(op.operands[0]) == Grid.of(op) else None


@rules.on("quantise")
def round_constant(b: Builder, op: Op) -> Tensor | None:
    """quantise(constant) -> constant"""
    (x,), grid = b.operands(op), Grid.of(op)
    if "rounding" in op.attrs:
        return None
    if x.constant is not None:
        return b.constant(grid.levels(x.constant))
    return None if x.splat is None else b.full(x.shape, b.constant(grid.levels(np.asarray(x.splat, np.float32))))
