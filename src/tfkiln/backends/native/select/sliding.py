"""Pools and depthwise convolutions, for `kernels/sliding.h`."""

import numpy as np

from tfkiln import core
from tfkiln.backends.native.select.calls import struct
from tfkiln.backends.native.select.epilogues import follow_epilogue
from tfkiln.backends.native.select.layers import Layer
from tfkiln.backends.native.select.maps import matrix_of
from tfkiln.backends.native.select.matrices import Matrix
from tfkiln.backends.native.select.packing import PANEL, aligned, whole_panels
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.windows import MOST_AXES, Window
from tfkiln.core.quantized import NarrowWeights
from tfkiln.ir import Op
from tfkiln.ir.dims import evaluate, product


def find_pool(plan: Plan, op: Op) -> Layer | None:
    if len(op.attrs["window"]) > MOST_AXES:
        return None
    window = Window.of(op, op.operands[0], op.attrs["window"])
    if op.kind == "avg_pool":
        return _sliding_layer(plan, "kiln_average_pool", op, window)
    if all(pair == (0, 0) for pair in op.attrs["padding"]) and window.behind() != window:
        return _sliding_layer(plan, "kiln_max_pool_over_zeros", op, window.behind())
    return _sliding_layer(plan, "kiln_max_pool", op, window)


def is_depthwise(conv: Op) -> bool:
    *_, depth, columns = conv.operands[1].type.shape
    return bool(depth == 1 and columns == conv.attrs["groups"])


def find_depthwise(plan: Plan, op: Op, window: Window) -> Layer:
    layer, channels = _sliding_layer(plan, "kiln_depthwise", op, window), evaluate(window.channels, {})
    repeats = PANEL if channels < PANEL else 1
    row = repeats * channels
    if (matrix := Matrix.of(op)) and not (plan.is_compact and matrix.bits < 32):
        row = whole_panels(row) | PANEL  # An odd number of cache lines spreads the taps over the cache's sets.
        taps = np.tile(matrix.widened(), repeats)
        weights = plan.constant(aligned(np.pad(taps, [(0, 0), (0, row - taps.shape[1])])))
    else:
        kernel = core.reshape(plan.builder_for(op.operands[1], op).wrap(op.operands[1]), (window.taps, 1, channels))
        weights = core.broadcast_to(kernel, (window.taps, repeats, channels)).value
    bias = np.zeros(channels, np.float32) if layer.epilogue.bias is None else layer.epilogue.bias
    bias_row = plan.constant(aligned(np.tile(bias, repeats)))
    if plan.is_compact and matrix and matrix.bits == 16 and np.array_equal(bias.astype(np.float16), bias):
        halves = NarrowWeights(np.tile(bias, repeats).astype(np.float16), None, 16)
        bias_row = halves.emit(plan.builder(op)).value
    layer.fields["weights"] = struct(panels=weights, block=row, bias=bias_row)
    return layer


def _sliding_layer(plan: Plan, kernel: str, op: Op, window: Window) -> Layer:
    *pixels, channels = op.result.type.shape
    x = matrix_of(window.x, product(window.x.type.shape[:-1]), channels)
    epilogue = follow_epilogue(plan, op, channels, may_add=False)
    return Layer(kernel, op, product(pixels), channels, x, epilogue, window, depth=window.taps)
