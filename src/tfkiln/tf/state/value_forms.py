"""Every op on a variable becomes reads, a pure op on values, and assignments."""

from tfkiln.ir import DType, Module, Op, TensorType, Value
from tfkiln.ir.dtypes import F32, I64
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf.lowerings.state import value_form
from tfkiln.tf.state.aliases import Aliases, is_handle
from tfkiln.tf.state.lifting import ASSIGN, READ

_TWINS = {
    "ResourceScatterNdUpdate": "TensorScatterUpdate",
    "ResourceScatterNdAdd": "TensorScatterAdd",
    "ResourceScatterNdSub": "TensorScatterSub",
    "ResourceScatterNdMin": "TensorScatterMin",
    "ResourceScatterNdMax": "TensorScatterMax",
    "ResourceStridedSliceAssign": "TensorStridedSliceUpdate",
}
"""Updates for which TensorFlow itself has an op that gives the new value."""


def expose_accesses(module: Module) -> None:
    """Rewrite every op on a variable as reads, a pure op on the values, and assignments."""
    aliases = Aliases(module)
    for op in dict.fromkeys(user for handle in aliases.handles for user in handle.users):
        emit, kind = Emitter.ahead_of(op), op.kind
        if kind == "VariableShape":
            value = _read(emit, op.operands[0], _dtype_held(module, aliases, op.operands[0]))
            op.replace(emit.op("Shape", [value], types_of(op.results)).results)
        elif kind in ("ResourceGather", "ResourceGatherNd"):
            op.replace(_gather(emit, op))
        elif kind == "_ReadVariablesOp":
            op.replace([_read(emit, handle, x.type.dtype) for handle, x in zip(op.operands, op.results, strict=True)])
        elif kind == "DisableCopyOnRead":
            op.erase()
        elif kind in _TWINS or value_form(kind) in all_lowerings():
            op.replace(_update(emit, op))


def _read(emit: Emitter, handle: Value, dtype: DType) -> Value:
    return emit.value(READ, [handle], TensorType(dtype), dtype=dtype)


def _dtype_held(module: Module, aliases: Aliases, handle: Value) -> DType:
    """Any dtype will do for a handle from elsewhere, since only the shape of its value is wanted."""
    variables = (module.variables.get(name) for name in aliases.of(handle) if isinstance(name, str))
    return next((variable.type.dtype for variable in variables if variable), F32)


def _gather(emit: Emitter, op: Op) -> list[Value]:
    attrs = vocabulary.attributes(op)
    operands, types = [_read(emit, op.operands[0], attrs["dtype"]), op.operands[1]], types_of(op.results)
    if op.kind == "ResourceGatherNd":
        return emit.op("GatherNd", operands, types).results
    return emit.op(
        "GatherV2", [*operands, emit.constant(attrs["batch_dims"])], types, batch_dims=attrs["batch_dims"]
    ).results


def _update(emit: Emitter, op: Op) -> list[Value]:
    """The pure op gives a new value for each handle, then the op's own results."""
    attrs = vocabulary.attributes(op)
    dtype = I64 if op.kind.startswith(("Rng", "Stateful")) else attrs.get("dtype") or attrs["T"]
    handles = list(filter(is_handle, op.operands))
    operands = [_read(emit, operand, dtype) if is_handle(operand) else operand for operand in op.operands]
    types = [TensorType(dtype)] * len(handles) + types_of(op.results)
    attrs.pop("_output_shapes", None)
    results = emit.op(_TWINS.get(op.kind) or value_form(op.kind), operands, types, **attrs).results
    for handle, value in zip(handles, results, strict=False):
        emit.op(ASSIGN, [handle, value], dtype=dtype)
    return results[len(handles) :]
