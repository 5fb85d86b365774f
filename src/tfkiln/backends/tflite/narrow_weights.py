"""Moves layout ops through narrow weights and rounding, so that lowering neither widens them nor loses a fusion."""

from dataclasses import replace

from tfkiln.core import Builder, Tensor, reshape
from tfkiln.core.quantized import Grid, NarrowWeights, quantize
from tfkiln.ir import Op
from tfkiln.rewrite.rules import Rules

rules = Rules()


@rules.on("transpose")
def transpose_weights(b: Builder, op: Op) -> Tensor | None:
    if (weights := NarrowWeights.of(op.operands[0])) is None:
        return None
    scales = None if weights.scales is None else weights.scales.transpose(op.attrs["axes"])
    return replace(weights, values=weights.values.transpose(op.attrs["axes"]), scales=scales).emit(b)


@rules.on("reshape")
def reshape_weights(b: Builder, op: Op) -> Tensor | None:
    """Only where axes of size 1 come or go."""
    weights, shape = NarrowWeights.of(op.operands[0]), op.attrs["shape"]
    if weights is None or [size for size in shape if size != 1] != list(weights.values.squeeze().shape):
        return None
    scales = weights.scales
    if scales is not None:
        counts = (count for count, size in zip(scales.shape, weights.values.shape, strict=True) if size != 1)
        scales = scales.reshape([1 if size == 1 else next(counts) for size in shape])
    return replace(weights, values=weights.values.reshape(shape), scales=scales).emit(b)


@rules.on("quantise")
def reshape_before_rounding(b: Builder, op: Op) -> Tensor | None:
    """quantise(reshape(dequantise(quantise(mean(x))))) -> quantise(reshape(mean(x))), so the mean can keep its axes"""
    value = op.operands[0]
    for name in ("core.reshape", "core.dequantise", "core.quantise"):
        step = value.producer(name)
        if step is None or not value.sole_user or (step.kind != "reshape" and Grid.of(step) != Grid.of(op)):
            return None
        value = step.operands[0]
    is_reduction = value.producer("core.mean", "core.reduce")
    return quantize(reshape(b.wrap(value), op.result.type.shape), Grid.of(op)) if is_reduction else None
