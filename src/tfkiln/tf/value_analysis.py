"""Lowers a function to core on the side, to learn what its values are without changing it.

It takes TensorFlow's dialects as they come, functional or not, and stops at nothing: what cannot be lowered is taken
to be what its type says.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Lowered, NotConstantError, Tensor
from tfkiln.errors import Error
from tfkiln.ir import Block, Function, Module, Op, Region, Role, TensorType, UnrankedError, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import BOOL
from tfkiln.tf.lowering import all_lowerings, keep
from tfkiln.tf.validation import signature_fault
from tfkiln.tf.vocabulary import WRAPPERS

_CALLS = ("tf_device.cluster_func", "tf_device.launch_func")
_ANYTHING = Op("shadow.anything")


class Shadow:
    """`see` is told what a value became, each time that its block is walked. A loop's body is walked several times."""

    def __init__(self, module: Module, see: Callable[[Value, Lowered], None], enters_callees: bool) -> None:
        self.module = module
        self.see = see
        self.enters_callees = enters_callees
        self.b = Builder(Function("shadow", Region(Block())))
        self._values: dict[Value, Lowered] = {}
        self._active: list[Function] = []

    def function(self, function: Function, arguments: Sequence[Lowered] | None = None) -> list[Lowered]:
        """Without `arguments`, they may be anything that their types allow."""
        self._active.append(function)
        try:
            results = self._block(function.body, *(arguments or self._anything(function.arguments)))
            for block in function.region.blocks[1:]:
                self._block(block, *self._anything(block.arguments))
        finally:
            self._active.pop()
        return results

    def _anything(self, values: Sequence[Value]) -> list[Tensor]:
        return keep(self.b, _ANYTHING, (), [value.type for value in values])

    def _block(self, block: Block, *arguments: Lowered) -> list[Lowered]:
        self._learn(block.arguments, arguments)
        for op in block.ops()[:-1]:
            self.b.location = op.location
            self._learn(op.results, self._op(op))
        return self._known(block.yielded) if block.last else []

    def _learn(self, values: Sequence[Value], found: Sequence[Lowered]) -> None:
        for value, lowered in zip(values, [*found, *self._anything(values[len(found) :])], strict=False):
            if isinstance(lowered, Tensor) and lowered.type.dims is None and value.type.dims is not None:
                (lowered,) = self._anything([value])
            self._values[value] = lowered
            self.see(value, lowered)

    def _known(self, values: Sequence[Value]) -> list[Lowered]:
        return [self._values.get(value) or self._anything([value])[0] for value in values]

    def _op(self, op: Op) -> Sequence[Lowered]:
        with suppress(Error, NotConstantError, UnrankedError):
            if (results := self._lowered(op, self._known(op.operands))) is not None:
                return results
        for block in op.blocks:
            self._block(block, *self._anything(block.arguments))
        for callee in filter(None, map(self._callee, functions_named(op))):
            self.function(callee)
        return ()

    def _callee(self, name: str) -> Function | None:
        callee = self.module.functions.get(name) if self.enters_callees else None
        return callee if callee and callee.region.blocks and callee not in self._active else None

    def _lowered(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered] | None:
        if op.name in WRAPPERS:
            return [value for block in op.blocks for value in self._block(block)][: len(op.results)]
        if op.role is Role.LOOP and all(len(block.arguments) == len(operands) for block in op.blocks):
            return self._loop(*(partial(self._block, block) for block in op.blocks), operands=operands)
        if op.role is Role.BRANCH:
            return self._any_of([partial(self._block, block) for block in op.blocks])
        if any(functions_named(op)):
            return self._functional(op, operands)
        if op.role is Role.CONSTANT:
            is_plain = isinstance(op.attrs["value"], np.ndarray) and op.result.type.dtype.kind != "opaque"
            return [self.b.constant(op.attrs["value"])] if is_plain else None
        if op.name == "tensor.cast":
            return operands
        if op.name == "tf.ReadVariableOp" and (held := op.operands[0].type.dtype.subtypes):
            return keep(self.b, _ANYTHING, (), held)
        lowering = all_lowerings().get(op.kind) if op.name.startswith("tf.") else None
        return lowering(self.b, op, operands) if lowering and op.spec.pure and not signature_fault(op) else None

    def _functional(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered] | None:
        kind = op.kind.removeprefix("Stateless")
        names = [op.attrs[name].name for name in ("cond", "body")] if kind == "While" else list(functions_named(op))
        callees = [callee for callee in map(self._callee, names) if callee and len(callee.region.blocks) == 1]
        arguments = operands[kind in ("If", "Case") :]
        if len(callees) < len(names) or any(len(callee.arguments) != len(arguments) for callee in callees):
            return None
        if kind == "While":
            return self._loop(*(partial(self._called, callee) for callee in callees), operands=operands)
        if kind in ("If", "Case") or op.role is Role.CALL or op.name in _CALLS:
            return self._any_of([partial(self.function, callee, arguments) for callee in callees])
        return None

    def _called(self, function: Function, *arguments: Lowered) -> list[Lowered]:
        return self.function(function, arguments)

    def _unknown_truth(self) -> Tensor:
        return keep(self.b, _ANYTHING, (), [TensorType(BOOL, ())])[0]

    def _loop(self, *parts: Callable[..., list[Lowered]], operands: list[Lowered]) -> list[Lowered]:
        condition, body = parts

        def proceed(*carried: Lowered) -> Tensor:
            condition(*carried)
            return self._unknown_truth()

        return core.while_loop(self.b, proceed, body, operands)

    def _any_of(self, arms: Sequence[Callable[[], list[Lowered]]]) -> list[Lowered]:
        first, *rest = arms
        return core.branch(self._unknown_truth(), first, partial(self._any_of, rest)) if rest else first()
