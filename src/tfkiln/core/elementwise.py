"""Elementwise ops. Their operands share a dtype, integers wrap around, and `max` and `min` propagate NaN."""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define
from tfkiln.core.tensor import Operand, Tensor
from tfkiln.ir import Array, Dim, DType, Shape, TensorType
from tfkiln.ir.dims import broadcast_dim, max_dim, min_dim, provably_different, provably_le
from tfkiln.ir.dtypes import BOOL, C64, C128, F32, F64


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(shape in (shapes[0], ()) for shape in shapes):
        return shapes[0]
    return tuple(broadcast_dim(*dims) for dims in zip_longest(*map(reversed, shapes), fillvalue=1))[::-1]


def real_dtype(dtype: DType) -> DType:
    return {C64: F32, C128: F64}.get(dtype, dtype)


def complex_dtype(dtype: DType) -> DType:
    return C128 if dtype in (F64, C128) else C64


def define_elementwise(
    kind: str,
    evaluate: Callable[..., Any] | None,
    dtype: Callable[[DType], DType] = lambda same: same,
    on_dims: Callable[..., Any] | None = None,
    **rules: Any,
) -> None:
    """Define an op whose operands broadcast.

    `dtype` gives the result's dtype from the operands'. `on_dims` computes one element from symbolic dimensions, and
    gives None where the answer is not known.
    """

    def infer(*types: TensorType, **_: Any) -> TensorType:
        assert all(type.dtype == types[0].dtype for type in types), f"{kind} of {types}"
        return TensorType(dtype(types[0].dtype), broadcast_shapes(*(type.shape for type in types)))

    define(kind, infer, evaluate=evaluate, on_dims=on_dims and _each(on_dims), elementwise=True, **rules)


def unary(kind: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.builder.elementwise(kind, x)


def binary(kind: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda x, y: x.builder.elementwise(kind, x, y)


def _each(rule: Callable[..., Any]) -> Callable[..., Array | None]:
    def on_dims(*entries: Array) -> Array | None:
        result = np.asarray(np.frompyfunc(rule, len(entries), 1)(*entries), object)
        return None if any(entry is None for entry in result.flat) else result

    return on_dims


def _divide(x: Array, y: Array) -> Any:
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else x / y


def _power(x: Array, y: Array) -> Any:
    return np.power(x, np.maximum(y, 0) if x.dtype.kind == "i" else y)


def _log1p(z: Array) -> Any:
    """NumPy's adds the 1 first for a complex number, which loses a small real part."""
    if z.dtype.kind != "c":
        return np.log1p(z)
    x, y = z.real, z.imag
    return np.where(abs(z) < 0.5, np.log1p(x * (2 + x) + y * y) / 2 + 1j * np.arctan2(y, 1 + x), np.log1p(z))


def _logistic(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _truncated(a: Dim, b: Dim) -> Dim | None:
    return a // b if provably_le(0, a) and provably_le(0, b) else None


def _at_most(a: Dim, b: Dim) -> bool | None:
    return True if provably_le(a, b) else False if provably_le(b + 1, a) else None


def _same(a: Dim, b: Dim) -> bool | None:
    return True if a == b else False if provably_different(a, b) else None


def _different(a: Dim, b: Dim) -> bool | None:
    return False if a == b else True if provably_different(a, b) else None


def _boolean(_: DType) -> DType:
    return BOOL


define_elementwise("neg", np.negative, on_dims=lambda a: -a)
define_elementwise("abs", np.abs, real_dtype, on_dims=lambda a: max_dim(a, -a))
define_elementwise("sign", np.sign)
define_elementwise("floor", np.floor)
define_elementwise("ceil", np.ceil)
define_elementwise("round", np.rint)  # Ties go to the even neighbour.
define_elementwise("sqrt", np.sqrt)
define_elementwise("rsqrt", lambda x: 1 / np.sqrt(x))
define_elementwise("exp", np.exp)
define_elementwise("expm1", np.expm1)
define_elementwise("log", np.log)
define_elementwise("log1p", _log1p)
define_elementwise("sin", np.sin)
define_elementwise("cos", np.cos)
define_elementwise("tanh", np.tanh)
define_elementwise("logistic", _logistic)
define_elementwise("not", np.invert)  # This, `and`, `or` and `xor` are logical on bools and bitwise on integers.
define_elementwise("real", np.real, real_dtype)
define_elementwise("imag", np.imag, real_dtype)

define_elementwise("add", np.add, on_dims=lambda a, b: a + b)
define_elementwise("sub", np.subtract, on_dims=lambda a, b: a - b)
define_elementwise("mul", np.multiply, on_dims=lambda a, b: a * b)
define_elementwise("div", _divide, on_dims=_truncated)  # As in C; an integer divided by 0 is unspecified.
define_elementwise("rem", np.fmod)
define_elementwise("pow", _power)  # A negative integer exponent counts as 0.
define_elementwise("max", np.maximum, on_dims=max_dim)
define_elementwise("min", np.minimum, on_dims=min_dim)
define_elementwise("atan2", np.arctan2)
define_elementwise("and", np.bitwise_and)
define_elementwise("or", np.bitwise_or)
define_elementwise("xor", np.bitwise_xor)
define_elementwise("shift_left", np.left_shift)  # Shifts must be shorter than the type is wide.
define_elementwise("shift_right", np.right_shift)
define_elementwise("equal", np.equal, _boolean, on_dims=_same)
define_elementwise("not_equal", np.not_equal, _boolean, on_dims=_different)
define_elementwise("less", np.less, _boolean, on_dims=lambda a, b: _at_most(a + 1, b))
define_elementwise("less_equal", np.less_equal, _boolean, on_dims=_at_most)


def _complex(real: Array, imaginary: Array) -> Array:
    parts = np.stack(np.broadcast_arrays(real, imaginary), -1)
    return np.ascontiguousarray(parts).view(np.result_type(real, np.complex64))[..., 0]


define_elementwise("complex", _complex, complex_dtype)


def _select_type(condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
    assert condition.dtype == BOOL and x.dtype == y.dtype, f"select of {condition}, {x}, {y}"
    return TensorType(x.dtype, broadcast_shapes(condition.shape, x.shape, y.shape))


define("select", _select_type, evaluate=np.where, on_dims=np.where, elementwise=True)

# Floats become integers by truncation; a complex number is taken apart with `real`, never cast to a real type.
define(
    "cast",
    lambda x, dtype: TensorType(dtype, x.shape),
    evaluate=lambda x, dtype: x.astype(dtype.numpy),
    on_dims=lambda x, dtype: None if dtype == BOOL else x + 0,
    elementwise=True,
)

# The two types have the same width.
define(
    "bitcast",
    lambda x, dtype: TensorType(dtype, x.shape),
    evaluate=lambda x, dtype: x.view(dtype.numpy),
    elementwise=True,
)

sign, floor, ceil, round_even = unary("sign"), unary("floor"), unary("ceil"), unary("round")
sqrt, rsqrt, tanh, logistic = unary("sqrt"), unary("rsqrt"), unary("tanh"), unary("logistic")
exp, expm1, log, log1p = unary("exp"), unary("expm1"), unary("log"), unary("log1p")
sin, cos, atan2 = unary("sin"), unary("cos"), binary("atan2")
maximum, minimum, rem = binary("max"), binary("min"), binary("rem")
equal, not_equal, make_complex = binary("equal"), binary("not_equal"), binary("complex")


def select(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    """`x` where `condition` holds, and `y` elsewhere. At least one of them must be a tensor."""
    return condition.builder.elementwise("select", condition, x, y)


def rounded_to(dtype: DType, number: float) -> float:
    """`number` as a constant of a floating-point `dtype` would hold it."""
    with np.errstate(over="ignore"):
        return float(np.asarray(number, dtype.numpy))


def _expand_clamp(_: Builder, x: Tensor, low: float, high: float) -> Tensor:
    x = x if low == -math.inf else maximum(x, low)
    return x if high == math.inf else minimum(x, high)


# On floats, with low < high. An infinite limit is no limit, so ReLU is clamp(x, 0, inf).
define_elementwise("clamp", lambda x, low, high: np.minimum(np.maximum(x, low), high), expand=_expand_clamp)


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """min(max(x, low), high). Floats between two numbers take one op, which a back end can fuse into a layer."""
    if x.dtype.is_float and isinstance(low, int | float) and isinstance(high, int | float):
        low, high = rounded_to(x.dtype, low), rounded_to(x.dtype, high)
        if low < high:
            return x.builder.elementwise("clamp", x, low=low, high=high)
    return minimum(maximum(x, low), high)


def real(x: Tensor) -> Tensor:
    return x.builder.elementwise("real", x) if x.dtype.is_complex else x


def imag(x: Tensor) -> Tensor:
    return x.builder.elementwise("imag", x) if x.dtype.is_complex else x.builder.zeros(x.shape, x.dtype)


def conj(x: Tensor) -> Tensor:
    return make_complex(real(x), -imag(x)) if x.dtype.is_complex else x


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    assert x.dtype.bits == dtype.bits
    return x if x.dtype == dtype else x.builder.emit("bitcast", x, dtype=dtype)
