"""Marks on `tf.*` ops that carry TensorFlow's gradients through lowering. Only a model to differentiate gets them.

A mark is an op that passes its operands on unchanged. Each lowers to one of the core marks in `marks.py`.
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from tfkiln.autodiff import marks
from tfkiln.autodiff.activity import is_differentiable
from tfkiln.autodiff.protocol import RULES, Sparse, Step
from tfkiln.autodiff.rules.tensorflow import WITH_STATISTICS
from tfkiln.core import Builder, NotConstantError, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Function, Op, Role, SymbolRef, Value
from tfkiln.rewrite.patterns import node, one_of, var
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.lowering import lowers

OVERRIDE = "_gradient_op_type"
"""The attribute with which `tf.custom_gradient` and `gradient_override_map` name another gradient for an op."""

_SCALED = one_of(var("x"), node("tf.Mul", var("x"), var("beta")), node("tf.Mul", var("beta"), var("x")))
_SWISH = node("tf.Mul", var("x"), node("tf.Sigmoid", _SCALED))


def _mark(op: Op, build: Callable[[Emitter, list[Value]], Op]) -> None:
    """`build` passes the op's results, then its operands, through a mark. An IdentityN's results are both already."""
    users = [list(result.users) for result in op.results]
    marked = build(Emitter.behind(op), [*op.results, *(() if op.kind == "IdentityN" else op.operands)])
    for old, new, earlier in zip(op.results, marked.results, users, strict=False):
        for user in earlier:
            user.replace_operand(old, new)


def _mark_as(op: Op, kind: str, **attrs: Any) -> None:
    _mark(op, lambda emit, values: emit.op(kind, values, types_of(values), **attrs))


def refuse(op: Op, cause: str, remedy: str) -> None:
    """Make it an error for a gradient to reach `op`."""
    _mark_as(op, "_RefusedGradient", cause=cause, remedy=remedy)


def call_gradient(
    op: Op, gradient: Function, targets: Sequence[int], arguments: Callable[[Emitter, list[Value]], list[Value]]
) -> None:
    """Have a function from the model's file compute the gradients of `op`.

    `arguments` builds the function's arguments from the incoming gradients. Its results are the gradients of the marked
    values at the positions in `targets`.
    """

    def build(emit: Emitter, values: list[Value]) -> Op:
        given = arguments(emit, emit.op("_OpenGradient", values, types_of(values)).results)
        call = emit.op("StatefulPartitionedCall", given, types_of(gradient.results), f=SymbolRef(gradient.name))
        return emit.op("_CloseGradient", [*values, *call.results], types_of(values), targets=tuple(targets))

    _mark(op, build)


def mark_overrides(function: Function) -> None:
    """Mark the ops whose custom gradient the file names but does not store. Identities must not be dropped yet."""
    for op in function.walk():
        name = op.attrs.pop(OVERRIDE, None)
        if name == "Identity" and op.kind != name and len(op.operands) == len(op.results) == 1:
            _mark_as(op, "_OpGradient", of="tf.Identity", count=1, attributes={})
        elif name not in (None, op.kind) and op.role is not Role.CALL and not _is_swish(op):
            refuse(
                op,
                f"its custom gradient {name} is not stored with the model.",
                "Save a SavedModel with tf.saved_model.SaveOptions(experimental_custom_gradients=True).",
            )


def _is_swish(op: Op) -> bool:
    """`tf.nn.silu` has a custom gradient only to save memory."""
    if op.kind != "IdentityN" or len(op.operands) < 2:
        return False
    return any(match["x"] is op.operands[1] for match in _SWISH.matches(op.operands[0]))


def mark_op_gradients(function: Function) -> None:
    """Mark the ops that have a rule of their own, or that forbid a gradient. Calls must be inlined."""
    _resolve_captures(function.body, ChainMap())
    for op in function.walk():
        if op.kind == "PreventGradient":
            refuse(op, f"the model forbids a gradient here. {op.attrs.get('message', '')}".strip(), "")
        elif op.kind in WITH_STATISTICS:
            for result in op.results[1:3]:
                stop = Emitter.behind(op).op("StopGradient", (), [result.type])
                result.replace_uses(stop.result)
                stop.set_operands([result])
        elif op.name in RULES:
            _mark_as(op, "_OpGradient", of=op.name, count=len(op.results), attributes=vocabulary.attributes(op))


def _resolve_captures(block: Block, captured: ChainMap[int, Value]) -> None:
    """A custom gradient may use a tensor of any function around it, which is in scope once calls are inlined."""
    for op in block:
        for inner in op.blocks:
            _resolve_captures(inner, captured.new_child())
        if op.kind == "_Captured":
            captured[op.attrs["key"]] = op.operands[0]
            op.erase()
        elif op.kind == "_Capture":
            if op.attrs["key"] not in captured:
                raise UnsupportedError(
                    f"{op.location}: this custom gradient uses a tensor that is out of its reach.",
                    "Pass that tensor to the function as an argument.",
                )
            op.replace([captured[op.attrs["key"]]])


@lowers("_OpGradient")
def op_gradient(b: Builder, *values: Tensor, of: str, count: int, attributes: dict[str, Any]) -> Sequence[Tensor]:
    """`values` are the `count` results of the op named `of`, and then its operands."""
    operands = values[count:]
    varies = any(is_differentiable(y.value) and y.constant is None for y in values[:count])
    if not varies or any(x.type.dims is None for x in values):
        return values

    def gradients(*incoming: Tensor) -> list[Tensor]:
        step = Step(values[:count], incoming[:count], attributes)
        found = dict(RULES[of].apply(step, operands, range(len(operands))))
        dense = []
        for position, x in enumerate(operands[: max(found, default=-1) + 1]):
            gradient = found.get(position) or b.zeros(x.shape, x.dtype)
            dense.append(gradient.add_to(b.zeros(x.shape, x.dtype)) if isinstance(gradient, Sparse) else gradient)
        return dense

    try:
        return marks.with_gradient(b, values, range(count, len(values)), gradients)
    except NotConstantError:  # The op itself was left to the host then, and is refused if a gradient reaches it.
        return values


@lowers("_RefusedGradient")
def refused_gradient(b: Builder, *values: Tensor, cause: str, remedy: str) -> list[Tensor]:
    return b.insert(marks.REFUSED, values, [value.type for value in values], {"cause": cause, "remedy": remedy})


@lowers("_OpenGradient")
def open_gradient(b: Builder, *values: Tensor) -> list[Tensor]:
    return b.insert(marks.OPENING, (), [value.type for value in values])


@lowers("_CloseGradient")
def close_gradient(b: Builder, *values: Tensor, targets: tuple[int, ...]) -> list[Tensor]:
    passed = values[: len(values) - len(targets)]
    return b.insert(marks.CLOSING, values, [value.type for value in passed], {"targets": targets})
