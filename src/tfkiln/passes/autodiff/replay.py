"""Builds a core function again, op by op, with its loops recording what their gradients will need."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor, definition_of
from tfkiln.core.lists.tensor_list import TensorList
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Dim, Op, Role, Value
from tfkiln.ir.attributes import substitute_attribute
from tfkiln.ir.dependencies import symbol_sources
from tfkiln.ir.dtypes import I32
from tfkiln.passes.autodiff.marks import GIVEN, with_gradient

_CHECKS = ("core.check", "core.require")


@dataclass(frozen=True)
class Tape:
    """How many turns a loop made, and what some values of its body were on each. What no gradient reads dies later."""

    turns: Tensor
    lists: dict[Value, TensorList]


@dataclass
class Replay:
    """Maps the old function's values and symbols to the new one's. `is_repeat` says that these ops have run before."""

    b: Builder
    active: Set[Value]
    is_repeat: bool = False
    values: ChainMap[Value, Tensor] = field(default_factory=ChainMap)
    sizes: ChainMap[str, Dim] = field(default_factory=ChainMap)
    tapes: dict[Op, Tape] = field(default_factory=dict)

    def __getitem__(self, value: Value) -> Tensor:
        return self.values[value]

    def nested(self, is_repeat: bool = False) -> Replay:
        values, sizes = self.values.new_child(), self.sizes.new_child()
        return replace(self, is_repeat=self.is_repeat or is_repeat, values=values, sizes=sizes, tapes={})

    def attrs(self, op: Op) -> dict[str, Any]:
        return {name: substitute_attribute(attribute, self.sizes) for name, attribute in op.attrs.items()}

    def define(self, values: Sequence[Value], tensors: Sequence[Tensor], binds: Sequence[str] = ()) -> None:
        for name, (value, axis) in symbol_sources(values).items():
            if name in binds:
                self.sizes[name] = tensors[values.index(value)].shape[axis]
        for value, tensor in zip(values, tensors, strict=True):
            dims = value.type.substitute(self.sizes).dims
            self.values[value] = tensor if dims in (None, tensor.type.dims) else core.conform(tensor, dims or ())

    def run(self, block: Block, record: bool = False, known: dict[Value, Tensor] | None = None) -> list[Tensor]:
        """Give what `block` yields. An op whose results are `known` is not run again."""
        for op in block.ops()[:-1]:
            self.b.location = op.location
            if known and op.results and op.results[0] in known:
                self.define(op.results, [known[result] for result in op.results], op.binds)
            elif not (self.is_repeat and op.name in _CHECKS):
                self.define(op.results, self._op(op, record), op.binds)
        return [self[value] for value in block.yielded]

    def entering(self, block: Block, carried: Sequence[Tensor], is_repeat: bool = False) -> Replay:
        """A replay for one turn of the loop that `block` is in."""
        assert block.op
        inner = self.nested(is_repeat)
        inner.define(block.arguments, carried, block.op.binds)
        return inner

    def _op(self, op: Op, record: bool) -> list[Tensor]:
        operands = [self[operand] for operand in op.operands]
        if op.role is Role.LOOP:
            return self._loop(op, operands, record and not self.active.isdisjoint(op.results))
        if op.role is Role.BRANCH:
            then, otherwise = op.blocks
            return core.branch(operands[0], lambda: self.nested().run(then), lambda: self.nested().run(otherwise))
        if op.name == GIVEN:
            return with_gradient(self.b, operands, op.attrs["targets"], partial(self.given, op.blocks[0]))
        if self.is_repeat and not op.spec.pure:
            raise UnsupportedError(
                f"{op.location}: the gradient would run this {op.kind} again, as it is in a branch or an inner loop.",
                "Move it out of there, and pass its result in.",
            )
        if definition_of(op):
            return self.b.emit_all(op.kind, *operands, **self.attrs(op))
        fresh = {name: self.b.function.fresh_symbol() for name in op.binds}
        types = [result.type.substitute(ChainMap[str, Dim](dict(fresh), self.sizes)) for result in op.results]
        return self.b.insert(op.name, operands, types, self.attrs(op), binds=tuple(map(str, fresh.values())))

    def given(self, block: Block, *gradients: Tensor) -> list[Tensor]:
        """Run the region of a mark, which the way forwards never does."""
        return replace(self.entering(block, gradients), is_repeat=False).run(block)

    def _loop(self, op: Op, initial: list[Tensor], record: bool) -> list[Tensor]:
        (condition, body), count = op.blocks, len(initial)
        recorded = _worth_recording(body) if record else []

        def proceed(_: Tensor, *carried: Any) -> Tensor:
            return self.entering(condition, carried[:count]).run(condition)[0]

        def step(turn: Tensor, *carried: Any) -> list[Any]:
            inner = self.entering(body, carried[:count])
            results = inner.run(body)
            lists = [items.push(inner[value]) for items, value in zip(carried[count:], recorded, strict=True)]
            return [turn + 1, *results, *lists]

        zero = self.b.constant(0, I32)
        empty = [TensorList.unset(value.type.dtype, zero, None) for value in recorded]
        turns, *results = core.while_loop(self.b, proceed, step, [zero, *initial, *empty])
        self.tapes[op] = Tape(turns, dict(zip(recorded, results[count:], strict=True)))
        return results[:count]


def _worth_recording(body: Block) -> list[Value]:
    """What the loop carries, and what it would be dear or wrong to compute again from that."""

    def is_kept(op: Op) -> bool:
        if op.kind in ("dynamic_slice", "gather"):
            return op.operands[0].block is body  # Or else all of a buffer would be recorded on each turn.
        return not op.regions and (op.kind in ("matmul", "conv", "conv_transpose", "grow") or not op.spec.pure)

    values = [*body.arguments, *(result for op in body if is_kept(op) for result in op.results)]
    if unranked := [value for value in values if value.type.dims is None]:
        raise UnsupportedError(
            f"{(unranked[0].op or body.terminator).location}: a gradient cannot record a value of unknown rank.",
            "Give it a shape with tf.ensure_shape.",
        )
    return values
