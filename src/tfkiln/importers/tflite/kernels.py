"""An operator as LiteRT's kernel for its tensors computes it.

A quantised one becomes float32 arithmetic between the grids of its operands and of its results, unless its kernel works
on levels. That is the form which the quantiser leaves too, so back ends find their integer kernels in it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tfkiln.core.quantized import NarrowWeights
from tfkiln.formats.flatbuffer import Table
from tfkiln.importers.tflite import tensors
from tfkiln.importers.tflite.builtins import spell
from tfkiln.importers.tflite.custom import spell_custom
from tfkiln.importers.tflite.grids import Grid, rounding_of, widened
from tfkiln.importers.tflite.operators import Operator, operators_of
from tfkiln.importers.tflite.recurrent import BASIC_LSTM_STATES, STATES
from tfkiln.importers.tflite.spelling import Spelling, unreadable
from tfkiln.importers.tflite.stablehlo import COMBINATIONS
from tfkiln.importers.tflite.tensors import listed
from tfkiln.ir import Array, TensorType, Value
from tfkiln.ir.dtypes import F16, F32, I8, U8
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.stand_ins import DETECTOR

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
_ON_ONE_GRID = {
    **dict.fromkeys(("maximum", "minimum", "reduce_max", "reduce_min", "resize_nearest_neighbor"), "even"),
    **dict.fromkeys(("average_pool_2d", "resize_bilinear"), "mean"),
}
"""These take their operands to be on the grid of their result. Each has its way of rounding."""

_READ_LEVELS = ("add", "sub", "mul", "concatenation", "prelu", "squared_difference", "batch_matmul")
"""Their integer kernels read a constant as they read any other operand."""

_HYBRID = (*_LAYERS, *STATES, "embedding_lookup")
"""These can give floats from quantised weights."""


@dataclass(frozen=True)
class Kernels:
    """For one subgraph. `stored` gives a tensor by its number, as the file holds it."""

    model: Table
    buffers: Sequence[Array]
    tensors: Sequence[Table]
    emit: Emitter
    stored: Callable[[int], Value]

    def _grid(self, at: int) -> Grid | None:
        return Grid.of(self.tensors[at], self.tensors, self.buffers)

    def results_of(self, operator: Operator) -> dict[int, Value]:
        """The tensors that it gives or overwrites."""
        kind, made = operator.kind, operator.outputs
        is_detector = operator.custom_code == DETECTOR  # Its kernel gives floats, whatever the file says.
        types = [TensorType(F32 if is_detector else tensors.dtype_of(self.tensors[at])) for at in made]
        if (results := self._on_levels(operator, types)) is not None:
            return dict(zip(made, results, strict=True))
        places = BASIC_LSTM_STATES if operator.options.get("kernel_type") == "BASIC" else STATES.get(kind, ())
        written = [*made, *(operator.inputs[place] for place in places)]
        grids = [None if is_detector else self._grid(at) for at in written]
        if kind == "dequantize" and (weights := self._weights(operator.inputs[0])):
            return {made[0]: widened(self.emit, replace(weights, keeps_inputs=weights.scales is not None))}
        tf = self._spelling(
            operator, [TensorType(F32) if grid else type for grid, type in zip(grids, types, strict=False)]
        )
        operands = [self._real(operator, place, is_hybrid=not any(grids)) for place in range(len(operator.inputs))]
        if kind == "custom":
            results = spell_custom(tf, operator.custom_code, list(filter(None, operands)), operator.custom_options)
        else:
            results = spell(tf, kind, operands, self._options(operator, is_quantized=any(grids)))
        rounding = rounding_of(kind, tf.result_shapes[0] if made else ())
        return {
            at: grid.to_levels(self.emit, value, rounding) if grid else value
            for at, grid, value in zip(written, grids, results, strict=True)
            if at in made or self.tensors[at]["is_variable"]
        }

    def _spelling(self, operator: Operator, types: Sequence[TensorType]) -> Spelling:
        sides = operator.inputs, operator.outputs
        shapes = ([tensors.type_of(self.tensors[at]).shape if at >= 0 else () for at in side] for side in sides)
        return Spelling(self.emit, types, *shapes)

    def _options(self, operator: Operator, is_quantized: bool) -> Table:
        options = dict(operator.options)
        for body in {"body_subgraph_index", "update_computation_subgraph_index"} & options.keys():
            options["combine"] = self._combination(options.pop(body))
        if operator.kind == "svdf" and is_quantized:  # The integer kernel asks for RELU, and does not apply it.
            options["fused_activation_function"] = "NONE"
        return options

    def _real(self, operator: Operator, place: int, is_hybrid: bool) -> Value | None:
        """An operand as the numbers that this operator's kernel takes it for."""
        kind, at = operator.kind, operator.inputs[place]
        if at < 0 or (kind in STATES and 0 in listed(self.tensors[at]["shape"])):
            return None
        value, grid = self.stored(at), self._grid(at)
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
        is_weights = (place == 1 and kind in (*_LAYERS, "batch_matmul")) or (kind in STATES and place > 0)
        if grid and is_weights and (narrow := self._weights(at, value, grid)):
            return widened(self.emit, narrow)
        return grid.to_real(self.emit, value, folds=kind not in _READ_LEVELS) if grid else value

    def _weights(self, at: int, value: Value | None = None, grid: Grid | None = None) -> NarrowWeights | None:
        """A constant of two or more axes, in the width that the file holds it in."""
        value, grid = value or self.stored(at), grid or self._grid(at)
        if (array := value.constant) is None or array.ndim < 2 or not array.size:
            return None
        if value.type.dtype == F16:
            return NarrowWeights(array, None, 16)
        return grid.narrow(array, 4 if self.tensors[at]["type"] in ("int2", "int4") else 8) if grid else None

    def _on_levels(self, operator: Operator, types: list[TensorType]) -> list[Value] | None:
        """The operators whose kernels work on the integers, with no way through real numbers."""
        kind, options = operator.kind, dict(operator.options)
        grid = self._grid(operator.outputs[0]) if kind in (*_ON_ONE_GRID, "quantize") else None
        if kind in _ON_ONE_GRID and grid and grid.uniform:
            stored = map(self.stored, operator.inputs)
            read = [grid.to_real(self.emit, x, folds=False) if x.type.dtype == grid.dtype else x for x in stored]
            (result,) = spell(self._spelling(operator, [TensorType(F32)]), kind, read, options)
            return [grid.to_levels(self.emit, result, _ON_ONE_GRID[kind])]
        if kind in _ON_LEVELS or (kind == "embedding_lookup" and types[0].dtype.is_integer):
            return spell(self._spelling(operator, types), kind, list(map(self.stored, operator.inputs)), options)
        if kind == "quantize" and grid and grid.uniform and (source := self._grid(operator.inputs[0])):
            reals = source.to_real(self.emit, self.stored(operator.inputs[0]))
            if not source.uniform or source.scales == grid.scales:
                return [grid.to_levels(self.emit, reals, "even" if source.uniform else "away")]
            return [grid.to_levels(self.emit, reals, "fixed_point", step=float(source.scales))]
        if kind in ("average_pool_2d", "resize_bilinear") and types[0].dtype.is_integer:
            tf, (x, *others) = Spelling(self.emit, [TensorType(F32)]), map(self.stored, operator.inputs)
            (mean,) = spell(tf, kind, [tf("Cast", x), *others], options)
            return [
                Grid(types[0].dtype, np.ones((), np.float32), np.zeros((), np.float32)).to_levels(
                    self.emit, mean, "mean"
                )
            ]
        return None

    def _combination(self, index: int) -> str:
        """What the body of a scatter or a window does with its two arguments."""
        subgraph, kinds = self.model["subgraphs"][index], [op.kind for op in operators_of(self.model, index)]
        if not kinds and listed(subgraph["outputs"]) == listed(subgraph["inputs"])[1:]:
            return "set"
        if len(kinds) != 1 or kinds[0] not in COMBINATIONS:
            raise unreadable("a scatter or a window whose body is more than a sum, a product or an extreme")
        return COMBINATIONS[kinds[0]]


def _unshuffled(weights: Array) -> Array:
    """Shuffled weights are stored in tiles of 4 rows by 16 columns, with their top bits flipped."""
    rows, columns = weights.shape
    return np.asarray(weights.reshape(rows // 4, columns // 16, 4, 16).swapaxes(1, 2).reshape(rows, columns) ^ 0x80)
