"""Builds a function again for arguments of known shapes.

The builder folds what the sizes decide and drops the requirements that hold. Tracing loops and branches afresh also
fixes those of their sizes that turn out not to vary.
"""

from collections.abc import Sequence
from functools import partial

from tfkiln import core
from tfkiln.backends.xla.capacities import overflow_code
from tfkiln.core import Builder, Tensor
from tfkiln.core.folding import objects
from tfkiln.ir import Block, Dim, Function, Op, Region, Role, Shape, TensorType, Value
from tfkiln.ir.attributes import substitute_attribute
from tfkiln.ir.dependencies import symbol_sources


class OutgrownError(Exception):
    """A buffer is longer than its capacity from the start. `code` is as from `overflow_code`."""

    def __init__(self, code: int) -> None:
        self.code = code


def specialise(function: Function, shapes: Sequence[Shape], capacities: Sequence[int] = ()) -> Function:
    """Raises `InvalidError` if the shapes break a requirement. Without `capacities`, lists still grow."""
    types = [TensorType(value.type.dtype, shape) for value, shape in zip(function.arguments, shapes, strict=True)]
    special = Function(function.name, Region(Block(types)), symbols_made=function.symbols_made)
    b = Builder(special)
    replay = _Replay(b, capacities)
    b.insert(
        "func.return",
        replay.block(function.body, list(symbol_sources(function.arguments)), *map(b.wrap, special.arguments)),
    )
    return special


class _Replay:
    def __init__(self, b: Builder, capacities: Sequence[int]) -> None:
        self.b = b
        self.capacities = capacities
        self.tensors: dict[Value, Tensor] = {}
        self.sizes: dict[str, Dim] = {}

    def block(self, block: Block, binds: Sequence[str], *arguments: Tensor) -> list[Tensor]:
        self._assign(block.arguments, arguments, binds)
        for op in block.ops()[:-1]:
            self.b.location = op.location
            self._assign(op.results, self._op(op), op.binds)
        return [self.tensors[value] for value in block.yielded]

    def _assign(self, values: Sequence[Value], tensors: Sequence[Tensor], binds: Sequence[str]) -> None:
        self.tensors.update(zip(values, tensors, strict=True))
        sources = symbol_sources(values) if binds else {}
        for name in binds:
            value, axis = sources[name]
            self.sizes[name] = self.tensors[value].shape[axis]

    def _op(self, op: Op) -> Sequence[Tensor]:
        b, operands = self.b, [self.tensors[operand] for operand in op.operands]
        if op.regions:
            first, second = (
                partial(self.block, block, op.binds if op.role is Role.LOOP else ()) for block in op.blocks
            )
            if op.role is Role.LOOP:
                return core.while_loop(b, lambda *carried: first(*carried)[0], second, operands)
            return core.branch(operands[0], first, second)
        attrs = {name: substitute_attribute(attribute, self.sizes) for name, attribute in op.attrs.items()}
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
            case "host_call":
                types = [result.type.substitute(self.sizes) for result in op.results]
                return b.insert(op.name, operands, types, attrs)
            case _:
                return b.emit_all(op.kind, *operands, **attrs)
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
    """A slice can reach past a buffer that is about to overflow. The result is then thrown away, but must compile."""
    windows = zip(x.shape, starts, sizes, strides, strict=True)
    excess = [start + (size - 1) * stride + 1 - extent if size != 0 else 0 for extent, start, size, stride in windows]
    return core.pad(x, [(0, max(count, 0) if isinstance(count, int) else 0) for count in excess])
