"""Turns executor graphs that have Switch, Merge and frames into regions, with the code that does so for a GraphDef."""

from tfkiln.importers.tensorflow.control_flow import emit_graph
from tfkiln.importers.tensorflow.emitter import NodeEmitter
from tfkiln.importers.tensorflow.nodes import Node, Tensor, fed, in_running_order
from tfkiln.ir import Block, Function, Module, Op, SymbolRef, Value
from tfkiln.ir.dependencies import values_used
from tfkiln.ir.text.forms.tensorflow import CONTROL, TOKEN
from tfkiln.tf import vocabulary
from tfkiln.tf.passes.flatten_wrappers import flatten_wrappers
from tfkiln.tf.passes.to_functional import outline

_WITHOUT_DEADNESS = ("tf_executor.island", "tf_executor.fetch", "tf_executor.ControlTrigger")
_SOURCE, _SINK = "tf_executor.NextIteration.Source", "tf_executor.NextIteration.Sink"


def functionalise_graphs(module: Module, function: Function) -> None:
    for graph in [op for op in function.walk() if op.name == "tf_executor.graph"]:
        if any(op.name not in _WITHOUT_DEADNESS for op in graph.blocks[0]):
            _Graph(module, graph).replace()


class _Graph:
    def __init__(self, module: Module, graph: Op) -> None:
        self.module = module
        self.graph = graph
        ops = [op for op in graph.blocks[0].ops()[:-1] if op.name != _SINK]
        self.names = {op: f"{op.location.layer.replace(':', '_')}_{index}" for index, op in enumerate(ops)}
        self.outside: dict[Value, Tensor] = {}

    def replace(self) -> None:
        fetched = self.graph.blocks[0].yielded
        outputs = [self._tensor(value) for value in fetched if value.type != CONTROL]
        reached = list(dict.fromkeys(value.op for value in fetched if value.op in self.names))
        nodes, ops = {}, {name: op for op, name in self.names.items()}
        for op in reached:
            assert op is not None
            node = nodes[op] = self._node(op)
            reached += {ops[name]: None for name in node.predecessors if name in ops and ops[name] not in reached}
        ordered = in_running_order({name: nodes[op] for op, name in self.names.items() if op in nodes})
        block, feeds = Block(), {tensor: value for value, tensor in self.outside.items()}
        results = emit_graph(NodeEmitter("", ordered, outputs), block, ordered, feeds, outputs)
        for op in block:
            self.graph.block.insert(op, self.graph)
        self.graph.replace(results)

    def _tensor(self, value: Value) -> Tensor:
        if value.op in self.names:
            return self.names[value.op], value.index
        return self.outside.setdefault(value, fed(("outside", len(self.outside))))

    def _node(self, op: Op) -> Node:
        kind, attrs, operands = op.kind, dict(op.attrs), list(op.operands)
        if op.name == _SOURCE:
            (sink,) = op.results[1].users
            kind, operands = "NextIteration", list(sink.operands[1:])
        elif op.name == "tf_executor.island":
            inner = self._sole_op(op)
            kind, attrs, operands = inner.kind, vocabulary.attributes(inner), [*inner.operands, *op.operands]
        inputs = [self._tensor(value) for value in operands if value.type != CONTROL]
        controls = [self._tensor(value)[0] for value in operands if value.type == CONTROL]
        dtypes = [value.type.dtype for value in op.results if value.type not in (CONTROL, TOKEN)]
        return Node(self.names[op], kind, inputs, controls, attrs, dtypes)

    def _sole_op(self, island: Op) -> Op:
        """What the island wraps. One that holds more than a plain op becomes a call."""
        body = island.blocks[0]
        first, *rest = body.ops()
        if (
            len(rest) == 1
            and first.name.startswith("tf.")
            and not first.regions
            and tuple(first.results) == body.yielded
        ):
            return first
        captures = [value for value in values_used(island) if value.type != CONTROL]
        function = self.module.add(outline(body, captures, "island"))
        flatten_wrappers(self.module, function)
        call = Op("tf.LegacyCall", captures, attrs={"f": SymbolRef(function.name)})
        return body.insert(call, body.last)
