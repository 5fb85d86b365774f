"""Parts of a GraphDef become functions of a module, along with the library functions that they name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tfkiln.errors import Error
from tfkiln.importers.tensorflow.control_flow import emit_graph
from tfkiln.importers.tensorflow.emitter import NodeEmitter
from tfkiln.importers.tensorflow.nodes import Graph, Tensor, fed
from tfkiln.ir import Array, Block, Function, Location, Op, Region, TensorType
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import dtype_from_tf
from tfkiln.tf.attr_values import from_proto, text
from tfkiln.tf.stand_ins import replace_stand_in
from tfkiln.tf.vocabulary import op_def


@dataclass
class Cut:
    """A part of a graph: what is fed, what is fetched, and the nodes that run only for their effects."""

    inputs: Sequence[tuple[Tensor, TensorType]] = ()
    outputs: Sequence[Tensor] = ()
    targets: Sequence[str] = ()
    constants: Mapping[Tensor, Array] = field(default_factory=dict)


class Translator:
    """Translates each library function once, when it is first named."""

    def __init__(self, graph_def: Any, constants: Mapping[Tensor, Array] | None = None) -> None:
        self.library = {function.signature.name: function for function in graph_def.library.function}
        self.graph = Graph(graph_def.node, self.library)
        self.producer: int = graph_def.versions.producer
        self.constants = constants or {}
        """Tensors that stand for something known from outside the graph, such as the path of an asset."""
        self.kept: dict[str, list[str]] = {}
        """By library function, the nodes to translate even if nothing there needs them."""
        self._functions: dict[str, Function] = {}
        self._callees: dict[Function, list[str]] = {}

    def entry_point(self, name: str, cut: Cut) -> Function:
        while name in self.library:
            name += "_"
        constants = {**self.constants, **cut.constants}
        return _translate(name, self.graph, Cut(cut.inputs, cut.outputs, cut.targets, constants))

    def library_function(self, name: str) -> Function:
        if name not in self._functions:
            if name not in self.library:
                raise Error(f"the graph calls the function {name!r}, which it does not contain. Export it again.")
            self._functions[name] = self._translate_library_function(self.library[name])
        return self._functions[name]

    def with_callees(self, functions: Iterable[Function]) -> list[Function]:
        """`functions`, and every function that they name, directly or not."""
        found = list(functions)
        seen = set(found)
        for function in found:
            if function not in self._callees:
                self._callees[function] = [name for op in function.walk() for name in functions_named(op) if name]
            for callee in map(self.library_function, self._callees[function]):
                if callee not in seen:
                    seen.add(callee)
                    found.append(callee)
        return found

    def _translate_library_function(self, proto: Any) -> Function:
        signature = proto.signature
        graph = Graph(proto.node_def, self.library, proto)
        if not signature.name or any(output.name not in proto.ret for output in signature.output_arg):
            raise Error(f"the function {signature.name!r} lacks a result, so the graph is damaged. Export it again.")
        inputs = [((argument.name, 0), TensorType(dtype_from_tf(argument.type))) for argument in signature.input_arg]
        outputs = [graph.tensor(proto.ret[output.name]) for output in signature.output_arg]
        # In a function, TensorFlow runs every stateful node, whether or not anything depends on it.
        stateful = [name for name, node in graph.protos.items() if self._is_stateful(node.op)]
        targets = [*proto.control_ret.values(), *stateful, *self.kept.get(signature.name, ())]
        function = _translate(signature.name, graph, Cut(inputs, outputs, targets))
        if "_implements" in proto.attr:
            claim = proto.attr["_implements"]
            attrs = {name: from_proto(claim.func.attr[name]) for name in sorted(claim.func.attr)}
            self._functions[signature.name] = function  # It may call itself.
            replace_stand_in(function, claim.func.name or text(claim.s), attrs, self.library_function)
        return function

    def _is_stateful(self, kind: str) -> bool:
        definition = op_def(kind) or (self.library[kind].signature if kind in self.library else None)
        return bool(definition and definition.is_stateful)


def _translate(name: str, graph: Graph, cut: Cut) -> Function:
    block = Block(type for _, type in cut.inputs)
    feeds = {fed(tensor): argument for (tensor, _), argument in zip(cut.inputs, block.arguments, strict=True)}
    # A function's nodes name its arguments as fed already.
    given = set() if graph.scope else {*cut.constants, *(tensor for tensor, _ in cut.inputs)}
    nodes = graph.reach(cut.outputs, cut.targets, given)
    if unfed := [node.name for node in nodes if node.kind in ("Placeholder", "PlaceholderV2")]:
        listed = ", ".join(f"{name}:0" for name in unfed[:8])
        raise Error(
            f"the outputs depend on placeholders that are not among the inputs: {listed}. Add them with --input."
        )
    outputs = [fed(tensor) if tensor in given else tensor for tensor in cut.outputs]
    emitter = NodeEmitter(graph.scope, nodes, outputs)
    for tensor, array in cut.constants.items():
        if fed(tensor) in emitter.used and fed(tensor) not in feeds:
            feeds[fed(tensor)] = emitter.constant(block, array, Location(tensor[0], "Const"))
    block.insert(Op("func.return", emit_graph(emitter, block, nodes, feeds, outputs)))
    return Function(name, Region(block))
