"""Subgraphs as functions, and the signatures that call them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tfkiln.errors import BlockedError, Blocker, UnsupportedError
from tfkiln.formats.flatbuffer import Table
from tfkiln.importers.tflite import tensors
from tfkiln.importers.tflite.builtins import activated, spell
from tfkiln.importers.tflite.custom import spell_custom
from tfkiln.importers.tflite.cutting import needed_operators
from tfkiln.importers.tflite.grids import Grid, round_away, rounding_of
from tfkiln.importers.tflite.operators import Operator, operators_of
from tfkiln.importers.tflite.recurrent import BASIC_LSTM_STATES, STATES
from tfkiln.importers.tflite.signatures import Ends
from tfkiln.importers.tflite.spelling import Spelling, unreadable
from tfkiln.importers.tflite.stablehlo import COMBINATIONS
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
from tfkiln.ir.dtypes import BOOL, F32, I8, I32, RESOURCE, U8
from tfkiln.tf.emitter import Emitter

# The kernels that move, compare or cast levels as they are, whatever scales their tensors have.
_ON_LEVELS = """
    arg_max arg_min batch_to_space_nd bitcast broadcast_to cast depth_to_space dynamic_update_slice expand_dims fill
    floor_div floor_mod gather gather_nd hashtable_lookup lsh_projection matrix_diag matrix_set_diag maximum minimum
    mirror_pad one_hot pack rank reduce_max reduce_min reshape resize_nearest_neighbor reverse_sequence reverse_v2
    scatter_nd select select_v2 shape slice space_to_depth sparse_to_dense split split_v squeeze strided_slice tile
    topk_v2 transpose unique unpack where zeros_like
""".split()  # noqa: SIM905
_LAYERS = {"fully_connected": (0, 2), "conv_2d": (0, 2), "depthwise_conv_2d": (0, 2), "transpose_conv": (2, 3)}
"""Where each has its input and its bias. Weights come second."""
_HYBRID = (*_LAYERS, *STATES, "embedding_lookup")
"""These can give floats from quantised weights."""
_DETECTOR = "TFLite_Detection_PostProcess"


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

    def combination(self, index: int) -> str:
        """What the body of a scatter or a window does with its two arguments."""
        subgraph, kinds = self.model["subgraphs"][index], [op.kind for op in operators_of(self.model, index)]
        if not kinds and listed(subgraph["outputs"]) == listed(subgraph["inputs"])[1:]:
            return "set"
        if len(kinds) != 1 or kinds[0] not in COMBINATIONS:
            raise unreadable("a scatter or a window whose body is more than a sum, a product or an extreme")
        return COMBINATIONS[kinds[0]]


class _SubgraphReader:
    def __init__(self, model: ModelReader, index: int) -> None:
        self.model, self.index = model, index
        self.tensors: list[Table] = listed(model.model["subgraphs"][index]["tensors"])
        self.emit = Emitter(Block())
        self.values: dict[int, Value] = {}
        self.handles: dict[int, Value] = {}

    def read(self, name: str, operators: Sequence[Operator], inputs: Sequence[int], outputs: Sequence[int]) -> Function:
        fed = {at: self.emit.block.add_argument(self._input_type(at)) for at in inputs}
        self.values.update(fed)
        for operator in operators:
            self.emit.location = Location(operator.name, operator.custom_code or operator.kind.upper())
            try:
                self._operator(operator)
            except UnsupportedError as error:
                self.model.blockers.append(Blocker(operator.name, error.cause, error.remedy))
                self.values.update({at: self.emit.constant(0) for at in operator.outputs})
            self.values.update({at: fed[at] for at in operator.outputs if at in fed and at not in operator.inputs})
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

    def _grid(self, at: int) -> Grid | None:
        return Grid.of(self.tensors[at], self.tensors, self.model.buffers)

    def _operator(self, operator: Operator) -> None:
        """A quantised operator is computed in float32, and its results are rounded to their grids."""
        kind, made = operator.kind, operator.outputs
        types = [
            TensorType(F32 if operator.custom_code == _DETECTOR else tensors.dtype_of(self.tensors[at])) for at in made
        ]
        results = self._structural(operator, types)
        if results is not None or (results := self._on_levels(operator, types)) is not None:
            self.values.update(zip(made, results, strict=True))
            return
        places = BASIC_LSTM_STATES if operator.options.get("kernel_type") == "BASIC" else STATES.get(kind, ())
        written = [*made, *(operator.inputs[place] for place in places)]
        grids = [None if operator.custom_code == _DETECTOR else self._grid(at) for at in written]
        tf = self._spelling(
            operator, [TensorType(F32) if grid else type for grid, type in zip(grids, types, strict=False)]
        )
        operands = [self._real(operator, place, is_hybrid=not any(grids)) for place in range(len(operator.inputs))]
        if kind == "custom":
            results = spell_custom(tf, operator.custom_code, list(filter(None, operands)), operator.custom_options)
        else:
            results = spell(tf, kind, operands, self._options(operator, is_quantized=any(grids)))
        rounding = rounding_of(kind, tf.result_shapes[0] if made else ())
        for at, grid, value in zip(written, grids, results, strict=True):
            if at in made or self.tensors[at]["is_variable"]:
                self.values[at] = grid.to_levels(self.emit, value, rounding) if grid else value

    def _spelling(self, operator: Operator, types: Sequence[TensorType]) -> Spelling:
        sides = operator.inputs, operator.outputs
        shapes = ([tensors.type_of(self.tensors[at]).shape if at >= 0 else () for at in side] for side in sides)
        return Spelling(self.emit, types, *shapes)

    def _options(self, operator: Operator, is_quantized: bool) -> Table:
        options = dict(operator.options)
        for body in {"body_subgraph_index", "update_computation_subgraph_index"} & options.keys():
            options["combine"] = self.model.combination(options.pop(body))
        if operator.kind == "svdf" and is_quantized:  # The integer kernel asks for RELU, and does not apply it.
            options["fused_activation_function"] = "NONE"
        return options

    def _real(self, operator: Operator, place: int, is_hybrid: bool) -> Value | None:
        """An operand as the numbers that this operator's kernel takes it for."""
        kind, at = operator.kind, operator.inputs[place]
        if at < 0 or (kind in STATES and 0 in listed(self.tensors[at]["shape"])):
            return None
        value, grid = self._stored(at), self._grid(at)
        if kind in _LAYERS and place == _LAYERS[kind][1] and value.type.dtype.is_integer:
            x, weights = self._grid(operator.inputs[_LAYERS[kind][0]]), self._grid(operator.inputs[1])
            if x and weights:  # A bias is added to the products as it is, whatever scale it claims.
                grid = Grid(value.type.dtype, x.scales * weights.scales.ravel(), np.zeros((), np.float32))
        elif grid and grid.dtype == U8 and (levels := value.constant) is not None:
            if kind in _HYBRID and is_hybrid:  # The first hybrid files called their signed weights uint8.
                grid = replace(grid, zero_points=np.zeros((), np.float32))
                value = self.emit.constant(levels.view(np.int8), I8)
            elif place == 1 and operator.options.get("weights_format", "DEFAULT") != "DEFAULT":
                value = self.emit.constant(_unshuffled(levels), U8)
        return grid.to_real(self.emit, value) if grid else value

    def _on_levels(self, operator: Operator, types: list[TensorType]) -> list[Value] | None:
        """The operators whose kernels work on the integers, with no way through real numbers."""
        kind, options = operator.kind, dict(operator.options)
        if kind in _ON_LEVELS:
            return spell(self._spelling(operator, types), kind, list(map(self._stored, operator.inputs)), options)
        if kind == "quantize":
            source, grid = self._grid(operator.inputs[0]), self._grid(operator.outputs[0])
            if source and grid and source.dtype.bits <= 16 and source.scales.size == grid.scales.size == 1:
                return [grid.moved_from(source, self.emit, self._stored(operator.inputs[0]))]
        if kind in ("average_pool_2d", "resize_bilinear") and types[0].dtype.is_integer:
            tf, (x, *others) = Spelling(self.emit, [TensorType(F32)]), map(self._stored, operator.inputs)
            activation = options.pop("fused_activation_function", "NONE")
            (mean,) = spell(tf, kind, [tf("Cast", x), *others], options)
            # A mean is often halfway between two levels, and float32 may put it just short of that.
            levels = round_away(tf, tf("Mul", mean, 1 + 2.0**-22))
            if activation != "NONE" and (grid := self._grid(operator.outputs[0])):
                return [
                    grid.to_levels(self.emit, activated(tf, grid.to_real(self.emit, levels), activation), round_away)
                ]
            return [tf("Cast", levels, to=types[0].dtype)]
        return None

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


def _unshuffled(weights: Array) -> Array:
    """Shuffled weights are stored in tiles of 4 rows by 16 columns, with their top bits flipped."""
    rows, columns = weights.shape
    return np.asarray(weights.reshape(rows // 4, columns // 16, 4, 16).swapaxes(1, 2).reshape(rows, columns) ^ 0x80)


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
