"""Spells as `tfl.control_node` ops the order that the TFLite back end writes into a file as control edges."""

from tfkiln.backends.tflite.ordering import must_keep_its_place
from tfkiln.ir import Block, Module, Op, Value
from tfkiln.ir.dtypes import RESOURCE
from tfkiln.ir.specs import OPAQUE
from tfkiln.ir.text.forms.tensorflow import TFL_CONTROL
from tfkiln.tf.emitter import Emitter, types_of

_CONTROL_FLOW = ("tf.If", "tf.While", "tf.IfRegion", "tf.WhileRegion")


def pin_ops_with_effects(module: Module) -> None:
    for block in (block for function in module.functions.values() for block in function.region.blocks):
        previous: list[Value] = []
        for op in block.ops()[:-1]:
            if op.name == "tfl.control_node":
                previous = op.results[-1:]
            elif must_keep_its_place(op) or _is_pinned_upstream(op):
                previous = _wrap(op, previous).results[-1:]


def _is_pinned_upstream(op: Op) -> bool:
    """Upstream also pins whatever touches a resource, and the `tf.*` ops with effects that have not been converted."""
    if any(value.type.dtype == RESOURCE for value in (*op.operands, *op.results)):
        return True
    has_effect = op.spec is not OPAQUE and not op.spec.pure
    return op.name in _CONTROL_FLOW or (has_effect and not op.name.startswith("tfl."))


def _wrap(op: Op, after: list[Value]) -> Op:
    body = Block()
    node = Emitter.ahead_of(op).op("tfl.control_node", after, [*types_of(op.results), TFL_CONTROL], [body])
    for result, output in zip(op.results, node.results, strict=False):
        result.replace_uses(output)
    body.insert(op)
    body.insert(Op("tfl.yield", op.results))
    return node
