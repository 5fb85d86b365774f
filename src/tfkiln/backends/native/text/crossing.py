"""Passes strings between Python and a compiled function, which takes and gives them by their addresses."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.formats.string_arrays import ADDRESS
from tfkiln.ir import Array

SOURCE = "text_python.c"
_CONVERSION = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.py_object)


class Crossing:
    """`inputs` and `outputs` are the places of the function's string tensors. With any, its library has `SOURCE`."""

    def __init__(self, library: ctypes.CDLL, *sides: Sequence[tuple[str, int]]) -> None:
        self.inputs, self.outputs = ([at for at, (name, _) in enumerate(side) if name == "string"] for side in sides)
        if self.inputs or self.outputs:
            self._address_objects = _CONVERSION(("kiln_address_objects", library))
            self._address_padded = _CONVERSION(("kiln_address_padded", library))
            self._copy_out = _CONVERSION(("kiln_copy_strings", library))

    def around(self, function: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
        """`function`, taking any array that `formats.string_arrays.as_strings` gives."""

        def call(*arrays: Array) -> Sequence[Array]:
            arguments, owners = list(arrays), []
            for at in self.inputs:
                owner, arguments[at] = self._addresses(arrays[at])
                owners.append(owner)
            return function(*arguments)

        return call if self.inputs else function

    def _addresses(self, strings: Array) -> tuple[Array, Array]:
        """What keeps the bytes alive, and where they are."""
        if strings.dtype == ADDRESS:
            return strings, strings
        addresses = np.empty(strings.shape, ADDRESS)
        if strings.dtype.kind == "S":
            owner = np.ascontiguousarray(strings)
            self._address_padded(owner, addresses)
            return owner, addresses
        owner = strings.astype(object, "C")  # A copy, since another thread may replace the caller's elements.
        try:
            self._address_objects(owner, addresses)
        except (TypeError, UnicodeEncodeError) as error:
            raise InvalidError(f"an input must be strings, but {error}. Give bytes or str.") from None
        return owner, addresses

    def finish(self, results: Sequence[Array]) -> Sequence[Array]:
        """Copies the strings out. It must run before the function's memory is used for another call."""
        finished = list(results)
        for at in self.outputs:
            finished[at] = np.empty(results[at].shape, object)
            self._copy_out(results[at], finished[at])
        return tuple(finished)
