"""Finds the arrays that hold the same values, so that a file stores them once.

Signatures are compiled one by one, so each has its own copy of the weights that were folded or quantised.
"""

import hashlib
from collections.abc import Hashable

import numpy as np

from tfkiln.ir.attributes import attribute_key
from tfkiln.ir.dtypes import Array

_SAMPLED = 64
_ELEMENTS_AT_ONCE = 1 << 18


class ConstantPool:
    """An array is read whole only if a sample of it matches another's, so weights that differ stay on disk."""

    def __init__(self) -> None:
        self._keys: dict[Hashable, Hashable] = {}
        self._first_by_sample: dict[Hashable, Array] = {}
        self._digests: dict[Hashable, bytes] = {}

    def key(self, array: Array) -> Hashable:
        """Equal for arrays of the same dtype, shape and bytes."""
        address = attribute_key(array)
        if address not in self._keys:
            self._keys[address] = (
                address if array.dtype.hasobject or array.size <= _SAMPLED else self._by_content(array)
            )
        return self._keys[address]

    def _by_content(self, array: Array) -> Hashable:
        positions = np.linspace(0, array.size - 1, _SAMPLED).astype(np.intp)
        sample = array.dtype, array.shape, array[np.unravel_index(positions, array.shape)].tobytes()
        first = self._first_by_sample.setdefault(sample, array)
        if first is array or self._digest(first) == self._digest(array):
            return sample
        return sample, self._digest(array)

    def _digest(self, array: Array) -> bytes:
        address = attribute_key(array)
        if address not in self._digests:
            digest, rows = hashlib.sha256(), array.squeeze()
            step = max(1, _ELEMENTS_AT_ONCE * len(rows) // rows.size)
            for start in range(0, len(rows), step):
                digest.update(rows[start : start + step].tobytes())
            self._digests[address] = digest.digest()
        return self._digests[address]
