"""A module of `tfl.*` functions as the tables and buffers of a `.tflite` file."""

from typing import Any

import numpy as np

from tfkiln.analysis.memory import ORDERED
from tfkiln.backends.tflite import ordering
from tfkiln.backends.tflite.attachments import attach
from tfkiln.backends.tflite.grids import Quantized
from tfkiln.backends.tflite.versions import version_of
from tfkiln.formats.attachments import TfliteAttachments
from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_model import encode, pack_nibbles
from tfkiln.formats.flatbuffer_tflite import BUILTINS, LSTM_STATES, OPTIONS_OF
from tfkiln.ir import Array, Block, Function, Module, Op, Role, Shape, Value
from tfkiln.ir.constant_pool import ConstantPool
from tfkiln.ir.dims import evaluate, symbols_of
from tfkiln.tf.passes.custom_lists import custom_options

_CODES = {kind: code for code, kind in enumerate(BUILTINS)} | {"copy_state": BUILTINS.index("broadcast_to")}
_LAST_SHORT_CODE = 127
_LEFT_OUT = -1
_LSTM = "unidirectional_sequence_lstm"
_NOT_OPERATORS = ("tfl.no_value", "tfl.keep")
_REGION_OPTIONS = {"while": ("cond", "body"), "if": ("then", "else")}


def serialise(module: Module, strip_debug_info: bool) -> tuple[Table, list[Array]]:
    """The signatures come first among the subgraphs, and the main one before the others."""
    model, source = _Model(strip_debug_info), module.attachments
    main = source.main_signature if isinstance(source, TfliteAttachments) else "serving_default"
    keys = sorted(module.signatures, key=lambda key: key != main)
    entries = [*(module.signatures[key] for key in keys), *filter(None, [module.initializer])]
    for entry in entries:
        function = module.functions[entry.function]
        model.functions[function.name] = model.reserve(function.body, function.name, function)
    signature_defs = [
        model.subgraphs[model.functions[entry.function]].signature(key, entry.inputs, entry.outputs)
        for key, entry in zip(keys, entries, strict=False)
    ]
    for subgraph in model.subgraphs:  # The list grows as regions are met.
        subgraph.add_operators()
    table = model.table() | {"signature_defs": signature_defs}
    if isinstance(source, TfliteAttachments):
        attach(table, model.buffers, source)
    return table, model.buffers


class _Model:
    def __init__(self, anonymous: bool) -> None:
        self.anonymous = anonymous
        self.subgraphs: list[_Subgraph] = []
        self.functions: dict[str, int] = {}
        self.buffers: list[Array] = []
        self.pool = ConstantPool()
        self.buffer_numbers: dict[Any, int] = {}
        self.codes: dict[tuple[str, str | None], Table] = {}

    def reserve(self, block: Block, name: str, function: Function) -> int:
        self.subgraphs.append(_Subgraph(self, len(self.subgraphs), block, name, function))
        return len(self.subgraphs) - 1

    def buffer(self, array: Array, as_nibbles: bool = False) -> int:
        key = self.pool.key(array), as_nibbles
        if key not in self.buffer_numbers:
            self.buffers.append(pack_nibbles(array) if as_nibbles else encode(array))
            self.buffer_numbers[key] = len(self.buffers)
        return self.buffer_numbers[key]

    def opcode(self, kind: str, version: int, custom_code: str | None = None) -> int:
        code = _CODES[kind]
        fresh = {"builtin_code": code, "deprecated_builtin_code": min(code, _LAST_SHORT_CODE), "version": 1}
        entry = self.codes.setdefault((kind, custom_code), fresh | {"custom_code": custom_code, "at": len(self.codes)})
        entry["version"] = max(entry["version"], version)
        return int(entry["at"])

    def table(self) -> Table:
        metadata = []
        if any(subgraph.edges for subgraph in self.subgraphs):
            edges = ordering.encode_edges([subgraph.edges for subgraph in self.subgraphs])
            metadata.append(
                {"name": "model_control_dependencies", "buffer": self.buffer(np.frombuffer(edges, np.uint8))}
            )
        subgraphs = [subgraph.table() for subgraph in self.subgraphs]
        return {
            "description": "tfkiln",
            "operator_codes": list(self.codes.values()),
            "subgraphs": subgraphs,
            "metadata": metadata,
        }


class _Subgraph:
    def __init__(self, model: _Model, index: int, block: Block, name: str, function: Function) -> None:
        self.model, self.index, self.block, self.name, self.function = model, index, block, name, function
        self.tensors: list[Table] = []
        self.operators: list[Table] = []
        self.edges: list[tuple[int, int]] = []
        self.numbers: dict[Value, int] = {}
        self.inputs = [self.tensor(argument) for argument in block.arguments]

    def signature(self, key: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Table:
        def named(names: tuple[str, ...], values: Any) -> list[Table]:
            pairs = [(name, self.tensor(value)) for name, value in zip(names, values, strict=True)]
            for name, number in pairs:
                self.tensors[number]["name"] = name
            return [{"name": name, "tensor_index": number} for name, number in pairs]

        sides = {"outputs": named(outputs, self.block.yielded), "inputs": named(inputs, self.block.arguments)}
        return sides | {"signature_key": key, "subgraph_index": self.index}

    def add_operators(self) -> None:
        ops = [op for op in self.block.ops()[:-1] if op.role is not Role.CONSTANT and op.name not in _NOT_OPERATORS]
        self.operators = [self._operator(op) for op in ops]
        positions = {op: position for position, op in enumerate(ops)}
        edges = ordering.control_edges(ops, bool(self.function.attrs.get(ORDERED)))
        self.edges = [(positions[first], positions[then]) for first, then in edges]

    def table(self) -> Table:
        outputs = [self.tensor(value) for value in self.block.yielded]
        name = None if self.model.anonymous else self.name
        return {
            "tensors": self.tensors,
            "inputs": self.inputs,
            "outputs": outputs,
            "operators": self.operators,
            "name": name,
        }

    def tensor(self, value: Value) -> int:
        if value.producer("tfl.no_value"):
            return _LEFT_OUT
        if value not in self.numbers:
            self.tensors.append(self._describe(value))
            self.numbers[value] = len(self.tensors) - 1
        return self.numbers[value]

    def _describe(self, value: Value) -> Table:
        type, op = value.type, value.op
        tensor: Table = {
            "type": type.dtype.name,
            "shape": (),
            "name": "" if self.model.anonymous or not op else op.location.layer,
        }
        # A variable's value keeps the shape that is stored for it, unless that is a scalar's.
        if type.dims is None or (value.producer("tfl.read_variable") and not type.is_static):
            return tensor
        tensor |= {"shape": type.shape, "has_rank": True}
        if not type.is_static:
            sizes = dict.fromkeys(symbols_of(type.shape), 1) | self.function.attrs.get("tfl.sizes", {})
            tensor["shape"] = [max(evaluate(dim, sizes), 0) for dim in type.shape]
            tensor["shape_signature"] = [dim if isinstance(dim, int) else -1 for dim in type.shape]
        if (array := value.constant) is not None and array.size:
            tensor["buffer"] = self.model.buffer(array, as_nibbles=type.dtype.bits == 4)
        if isinstance(type.dtype, Quantized):
            tensor["quantization"] = self._quantization(type.dtype, type.shape)
        tensor["is_variable"] = any(value in user.operands[LSTM_STATES] for user in value.users if user.kind == _LSTM)
        return tensor

    def _quantization(self, dtype: Quantized, shape: Shape) -> Table:
        scales, axes = dtype.scales, dtype.varying_axes
        if len(axes) < 2:
            zero_points = np.full(scales.size, dtype.zero_point)
            return {"scale": scales.ravel(), "zero_point": zero_points, "quantized_dimension": max(axes, default=0)}
        buffer = self.model.buffer(scales.astype(np.float16))
        self.tensors.append({"type": "float16", "shape": scales.shape, "buffer": buffer, "name": ""})
        blocks = {"scales": len(self.tensors) - 1, "zero_points": _LEFT_OUT, "block_size": shape[1] // scales.shape[1]}
        return {"details": ("BlockwiseQuantization", blocks)}

    def _operator(self, op: Op) -> Table:
        options = dict(op.attrs)
        if op.regions:  # An IF with one region runs it either way.
            roles, layer = _REGION_OPTIONS[op.kind], op.location.layer or op.kind
            numbers = [
                self.model.reserve(block, f"{layer}/{role}", self.function)
                for block, role in zip(op.blocks, roles, strict=False)
            ]
            options = {f"{roles[0]}_subgraph_index": numbers[0], f"{roles[1]}_subgraph_index": numbers[-1]}
        if op.kind == "call_once":
            options["init_subgraph_index"] = self.model.functions[op.attrs["session_init_function"].name]
        return {
            "opcode_index": self.model.opcode(op.kind, version_of(op), op.attrs.get("custom_code")),
            "inputs": [self.tensor(value) for value in op.operands],
            "outputs": [self.tensor(value) for value in op.results],
            "builtin_options": (OPTIONS_OF[op.kind], options) if op.kind in OPTIONS_OF and options else None,
            "custom_options": np.frombuffer(custom_options(op), np.uint8) if op.kind == "custom" else None,
        }
