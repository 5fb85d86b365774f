"""A value together with the builder that is working on it, so that arithmetic reads as in NumPy."""

from __future__ import annotations

from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tfkiln.ir import Array, Dim, DType, Op, Shape, Symbolic, TensorType, Value
from tfkiln.ir.dims import ceil_div, product

if TYPE_CHECKING:
    from tfkiln.core.builder import Builder

Index: TypeAlias = Dim | slice | EllipsisType | None


class Tensor:
    """`==` is identity: compare elements with `core.equal`. `/` truncates integers; `//` and `%` round down."""

    __slots__ = ("builder", "value")
    __array_ufunc__ = None  # An array on the left of an operator leaves the work to this class.

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def type(self) -> TensorType:
        return self.value.type

    @property
    def dtype(self) -> DType:
        return self.value.type.dtype

    @property
    def shape(self) -> Shape:
        return self.value.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def constant(self) -> Array | None:
        return self.value.constant

    @property
    def splat(self) -> Any:
        """The one value that all elements are known to have, or None."""
        return splat_of(self.value)

    def producer(self, *kinds: str) -> Op | None:
        """The op that made this tensor, if it is one of these core ops."""
        op = self.value.op
        return op if op and op.kind in kinds and op.name.startswith("core.") else None

    def astype(self, dtype: DType) -> Tensor:
        return self if dtype == self.dtype else self.builder.emit("cast", self, dtype=dtype)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """Basic indexing with positive steps. Bounds may be symbolic, and are trusted, not clamped."""
        items = list(key if isinstance(key, tuple) else (key,))
        at = items.index(...) if ... in items else len(items)
        items[at : at + 1] = [slice(None)] * (self.rank - sum(item not in (None, ...) for item in items))
        windows, shape, extents = [], list[Dim](), iter(self.shape)
        for item in items:
            if isinstance(item, slice):
                extent, step = next(extents), item.step or 1
                start, stop = _position(item.start, 0, extent), _position(item.stop, extent, extent)
                shape.append(ceil_div(stop - start, step))
                windows.append((start, shape[-1], step))
            elif isinstance(item, int | Symbolic):
                windows.append((_position(item, 0, next(extents)), 1, 1))
            else:
                shape.append(1)
        sliced = self
        if windows != [(0, extent, 1) for extent in self.shape]:
            starts, sizes, strides = zip(*windows, strict=True)
            sliced = self.builder.emit("slice", self, starts=starts, sizes=sizes, strides=strides)
        return sliced if sliced.shape == tuple(shape) else self.builder.emit("reshape", sliced, shape=tuple(shape))

    def __add__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("div", self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("div", other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("floor_div", self, other)

    def __mod__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("floor_mod", self, other)

    def __pow__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("pow", self, other)

    def __and__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("and", self, other)

    def __or__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("or", self, other)

    def __xor__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("xor", self, other)

    def __lshift__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("shift_right", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return self.builder.elementwise("less_equal", other, self)

    def __neg__(self) -> Tensor:
        return self.builder.elementwise("neg", self)

    def __invert__(self) -> Tensor:
        return self.builder.elementwise("not", self)

    def __abs__(self) -> Tensor:
        return self.builder.elementwise("abs", self)

    def __repr__(self) -> str:
        return repr(self.value)


Operand: TypeAlias = Tensor | Dim | float | complex | Array
"""An operand that is not a tensor becomes a constant, with the dtype of the tensor beside it."""


def splat_of(value: Value) -> Any:
    """The one value that all the elements of a constant, or of a broadcast constant, have. None if there is none."""
    broadcast = value.producer("core.broadcast")
    array = (broadcast.operands[0] if broadcast else value).constant
    if array is None or array.size == 0:
        return None
    first = array.flat[0]
    return first if array.flat[-1] == first and np.all(array == first) else None


def _position(index: Dim | None, default: Dim, extent: Dim) -> Dim:
    return default if index is None else index + extent if isinstance(index, int) and index < 0 else index
