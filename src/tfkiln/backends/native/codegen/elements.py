"""Elementwise ops as C expressions, on single elements. None has undefined behaviour."""

import math
from collections.abc import Sequence

import numpy as np

from tfkiln.core.elementwise import real_dtype
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BF16, BOOL, C64, C128, F16, F32, F64, I4, I8, STRING, U4, U8, U32, U64

_C_TYPES = {BOOL: "bool", F32: "float", F64: "double", C64: "float _Complex", C128: "double _Complex"}
_C_TYPES[STRING] = "kiln_string"
_STORED_AS = {F16: "uint16_t", BF16: "uint16_t", I4: "uint8_t", U4: "uint8_t"}
_COMPUTED_AS = {F16: F32, BF16: F32, I4: I8, U4: U8}

COMPARISONS = {"equal": "{0} == {1}", "not_equal": "{0} != {1}", "less": "{0} < {1}", "less_equal": "{0} <= {1}"}
ARITHMETIC = {"neg": "-{0}", "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"}
BITWISE = {"not": "~{0}", "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_LIBM = ("sqrt", "exp", "log", "sin", "cos", "tanh")

# In these, {f} is libm's suffix, {u} an unsigned type that C does not promote, and {last} the highest bit's number.
_FLOAT = {
    **COMPARISONS,
    **ARITHMETIC,
    **{name: f"__builtin_{name}{{f}}({{0}})" for name in (*_LIBM, "floor", "ceil", "expm1", "log1p", "erf", "erfc")},
    "abs": "__builtin_fabs{f}({0})",
    "quick_exp": "__builtin_exp{f}({0})",
    "hypot": "__builtin_hypot{f}({0}, {1})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
    "round": "__builtin_rint{f}({0})",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "logistic": "1 / (1 + __builtin_exp{f}(-{0}))",
    "gelu": "kiln_gelu({0})",
    "gelu_tanh": "kiln_gelu_tanh({0})",
    "rem": "__builtin_fmod{f}({0}, {1})",
    "pow": "__builtin_pow{f}({0}, {1})",
    "atan2": "__builtin_atan2{f}({0}, {1})",
    "max": "{0} > {1} || __builtin_isnan({0}) ? {0} : {1}",
    "min": "{0} < {1} || __builtin_isnan({0}) ? {0} : {1}",
    "complex": "__builtin_complex({0}, {1})",
}
_COMPLEX = {
    **ARITHMETIC,
    **{name: f"__builtin_c{name}{{f}}({{0}})" for name in (*_LIBM, "abs")},
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "sign": "{0} == 0 ? 0 : {0} / __builtin_cabs{f}({0})",
    "rsqrt": "1 / __builtin_csqrt{f}({0})",
    "logistic": "1 / (1 + __builtin_cexp{f}(-{0}))",
    "expm1": "kiln_complex_expm1({0})",
    "log1p": "kiln_complex_log1p({0})",
    "pow": "{1} == 0 ? 1 : __builtin_cpow{f}({0}, {1})",
    "real": "__real__ {0}",
    "imag": "__imag__ {0}",
}
_UNSIGNED = {
    **COMPARISONS,
    **BITWISE,
    **dict.fromkeys(("abs", "floor", "ceil", "round"), "{0}"),
    "neg": "-({u}){0}",
    "sign": "{0} != 0",
    "add": "({u}){0} + ({u}){1}",
    "sub": "({u}){0} - ({u}){1}",
    "mul": "({u}){0} * ({u}){1}",
    "div": "{1} ? {0} / {1} : 0",
    "rem": "{1} ? {0} % {1} : 0",
    "pow": "kiln_power({0}, {1})",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "shift_left": "({u}){0} << ({1} & {last})",
    "shift_right": "{0} >> ({1} & {last})",
}
_SIGNED = {
    **_UNSIGNED,
    "abs": "{0} < 0 ? -({u}){0} : ({u}){0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "div": "kiln_quotient({0}, {1})",
    "rem": "kiln_remainder({0}, {1})",
    "pow": "kiln_power({0}, {1} < 0 ? 0 : {1})",
}
_BOOLEAN = {**_UNSIGNED, "not": "!{0}", "add": "{0} | {1}", "mul": "{0} & {1}"}
_SCALAR = {"float": _FLOAT, "complex": _COMPLEX, "int": _SIGNED, "uint": _UNSIGNED, "bool": _BOOLEAN}


def c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype) or _STORED_AS.get(dtype) or f"{dtype.numpy.name}_t"


def width_of(dtype: DType) -> int:
    return max(dtype.bits // 8, 1)


def has_scalar_form(kind: str, dtype: DType) -> bool:
    return kind in ("select", "cast", "bitcast") or kind in _SCALAR[dtype.kind]


def literal(element: bytes, dtype: DType) -> str:
    if dtype in _STORED_AS:
        return f"(({c_type(dtype)}){int(np.frombuffer(element, f'u{len(element)}')[0])})"
    if dtype.is_complex:
        parts = (literal(part.tobytes(), real_dtype(dtype)) for part in np.frombuffer(element, real_dtype(dtype).numpy))
        return f"__builtin_complex({', '.join(parts)})"
    number = np.frombuffer(element, dtype.numpy)[0]
    if not dtype.is_float:
        suffix = "u" if dtype == U64 else ""
        return "INT64_MIN" if int(number) == -(1 << 63) else f"(({c_type(dtype)}){int(number)}{suffix})"
    if math.isfinite(number):
        return f"({number!s}f)" if dtype == F32 else f"({number!s})"
    bits = U32 if dtype == F32 else U64
    return f"KILN_BITCAST({c_type(bits)}, {c_type(dtype)}, {int(number.view(bits.numpy)):#x}u)"


def scalar_form(kind: str, dtype: DType, operands: Sequence[str], source: DType) -> str:
    """`source` is the dtype of the last operand. Operands need no brackets, and may be evaluated more than once."""
    if kind == "select":
        return "({} ? {} : {})".format(*operands)
    if kind == "bitcast":
        return f"KILN_BITCAST({c_type(source)}, {c_type(dtype)}, {operands[0]})"
    if source in _COMPUTED_AS:
        operands, source = [f"kiln_from_{source}({operand})" for operand in operands], _COMPUTED_AS[source]
    if dtype in _COMPUTED_AS:
        return f"kiln_to_{dtype}({scalar_form(kind, _COMPUTED_AS[dtype], operands, source)})"
    if kind == "cast":
        expression = _cast(operands[0], source, dtype)
    else:
        suffix = "f" if source in (F32, C64) else ""
        unsigned = "uint64_t" if source.bits > 32 else "uint32_t"
        expression = _SCALAR[source.kind][kind].format(*operands, f=suffix, u=unsigned, last=source.bits - 1)
    return f"(({c_type(dtype)})({expression}))"


def _cast(operand: str, source: DType, dtype: DType) -> str:
    if dtype == BOOL:
        return f"{operand} != 0"
    if dtype.is_integer and (source.is_float or source.is_complex):
        through = "uint64" if dtype == U64 else "int64" if dtype.bits == 64 or dtype == U32 else "int32"
        return f"kiln_truncate_{through}({operand})"
    return operand
