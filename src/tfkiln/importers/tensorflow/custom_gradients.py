"""Links the gradient functions that a file stores to the ops that they are for.

A SavedModel has one for each `tf.custom_gradient`. It takes a gradient for each operand of an IdentityN, then what it
captures: tensors of the functions around it, variables and constants. A TensorFlow 1 `Defun` may have one too, which
takes the function's arguments and then its results' gradients.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfkiln.autodiff.tf_marks import OVERRIDE, call_gradient, refuse
from tfkiln.importers.tensorflow.nodes import Tensor, malformed, parse_tensor
from tfkiln.importers.tensorflow.translation import Cut, Translator
from tfkiln.ir import Function, Module, Op, Role, TensorType, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.tf.emitter import Emitter


class CustomGradients:
    """It must exist before anything is translated, so that the tensors that only gradients use are kept."""

    def __init__(self, translator: Translator, library: Any, objects: Any, captured: Mapping[int, Tensor]) -> None:
        self._translator, self._signatures = translator, objects.concrete_functions
        self._registered = {each.registered_op_type: each.gradient_func for each in library.registered_gradients}
        self._of_functions = {each.function_name: each.gradient_func for each in library.gradient}
        self._tensors = {
            number: (node.captured_tensor.concrete_function, parse_tensor(node.captured_tensor.name))
            for number, node in enumerate(objects.nodes)
            if node.HasField("captured_tensor") and node.captured_tensor.concrete_function in translator.library
        }
        for function, (node, _) in self._tensors.values():
            if any(proto.name == node for proto in translator.library[function].node_def):
                translator.kept.setdefault(function, []).append(node)
        self._objects = captured

    def link(self, module: Module) -> None:
        pending = list(module.functions.values())
        for function in pending:
            called = self._link_in(function)
            new = [each for each in self._translator.with_callees(called) if each.name not in module.functions]
            module.functions |= {each.name: each for each in new}
            pending += dict.fromkeys(new)

    def _link_in(self, function: Function) -> list[Function]:
        """Link the custom gradients of one function, and give the gradient functions that it now calls."""
        ops, called = list(function.walk()), []
        for op in ops:
            if op.kind == "IdentityN" and op.attrs.get(OVERRIDE) in self._registered:
                called.append(self._translator.library_function(self._registered[op.attrs.pop(OVERRIDE)]))
                self._link_custom(op, called[-1])
            elif op.role is Role.CALL and op.attrs["f"].name in self._of_functions:
                called.append(self._translator.library_function(self._of_functions[op.attrs["f"].name]))
                _link_defun(op, called[-1])
        for number, (name, tensor) in self._tensors.items():
            if name == function.name:
                self._offer(function, ops, tensor, number)
        return called

    def _offer(self, function: Function, ops: Sequence[Op], tensor: Tensor, number: int) -> None:
        """Mark a tensor that some gradient function captures, so that the capture can find it after inlining."""
        node, index = tensor
        names = [argument.name for argument in self._translator.library[function.name].signature.input_arg]
        if node in names:
            Emitter(function.body, function.body.first).op(
                "_Captured", [function.arguments[names.index(node)]], key=number
            )
        for op in (op for op in ops if op.location.layer == node and index < len(op.results)):
            Emitter.behind(op).op("_Captured", [op.results[index]], key=number)

    def _link_custom(self, op: Op, gradient: Function) -> None:
        saved = self._signatures.get(gradient.name)
        kinds = [each.WhichOneof("kind") for each in saved.output_signature.list_value.values] if saved else []
        targets = [place for place, kind in enumerate(kinds) if kind != "none_value"]
        is_dense = len(kinds) == len(op.operands) and len(targets) == len(gradient.results)
        if not is_dense or not all(number in self._tensors or number in self._objects for number in saved.bound_inputs):
            cause = "its custom gradient gives or captures something other than tensors and variables."
            refuse(op, cause, "Use tf.convert_to_tensor there.")
            return

        def arguments(emit: Emitter, incoming: list[Value]) -> list[Value]:
            captures = zip(saved.bound_inputs, gradient.arguments[len(incoming) :], strict=False)
            return [*incoming, *(self._capture(emit, number, argument.type) for number, argument in captures)]

        _call_checked(op, gradient, targets, arguments)

    def _capture(self, emit: Emitter, number: int, type: TensorType) -> Value:
        if number in self._tensors:
            return emit.value("_Capture", [], type, key=number)
        source = self._translator.entry_point("capture", Cut(outputs=[self._objects[number]]))
        return Cloner().inline(source.body, emit.block, emit.before)[0]


def _link_defun(call: Op, gradient: Function) -> None:
    count = len(call.results)
    targets = range(count, count + len(call.operands))
    _call_checked(call, gradient, targets, lambda _, incoming: [*call.operands, *incoming[:count]])


def _call_checked(
    op: Op, gradient: Function, targets: Sequence[int], arguments: Callable[[Emitter, list[Value]], list[Value]]
) -> None:
    def checked(emit: Emitter, incoming: list[Value]) -> list[Value]:
        given = arguments(emit, incoming)
        if (len(given), len(targets)) != (len(gradient.arguments), len(gradient.results)):
            raise malformed(str(op.location), f"does not fit its gradient function {gradient.name!r}")
        return given

    call_gradient(op, gradient, targets, checked)
