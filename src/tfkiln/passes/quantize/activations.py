"""Puts activations on int8 grids.

The result is still a float program: each unit reads `dequantise`s, and a `quantise` follows it. So every target can run
it, and one with integer kernels finds them with `units.integer_unit`.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from tfkiln.core import Builder, clamp
from tfkiln.core.quantized import Grid, NarrowWeights, dequantize, quantize
from tfkiln.ir import Array, Function, Op, Role, Value
from tfkiln.ir.dtypes import F32, I8
from tfkiln.passes.quantize.ranges import Range
from tfkiln.passes.quantize.units import FIXED_GRIDS, LAYERS, bias_of, int8_operands, keeps_grid
from tfkiln.passes.quantize.weights import channel_axis, per_channel

LEAST_DECIBELS = 15
"""A tensor stays in float if outliers would leave it a lower signal-to-noise ratio than this."""
_MOST_COARSENING = 32
"""A sum stays in float if its grid is this much coarser than a term's, as it is beside an attention mask."""


@dataclass
class ActivationQuantizer:
    """With `throughout`, results and the ops between layers are int8 too; otherwise only what layers read.

    An op between layers joins only if its operands are int8 already, unless `eagerly`. The values in `spared` stay
    in float, and `roundings` records what becomes of the others.
    """

    function: Function
    ranges: Mapping[Value, Range]
    spared: Collection[Value]
    throughout: bool
    in_loops: bool = True
    eagerly: bool = False
    roundings: dict[Value, Grid | NarrowWeights] = field(default_factory=dict)

    def run(self) -> None:
        for op in list(self.function.walk()):
            if op.parent is None or not op.name.startswith("core.") or len(op.results) != 1 or not op.result.users:
                continue
            if op.kind == "arg_reduce" and (source := op.operands[0].producer("core.dequantise")):
                op.set_operands(source.operands)
            if op.result.type.dtype != F32 or (not self.in_loops and _is_in_loop(op)):
                continue
            if op.kind == "neg" and self.throughout:  # Negation has no int8 kernel, but a product has.
                op.name = "core.mul"
                op.set_operands([*op.operands, Builder(self.function, before=op).constant(-1, F32).value])
            if op.name in LAYERS and _has_weights(op):
                self._layer(op)
            elif self.throughout and _joins_layers(op, self.eagerly):
                self._between_layers(op)

    def _layer(self, op: Op) -> None:
        (x, weights), grid = op.operands, self._grid_of(op.operands[0])
        bias, result = bias_of(op) or (np.zeros(1), op.result)
        output = self._output(result) if self.throughout else None
        product = self.ranges.get(op.result, Range()).grid
        if output and product and output[1].scale > _MOST_COARSENING * product.scale:
            return
        wanted = (
            output is not None if self.throughout else op.kind != "conv_transpose" and op.attrs.get("groups", 1) == 1
        )
        if grid is None or not wanted or weights in self.spared or not np.isfinite(bias).all():
            return
        b = Builder(self.function, before=op)
        if (array := weights.constant) is not None:
            axis = channel_axis(op, weights)
            assert axis is not None
            # The bias must fit an int32 in units of the product's scale.
            smallest = np.maximum(np.abs(bias) / grid.scale / 2**30, 0 if self.throughout else _pairwise(array, axis))
            self.roundings[weights] = narrow = per_channel(array, axis, smallest)
            weights = narrow.emit(b).value
        op.set_operands([self._on_grid(b, x, grid), weights])
        if output:
            self._finish(result, *output)

    def _between_layers(self, op: Op) -> None:
        read = int8_operands(op)
        grids = [grid for operand in read if (grid := self._grid_of(operand))]
        if len(grids) < len(read):
            return
        output = (op.result, grids[0]) if keeps_grid(op) else self._output(op.result, FIXED_GRIDS.get(op.kind))
        if output is None or output[0] in self.spared or _loses_its_constant(op, output[1]):
            return
        varying = [grid for operand, grid in zip(read, grids, strict=True) if operand.constant is None]
        if op.kind in ("add", "sub", "concat") and output[1].scale > _MOST_COARSENING * max(g.scale for g in varying):
            return
        if op.kind == "clamp" and math.isfinite(op.attrs["low"]) and math.isfinite(op.attrs["high"]):
            self._between_layers(self._split_off_lower_limit(op))
            self._between_layers(op)
            return
        grids = [output[1]] * len(read) if op.kind == "concat" else grids
        b = Builder(self.function, before=op)
        for operand, grid in dict(zip(read, grids, strict=True)).items():
            op.replace_operand(operand, self._on_grid(b, operand, grid))
        self._finish(op.result, *output)

    def _split_off_lower_limit(self, op: Op) -> Op:
        """An integer kernel applies one limit. `op` keeps the upper one, and a new clamp before it has the lower."""
        b = Builder(self.function, before=op)
        lower = clamp(b.wrap(op.operands[0]), op.attrs["low"], math.inf).value
        op.set_operands([lower])
        op.attrs["low"] = -math.inf
        assert lower.op is not None
        return lower.op

    def _grid_of(self, value: Value) -> Grid | None:
        if source := value.producer("core.dequantise"):
            return Grid.of(source)
        seen = self.ranges.get(value, Range())
        if value.constant is not None:
            seen = Range()
            seen.record(value.constant)
        grid = seen.grid
        return grid if grid and value not in self.spared and seen.decibels_on(grid) >= LEAST_DECIBELS else None

    def _output(self, result: Value, fixed: Grid | None = None) -> tuple[Value, Grid] | None:
        """The last of the clamps after `result`, and a grid that ends where they do, so that it can stand for them."""
        if fixed:
            is_fine = self.ranges.get(result, Range()).decibels_on(fixed) >= LEAST_DECIBELS
            return (result, fixed) if is_fine or self.eagerly else None
        end, low, high = _past_clamps(result)
        trained = end.sole_user if end.sole_user and end.sole_user.name == "core.quantise" else None
        grid = Grid.of(trained) if trained else self._grid_of(end)
        if grid is None:
            return None
        lowest, highest = ((level - grid.zero_point) * grid.scale for level in (-127, 126))
        return (end, grid) if low <= lowest and highest <= high else None

    def _on_grid(self, b: Builder, value: Value, grid: Grid) -> Value:
        if (source := value.producer("core.dequantise")) and Grid.of(source) == grid:
            return value
        self.roundings[value] = grid
        if value.constant is None:
            return dequantize(quantize(b.wrap(value), grid), grid).value
        return dequantize(b.constant(grid.levels(value.constant), I8), grid).value

    def _finish(self, result: Value, end: Value, grid: Grid) -> None:
        """Make the users of `end` read `result` through `grid`."""
        assert result.op is not None
        self.roundings[end] = grid
        users, b = list(end.users), Builder(self.function, before=result.op.next)
        b.location = result.op.location
        q = quantize(b.wrap(result), grid)
        rounded = dequantize(q, grid).value
        for user in users:
            if user.name == "core.quantise" and Grid.of(user) == grid:
                user.replace([q.value])
            else:
                user.replace_operand(end, rounded)
        while end is not result and (absorbed := end.op):
            (end,) = absorbed.operands
            absorbed.erase()


def _pairwise(weights: Array, axis: int) -> Array:
    """The scales at which adjacent weights sum to at most 128. Beyond that, AVX2's byte products would saturate."""
    matrix = np.moveaxis(weights, axis, -1).reshape(-1, weights.shape[axis])
    return np.asarray(np.abs(matrix[:-1:2] + matrix[1::2]).max(axis=0, initial=0) / 127)


def _has_weights(op: Op) -> bool:
    x, weights = op.operands
    axis = channel_axis(op, weights)
    if axis is None or weights.type.shape[axis] != op.result.type.shape[-1]:
        return False
    if op.attrs.get("transpose_x") or x.constant is not None:
        return False
    if narrow := NarrowWeights.of(weights):
        return narrow.scales is not None and narrow.scales.size == op.result.type.shape[-1]
    return weights.constant is not None and weights.constant.size > 0 and bool(np.isfinite(weights.constant).all())


def _joins_layers(op: Op, eagerly: bool) -> bool:
    read, user = int8_operands(op), op.result.sole_user
    if user and user.name == "core.quantise" and _is_bias(op):
        return False
    varying = [operand for operand in read if operand.constant is None]
    if eagerly or op.kind == "matmul":
        return eagerly and (bool(varying) or op.kind == "gather")
    return bool(varying) and all(operand.producer("core.dequantise") for operand in varying)


def _loses_its_constant(op: Op, grid: Grid) -> bool:
    """Whether `grid` would spoil a constant: an epsilon may round to zero, and a clamp's limit may lie off the grid."""
    if op.kind == "clamp":
        least, most = grid.reals(np.array([-128, 127]))
        low, high = op.attrs["low"], op.attrs["high"]
        return (low > least and _is_off_grid(low, grid)) or (high < most and _is_off_grid(high, grid))
    addend = op.operands[1].constant if op.kind == "add" else None
    return addend is not None and addend.ndim == 0 and bool(0 < abs(addend) < grid.scale)


def _is_off_grid(limit: float, grid: Grid) -> bool:
    return not np.isclose(grid.reals(grid.levels(np.asarray(limit, np.float32))), limit, rtol=0.05, atol=0)


def _is_bias(op: Op) -> bool:
    return any((layer := operand.producer(*LAYERS)) and bias_of(layer) for operand in op.operands)


def _past_clamps(value: Value) -> tuple[Value, float, float]:
    low, high = -math.inf, math.inf
    while (user := value.sole_user) and user.name == "core.clamp" and user.attrs["low"] <= 0 <= user.attrs["high"]:
        low, high = max(low, user.attrs["low"]), min(high, user.attrs["high"])
        value = user.result
    return value, low, high


def _is_in_loop(op: Op) -> bool:
    holder = op.block.op
    return holder is not None and (holder.role is Role.LOOP or _is_in_loop(holder))
