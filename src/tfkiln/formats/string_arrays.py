"""The forms in which callers hold strings: lists, NumPy's arrays of every string dtype, and Arrow or pandas columns."""

import ctypes
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from tfkiln.errors import Error

ADDRESS = np.dtype({"names": ["data", "size"], "formats": [np.uintp, np.int64], "offsets": [0, 8]})
"""A string by where its bytes lie, as native code takes it."""

_ARROW_OFFSETS = {"string": np.int32, "binary": np.int32, "large_string": np.int64, "large_binary": np.int64}


class _Addresses(np.ndarray[Any, Any]):
    """The addresses of strings that lie in `owner`, which it keeps alive."""

    owner: object


def _addresses(owner: object, start: int, offsets: npt.NDArray[Any], sizes: npt.NDArray[Any]) -> npt.NDArray[Any]:
    addresses = _Addresses(sizes.shape, ADDRESS)
    addresses["data"], addresses["size"], addresses.owner = offsets.astype(np.uintp) + np.uintp(start), sizes, owner
    return addresses


def addresses_of(strings: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """Of what `as_strings` gives, in NumPy alone, since whoever loads a built library may have no C compiler."""
    if strings.dtype == ADDRESS:
        return strings
    if strings.dtype.kind == "S":
        padded = np.asarray(strings, order="C")
        offsets = np.arange(padded.size).reshape(padded.shape) * padded.itemsize
        return _addresses(padded, padded.ctypes.data, offsets, np.asarray(np.strings.str_len(padded)))
    items = as_bytes(strings).ravel().tolist()
    joined, sizes = np.frombuffer(b"".join(items), np.uint8), np.fromiter(map(len, items), np.int64, len(items))
    return _addresses(
        joined, joined.ctypes.data, (sizes.cumsum() - sizes).reshape(strings.shape), sizes.reshape(strings.shape)
    )


def as_strings(name: str, value: Any) -> npt.NDArray[Any]:
    """An array of the right shape, made without touching each string. Its elements may be `bytes` or `str`."""
    if (addresses := _from_arrow(name, value)) is not None:
        return addresses
    if isinstance(value, _Addresses) or (isinstance(value, np.ndarray) and value.dtype.kind in "SUT"):
        return value
    array = np.asarray(value, object)
    if not all(issubclass(kind, bytes | str) for kind in set(map(type, array.flat))):
        raise Error(f"{name!r} must be strings. Give bytes or str.")
    return array


def as_bytes(strings: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """From what `as_strings` gives to an array of `bytes` objects, which is how the host holds strings."""
    if strings.dtype == ADDRESS:
        copies = (ctypes.string_at(data, size) if size else b"" for data, size in strings.ravel().tolist())
        return np.fromiter(copies, object, strings.size).reshape(strings.shape)
    objects = strings.astype(object, "C", copy=False)
    if strings.dtype.kind == "S" or set(map(type, objects.flat)) <= {bytes}:
        return objects
    return np.fromiter(map(_encoded, objects.flat), object, objects.size).reshape(objects.shape)


def _encoded(item: object) -> bytes:
    try:
        if isinstance(item, bytes | str):
            return item.encode() if isinstance(item, str) else bytes(item)
    except UnicodeEncodeError as error:
        raise Error(f"an input must be strings, but {error}. Give bytes or str.") from None
    raise Error(f"an input must be strings, but has a {type(item).__name__}. Give bytes or str.")


def _from_arrow(name: str, value: Any) -> npt.NDArray[Any] | None:
    """None unless `value` keeps its strings in Arrow's layout, as a pandas column may too."""
    arrow = sys.modules.get("pyarrow")  # Whoever holds such a column has imported it.
    if arrow is None:
        return None
    if getattr(getattr(value, "dtype", None), "storage", None) == "pyarrow":
        value = arrow.array(value)
    if isinstance(value, arrow.ChunkedArray):
        value = value.chunk(0) if value.num_chunks == 1 else value.combine_chunks()
    if not isinstance(value, arrow.Array) or str(value.type) not in _ARROW_OFFSETS or not len(value):
        return None
    if value.null_count:
        raise Error(
            f"{name!r} has {value.null_count} missing strings. Fill them in, as with fill_null('') or fillna('')."
        )
    _, offsets, data = value.buffers()
    bounds = np.frombuffer(offsets, _ARROW_OFFSETS[str(value.type)], value.offset + len(value) + 1)[value.offset :]
    return _addresses(value, data.address if data else 0, bounds[:-1], np.diff(bounds))
