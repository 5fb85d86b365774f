"""Builds a function again, op by op, through a builder that infers types and folds as it goes.

Lowering, specialising for known shapes, differentiating and analysing values all work this way. Each is a subclass
that says what an op without regions becomes. The map from old values to new ones, and the tracing of loops and
branches until their types settle, are here.
"""

import copy
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from functools import partial
from typing import Any, Generic, Self, TypeVar

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor, definition_of
from tfkiln.ir import OPEN, Block, Dim, Function, Op, Region, Role, TensorType, Value
from tfkiln.ir.attributes import substitute_attribute
from tfkiln.ir.dependencies import symbol_sources

_New = TypeVar("_New", bound=Lowered)


def bind_open_sizes(function: Function, types: Iterable[TensorType]) -> tuple[list[TensorType], tuple[str, ...]]:
    """`types` with a fresh symbol of `function` for each `OPEN` size, and the names of those symbols."""
    names: list[str] = []

    def bound(dim: Dim) -> Dim:
        if dim == OPEN:
            dim = function.fresh_symbol()
            names.append(str(dim))
        return dim

    bound_types = [
        TensorType(type.dtype, tuple(map(bound, type.shape))) if OPEN in (type.dims or ()) else type for type in types
    ]
    return bound_types, tuple(names)


def start_rebuilding(source: Function, argument_types: Iterable[TensorType]) -> tuple[Builder, list[Tensor]]:
    """A builder for an empty function with the name of `source`, and that function's arguments."""
    function = Function(source.name, Region(Block()), symbols_made=source.symbols_made)
    b, (types, _) = Builder(function), bind_open_sizes(function, argument_types)
    return b, [b.wrap(function.body.add_argument(type)) for type in types]


class Rebuilder(ABC, Generic[_New]):
    """`values` says what each old value has become. A loop's regions are traced several times, and the last stands."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.values: MutableMapping[Value, _New] = {}

    def __getitem__(self, value: Value) -> _New:
        return self.values[value]

    def define(self, old: Sequence[Value], new: Sequence[_New], binds: Collection[str] = ()) -> None:
        """Record what values have become. `binds` names the symbols that their types give a size to."""
        self.values.update(zip(old, new[: len(old)], strict=True))

    def block(self, block: Block, *arguments: _New) -> list[_New]:
        """Rebuild all but the terminator, and give what that yields."""
        self.define(block.arguments, arguments, block.op.binds if block.op else symbol_sources(block.arguments))
        for op in block.ops()[:-1]:
            self.b.location = op.location
            self.visit(op)
        return [self[value] for value in block.yielded] if block.last else []

    def visit(self, op: Op) -> None:
        self.define(op.results, self.op(op, [self[operand] for operand in op.operands]), op.binds)

    def op(self, op: Op, operands: list[_New]) -> Sequence[_New]:
        if op.role is Role.LOOP:
            condition, body = (partial(self.region, block) for block in op.blocks)
            return self.loop(op, operands, condition, body)
        if op.role is Role.BRANCH:
            return self.branch(op, operands, [partial(self.region, block) for block in op.blocks])
        return self.plain(op, operands)

    def region(self, block: Block, *arguments: _New) -> list[_New]:
        """Rebuild a region of a loop or a branch."""
        return self.block(block, *arguments)

    def loop(
        self, op: Op, initial: list[_New], condition: Callable[..., list[_New]], body: Callable[..., list[_New]]
    ) -> list[_New]:
        return core.while_loop(self.b, lambda *carried: self.truth(condition(*carried)), body, initial)

    def branch(self, op: Op, operands: list[_New], arms: Sequence[Callable[[], list[_New]]]) -> list[_New]:
        """More than two arms become a chain of tests. The last arm is taken if no test holds."""

        def starting_at(index: int) -> list[_New]:
            if index == len(arms) - 1:
                return arms[index]()
            self.b.location = op.location
            return core.branch(self.takes_arm(op, operands, index), arms[index], partial(starting_at, index + 1))

        return starting_at(0)

    def truth(self, values: Sequence[_New]) -> Tensor:
        """A scalar bool, from what a loop's condition yields or from a branch's operands."""
        assert isinstance(values[0], Tensor)
        return values[0]

    def takes_arm(self, op: Op, operands: list[_New], index: int) -> Tensor:
        return self.truth(operands)

    @abstractmethod
    def plain(self, op: Op, operands: list[_New]) -> Sequence[_New]:
        """What an op that is neither a loop nor a branch becomes."""


class CoreRebuilder(Rebuilder[Tensor]):
    """From core to core. `sizes` says what each old symbol has become."""

    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self.values: ChainMap[Value, Tensor] = ChainMap()
        self.sizes: ChainMap[str, Dim] = ChainMap()

    def nested(self) -> Self:
        """A rebuilder that knows all that this one does, and keeps what it learns to itself."""
        inner = copy.copy(self)
        inner.values, inner.sizes = self.values.new_child(), self.sizes.new_child()
        return inner

    def define(self, old: Sequence[Value], new: Sequence[Tensor], binds: Collection[str] = ()) -> None:
        self.values.update(zip(old, new, strict=True))
        for name, (value, axis) in symbol_sources(old if binds else ()).items():
            if name in binds:
                self.sizes[name] = self[value].shape[axis]

    def attrs(self, op: Op) -> dict[str, Any]:
        return {name: substitute_attribute(attribute, self.sizes) for name, attribute in op.attrs.items()}

    def plain(self, op: Op, operands: list[Tensor]) -> Sequence[Tensor]:
        """A core op is emitted afresh. Any other is copied, with new names for the symbols that it binds."""
        if definition_of(op):
            return self.b.emit_all(op.kind, *operands, **self.attrs(op))
        fresh: dict[str, Dim] = {name: self.b.function.fresh_symbol() for name in op.binds}
        types = [result.type.substitute(self.sizes.new_child(fresh)) for result in op.results]
        return self.b.insert(op.name, operands, types, self.attrs(op), binds=tuple(map(str, fresh.values())))
