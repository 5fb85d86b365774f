"""Layers in 8-bit arithmetic, for `kernels/integer.h`."""

import math

import numpy as np

from tfkiln.backends.native.select import packing
from tfkiln.backends.native.select.calls import Pointer, Struct, struct
from tfkiln.backends.native.select.layers import Layer
from tfkiln.backends.native.select.maps import Operand
from tfkiln.backends.native.select.packing import PANEL
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.products import block_rows, describe_packed
from tfkiln.backends.native.select.windows import Window
from tfkiln.core.quantized import Grid
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32


def describe_rounding(grid: Grid) -> Struct:
    return struct(inverse_scale=1 / grid.scale, zero_point=grid.zero_point)


def call_integer_dense(plan: Plan, layer: Layer, grid: Grid) -> None:
    matrix, window, rounding = layer.matrix, layer.window, describe_rounding(grid)
    assert matrix and matrix.scales is not None
    packed = packing.pack_for_integer_kernel(matrix.values, matrix.scales * np.float32(grid.scale))
    layer.fields["weights"] = describe_packed(plan, layer, packed)
    ahead = window and any(axis.taps > axis.stride for axis in window.axes) and window.channels % PANEL == 0
    if window and ahead:
        _round_ahead(plan, layer, window, rounding)
    described = struct(
        "kiln_integer_layer", dense=layer.describe(type=""), rounding=rounding, is_rounded=int(bool(ahead))
    )
    scratch = block_rows(layer) * math.ceil(packed.depth / 4) + 7 * packed.depth + 2 * PANEL
    plan.call("kiln_integer_dense", described, layer.result, layer.ops, scratch)


def _round_ahead(plan: Plan, layer: Layer, window: Window, rounding: Struct) -> None:
    """Gives the layer its input as bytes, typed as floats that hold four channels each."""
    *pixels, channels = window.x.type.shape
    quads = plan.builder(layer.op).zeros((*pixels, channels // 4), F32).value
    described = struct("kiln_round_layer", count=product(window.x.type.shape), rounding=rounding, x=window.x, y=quads)
    plan.call("kiln_round", described, quads, [layer.op])
    layer.x = Operand(Pointer(quads), channels // 4)
    layer.fields["window"] = window.describe(channels // 4)
