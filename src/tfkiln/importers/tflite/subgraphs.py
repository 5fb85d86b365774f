"""Subgraphs as functions, and the signatures that call them."""

from collections.abc import Sequence
from typing import Any

from tfkiln.errors import BlockedError, Blocker, Error, UnsupportedError, did_you_mean
from tfkiln.formats.flatbuffer import Table, with_defaults
from tfkiln.formats.flatbuffer_tflite import BUILTINS, LSTM_STATES, OPTIONS_OF, SCHEMA
from tfkiln.importers.tflite import tensors
from tfkiln.importers.tflite.builtins import Spelling, average_levels, spell
from tfkiln.importers.tflite.custom import spell_custom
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
from tfkiln.ir.dtypes import BOOL, F32, I32, RESOURCE
from tfkiln.tf.emitter import Emitter


def _listed(items: Any) -> list[Any]:
    return [] if items is None else list(items)


class ModelReader:
    def __init__(self, model: Table, buffers: Sequence[Array]) -> None:
        self.model, self.buffers = model, buffers
        self.module = Module()
        self.blockers: list[Blocker] = []
        self.pending: list[int] = []

    def read(self, only: str | None) -> Module:
        signatures = self._signatures()
        if only is not None and only not in signatures:
            raise Error(
                f"there is no signature {only!r}.{did_you_mean(only, signatures)} Choose from {list(signatures)}."
            )
        for key, (index, inputs, outputs) in signatures.items():
            if only in (None, key):
                function = _SubgraphReader(self, index).read(
                    f"signature_{key}", [*inputs.values()], [*outputs.values()]
                )
                self.module.signatures[key] = Signature(self.module.add(function).name, (*inputs,), (*outputs,))
        for index in self.pending:  # The list grows as control flow is met.
            ends = (_listed(self.model["subgraphs"][index][side]) for side in ("inputs", "outputs"))
            self.module.add(_SubgraphReader(self, index).read(f"subgraph_{index}", *ends))
        if self.blockers:
            raise BlockedError("being read", self.blockers)
        return self.module

    def function(self, index: int) -> SymbolRef:
        if index not in self.pending:
            self.pending.append(index)
        return SymbolRef(f"subgraph_{index}")

    def _signatures(self) -> dict[str, tuple[int, dict[str, int], dict[str, int]]]:
        """A file that has none is called through its first subgraph, by the names of its tensors."""
        signatures = {}
        for entry in _listed(self.model["signature_defs"]):
            fed, given = (
                {end["name"]: end["tensor_index"] for end in _listed(entry[side])} for side in ("inputs", "outputs")
            )
            signatures[entry["signature_key"]] = entry["subgraph_index"], fed, given
        main = self.model["subgraphs"][0]
        fed, given = (
            {main["tensors"][at]["name"] or f"{side}_{at}": at for at in _listed(main[side])}
            for side in ("inputs", "outputs")
        )
        return signatures or {"serving_default": (0, fed, given)}


class _SubgraphReader:
    def __init__(self, model: ModelReader, index: int) -> None:
        self.model, self.index = model, index
        self.subgraph = model.model["subgraphs"][index]
        self.tensors: list[Table] = _listed(self.subgraph["tensors"])
        self.emit = Emitter(Block())
        self.values: dict[int, Value] = {}
        self.handles: dict[int, Value] = {}

    def read(self, name: str, inputs: Sequence[int], outputs: Sequence[int]) -> Function:
        for at in inputs:
            self.values[at] = self.emit.block.add_argument(self._input_type(at))
        for operator in _listed(self.subgraph["operators"]):
            code, made = self.model.model["operator_codes"][operator["opcode_index"]], _listed(operator["outputs"])
            number = max(code["builtin_code"], code["deprecated_builtin_code"])
            kind = code["custom_code"] or (BUILTINS[number] if number < len(BUILTINS) else f"builtin {number}")
            self.emit.location = Location(self.tensors[made[0]]["name"] or "" if made else "", kind.upper())
            try:
                self._operator(kind, operator, is_custom=bool(code["custom_code"]))
            except UnsupportedError as error:
                self.model.blockers.append(Blocker(str(self.emit.location), error.cause, error.remedy))
                self.values.update({at: self.emit.constant(0) for at in made})
        for at, handle in self.handles.items():
            self.emit.op("AssignVariableOp", [handle, self.values[at]])
        self.emit.op("func.return", map(self._stored, outputs))
        for op in self.emit.block:
            if op.name == "tf.GatherV2" and not op.result.users:
                _keep_for_its_failure(op)
        return Function(name, Region(self.emit.block))

    def _input_type(self, at: int) -> TensorType:
        """Files from before ranks were recorded store a scalar as later ones store an unknown rank."""
        type = tensors.type_of(self.tensors[at])
        records_ranks = self.model.model["description"] == "tfkiln" or any(t["has_rank"] for t in self.tensors)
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

    def _real(self, at: int) -> Value:
        """Quantised ops are computed in float32, and their results are rounded to their grids."""
        tensor, value = self.tensors[at], self._stored(at)
        if not tensors.is_quantized(tensor):
            return value
        if value.constant is None:
            return tensors.to_real(self.emit, value, tensor)
        return self.emit.constant(tensors.dequantized(value.constant, tensor, self.tensors, self.model.buffers), F32)

    def _operator(self, kind: str, operator: Table, is_custom: bool) -> None:
        read, made = _listed(operator["inputs"]), _listed(operator["outputs"])
        stored = operator["builtin_options"]
        options = stored[1] if stored else with_defaults(SCHEMA, OPTIONS_OF[kind], {}) if kind in OPTIONS_OF else {}
        types = [TensorType(tensors.dtype_of(self.tensors[at])) for at in made]
        if (results := self._structural(kind, read, types, options)) is not None:
            self.values.update(zip(made, results, strict=True))
            return
        types = [
            TensorType(F32) if tensors.is_quantized(self.tensors[at]) else type
            for at, type in zip(made, types, strict=True)
        ]
        tf = Spelling(self.emit, types, [tensors.type_of(self.tensors[at]).shape if at >= 0 else () for at in read])
        if is_custom:
            results = spell_custom(tf, kind, [*map(self._real, read)], bytes(_listed(operator["custom_options"])))
        else:
            results = spell(tf, kind, [None if at < 0 else self._real(at) for at in read], options)
        states = read[LSTM_STATES] if kind == "unidirectional_sequence_lstm" else []
        for at, value in zip((*made, *states), results, strict=True):
            tensor = self.tensors[at]
            self.values[at] = tensors.to_levels(self.emit, value, tensor) if tensors.is_quantized(tensor) else value

    def _structural(self, kind: str, read: list[int], types: list[TensorType], options: Table) -> list[Value] | None:
        """Control flow, variables, and the other ops that take quantised tensors as they are."""
        emit, model = self.emit, self.model
        match kind:
            case "while":
                regions = {role: model.function(options[f"{role}_subgraph_index"]) for role in ("cond", "body")}
                return emit.op("While", map(self._stored, read), types, **regions).results
            case "if":
                arms = {
                    f"{role}_branch": model.function(options[f"{role}_subgraph_index"]) for role in ("then", "else")
                }
                condition = emit.value(
                    "Reshape", [self._stored(read[0]), emit.constant([])], self._stored(read[0]).type
                )
                return emit.op("If", [condition, *map(self._stored, read[1:])], types, **arms).results
            case "average_pool_2d" if types[0].dtype.is_integer and options["fused_activation_function"] == "NONE":
                return [average_levels(Spelling(emit, [TensorType(F32)], []), self._stored(read[0]), options)]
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
                self._declare(read[0], types[0])
                return [emit.value("ReadVariableOp", [self._stored(read[0])], types[0])]
            case "assign_variable":
                self._declare(read[0], self._stored(read[1]).type)
                return emit.op("AssignVariableOp", map(self._stored, read)).results
        return None

    def _declare(self, handle: int, held: TensorType) -> None:
        """A file gives a variable no type. A constant that is assigned to it shows its rank."""
        if maker := self._stored(handle).producer("tf.VarHandleOp"):
            name, variables = maker.attrs["shared_name"], self.model.module.variables
            maker.attrs |= {"dtype": held.dtype, "shape": PartialShape(None)}
            if name not in variables or (held.dims is not None and variables[name].type.dims is None):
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
