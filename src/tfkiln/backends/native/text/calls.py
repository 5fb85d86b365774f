"""The op that calls a text kernel, and the builder with which lowerings emit it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, DType, Function, Op, OpSpec, Shape, TensorType, Value
from tfkiln.ir.dtypes import I64, STRING
from tfkiln.ir.specs import register_spec
from tfkiln.tf.lowering import Lowering, keywords_of

_F = TypeVar("_F", bound=Callable[..., Any])

OPEN_TEXT = "native.open_text"
"""open_text(pool): the `kiln_text` of a call."""
TEXT_CALL = "native.text_call"
"""text_call(text, ...) {function, arguments}: calls a kernel, with the `kiln_text` before `arguments`."""
CHECKED_TEXT_CALL = "native.checked_text_call"
"""The same for a kernel that can refuse its input or has an effect, which must run even if nothing uses its results."""
register_spec(OPEN_TEXT, OpSpec(pure=True))
register_spec(TEXT_CALL, OpSpec(pure=True))
register_spec(CHECKED_TEXT_CALL, OpSpec(pure=False))

TEXT_TYPE = TensorType(I64, (8,))


def calls_text(op: Op) -> bool:
    """Two such ops cannot run at once, since they share the heap."""
    return any(inner.name in (TEXT_CALL, CHECKED_TEXT_CALL) for inner in op.walk())


class NoKernelError(Exception):
    """This use of an op is left to the host."""


def needs(condition: object) -> None:
    if not condition:
        raise NoKernelError


KERNELS: dict[str, Lowering] = {}


def text_kernel(*names: str) -> Callable[[_F], _F]:
    """As `tf.lowering.lowers`, for a function that takes a `TextBuilder`. It may raise `NoKernelError`."""

    def register(function: _F) -> _F:
        KERNELS.update(dict.fromkeys(names, Lowering(function, keywords_of(function))))
        return function

    return register


@dataclass(frozen=True)
class Out:
    """An argument that the kernel fills, and that becomes a result of the call."""

    dtype: DType
    shape: Shape


@dataclass(frozen=True)
class Address:
    """A tensor or an `Out`, once it has become an operand or a result of the op."""

    is_result: bool
    index: int


class Literal(NamedTuple):
    """A compound literal of C, such as a struct or an array."""

    type: str
    items: tuple[Any, ...]


def literal(type: str, *items: "Argument") -> Literal:
    return Literal(type, items)


Argument: TypeAlias = Tensor | Out | Literal | Dim | bytes | str | None
"""Tensors go by address, and so do bytes, as a string constant. A `str` names a constant of C, and None is NULL."""


class TextBuilder(Builder):
    """`layouts` keeps the tables that have been laid out, for other ops that read them."""

    def __init__(self, function: Function, text: Value, before: Op | None = None) -> None:
        super().__init__(function, before)
        self.text = self.wrap(text)
        self.layouts: dict[Value, Any] = {}

    def call(self, function: str, *arguments: Argument, checks: bool = False) -> list[Tensor]:
        """Gives a tensor for each `Out`."""
        operands, types = [self.text], list[TensorType]()

        def placed(argument: Argument) -> Any:
            if isinstance(argument, Literal):
                return Literal(argument.type, tuple(map(placed, argument.items)))
            if isinstance(argument, Out):
                types.append(TensorType(argument.dtype, argument.shape))
                return Address(True, len(types) - 1)
            if isinstance(argument, Tensor | bytes):
                operands.append(self.strings(argument) if isinstance(argument, bytes) else argument)
                return Address(False, len(operands) - 1)
            return "NULL" if argument is None else int(argument) if isinstance(argument, bool) else argument

        attrs = {"function": function, "arguments": tuple(map(placed, arguments))}
        return self.insert(CHECKED_TEXT_CALL if checks else TEXT_CALL, operands, types, attrs)

    def make(self, function: str, *arguments: Argument, checks: bool = False) -> Tensor:
        (result,) = self.call(function, *arguments, checks=checks)
        return result

    def each(self, function: str, x: Tensor, *more: Argument, gives: DType = STRING, checks: bool = False) -> Tensor:
        """Calls `function(count, x, *more, y)`, which has a result for each element of `x`."""
        return self.make(function, x.size, x, *more, Out(gives, x.shape), checks=checks)

    def count(self, function: str, x: Tensor, *more: Argument, checks: bool = False) -> "Rows":
        """Calls `function(count, x, *more, splits)`, which finds how many values each element of `x` gives."""
        return Rows(self, self.make(function, x.size, x, *more, Out(I64, (x.size + 1,)), checks=checks))

    def strings(self, value: bytes | Sequence[bytes]) -> Tensor:
        return self.emit("constant", value=np.array(value, object))

    def size(self, scalar: Tensor) -> Dim:
        """As `dim`, for a count that a kernel has made and so needs no check."""
        return self.emit("size", core.reshape(scalar, ())).shape[0]


class Rows:
    """The rows of a ragged tensor, by their int64 splits."""

    def __init__(self, b: TextBuilder, splits: Tensor) -> None:
        self.b, self.splits, self.count = b, splits, splits.size - 1
        self.total = b.size(core.slice_along(splits, 0, self.count, 1))

    def lengths(self) -> Tensor:
        return core.slice_along(self.splits, 0, 1, self.count) - core.slice_along(self.splits, 0, 0, self.count)

    def longest(self) -> Tensor:
        return core.maximum(core.reduce(self.lengths(), "max"), 0)

    def indices(self) -> Tensor:
        return self.b.make("kiln_row_indices", self.count, self.splits, Out(I64, (self.total, 2)))

    def sparse(self, values: Tensor) -> list[Tensor]:
        """The indices, the values and the dense shape of the matrix whose rows these are."""
        return [self.indices(), values, core.stack([self.b.from_dims(self.count, I64), self.longest()])]

    def padded(self, values: Tensor, columns: Dim, fill: Tensor) -> Tensor:
        width = 8 if values.dtype == STRING else values.dtype.bits // 8
        matrix = Out(values.dtype, (self.count, columns))
        return self.b.make("kiln_pad_ragged", self.count, self.splits, values, width, columns, fill, matrix)


def encoded(attribute: str | bytes) -> bytes:
    return attribute.encode(errors="surrogateescape") if isinstance(attribute, str) else attribute


def single(x: Tensor) -> Tensor:
    needs(x.size == 1)
    return x


def constant_strings(b: Builder, tensors: Sequence[Tensor]) -> Iterator[bytes]:
    for tensor in tensors:
        yield from np.ravel(np.array(b.static(tensor), object))
