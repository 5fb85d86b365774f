"""Element types."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

if TYPE_CHECKING:
    from tfkiln.ir.types import TensorType

Array: TypeAlias = npt.NDArray[Any]
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "string", "opaque"]


@dataclass(frozen=True)
class DType:
    """Compare with `==`. A resource or a variant may say what it holds in `subtypes`, which equality ignores."""

    name: str
    kind: Kind = field(compare=False)
    bits: int = field(compare=False)
    mlir: str = field(compare=False)
    tf_number: int = field(default=0, compare=False)
    subtypes: tuple[TensorType, ...] = field(default=(), compare=False)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.kind in ("string", "opaque"):
            return np.dtype(object)
        if self.name in ("bfloat16", "int4", "uint4"):
            import ml_dtypes  # Slow to import, so only for the models that need it.

            scalar: type[np.generic] = getattr(ml_dtypes, self.name)
            return np.dtype(scalar)
        return np.dtype(self.name.removeprefix("q"))

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_numeric(self) -> bool:
        """Whether compiled code can hold it. That is so for numbers and bools, and not for strings or handles."""
        return self.kind not in ("string", "opaque")

    @property
    def lowest(self) -> float:
        """The identity of `max`."""
        return -np.inf if self.is_float else -(1 << self.bits - 1) if self.kind == "int" else 0

    @property
    def highest(self) -> float:
        """The identity of `min`."""
        if self.is_float:
            return np.inf
        value_bits = {"bool": 1, "int": self.bits - 1}.get(self.kind, self.bits)
        return (1 << value_bits) - 1

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", "bool", 8, "i1", 10)
I4 = DType("int4", "int", 4, "i4", 29)
I8 = DType("int8", "int", 8, "i8", 6)
I16 = DType("int16", "int", 16, "i16", 5)
I32 = DType("int32", "int", 32, "i32", 3)
I64 = DType("int64", "int", 64, "i64", 9)
U4 = DType("uint4", "uint", 4, "ui4", 30)
U8 = DType("uint8", "uint", 8, "ui8", 4)
U16 = DType("uint16", "uint", 16, "ui16", 17)
U32 = DType("uint32", "uint", 32, "ui32", 22)
U64 = DType("uint64", "uint", 64, "ui64", 23)
F16 = DType("float16", "float", 16, "f16", 19)
BF16 = DType("bfloat16", "float", 16, "bf16", 14)
F32 = DType("float32", "float", 32, "f32", 1)
F64 = DType("float64", "float", 64, "f64", 2)
C64 = DType("complex64", "complex", 64, "complex<f32>", 8)
C128 = DType("complex128", "complex", 128, "complex<f64>", 18)
STRING = DType("string", "string", 0, "!tf_type.string", 7)
RESOURCE = DType("resource", "opaque", 0, "!tf_type.resource", 20)
VARIANT = DType("variant", "opaque", 0, "!tf_type.variant", 21)

# TensorFlow's quantised types are plain integers under another name; lowering drops the name.
QUANTIZED = (
    DType("qint8", "int", 8, "!tf_type.qint8", 11),
    DType("quint8", "uint", 8, "!tf_type.quint8", 12),
    DType("qint32", "int", 32, "!tf_type.qint32", 13),
    DType("qint16", "int", 16, "!tf_type.qint16", 15),
    DType("quint16", "uint", 16, "!tf_type.quint16", 16),
)
INTEGERS = (I4, I8, I16, I32, I64, U4, U8, U16, U32, U64)
DTYPES = (BOOL, *INTEGERS, F16, BF16, F32, F64, C64, C128, STRING, RESOURCE, VARIANT, *QUANTIZED)

_BY_NAME = {dtype.name: dtype for dtype in DTYPES}
_BY_TF_NUMBER = {dtype.tf_number: dtype for dtype in DTYPES}
_BY_NUMPY: dict[np.dtype[Any], DType] = {}
_TF_REF_OFFSET = 100


def opaque_dtype(mlir: str, tf_number: int = 0) -> DType:
    """An element type that is carried along and never computed with."""
    return DType(mlir, "opaque", 0, mlir, tf_number)


def dtype_named(name: str) -> DType:
    return _BY_NAME[name]


def plain_dtype(dtype: DType) -> DType:
    """A quantised type becomes the integer type that it is stored as."""
    return _BY_NAME[dtype.name.removeprefix("q")] if dtype in QUANTIZED else dtype


def dtype_from_tf(number: int) -> DType:
    """The type that a `DataType` enum value stands for. A ref type gives the type referred to."""
    number %= _TF_REF_OFFSET
    return _BY_TF_NUMBER.get(number) or opaque_dtype(f"!tf_type.dtype{number}", number)


def dtype_of(array: Array) -> DType:
    if array.dtype not in _BY_NUMPY:
        _BY_NUMPY[array.dtype] = STRING if array.dtype.kind in "OSU" else _BY_NAME[array.dtype.name]
    return _BY_NUMPY[array.dtype]
