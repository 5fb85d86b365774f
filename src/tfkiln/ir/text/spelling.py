"""Types, attributes and locations as text."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfkiln.ir.attributes import PartialShape, SymbolRef
from tfkiln.ir.dims import OPEN, Shape, Symbolic
from tfkiln.ir.dtypes import F32, F64, Array, DType, dtype_of
from tfkiln.ir.graph import Location
from tfkiln.ir.text.literals import BoundFunction, DenseArray, FunctionType, TypedFloat, TypedInt, Unit, Verbatim
from tfkiln.ir.types import BareType, TensorType

_BARE_NAME = re.compile(r"[A-Za-z_][\w$.]*", re.ASCII)
_NEEDS_ESCAPE = re.compile(rb"[^ !#-\[\]-~]")
_LARGEST_IN_DECIMAL = 100


def quote(text: str | bytes) -> str:
    raw = text.encode("utf-8", "surrogateescape") if isinstance(text, str) else text
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\\\" if match[0] == b"\\" else b"\\%02X" % match[0][0], raw)
    return f'"{escaped.decode()}"'


def name_text(name: str) -> str:
    return name if _BARE_NAME.fullmatch(name) else quote(name)


def dtype_text(dtype: DType) -> str:
    return f"{dtype.mlir}<{types_text(dtype.subtypes)}>" if dtype.subtypes else dtype.mlir


def type_text(type: TensorType) -> str:
    """Symbolic sizes are `?`, and the tensor's encoding lists what they stand for."""
    element = dtype_text(type.dtype)
    if isinstance(type, BareType):
        return element
    if type.dims is None:
        return f"tensor<*x{element}>"
    sizes = "".join(f"{size}x" for size in _sizes(type.dims))
    if _has_symbols(type.dims):
        symbols = ", ".join(quote(dim.text) for dim in type.dims if isinstance(dim, Symbolic))
        return f"tensor<{sizes}{element}, [{symbols}]>"
    return f"tensor<{sizes}{element}>"


def types_text(types: Iterable[TensorType]) -> str:
    return ", ".join(map(type_text, types))


def function_type_text(inputs: Iterable[TensorType], results: Sequence[TensorType]) -> str:
    outputs = types_text(results)
    return f"({types_text(inputs)}) -> {outputs if len(results) == 1 and outputs[0] != '(' else f'({outputs})'}"


def location_text(location: Location) -> str:
    if location.kind:
        return f"loc(fused[{quote(location.kind + ':')}, {quote(location.layer)}])"
    return f"loc({quote(location.layer) if location.layer else 'unknown'})"


def dictionary_text(attrs: Mapping[str, Any], elide_above: int | None = None) -> str:
    entries = (
        name_text(name) if isinstance(value, Unit) else f"{name_text(name)} = {attribute_text(value, elide_above)}"
        for name, value in sorted(attrs.items())
    )
    return f"{{{', '.join(entries)}}}"


def attribute_text(value: Any, elide_above: int | None = None) -> str:
    match value:
        case np.ndarray():
            return _dense_text(value, elide_above)
        case np.generic():
            return attribute_text(value.item())
        case bool():
            return "true" if value else "false"
        case int():
            return f"{int(value)} : {value.type if isinstance(value, TypedInt) else 'i64'}"
        case TypedFloat():
            return f"{float_text(value, F64 if value.type == 'f64' else F32)} : {value.type}"
        case float():
            dtype = F32 if fits_float32(value) else F64
            return f"{float_text(value, dtype)} : {dtype.mlir}"
        case str():
            return quote(value)
        case bytes():
            return f'#tfkiln.bytes<"0x{value.hex().upper()}">'
        case DenseArray():
            items = ", ".join(attribute_text(item).partition(" : ")[0] for item in value)
            return f"array<{value.type}: {items}>" if value else f"array<{value.type}>"
        case tuple() | list():
            return f"[{', '.join(attribute_text(item, elide_above).removesuffix(' : i64') for item in value)}]"
        case Mapping():
            return dictionary_text(value, elide_above)
        case None:
            return "none"
        case _:
            return _object_text(value)


def _object_text(value: object) -> str:
    match value:
        case DType():
            return dtype_text(value)
        case TensorType():
            return type_text(value)
        case FunctionType():
            return function_type_text(value.inputs, value.results)
        case Symbolic():
            return f"#tfkiln.dim<{quote(value.text)}>"
        case PartialShape(dims=tuple() as dims) if _has_symbols(dims):
            return f"#tfkiln.shape<{attribute_text(dims)}>"
        case PartialShape():
            return f"#tf_type.shape<{'*' if value.dims is None else 'x'.join(_sizes(value.dims))}>"
        case BoundFunction():
            return f"#tf_type.func<@{name_text(value.name)}, {dictionary_text(value.attrs)}>"
        case SymbolRef():
            return f"@{name_text(value.name)}"
        case Unit():
            return "unit"
        case Verbatim():
            return value.text
        case _:
            return f"#tfkiln.unprintable<{quote(repr(value))}>"


def fits_float32(value: float) -> bool:
    with np.errstate(over="ignore"):
        return math.isnan(value) or float(np.float32(value)) == value


def float_text(value: Any, dtype: DType) -> str:
    """Six decimals if they read back exactly, or else all the digits. NaN and infinities are written as their bits."""
    scalar = dtype.numpy.type
    if not math.isfinite(value):
        return f"0x{np.array(value, dtype.numpy).view(f'u{dtype.bits // 8}').item():0{dtype.bits // 4}X}"
    short = f"{float(value):.6e}"
    if scalar(float(short)) == scalar(value):
        return short
    digits, _, exponent = f"{float(value):.{17 if dtype.bits == 64 else 9}G}".partition("E")
    return (digits if "." in digits else f"{digits}.0") + (f"E{exponent}" if exponent else "")


def _sizes(dims: Shape) -> list[str]:
    return ["?" if isinstance(dim, Symbolic) else str(dim) for dim in dims]


def _has_symbols(dims: Shape) -> bool:
    return any(isinstance(dim, Symbolic) and dim != OPEN for dim in dims)


def _dense_text(array: Array, elide_above: int | None) -> str:
    type = type_text(TensorType.of(array))
    is_broadcast = not any(stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1)
    if array.size == 0:
        return f"dense<> : {type}"
    if not is_broadcast and elide_above is not None and array.size > elide_above:
        return f"dense_resource<__elided__> : {type}"
    dtype = dtype_of(array)
    if is_broadcast or _is_splat(array):
        return f"dense<{_element_text(array.flat[0], dtype)}> : {type}"
    # MLIR's versions disagree on how booleans and nibbles are packed, so those stay in decimal.
    if array.size > _LARGEST_IN_DECIMAL and dtype.bits >= 8 and dtype.kind != "bool":
        return f'dense<"0x{array.tobytes().hex().upper()}"> : {type}'
    items = [_element_text(element, dtype) for element in array.flat]
    for size in reversed(array.shape):
        items = [f"[{', '.join(items[start : start + size])}]" for start in range(0, len(items), size)]
    return f"dense<{items[0]}> : {type}"


def _is_splat(array: Array) -> bool:
    if array.dtype == object:
        return all(element == array.flat[0] for element in array.flat)
    first = array.flat[:1].tobytes()
    return array.flat[1:2].tobytes() == first and array.tobytes() == first * array.size


def _element_text(element: Any, dtype: DType) -> str:
    match dtype.kind:
        case "bool":
            return "true" if element else "false"
        case "float":
            return float_text(element, dtype)
        case "complex":
            part = F32 if dtype.bits == 64 else F64
            return f"({float_text(float(element.real), part)},{float_text(float(element.imag), part)})"
        case "string":
            return quote(element if isinstance(element, str | bytes) else repr(element))
        case _:
            return str(int(element))
