"""The nodes of a GraphDef or a FunctionDef, decoded only when something reaches them, and put in running order."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

from tfkiln.errors import Error, InvalidError, did_you_mean
from tfkiln.ir import DType, Location, SymbolRef
from tfkiln.ir.dtypes import F32, dtype_from_tf
from tfkiln.tf.attr_values import from_proto
from tfkiln.tf.stand_ins import DETECTOR
from tfkiln.tf.vocabulary import op_def, schema

MOST_OUTPUTS = 100_000

Tensor: TypeAlias = tuple[str, int]
"""A node's name, and which of its outputs."""

PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
BACK_EDGES = ("NextIteration", "RefNextIteration")

# For each type of attribute in an OpDef, the field of AttrValue that holds it.
_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


@dataclass(eq=False, slots=True)
class Node:
    """`dtypes` has one entry for each output, and is None for an op that TensorFlow's registry lacks."""

    name: str
    kind: str
    inputs: list[Tensor]
    controls: list[str]
    attrs: dict[str, Any]
    dtypes: list[DType] | None

    @property
    def location(self) -> Location:
        return Location(self.name, self.kind)

    @property
    def predecessors(self) -> list[str]:
        return [name for name, _ in self.inputs] + self.controls


def fed(tensor: Tensor) -> Tensor:
    """The name of a tensor that is fed from outside. It has a colon, so it cannot be the name of any node."""
    return f":{tensor[0]}", tensor[1]


def parse_tensor(name: str) -> Tensor:
    node, colon, index = name.rpartition(":")
    return (node, int(index)) if colon and index.isdecimal() and len(index) < 10 else (name, 0)


def malformed(name: str, why: str) -> InvalidError:
    return InvalidError(f"the node {name!r} {why}, so the graph is damaged. Export it again.")


@cache
def _declared(kind: str) -> tuple[dict[str, str], frozenset[str]]:
    """How each attribute of an op is stored, and which of them have no default."""
    definition = op_def(kind)
    attrs = definition.attr if definition else ()
    fields = {}
    for attr in attrs:
        element = attr.type.removeprefix("list(").removesuffix(")")
        fields[attr.name] = _FIELDS.get(element, element) + ("" if element == attr.type else "[]")
    return fields, frozenset(attr.name for attr in attrs if not attr.HasField("default_value"))


def _decode_attribute(value: Any) -> tuple[Collection[str], Any]:
    """The declarations that `value` would satisfy, and the attribute."""
    field = value.WhichOneof("value")
    if field not in ("list", None):
        return (field,), from_proto(value)
    filled = [descriptor.name for descriptor, _ in value.list.ListFields()]
    if len(filled) > 1:
        return (), ()
    return [f"{name}[]" for name in filled or value.list.DESCRIPTOR.fields_by_name], from_proto(value)


class Graph:
    """The top-level graph, or with `function`, the body of one from `library`."""

    def __init__(self, protos: Iterable[Any], library: Mapping[str, Any], function: Any = None) -> None:
        self.library = library
        self.scope: str = function.signature.name if function else ""
        self.protos: dict[str, Any] = {}
        for proto in protos:
            if self.protos.setdefault(proto.name, proto) is not proto or ":" in proto.name:
                raise malformed(proto.name, "does not have a name of its own")
        self._arguments = {argument.name for argument in function.signature.input_arg} if function else set()
        self._positions = {name: position for position, name in enumerate(self.protos)}
        self._nodes: dict[str, Node] = {}
        self._attributes: dict[bytes, tuple[Collection[str], Any]] = {}
        self._unknown_outputs: dict[str, dict[str, int]] = {}

    def add(self, proto: Any) -> None:
        if self.protos.setdefault(proto.name, proto) is not proto:
            raise malformed(proto.name, "does not have a name of its own")
        self._positions[proto.name] = len(self._positions)

    def __contains__(self, name: str) -> bool:
        return name in self.protos

    def __getitem__(self, name: str) -> Node:
        if name not in self._nodes:
            self._nodes[name] = self._decode(self._proto(name))
        return self._nodes[name]

    def tensor(self, name: str) -> Tensor:
        """Read "node:1", or in a function, "argument" or "node:output:1"."""
        if not self.scope:
            return parse_tensor(name)
        if ":" not in name and name in self._arguments:
            return fed((name, 0))
        qualified, index = parse_tensor(name)
        node, _, output = qualified.partition(":")
        return node, self._output_index(self._proto(node), output, index)

    def reach(self, outputs: Iterable[Tensor], targets: Iterable[str], feeds: Collection[Tensor] = ()) -> list[Node]:
        """The nodes that `outputs` and `targets` need, each after its inputs and otherwise in the file's order."""
        reached: dict[str, Node] = {}
        fed_nodes = {name for name, _ in feeds}
        pending = [*(tensor[0] for tensor in outputs if tensor not in feeds), *targets]
        while pending:
            name = pending.pop()
            if name not in reached and not name.startswith(":"):
                node = self[name]
                names = node.predecessors
                if not fed_nodes.isdisjoint(names):
                    node = self._cut(node, feeds)
                    names = node.predecessors
                reached[name] = node
                pending += names
        return in_running_order({name: reached[name] for name in sorted(reached, key=self._positions.__getitem__)})

    def _cut(self, node: Node, feeds: Collection[Tensor]) -> Node:
        inputs = [fed(tensor) if tensor in feeds else tensor for tensor in node.inputs]
        controls = [name for name in node.controls if (name, 0) not in feeds or self[name].kind not in PLACEHOLDERS]
        return replace(node, inputs=inputs, controls=controls)

    def _proto(self, name: str) -> Any:
        if name not in self.protos:
            where = f"the function {self.scope!r}" if self.scope else "the graph"
            raise Error(f"{where} has no node {name!r}.{did_you_mean(name, self.protos)}")
        return self.protos[name]

    def _decode(self, proto: Any) -> Node:
        inputs, controls = [], []
        for name in proto.input:
            if not name.startswith("^"):
                inputs.append(self.tensor(name))
            elif name[1:] not in self._arguments:
                controls.append(name[1:])
        node = Node(proto.name, proto.op, inputs, controls, self._decode_attributes(proto), None)
        if proto.device:
            node.attrs["device"] = proto.device
        if not self.scope and node.kind.startswith("Anonymous") and "HashTable" in node.kind:
            # A loader makes such a table once, for the initializer and all signatures, so it needs a name.
            node.kind = f"{node.kind.removeprefix('Anonymous')}V2"
        if node.kind in self.library and not schema(node.kind):
            node.dtypes = [dtype_from_tf(output.type) for output in self.library[node.kind].signature.output_arg]
            node.kind, node.attrs["f"] = "LegacyCall", SymbolRef(node.kind)
        else:
            node.dtypes = _output_dtypes(node)
        return node

    def _decode_attributes(self, proto: Any) -> dict[str, Any]:
        fields, required = _declared(proto.op)
        attrs, values = {}, proto.attr
        for name in sorted(values):
            value = values[name]
            if name == "value":
                try:
                    fits, attrs[name] = _decode_attribute(value)
                except Error as error:
                    raise Error(f"{proto.name}: {error}") from error
            else:
                # Most attributes recur throughout a graph, and comparing their bytes is quicker than decoding them.
                key = value.SerializeToString()
                if key not in self._attributes:
                    self._attributes[key] = _decode_attribute(value)
                fits, attrs[name] = self._attributes[key]
            if name in fields and fields[name] not in fits:
                raise malformed(proto.name, f"has the wrong kind of value in its attribute {name!r}")
        if not required <= attrs.keys():
            raise malformed(proto.name, f"lacks its attribute {min(required - attrs.keys())!r}")
        return attrs

    def _output_index(self, proto: Any, output: str, index: int) -> int:
        known = schema(proto.op)
        if known and known.outputs and known.outputs[0].name == output:
            return index
        if known:
            attrs, start = known.defaults | self._decode_attributes(proto), 0
            for argument in known.outputs:
                if argument.name == output:
                    return start + index
                start += argument.length(attrs)
        elif proto.op in self.library:
            names = [argument.name for argument in self.library[proto.op].signature.output_arg]
            if output in names:
                return names.index(output)
        else:
            # Nothing says in what order an unknown op gives its outputs, so they are numbered as they are met.
            met = self._unknown_outputs.setdefault(proto.name, {})
            return met.setdefault(f"{output}:{index}", len(met))
        raise malformed(proto.name, f"has no output {output!r}")


def _output_dtypes(node: Node) -> list[DType] | None:
    known = schema(node.kind)
    if known is None:
        return [F32] * 4 if node.kind == DETECTOR else None
    attrs = known.defaults | node.attrs
    expected = sum([argument.length(attrs) for argument in known.inputs])
    if expected != len(node.inputs):
        raise malformed(node.name, f"has {len(node.inputs)} inputs where {node.kind} takes {expected}")
    dtypes: list[DType] = []
    for argument in known.outputs:
        if argument.type_list_attr:
            dtypes += attrs[argument.type_list_attr]
        elif 0 <= (length := argument.length(attrs)) <= MOST_OUTPUTS:
            dtypes += [argument.dtype or attrs[argument.type_attr]] * length
        else:
            raise malformed(node.name, f"claims {length} outputs (the limit is {MOST_OUTPUTS})")
    return dtypes


def in_running_order(nodes: Mapping[str, Node]) -> list[Node]:
    """A depth-first order. The only cycles allowed are those that close a loop through a NextIteration."""

    def awaited(node: Node) -> Iterator[Node]:
        earlier = (nodes[name] for name in node.predecessors if name in nodes)
        return (other for other in earlier if other.kind not in BACK_EDGES)

    done: dict[Node, None] = {}
    for root in nodes.values():
        path = {} if root in done else {root: awaited(root)}
        while path:
            for other in next(reversed(path.values())):
                if other in path:
                    raise malformed(other.name, "depends on itself")
                if other not in done:
                    path[other] = awaited(other)
                    break
            else:
                done[path.popitem()[0]] = None
    return list(done)
