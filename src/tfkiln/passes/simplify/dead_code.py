"""Removes what no result and no effect depends on."""

from collections.abc import Iterable

from tfkiln.ir import Block, Function, Module, Op, Role, Value
from tfkiln.ir.dependencies import functions_named, is_pure, symbol_sources, symbols_mentioned
from tfkiln.ir.dims import symbols_of
from tfkiln.passes.loops import carried_values


def remove_dead_code(function: Function, module: Module | None = None) -> None:
    """Erase unused pure ops, and unused results of loops and branches, even those that feed only each other.

    With `module`, a call of a pure function can go too.
    """
    live = _Liveness(function, module)
    for block in function.region.blocks:
        _sweep(block, live)


def remove_dead_functions(module: Module, roots: Iterable[str] | None = None) -> None:
    """Keep only the functions that `roots`, by default the entry points, can reach."""
    pending = [entry.function for entry in module.entry_points()] if roots is None else list(roots)
    reached = set()
    while pending:
        name = pending.pop()
        if name not in reached and name in module.functions:
            reached.add(name)
            pending.extend(callee for op in module.functions[name].walk() for callee in functions_named(op))
    module.functions = {name: function for name, function in module.functions.items() if name in reached}


def _carries(op: Op | None) -> bool:
    """Whether `op` is a loop or a branch whose results can be removed one by one."""
    if op is None or op.role not in (Role.LOOP, Role.BRANCH):
        return False
    if op.role is Role.BRANCH:
        return all(len(block.yielded) == len(op.results) for block in op.blocks)
    condition, body = op.blocks
    return len(condition.yielded) == 1 and len(op.operands) == len(op.results) == len(body.yielded)


class _Liveness:
    """Finds the live ops and values, by working backwards from the ops that have effects."""

    def __init__(self, function: Function, module: Module | None) -> None:
        self.marked: set[Op | Value] = set()
        self.pending: list[Op | Value] = []
        self.binders: dict[str, Value] = {}
        for op in function.walk():
            if op.binds:
                sources = symbol_sources(op.results)
                self.binders.update({name: sources[name][0] for name in op.binds})
            if op.role is Role.TERMINATOR or op.next is None:
                if op.block.op is None:
                    self.pending.append(op)
            elif not (op.spec.pure if op.regions else is_pure(op, module)):
                self.pending.append(op)
        while self.pending:
            item = self.pending.pop()
            if item in self.marked:
                continue
            self.marked.add(item)
            if isinstance(item, Op):
                self._mark_op(item)
            else:
                self._mark_value(item)

    def _mark_op(self, op: Op) -> None:
        if parent := op.block.op:
            self.pending.append(parent)
        if not _carries(op):
            self.pending += [*op.operands, *(block.last for block in op.blocks if block.last)]
            if self.binders:
                self._mark_symbols(symbols_mentioned(op))
        else:
            self.pending += op.operands if op.role is Role.BRANCH else op.blocks[0].yielded

    def _mark_value(self, value: Value) -> None:
        holder = value.owner if isinstance(value.owner, Op) else value.owner.op
        if holder is None:
            return
        self.pending.append(holder)
        if _carries(holder):
            index = value.index
            self.pending += [holder.results[index], *(op.operands[index] for op in carried_values.suppliers(holder))]
            self._mark_symbols(symbols_of(value.type.dims or ()))

    def _mark_symbols(self, names: Iterable[str]) -> None:
        self.pending += [self.binders[name] for name in names if name in self.binders]


def _sweep(block: Block, live: _Liveness) -> None:
    for op in reversed(block):
        if op not in live.marked and op is not block.last:
            op.erase()
            continue
        if _carries(op) and (dead := {index for index, result in enumerate(op.results) if result not in live.marked}):
            carried_values.drop(op, dead)
            op.binds = tuple(name for name in op.binds if name in symbol_sources(op.results))
        for inner in op.blocks:
            _sweep(inner, live)
