"""Puts activations on integer grids.

The result is still a float program: each unit reads `dequantise`s, and a `quantise` follows it. So every target can run
it, and one with integer kernels finds them with `units.integer_unit`.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from tfkiln.analysis.loops import is_defined_outside
from tfkiln.core import Builder, clamp
from tfkiln.core.quantized import Grid, NarrowWeights, dequantize, grid_of, quantize, rounded
from tfkiln.core.tensor import splat_of
from tfkiln.ir import DType, Function, Op, Role, TensorType, Value
from tfkiln.ir.dtypes import BOOL, F32, I8, I16
from tfkiln.passes.loops.carried_values import suppliers
from tfkiln.passes.quantize import Reach, precision
from tfkiln.passes.quantize.ranges import Range
from tfkiln.passes.quantize.tables import curves
from tfkiln.passes.quantize.units import (
    LAYERS,
    bias_of,
    fixed_grid,
    integer_operands,
    integer_unit,
    is_per_channel,
    keeps_grid,
    takes_int16,
)
from tfkiln.passes.quantize.weights import channel_axis, per_channel
from tfkiln.passes.simplify.dead_code import remove_dead_code

LEAST_DECIBELS = 15
"""A tensor stays in float if outliers would leave it a lower signal-to-noise ratio than this."""

_MOST_COARSENING = 32
"""A sum stays in float if its grid is this much coarser than a term's, as it is beside an attention mask."""

_LAYOUT = ("reshape", "transpose", "slice", "reverse", "broadcast", "dynamic_slice")
_FUSED_CLAMPS = ((0, math.inf), (0, 6), (-1, 1))
"""What the integer kernels of layers, sums and products can apply to their results."""


@dataclass(frozen=True)
class Policy:
    reach: Reach
    dtype: DType = I8
    in_loops: bool = True


class ActivationQuantizer:
    """The values in `spared` stay in float, and `roundings` records what becomes of the others."""

    def __init__(self, function: Function, ranges: Mapping[Value, Range], spared: Collection[Value], policy: Policy):
        self.function, self.ranges, self.spared, self.policy = function, dict(ranges), spared, policy
        self.roundings: dict[Value, Grid | NarrowWeights] = {}
        self.is_eager = policy.reach == "everywhere"
        self._wide = precision.needing_sixteen_bits(function) if self.is_eager else set()
        self._chained = precision.read_only_as_levels(function) if policy.reach == "chains" else set()

    def run(self) -> None:
        given = set(filter(_is_from_a_file, self.function.walk())) | (self._round_curves() if self.is_eager else set())
        for op in list(self.function.walk()):
            if op.parent is None or op in given or not op.name.startswith("core."):
                continue
            if op.role in (Role.LOOP, Role.BRANCH) and self.is_eager:
                self._carry_levels(op)
            if op.regions or len(op.results) != 1 or not op.result.users:
                continue
            if op.kind == "arg_reduce" and (source := op.operands[0].producer("core.dequantise")):
                op.set_operands(source.operands)
            if op.result.type.dtype != F32 or (not self.policy.in_loops and _loop_around(op)) or _is_done(op):
                continue
            if op.name in LAYERS and _has_weights(op):
                self._layer(op)
            elif op.kind == "cast" and self.is_eager:
                self._cast(op)
            elif self._writes_levels(op.result) and _joins_layers(op, self.is_eager):
                self._between_layers(op)

    def _round_curves(self) -> set[Op]:
        """Only the ends of each are rounded, so that one table stands for all its ops. Gives those ops."""
        done: set[Op] = set()
        for source, ops, users in list(curves(self.function)):
            end, b = ops[-1].result, self._after(ops[-1].result)
            before, after = self._grid_for(source, I8), self._grid_for(end, I8)
            if before and after:
                copies = {source: rounded(b.wrap(source), before)}
                for op in ops:
                    operands = [copies.get(x.value, x) for x in b.operands(op)]
                    (copies[op.result],) = b.insert(op.name, operands, [op.result.type], dict(op.attrs))
                done.update(copy.value.op for copy in copies.values() if copy.value.op)
                self._read_instead(end, rounded(copies[end], after).value, users)
        remove_dead_code(self.function)
        return done

    def _writes_levels(self, result: Value) -> bool:
        return result in self._chained if self.policy.reach == "chains" else self.policy.reach != "layer_inputs"

    def _dtype_of(self, op: Op) -> DType:
        is_wide = op in self._wide or self.policy.dtype == I16
        return I16 if is_wide and (op.name in LAYERS or op.regions or takes_int16(op)) else I8

    def _layer(self, op: Op) -> None:
        (x, weights), dtype = op.operands, self._dtype_of(op)
        grid, (bias, result) = self._grid_for(x, dtype), bias_of(op) or (np.zeros(1), op.result)
        output = self._output(op, result, dtype) if self._writes_levels(result) else None
        product = self.ranges.get(op.result, Range()).grid(dtype)
        if output and product and self._is_too_coarse(output[1], [product]):
            return
        if self.policy.reach == "layer_inputs":
            has_form = op.kind != "conv_transpose" and op.attrs.get("groups", 1) == 1
        else:
            has_form = op.kind != "conv_transpose" if self.policy.reach == "chains" else output is not None
        if grid is None or not has_form or weights in self.spared or not np.isfinite(bias).all():
            return
        b = Builder(self.function, before=op)
        if (array := weights.constant) is not None:
            axis = channel_axis(op, weights)
            assert axis is not None
            # The bias must fit an int32 in units of the product's scale.
            self.roundings[weights] = narrow = per_channel(array, axis, np.abs(bias) / grid.scale / 2**30)
            weights = narrow.emit(b).value
        op.set_operands([self._on_grid(op, x, grid), weights])
        if output:
            self._finish(result, *output)

    def _between_layers(self, op: Op) -> None:
        read, dtype = integer_operands(op), self._dtype_of(op)
        if op.kind in _LAYOUT and (source := grid_of(read[0])):
            dtype = source.dtype
        elif op.kind == "gather" and read[0].constant is not None:  # A table of embeddings is weights.
            dtype = I8
        grids = [grid for operand in read if (grid := self._grid_for(operand, dtype))]
        if len(grids) < len(read) or (dtype == I8 != self.policy.dtype and not (self.is_eager or keeps_grid(op))):
            return
        is_in_place = keeps_grid(op) and (len(read) == 1 or op.kind == "dynamic_update_slice")
        output = (op.result, grids[0]) if is_in_place else self._output(op, op.result, dtype)
        if output is None or output[0] in self.spared:
            return
        if _loses_its_constant(op, output[1]) and not self.is_eager:
            return
        varying = [grid for operand, grid in zip(read, grids, strict=True) if operand.constant is None]
        if op.kind in ("add", "sub", "concat", "select") and self._is_too_coarse(output[1], varying):
            return
        if op.kind == "clamp" and math.isfinite(op.attrs["low"]) and math.isfinite(op.attrs["high"]):
            self._between_layers(self._split_off_lower_limit(op))
            self._between_layers(op)
            return
        grids = [output[1]] * len(read) if keeps_grid(op) else grids
        for operand, grid in dict(zip(read, grids, strict=True)).items():
            op.replace_operand(operand, self._on_grid(op, operand, grid))
        self._finish(op.result, *output)

    def _is_too_coarse(self, grid: Grid, terms: list[Grid]) -> bool:
        return not self.is_eager and grid.scale > _MOST_COARSENING * max(term.scale for term in terms)

    def _split_off_lower_limit(self, op: Op) -> Op:
        """An integer kernel applies one limit. `op` keeps the upper one, and a new clamp before it has the lower."""
        b = Builder(self.function, before=op)
        lower = clamp(b.wrap(op.operands[0]), op.attrs["low"], math.inf).value
        op.set_operands([lower])
        op.attrs["low"] = -math.inf
        assert lower.op is not None
        return lower.op

    def _cast(self, op: Op) -> None:
        """Integers that become floats, as those of a mask or an image do, are levels one apart."""
        (x,), seen = Builder(self.function, before=op).operands(op), self.ranges.get(op.result, Range())
        if x.dtype != BOOL and not x.dtype.is_integer:
            return
        is_small = x.dtype == BOOL or (I8.lowest <= seen.low and seen.high <= I8.highest)
        dtype = x.dtype if x.dtype.is_integer and x.dtype.bits == 8 else I8 if is_small else I16
        if dtype.lowest <= seen.low and seen.high <= dtype.highest:
            limits = max(dtype.lowest, x.dtype.lowest), min(dtype.highest, x.dtype.highest)
            levels = (x if x.dtype.bits == 8 else clamp(x, *limits)).astype(dtype)
            self._read_instead(op.result, dequantize(levels, Grid(1.0, 0, dtype)).value)

    def _carry_levels(self, op: Op) -> None:
        """Each float that goes round a loop, or out of a branch, does so on one grid."""
        for place, result in enumerate(op.results):
            seen_as = [result, *(block.arguments[place] for block in op.blocks if op.role is Role.LOOP)]
            seen = Range()
            for value in seen_as:
                seen |= self.ranges.get(value, Range())
            if result.type.dtype != F32 or (grid := seen.grid(self._dtype_of(op))) is None:
                continue
            for supplier in suppliers(op):
                b, operands = Builder(self.function, before=supplier), list(supplier.operands)
                operands[place] = quantize(b.wrap(operands[place]), grid).value
                supplier.set_operands(operands)
            for value in seen_as:
                users, value.type = list(value.users), TensorType(grid.dtype, value.type.dims)
                self._read_instead(value, dequantize(self._after(value).wrap(value), grid).value, users)

    def _grid_for(self, value: Value, dtype: DType) -> Grid | None:
        source = grid_of(value)
        seen = self.ranges.get(value, Range()) if value.constant is None else Range.of(value.constant)
        if source and source.dtype.bits == dtype.bits:
            return source.recast(dtype)
        grid = seen.grid(dtype)
        if self.is_eager:  # Any grid holds a tensor that is always zero.
            is_zero = seen.count > 0 and seen.low == seen.high == 0
            return grid or (source.recast(dtype) if source else Grid.covering(-1, 1, dtype) if is_zero else None)
        return grid if grid and value not in self.spared and seen.decibels_on(grid) >= LEAST_DECIBELS else None

    def _output(self, op: Op, result: Value, dtype: DType) -> tuple[Value, Grid] | None:
        """The value that the unit which gives `result` ends with, which may lie past clamps, and its grid."""
        if fixed := fixed_grid(op.kind, dtype):
            is_fine = self.ranges.get(result, Range()).decibels_on(fixed) >= LEAST_DECIBELS
            return (result, fixed) if is_fine or self.is_eager else None
        end, low, high = _past_clamps(result)
        grid = self._result_grid(end, dtype)
        if grid is None:
            return None
        can_clamp = (op.name in LAYERS or op.kind in ("add", "sub", "mul")) and end.op is result.sole_user
        if _ends_within(grid, low, high) or (can_clamp and (low, high) in _FUSED_CLAMPS):
            return end, grid
        return (result, grid) if (grid := self._result_grid(result, dtype)) else None

    def _result_grid(self, value: Value, dtype: DType) -> Grid | None:
        """That of a rounding which follows already, as a trained one does, or else the one that fits its range."""
        given = [Grid.of(user) for user in value.users if user.name == "core.quantise"]
        is_decided = given and given[0].dtype == dtype and (value.sole_user or self.is_eager)
        return given[0] if is_decided else self._grid_for(value, dtype)

    def _on_grid(self, user: Op, value: Value, grid: Grid) -> Value:
        if grid_of(value) == grid:
            return value
        self.roundings[value] = grid
        b = Builder(self.function, before=user)
        if value.constant is not None:
            return dequantize(b.constant(grid.levels(value.constant)), grid).value
        loop = _loop_around(user)
        is_invariant = loop is not None and is_defined_outside(value, loop)
        return rounded((self._after(value) if is_invariant else b).wrap(value), grid).value

    def _after(self, value: Value) -> Builder:
        b = Builder(self.function, before=value.op.next if value.op else value.block.first)
        b.location = value.op.location if value.op else b.location
        return b

    def _finish(self, result: Value, end: Value, grid: Grid) -> None:
        """Make the users of `end` read it through `grid`. Clamps that the grid can stand for are dropped."""
        self.roundings[end] = grid
        users, (_, low, high) = list(end.users), _past_clamps(result)
        last = result if _ends_within(grid, low, high) else end
        self._read_instead(end, rounded(self._after(last).wrap(last), grid).value, users)
        while end is not last and (absorbed := end.op):
            (end,) = absorbed.operands
            absorbed.erase()

    def _read_instead(self, old: Value, reals: Value, users: list[Op] | None = None) -> None:
        assert reals.op is not None
        self.ranges[reals] = self.ranges.get(old, Range())
        for user in list(old.users) if users is None else users:
            if user.name == "core.quantise" and Grid.of(user) == grid_of(reals):
                user.replace(reals.op.operands)
            else:
                user.replace_operand(old, reals)


def _ends_within(grid: Grid, low: float, high: float) -> bool:
    """But for a level at each end."""
    return low <= grid.limits[0] + grid.scale and grid.limits[1] - grid.scale <= high


def _is_from_a_file(op: Op) -> bool:
    """Trained ranges are int8 and leave the weights in float, so that a unit between those may still need work."""
    unit = integer_unit(op)
    return bool(unit and unit.output and (unit.weights or any(grid.dtype != I8 for grid in unit.grids)))


def _is_done(op: Op) -> bool:
    """Whether it is the bias or the clamp of a unit that is whole already."""
    sources = [x.op for x in op.operands if x.op] if op.kind in ("add", "clamp") else []
    sources += [x.op for source in sources if source.kind == "add" for x in source.operands if x.op]
    return any(unit.output and op in unit.ops for source in sources if (unit := integer_unit(source)))


def _has_weights(op: Op) -> bool:
    x, weights = op.operands
    if op.attrs.get("transpose_x") or x.constant is not None:
        return False
    if narrow := NarrowWeights.of(weights):
        return is_per_channel(op, narrow)
    axis, array = channel_axis(op, weights), weights.constant
    if axis is None or array is None or array.shape[axis] != op.result.type.shape[-1]:
        return False
    return array.size > 0 and bool(np.isfinite(array).all())


def _joins_layers(op: Op, is_eager: bool) -> bool:
    read = integer_operands(op)
    if is_eager:
        return bool(read) and splat_of(op.result) is None
    varying = [operand for operand in read if operand.constant is None]
    return op.kind != "matmul" and bool(varying) and all(map(grid_of, varying))


def _loses_its_constant(op: Op, grid: Grid) -> bool:
    """Whether `grid` would spoil a constant: an epsilon may round to zero, and a clamp's limit may lie off the grid."""
    if op.kind == "clamp":
        least, most = grid.limits
        low, high = op.attrs["low"], op.attrs["high"]
        return (low > least and _is_off_grid(low, grid)) or (high < most and _is_off_grid(high, grid))
    addend = op.operands[1].constant if op.kind == "add" else None
    return addend is not None and addend.ndim == 0 and bool(0 < abs(addend) < grid.scale)


def _is_off_grid(limit: float, grid: Grid) -> bool:
    return not np.isclose(grid.reals(grid.levels(np.asarray(limit, np.float32))), limit, rtol=0.05, atol=0)


def _past_clamps(value: Value) -> tuple[Value, float, float]:
    low, high = -math.inf, math.inf
    while (user := value.sole_user) and user.name == "core.clamp" and user.attrs["low"] <= 0 <= user.attrs["high"]:
        low, high = max(low, user.attrs["low"]), min(high, user.attrs["high"])
        value = user.result
    return value, low, high


def _loop_around(op: Op) -> Op | None:
    holder = op.block.op
    return holder if holder is None or holder.role is Role.LOOP else _loop_around(holder)
