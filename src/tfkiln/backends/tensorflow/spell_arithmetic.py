"""Core's elementwise ops and reductions as TensorFlow's, in the spellings that its graph optimiser fuses."""

import numpy as np

from tfkiln.backends.tensorflow.raiser import Raiser, spells
from tfkiln.ir import Op, TensorType, Value
from tfkiln.ir.dtypes import BOOL, F32, F64, I32, I64, U8

_PLAIN = {
    "floor": "Floor",
    "ceil": "Ceil",
    "round": "Round",
    "sqrt": "Sqrt",
    "rsqrt": "Rsqrt",
    "exp": "Exp",
    "expm1": "Expm1",
    "log": "Log",
    "log1p": "Log1p",
    "sin": "Sin",
    "cos": "Cos",
    "tanh": "Tanh",
    "logistic": "Sigmoid",
    "erf": "Erf",
    "erfc": "Erfc",
    "real": "Real",
    "imag": "Imag",
    "complex": "Complex",
    "atan2": "Atan2",
    "sub": "Sub",
    "shift_left": "LeftShift",
    "shift_right": "RightShift",
    "equal": "Equal",
    "not_equal": "NotEqual",
    "select": "SelectV2",
    "cast": "Cast",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
    "stop_gradient": "StopGradient",
}
# The op for numbers, and the op for bools.
_BY_DTYPE = {
    "add": ("AddV2", "LogicalOr"),
    "mul": ("Mul", "LogicalAnd"),
    "max": ("Maximum", "LogicalOr"),
    "min": ("Minimum", "LogicalAnd"),
    "not": ("Invert", "LogicalNot"),
    "and": ("BitwiseAnd", "LogicalAnd"),
    "or": ("BitwiseOr", "LogicalOr"),
    "xor": ("BitwiseXor", "NotEqual"),
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "any": "Any", "all": "All"}
_REDUCTIONS_OF_BOOLS = {"sum": "Any", "prod": "All", "max": "Any", "min": "All"}


@spells(*_PLAIN)
def _plain(r: Raiser, op: Op, *operands: Value) -> Value:
    return r(_PLAIN[op.kind], *operands, gives=op.result.type.dtype)


@spells("mul", "max", "min", "not", "and", "or", "xor")
def _by_dtype(r: Raiser, op: Op, *operands: Value) -> Value:
    return r(_BY_DTYPE[op.kind][op.result.type.dtype == BOOL], *operands)


@spells("add")
def _add(r: Raiser, op: Op, x: Value, y: Value) -> Value:
    for (product, bias), raised in ((op.operands, (x, y)), (op.operands[::-1], (y, x))):
        is_linear = product.producer("core.conv", "core.matmul") and product.type.dtype.is_float
        if is_linear and bias.type.shape == product.type.shape[-1:]:
            return r("BiasAdd", *raised)
    return _by_dtype(r, op, x, y)


@spells("clamp")
def _clamp(r: Raiser, op: Op, x: Value) -> Value:
    low, high = op.attrs["low"], op.attrs["high"]
    if (low, high) == (0, 6):
        return r("Relu6", x)
    if low > -np.inf:
        x = r("Relu", x) if low == 0 else r("Maximum", x, r.like(low, x))
    return x if high == np.inf else r("Minimum", x, r.like(high, x))


@spells("leaky_relu")
def _leaky_relu(r: Raiser, op: Op, x: Value) -> Value:
    return r("LeakyRelu", x, alpha=op.attrs["alpha"])


@spells("less", "less_equal")
def _compare(r: Raiser, op: Op, x: Value, y: Value) -> Value:
    if x.type.dtype == BOOL:
        x, y = r.cast(x, U8), r.cast(y, U8)
    return r("Less" if op.kind == "less" else "LessEqual", x, y, gives=BOOL)


@spells("neg")
def _neg(r: Raiser, op: Op, x: Value) -> Value:
    return r("Sub", r.like(0, x), x) if x.type.dtype.kind == "uint" else r("Neg", x)


@spells("abs")
def _abs(r: Raiser, op: Op, x: Value) -> Value:
    if x.type.dtype.is_complex:
        return r("ComplexAbs", x, gives=op.result.type.dtype)
    return x if x.type.dtype.kind == "uint" else r("Abs", x)


@spells("sign")
def _sign(r: Raiser, op: Op, x: Value) -> Value:
    return r("Minimum", x, r.like(1, x)) if x.type.dtype.kind == "uint" else r("Sign", x)


def _nonzero(r: Raiser, divisor: Value) -> Value:
    """TensorFlow fails on an integer division by zero. In core only a `check` fails."""
    if not divisor.type.dtype.is_integer or (divisor.constant is not None and np.all(divisor.constant)):
        return divisor
    return r("AddV2", divisor, r.cast(r("Equal", divisor, r.like(0, divisor), gives=BOOL), divisor.type.dtype))


@spells("div", "floor_div", "floor_mod")
def _divide(r: Raiser, op: Op, x: Value, y: Value) -> Value:
    kind = {"floor_div": "FloorDiv", "floor_mod": "FloorMod"}.get(op.kind)
    return r(kind or ("Div" if x.type.dtype.is_integer else "RealDiv"), x, _nonzero(r, y))


@spells("rem")
def _rem(r: Raiser, op: Op, x: Value, y: Value) -> Value:
    dtype = x.type.dtype
    if dtype.kind == "uint":
        return r("FloorMod", x, _nonzero(r, y))
    wide = dtype if dtype in (I64, F64) else F32 if dtype.is_float else I32
    return r.cast(r("TruncateMod", r.cast(x, wide), r.cast(_nonzero(r, y), wide)), dtype)


@spells("pow")
def _pow(r: Raiser, op: Op, x: Value, y: Value) -> Value:
    dtype = x.type.dtype
    if dtype.kind == "uint":
        return r.cast(r("Pow", r.cast(x, I64), r.cast(y, I64)), dtype)
    return r("Pow", x, r("Maximum", y, r.like(0, y)) if dtype.is_integer else y)


@spells("bitcast")
def _bitcast(r: Raiser, op: Op, x: Value) -> Value:
    wanted, x = op.result.type.dtype, r.cast(x, U8) if x.type.dtype == BOOL else x
    return r.cast(r("Bitcast", x, gives=U8 if wanted == BOOL else wanted), wanted)


@spells("reduce", "mean")
def _reduce(r: Raiser, op: Op, x: Value) -> Value:
    kind = _REDUCTIONS[op.attrs["kind"]] if op.kind == "reduce" else "Mean"
    if x.type.dtype == BOOL:
        kind = _REDUCTIONS_OF_BOOLS.get(op.attrs["kind"], kind)
    return r(kind, x, r.constant(op.attrs["axes"], I32))


@spells("arg_reduce")
def _arg_reduce(r: Raiser, op: Op, x: Value) -> Value:
    return r("ArgMax" if op.attrs["kind"] == "max" else "ArgMin", x, r.constant(op.attrs["axis"], I32), gives=I32)


@spells("cumulative")
def _cumulative(r: Raiser, op: Op, x: Value) -> Value:
    return r({"sum": "Cumsum", "prod": "Cumprod"}[op.attrs["kind"]], x, r.constant(op.attrs["axis"], I32))


@spells("top_k")
def _top_k(r: Raiser, op: Op, x: Value) -> list[Value]:
    types = [TensorType(result.type.dtype) for result in op.results]
    return r.emit.op("TopKV2", [x, r.size(op.attrs["k"], I32)], types, sorted=True).results
