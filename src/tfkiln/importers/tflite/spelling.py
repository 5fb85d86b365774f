"""The table that spells each builtin operator in TensorFlow's ops, and the shorthand that its entries use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.ir import DType, Shape, TensorType, Value
from tfkiln.ir.dtypes import F32, I32, dtype_of
from tfkiln.tf.emitter import Emitter

_F = TypeVar("_F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Spelling:
    """`tf("Mul", x, 2.0)` emits an op of one result, whose type is the operator's unless `to` gives another.

    Python integers become int32. Floats take the operator's type, or float32 if that is no number's.
    """

    emit: Emitter
    types: Sequence[TensorType]
    operand_shapes: Sequence[Shape] = field(default=())
    result_shapes: Sequence[Shape] = field(default=())
    """Both as the file records them, which only old or custom operators depend on."""

    def __call__(self, kind: str, /, *operands: Any, to: DType | None = None, **attrs: Any) -> Value:
        return self.emit.value(kind, map(self.value, operands), TensorType(to) if to else self.types[0], **attrs)

    def all(self, kind: str, /, *operands: Any, **attrs: Any) -> list[Value]:
        return self.emit.op(kind, map(self.value, operands), self.types, **attrs).results

    def giving(self, *dtypes: DType) -> "Spelling":
        return Spelling(self.emit, list(map(TensorType, dtypes)))

    def value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.emit.constant(operand, dtype_of(operand))
        if isinstance(operand, float):
            return self.emit.constant(operand, self.types[0].dtype if self.types[0].dtype.is_numeric else F32)
        return self.emit.constant(operand, I32)

    def size(self, x: Value, axis: int) -> Value:
        return self("Gather", self("Shape", x, to=I32), axis, to=I32)

    def reshaped(self, x: Value, *sizes: Any) -> Value:
        return self("Reshape", x, self("Pack", *sizes, to=I32) if sizes else [], to=x.type.dtype)

    def biased(self, x: Value, bias: Value | None) -> Value:
        return x if bias is None else self("AddV2", x, bias)


SPELLINGS: dict[str, Callable[..., Any]] = {}
"""Each takes a `Spelling`, the operands (None for one left out) and the options, and gives the results."""


def reads(*kinds: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        SPELLINGS.update(dict.fromkeys(kinds, function))
        return function

    return register


def check_dtypes(operands: Sequence[Value], dtypes: Sequence[DType]) -> None:
    """For the ops that are tfkiln's own. TensorFlow's are checked against their definitions."""
    if [operand.type.dtype for operand in operands] != list(dtypes):
        raise ValueError("an operator has the wrong number or types of tensors")


def unreadable(what: str) -> UnsupportedError:
    return UnsupportedError(f"tfkiln cannot read {what}.", "Cut the model around it with --input and --output.")
