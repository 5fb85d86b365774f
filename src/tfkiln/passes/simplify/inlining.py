"""Replaces calls with their callees' bodies."""

from tfkiln.ir import Block, Function, Location, Module, Op, Role
from tfkiln.ir.cloning import Cloner


def inline_calls(module: Module) -> None:
    """Inline every call but those of a function without a body, or of one that is already being inlined there."""
    entries = [entry.function for entry in module.entry_points()]
    for name in entries or list(module.functions):
        inline_calls_in(module.functions[name], module)


def inline_calls_in(function: Function, module: Module) -> None:
    pending = [(op, frozenset([function.name])) for op in function.walk() if op.role is Role.CALL]
    while pending:
        call, callers = pending.pop()
        callee = module.functions.get(call.attrs[call.spec.callee].name)
        if callee is None or len(callee.region.blocks) != 1 or callee.name in callers:
            continue
        scratch = Block()
        cloner = Cloner(dict(zip(callee.arguments, call.operands, strict=True)), rebind_in=function)
        results = cloner.inline(callee.body, scratch)
        for op in scratch.walk():
            op.location = _within(call, op.location)
            if op.role is Role.CALL:
                pending.append((op, callers | {callee.name}))
        for op in scratch:
            call.block.insert(op, call)
        call.replace(results)


def _within(call: Op, location: Location) -> Location:
    """A call's name is kept as a scope, less the part that TensorFlow made up."""
    scope = call.location.layer.rpartition("/")[0]
    if not scope or location.layer.startswith(scope):
        return location
    return Location(f"{scope}/{location.layer}", location.kind)
