"""From float ops between `dequantize` and `quantize` to LiteRT's integer kernels, by its quantisation spec."""

import math
from dataclasses import dataclass, field

import numpy as np

from tfkiln.backends.tflite.fused_operators import BIAS_OPERAND
from tfkiln.backends.tflite.vocabulary import UNFUSED, no_value, tfl
from tfkiln.core import Builder
from tfkiln.core.quantized import Grid, NarrowWeights
from tfkiln.errors import BlockedError, Blocker
from tfkiln.ir import Array, DType, Function, Op, TensorType, Value
from tfkiln.ir.dtypes import F32, I8
from tfkiln.passes.quantize.units import FIXED_GRIDS, INTEGER_ONLY
from tfkiln.passes.simplify.dead_code import remove_dead_code

_LAYERS = {"fully_connected": 0, "conv_2d": 0, "depthwise_conv_2d": 0, "transpose_conv": 2}
"""Where each has its input. Weights come second, and the bias last."""
_RESCALES = (*_LAYERS, "add", "sub", "mul", "mean", "sum", "batch_matmul", "leaky_relu", "elu", "gelu")
_LARGEST_RESCALING = 256
"""XNNPACK accepts a layer whose sums are scaled up by more on their way to its output, and then fails to prepare it."""
_LIMITS = ("maximum", "minimum")
_MOVES = ("reshape", "expand_dims", "squeeze", "transpose", "pad")
_KEEPS_GRID = (
    *_MOVES,
    *("strided_slice", "split", "concatenation", "max_pool_2d", "average_pool_2d"),
    *("resize_bilinear", "resize_nearest_neighbor", "gather", "reduce_max", "reduce_min", "relu", *_LIMITS),
)


@dataclass(frozen=True)
class Quantized(DType):
    """Integers that stand for (value - zero_point) * scale. `scales` has the tensor's rank, or is a scalar."""

    scales: Array = field(default_factory=lambda: np.ones(()), compare=False)
    zero_point: int = 0

    @property
    def varying_axes(self) -> list[int]:
        return [axis for axis, count in enumerate(self.scales.shape) if count > 1]


def _quantized(bits: int, scales: Array | float, zero_point: int = 0) -> Quantized:
    scales = np.asarray(scales, np.float32)
    mlir = f"!quant.uniform<i{bits}:f32, {float(scales.flat[0]):e}:{zero_point}>" if scales.size == 1 else f"i{bits}"
    return Quantized(f"int{bits}", "int", bits, mlir, scales=scales, zero_point=zero_point)


def use_integer_kernels(function: Function) -> None:
    """Afterwards, a quantised tensor says so in its type."""
    if not any(op.kind in ("widen_weights", "quantize", "dequantize") for op in function.walk()):
        return
    for op in function.walk():
        if op.parent and op.kind in (*_RESCALES, *_KEEPS_GRID, *FIXED_GRIDS):
            _make_integer(Builder(function, before=op), op)
    remove_dead_code(function)
    for op in function.walk():
        b = Builder(function, before=op)
        if op.name == "core.widen_weights":
            _widen(b, op)
        elif op.name == "tfl.quantize":
            _put_on_grid(op.result, Grid.of(op))
            if source := op.operands[0].producer("tfl.dequantize"):
                op.set_operands(source.operands)
        elif op.name == "tfl.dequantize":
            op.set_operands([_integers(b, op)])
    remove_dead_code(function)
    if function.attrs.get(INTEGER_ONLY):
        _refuse_floats(function)


def _refuse_floats(function: Function) -> None:
    computed = (
        op for op in function.walk() if op.name.startswith("tfl.") and op.kind not in ("quantize", "dequantize")
    )
    floats = {str(op.location): op for op in computed if any(x.type.dtype.is_float for x in op.operands)}
    remedy = "Leave out --integer-only to keep it in float."
    causes = {name: f"LiteRT has no int8 {op.kind.upper()} that fits here." for name, op in floats.items()}
    if causes:
        raise BlockedError("using integers only", [Blocker(name, cause, remedy) for name, cause in causes.items()])


def _put_on_grid(value: Value, grid: Grid) -> Value:
    value.type = TensorType(_quantized(8, grid.scale, grid.zero_point), value.type.dims)
    return value


def _constant(b: Builder, array: Array, dtype: DType) -> Value:
    return b.insert("core.constant", [], [TensorType(dtype, array.shape)], {"value": array})[0].value


def _integers(b: Builder, dequantize: Op) -> Value:
    """What it reads. A constant is copied, since another op may read the same bytes on another grid."""
    (value,), grid = dequantize.operands, Grid.of(dequantize)
    if value.constant is not None:
        return _constant(b, value.constant, _quantized(8, grid.scale, grid.zero_point))
    return _put_on_grid(value, grid)


def _chain_from_dequantize(value: Value) -> list[Op] | None:
    """A `dequantize`, and the ops that move its result on its way to being `value`, for one user."""
    chain: list[Op] = []
    while (op := value.op) and op.kind in _MOVES and value.sole_user:
        chain, value = [op, *chain], op.operands[0]
    return [op, *chain] if op and op.name == "tfl.dequantize" else None


def _chain_to_quantize(value: Value) -> list[Op] | None:
    chain = []
    while (op := value.sole_user) and op.kind in _MOVES and op.kind != "pad":
        chain.append(op)
        value = op.result
    return [*chain, op] if op and op.name == "tfl.quantize" else None


def _make_integer(b: Builder, op: Op) -> None:
    read = [op.operands[_LAYERS[op.kind]]] if op.kind in _LAYERS else [x for x in op.operands if x.type.dtype == F32]
    limits = [value for value in read if op.kind in _LIMITS and value.constant is not None]
    read = [value for value in read if value not in limits]
    sources = {value: chain for value in read if (chain := _chain_from_dequantize(value))}
    sinks = {value: chain for value in op.results if (chain := _chain_to_quantize(value))}
    if not sources or len(sources) < len(set(read)) or len(sinks) < len(op.results):
        return
    given, made = [Grid.of(chain[0]) for chain in sources.values()], {Grid.of(chain[-1]) for chain in sinks.values()}
    if (op.kind in _KEEPS_GRID and len({*given, *made}) > 1) or {FIXED_GRIDS.get(op.kind, *list(made)[:1])} != made:
        return
    if not _can_rescale(op, [Grid.of(sources[x][0]).scale for x in read], *list(made)[:1]):
        return
    if op.kind in _LAYERS and not _make_parameters_integer(b, op, given[0], *made):
        return
    for limit in limits:
        assert limit.constant is not None
        op.replace_operand(limit, _put_on_grid(_constant(b, given[0].levels(limit.constant), I8), given[0]))
    for (source, *moves), grid in zip(sources.values(), given, strict=True):
        (moves[0] if moves else op).replace_operand(
            source.result, _integers(Builder(b.function, before=source), source)
        )
        for move in moves:
            _put_on_grid(move.result, grid)
    for value, (*moves, sink) in sinks.items():
        for result in (value, *(move.result for move in moves)):
            _put_on_grid(result, Grid.of(sink))
        sink.replace(sink.operands)


def _can_rescale(op: Op, scales: list[float], output: Grid) -> bool:
    """The kernels of sums and products overflow or abort if the result's steps are far finer than the operands'."""
    if op.kind not in ("add", "sub", "mul", "batch_matmul"):
        return True
    return (max(scales) if op.kind in ("add", "sub") else math.prod(scales)) < _LARGEST_RESCALING * output.scale


def _is_per_channel(weights: NarrowWeights, axis: int) -> bool:
    scales = weights.scales
    return scales is not None and scales.size == scales.shape[axis] and scales.size in (1, weights.values.shape[axis])


def _stored(b: Builder, weights: NarrowWeights, bits: int) -> Value:
    assert weights.scales is not None
    return _constant(b, weights.values, _quantized(bits, weights.scales))


def _make_parameters_integer(b: Builder, op: Op, grid: Grid, output: Grid) -> bool:
    first, kernel, *others, bias = op.operands
    weights, offsets = NarrowWeights.of(kernel), np.zeros(1) if bias.producer("tfl.no_value") else bias.constant
    if weights is None or offsets is None or not _is_per_channel(weights, -1 if op.kind == "depthwise_conv_2d" else 0):
        return False
    assert weights.scales is not None
    channels = weights.values.shape[-1 if op.kind == "depthwise_conv_2d" else 0]
    units = weights.scales.ravel() * np.float32(grid.scale)
    if not np.all((units >= np.finfo(np.float32).tiny) & (units / np.float32(output.scale) < _LARGEST_RESCALING)):
        return False
    levels = np.rint(offsets / units.astype(np.float64)) + np.zeros(channels)
    stored = _stored(b, weights, 8 if op.kind == "transpose_conv" else weights.bits)
    op.set_operands([first, stored, *others, _constant(b, levels.astype(np.int32), _quantized(32, units))])
    return True


def _widen(b: Builder, op: Op) -> None:
    """FULLY_CONNECTED reads narrow weights itself. For other ops, XNNPACK runs a DEQUANTIZE of a constant only once."""
    weights = NarrowWeights.of(op.result)
    assert weights is not None
    if weights.scales is None:
        for user in list(op.result.users):
            if user.name in BIAS_OPERAND and user.operands[1] is op.result:
                _match_bias_to_half_weights(Builder(b.function, before=user), user, weights)
        return op.replace([tfl("dequantize", op.result.type, b.wrap(op.operands[0])).value])
    for user in list(op.result.users):
        if user.name == "tfl.fully_connected" and user.operands[1] is op.result and _suits_hybrid_kernel(weights):
            _make_hybrid(b, user, weights)
    if any(_is_per_channel(weights, axis) for axis in range(weights.values.ndim)):
        return op.replace([tfl("dequantize", op.result.type, b.wrap(_stored(b, weights, weights.bits))).value])
    if op.result.users:
        scales = weights.scales
        for axis, size in enumerate(weights.values.shape):
            scales = scales.repeat(size // scales.shape[axis], axis)
        op.replace([b.emit("constant", value=weights.values * scales).value])
    return None


def _match_bias_to_half_weights(b: Builder, layer: Op, weights: NarrowWeights) -> None:
    """LiteRT 1.2 reads the bias of a layer with float16 weights as float16, whatever it is."""
    bias = layer.operands[BIAS_OPERAND[layer.name]]
    if bias.constant is not None and np.abs(bias.constant).max() <= np.finfo(np.float16).max:
        halves = b.emit("constant", value=bias.constant.astype(np.float16))
        layer.replace_operand(bias, tfl("dequantize", bias.type, halves).value)
    elif not bias.producer("tfl.no_value"):
        layer.replace_operand(layer.operands[1], b.emit("constant", value=weights.values.astype(np.float32)).value)


def _make_hybrid(b: Builder, layer: Op, weights: NarrowWeights) -> None:
    """For int8, a MUL applies the channels' scales: FULLY_CONNECTED takes several only from TensorFlow 2.17."""
    assert weights.scales is not None
    (x, _, bias), scales = layer.operands, weights.scales
    layer.attrs["asymmetric_quantize_inputs"] = True
    if weights.bits == 4 or scales.size == 1:
        return layer.set_operands([x, _stored(b, weights, weights.bits), bias])
    layer.set_operands([x, _constant(b, weights.values, _quantized(8, scales.max())), no_value(b).value])
    after, users = Builder(b.function, before=layer.next), list(layer.result.users)
    after.location = layer.location
    steps = [("mul", after.emit("constant", value=scales.ravel() / scales.max()))]
    steps += [] if bias.producer("tfl.no_value") else [("add", after.wrap(bias))]
    result, activation = after.wrap(layer.result), layer.attrs["fused_activation_function"]
    for kind, operand in steps:
        result = tfl(
            kind, result.type, result, operand, fused_activation_function=activation if kind == steps[-1][0] else "NONE"
        )
    layer.attrs |= UNFUSED
    for user in users:
        user.replace_operand(layer.result, result.value)
    return None


def _suits_hybrid_kernel(weights: NarrowWeights) -> bool:
    assert weights.scales is not None
    (outputs, depth), (rows, blocks) = weights.values.shape, weights.scales.shape
    in_blocks = weights.bits == 4 and rows == outputs and depth // blocks % 32 == 0
    return in_blocks or (_is_per_channel(weights, 0) and (weights.bits == 8 or depth % 2 == 0))
