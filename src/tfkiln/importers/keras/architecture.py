"""The JSON of any Keras since 2.0 as one tree of layers. Nothing in it is imported, unpickled or run."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tfkiln.formats.hdf5 import Dataset
from tfkiln.importers.keras.nests import leaves, mapped
from tfkiln.ir.dtypes import dtype_named

MODELS = ("Functional", "Model", "Sequential")
_OWN_PACKAGES = ("keras", "tf_keras", "tensorflow")
_RECURRENT = ("SimpleRNN", "GRU", "LSTM", "CuDNNGRU", "CuDNNLSTM", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
_LOOP_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "time_major")
_SUBLAYER_OPTIONS = ("layer", "backward_layer", "cell", "activation", "recurrent_activation")


@dataclass(frozen=True)
class Port:
    """A result of one of a layer's calls. With no `index`, it is all that the call gives."""

    layer: str
    call: int
    index: int | None


@dataclass(frozen=True)
class Node:
    """One call of a layer. Its arguments are nests of ports and constants."""

    layer: "Layer"
    port: Port
    arguments: list[Any]
    keywords: dict[str, Any]


@dataclass(frozen=True)
class Network:
    """`inputs` and `outputs` are nests of ports. A nested Sequential may have no input layer: its input is `FED`."""

    nodes: list[Node]
    inputs: Any
    outputs: Any


FED = Port("", 0, None)


@dataclass(eq=False)
class Layer:
    """`kind` is what to compute: a class such as "Dense", or a function such as "tf.concat" or "ops.Add"."""

    name: str
    class_name: str
    kind: str
    options: dict[str, Any]
    policy: str = "float32"
    trainable: bool = True
    is_custom: bool = False
    sublayers: dict[str, "Layer | list[Layer]"] = field(default_factory=dict)
    """By the attribute in which Keras holds them."""
    network: Network | None = None
    weights: dict[str, Dataset] = field(default_factory=dict)
    vocabulary: bytes | None = None
    is_from_theano: bool = False

    @property
    def children(self) -> list["Layer"]:
        return leaves(list(self.sublayers.values()))

    def sublayer(self, attribute: str) -> "Layer":
        (layer,) = leaves(self.sublayers[attribute])
        return layer  # type: ignore[no-any-return]

    def family(self) -> list["Layer"]:
        """This layer and all that it holds, each once."""
        found, pending = dict[Layer, None](), [self]
        while pending:
            if (layer := pending.pop()) not in found:
                found[layer] = None
                pending += reversed(layer.children)
        return list(found)


def parse(architecture: Any, major_version: int) -> tuple[Layer, dict[Port, dict[str, Any]]]:
    """The model, and the shapes and dtypes that the file records for its tensors. Raises what Python does, if amiss."""
    parser = _Parser(major_version)
    return parser.layer(_decoded(architecture)), parser.recorded


def _decoded(value: Any) -> Any:
    """Undo the ways in which Keras spells the Python values that JSON lacks. A tuple becomes a list."""
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value:
        case {"class_name": "__tuple__", "items": items} | {"class_name": "__tuple__", "config": list(items)}:
            return _decoded(items)
        case {"class_name": "__numpy__" | "__tensor__", "config": {"value": items, "dtype": dtype}}:
            return np.array(items, dtype_named(dtype).numpy) if dtype in _NUMERIC else _decoded(items)
        case {"class_name": "__bytes__", "value": text} | {"class_name": "__bytes__", "config": {"value": text}}:
            return text
        case {"type": "ndarray", "value": items} | {"class_name": "TensorShape", "items": items}:
            return items
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"class_name": "__slice__", "config": bounds}:
            return _decoded(bounds)  # As Keras 2 has it: a dict, which may hold tensors.
    return {key: _decoded(item) for key, item in value.items()}


_NUMERIC = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "float16", "float32", "float64")


def is_keras_own(entry: dict[str, Any]) -> bool:
    """The older formats record no module, so there a class is known by its name and its options alone."""
    return "module" not in entry or str(entry["module"]).partition(".")[0] in _OWN_PACKAGES


class _Parser:
    def __init__(self, major_version: int) -> None:
        self.is_keras_3 = major_version == 3
        self.shared: dict[int, Layer] = {}
        self.recorded: dict[Port, dict[str, Any]] = {}

    def layer(self, entry: dict[str, Any]) -> Layer:
        identity = entry.get("shared_object_id")
        if identity in self.shared:
            return self.shared[identity]
        layer = self._fresh_layer(entry)
        if identity is not None:
            self.shared[identity] = layer
        return layer

    def _fresh_layer(self, entry: dict[str, Any]) -> Layer:
        class_name, config = _string(entry["class_name"]), entry["config"]
        options = {"layers": config} if isinstance(config, list) else dict(config)  # A Sequential before Keras 2.2.3.
        name = _string(entry.get("name") or options.get("name") or class_name.lower())
        options.pop("name", None)
        layer = Layer(name, class_name, class_name, options, is_custom=not is_keras_own(entry))
        if self._is_operation(entry):
            layer.kind = f"ops.{class_name}"
            return layer
        layer.trainable, layer.policy = bool(options.pop("trainable", True)), _policy(options.pop("dtype", None))
        if layer.is_custom:
            return layer
        if class_name in MODELS and "layers" in options:
            self._add_network(layer, entry)
        elif class_name in ("TFOpLambda", "SlicingOpLambda"):
            layer.kind = f"tf.{options.pop('function')}"
        elif class_name in _RECURRENT:
            _split_off_cell(layer)
            self._add_sublayers(layer.sublayer("cell"))
        else:
            self._add_sublayers(layer)
        return layer

    def _is_operation(self, entry: dict[str, Any]) -> bool:
        """Whether it is one of `keras.ops`, some of which share their names with layers."""
        if not self.is_keras_3 or entry["class_name"] in ("InputLayer", *MODELS) or not is_keras_own(entry):
            return False
        if "module" in entry:
            return str(entry["module"]).startswith(("keras.src.ops", "keras.ops", "keras.src.activations"))
        # Nearly every layer records whether it is trainable. These keys are of those that do not.
        return not {"trainable", "rate", "num_bins", "layers"} & entry["config"].keys()

    def _add_sublayers(self, layer: Layer) -> None:
        options = layer.options
        for key in _SUBLAYER_OPTIONS:
            entry = options.get(key)
            if isinstance(entry, dict) and isinstance(entry.get("config"), dict | list):
                layer.sublayers[key] = self.layer(options.pop(key))
        for class_name, key in (("StackedRNNCells", "cells"), ("Pipeline", "layers")):
            if layer.class_name == class_name:
                layer.sublayers[key] = [self.layer(entry) for entry in options.pop(key)]
        if layer.class_name == "Bidirectional" and "layer" in layer.sublayers:
            forward = layer.sublayer("layer")
            backward = layer.sublayers.get("backward_layer") or _reversed(forward)
            layer.sublayers = {"forward_layer": forward, "backward_layer": backward}

    def _add_network(self, model: Layer, entry: dict[str, Any]) -> None:
        options, model.options = model.options, {}
        layers = [self.layer(member) for member in options["layers"]]
        model.sublayers["layers"] = list(layers)
        if model.class_name == "Sequential":
            shape = options.get("build_input_shape") or (entry.get("build_config") or {}).get("input_shape")
            model.network = _chain(layers, shape, self.is_keras_3)
            return
        names = [_string(member["name"]) for member in options["layers"]]
        if len(set(names)) < len(names):
            raise ValueError("two layers have the same name")
        nodes = []
        for name, layer, member in zip(names, layers, options["layers"], strict=True):
            calls = [self._call(call, set(names)) for call in member["inbound_nodes"] if call]
            calls = [([], {})] if layer.kind == "InputLayer" else calls
            nodes += [Node(layer, Port(name, index, None), *call) for index, call in enumerate(calls)]
        ends = [self._ports(options[side], set(names)) for side in ("input_layers", "output_layers")]
        model.network = self._renumbered(Network(nodes, *ends))

    def _call(self, call: Any, names: set[str]) -> tuple[list[Any], dict[str, Any]]:
        """Keras 2 writes the first argument's nest, with the other arguments repeated in each of its leaves."""
        if self.is_keras_3 and isinstance(call, dict):
            return list(self._tensors(call["args"])), dict(self._tensors(call["kwargs"]))
        keywords: dict[str, Any] = {}

        def first_argument(value: Any) -> Any:
            match value:
                case [str(name), int(number), index, *rest]:
                    keywords.update(self._ports(rest[0], names) if rest else {})
                    return index if name == "_CONSTANT_VALUE" else Port(name, number, int(index))
                case dict():
                    return {key: first_argument(item) for key, item in value.items()}
                case list():
                    return [first_argument(item) for item in value]
            raise ValueError("a layer's input is neither a tensor nor a constant")

        return [first_argument(call)], keywords

    def _ports(self, value: Any, names: set[str]) -> Any:
        match value:
            case [str(name), int(call), int(index)] if name in names:
                return Port(name, call, index)
            case dict():
                return {key: self._ports(item, names) for key, item in value.items()}
            case list():
                return [self._ports(item, names) for item in value]
        return value

    def _tensors(self, value: Any) -> Any:
        match value:
            case {"class_name": "__keras_tensor__", "config": {"keras_history": [str(name), int(call), int(index)]}}:
                self.recorded[Port(name, call, index)] = value["config"]
                return Port(name, call, index)
            case dict():
                return {key: self._tensors(item) for key, item in value.items()}
            case list():
                return [self._tensors(item) for item in value]
        return value

    def _renumbered(self, network: Network) -> Network:
        """Count each layer's calls from 0. Keras may count a nested model's own definition as its first."""
        calls = Counter(node.port.layer for node in network.nodes)
        layers = {node.port.layer: node.layer for node in network.nodes}

        def shifted(nest: Any, firsts: dict[str, int]) -> Any:
            return mapped(lambda port: Port(port.layer, port.call - firsts.get(port.layer, 0), port.index), nest, Port)

        if self.is_keras_3:  # It does so only in the outputs.
            firsts = {name: 1 for name, layer in layers.items() if layer.class_name == "Functional"}
            return Network(network.nodes, network.inputs, shifted(network.outputs, firsts))
        # Whether Keras 2 does so depends on how the model was built. But every call is used, so the last one tells.
        used = leaves([network.outputs, *([node.arguments, node.keywords] for node in network.nodes)])
        firsts = {port.layer: 1 for port in used if isinstance(port, Port) and port.call == calls[port.layer] > 0}
        nodes = [
            Node(n.layer, n.port, shifted(n.arguments, firsts), shifted(n.keywords, firsts)) for n in network.nodes
        ]
        return Network(nodes, network.inputs, shifted(network.outputs, firsts))


def _chain(layers: list[Layer], input_shape: Any, is_keras_3: bool) -> Network:
    """A Sequential's layers. Where it lists no input layer, Keras makes one from what the first layer declares."""
    first = innermost = layers[0]
    while innermost.class_name == "Sequential" and innermost.network:
        innermost = innermost.network.nodes[0].layer
    if innermost.network and len(ports := leaves(innermost.network.inputs)) == 1:
        innermost = next(node.layer for node in innermost.network.nodes if node.port.layer == ports[0].layer)
    shape = innermost.options.get("batch_input_shape") or innermost.options.get("batch_shape") or input_shape
    if first.kind != "InputLayer" and shape:
        name = "input_layer" if is_keras_3 else f"{first.name}_input"
        dtype = "float32" if innermost.policy.startswith("mixed") else innermost.policy
        layers = [Layer(name, "InputLayer", "InputLayer", {"batch_shape": shape}, dtype), *layers]
    nodes, previous, calls = list[Node](), FED, Counter[str]()
    for layer in layers:
        arguments = [] if layer.kind == "InputLayer" and not nodes else [previous]
        previous = Port(layer.name, calls[layer.name], None)
        calls[layer.name] += 1
        nodes.append(Node(layer, previous, arguments, {}))
    return Network(nodes, FED if nodes[0].arguments else Port(nodes[0].port.layer, 0, 0), previous)


def _split_off_cell(layer: Layer) -> None:
    """An LSTM is an RNN around an LSTMCell, which is also how Keras stores its weights."""
    kind = "ConvLSTMCell" if layer.kind.startswith("Conv") else f"{layer.kind}Cell"
    name = {"SimpleRNNCell": "simple_rnn_cell", "ConvLSTMCell": "conv_lstm_cell"}.get(kind, f"{kind[:-4].lower()}_cell")
    kept = (*_LOOP_OPTIONS, "zero_output_for_mask", "batch_input_shape")
    options = {key: value for key, value in layer.options.items() if key not in kept}
    layer.sublayers["cell"] = Layer(name, layer.class_name, kind, options, layer.policy, layer.trainable)
    layer.kind, layer.options = "RNN", {key: value for key, value in layer.options.items() if key in kept}


def _reversed(forward: Layer) -> Layer:
    """The backward layer of a Bidirectional that describes only its forward one."""

    def copied(layer: Layer) -> Layer:
        return replace(layer, sublayers=mapped(copied, layer.sublayers, Layer), weights={})

    if len(leaves(forward.children)) > 1 or any(layer.network for layer in forward.family()):
        raise ValueError("a Bidirectional does not wrap a recurrent layer")
    backward = copied(forward)
    backward.options = forward.options | {"go_backwards": not forward.options.get("go_backwards")}
    backward.name, forward.name = f"backward_{forward.name}", f"forward_{forward.name}"
    return backward


def _policy(dtype: Any) -> str:
    """A dtype's name, or a policy's such as "mixed_float16"."""
    match dtype:
        case None | "_infer":
            return "float32"
        case str(name) | {"config": {"name": str(name)}}:
            return name
        case {"config": {"mode": str(mode)}}:
            return f"{mode}_from_float32"
    return "a map of policies"


def _string(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError("a name is not text")
    return value
