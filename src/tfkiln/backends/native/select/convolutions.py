"""Picks the algorithm for each layer, and which layers to tile together."""

import math
from dataclasses import replace

import numpy as np

from tfkiln.analysis import regrouping
from tfkiln.backends.native.select import packing
from tfkiln.backends.native.select.best_column import select_best_column
from tfkiln.backends.native.select.calls import Struct, struct
from tfkiln.backends.native.select.layers import MOST_AXES, Axis, Layer, Window, find_layer
from tfkiln.backends.native.select.packing import PANEL, Packed, whole_panels
from tfkiln.backends.native.select.plan import Plan
from tfkiln.core.quantized import Grid
from tfkiln.ir import Dim, Op, Value
from tfkiln.ir.dims import evaluate, product, symbols_of
from tfkiln.ir.dtypes import F32

_USUAL_SIDE = 64  # What an image's open height or width is taken to be when choosing. An open batch is taken to be 1.
_CACHED_FLOATS = 2**16  # Half of a 512 KiB cache.


def select_layers(plan: Plan) -> None:
    layers = [layer for op in plan.unclaimed("core.conv", "core.matmul") if (layer := find_layer(plan, op))]
    free = {layer.op: layer for layer in layers if not layer.depthwise}
    by_result = {layer.result: layer for layer in free.values()}
    depthwise = [layer for layer in layers if layer.depthwise]
    # A layer between two depthwise ones goes with the second, which spares that one a copy.
    expansions = {
        layer: free.pop(before.op)
        for layer in depthwise
        if (before := by_result.get(layer.x)) and _can_expand(before, layer)
    }
    for layer in depthwise:
        user = layer.result.sole_user
        project = free.pop(user) if user in free and _can_project(layer, free[user]) else None
        if _rings_fit(layer):
            _call_separable(plan, expansions.get(layer), layer, project)
        else:
            _call_depthwise(plan, layer)
    for layer in free.values():
        if layer.grid:
            if plan.is_compact or not _select_integer_winograd(plan, layer, layer.grid):
                _call_integer_dense(plan, layer, layer.grid)
        elif tile := _winograd_tile(layer):
            _call_winograd(plan, layer, tile, packing.pack_for_winograd(layer.weights.values, tile))
        elif not select_best_column(plan, layer):
            _call_dense(plan, layer)


def select_pool(plan: Plan, op: Op) -> None:
    if len(op.attrs["window"]) > MOST_AXES:
        return
    window = Window.of(op, op.operands[0], op.attrs["window"])
    kind = "KILN_MAX_POOL" if op.kind == "max_pool" else "KILN_AVERAGE_POOL"
    if op.kind == "max_pool" and all(pair == (0, 0) for pair in op.attrs["padding"]):
        window, kind = window.behind_zeros(), "KILN_MAX_POOL_OVER_ZEROS"
    layer = struct("kiln_sliding_layer", kind=kind, x=window.x, window=window.describe(), y=op.result)
    plan.call("kiln_slide", layer, op.result, [op])


def _usual(side: Dim) -> int:
    return max(1, evaluate(side, dict.fromkeys(symbols_of([side]), _USUAL_SIDE)))


def _call_dense(plan: Plan, layer: Layer) -> None:
    packed = layer.pack_narrowly(plan)
    prepared = layer.block_rows * layer.depth + PANEL if layer.window or layer.gate else 0
    unpacked = packing.WIDEST_TILE * layer.depth if packed.format != "KILN_FLOAT32" else 0
    plan.call("kiln_dense", layer.describe(plan, packed), layer.result, layer.ops, prepared + unpacked)


def _describe_rounding(grid: Grid) -> Struct:
    return struct(inverse_scale=1 / grid.scale, zero_point=grid.zero_point)


def _call_integer_dense(plan: Plan, layer: Layer, grid: Grid) -> None:
    weights = layer.weights
    assert weights.scales is not None
    packed = packing.pack_for_integer_kernel(weights.values, weights.scales * np.float32(grid.scale))
    rounding = _describe_rounding(grid)
    window = layer.window
    ahead = window and any(axis.taps > axis.stride for axis in window.axes) and layer.x.type.shape[-1] % PANEL == 0
    if window and ahead:
        layer.x = _round_ahead(plan, layer, rounding)
        layer.window = replace(window, x=layer.x)
    dense = replace(layer.describe(plan, packed), type="")
    described = struct("kiln_integer_layer", dense=dense, rounding=rounding, is_rounded=1 if ahead else None)
    scratch = layer.block_rows * math.ceil(layer.depth / 4) + 7 * layer.depth + 2 * PANEL
    plan.call("kiln_integer_dense", described, layer.result, layer.ops, scratch)


def _round_ahead(plan: Plan, layer: Layer, rounding: Struct) -> Value:
    """The layer's input as bytes, typed as floats that hold four channels each."""
    *pixels, channels = layer.x.type.shape
    quads = plan.builder(layer.op).zeros((*pixels, channels // 4), F32).value
    described = struct("kiln_round_layer", count=product(layer.x.type.shape), rounding=rounding, x=layer.x, y=quads)
    plan.call("kiln_round", described, quads, [layer.op])
    return quads


# Winograd


def _winograd_tile(layer: Layer) -> int | None:
    """The quickest tile, or None for the direct way. Larger ones multiply less, but have more weights to read."""
    if layer.window is None or layer.groups > 1 or (layer.matrix.bits < 32 and not layer.grid):
        return None
    depth, height, width = layer.window.axes
    channels, outputs = layer.depth // 9, whole_panels(layer.columns)
    if depth != Axis() or any((axis.taps, axis.stride, axis.dilation) != (3, 1, 1) for axis in (height, width)):
        return None
    if channels < PANEL:
        return None

    def cycles(tile: int | None) -> float:
        places = (tile + 2) ** 2 if tile else 9
        tiles = math.prod(math.ceil(_usual(axis.out) / (tile or 1)) for axis in (height, width))
        rearranging = (channels + outputs) / 2 if tile else channels / 4
        # Integers are multiplied twice as fast as floats, and take a half or a quarter of the room.
        multiplying, room = (0.5, 0.5 if tile else 0.25) if layer.grid else (1, 1)
        computing = places * tiles * (multiplying * channels * outputs / PANEL + rearranging)
        reading = room * places * channels * outputs
        return max(computing, reading) + 0.3 * min(computing, reading)

    quickest = min((None, 2, 4), key=cycles)
    if quickest is None or regrouping.noise_shows(layer.result):
        return None
    return quickest if regrouping.suits_winograd(layer.matrix.widened().reshape(9, channels, -1)) else None


def _select_integer_winograd(plan: Plan, layer: Layer, grid: Grid) -> bool:
    quickest, weights = _winograd_tile(layer), layer.weights
    if quickest is None or layer.depth % 2 or weights.scales is None:
        return False
    for tile in range(quickest, 0, -2):
        if packed := packing.pack_for_integer_winograd(weights.values, weights.scales * grid.scale, tile):
            _call_winograd(plan, layer, tile, packed)
            return True
    return False


def _call_winograd(plan: Plan, layer: Layer, tile: int, packed: Packed) -> None:
    assert layer.window
    places, channels = (tile + 2) ** 2, layer.depth // 9
    block_tiles = min(max(_CACHED_FLOATS // (places * channels), 18), 48)
    block_panels = min(whole_panels(layer.columns) // PANEL, 4)
    described = struct(
        "kiln_winograd_layer",
        tile=tile,
        block_tiles=block_tiles,
        block_panels=block_panels,
        x=layer.x,
        window=layer.window.describe(),
        weights=layer.describe_weights(plan, packed),
        direct=None if layer.grid else plan.constant(layer.pack(plan).panels),
        channel_weights=None if layer.grid else plan.constant(packing.weigh_channels(layer.weights.values)),
        addend=layer.epilogue.addend,
        y=layer.result,
        rounding=_describe_rounding(layer.grid) if layer.grid else None,
    )
    scratch = places * (block_tiles * (channels + PANEL * block_panels) + 3 * PANEL)
    plan.call("kiln_integer_winograd" if layer.grid else "kiln_winograd", described, layer.result, layer.ops, scratch)


# Depthwise


def _rings_fit(layer: Layer) -> bool:
    """Whether `kiln_separable` can hold rows of this depthwise layer's image."""
    assert layer.window
    depth, height, width = layer.window.axes
    if depth != Axis() or not all(isinstance(size, int) for size in (width.size, width.out, width.before)):
        return False
    return height.taps > 1 and height.span * _usual(width.size) * layer.columns <= 4 * _CACHED_FLOATS


def _stays_float(layer: Layer) -> bool:
    """Fused layers hold float32 weights. Narrow ones are widened for that only if they are few."""
    return layer.matrix.bits == 32 or (layer.grid is None and layer.matrix.values.size <= 2**13)


def _can_expand(before: Layer, layer: Layer) -> bool:
    assert layer.window
    plain = (
        _stays_float(before)
        and before.groups == 1
        and not before.gate
        and not before.epilogue.addend
        and not _winograd_tile(before)
    )
    user = before.result.sole_user  # It may be the padding that the window has taken over.
    alone = user is not None and layer.op in (user, user.results[0].sole_user if user.name == "core.pad" else None)
    whole_rows = before.op.result.type == layer.x.type and _usual(layer.window.axes[2].size) >= 4
    return plain and alone and before.op.parent is layer.op.parent and whole_rows and _rings_fit(layer)


def _can_project(layer: Layer, after: Layer) -> bool:
    """A short image is better shared out by channel, which leaves no thread with the whole of a pixel."""
    assert layer.window
    pointwise = after.x is layer.result and not after.window and after.epilogue.addend is not layer.result
    beside = after.op.parent is layer.op.parent and layer.result.type == layer.op.result.type
    return _stays_float(after) and pointwise and beside and _usual(layer.window.axes[1].out) >= 16 and _rings_fit(layer)


def _depthwise_weights(plan: Plan, layer: Layer) -> Struct:
    if layer.epilogue.bias is None:
        layer.epilogue.bias = np.zeros(layer.columns, np.float32)
    return layer.describe_weights(plan, layer.pack(plan))


def _call_depthwise(plan: Plan, layer: Layer) -> None:
    assert layer.window
    window, weights = layer.window.describe(), _depthwise_weights(plan, layer)
    described = struct(
        "kiln_sliding_layer", kind="KILN_DEPTHWISE", x=layer.x, window=window, weights=weights, y=layer.result
    )
    plan.call("kiln_slide", described, layer.result, layer.ops)


def _call_separable(plan: Plan, expand: Layer | None, layer: Layer, project: Layer | None) -> None:
    assert layer.window
    _, height, width = layer.window.axes
    channels, across = whole_panels(layer.columns), _usual(width.out)
    padded = max(evaluate(width.before + width.size, {}), (across - 1) * width.stride + width.span)
    step_rows = _step_rows(height, across, padded, channels, project is not None)
    ring_rows = (step_rows - 1) * height.stride + height.span
    one_step = isinstance(height.out, int) and step_rows >= height.out
    scratch = ring_rows * padded * (min(packing.WIDEST_TILE, channels) if one_step else channels)
    scratch += step_rows * across * (channels if project else PANEL)
    scratch += ring_rows * _usual(width.size) * expand.depth + PANEL if expand and expand.window else 0
    block = struct(
        "kiln_separable_block",
        step_rows=step_rows,
        expand=expand.describe(plan, expand.pack(plan), writes=False) if expand else None,
        x=None if expand else layer.x,
        window=layer.window.describe(),
        weights=_depthwise_weights(plan, layer),
        project=project.describe(plan, project.pack(plan), reads=False) if project else None,
        y=None if project else layer.result,
    )
    covered = [op for part in (layer, expand, project) if part for op in part.ops]
    plan.call("kiln_separable", block, (project or layer).result, covered, scratch)


def _step_rows(height: Axis, across: int, padded: int, channels: int, projected: bool) -> int:
    """The whole image if a panel of it fits the nearest cache, and else the rows whose rings fit the next."""
    down = _usual(height.out)
    if not projected and (down * height.stride + height.span) * padded * PANEL <= _CACHED_FLOATS // 4:
        return down
    kept = (height.span - height.stride) * padded * channels
    fitting = (_CACHED_FLOATS - kept) // ((height.stride * padded + across) * channels)
    return min(max(fitting, 1), down, math.ceil(192 / across))
