"""`TensorProto` to NumPy and back. Strings are object arrays of `bytes`, and a splat has zero strides."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from tfkiln.errors import Error, UnsupportedError
from tfkiln.formats.protos import message_class

LARGEST_TENSOR_BYTES = 1 << 38
"""256 GiB. A splat costs no memory here, but whatever computes with it would need that much."""
LARGEST_PADDED_BYTES = 1 << 31
"""A list of values that stops short is filled with its last one, and no protocol buffer holds more than this."""
LARGEST_RANK = 64

# For each `DataType` number: NumPy's name for it, and the field of `TensorProto` that lists its values.
_ELEMENTS = {
    1: ("float32", "float_val"),
    2: ("float64", "double_val"),
    3: ("int32", "int_val"),
    4: ("uint8", "int_val"),
    5: ("int16", "int_val"),
    6: ("int8", "int_val"),
    7: ("object", "string_val"),
    8: ("complex64", "scomplex_val"),
    9: ("int64", "int64_val"),
    10: ("bool", "bool_val"),
    14: ("bfloat16", "half_val"),
    17: ("uint16", "int_val"),
    18: ("complex128", "dcomplex_val"),
    19: ("float16", "half_val"),
    22: ("uint32", "uint32_val"),
    23: ("uint64", "uint64_val"),
    29: ("int4", "int_val"),
    30: ("uint4", "int_val"),
}
_NUMBERS = {name: number for number, (name, _) in _ELEMENTS.items()}
_QUANTIZED_AS = {11: 6, 12: 4, 13: 3, 15: 5, 16: 17}
_VARIANT = 21


def _element(number: int) -> tuple[str, str]:
    element = _ELEMENTS.get(_QUANTIZED_AS.get(number, number))
    if element is None:
        raise UnsupportedError(f"a tensor has TensorFlow's data type {number}, which tfkiln cannot read.")
    return element


def numpy_dtype(number: int) -> np.dtype[Any]:
    """How NumPy holds the elements of a `DataType`. Quantised types are the plain integers of their width."""
    name = _element(number)[0]
    if name in ("bfloat16", "int4", "uint4"):
        import ml_dtypes  # Slow to import, so only for the models that need it.

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(name)


def dtype_number(dtype: np.dtype[Any]) -> int:
    return _NUMBERS["object" if dtype.kind in "SU" else dtype.name]


def checked_shape(sizes: Iterable[int], itemsize: int) -> tuple[int, ...]:
    """The shape of a stored tensor, unless no tensor could have it."""
    shape = tuple(sizes)
    if len(shape) > LARGEST_RANK:
        raise Error(f"a tensor has {len(shape)} dimensions, and the limit is {LARGEST_RANK}.")
    if min(shape, default=0) < 0:
        raise Error(f"a stored tensor has the shape {list(shape)}, so the file is damaged. Export it again.")
    if math.prod(size or 1 for size in shape) * itemsize > (LARGEST_TENSOR_BYTES if all(shape) else 1 << 62):
        raise Error(
            f"a tensor claims the shape {list(shape)}, which is over the limit of {LARGEST_TENSOR_BYTES >> 30} GiB. "
            "The file is probably damaged: export it again."
        )
    return shape


def to_array(tensor: Any) -> npt.NDArray[Any]:
    """A read-only array. The elements of a variant tensor are its `VariantTensorDataProto` messages."""
    if tensor.dtype == _VARIANT:
        dtype, field = np.dtype(object), "variant_val"
    else:
        dtype, field = numpy_dtype(tensor.dtype), _element(tensor.dtype)[1]
    shape = checked_shape([dim.size for dim in tensor.tensor_shape.dim], dtype.itemsize)
    count = math.prod(shape)
    content = tensor.tensor_content
    if content and field == "string_val":
        values = _objects(split_strings(content, count))
    elif content and not dtype.hasobject:
        if len(content) != count * dtype.itemsize:
            raise Error(f"a tensor of shape {list(shape)} holds {len(content)} bytes, so the file is damaged.")
        values = np.frombuffer(content, dtype)
    else:
        values = _listed_values(getattr(tensor, field), field, dtype)[:count]
    if len(values) == count:
        values.flags.writeable = False
        return values.reshape(shape)
    return _filled(values, shape)


def _objects(items: Iterable[Any]) -> npt.NDArray[Any]:
    return np.fromiter(items, object)


def _listed_values(listed: Any, field: str, dtype: np.dtype[Any]) -> npt.NDArray[Any]:
    if dtype.hasobject:
        return _objects(listed)
    if field == "half_val":
        return np.array(listed[:], np.int32).astype(np.uint16).view(dtype)
    if dtype.kind == "c":
        return np.array(listed[: len(listed) // 2 * 2], np.finfo(dtype).dtype).view(dtype)
    return np.array(listed[:], np.int32 if field == "int_val" else dtype).astype(dtype, copy=False)


def _filled(values: npt.NDArray[Any], shape: tuple[int, ...]) -> npt.NDArray[Any]:
    """TensorFlow leaves out the repeats of the last value, and even that one if it is zero."""
    if len(values) == 0:
        values = _objects([b""]) if values.dtype.hasobject else np.zeros(1, values.dtype)
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), shape)
    if math.prod(shape) * values.itemsize > LARGEST_PADDED_BYTES:
        raise Error(f"a tensor lists {len(values)} values for the shape {list(shape)}, so the file is damaged.")
    return np.pad(values, (0, math.prod(shape) - len(values)), mode="edge").reshape(shape)


def read_varint(data: bytes | memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    number = 0
    for length, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return number, at + length + 1
    raise Error("a number is cut short, so the file is damaged. Copy or export it again.")


def split_strings(data: bytes | memoryview, count: int, gap: int = 0) -> list[bytes]:
    """Strings stored as all their lengths, then `gap` other bytes, then all their contents."""
    at, lengths = 0, []
    for _ in range(count):
        length, at = read_varint(data, at)
        lengths.append(length)
    at += gap
    if at + sum(lengths) != len(data):
        raise Error("the lengths of some strings do not add up, so the file is damaged. Copy or export it again.")
    strings = []
    for length in lengths:
        strings.append(bytes(data[at : at + length]))
        at += length
    return strings


def to_proto(array: npt.NDArray[Any], number: int = 0) -> Any:
    """A `TensorProto`. Give the `DataType` number where the array cannot tell it, as for the quantised types."""
    tensor = message_class("TensorProto")(dtype=number or dtype_number(array.dtype))
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    is_splat = array.size > 1 and not any(
        step for step, size in zip(array.strides, array.shape, strict=True) if size > 1
    )
    values = array[(slice(1),) * array.ndim].reshape(1) if is_splat else array
    field = _element(tensor.dtype)[1]
    if field == "string_val":
        tensor.string_val.extend(item.encode() if isinstance(item, str) else bytes(item) for item in values.flat)
    elif not is_splat:
        tensor.tensor_content = values.tobytes()
    else:
        _list_values(tensor, values)
    return tensor


def to_listed_proto(array: npt.NDArray[Any]) -> Any:
    """A `TensorProto` with every value in the field for its type, where TensorFlow Serving's clients look."""
    shape = {"dim": [{"size": size} for size in array.shape]}
    tensor = message_class("TensorProto")(dtype=dtype_number(array.dtype), tensor_shape=shape)
    _list_values(tensor, array.ravel())
    return tensor


def _list_values(tensor: Any, values: npt.NDArray[Any]) -> None:
    field = _element(tensor.dtype)[1]
    if field == "half_val":
        values = values.view(np.uint16)
    elif values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1).ravel()
    getattr(tensor, field).extend(values.tolist())
