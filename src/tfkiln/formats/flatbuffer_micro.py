"""What TFLite Micro can run, and what it needs from an application to run a `.tflite` file."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_tflite import builtin_of

DESCRIPTION = "tfkiln, for TFLite Micro"
"""How a file says that it was written with the `micro` profile."""

_BY_TYPES = {
    "float32": "ceil cos exp floor floor_div floor_mod l2_pool_2d log neg round sin sqrt square",
    "float32 int8": "add_n arg_max arg_min cumsum elu gather gather_nd hard_swish l2_normalization log_softmax prelu "
    "reduce_max reduce_min resize_bilinear",
    "float32 int8 int16": "abs average_pool_2d batch_matmul conv_2d depthwise_conv_2d expand_dims fully_connected "
    "leaky_relu logistic max_pool_2d mean relu relu6 resize_nearest_neighbor rsqrt select_v2 softmax sum tanh "
    "transpose transpose_conv",
    "float32 int8 int32": "div fill",
    "float32 int8 int16 int32": "add dynamic_update_slice mul pad padv2 split squared_difference sub",
    "float32 int8 int16 int32 int64": "greater maximum minimum pack",
    "float32 int8 int16 int32 bool": "cast slice strided_slice",
    "float32 int8 int16 int32 int64 bool": "concatenation",
    "float32 int8 int32 int64": "greater_equal less less_equal zeros_like",
    "float32 int8 int32 int64 bool": "equal not_equal",
    "float32 int8 uint8 int16": "quantize",
    "int8 uint8 int16": "dequantize",
    "float32 int8 uint8 int16 int32 int64 bool": "broadcast_to reshape reverse_v2 squeeze",
    "bool": "logical_and logical_not logical_or reduce_all",
}
KERNELS = {kind: types.split() for types, kinds in _BY_TYPES.items() for kind in kinds.split()}
"""For each operator, the types that its data may have. The tests run each of them on TFLite Micro itself."""

ON_ANY_TYPE = ("while", "if", "call_once", "var_handle", "read_variable", "assign_variable")

_ALIGNMENT = 16
# TFLite Micro's records, as large as they are on a 64-bit machine.
_FIXED_BYTES, _TENSOR_BYTES, _OPERATOR_BYTES, _CHANNEL_BYTES, _PLANNING_BYTES = 2048, 24, 192, 8, 80
_LAYERS = ("conv_2d", "depthwise_conv_2d", "fully_connected", "transpose_conv")
_TABLE_BYTES = 1040


class Needs(NamedTuple):
    """`arena_bytes` is enough for the reference kernels. `operators` are the methods of `MicroMutableOpResolver`."""

    arena_bytes: int
    operators: list[str]

    def __str__(self) -> str:
        return f"an arena of {self.arena_bytes} bytes, and {len(self.operators)} operators: {', '.join(self.operators)}"


def needs_of(model: Table) -> Needs:
    kinds = [builtin_of(code) for code in model["operator_codes"] or ()]
    subgraphs = [_Subgraph(subgraph, kinds) for subgraph in model["subgraphs"]]
    planning = _PLANNING_BYTES * sum(len(subgraph.tensors) for subgraph in subgraphs)
    working = max(planning, subgraphs[0].working_bytes(subgraphs))
    total = _FIXED_BYTES + working + sum(subgraph.lasting_bytes() for subgraph in subgraphs)
    return Needs(_aligned(total), sorted(map(_method, set(kinds))))


def _method(kind: str) -> str:
    name = kind.title().replace("_", "")
    spelt = {"BatchMatmul": "BatchMatMul", "Padv2": "PadV2"}
    return "Add" + spelt.get(name, name)


def _listed(numbers: Any) -> list[int]:
    return [] if numbers is None else list(map(int, numbers))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Buffer(NamedTuple):
    size: int
    first: int
    last: int


class _Subgraph:
    def __init__(self, subgraph: Table, kinds: list[str]) -> None:
        self.subgraph, self.tensors = subgraph, subgraph["tensors"] or []
        self.operators = [(kinds[entry["opcode_index"]], entry) for entry in subgraph["operators"] or ()]

    def _elements(self, at: int) -> int:
        shape = self.tensors[at]["shape"]
        return 1 if shape is None else math.prod(map(int, shape))

    def _bytes(self, at: int) -> int:
        type = self.tensors[at]["type"]
        return _aligned(self._elements(at) * (4 if type == "resource" else np.dtype(type).itemsize))

    def lasting_bytes(self) -> int:
        total = _TENSOR_BYTES * len(self.tensors) + _OPERATOR_BYTES * len(self.operators)
        for kind, entry in self.operators:
            if kind in _LAYERS:
                total += _CHANNEL_BYTES * _aligned(int(self.tensors[entry["outputs"][0]]["shape"][-1]))
            elif kind == "read_variable":
                total += self._bytes(entry["outputs"][0])
            elif kind in ("softmax", "rsqrt", "elu"):
                total += 2 * _TABLE_BYTES * (self.tensors[entry["outputs"][0]]["type"] != "float32")
        return total

    def _buffers(self, others: "list[_Subgraph]") -> Iterator[_Buffer]:
        lives = {int(at): [0, 0] for at in _listed(self.subgraph["inputs"])}
        for step, (kind, entry) in enumerate(self.operators, 1):
            inputs, outputs = _listed(entry["inputs"]), _listed(entry["outputs"])
            lives |= {int(at): [step, step] for at in outputs}
            for at in lives.keys() & inputs:
                lives[at][1] = step
            if kind in ("mean", "sum", "transpose_conv"):
                yield _Buffer(_aligned(8 * self._elements(outputs[0]) + 64), step, step)
            elif kind in ("while", "if", "call_once"):
                called = (at for name, at in entry["builtin_options"][1].items() if name.endswith("_index"))
                yield _Buffer(sum(others[at].working_bytes(others) for at in called), step, step)
            elif kind == "batch_matmul":
                yield _Buffer(sum(map(self._bytes, inputs)), 0, len(self.operators))
        for at in lives.keys() & _listed(self.subgraph["outputs"]):
            lives[at][1] = len(self.operators)
        yield from (_Buffer(self._bytes(at), *life) for at, life in lives.items())

    def working_bytes(self, others: "list[_Subgraph]") -> int:
        """As its planner places them: largest first, each in the lowest gap."""
        placed: list[tuple[int, _Buffer]] = []
        for buffer in sorted(self._buffers(others), key=lambda each: (-each.size, -each.first)):
            start = 0
            for at, other in sorted(placed):
                if other.first <= buffer.last and buffer.first <= other.last and at < start + buffer.size:
                    start = max(start, at + other.size)
            placed.append((start, buffer))
        return max((at + buffer.size for at, buffer in placed), default=0)
