"""Keeps what TensorFlow says of gradients through lowering. Only a model to differentiate gets these marks."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from tfkiln.core import Builder, NotConstantError, Tensor, summed_to
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Function, Op, Role, Value
from tfkiln.passes.autodiff import marks
from tfkiln.passes.autodiff.activity import is_differentiable
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.lowering import lowers
from tfkiln.tf.op_gradients import GRADIENTS, WITH_STATISTICS, Step

OVERRIDE = "_gradient_op_type"
"""The attribute with which `tf.custom_gradient` and `gradient_override_map` name another gradient for an op."""


def mark(op: Op, build: Callable[[Emitter, list[Value]], Op]) -> None:
    """`build` passes the op's results, then its operands, through a mark. An IdentityN has both as its results."""
    users = [list(result.users) for result in op.results]
    marked = build(Emitter.behind(op), [*op.results, *(() if op.kind == "IdentityN" else op.operands)])
    for old, new, earlier in zip(op.results, marked.results, users, strict=False):
        for user in earlier:
            user.replace_operand(old, new)


def _mark_as(op: Op, kind: str, **attrs: Any) -> None:
    mark(op, lambda emit, values: emit.op(kind, values, types_of(values), **attrs))


def refuse(op: Op, cause: str, remedy: str) -> None:
    _mark_as(op, "_RefusedGradient", cause=cause, remedy=remedy)


def mark_overrides(function: Function) -> None:
    """For the overrides that the file has no function for. This comes before identities are dropped."""
    for op in function.walk():
        name = op.attrs.pop(OVERRIDE, None)
        if name == "Identity" and op.kind != name and len(op.operands) == len(op.results) == 1:
            _mark_as(op, "_OpGradient", of=name, count=1, attributes={})
        elif name not in (None, op.kind) and op.role is not Role.CALL and not _is_swish(op):
            refuse(
                op,
                f"its custom gradient {name} is not stored with the model.",
                "Save a SavedModel with tf.saved_model.SaveOptions(experimental_custom_gradients=True).",
            )


def _is_swish(op: Op) -> bool:
    """`tf.nn.silu` has a custom gradient only to save memory."""
    product = op.operands[0].producer("tf.Mul") if op.kind == "IdentityN" and len(op.operands) > 1 else None
    gate = product and product.operands[1].producer("tf.Sigmoid")
    if not product or not gate or product.operands[0] is not op.operands[1]:
        return False
    scaled = gate.operands[0].producer("tf.Mul")
    return op.operands[1] in (gate.operands[0], *(scaled.operands if scaled else ()))


def mark_op_gradients(function: Function) -> None:
    """This comes after inlining."""
    _resolve_captures(function.body, ChainMap())
    for op in function.walk():
        if op.kind == "PreventGradient":
            refuse(op, f"the model forbids a gradient here. {op.attrs.get('message', '')}".strip(), "")
        elif op.kind in WITH_STATISTICS:
            for result in op.results[1:3]:
                stop = Emitter.behind(op).op("StopGradient", (), [result.type])
                result.replace_uses(stop.result)
                stop.set_operands([result])
        elif op.kind in GRADIENTS:
            _mark_as(op, "_OpGradient", of=op.kind, count=len(op.results), attributes=vocabulary.attributes(op))


def _resolve_captures(block: Block, captured: ChainMap[int, Value]) -> None:
    """A custom gradient may use a tensor of any function around it, which inlining has now put within reach."""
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
    """The first `count` of `values` are the op's results."""
    y, operands = values[0], values[count:]
    if not is_differentiable(y.value) or y.constant is not None or any(x.type.dims is None for x in values):
        return values

    def gradients(*incoming: Tensor) -> list[Tensor]:
        others = list(zip(values[1:count], incoming[1:count], strict=True))
        found = GRADIENTS[of](Step(incoming[0], y, others, attributes), *operands)
        pairs = zip(found, operands, strict=False)
        return [summed_to(gradient, x.shape) if gradient else b.zeros(x.shape, x.dtype) for gradient, x in pairs]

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
