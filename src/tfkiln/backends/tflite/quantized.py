"""From float ops between `dequantize` and `quantize` to LiteRT's integer kernels, by its quantisation spec."""

import math

import numpy as np

from tfkiln.backends.tflite.grids import Quantized, constant, put_on_grid, quantized, spread_grids
from tfkiln.backends.tflite.lowerings.layout import lower_reshape
from tfkiln.backends.tflite.narrow_weights import is_per_channel, stored, widen
from tfkiln.core import Builder
from tfkiln.core.quantized import Grid, NarrowWeights
from tfkiln.errors import BlockedError, Blocker
from tfkiln.ir import Function, Op, Value
from tfkiln.ir.dtypes import F32, I16, I32, I64, U8
from tfkiln.passes.quantize.units import INTEGER_ONLY, fixed_grid
from tfkiln.passes.simplify.dead_code import remove_dead_code

_LAYERS = {"fully_connected": 0, "conv_2d": 0, "depthwise_conv_2d": 0, "transpose_conv": 2}
"""Where each has its input. Weights come second, and the bias last."""
_RESCALES = (*_LAYERS, "add", "sub", "mul", "mean", "sum", "batch_matmul", "leaky_relu", "abs", "exp", "rsqrt")
_RELUS = ("relu", "relu6", "relu_n1_to_1")
_RESCALES_BYTES = ("elu", "gelu", "hard_swish", "prelu", "squared_difference")
_SQUASHES = ("logistic", "tanh", "softmax", "log_softmax")
_WITHOUT_UINT8 = ("batch_matmul", "abs", "exp", "rsqrt", "elu", "squared_difference")
_LARGEST_RESCALING = 256
"""XNNPACK accepts a layer whose sums are scaled up by more on their way to its output, and then fails to prepare it."""
_LIMITS = ("maximum", "minimum")
_MOVES = ("reshape", "expand_dims", "squeeze", "transpose", "pad")
_KEEPS_GRID = (
    *_MOVES,
    *("strided_slice", "split", "concatenation", "max_pool_2d", "average_pool_2d"),
    *("resize_bilinear", "resize_nearest_neighbor", "gather", "reduce_max", "reduce_min", *_LIMITS),
)


def use_integer_kernels(function: Function) -> None:
    """Afterwards, a quantised tensor says so in its type."""
    if not any(op.kind in ("widen_weights", "quantize", "dequantize") for op in function.walk()):
        spread_grids(function)
        return
    for op in function.walk():
        if op.name == "tfl.quantize":
            put_on_grid(op.result, Grid.of(op))
    for op in function.walk():
        if op.parent and op.kind in (*_RESCALES, *_RESCALES_BYTES, *_RELUS, *_KEEPS_GRID, *_SQUASHES):
            _make_integer(Builder(function, before=op), op)
    remove_dead_code(function)
    for op in function.walk():
        b = Builder(function, before=op)
        if op.name == "core.widen_weights":
            widen(b, op)
        elif op.name == "tfl.quantize" and (source := op.operands[0].producer("tfl.dequantize")):
            op.set_operands(source.operands if _can_requantize(Grid.of(source), Grid.of(op)) else op.operands)
        elif op.name == "tfl.dequantize":
            op.set_operands([_integers(b, op)])
    remove_dead_code(function)
    spread_grids(function)
    if function.attrs.get(INTEGER_ONLY):
        _refuse_floats(function)


def _can_requantize(source: Grid, grid: Grid) -> bool:
    return {source.dtype, grid.dtype} != {U8, I16}


def _refuse_floats(function: Function) -> None:
    computed = (
        op for op in function.walk() if op.name.startswith("tfl.") and op.kind not in ("quantize", "dequantize")
    )
    floats = {str(op.location): op for op in computed if any(x.type.dtype.is_float for x in op.operands)}
    remedy = "Leave out --integer-only to keep it in float."
    causes = {name: f"LiteRT has no integer {op.kind.upper()} that fits here." for name, op in floats.items()}
    if causes:
        raise BlockedError("using integers only", [Blocker(name, cause, remedy) for name, cause in causes.items()])


def _integers(b: Builder, dequantize: Op) -> Value:
    """What it reads. A tensor has one grid, so a constant is copied, and so is one that is on another already."""
    (value,), grid = dequantize.operands, Grid.of(dequantize)
    if value.constant is not None:
        return put_on_grid(constant(b, value.constant, grid.dtype), grid)
    if isinstance(value.type.dtype, Quantized) and value.type.dtype.grid != grid:
        value = lower_reshape(b, value.type, b.wrap(value)).value
    return put_on_grid(value, grid)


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
    if not _has_kernel(op.kind, {*given, *made}, *list(made)[:1]):
        return
    if not _can_rescale(op, [Grid.of(sources[x][0]).scale for x in read], *list(made)[:1]):
        return
    if op.kind in _LAYERS and not _make_parameters_integer(b, op, given[0], *made):
        return
    for limit in limits:
        assert limit.constant is not None
        op.replace_operand(limit, put_on_grid(constant(b, given[0].levels(limit.constant), given[0].dtype), given[0]))
    for (source, *moves), grid in zip(sources.values(), given, strict=True):
        (moves[0] if moves else op).replace_operand(
            source.result, _integers(Builder(b.function, before=source), source)
        )
        for move in moves:
            put_on_grid(move.result, grid)
    for value, (*moves, sink) in sinks.items():
        for result in (value, *(move.result for move in moves)):
            put_on_grid(result, Grid.of(sink))
        sink.replace(sink.operands)
    if op.kind in ("add", "sub") and given[0].dtype == I16:
        op.attrs["pot_scale_int16"] = False


def _has_kernel(kind: str, grids: set[Grid], output: Grid) -> bool:
    dtype = output.dtype
    if any(grid.dtype != dtype for grid in grids) or (kind in _KEEPS_GRID and len(grids) > 1):
        return False
    if dtype == I16 and (kind in (*_RESCALES_BYTES, "log_softmax") or any(grid.zero_point for grid in grids)):
        return False
    return not (dtype == U8 and kind in _WITHOUT_UINT8) and fixed_grid(kind, dtype) in (None, output)


def _can_rescale(op: Op, scales: list[float], output: Grid) -> bool:
    """The kernels of sums and products overflow or abort if the result's steps are far finer than the operands'."""
    if op.kind not in ("add", "sub", "mul", "batch_matmul"):
        return True
    return (max(scales) if op.kind in ("add", "sub") else math.prod(scales)) < _LARGEST_RESCALING * output.scale


def _make_parameters_integer(b: Builder, op: Op, grid: Grid, output: Grid) -> bool:
    first, kernel, *others, bias = op.operands
    weights, offsets = NarrowWeights.of(kernel), np.zeros(1) if bias.producer("tfl.no_value") else bias.constant
    axis = -1 if op.kind == "depthwise_conv_2d" else 0
    if weights is None or weights.scales is None or offsets is None or not is_per_channel(weights, axis):
        return False
    if not (
        weights.values.dtype == np.uint8 and weights.scales.size == 1 if grid.dtype == U8 else weights.is_symmetric
    ):
        return False
    units = weights.scales.ravel() * np.float32(grid.scale)
    if not np.all((units >= np.finfo(np.float32).tiny) & (units / np.float32(output.scale) < _LARGEST_RESCALING)):
        return False
    levels, sums = np.rint(offsets / units.astype(np.float64)), I64 if grid.dtype == I16 else I32
    levels = np.clip(levels + np.zeros(weights.values.shape[axis]), sums.lowest, sums.highest).astype(sums.numpy)
    narrow = stored(b, weights, 8 if op.kind == "transpose_conv" or grid.dtype == I16 else weights.bits)
    is_left_out = bias.producer("tfl.no_value") and grid.dtype == I16
    op.set_operands([first, narrow, *others, bias if is_left_out else constant(b, levels, quantized(sums, units))])
    return True
