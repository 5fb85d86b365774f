"""A layer's constant weights as a matrix, in the precision that the model holds them in."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tfkiln import core
from tfkiln.backends.native.select import packing
from tfkiln.backends.native.select.plan import Plan
from tfkiln.core.quantized import NarrowWeights
from tfkiln.ir import Array, Op, Value


@dataclass(frozen=True)
class Matrix:
    values: Array
    """(depth, columns) of float32 or float16, or with `scales`, of int8."""
    scales: Array | None = None
    """A row for each block of the rows of `values`."""
    bits: int = 32

    @staticmethod
    def of(layer: Op) -> Matrix | None:
        """The second operand of a `core.matmul` or a `core.conv`, if it is one constant matrix or kernel."""
        narrow = NarrowWeights.of(layer.operands[1])
        values = narrow.values if narrow else _constant_behind(layer.operands[1])
        if values is None or values.size == 0 or (layer.kind == "matmul" and values.ndim > 2):
            return None
        if narrow and narrow.scales is not None and not narrow.is_symmetric:
            values, narrow = narrow.widened(), None
        scales = narrow.scales if narrow else None
        if layer.attrs.get("transpose_y"):
            values, scales = values.T, None if scales is None else scales.T
        if scales is not None:
            if scales.ndim > 2 and scales.size != scales.shape[-1]:
                return None
            scales = scales.reshape(-1, scales.shape[-1])
            scales = np.repeat(scales, values.shape[-1] // scales.shape[1], 1)
        return Matrix(values.reshape(-1, values.shape[-1]), scales, narrow.bits if narrow else 32)

    def widened(self) -> Array:
        if self.scales is None:
            return self.values.astype(np.float32, copy=False)
        widened: Array = self.values * np.repeat(self.scales, len(self.values) // len(self.scales), 0)
        return widened

    def pack(self, plan: Plan, groups: int) -> packing.Packed:
        def by_group(matrix: Array) -> Array:
            return matrix.reshape(len(matrix), groups, -1).swapaxes(0, 1)

        if self.scales is None:
            return plan.once(packing.pack_narrowly, by_group(self.values))
        in_nibbles = self.bits == 4 and len(self.values) // len(self.scales) % 2 == 0
        pack = packing.pack_int4 if in_nibbles else packing.pack_int8
        return plan.once(pack, by_group(self.values), by_group(self.scales))


def _constant_behind(value: Value) -> Array | None:
    """A constant, or a view of one that was too large to be worth folding."""
    views = []
    while op := value.producer("core.reshape", "core.transpose", "core.broadcast"):
        if not op.result.type.is_static:
            return None
        views.append(op)
        value = op.operands[0]
    array = value.constant
    for op in reversed(views):
        definition = core.definition_of(op)
        if array is not None and definition:
            (array,) = definition.run([array], op.attrs, [op.result.type])
    return array
