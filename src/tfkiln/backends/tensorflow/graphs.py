"""A module's entry points as parts of one graph, and that graph as a GraphDef file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfkiln.backends.tensorflow.nodes import Library, Names, Nodes, legal_name
from tfkiln.backends.tensorflow.raising import raise_module
from tfkiln.errors import Error, UnsupportedError
from tfkiln.files import same_format, staged
from tfkiln.formats.graph_ends import ENDS_PREFIX, GraphEnds
from tfkiln.formats.protos import LARGEST_FILE_BYTES, message_class
from tfkiln.ir import Array, DType, Module, PartialShape, Signature, TensorType
from tfkiln.ir.constant_pool import ConstantPool
from tfkiln.ir.dtypes import dtype_of
from tfkiln.tf.passes.to_functional import regions_to_functional

_PRODUCER = 1882
"""TensorFlow 2.17's graph version. Far older ones would make it read an empty shape as unknown."""


@dataclass
class Endpoints:
    """The tensor and the type of each input and output."""

    inputs: dict[str, tuple[str, TensorType]]
    outputs: dict[str, tuple[str, TensorType]]


class Graph:
    """Signatures share constants and variables."""

    def __init__(self, core: Module, proto: Any, strip_debug_info: bool, reserved: Iterable[str] = ()) -> None:
        self.module = raise_module(core)
        regions_to_functional(self.module)
        proto.versions.producer = _PRODUCER
        self.names = Names(strip_debug_info, reserved)
        self.nodes = Nodes(proto.node, Library(self.module, proto.library, strip_debug_info), self.names)
        self.handles: dict[str, str] = {}
        self._pool = ConstantPool()
        self._constants: dict[Any, str] = {}

    def constant(self, name: str, array: Array, dtype: DType | None = None) -> str:
        dtype = dtype or dtype_of(array)
        key = (dtype, self._pool.key(array))
        if key not in self._constants:
            self._constants[key] = self.nodes.add(self.names(name), "Const", dtype=dtype, value=array)
        return self._constants[key]

    def constant_standing_for(self, original: Array, array: Array) -> str:
        """A node that holds `array`, and that is used wherever the model has the constant `original`."""
        name = self.nodes.add(self.names("asset"), "Const", dtype=dtype_of(array), value=array)
        self._constants[dtype_of(original), self._pool.key(original)] = name
        return name

    def handle(self, variable: str) -> str:
        if variable not in self.handles:
            type, name = self.module.variables[variable].type, self.names(variable)
            attrs = {"dtype": type.dtype, "shape": PartialShape(type.dims), "shared_name": name}
            self.handles[variable] = self.nodes.add(name, "VarHandleOp", **attrs)
        return self.handles[variable]

    def assign(self, variable: str, value: str, after: Iterable[str] = ()) -> str:
        handle, dtype = self.handle(variable), self.module.variables[variable].type.dtype
        return self.nodes.add(self.names(f"{handle}/Assign"), "AssignVariableOp", [handle, value], after, dtype=dtype)

    def read(self, variable: str, after: Iterable[str] = ()) -> str:
        handle, dtype = self.handle(variable), self.module.variables[variable].type.dtype
        return self.nodes.add(self.names(f"{handle}/Read"), "ReadVariableOp", [handle], after, dtype=dtype)

    def run(
        self, signature: Signature, inputs: Iterable[str], after: Iterable[str] = ()
    ) -> tuple[list[str], list[str]]:
        """Add an entry point's body. Gives its outputs, and the nodes that must run too."""
        function, nodes = self.module.functions[signature.function], self.nodes
        reads = [self.read(variable, after) for variable in signature.reads]
        nodes.tensors = dict(zip(function.arguments, [*inputs, *reads], strict=True))
        for op in function.body:
            if op.name == "tf.Const":
                name = "n" if self.names.is_stripped else f"{op.location.layer}/Const"
                nodes.tensors[op.result] = self.constant(name, op.attrs["value"], op.result.type.dtype)
            elif op.name == "tf.VarHandleOp" and op.attrs["shared_name"] in self.module.variables:
                nodes.tensors[op.result] = self.handle(op.attrs["shared_name"])
        effect = nodes.add_block(function.body, after)
        results = [nodes.tensors[result] for result in function.results]
        outputs, written = results[: len(signature.outputs)], results[len(signature.outputs) :]
        # State is committed only when all else has succeeded.
        finished = dict.fromkeys([*effect, *reads, *(tensor.partition(":")[0] for tensor in results)])
        stores = [self.assign(*pair, finished) for pair in zip(signature.writes, written, strict=True)]
        return outputs, stores or effect

    def add_signature(self, signature: Signature, node_names: Mapping[tuple[str, str], str]) -> Endpoints:
        """`node_names` has a tensor's name for each ("input", key) and ("output", key)."""
        function = self.module.functions[signature.function]
        ends = Endpoints({}, {})
        for key, argument in zip(signature.inputs, function.arguments, strict=False):
            name, type = node_names["input", key], argument.type
            attrs = {"dtype": type.dtype, "shape": PartialShape(type.dims)}
            default = [self.constant(f"{name}/default", signature.defaults[key])] if key in signature.defaults else []
            self.nodes.add(name, "PlaceholderWithDefault" if default else "Placeholder", default, **attrs)
            ends.inputs[key] = f"{name}:0", type
        outputs, effects = self.run(signature, [node_names["input", key] for key in signature.inputs])
        slots: dict[str, dict[int, tuple[str, DType]]] = {}
        for key, tensor, result in zip(signature.outputs, outputs, function.results, strict=False):
            name, _, index = node_names["output", key].partition(":")
            ends.outputs[key] = f"{name}:{index or 0}", result.type
            if (f"{name}:0", result.type) not in ends.inputs.values():
                slots.setdefault(name, {})[int(index or 0)] = tensor, result.type.dtype
        for name, filled in slots.items():
            tensors, dtypes = zip(*(filled.get(at, filled[max(filled)]) for at in range(max(filled) + 1)), strict=True)
            kind, types = ("IdentityN", dtypes) if len(tensors) > 1 else ("Identity", dtypes[0])
            self.nodes.add(name, kind, tensors, effects, T=types)
        return ends

    def add_initializer(self, name: str, after: Iterable[str] = ()) -> str:
        after = list(after)
        effects = self.run(self.module.initializer, (), after)[1] if self.module.initializer else []
        return self.nodes.add(name, "NoOp", (), dict.fromkeys([*after, *effects]))


def write_graph_def(module: Module, path: Path, strip_debug_info: bool = False) -> None:
    """Inputs and outputs are the tensors named by their keys. State is set up by running the node `init`."""
    signature = _sole_signature(module)
    node_names = _tensor_names(signature)
    proto = message_class("GraphDef")()
    graph = Graph(module, proto, strip_debug_info, [name.partition(":")[0] for name in node_names.values()])
    init = graph.names("init")
    ends = graph.add_signature(signature, node_names)
    inputs, outputs = ([name for name, _ in side.values()] for side in (ends.inputs, ends.outputs))
    has_state = bool(module.initializer or graph.handles)
    if has_state:
        saved = {name: variable.load for name, variable in module.variables.items() if variable.load}
        graph.add_initializer(init, [graph.assign(name, graph.constant(name, load())) for name, load in saved.items()])
    GraphEnds(inputs, outputs, [init] if has_state else []).add_to(proto, graph.names("ends"))
    suffixes = [] if path.stem == "saved_model" else [".pb", ".pbtxt"]  # That name is most likely a SavedModel's.
    with staged(path, same_format(suffixes, ENDS_PREFIX.encode())) as draft:
        draft.write_bytes(_as_text(proto) if path.suffix == ".pbtxt" else serialised(proto))


def _sole_signature(module: Module) -> Signature:
    if len(module.signatures) == 1:
        return next(iter(module.signatures.values()))
    raise Error(f"a GraphDef has one signature. Choose it with --signature: {', '.join(module.signatures)}.")


def _tensor_names(signature: Signature) -> dict[tuple[str, str], str]:
    """A key such as "y:1" is kept whole. An input is always the only output of its node."""
    names, chosen = Names(), {}
    for key in signature.inputs:
        chosen["input", key] = names(key.removesuffix(":0"))
    nodes: dict[str, str] = {}
    for key in signature.outputs:
        node, colon, index = key.rpartition(":")
        node, index = (node, index) if colon and index.isdecimal() else (key, "")
        is_fed = index == "0" and ("input", key) in chosen
        if node not in nodes or not index:
            nodes[node] = legal_name(node) if is_fed else names(node)
        chosen["output", key] = f"{nodes[node]}:{index or 0}"
    return chosen


def serialised(proto: Any) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        data: bytes = proto.SerializeToString(deterministic=True)
        if len(data) < LARGEST_FILE_BYTES:
            return data
    except EncodeError:
        pass
    raise UnsupportedError(
        "the graph with its weights is over 2 GiB, the limit of a protocol buffer.",
        "Convert to stablehlo or c instead.",
    )


def _as_text(proto: Any) -> bytes:
    from google.protobuf import text_format

    return text_format.MessageToString(proto).encode()
