"""Elementwise ops as C expressions on the vectors of `lanes.h`. None has undefined behaviour.

`width` is the bytes of the widest element of the loop, for which its vector types were declared.
"""

from collections.abc import Sequence

from tfkiln.backends.native.codegen.elements import ARITHMETIC, BITWISE, COMPARISONS
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64

_SIGNED = {8: I8, 16: I16, 32: I32, 64: I64}
_UNSIGNED = {8: U8, 16: U16, 32: U32, 64: U64}
VECTOR_TYPES = {
    **{dtype: f"v{dtype}" for dtype in (*_SIGNED.values(), *_UNSIGNED.values(), F32, F64)},
    F16: "vuint16",
    BF16: "vuint16",
    BOOL: "vmask",
}

# Functions on whole registers. Each of float64 has the name of its float32 twin, followed by _64.
_OF_FLOATS = {
    **{name: f"v{name}" for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{name: f"v{name}" for name in ("round", "floor", "max", "min", "fma", "atan2", "erf", "erfc")},
    "logistic": "vsigmoid",
}
_FUNCTIONS = {
    F64: {kind: f"{name}_64" for kind, name in _OF_FLOATS.items()},
    F32: {
        **_OF_FLOATS,
        **{name: f"v{name}" for name in ("gelu", "gelu_tanh", "swish", "pow", "hypot")},
        "quick_exp": "vexp_quick",
        "rem": "vfmod",
    },
    I32: {"div": "vquotient", "rem": "vremainder"},
}

# In these, {v} is the vector type, {u} its unsigned twin, and {last} the highest bit's number.
_FLOAT = {
    **ARITHMETIC,
    "sign": "VSELECT({v}, {0} > 0, VSPLAT({v}, 1), VSELECT({v}, {0} < 0, VSPLAT({v}, -1), {0} + 0))",
}
_NATURAL = {
    **BITWISE,
    **dict.fromkeys(("abs", "floor", "ceil", "round"), "{0}"),
    "neg": "({v})-({u}){0}",
    "sign": "({v})-({0} != 0)",
    "add": "({v})(({u}){0} + ({u}){1})",
    "sub": "({v})(({u}){0} - ({u}){1})",
    "mul": "({v})(({u}){0} * ({u}){1})",
    "max": "VSELECT({v}, {0} > {1}, {0}, {1})",
    "min": "VSELECT({v}, {0} < {1}, {0}, {1})",
    "shift_left": "({v})(({u}){0} << ({u})({1} & {last}))",
    "shift_right": "{0} >> ({1} & {last})",
}
_INTEGER = {**_NATURAL, "abs": "VSELECT({v}, {0} < 0, -({u}){0}, {0})", "sign": "({v})(({0} < 0) - ({0} > 0))"}
_BOOLEAN = {
    **BITWISE,
    **dict.fromkeys(("add", "max"), "{0} | {1}"),
    **dict.fromkeys(("mul", "min"), "{0} & {1}"),
    "equal": "~({0} ^ {1})",
    "not_equal": "{0} ^ {1}",
}
_TEMPLATES = {"float": _FLOAT, "uint": _NATURAL, "int": _INTEGER, "bool": _BOOLEAN}


def splat(scalar: str, dtype: DType) -> str:
    return f"VSPLAT(vmask, -{scalar})" if dtype == BOOL else f"VSPLAT({VECTOR_TYPES[dtype]}, {scalar})"


def vector_form(kind: str, dtype: DType, operands: Sequence[str], source: DType, width: int = 4) -> str | None:
    """None if the op has to be done lane by lane. `source` is the dtype of the last operand.

    Operands need no brackets, and may be evaluated more than once. The same holds of the result.
    """
    if kind == "select":
        mask = operands[0] if dtype == BOOL else _resized(operands[0], _SIGNED[8 * width], _SIGNED[dtype.bits])
        call = "vselect(" if (dtype, width) == (F32, 4) else f"VSELECT({VECTOR_TYPES[dtype]}, "
        return f"{call}{mask}, {operands[1]}, {operands[2]})"
    if kind == "bitcast":
        return None if BOOL in (dtype, source) else f"(({VECTOR_TYPES[dtype]}){operands[0]})"
    if F16 in (dtype, source) or BF16 in (dtype, source):
        return _through_float32(kind, dtype, operands, source) if width == 4 else None
    if kind == "cast":
        return _cast(operands[0], source, dtype, width)
    if kind in COMPARISONS and source != BOOL:
        signed = _SIGNED[source.bits]
        return _resized(
            f"(({VECTOR_TYPES[signed]})({COMPARISONS[kind].format(*operands)}))", signed, _SIGNED[8 * width]
        )
    if function := _FUNCTIONS.get(source, {}).get(kind):
        return _call(function, dtype, operands, source, width)
    if kind == "rsqrt":
        return f"(1 / {vector_form('sqrt', dtype, operands, source, width)})"
    if kind == "ceil" and source.is_float:
        return f"(-{vector_form('floor', dtype, [f'(-{operands[0]})'], source, width)})"
    template = _TEMPLATES[source.kind].get(kind)
    types = {"v": VECTOR_TYPES[source], "u": VECTOR_TYPES[_UNSIGNED[source.bits]]}
    return template and f"({template.format(*operands, **types, last=source.bits - 1)})"


def _call(function: str, dtype: DType, operands: Sequence[str], source: DType, width: int) -> str:
    if source.bits == 8 * width:
        return f"{function}({', '.join(operands)})"
    whole = ", ".join(f"VDOUBLED({'vfloat' if source == F32 else 'vint'}, {operand})" for operand in operands)
    return f"VLOW_HALF({VECTOR_TYPES[dtype]}, {function}({whole}))"


def _through_float32(kind: str, dtype: DType, operands: Sequence[str], source: DType) -> str | None:
    if source in (F16, BF16):
        return vector_form(kind, dtype, [f"vfrom_{source}({operand})" for operand in operands], F32)
    wide = vector_form(kind, F32, operands, source)
    return wide and f"vto_{dtype}({wide})"


def _cast(operand: str, source: DType, dtype: DType, width: int) -> str | None:
    if source == dtype:
        return operand
    if dtype == BOOL:
        return vector_form("not_equal", BOOL, [operand, "0"], source, width)
    if source == BOOL:
        ones = _resized(f"(-{operand})", _SIGNED[8 * width], I32 if dtype.is_float else dtype)
        return _converted(ones, I32, dtype) if dtype.is_float else ones
    if source.is_integer and dtype.is_integer:
        return _resized(operand, source, dtype)
    if source.is_integer and source.bits < 32:
        return _converted(_resized(operand, source, I32), I32, dtype)
    if dtype.is_float:
        return _converted(operand, source, dtype)
    if dtype.bits == 64 or dtype == U32:
        return None
    if source == F64:
        in_range = f"VSELECT(vfloat64, vabs_64({operand}) < 0x1p31, {operand}, vsplat_64(-0x1p31))"
        return _resized(_converted(in_range, F64, I32), I32, dtype)
    return _resized(_call("vtruncate", I32, [operand], F32, width), I32, dtype)


def _converted(operand: str, source: DType, dtype: DType) -> str:
    return f"{'VWIDEN' if dtype.bits > source.bits else 'VCONVERT'}({VECTOR_TYPES[dtype]}, {operand})"


def _resized(operand: str, source: DType, dtype: DType) -> str:
    """From one integer type to another. Compilers narrow well only by halves."""
    while source.bits > 2 * dtype.bits:
        operand, source = _converted(operand, source, _SIGNED[source.bits // 2]), _SIGNED[source.bits // 2]
    if source == dtype:
        return operand
    return f"(({VECTOR_TYPES[dtype]}){operand})" if source.bits == dtype.bits else _converted(operand, source, dtype)


def from_bytes(bools: str, width: int) -> str:
    """A mask from a `vint8` of zeros and ones."""
    return f"(-{_resized(bools, I8, _SIGNED[8 * width])})"


def to_bytes(mask: str, width: int) -> str:
    return _resized(f"(-{mask})", _SIGNED[8 * width], I8)
