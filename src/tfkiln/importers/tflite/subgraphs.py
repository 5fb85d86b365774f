"""Subgraphs as functions, and the signatures that call them."""

from collections.abc import Sequence

from tfkiln.errors import BlockedError, Blocker, UnsupportedError
from tfkiln.formats.flatbuffer import Table
from tfkiln.importers.tflite import tensors
from tfkiln.importers.tflite.cutting import needed_operators
from tfkiln.importers.tflite.kernels import Kernels
from tfkiln.importers.tflite.operators import Operator, operators_of
from tfkiln.importers.tflite.signatures import Ends
from tfkiln.importers.tflite.spelling import Spelling
from tfkiln.importers.tflite.tensors import listed
from tfkiln.ir import (
    OPEN,
    Array,
    Block,
    Function,
    Location,
    Module,
    Op,
    PartialShape,
    Region,
    Signature,
    SymbolRef,
    TensorType,
    Value,
    Variable,
)
from tfkiln.ir.dtypes import BOOL, I32, RESOURCE
from tfkiln.tf.emitter import Emitter


class ModelReader:
    def __init__(self, model: Table, buffers: Sequence[Array]) -> None:
        self.model, self.buffers = model, buffers
        self.module = Module()
        self.blockers: list[Blocker] = []
        self.pending: list[int] = []
        self.conditions: set[int] = set()

    def read(self, signatures: dict[str, Ends]) -> Module:
        for key, ends in signatures.items():
            inputs, outputs = [*ends.inputs.values()], [*ends.outputs.values()]
            operators = operators_of(self.model, ends.subgraph)
            operators = needed_operators(operators, inputs, outputs) if ends.is_cut else operators
            function = _SubgraphReader(self, ends.subgraph).read(f"signature_{key}", operators, inputs, outputs)
            self.module.signatures[key] = Signature(self.module.add(function).name, (*ends.inputs,), (*ends.outputs,))
        for index in self.pending:  # The list grows as control flow is met.
            inputs, outputs = (listed(self.model["subgraphs"][index][side]) for side in ("inputs", "outputs"))
            operators = operators_of(self.model, index)
            self.module.add(_SubgraphReader(self, index).read(f"subgraph_{index}", operators, inputs, outputs))
        if self.blockers:
            raise BlockedError("being read", self.blockers)
        for index in self.conditions:
            end = self.module.functions[f"subgraph_{index}"].body.terminator
            end.set_operands(Spelling(Emitter.ahead_of(end), []).reshaped(value) for value in end.operands)
        return self.module

    def function(self, index: int) -> SymbolRef:
        if index not in self.pending:
            self.pending.append(index)
        return SymbolRef(f"subgraph_{index}")


class _SubgraphReader:
    def __init__(self, model: ModelReader, index: int) -> None:
        self.model, self.index = model, index
        self.tensors: list[Table] = listed(model.model["subgraphs"][index]["tensors"])
        self.emit = Emitter(Block())
        self.values: dict[int, Value] = {}
        self.handles: dict[int, Value] = {}
        self.kernels = Kernels(model.model, model.buffers, self.tensors, self.emit, self._stored)

    def read(self, name: str, operators: Sequence[Operator], inputs: Sequence[int], outputs: Sequence[int]) -> Function:
        fed = {at: self.emit.block.add_argument(self._input_type(at)) for at in inputs}
        self.values.update(fed)
        for operator in operators:
            self.emit.location = Location(operator.name, operator.custom_code or operator.kind.upper())
            try:
                self.values |= self._results_of(operator)
            except UnsupportedError as error:
                self.model.blockers.append(Blocker(operator.name, error.cause, error.remedy))
                self.values.update({at: self.emit.constant(0) for at in operator.outputs})
            self.values.update({at: fed[at] for at in operator.outputs if at in fed and at not in operator.inputs})
        for at, handle in self.handles.items():
            self.emit.op("AssignVariableOp", [handle, self.values[at]])
        self.emit.op("func.return", map(self._stored, outputs))
        for op in self.emit.block:
            if op.name in ("tf.GatherV2", "tf.GatherNd") and not op.result.users:
                _keep_for_its_failure(op)
        return Function(name, Region(self.emit.block))

    def _input_type(self, at: int) -> TensorType:
        """Files from before ranks were recorded store a scalar as later ones store an unknown rank."""
        type = tensors.type_of(self.tensors[at])
        is_ours = (self.model.model["description"] or "").startswith("tfkiln")
        records_ranks = is_ours or any(t["has_rank"] for t in self.tensors)
        is_unranked = records_ranks and not type.dims and not self.tensors[at]["has_rank"]
        return TensorType(type.dtype) if is_unranked else type

    def _stored(self, at: int) -> Value:
        if at not in self.values:
            array = tensors.contents(self.tensors[at], self.model.buffers)
            if array is None:
                raise ValueError(f"nothing computes tensor {at}")
            is_state, dtype = self.tensors[at]["is_variable"], tensors.dtype_of(self.tensors[at])
            self.values[at] = self._read_state(at, array) if is_state else self.emit.constant(array, dtype)
        return self.values[at]

    def _read_state(self, at: int, first: Array) -> Value:
        """A fused layer's state lasts from call to call, as it does on LiteRT until `reset_all_variables`."""
        name, type = f"state_{self.index}_{at}", TensorType(tensors.dtype_of(self.tensors[at]), first.shape)
        self.model.module.variables[name] = Variable(name, type, first.copy)
        attrs = {"shared_name": name, "dtype": type.dtype, "shape": PartialShape(first.shape)}
        self.handles[at] = self.emit.value("VarHandleOp", [], TensorType(RESOURCE, ()), **attrs)
        return self.emit.value("ReadVariableOp", [self.handles[at]], type)

    def _results_of(self, operator: Operator) -> dict[int, Value]:
        types = [TensorType(tensors.dtype_of(self.tensors[at])) for at in operator.outputs]
        if (results := self._structural(operator, types)) is None:
            return self.kernels.results_of(operator)
        return dict(zip(operator.outputs, results, strict=True))

    def _structural(self, operator: Operator, types: list[TensorType]) -> list[Value] | None:
        """Control flow and variables."""
        emit, model, read, options = self.emit, self.model, operator.inputs, operator.options
        tf = Spelling(emit, types)
        match operator.kind:
            case "while":
                regions = {role: model.function(options[f"{role}_subgraph_index"]) for role in ("cond", "body")}
                model.conditions.add(options["cond_subgraph_index"])
                return tf.all("While", *map(self._stored, read), **regions)
            case "if":
                condition, *operands = map(self._stored, read)
                then, otherwise = (model.function(options[f"{role}_subgraph_index"]) for role in ("then", "else"))
                return tf.all("If", tf.reshaped(condition), *operands, then_branch=then, else_branch=otherwise)
            case "stablehlo_case":
                index, *operands = map(self._stored, read)
                branches = tuple(model.function(int(branch)) for branch in options["branch_subgraph_indices"])
                return tf.all("Case", tf.reshaped(index), *operands, branches=branches)
            case "stablehlo_composite":
                callee = model.function(options["decomposition_subgraph_index"])
                return tf.all("StatefulPartitionedCall", *map(self._stored, read), f=callee)
            case "densify":
                return [self._stored(read[0])]
            case "call_once":
                initializer = Signature(model.function(options["init_subgraph_index"]).name, (), ())
                if model.module.initializer and model.module.initializer.function != initializer.function:
                    raise UnsupportedError("this file has several subgraphs to call once.", "Load the source model.")
                model.module.initializer = initializer
                return []
            case "var_handle":
                name = "/".join(filter(None, (options["container"], options["shared_name"])))
                return [emit.value("VarHandleOp", [], TensorType(RESOURCE, ()), shared_name=name)]
            case "read_variable":
                self._declare(read[0], types[0], tensors.type_of(self.tensors[operator.outputs[0]]))
                return [emit.value("ReadVariableOp", [self._stored(read[0])], types[0])]
            case "assign_variable":
                self._declare(read[0], self._stored(read[1]).type)
                return emit.op("AssignVariableOp", map(self._stored, read)).results
        return None

    def _declare(self, handle: int, held: TensorType, read_as: TensorType | None = None) -> None:
        """A file gives a variable no type. A constant that is assigned to it shows its rank, and a tensor that it is
        read into shows its shape, since LiteRT resizes that only if it is stored as a scalar."""
        if maker := self._stored(handle).producer("tf.VarHandleOp"):
            name, variables = maker.attrs["shared_name"], self.model.module.variables
            maker.attrs |= {"dtype": held.dtype, "shape": PartialShape(None)}
            if read_as and read_as.dims and read_as.is_static:
                variables[name] = Variable(name, read_as)
            elif name not in variables or (held.dims is not None and variables[name].type.dims is None):
                variables[name] = Variable(name, TensorType(held.dtype, held.dims and (OPEN,) * len(held.dims)))


def _keep_for_its_failure(gather: Op) -> None:
    """A GATHER that nothing reads is how a file checks something."""
    emit, truth = Emitter.behind(gather), TensorType(BOOL)
    emit.op(
        "Assert",
        [
            emit.value("GreaterEqual", [emit.value("Size", gather.results, TensorType(I32)), emit.constant(0)], truth),
            gather.result,
        ],
    )
