"""Which resources a handle may stand for, followed through identities, calls, branches and loops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from tfkiln.ir import Function, Module, Op, Role, Value
from tfkiln.ir.dtypes import RESOURCE

Resource: TypeAlias = str | Value
"""A variable's name, or else the value in which a handle first appears."""


def is_handle(value: Value) -> bool:
    return value.type.dtype == RESOURCE


class Aliases:
    """The aliases within `functions`, by default all of `module`'s. It does not follow later edits."""

    def __init__(self, module: Module | None, functions: Iterable[Function] | None = None) -> None:
        self._callees = module.functions if module else {}
        self._flows: dict[Value, list[Value]] = defaultdict(list)
        self._resources: dict[Value, list[Resource]] = defaultdict(list)
        self.uses: dict[Resource, list[Op]] = defaultdict(list)
        """The ops that do more with a resource's handle than hand it on."""
        functions = list(self._callees.values() if functions is None else functions)
        ops = [op for function in functions for op in function.walk()]
        handed_on = {(user, source) for op in ops for user, source in self._link(op)}
        self.handles = handles = [value for value in _values(functions, ops) if is_handle(value)]
        targets = {target for targets in self._flows.values() for target in targets}
        for handle in handles:
            if handle not in targets:
                self._spread(handle)
        for handle in handles:
            for resource in self.of(handle):
                self.uses[resource] += [user for user in handle.users if (user, handle) not in handed_on]

    def of(self, handle: Value) -> list[Resource]:
        return self._resources.get(handle, [])

    def sole(self, handle: Value) -> Resource | None:
        """The resource that `handle` always stands for, if there is one."""
        resources = self.of(handle)
        return resources[0] if len(resources) == 1 else None

    def _link(self, op: Op) -> Iterator[tuple[Op, Value]]:
        for user, targets in self._handovers(op):
            sources = user.operands[1:] if op.role is Role.LOOP and user is op.blocks[0].last else user.operands
            for source, target in zip(sources, targets, strict=False):
                if is_handle(source):
                    self._flows[source].append(target)
                    yield user, source

    def _handovers(self, op: Op) -> list[tuple[Op, list[Value]]]:
        """Each op whose operands `op` passes on, with where they arrive."""
        if op.role is Role.IDENTITY:
            return [(op, op.results)]
        if op.role is Role.BRANCH:
            return [(block.terminator, op.results) for block in op.blocks]
        if op.role is Role.LOOP:
            condition, body = op.blocks
            places = condition.arguments, body.arguments, op.results
            passed = [(user, place) for user in (op, body.terminator) for place in places]
            return [*passed, (condition.terminator, op.results)]
        callee = self._callees.get(op.attrs[op.spec.callee].name) if op.role is Role.CALL else None
        if callee and len(callee.region.blocks) == 1:
            return [(op, callee.arguments), (callee.body.terminator, op.results)]
        return []

    def _spread(self, origin: Value) -> None:
        variable = origin.producer("tf.VarHandleOp")
        resource = (variable and variable.attrs.get("shared_name")) or origin
        pending = [origin]
        while pending:
            value = pending.pop()
            if resource not in self._resources[value]:
                self._resources[value].append(resource)
                pending += self._flows.get(value, ())


def _values(functions: Iterable[Function], ops: Iterable[Op]) -> Iterator[Value]:
    for function in functions:
        for block in function.region.blocks:
            yield from block.arguments
    for op in ops:
        yield from op.results
        for block in op.blocks:
            yield from block.arguments
