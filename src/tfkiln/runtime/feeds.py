"""Turns what a caller feeds into arrays of the types that a signature declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tfkiln.backends.target import Call
from tfkiln.errors import Error, did_you_mean
from tfkiln.formats.string_arrays import as_bytes, as_strings
from tfkiln.ir import Array, DType, TensorType
from tfkiln.ir.dims import substitute, symbol_name
from tfkiln.ir.dtypes import STRING


def whole_feed(given: Any, named: Mapping[str, Any], inputs: Collection[str]) -> Mapping[str, Any]:
    """A call's positional argument, which is a mapping or the one input that is not `named`, with its keywords."""
    if isinstance(given, Mapping) or hasattr(given, "columns"):  # A data frame maps names to columns too.
        return {**given, **named}
    unnamed = [name for name in inputs if name not in named]
    if len(unnamed) != 1:
        raise Error(f"this model takes {', '.join(map(repr, inputs)) or 'no inputs'}. Feed each input by its name.")
    return {unnamed[0]: given, **named}


def gather_feed(feed: Mapping[str, Any], types: Mapping[str, TensorType], defaults: Mapping[str, Array]) -> list[Array]:
    arrays = zip(gather_as_held(feed, types, defaults), types.values(), strict=True)
    return [as_bytes(array) if type.dtype == STRING else array for array, type in arrays]


def gather_as_held(
    feed: Mapping[str, Any], types: Mapping[str, TensorType], defaults: Mapping[str, Array]
) -> list[Array]:
    """As `gather_feed`, but strings stay in the form that the caller holds them in."""
    expected = ", ".join(f"{name} ({type})" for name, type in types.items()) or "no inputs"
    for name in feed:
        if name not in types:
            raise Error(f"there is no input {name!r}.{did_you_mean(name, types)} The model takes {expected}.")
    if missing := [name for name in types if name not in feed and name not in defaults]:
        raise Error(f"{', '.join(map(repr, missing))} must be fed. The model takes {expected}.")
    given = {**defaults, **feed}
    arrays = [
        as_strings(name, given[name]) if type.dtype == STRING else as_array(name, given[name], type.dtype)
        for name, type in types.items()
    ]
    check_shapes(types, arrays)
    return arrays


def as_array(name: str, value: Any, dtype: DType) -> Array:
    """Floats may lose precision; an integer's value never changes."""
    if dtype == STRING:
        return as_bytes(as_strings(name, value))
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise Error(f"{name!r} is not a rectangular array. Pad its rows to one length.") from error
    if given.dtype == dtype.numpy:
        return np.require(given, requirements=["C", "A"])
    if given.dtype.kind in "OSU" or (given.dtype.kind == "c" and not dtype.is_complex):
        raise Error(f"{name!r} must be {dtype}, but was given {given.dtype}. Convert it first.")
    with np.errstate(all="ignore"):
        array = given.astype(dtype.numpy, order="C")
        exact = given.dtype.kind in "iu" or dtype.kind in ("int", "uint", "bool")
        if exact and not (np.array_equal(array, given) and np.array_equal(array.real.astype(given.dtype), given)):
            raise Error(f"{name!r} must be {dtype}, which cannot hold these {given.dtype} values. Convert them first.")
    return array


def taking_any_strings(call: Call, types: Sequence[TensorType]) -> Call:
    """`call` takes strings only as arrays of `bytes`. The result takes all that `gather_as_held` gives."""
    are_strings = [type.dtype == STRING for type in types]

    def converting(*arrays: Array) -> Sequence[Array]:
        return call(*[as_bytes(x) if is_string else x for x, is_string in zip(arrays, are_strings, strict=True)])

    return converting if any(are_strings) else call


def fits(type: TensorType, array: Array) -> bool:
    """By rank and by fixed sizes."""
    if type.dims is None:
        return True
    pairs = zip(type.dims, array.shape, strict=False)
    return len(type.dims) == array.ndim and all(dim == size for dim, size in pairs if isinstance(dim, int))


def check_shapes(types: Mapping[str, TensorType], arrays: Sequence[Array]) -> None:
    sizes: dict[str, int] = {}
    for (name, type), array in zip(types.items(), arrays, strict=True):
        if type.dims is None:
            continue
        earlier = [f"{dim} is {sizes[str(dim)]}" for dim in type.dims if str(dim) in sizes]
        for dim, size in zip(type.dims, array.shape, strict=False):
            if key := symbol_name(dim):
                sizes.setdefault(key, size)
        if tuple(substitute(dim, sizes) for dim in type.dims) != array.shape:
            where = f", where {' and '.join(earlier)}" if earlier else ""
            raise Error(f"{name!r} has shape {list(array.shape)}, but must have shape {list(type.dims)}{where}.")
