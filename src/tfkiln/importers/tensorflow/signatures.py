"""What a model takes and gives: from its signatures, from the names that the user chose, or from the graph's ends."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfkiln.errors import Error, did_you_mean
from tfkiln.formats.signature_defs import parts_of
from tfkiln.formats.tensors import LARGEST_RANK, to_array
from tfkiln.importers.tensorflow.deadness import SWITCHES
from tfkiln.importers.tensorflow.frames import EXITS
from tfkiln.importers.tensorflow.nodes import PLACEHOLDERS, Graph, Node, Tensor, parse_tensor
from tfkiln.importers.tensorflow.references import VARIABLES
from tfkiln.importers.tensorflow.translation import Cut, Translator
from tfkiln.ir import OPEN, Array, DType, Function, PartialShape, Shape, Signature, TensorType
from tfkiln.ir.dtypes import dtype_from_tf
from tfkiln.tf.attr_values import partial_shape
from tfkiln.tf.stand_ins import DETECTOR
from tfkiln.tf.vocabulary import schema

_FIRST_PRODUCER_WITH_SCALAR_PLACEHOLDERS = 22
_NEVER_OUTPUTS = (*PLACEHOLDERS, *VARIABLES, *SWITCHES, "Const", "ReadVariableOp", "VarIsInitializedOp")


@dataclass
class Interface:
    """Tensors by the names that the user knows them by. `declared` is what a signature says of its inputs."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    declared: dict[str, TensorType] = field(default_factory=dict)
    defaults: dict[str, Array] = field(default_factory=dict)

    @staticmethod
    def of(signature_def: Any) -> Interface:
        interface = Interface(defaults={key: to_array(tensor) for key, tensor in signature_def.defaults.items()})
        for key, name, type in _components(signature_def.inputs):
            interface.inputs[key] = parse_tensor(name)
            if type:
                interface.declared[key] = type
        interface.outputs = {key: parse_tensor(name) for key, name, _ in _components(signature_def.outputs)}
        return interface


def _components(infos: Mapping[str, Any]) -> Iterator[tuple[str, str, TensorType | None]]:
    """The key, the tensor and the type of each input or output. A sparse or ragged one has several parts."""
    for key, holder, name in parts_of(infos):
        if name == "name":
            dims = partial_shape(holder.tensor_shape).dims if holder.HasField("tensor_shape") else None
            yield key, holder.name, TensorType(dtype_from_tf(holder.dtype), dims)
        else:
            yield key, getattr(holder, name), None


def choose(
    translator: Translator, base: Interface, inputs: Sequence[str] | None, outputs: Sequence[str] | None
) -> Interface:
    """`base`, cut at the given keys or tensors.

    Without `inputs`, whatever the outputs need from outside is an input.
    """
    graph = translator.graph
    chosen = Interface(declared=base.declared, defaults=base.defaults)
    names = outputs or list(base.outputs) or likely_outputs(graph)
    chosen.outputs = {name: _find(graph, name, base.outputs, "output") for name in names}
    chosen.inputs = {name: _find(graph, name, base.inputs, "input") for name in inputs or ()}
    if inputs and not base.inputs:
        return chosen
    reached = graph.reach(chosen.outputs.values(), (), {*chosen.inputs.values(), *translator.constants})
    needed = {node.name for node in reached}
    chosen.inputs |= {key: tensor for key, tensor in base.inputs.items() if tensor[0] in needed}
    if not chosen.inputs:
        # A placeholder with a default is mostly a switch such as the learning phase, and is best left at its default.
        placeholders = [node for node in reached if node.kind in PLACEHOLDERS]
        required = [node for node in placeholders if not node.inputs]
        chosen.inputs = {f"{node.name}:0": (node.name, 0) for node in required or placeholders}
    return chosen


def _find(graph: Graph, name: str, keys: Mapping[str, Tensor], side: str) -> Tensor:
    if name in keys:
        return keys[name]
    node, index = parse_tensor(name)
    if node not in graph:
        hint = did_you_mean(node, [*keys, *graph.protos]) or " `tfkiln inspect` lists the likely ones."
        raise Error(f"the model has no {side} {name!r}.{hint}")
    dtypes = graph[node].dtypes
    is_target = side == "output" and name == node
    if dtypes is not None and index >= len(dtypes) and not is_target:
        raise Error(f"there is no tensor {name!r}: {node} is a {graph[node].kind} with {len(dtypes)} outputs.")
    return node, index


def likely_outputs(graph: Graph) -> list[str]:
    """The tensors that are computed and never used, apart from those left over from training, saving and summaries."""
    nodes = graph.protos
    aside = {name for name, node in nodes.items() if _is_aside(name, node.op)}
    used = {parse_tensor(i.lstrip("^"))[0] for name, node in nodes.items() if name not in aside for i in node.input}
    ends = [name for name in nodes if name not in used and name not in aside and _could_be_output(graph, name)]
    dependent = _dependent_on_placeholders(graph)
    ends = [name for name in ends if name in dependent] or ends
    # Loops leave their counters and final states unused. Those count only if there is nothing else.
    ends = [name for name in ends if nodes[name].op not in EXITS] or ends
    names = []
    for name in ends:
        dtypes = graph[name].dtypes
        gives_all = (
            nodes[name].op.endswith(("Call", "IdentityN", "If", "Case", DETECTOR)) or nodes[name].op in graph.library
        )
        names += [f"{name}:{index}" for index in range(len(dtypes) if gives_all and dtypes else 1)]
    if not names:
        raise Error("no node of this graph looks like an output. Name one with --output.")
    return names


def _could_be_output(graph: Graph, name: str) -> bool:
    node = graph[name]
    is_pivot = node.kind == "Identity" and (name.endswith("/pred_id") or graph[node.inputs[0][0]].kind in SWITCHES)
    return node.kind not in _NEVER_OUTPUTS and not is_pivot


def _is_aside(name: str, kind: str) -> bool:
    known = schema(kind)
    if known and (not known.outputs or kind.startswith(("Apply", "SparseApply", "Assign"))):
        return True
    scopes = {scope.rstrip("_0123456789") for scope in name.split("/")[:-1]}
    return kind.endswith("Summary") or not scopes.isdisjoint({"save", "gradients"})


def _dependent_on_placeholders(graph: Graph) -> set[str]:
    users: dict[str, list[str]] = {}
    for name, node in graph.protos.items():
        for input in node.input:
            users.setdefault(parse_tensor(input)[0], []).append(name)
    pending = [name for name, node in graph.protos.items() if node.op in PLACEHOLDERS]
    found = set(pending)
    while pending:
        new = set(users.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found


def translate_signature(translator: Translator, key: str, interface: Interface) -> tuple[Function, Signature]:
    graph = translator.graph
    # An "output" that has no value, such as a training step, is run for its effects.
    outputs = {name: tensor for name, tensor in interface.outputs.items() if graph[tensor[0]].dtypes != []}
    targets = [tensor[0] for name, tensor in interface.outputs.items() if name not in outputs]
    inputs = [
        (tensor, _input_type(translator, tensor, interface.declared.get(name)))
        for name, tensor in interface.inputs.items()
    ]
    function = translator.entry_point(key, Cut(inputs, list(outputs.values()), targets))
    defaults, given = {}, set(interface.inputs.values())
    for name, (node, _) in interface.inputs.items():
        default = _constant(graph, graph[node], given) if graph[node].kind == "PlaceholderWithDefault" else None
        if (default := interface.defaults.get(name, default)) is not None:
            defaults[name] = default
    return function, Signature(function.name, tuple(interface.inputs), tuple(outputs), defaults=defaults)


def _constant(graph: Graph, node: Node, given: Collection[Tensor] = ()) -> Array | None:
    """The constant that `node` passes on, unless it comes through a tensor that a caller may feed."""
    seen = set()
    while node.kind in ("Identity", "PlaceholderWithDefault") and node not in seen:
        if node.inputs[0] in given:
            return None
        seen.add(node)
        node = graph[node.inputs[0][0]]
    return node.attrs["value"] if node.kind == "Const" else None


def _input_type(translator: Translator, tensor: Tensor, declared: TensorType | None) -> TensorType:
    node, index = translator.graph[tensor[0]], tensor[1]
    dtype = node.dtypes[index] if node.dtypes and index < len(node.dtypes) else None
    dtype = dtype or (declared.dtype if declared else node.attrs.get("dtype") or node.attrs.get("T"))
    if not isinstance(dtype, DType):
        raise Error(f"the type of {node.name}:{index} is not known, so it cannot be an input. Choose a later tensor.")
    dims = _recorded_shape(translator, node, index)
    return TensorType(dtype, declared.dims if dims is None and declared else dims)


def _recorded_shape(translator: Translator, node: Node, index: int) -> Shape | None:
    """The shape that TensorFlow would require of a value fed here, if the node records one."""
    attrs = node.attrs
    if node.kind in PLACEHOLDERS and "shape" in attrs:
        is_old = node.kind == "Placeholder" and translator.producer < _FIRST_PRODUCER_WITH_SCALAR_PLACEHOLDERS
        dims: Shape | None = attrs["shape"].dims
        if dims is not None and not (is_old and dims == ()):
            return dims
    for hints in (attrs.get("_output_shapes"), attrs.get("output_shapes")):
        hint = hints[index] if isinstance(hints, tuple) and index < len(hints) else None
        if isinstance(hint, PartialShape) and hint.dims is not None:
            return hint.dims
    if node.kind == "Const":
        return tuple(attrs["value"].shape)
    if node.kind == "Reshape":
        sizes = _constant(translator.graph, translator.graph[node.inputs[1][0]])
        if sizes is not None and sizes.dtype.kind == "i" and sizes.size <= LARGEST_RANK:
            return _open_where_negative(sizes.ravel().tolist())
    if node.kind == "DecodeWav":
        return () if index else _open_where_negative([attrs.get(f"desired_{n}", -1) for n in ("samples", "channels")])
    return None


def _open_where_negative(sizes: Sequence[int]) -> Shape:
    return tuple(OPEN if size < 0 else size for size in sizes)
