"""Reads a model's own restore graph to learn which saved tensor goes where."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.errors import Error, UnsupportedError
from tfkiln.formats.checkpoint import Checkpoint, Extents, parse_slice
from tfkiln.formats.protos import parse_binary
from tfkiln.importers.tensorflow.emitter import resource_name
from tfkiln.importers.tensorflow.nodes import Graph, Tensor, parse_tensor
from tfkiln.importers.tensorflow.translation import Cut, Translator
from tfkiln.ir import OPEN, Block, Op, Role, TensorType, Value, Variable
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import values_used
from tfkiln.ir.dtypes import RESOURCE, dtype_from_tf
from tfkiln.tf.attr_values import text

_MOST_CALLS = 100_000
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(frozen=True)
class _Saved:
    key: str
    part: Extents | None


class Restoration:
    """What restoring does: plain assignments to variables, and other effects, such as filling a table."""

    def __init__(self, translator: Translator, meta_graph: Any, prefix: Path) -> None:
        self._prefix = prefix
        self._graph, self._objects, saver = translator.graph, meta_graph.object_graph_def, meta_graph.saver_def
        constants = {parse_tensor(saver.filename_tensor_name): np.array(b"", object)}
        cut = Cut(
            targets=[parse_tensor(saver.restore_op_name)[0]] if saver.restore_op_name else [], constants=constants
        )
        self._block = translator.entry_point("restore", cut).body
        _flatten(self._block, translator)
        self._saved = {value: saved for op in self._block for value, saved in _saved_tensors(op).items()}
        self._assigned = {} if saver.restore_op_name else _default_keys(meta_graph, self._graph)
        for op in self._block:
            if op.name == "tf.AssignVariableOp" and op.operands[1] in self._saved and (name := _name(op.operands[0])):
                saved = self._saved[op.operands[1]]
                if self._assigned.setdefault(name, saved) != saved and not self._same(self._assigned[name], saved):
                    raise Error(f"two variables with different values are called {name!r}. Give each its own name.")
                op.erase()
        self._set_otherwise = {_name(operand) for op in self._block for operand in op.operands}

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self._prefix)

    @cached_property
    def _captured(self) -> dict[str, _Saved]:
        """The variables that TensorFlow 2 functions capture, traced through the object graph.

        Keras 3 can save a copy of a variable in place of the one that the function reads, and only the object graph
        connects the two.
        """
        keys, captured = self._keys_of_objects(), {}
        for call in (self._graph[name] for name, node in self._graph.protos.items() if node.op in _CALLS):
            if call.attrs["f"].name in self._objects.concrete_functions:
                numbers = self._objects.concrete_functions[call.attrs["f"].name].bound_inputs
                for (source, _), number in zip(reversed(call.inputs), reversed(numbers), strict=False):
                    if number in keys and (name := resource_name(self._graph[source])):
                        captured[name] = _Saved(keys[number], None)
        return captured

    def _keys_of_objects(self) -> dict[int, str]:
        if not self._objects.concrete_functions or _OBJECT_GRAPH not in self._checkpoint:
            return {}
        tracked = parse_binary("TrackableObjectGraph", b"".join(map(bytes, self._checkpoint[_OBJECT_GRAPH].flat)))
        return {
            number: attribute.checkpoint_key
            for number, node in enumerate(tracked.nodes if tracked else ())
            for attribute in node.attributes
            if attribute.name == "VARIABLE_VALUE"
        }

    def handles_of_objects(self) -> dict[int, Tensor]:
        """The top-level handle of each variable in the object graph, by its number there."""
        handles = (self._graph[name] for name, node in self._graph.protos.items() if node.op == "VarHandleOp")
        saved = ((self._assigned.get(resource_name(handle) or ""), handle.name) for handle in handles)
        nodes = {where.key: name for where, name in saved if where}
        return {number: (nodes[key], 0) for number, key in self._keys_of_objects().items() if key in nodes}

    def _same(self, first: _Saved, second: _Saved) -> bool:
        read = self._checkpoint.read
        return np.array_equal(read(first.key, first.part), read(second.key, second.part))

    def variable(self, declared: Variable) -> Variable:
        """`declared` with its saved value, if it has one."""
        saved = self._assigned.get(declared.name) or self._captured.get(declared.name)
        if saved is None:
            return declared
        number, shape = self._checkpoint.describe(saved.key)
        if saved.part:
            shape = tuple(size if n < 0 else n for (_, n), size in zip(saved.part, shape, strict=False))
        stored, dims = TensorType(dtype_from_tf(number), shape), declared.type.dims
        fits = dims is None or (
            len(dims) == len(shape) and all(d in (OPEN, n) for d, n in zip(dims, shape, strict=True))
        )
        if stored.dtype != declared.type.dtype or not fits:
            raise Error(
                f"the variable {declared.name!r} is {declared.type}, but {self._checkpoint.prefix} holds {stored} "
                "for it. Use the checkpoint that was saved with this graph."
            )
        checkpoint = self._checkpoint
        return Variable(declared.name, declared.type, cache(lambda: checkpoint.read(saved.key, saved.part)), saved.key)

    def sets(self, name: str) -> bool:
        """Whether one of the other effects concerns this resource."""
        return name in self._set_otherwise

    def other_effects(self, resources: Collection[str]) -> list[Op]:
        """The ops that restore `resources` other than by assignment, in order, with saved tensors as constants.

        The ops are handed over, so call this only once.
        """
        needed: set[Value] = set()
        ops = []
        for op in reversed(self._block):
            if needed.intersection(op.results) or any(_name(operand) in resources for operand in op.operands):
                if op.name == "tf.RestoreV2":
                    ops += [self._constant(result, op) for result in op.results if result in needed]
                else:
                    ops.append(op)
                    needed.update(values_used(op))
        return ops[::-1]

    def _constant(self, result: Value, restore: Op) -> Op:
        saved, dtype = self._saved[result], result.type.dtype
        array = self._checkpoint.read(saved.key, saved.part)
        attrs = {"dtype": dtype, "value": array}
        constant = Op("tf.Const", (), [TensorType(dtype, array.shape)], attrs, location=restore.location)
        result.replace_uses(constant.result)
        return constant


def _default_keys(meta_graph: Any, graph: Graph) -> dict[str, _Saved]:
    """The checkpoint keys of a graph that has no saver, such as a TensorFlow 1 Hub module: each variable's own name."""
    if "variables" not in meta_graph.collection_def:
        return {}
    keys = {}
    for data in meta_graph.collection_def["variables"].bytes_list.value:
        if variable := parse_binary("VariableDef", data):
            node, part = graph[parse_tensor(variable.variable_name)[0]], variable.save_slice_info_def
            extents = tuple(zip(part.var_offset, part.var_shape, strict=False))
            keys[resource_name(node) or node.name] = _Saved(part.full_name or node.name, extents or None)
    return keys


def _name(handle: Value) -> str | None:
    return handle.op.attrs.get("shared_name") if handle.op and handle.type.dtype == RESOURCE else None


def _flatten(block: Block, translator: Translator) -> None:
    """Inline all calls and drop all identities."""
    op, calls = block.first, 0
    while op:
        previous = op.previous
        if op.role is Role.IDENTITY:
            op.replace(op.operands)
        elif op.role is Role.CALL:
            callee, calls = translator.library_function(op.attrs["f"].name), calls + 1
            if calls > _MOST_CALLS or (len(callee.arguments), len(callee.results)) != (
                len(op.operands),
                len(op.results),
            ):
                raise Error(f"the restore function {callee.name!r} is called wrongly. Export the model again.")
            op.replace(Cloner(dict(zip(callee.arguments, op.operands, strict=True))).inline(callee.body, block, op))
        else:
            previous = op
        op = previous.next if previous else block.first


def _saved_tensors(op: Op) -> dict[Value, _Saved]:
    if op.name in ("tf.Restore", "tf.RestoreSlice"):
        raise UnsupportedError(
            "this checkpoint is in the format from before TensorFlow 0.12.", "Restore it there, and save it again."
        )
    if op.name != "tf.RestoreV2":
        return {}
    keys, parts = op.operands[1].constant, op.operands[2].constant
    if keys is None or parts is None or not all(a.dtype == object and a.size == len(op.results) for a in (keys, parts)):
        raise UnsupportedError(f"{op.location}: the keys to restore are not listed.", "Export the model again.")
    return {
        result: _Saved(text(key), parse_slice(text(part)))
        for result, key, part in zip(op.results, keys.flat, parts.flat, strict=True)
    }
