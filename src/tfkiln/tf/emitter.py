"""Inserts `tf.*` ops whose result types the caller knows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfkiln.ir import NOWHERE, Block, DType, Location, Op, Region, TensorType, Value
from tfkiln.ir.dtypes import I32


class Emitter:
    """Appends to `block`, or inserts before the op `before`. A name without a vocabulary is one of TensorFlow's."""

    def __init__(self, block: Block, before: Op | None = None, location: Location = NOWHERE) -> None:
        self.block = block
        self.before = before
        self.location = location

    @staticmethod
    def ahead_of(op: Op) -> "Emitter":
        return Emitter(op.block, op, op.location)

    @staticmethod
    def behind(op: Op) -> "Emitter":
        return Emitter(op.block, op.next, op.location)

    def op(
        self,
        name: str,
        operands: Iterable[Value] = (),
        types: Iterable[TensorType] = (),
        blocks: Iterable[Block] = (),
        /,
        **attrs: Any,
    ) -> Op:
        regions = [Region(block) for block in blocks]
        op = Op(name if "." in name else f"tf.{name}", operands, types, attrs, regions, self.location)
        return self.block.insert(op, self.before)

    def value(self, name: str, operands: Iterable[Value], type: TensorType, /, **attrs: Any) -> Value:
        return self.op(name, operands, [type], **attrs).result

    def constant(self, value: Any, dtype: DType = I32) -> Value:
        array = np.asarray(value, dtype.numpy)
        return self.value("Const", [], TensorType(dtype, array.shape), value=array)

    def retyped(self, values: Sequence[Value], types: Sequence[TensorType]) -> list[Value]:
        """The same tensors, cast to the exact types that MLIR wants at a call or a branch.

        Only the known shapes differ.
        """
        return [
            value if is_same_type(value.type, type) else self.value("Cast", [value], type, Truncate=False)
            for value, type in zip(values, types, strict=True)
        ]


def is_same_type(a: TensorType, b: TensorType) -> bool:
    """Unlike `==`, this also compares what a resource or a variant holds."""
    return a == b and a.dtype.subtypes == b.dtype.subtypes


def types_of(values: Iterable[Value]) -> list[TensorType]:
    return [value.type for value in values]
