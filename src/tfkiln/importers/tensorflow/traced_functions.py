"""Signatures for a SavedModel that has none, made from the functions that were traced on its root object.

Each gets what TensorFlow would have written for it: placeholders, and a call that also passes what it captures.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tfkiln.errors import Error
from tfkiln.formats.protos import message_class
from tfkiln.importers.tensorflow.nodes import Graph, Tensor, parse_tensor
from tfkiln.importers.tensorflow.signatures import Interface

_CONSTANTS = ("none_value", "bool_value", "int64_value", "float64_value", "string_value")

_Leaf = tuple[tuple[str | int, ...], Any]
"""The keys and indices that lead to a part of a structure, and that part."""


@dataclass(frozen=True)
class Trace:
    """A concrete function, with the leaves of its arguments by their parameters' names, and those of its results."""

    function: str
    arguments: list[_Leaf]
    results: list[_Leaf]

    @property
    def constants(self) -> dict[str, Any]:
        """The Python values that it was traced with."""
        kinds = ((path, value, value.WhichOneof("kind")) for path, value in self.arguments)
        values = (
            (path, None if kind == "none_value" else getattr(value, kind), kind) for path, value, kind in kinds if kind
        )
        return {_joined(path): value for path, value, kind in values if kind in _CONSTANTS}


def traces_of(objects: Any, default_key: str) -> dict[str, Trace]:
    """By their attributes' names. Several traces of one are told apart by their Python arguments, or else by number."""
    found: dict[str, Trace] = {}
    for child in objects.nodes[0].children if objects.nodes else ():
        traces = _traces(objects, objects.nodes[child.node_id]) if child.node_id < len(objects.nodes) else []
        traces = [trace for trace in traces if trace.constants.get("training") is not True] or traces
        stem = default_key if child.local_name == "__call__" else child.local_name
        varying = [
            name for name in (traces[0].constants if traces else ()) if len({t.constants.get(name) for t in traces}) > 1
        ]
        keys = ["_".join([stem, *(f"{name}_{trace.constants.get(name)}" for name in varying)]) for trace in traces]
        if len(set(keys)) < len(keys):
            keys = [f"{key}_{number}" for number, key in enumerate(keys)]
        found |= dict(zip(keys, traces, strict=True))
    return found


def _traces(objects: Any, node: Any) -> list[Trace]:
    saved = node.function if node.HasField("function") else node.bare_concrete_function
    names = saved.concrete_functions if node.HasField("function") else [saved.concrete_function_name]
    spec = {pair.key: pair.value for pair in saved.function_spec.fullargspec.named_tuple_value.values}
    parameters = [value.string_value for value in spec["args"].list_value.values] if "args" in spec else []
    parameters = parameters[1:] if saved.function_spec.is_method else parameters

    def named(path: tuple[str | int, ...]) -> tuple[str | int, ...]:
        """The arguments are saved as a pair: those given by position, and those given by name."""
        first, *rest = path[1:] or (0,)
        if isinstance(first, str):
            return first, *rest
        return parameters[first] if first < len(parameters) else f"args_{first - len(parameters)}", *rest

    traces = []
    for name in (name for name in names if name in objects.concrete_functions):
        concrete = objects.concrete_functions[name]
        arguments = [(named(path), value) for path, value in _leaves(concrete.canonicalized_input_signature)]
        traces.append(Trace(name, arguments, list(_leaves(concrete.output_signature))))
    return traces


def _leaves(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[_Leaf]:
    """In the order in which TensorFlow flattens a structure."""
    match value.WhichOneof("kind"):
        case "list_value" | "tuple_value" as kind:
            items = list(enumerate(getattr(value, kind).values))
        case "dict_value":
            items = [(key, value.dict_value.fields[key]) for key in sorted(value.dict_value.fields)]
        case "named_tuple_value":
            items = [(pair.key, pair.value) for pair in value.named_tuple_value.values]
        case _:
            yield path, value
            return
    for key, item in items:
        yield from _leaves(item, (*path, key))


def _joined(path: tuple[str | int, ...]) -> str:
    return "_".join(map(str, path))


def captured_tensors(graph: Graph, meta_graph: Any) -> dict[int, Tensor]:
    """The top-level tensors that stand for objects, by their numbers, as far as the graph itself shows."""
    objects, found = meta_graph.object_graph_def, dict[int, Tensor]()
    for call in (graph[name] for name, node in graph.protos.items() if node.op.endswith("PartitionedCall")):
        if call.attrs["f"].name in objects.concrete_functions:
            numbers = objects.concrete_functions[call.attrs["f"].name].bound_inputs
            found.update(zip(reversed(numbers), reversed(call.inputs), strict=False))
    for number, node in enumerate(objects.nodes):
        if node.HasField("constant"):
            found[number] = node.constant.operation, 0
        elif node.HasField("asset") and 0 <= node.asset.asset_file_def_index < len(meta_graph.asset_file_def):
            found[number] = parse_tensor(meta_graph.asset_file_def[node.asset.asset_file_def_index].tensor_info.name)
    return found


def add_call(graph: Graph, objects: Any, captured: Mapping[int, Tensor], key: str, trace: Trace) -> Interface:
    """An input has its parameter's name, or its key in a dict. An output has its key, or else is `output_N`."""
    specs, results = (
        [(path, value.tensor_spec_value) for path, value in side if value.HasField("tensor_spec_value")]
        for side in (trace.arguments, trace.results)
    )
    bound = objects.concrete_functions[trace.function].bound_inputs
    definition = graph.library[trace.function].signature if trace.function in graph.library else None
    counts = definition and (len(definition.input_arg), len(definition.output_arg))
    if not definition or counts != (len(specs) + len(bound), len(results)) or not all(n in captured for n in bound):
        raise Error(
            f"the function {key} takes, gives or captures more than dense tensors, variables and static tables. "
            "Save the model with tf.saved_model.save(..., signatures=f)."
        )
    short = [path[-1] if isinstance(path[-1], str) else _joined(path) for path, _ in specs]
    names = short if len(set(short)) == len(short) else [_joined(path) for path, _ in specs]
    interface, node, scope = Interface(), message_class("NodeDef"), f"__traced_{len(graph.protos)}"
    for number, (name, (_, spec)) in enumerate(zip(names, specs, strict=True)):
        attrs = {"dtype": {"type": spec.dtype}, "shape": {"shape": spec.shape}}
        graph.add(node(name=f"{scope}_{number}", op="Placeholder", attr=attrs))
        interface.inputs[name] = f"{scope}_{number}", 0
    sources = [f"{name}:{index}" for name, index in (*interface.inputs.values(), *(captured[n] for n in bound))]
    types = {
        attr: {"list": {"type": [argument.type for argument in arguments]}}
        for attr, arguments in (("Tin", definition.input_arg), ("Tout", definition.output_arg))
    }
    graph.add(
        node(
            name=scope,
            op="StatefulPartitionedCall",
            input=sources,
            attr=types | {"f": {"func": {"name": trace.function}}},
        )
    )
    for number, (path, _) in enumerate(results):
        is_keyed = any(isinstance(part, str) for part in path)
        interface.outputs[_joined(path) if is_keyed else f"output_{number}"] = scope, number
    interface.outputs = interface.outputs or {scope: (scope, 0)}  # It is run for its effects.
    return interface
