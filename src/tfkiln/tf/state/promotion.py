"""Mutable variables become arguments and results of the entry points."""

from collections.abc import Collection
from dataclasses import replace

from tfkiln.ir import OPEN, Function, Module, Op, PartialShape, Signature, Value, Variable
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.state.aliases import Aliases
from tfkiln.tf.state.handles import ACCESSES, gather_handles
from tfkiln.tf.state.initialisation import track_initialisation
from tfkiln.tf.state.lifting import ASSIGN, forward_accesses, lift_all


def promote_variables(module: Module) -> None:
    """Make each mutable variable an argument of the entry points that read it, and a result of those that write it.

    A variable stays with the host if a host op takes its handle, or if a function that a host op applies names it.
    """
    entries = {entry.function: module.functions[entry.function] for entry in module.entry_points()}
    uses = _promotable(module, entries.values())
    for name, ops in uses.items():
        module.variables[name] = _with_shapes_held(module.variables[name], ops)
    names = {*uses, *track_initialisation(module, uses)}
    promoted = {name: _promote(function, module, names) for name, function in entries.items()}
    # Nothing can see a variable that no one reads and that no checkpoint holds, such as a temporary one.
    visible = {name for reads, _ in promoted.values() for name in reads}
    visible |= {name for name in names if module.variables[name].load}
    for entry_name, (_, writes) in promoted.items():
        terminator = entries[entry_name].body.terminator
        terminator.set_operands(
            [*terminator.operands, *(writes[name].operands[1] for name in writes if name in visible)]
        )
        for write in writes.values():
            write.erase()

    def with_state(entry: Signature) -> Signature:
        reads, writes = promoted[entry.function]
        written = (name for name in writes if name in visible)
        return replace(entry, reads=(*entry.reads, *reads), writes=(*entry.writes, *written))

    module.signatures = {key: with_state(entry) for key, entry in module.signatures.items()}
    module.initializer = module.initializer and with_state(module.initializer)


def _promotable(module: Module, entries: Collection[Function]) -> dict[str, list[Op]]:
    """The variables that only the entry points access, each through its own handle, with the ops that do."""
    aliases = Aliases(module)
    elsewhere = {op for function in module.functions.values() if function not in entries for op in function.walk()}
    return {
        name: ops
        for name in module.variables
        if (ops := aliases.uses.get(name))
        and all(op.name in ACCESSES and op.operands[0].producer("tf.VarHandleOp") and op not in elsewhere for op in ops)
    }


def _with_shapes_held(variable: Variable, uses: list[Op]) -> Variable:
    """Check each assignment against the shape that the compiled function takes the variable to have."""
    writes, dims = [op for op in uses if op.name == ASSIGN], variable.type.dims
    if dims is None:
        return variable
    if any(op.location.kind == "Assign" and not op.attrs.get("validate_shape", True) for op in writes):
        dims = (OPEN,) * len(dims)  # This is how TensorFlow 1 says that a variable changes its shape.
    for op in writes:
        handle, value = op.operands
        op.set_operands(
            [handle, Emitter.ahead_of(op).value("EnsureShape", [value], value.type, shape=PartialShape(dims))]
        )
    return replace(variable, type=replace(variable.type, dims=dims))


def _promote(function: Function, module: Module, names: Collection[str]) -> tuple[list[str], dict[str, Op]]:
    """Add an argument for each variable that is read before it is written. Gives those, and the last writes."""
    handles: dict[Value, str] = {handle: name for name, handle in gather_handles(function, names).items()}
    lift_all(function, handles)
    found = forward_accesses(function.body, handles)
    reads, writes = [], {}
    for handle, name in handles.items():
        if (accesses := found.get(handle)) is None:
            continue
        if accesses.read:
            accesses.read.replace([function.body.add_argument(module.variables[name].type)])
            reads.append(name)
        if accesses.write:
            writes[name] = accesses.write
    return reads, writes
