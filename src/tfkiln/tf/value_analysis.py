"""Lowers a function to core on the side, to learn what its values are without changing it.

It accepts control flow in functional or region form, and never fails. Where an op cannot be lowered, its results are
taken to be anything that their declared types allow.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from tfkiln.core import Builder, Lowered, NotConstantError, Tensor
from tfkiln.errors import Error
from tfkiln.ir import Block, Function, Module, Op, Region, Role, TensorType, UnrankedError, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import BOOL
from tfkiln.rewrite.rebuild import Rebuilder
from tfkiln.tf.lowering import all_lowerings, keep
from tfkiln.tf.validation import signature_fault
from tfkiln.tf.vocabulary import WRAPPERS

_CALLS = ("tf_device.cluster_func", "tf_device.launch_func")
_UNKNOWN = Op("analysis.unknown")


class ValueAnalysis(Rebuilder[Lowered]):
    """Calls `see` with what a value became, each time that its block is traced. A loop is traced several times."""

    def __init__(self, module: Module, see: Callable[[Value, Lowered], None], enters_callees: bool) -> None:
        super().__init__(Builder(Function("analysis", Region(Block()))))
        self.module = module
        self.see = see
        self.enters_callees = enters_callees
        self._call_stack: list[Function] = []

    def function(self, function: Function, *arguments: Lowered) -> list[Lowered]:
        """Arguments that are not given may be anything that their types allow."""
        self._call_stack.append(function)
        try:
            results = self.block(function.body, *arguments)
            for block in function.region.blocks[1:]:
                self.block(block)
        finally:
            self._call_stack.pop()
        return results

    def __getitem__(self, value: Value) -> Lowered:
        return self.values.get(value) or self._unknown(value.type)

    def define(self, old: Sequence[Value], new: Sequence[Lowered], binds: Collection[str] = ()) -> None:
        """The declared type stands in for a value that is missing from `new`, or that has lost its rank."""
        missing = [self._unknown(value.type) for value in old[len(new) :]]
        for value, lowered in zip(old, [*new, *missing], strict=False):
            if isinstance(lowered, Tensor) and lowered.type.dims is None and value.type.dims is not None:
                lowered = self._unknown(value.type)
            self.values[value] = lowered
            self.see(value, lowered)

    def truth(self, values: Sequence[Lowered]) -> Tensor:
        """Every path counts as one that may be taken."""
        return self._unknown(TensorType(BOOL, ()))

    def op(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered]:
        """What cannot be lowered gives no results, but its regions and callees are still analysed."""
        is_uneven = op.role is Role.LOOP and any(len(block.arguments) != len(operands) for block in op.blocks)
        if not is_uneven:
            with suppress(Error, NotConstantError, UnrankedError, _NotLoweredError):
                return super().op(op, operands)
        for block in op.blocks:
            self.block(block)
        for callee in filter(None, map(self._callee, functions_named(op))):
            self.function(callee)
        return ()

    def plain(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered]:
        if op.name in WRAPPERS:
            return [value for block in op.blocks for value in self.block(block)][: len(op.results)]
        if any(functions_named(op)):
            return self._functional(op, operands)
        if op.role is Role.CONSTANT:
            if not isinstance(op.attrs["value"], np.ndarray) or op.result.type.dtype.kind == "opaque":
                raise _NotLoweredError
            return [self.b.constant(op.attrs["value"])]
        if op.name == "tensor.cast":
            return operands
        if op.name == "tf.ReadVariableOp" and (held := op.operands[0].type.dtype.subtypes):
            return [self._unknown(type) for type in held]
        lowering = all_lowerings().get(op.kind) if op.name.startswith("tf.") else None
        if lowering is None or not op.spec.pure or signature_fault(op):
            raise _NotLoweredError
        return lowering(self.b, op, operands)

    def _functional(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered]:
        """A loop, a branch or a call that names functions and has no regions."""
        kind = op.kind.removeprefix("Stateless")
        names = [op.attrs[name].name for name in ("cond", "body")] if kind == "While" else list(functions_named(op))
        callees = [callee for callee in map(self._callee, names) if callee and len(callee.region.blocks) == 1]
        arguments = operands[1:] if kind in ("If", "Case") else operands
        if len(callees) < len(names) or any(len(callee.arguments) != len(arguments) for callee in callees):
            raise _NotLoweredError
        if kind == "While":
            condition, body = (partial(self.function, callee) for callee in callees)
            return self.loop(op, operands, condition, body)
        if kind in ("If", "Case") or op.role is Role.CALL or op.name in _CALLS:
            return self.branch(op, operands, [partial(self.function, callee, *arguments) for callee in callees])
        raise _NotLoweredError

    def _callee(self, name: str) -> Function | None:
        callee = self.module.functions.get(name) if self.enters_callees else None
        return callee if callee and callee.region.blocks and callee not in self._call_stack else None

    def _unknown(self, type: TensorType) -> Tensor:
        return keep(self.b, _UNKNOWN, (), [type])[0]


class _NotLoweredError(Exception):
    """Nothing is known of an op's results but their declared types."""
