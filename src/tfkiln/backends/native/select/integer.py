"""Layers from 8-bit levels to levels or to floats, for `kernels/integer.h`."""

from dataclasses import dataclass

import numpy as np

from tfkiln.backends.native.select import packing, sliding
from tfkiln.backends.native.select.calls import Field, struct
from tfkiln.backends.native.select.epilogues import follow_map
from tfkiln.backends.native.select.packing import PANEL
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.windows import MOST_AXES, Axis, Window
from tfkiln.core.quantized import Grid
from tfkiln.ir import Array, Op, Value
from tfkiln.ir.dims import evaluate, product
from tfkiln.ir.dtypes import I8, I32
from tfkiln.passes.quantize.units import IntegerUnit, integer_unit

_VECTOR_BYTES = 64


@dataclass(frozen=True)
class _Room:
    """The largest tiles and vectors of any processor of a kind, and how much scratch is worth having."""

    tile_rows: int
    tile_columns: int
    vector_bytes: int
    block_bytes: int

    def for_dense(self, depth: int) -> int:
        row = 2 * (depth + 32)
        return row * (self.tile_columns + 1) + max(row * self.tile_rows, min(self.block_bytes, max(96 * row, 2**15)))

    def for_depthwise(self, window: Window) -> int:
        spanned = window.axes[1].span * window.axes[2].span
        return self.vector_bytes * 2 * (window.taps + spanned) + 16 * window.taps + min(self.block_bytes, 2**14)


_PROCESSOR, _MICROCONTROLLER = _Room(12, 32, _VECTOR_BYTES, 2**18), _Room(2, 2, 4, 2**12)


def select_integer_layer(plan: Plan, op: Op, is_microcontroller: bool) -> None:
    """Calls a kernel for a product or a convolution, if it reads bytes and its sums fit 32 bits."""
    unit = integer_unit(op)
    if unit is None or unit.weights is None or unit.grids[0].dtype.bits != 8 or op.attrs.get("transpose_x"):
        return
    values, (x,), groups = unit.weights.values, unit.operands, op.attrs.get("groups", 1)
    if not values.size or values.ndim > MOST_AXES + 2:
        return
    window = Window.of(op, x, values.shape[:-2]).behind(unit.grids[0].zero_point) if op.kind == "conv" else None
    output = unit.output if unit.output and unit.output.result.type.dtype.bits == 8 else None
    is_depthwise = op.kind == "conv" and sliding.is_depthwise(op) and groups > 1
    if is_depthwise and (output is None or window is None or window.axes[0] != Axis()):
        return
    matrix, zero = _signed(values.T if op.attrs.get("transpose_y") else values, unit.weights.zero_point)
    heads = _heads(unit, matrix, zero, output)
    if heads is None:
        return
    groups, room = 1 if is_depthwise else groups, _MICROCONTROLLER if is_microcontroller else _PROCESSOR
    if window and groups == 1 and not is_depthwise and all(axis.is_identity for axis in window.axes):
        x, window = window.x, None
    weights = matrix.ravel() if is_depthwise else _in_panels(matrix, groups, zero)
    scratch = room.for_depthwise(window) if window and is_depthwise else room.for_dense(len(matrix))
    result, covered, ending = _ending(plan, unit, output)
    flip = 128 * (unit.grids[0].dtype == I8)
    layer = struct(
        "kiln_integer_layer",
        rows=product(op.result.type.shape[:-1]),
        columns=matrix.shape[1] // groups,
        depth=len(matrix),
        groups=groups,
        window=window.describe() if window else None,
        x=window.x if window else x,
        x_flip=flip,
        x_zero=unit.grids[0].zero_point + flip,
        parameters=plan.constant(_joined(heads, weights, has_ragged_end=matrix.shape[1] // groups % PANEL != 0)),
        weights_zero=zero or None,
        y=result,
        scratch_bytes=scratch,
        **ending,
    )
    kernel = "kiln_integer_depthwise" if is_depthwise else "kiln_integer_dense"
    plan.call(kernel, layer, result, covered, -(-scratch // 4))


def _signed(values: Array, zero_point: int) -> tuple[Array, int]:
    """As an int8 matrix, with its zero point."""
    matrix = values.reshape(-1, values.shape[-1])
    return ((matrix ^ 0x80).view(np.int8), zero_point - 128) if values.dtype == np.uint8 else (matrix, zero_point)


def _heads(unit: IntegerUnit, matrix: Array, zero: int, output: Op | None) -> list[Array] | None:
    """Each column's start and scale. Floats get their bias from the map."""
    (grid,), scales = unit.grids, unit.product_scales.astype(np.float64)
    steps = matrix.astype(np.int16) - np.int16(zero)
    bias = np.rint(unit.bias / scales) if output and unit.bias is not None else np.zeros(len(scales))
    if not np.all(np.abs(bias) + 255 * np.abs(steps).sum(0, dtype=np.int64) <= I32.highest):
        return None
    starts = bias.astype(np.int64) - (grid.zero_point - int(grid.dtype.lowest)) * steps.sum(0, dtype=np.int64)
    with np.errstate(over="ignore"):
        factors = (scales / Grid.of(output).scale if output else scales).astype(np.float32)
    return [starts.astype(np.int32), factors] if np.isfinite(factors).all() else None


def _ending(plan: Plan, unit: IntegerUnit, output: Op | None) -> tuple[Value, list[Op], dict[str, Field | None]]:
    """The kernel's result, the ops that it covers, and the fields that say how it gets from its sums to that."""
    if output is None:
        ops, work = follow_map(plan, unit.op, evaluate(unit.op.result.type.shape[-1], {}))
        covered = [unit.op, *ops]
        return covered[-1].result, covered, {"gives_floats": 1, "map": work.describe(set()) if work else None}
    grid = Grid.of(output)
    limits = (unit.clamp.attrs["low"], unit.clamp.attrs["high"]) if unit.clamp else (-np.inf, np.inf)
    low, high = (float(level - grid.zero_point) for level in grid.levels(np.array(limits, np.float32)).tolist())
    return output.result, unit.ops, {"rounding": struct(low=low, high=high, zero_point=grid.zero_point % 256)}


def _in_panels(matrix: Array, groups: int, zero: int) -> Array:
    padded = np.pad(matrix, [(0, -len(matrix) % 4), (0, 0)], constant_values=zero)
    quads = padded.reshape(len(padded) // 4, 4, groups, -1).transpose(2, 0, 3, 1)
    whole = quads.shape[2] // PANEL * PANEL
    panels = quads[:, :, :whole].reshape(groups, quads.shape[1], whole // PANEL, 4 * PANEL).swapaxes(1, 2)
    return np.concatenate([panels.reshape(groups, -1), quads[:, :, whole:].reshape(groups, -1)], 1).ravel()


def _joined(heads: list[Array], weights: Array, has_ragged_end: bool) -> Array:
    parts = [*(head.view(np.int8) for head in heads), weights, np.zeros(_VECTOR_BYTES * has_ragged_end, np.int8)]
    return np.concatenate(parts, out=packing.aligned_zeros((sum(map(len, parts)),), np.int8))
