"""Builds a function again for arguments of known shapes.

The builder folds whatever the sizes decide, and drops the requirements that hold. Loops and branches are traced again,
so a size of theirs that turns out not to vary becomes a number too.
"""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.backends.xla.capacities import overflow_code
from tfkiln.core import Builder, Tensor
from tfkiln.core.folding import objects
from tfkiln.ir import Function, Op, Shape, TensorType
from tfkiln.rewrite.rebuild import CoreRebuilder, start_rebuilding


class OutgrownError(Exception):
    """A buffer is longer than its capacity from the start. `code` is as from `overflow_code`."""

    def __init__(self, code: int) -> None:
        self.code = code


def specialise(function: Function, shapes: Sequence[Shape], capacities: Sequence[int] = ()) -> Function:
    """Raises `InvalidError` if the shapes break a requirement. Without `capacities`, lists still grow."""
    types = [TensorType(value.type.dtype, shape) for value, shape in zip(function.arguments, shapes, strict=True)]
    b, arguments = start_rebuilding(function, types)
    b.insert("func.return", _Specialiser(b, capacities).block(function.body, *arguments))
    return b.function


class _Specialiser(CoreRebuilder):
    def __init__(self, b: Builder, capacities: Sequence[int]) -> None:
        super().__init__(b)
        self.capacities = capacities

    def plain(self, op: Op, operands: list[Tensor]) -> Sequence[Tensor]:
        b, attrs = self.b, self.attrs(op)
        match op.kind:
            case "check":
                b.check(operands[0], attrs["message"], *operands[1:])
            case "require":
                b.require(attrs["left"], attrs["relation"], attrs["right"], attrs["message"], *attrs["shown"])
            case "slice":
                return [b.emit("slice", _covering(operands[0], **attrs), **attrs)]
            case "dims":
                return [b.from_dims(objects(attrs["values"], attrs["shape"]), attrs["dtype"])]
            case "grow":
                return [self._grow(operands[0], operands[1], **attrs)]
            case _:
                return super().plain(op, operands)
        return []

    def _grow(self, buffer: Tensor, rows: Tensor, family: int = 0) -> Tensor:
        length = buffer.shape[0]
        if not self.capacities or not isinstance(length, int):
            return core.grow(buffer, rows)
        b, capacity, count = self.b, self.capacities[family], len(self.capacities)
        known = max(length, 0 if rows.constant is None else int(rows.constant))
        if known > capacity:
            raise OutgrownError(known * count + family)
        if rows.constant is None:
            shown = overflow_code(rows, family, count)
            b.emit_all("check", rows <= capacity, shown, message="a list outgrew its buffer", reports=True)
        return core.pad_along(buffer, 0, 0, capacity - length)


def _covering(x: Tensor, starts: Shape, sizes: Shape, strides: Sequence[int]) -> Tensor:
    """Pad `x` to cover a slice that reaches past a buffer about to overflow.

    The result is discarded, but must compile.
    """
    windows = zip(x.shape, starts, sizes, strides, strict=True)
    excess = [start + (size - 1) * stride + 1 - extent if size != 0 else 0 for extent, start, size, stride in windows]
    return core.pad(x, [(0, max(count, 0) if isinstance(count, int) else 0) for count in excess])
