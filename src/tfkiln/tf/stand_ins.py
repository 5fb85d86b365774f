"""Functions whose bodies only stand in for the op that their attribute `_implements` names.

TensorFlow has no kernel for such an op, so the model holds a body that gives zeros, for a converter to replace.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Function, Location, Op, Region, Role, TensorType, Value
from tfkiln.ir.dependencies import values_used
from tfkiln.ir.dtypes import RESOURCE
from tfkiln.tf.vocabulary import op_def

STAND_IN = "_stand_in"
"""Marks an op that has replaced such a body."""
DETECTOR = "TFLite_Detection_PostProcess"
"""The op that ends a detector. It gives four float32 tensors, and no registry describes it."""
_READS_ONLY_A_SHAPE = ("tf.ZerosLike", "tf.OnesLike", "tf.Fill")
_DEEPEST_CALL = 8

Callees = Callable[[str], Function | None]


def replace_stand_in(function: Function, kind: str, attrs: Mapping[str, Any], callees: Callees) -> None:
    """If the body of `function` is a stand-in, it becomes one op of type `kind`, which needs a lowering to compile."""
    if kind != DETECTOR and not _ignores_its_inputs(function, callees):
        return
    if op_def(kind):
        raise UnsupportedError(
            f"the function {function.name} claims to implement {kind}, but its body ignores its inputs.",
            "Export the model with a body that computes the result.",
        )
    body = Block(argument.type for argument in function.arguments)
    types = [TensorType(result.type.dtype) for result in function.results]
    op = Op(f"tf.{kind}", body.arguments, types, {**attrs, STAND_IN: True}, location=Location(kind, kind))
    body.insert(Op("func.return", body.insert(op).results))
    function.region = Region(body)


def _ignores_its_inputs(function: Function, callees: Callees) -> bool:
    inputs = [argument for argument in function.arguments if argument.type.dtype != RESOURCE]
    return bool(inputs) and len(function.region.blocks) == 1 and _values_read(function, callees).isdisjoint(inputs)


def _values_read(function: Function, callees: Callees, depth: int = 0) -> set[Value]:
    """Those whose elements reach a result, or a variable."""
    read = set(function.results)
    for op in reversed(function.body):
        if read.isdisjoint(op.results) and not any(value.type.dtype == RESOURCE for value in op.operands):
            continue
        callee = callees(op.attrs[op.spec.callee].name) if op.role is Role.CALL and depth < _DEEPEST_CALL else None
        if callee and len(callee.region.blocks) == 1:
            inner = _values_read(callee, callees, depth + 1)
            read.update(value for value, taken in zip(op.operands, callee.arguments, strict=False) if taken in inner)
        else:
            read.update(op.operands[1:] if op.name in _READS_ONLY_A_SHAPE else values_used(op))
    return read
