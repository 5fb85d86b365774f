"""Writes into a module's types the shapes that lowering finds."""

from tfkiln.core import Lowered, Tensor
from tfkiln.ir import OPEN, BareType, Module, Op, Shape, TensorType, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.text.printer import function_types
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.value_analysis import ValueAnalysis
from tfkiln.tf.vocabulary import WRAPPERS


def infer_shapes(module: Module) -> None:
    """Refine every type that can be. A private function's arguments get the shapes that all of its calls agree on."""
    found: dict[Value, Shape | None] = {}

    def see(value: Value, lowered: Lowered) -> None:
        dims = lowered.type.dims if isinstance(lowered, Tensor) else None
        found[value] = _common(found.get(value, dims), dims)

    called = {name for op in module.walk() for name in functions_named(op)}
    for function in module.functions.values():
        if function.region.blocks and not (
            function.name in called and function.attrs.get("sym_visibility") == "private"
        ):
            ValueAnalysis(module, see, enters_callees=True).function(function)
    for value, dims in found.items():
        if _may_change(value):
            value.type = TensorType(value.type.dtype, _refined(value.type.dims, dims))
    for op in module.walk():
        _match_types(module, op)


def _common(a: Shape | None, b: Shape | None) -> Shape | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(ours if isinstance(ours, int) and ours == theirs else OPEN for ours, theirs in zip(a, b, strict=True))


def _refined(declared: Shape | None, found: Shape | None) -> Shape | None:
    if declared is None or found is None or len(declared) != len(found):
        return found if declared is None else declared
    return tuple(theirs if ours == OPEN else ours for ours, theirs in zip(declared, found, strict=True))


def _takes_any_shape(op: Op) -> bool:
    """Whether an op accepts a refined type.

    TensorFlow's do, while other dialects may insist on the types as written.
    """
    return op.name.startswith(("tf.", "tf_executor.", "func.")) or op.name in (
        *WRAPPERS,
        "tf_device.return",
        "tensor.cast",
    )


def _may_change(value: Value) -> bool:
    region = value.block.region
    if isinstance(value.type, BareType) or (region and len(region.blocks) > 1):
        return False
    return all(map(_takes_any_shape, [*value.users, *filter(None, [value.op or value.block.op])]))


def _match_types(module: Module, op: Op) -> None:
    """MLIR wants a call's types to be exactly its callee's, and a wrapper's to be what it yields."""
    if op.name in WRAPPERS:
        for result, value in zip(op.results, (value for block in op.blocks for value in block.yielded), strict=False):
            result.type = value.type
    elif op.name == "func.call" and (callee := module.functions.get(op.attrs["callee"].name)):
        inputs, outputs = function_types(callee)
        if (tuple(types_of(op.operands)), tuple(types_of(op.results))) != (inputs, outputs):
            emit = Emitter.ahead_of(op)
            call = emit.op(op.name, emit.retyped(op.operands, inputs), outputs, **op.attrs)
            op.replace(emit.retyped(call.results, types_of(op.results)))
