"""Narrow weights of layers that compute in float."""

import numpy as np

from tfkiln.backends.tflite.fused_operators import BIAS_OPERAND
from tfkiln.backends.tflite.grids import constant, quantized
from tfkiln.backends.tflite.vocabulary import UNFUSED, no_value, tfl
from tfkiln.core import Builder
from tfkiln.core.quantized import NarrowWeights
from tfkiln.ir import Op, Value
from tfkiln.ir.dtypes import I4, I8, dtype_of


def is_per_channel(weights: NarrowWeights, axis: int) -> bool:
    scales = weights.scales
    return scales is not None and scales.size == scales.shape[axis] and scales.size in (1, weights.values.shape[axis])


def stored(b: Builder, weights: NarrowWeights, bits: int) -> Value:
    assert weights.scales is not None
    dtype = I4 if bits == 4 else dtype_of(weights.values)
    return constant(b, weights.values, quantized(dtype, weights.scales, weights.zero_point))


def widen(b: Builder, op: Op) -> None:
    """FULLY_CONNECTED reads narrow weights itself. For other ops, XNNPACK runs a DEQUANTIZE of a constant only once."""
    weights = NarrowWeights.of(op.result)
    assert weights is not None
    if weights.scales is None:
        for user in list(op.result.users):
            if user.name in BIAS_OPERAND and user.operands[1] is op.result:
                _match_bias_to_half_weights(Builder(b.function, before=user), user, weights)
        return op.replace([tfl("dequantize", op.result.type, b.wrap(op.operands[0])).value])
    for user in list(op.result.users):
        if user.name == "tfl.fully_connected" and user.operands[1] is op.result and _suits_hybrid_kernel(weights):
            _make_hybrid(b, user, weights)
    if any(is_per_channel(weights, axis) for axis in range(weights.values.ndim)):
        return op.replace([tfl("dequantize", op.result.type, b.wrap(stored(b, weights, weights.bits))).value])
    if op.result.users:
        op.replace([b.emit("constant", value=weights.widened()).value])
    return None


def _match_bias_to_half_weights(b: Builder, layer: Op, weights: NarrowWeights) -> None:
    """LiteRT 1.2 reads the bias of a layer with float16 weights as float16, whatever it is."""
    bias = layer.operands[BIAS_OPERAND[layer.name]]
    if bias.constant is not None and np.abs(bias.constant).max() <= np.finfo(np.float16).max:
        halves = b.emit("constant", value=bias.constant.astype(np.float16))
        layer.replace_operand(bias, tfl("dequantize", bias.type, halves).value)
    elif not bias.producer("tfl.no_value"):
        layer.replace_operand(layer.operands[1], b.emit("constant", value=weights.values.astype(np.float32)).value)


def _make_hybrid(b: Builder, layer: Op, weights: NarrowWeights) -> None:
    """For int8, a MUL applies the channels' scales: FULLY_CONNECTED takes several only from TensorFlow 2.17."""
    assert weights.scales is not None
    (x, _, bias), scales = layer.operands, weights.scales
    layer.attrs["asymmetric_quantize_inputs"] = True
    if weights.bits == 4 or scales.size == 1:
        return layer.set_operands([x, stored(b, weights, weights.bits), bias])
    layer.set_operands([x, constant(b, weights.values, quantized(I8, scales.max())), no_value(b).value])
    after, users = Builder(b.function, before=layer.next), list(layer.result.users)
    after.location = layer.location
    steps = [("mul", after.emit("constant", value=scales.ravel() / scales.max()))]
    steps += [] if bias.producer("tfl.no_value") else [("add", after.wrap(bias))]
    result, activation = after.wrap(layer.result), layer.attrs["fused_activation_function"]
    for kind, operand in steps:
        result = tfl(
            kind, result.type, result, operand, fused_activation_function=activation if kind == steps[-1][0] else "NONE"
        )
    layer.attrs |= UNFUSED
    for user in users:
        user.replace_operand(layer.result, result.value)
    return None


def _suits_hybrid_kernel(weights: NarrowWeights) -> bool:
    assert weights.scales is not None
    if weights.keeps_inputs or not weights.is_symmetric:
        return False
    (outputs, depth), (rows, blocks) = weights.values.shape, weights.scales.shape
    in_blocks = weights.bits == 4 and rows == outputs and depth // blocks % 32 == 0
    return in_blocks or (is_per_channel(weights, 0) and (weights.bits == 8 or depth % 2 == 0))
