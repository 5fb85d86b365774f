"""Variables that nothing writes become constants."""

from collections.abc import Mapping

from tfkiln.ir import Array, Module, Op, TensorType, Value
from tfkiln.ir.dtypes import BOOL, dtype_of
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.state.aliases import Aliases, Resource

UNFROZEN = "tfkiln.unfrozen"
"""The attribute of a module that names variables to leave as they are, such as those to differentiate by."""
_READS = ("tf.ReadVariableOp", "tf.VarIsInitializedOp")


def drop_write_backs(module: Module) -> None:
    """A variable that is only ever assigned what was read from it never changes."""
    aliases = Aliases(module)
    for name, variable in module.variables.items():
        writes = [op for op in aliases.uses.get(name, ()) if op.name not in _READS]
        if variable.load and all(_writes_back(aliases, op, name) for op in writes):
            for op in writes:
                op.erase()


def _writes_back(aliases: Aliases, op: Op, name: str) -> bool:
    read = op.operands[1].producer("tf.ReadVariableOp") if op.name == "tf.AssignVariableOp" else None
    return read is not None and aliases.sole(op.operands[0]) == aliases.sole(read.operands[0]) == name


def freeze_variables(module: Module) -> None:
    """Replace the reads of each variable that no entry point writes with its saved value, as a constant."""
    aliases = Aliases(module)
    saved = {
        name: variable.load()
        for name, variable in module.variables.items()
        if variable.load
        and aliases.uses.get(name)
        and is_read_only(aliases, name)
        and name not in module.attrs.get(UNFROZEN, ())
    }
    freeze(module, aliases, saved)


def is_read_only(aliases: Aliases, resource: Resource) -> bool:
    return all(op.name in _READS and aliases.sole(op.operands[0]) is not None for op in aliases.uses[resource])


def freeze(module: Module, aliases: Aliases, arrays: Mapping[Resource, Array] | Mapping[str, Array]) -> None:
    """Replace the reads of these read-only resources. A function gets one constant for each, which shares the array."""
    reads: dict[Op, tuple[Resource, Array]] = {
        op: (resource, array) for resource, array in arrays.items() for op in aliases.uses[resource]
    }
    for function in module.functions.values():
        constants: dict[Resource, Value] = {}
        for op in function.walk():
            if op not in reads:
                continue
            resource, array = reads[op]
            if op.kind == "VarIsInitializedOp":
                op.replace([Emitter.ahead_of(op).constant(True, BOOL)])
                continue
            if resource not in constants:
                dtype = op.result.type.dtype if op.result.type.dtype.numpy == array.dtype else dtype_of(array)
                emit = Emitter(function.body, function.body.first, (op.operands[0].op or op).location)
                constants[resource] = emit.value("Const", [], TensorType(dtype, array.shape), value=array)
            op.replace([constants[resource]])
