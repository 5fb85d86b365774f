"""Arithmetic on a model's tensors: `tf.*` functions and operators in Keras 2, and `keras.ops` in Keras 3.

A function's first argument is saved by position and Keras 2 saves the others by name, so those are named as in
TensorFlow. Keras 3 saves tensors by position, and the rest as options.
"""

import math
import string
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras import activations, ops
from tfkiln.importers.keras.definitions import Call, defines
from tfkiln.importers.keras.graph import Operand, Tensor, op, op_results
from tfkiln.importers.keras.nests import leaves
from tfkiln.importers.keras.ops import Ints
from tfkiln.ir.dtypes import BOOL, F32, I32, dtype_named

# TensorFlow's op, then the functions in `tf.math` and the classes in `keras.ops` that are just that op.
_OF_FLOATS = {
    "Acos": "acos Arccos", "Acosh": "acosh Arccosh", "Asin": "asin Arcsin", "Asinh": "asinh Arcsinh",
    "Atan": "atan Arctan", "Atanh": "atanh Arctanh", "Ceil": "ceil Ceil", "Cos": "cos Cos", "Cosh": "cosh Cosh",
    "Erf": "erf Erf", "Erfc": "erfc Erfc", "Erfinv": "erfinv Erfinv", "Exp": "exp Exp", "Expm1": "expm1 Expm1",
    "Floor": "floor Floor", "IsFinite": "is_finite Isfinite", "IsInf": "is_inf Isinf", "IsNan": "is_nan Isnan",
    "Lgamma": "lgamma Lgamma", "Log": "log Log", "Log1p": "log1p Log1p", "Reciprocal": "reciprocal Reciprocal",
    "Rsqrt": "rsqrt Rsqrt", "Sigmoid": "sigmoid Sigmoid", "Sin": "sin Sin", "Sinh": "sinh Sinh", "Sqrt": "sqrt Sqrt",
    "Softplus": "softplus Softplus", "Tan": "tan Tan", "Tanh": "tanh Tanh",
}  # fmt: skip
_UNARY = {
    "Abs": "abs Abs Absolute", "LogicalNot": "logical_not LogicalNot", "Neg": "negative Negative", "Sign": "sign Sign",
    "Square": "square Square",
}  # fmt: skip
_BINARY = {
    "AddV2": "add Add", "Sub": "subtract Subtract", "Mul": "multiply Multiply", "Pow": "pow Power",
    "RealDiv": "truediv divide Divide TrueDivide", "DivNoNan": "divide_no_nan DivideNoNan", "Atan2": "atan2 Arctan2",
    "FloorDiv": "floordiv FloorDivide", "FloorMod": "floormod Mod", "Maximum": "maximum Maximum",
    "Minimum": "minimum Minimum", "SquaredDifference": "squared_difference", "Equal": "equal Equal",
    "NotEqual": "not_equal NotEqual", "Less": "less Less", "LessEqual": "less_equal LessEqual",
    "Greater": "greater Greater", "GreaterEqual": "greater_equal GreaterEqual", "LogicalAnd": "logical_and LogicalAnd",
    "LogicalOr": "logical_or LogicalOr",
}  # fmt: skip
_REDUCTIONS = {
    "Sum": "reduce_sum Sum", "Mean": "reduce_mean Mean", "Max": "reduce_max Max Amax", "Min": "reduce_min Min Amin",
    "Prod": "reduce_prod Prod", "All": "reduce_all All", "Any": "reduce_any Any",
}  # fmt: skip


def _by_kind(table: dict[str, str]) -> dict[str, str]:
    pairs = [(name, kind) for kind, names in table.items() for name in names.split()]
    return {f"ops.{name}" if name[0].isupper() else f"tf.math.{name}": kind for name, kind in pairs}


_OPS = _by_kind(_OF_FLOATS) | _by_kind(_UNARY) | _by_kind(_BINARY) | _by_kind(_REDUCTIONS)
_OPERATORS = {"tf.__operators__.add": "AddV2", "tf.__operators__.eq": "Equal", "tf.__operators__.ne": "NotEqual"}
_OPS |= _OPERATORS | {"tf.compat.v1.floor_div": "FloorDiv"}


def _floats(x: Tensor) -> Tensor:
    return x if x.dtype.is_float or x.dtype.is_complex else x.astype(F32)


def promoted(call: Call, *operands: Operand) -> list[Tensor]:
    """As tensors of one dtype."""
    dtype = ops.common_dtype(*operands)
    return [call.graph.constant(x, dtype).astype(dtype) for x in operands]


@defines(*_by_kind(_OF_FLOATS), *_by_kind(_UNARY))
def unary(call: Call, x: Tensor) -> Tensor:
    kind = _OPS[call.layer.kind]
    if kind == "Abs" and x.dtype.is_complex:
        return op("ComplexAbs", x, Tout=dtype_named(f"float{x.dtype.bits // 2}"))
    return op(kind, x.astype(BOOL) if kind == "LogicalNot" else _floats(x) if kind in _OF_FLOATS else x)


@defines(*_by_kind(_BINARY), "tf.__operators__.add", "tf.compat.v1.floor_div")
def binary(call: Call, x: Operand, y: Operand) -> Tensor:
    kind = _OPS[call.layer.kind]
    operands = promoted(call, x, y)
    if kind.startswith("Logical"):
        operands = [operand.astype(BOOL) for operand in operands]
    elif kind in ("RealDiv", "DivNoNan", "Atan2") and not operands[0].dtype.is_float:
        is_wide = not call.is_keras_3 and operands[0].dtype.bits > 16
        operands = [operand.astype(dtype_named("float64") if is_wide else F32) for operand in operands]
    return op(kind, *operands)


@defines("tf.__operators__.eq", "tf.__operators__.ne")
def comparison(call: Call, x: Operand, other: Operand | None = None) -> Tensor:
    if other is None:
        raise UnsupportedError("Keras 2 did not save what `==` compares with.", "Build the model with tf.equal.")
    return binary(call, x, other)


@defines("tf.einsum")
def lost_einsum(call: Call, equation: str) -> Tensor:
    raise UnsupportedError("Keras 2 did not save the operands of tf.einsum.", "Export the model as a SavedModel.")


@defines("tf.math.add_n")
def add_n(call: Call, xs: list[Tensor]) -> Tensor:
    return reduce(Tensor.__add__, xs)


@defines("ops.Log2", "ops.Log10")
def logarithm(call: Call, x: Tensor) -> Tensor:
    return op("Log", _floats(x)) / math.log(int(call.layer.kind.removeprefix("ops.Log")))


@defines("tf.math.round", "ops.Round")
def rounded(call: Call, x: Tensor, decimals: Literal[0] = 0) -> Tensor:
    return op("Round", x)


@defines("tf.clip_by_value")
def clip_by_value(call: Call, x: Tensor, clip_value_min: Operand, clip_value_max: Operand) -> Tensor:
    return ops.clip(x, clip_value_min, clip_value_max)


@defines("ops.Clip")
def clip(call: Call, x: Tensor, x_min: Operand, x_max: Operand) -> Tensor:
    return ops.clip(x, x_min, x_max)


@defines("tf.where", "ops.Where")
def where(call: Call, condition: Tensor, x: Operand, y: Operand) -> Tensor:
    is_typed = any(not isinstance(choice, int | float) for choice in (x, y))
    return ops.where(condition, *promoted(call, x if is_typed else call.graph.constant(x), y))


@defines("tf.cast", "ops.Cast", "ops.ConvertToTensor", "tf.convert_to_tensor", ignores=["dtype_hint"])
def cast(
    call: Call, x: Tensor, dtype: str | None = None, sparse: Literal[False] | None = None, ragged: None = None
) -> Tensor:
    return (x.astype(dtype_named(dtype)) if dtype else x).with_mask(None)


@defines("tf.identity", "ops.Copy", "tf.stop_gradient", "ops.StopGradient")
def identity(call: Call, x: Tensor) -> Tensor:
    return op("StopGradient" if "radient" in call.layer.kind else "Identity", x)


# Reductions


@defines(*_by_kind(_REDUCTIONS))
def reduction(
    call: Call, x: Tensor, axis: Ints | None = None, keepdims: bool = False, initial: None = None, dtype: None = None
) -> Tensor:
    kind = _OPS[call.layer.kind]
    if kind in ("All", "Any"):
        x = x.astype(BOOL)
    elif call.is_keras_3 and kind == "Mean":
        x = _floats(x)
    elif call.is_keras_3 and kind in ("Sum", "Prod") and not x.dtype.is_float and x.dtype.bits < 32:
        x = x.astype(dtype_named("uint32") if x.dtype.kind == "uint" else I32)
    return ops.reduced(kind, x, axis, keepdims)


@defines("tf.math.reduce_variance", "tf.math.reduce_std", "ops.Var", "ops.Std")
def spread(call: Call, x: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    x = _floats(x)
    variance = ops.reduced("Mean", op("Square", x - ops.reduced("Mean", x, axis, keepdims=True)), axis, keepdims)
    return op("Sqrt", variance) if call.layer.kind.lower().endswith("std") else variance


@defines("tf.math.reduce_logsumexp", "ops.Logsumexp")
def logsumexp(call: Call, x: Tensor, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    return ops.logsumexp(x, axis, keepdims)


@defines("tf.norm", "tf.compat.v1.norm", "ops.Norm")
def norm(
    call: Call, x: Tensor, ord: Literal[1, 2, "euclidean"] | None = None, axis: int | None = None, keepdims: Any = False
) -> Tensor:
    if call.is_keras_3 and ord and axis is None:
        ops.ranked(x, 1)  # Of a matrix, those orders mean other norms.
    total = ops.reduced("Sum", op("Abs" if ord == 1 else "Square", x), axis, bool(keepdims))
    return total if ord == 1 else op("Sqrt", total)


@defines("tf.math.argmax", "tf.math.argmin")
def arg_extreme(call: Call, x: Tensor, axis: int | None = None, output_type: str = "int64") -> Tensor:
    return op(
        "ArgMax" if call.layer.kind.endswith("max") else "ArgMin", x, axis or 0, output_type=dtype_named(output_type)
    )


@defines("ops.Argmax", "ops.Argmin")
def flat_arg_extreme(call: Call, x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    y = arg_extreme(call, ops.reshape(x, [-1]) if axis is None else x, axis, "int32")
    return ops.with_rank(y, x.rank, axis or 0) if keepdims else y


@defines("tf.math.cumsum", "tf.math.cumprod", "ops.Cumsum", "ops.Cumprod")
def cumulative(
    call: Call,
    x: Tensor,
    axis: int | None = 0,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: str | None = None,
) -> Tensor:
    x = x.astype(dtype_named(dtype) if dtype else I32 if x.dtype == BOOL else x.dtype)
    kind = call.layer.kind.rpartition(".")[2].title()
    return op(kind, ops.reshape(x, [-1]) if axis is None else x, axis or 0, exclusive=exclusive, reverse=reverse)


@defines("tf.math.top_k", "ops.TopK", ignores=["sorted", "is_stable"])
def top_k(call: Call, x: Tensor, k: int | Tensor = 1) -> list[Tensor]:
    return op_results("TopKV2", x, k)


@defines("tf.math.l2_normalize")
def l2_normalize(call: Call, x: Tensor, axis: Ints | None = None, epsilon: float = 1e-12) -> Tensor:
    return ops.l2_normalize(x, axis, epsilon)


@defines("ops.Normalize")
def normalize(call: Call, x: Tensor, axis: Ints | None, order: Literal[2], epsilon: float | None = None) -> Tensor:
    return ops.l2_normalize(_floats(x), axis, (ops.EPSILON if epsilon is None else epsilon) ** 2)


# Products


@defines("tf.linalg.matmul", "ops.Matmul")
def matmul(call: Call, a: Operand, b: Operand, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    left, right = promoted(call, a, b)
    y = ops.matmul(ops.with_rank(left, 2, at=0), ops.with_rank(right, 2, at=1), adj_x=transpose_a, adj_y=transpose_b)
    y = ops.squeeze(y, -2) if left.rank == 1 else y
    return ops.squeeze(y, -1) if right.rank == 1 else y


@defines("tf.tensordot", "ops.Tensordot")
def tensordot(call: Call, a: Operand, b: Operand, axes: int | Sequence[Ints] = 2) -> Tensor:
    left, right = promoted(call, a, b)
    if isinstance(axes, int):
        axes = [list(range(left.rank))[left.rank - axes :], list(range(right.rank))[:axes]]
    ours, theirs = list(string.ascii_lowercase[: left.rank]), list(string.ascii_uppercase[: right.rank])
    for here, there in zip(*map(leaves, axes), strict=True):
        theirs[there] = ours[here]
    kept = [letter for letter in ours + theirs if (letter in ours) != (letter in theirs)]
    return ops.einsum(f"{''.join(ours)},{''.join(theirs)}->{''.join(kept)}", left, right)


@defines("ops.Einsum")
def einsum(call: Call, x: Operand, y: Operand | None = None, *, subscripts: str) -> Tensor:
    return ops.einsum(subscripts, *promoted(call, *([x] if y is None else [x, y])))


# Activations

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **{f"tf.nn.{name}": activations.ACTIVATIONS[name] for name in ("relu", "relu6", "elu", "selu", "softsign", "silu")},
    "tf.nn.swish": activations.silu,
    "tf.math.log_sigmoid": activations.ACTIVATIONS["log_sigmoid"],
    **{
        f"ops.{name.title().replace('_', '')}": activations.KERAS_3_ACTIVATIONS[name]
        for name in (
            *("relu", "relu6", "selu", "softsign", "silu", "mish", "log_sigmoid", "hard_sigmoid", "hard_silu"),
            *("hard_tanh", "tanh_shrink", "sparse_plus", "sparse_sigmoid"),
        )
    },
}


@defines(*_ACTIVATIONS)
def activation(call: Call, x: Tensor) -> Tensor:
    return _ACTIVATIONS[call.layer.kind](x)


@defines("tf.nn.leaky_relu", "ops.LeakyRelu")
def leaky_relu(call: Call, x: Tensor, alpha: float = 0.2, negative_slope: float | None = None) -> Tensor:
    return activations.leaky_relu(x, alpha if negative_slope is None else negative_slope)


@defines("ops.Elu", "ops.Celu")
def elu(call: Call, x: Tensor, alpha: float) -> Tensor:
    return (activations.elu if call.layer.kind == "ops.Elu" else activations.celu)(x, alpha)


@defines("tf.nn.gelu", "ops.Gelu")
def gelu(call: Call, x: Tensor, approximate: bool = False) -> Tensor:
    return activations.gelu(x, approximate)


@defines("tf.nn.softmax", "tf.nn.log_softmax", "ops.Softmax", "ops.LogSoftmax")
def softmax(call: Call, x: Tensor, axis: Ints | None = -1) -> Tensor:
    """Without an axis, TensorFlow takes the last and Keras 3 takes them all."""
    kind = "LogSoftmax" if "log" in call.layer.kind.lower() else "Softmax"
    return activations.softmax(x, -1 if axis is None and not call.is_keras_3 else axis, kind)


@defines("tf.nn.bias_add")
def bias_add(call: Call, x: Tensor, bias: Operand, data_format: Literal["NHWC", "NCHW"] | None = None) -> Tensor:
    return op("BiasAdd", x, bias, data_format=data_format or "NHWC")
