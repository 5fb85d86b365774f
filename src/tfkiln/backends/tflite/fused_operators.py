"""Rewrites on `tfl.*` that give a kernel the work of the ops around it."""

import numpy as np

from tfkiln.analysis import regrouping
from tfkiln.backends.tflite.vocabulary import tfl
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op, Value
from tfkiln.ir.dtypes import F32
from tfkiln.rewrite.rules import Rules

rules = Rules()

BIAS_OPERAND = {
    "tfl.fully_connected": 2,
    "tfl.conv_2d": 2,
    "tfl.depthwise_conv_2d": 2,
    "tfl.conv_3d": 2,
    "tfl.transpose_conv": 3,
}
_ACTIVATED = (*BIAS_OPERAND, "tfl.add", "tfl.sub", "tfl.mul", "tfl.div")


def _unshared_source(value: Value, *names: str) -> Op | None:
    """The op with one of these names and no activation yet that gives `value`, reshaped or not, and to no one else."""
    while sum(value.users.values()) == 1:
        if op := value.producer(*names):
            return op if op.attrs["fused_activation_function"] == "NONE" else None
        if not (reshape := value.producer("core.reshape")):
            break
        value = reshape.operands[0]
    return None


def _with_constant(b: Builder, op: Op) -> tuple[Tensor, Tensor] | None:
    """The operands of a commutative op on floats, if one is a constant that leaves the other's shape. It comes last."""
    x, y = sorted(b.operands(op), key=lambda operand: operand.constant is not None)
    return (
        (x, y)
        if x.dtype == F32 and y.constant is not None and x.type.dims is not None and x.type == op.result.type
        else None
    )


@rules.on("tfl.add")
def fuse_bias(b: Builder, op: Op) -> Tensor | None:
    """fully_connected(x, w) + c -> fully_connected(x, w, c)"""
    operands = _with_constant(b, op)
    if operands is None or op.attrs["fused_activation_function"] != "NONE":
        return None
    x, addend = operands
    layer = _unshared_source(x.value, *BIAS_OPERAND)
    if layer is None or addend.constant is None or x.shape[-1:] != layer.result.type.shape[-1:]:
        return None
    channels, bias = x.shape[-1], layer.operands[BIAS_OPERAND[layer.name]]
    old = 0 if bias.producer("tfl.no_value") else bias.constant
    if old is None or not isinstance(channels, int) or any(size != 1 for size in addend.shape[:-1]):
        return None
    # XNNPACK starts each sum from its bias.
    if not regrouping.may_move_terms(layer.operands[1], op.result, np.asarray(old), addend.constant):
        return None
    total = np.zeros(channels, np.float32) + old + addend.constant.ravel()
    layer.replace_operand(bias, Builder(b.function, before=layer).emit("constant", value=total).value)
    return x


@rules.on("tfl.relu", "tfl.relu6", "tfl.relu_n1_to_1")
def fuse_activation(b: Builder, op: Op) -> Tensor | None:
    """relu(conv_2d(x, w, c)) -> conv_2d(x, w, c) {RELU}"""
    if layer := _unshared_source(op.operands[0], *_ACTIVATED):
        layer.attrs["fused_activation_function"] = op.kind.upper()
        return b.wrap(op.operands[0])
    return None


@rules.on("tfl.mul")
def name_square(b: Builder, op: Op) -> Tensor | None:
    """x * x -> square(x)"""
    x, y = b.operands(op)
    plain = x.value is y.value and x.dtype == F32 and op.attrs["fused_activation_function"] == "NONE"
    return tfl("square", x.type, x) if plain and not x.value.producer("tfl.dequantize") else None


@rules.on("tfl.batch_matmul")
def leave_broadcast_implicit(b: Builder, op: Op) -> Tensor | None:
    """batch_matmul(x, broadcast_to(y)) -> batch_matmul(x, y), where x has the whole batch"""
    for index, operand in enumerate(op.operands):
        spread, other = operand.producer("tfl.broadcast_to"), op.operands[1 - index]
        whole = other.type.shape[:-2] == op.result.type.shape[:-2]
        if spread and whole and spread.operands[0].type.shape[-2:] == operand.type.shape[-2:]:
            operands = b.operands(op)
            operands[index] = b.wrap(spread.operands[0])
            return tfl("batch_matmul", op.result.type, *operands, **op.attrs)
    return None


@rules.on("tfl.square")
def name_squared_difference(b: Builder, op: Op) -> Tensor | None:
    """square(x - y) -> squared_difference(x, y), for levels"""
    difference = _unshared_source(op.operands[0], "tfl.sub")
    if difference is None or not all(x.producer("tfl.dequantize") for x in difference.operands):
        return None
    return (
        tfl("squared_difference", op.result.type, *b.operands(difference))
        if difference.result.type == op.result.type
        else None
    )


@rules.on("tfl.softmax")
def fuse_temperature(b: Builder, op: Op) -> Tensor | None:
    """softmax(x * c) -> softmax(x) {beta}, for levels"""
    scaling = _unshared_source(op.operands[0], "tfl.mul")
    x, beta = (_with_constant(b, scaling) if scaling else None) or (None, None)
    if x is None or beta is None or not x.value.producer("tfl.dequantize") or x.type != op.result.type:
        return None
    return tfl("softmax", x.type, x, beta=float(beta.splat) * op.attrs["beta"]) if (beta.splat or 0) > 0 else None
