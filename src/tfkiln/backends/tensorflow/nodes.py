"""Functional `tf.*` ops as the nodes of a graph, and their functions as its library."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.formats.protos import message_class
from tfkiln.formats.tensors import to_proto
from tfkiln.ir import Block, DType, Module, Op, PartialShape, Shape, SymbolRef, Value
from tfkiln.ir.dependencies import is_pure
from tfkiln.ir.dtypes import VARIANT
from tfkiln.tf import vocabulary

_CALLS = ("func.call", "tf.LegacyCall", "tf.PartitionedCall", "tf.StatefulPartitionedCall")
_CONTROL_FLOW = ("If", "While", "Case")
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}
_PYTHON_FIELDS = {bool: "b", int: "i", float: "f", str: "s", DType: "type", PartialShape: "shape", SymbolRef: "func"}


class Names:
    """Legal node names, each given out once. TensorFlow's Python side takes names that differ in case for the same."""

    def __init__(self, is_stripped: bool = False, reserved: Iterable[str] = ()) -> None:
        self.is_stripped = is_stripped
        self._taken = {name.lower() for name in reserved}
        self._counts: dict[str, int] = {}

    def __call__(self, wanted: str) -> str:
        name = stem = legal_name(wanted)
        while name.lower() in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name.lower())
        return name

    def of(self, op: Op, kind: str) -> str:
        if self.is_stripped:
            return self("n")
        layer = op.location.layer
        return self(layer if layer and op.location.kind == kind else f"{layer}/{kind}")


def legal_name(wanted: str) -> str:
    return re.sub(r"[^\w./-]", "_", wanted, flags=re.ASCII).lstrip("_/-") or "node"


def shape_proto(dims: Shape | None) -> dict[str, Any]:
    if dims is None:
        return {"unknown_rank": True}
    return {"dim": [{"size": dim if isinstance(dim, int) else -1} for dim in dims]}


class Library:
    """Writes each function when it is first named. Names end in a digest, because a process has one namespace."""

    def __init__(self, module: Module, proto: Any, is_stripped: bool) -> None:
        self.module = module
        self.proto = proto
        self.is_stripped = is_stripped
        self._names: dict[str, str] = {}

    def name_of(self, function: str) -> str:
        if function not in self._names:
            self._names[function] = ""
            self._names[function] = self._write(function)
        if not self._names[function]:
            raise UnsupportedError(f"the function {function} calls itself.", "Write the recursion as a loop.")
        return self._names[function]

    def _write(self, name: str) -> str:
        function, proto = self.module.functions[name], message_class("FunctionDef")()
        nodes = Nodes(proto.node_def, self, Names(self.is_stripped), is_function=True)
        for index, argument in enumerate(function.arguments):
            nodes.tensors[argument] = nodes.names(f"arg_{index}")
            proto.signature.input_arg.add(name=nodes.tensors[argument], type=argument.type.dtype.tf_number)
        outputs = [nodes.names(f"result_{index}") for index in range(len(function.results))]
        effect = nodes.add_block(function.body)
        for output, result in zip(outputs, function.results, strict=True):
            proto.signature.output_arg.add(name=output, type=result.type.dtype.tf_number)
            proto.ret[output] = nodes.tensors[result]
        for last in effect:
            proto.signature.is_stateful = True
            proto.signature.control_output.append("effects")
            proto.control_ret["effects"] = last
        stem = "f" if self.is_stripped else re.sub(r"\W", "_", name.removeprefix("tf."), flags=re.ASCII).lstrip("_")
        proto.signature.name = f"f_{stem}_{hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest()[:8]}"
        if proto.signature.name not in self._names.values():
            self.proto.function.append(proto)
        return str(proto.signature.name)


class Nodes:
    """Adds to the nodes of a graph or of a function. `tensors` says what each value is called there."""

    def __init__(self, protos: Any, library: Library, names: Names, is_function: bool = False) -> None:
        self.protos = protos
        self.library = library
        self.names = names
        self.is_function = is_function
        self.tensors: dict[Value, str] = {}

    def add(self, name: str, kind: str, inputs: Iterable[str] = (), after: Iterable[str] = (), /, **attrs: Any) -> str:
        node = self.protos.add(name=name, op=kind, input=[*inputs, *(f"^{control}" for control in after)])
        definition = vocabulary.op_def(kind)
        declared = {attr.name: attr.type for attr in definition.attr} if definition else {}
        for key, value in attrs.items():
            if key == "value" and isinstance(value, np.ndarray):
                node.attr[key].tensor.CopyFrom(_tensor_proto(value, attrs["dtype"]))
            else:
                self._encode(node.attr[key], value, declared.get(key, ""))
        return name

    def add_block(self, block: Block, after: Iterable[str] = ()) -> list[str]:
        """Control edges keep the ops that have effects in order. Gives the last of those, if there is one."""
        effect = list(after)
        for op in block.ops()[:-1]:
            if op.results and all(result in self.tensors for result in op.results):
                continue
            if is_pure(op, self.library.module):
                self.add_op(op)
            else:
                effect = [self.add_op(op, effect)]
        return effect

    def add_op(self, op: Op, after: Sequence[str] = ()) -> str:
        op = _as_registered(op, self.library.module)
        name = self.names.of(op, op.kind)
        self.add(name, op.kind, [self.tensors[value] for value in op.operands], after, **_attributes(op))
        schema = vocabulary.schema(op.kind)
        if self.is_function and schema:
            for output, group in zip(schema.outputs, vocabulary.result_groups(op), strict=True):
                for index, result in enumerate(op.results[group] if isinstance(group, slice) else [op.results[group]]):
                    self.tensors[result] = f"{name}:{output.name}:{index}"
        elif self.is_function and op.results:
            raise UnsupportedError(
                f"{op.location}: the op {op.kind} is unknown, so its outputs cannot be named inside a function.",
                "Cut the model around it with --input and --output.",
            )
        else:
            self.tensors.update(
                {result: f"{name}:{index}" if index else name for index, result in enumerate(op.results)}
            )
        return name

    def _encode(self, proto: Any, value: Any, declared: str) -> None:
        is_list = isinstance(value, tuple | list)
        if is_list:
            proto.list.SetInParent()
        for item in value if is_list else [value]:
            element = declared.removeprefix("list(").removesuffix(")")
            field = _FIELDS.get(element, element) or _field_for(item)
            encoded = self._encoded(field, item)
            if is_list:
                getattr(proto.list, field).append(encoded)
            elif field in ("shape", "func", "tensor"):
                getattr(proto, field).CopyFrom(encoded)
            else:
                setattr(proto, field, encoded)

    def _encoded(self, field: str, item: Any) -> Any:
        match field:
            case "s":
                return item.encode("utf-8", "surrogateescape")
            case "type":
                return item.tf_number
            case "shape":
                return message_class("TensorShapeProto")(**shape_proto(item.dims))
            case "func":
                return message_class("NameAttrList")(name=item.name and self.library.name_of(item.name))
            case "tensor":
                return to_proto(item)
        return {"i": int, "f": float, "b": bool}[field](item)


def _field_for(item: object) -> str:
    return next((field for type, field in _PYTHON_FIELDS.items() if isinstance(item, type)), "tensor")


def _tensor_proto(array: Any, dtype: DType) -> Any:
    if dtype != VARIANT:
        return to_proto(array, dtype.tf_number)
    shape = shape_proto(array.shape)
    return message_class("TensorProto")(dtype=dtype.tf_number, tensor_shape=shape, variant_val=array.flat)


def _as_registered(op: Op, module: Module) -> Op:
    """Calls and control flow get their stateless or stateful names, and attributes that fit their operands."""
    if op.name in _CALLS:
        kind = "PartitionedCall" if is_pure(op, module) else "StatefulPartitionedCall"
        op.name, op.attrs = f"tf.{kind}", {"f": op.attrs[op.spec.callee]}
    elif (kind := op.kind.removeprefix("Stateless")) in _CONTROL_FLOW:
        op.name = f"tf.Stateless{kind}" if is_pure(op, module) else f"tf.{kind}"
        if op.kind == "StatelessWhile":  # Its iterations may overlap, unlike those with effects.
            op.attrs["_lower_using_switch_merge"] = True
        op.attrs = {name: value for name, value in op.attrs.items() if name not in ("T", "Tin", "Tout", "Tcond")}
        op.attrs["output_shapes"] = tuple(PartialShape(result.type.dims) for result in op.results)
    elif op.kind == "HashTableV2":
        op.attrs["use_node_name_sharing"] = True  # Or TensorFlow 2 gives each node a table of its own as it loads.
    return op


def _attributes(op: Op) -> Mapping[str, Any]:
    """Those that the op is registered with. Defaults are left out, so that older TensorFlows read the graph."""
    attrs, definition, schema = vocabulary.attributes(op), vocabulary.op_def(op.kind), vocabulary.schema(op.kind)
    if definition is None or schema is None:
        return {name: value for name, value in attrs.items() if name != "device" and not name.startswith("_")}
    wanted = [attr.name for attr in definition.attr] + ["_lower_using_switch_merge"]
    return {
        name: attrs[name]
        for name in wanted
        if name in attrs and (name in schema.derived or not _is_default(attrs[name], schema.defaults.get(name)))
    }


def _is_default(value: object, default: object) -> bool:
    return not isinstance(value, np.ndarray) and not isinstance(default, np.ndarray) and value == default
