"""Inputs and outputs as integers, for devices whose sensors and callers have no floats."""

from collections.abc import Mapping

from tfkiln.core import Builder, Tensor
from tfkiln.core.quantized import Grid, dequantize, grid_of, quantize, rounded
from tfkiln.ir import DType, Function, Signature, TensorType, Value
from tfkiln.ir.dtypes import F32, I8, U8
from tfkiln.passes.quantize.ranges import Range

_MOVES = ("core.reshape", "core.transpose", "core.slice", "core.concat")


def take_levels_at_the_ends(
    function: Function, signature: Signature, ranges: Mapping[Value, Range], dtype: DType
) -> list[str]:
    """Make the float inputs and outputs `dtype`. Gives the names of those that stay float32, having no range."""

    def grid_for(value: Value, inner: Grid | None) -> Grid | None:
        if inner and inner.dtype.bits == dtype.bits:
            return inner.recast(dtype)
        return ranges.get(value, Range()).grid(dtype) or (inner.recast(dtype) if inner else None)

    results, stuck = list(function.results), []
    for index, (name, result) in enumerate(zip(signature.outputs, results, strict=False)):
        if grid := grid_for(result, grid_of(result)):
            b = Builder(function, before=function.body.terminator)
            results[index] = quantize(_signed(b.wrap(result), grid), grid).value
        elif result.type.dtype == F32:
            stuck.append(name)
    function.body.terminator.set_operands(results)
    for name, argument in zip(signature.inputs, function.arguments, strict=False):
        inner = next((Grid.of(user) for user in argument.users if user.name == "core.quantise"), None)
        if grid := grid_for(argument, inner):
            users, b = list(argument.users), Builder(function, before=function.body.first)
            argument.type = TensorType(dtype, argument.type.dims)
            reals = _signed(dequantize(b.wrap(argument), grid), grid).value
            for user in users:
                user.replace_operand(argument, reals)
        elif argument.type.dtype == F32:
            stuck.append(name)
    return stuck


def _signed(x: Tensor, grid: Grid) -> Tensor:
    """Kernels convert uint8 only to and from int8."""
    return rounded(x, grid.recast(I8)) if grid.dtype == U8 else x


def grid_at_an_end(value: Value) -> Grid | None:
    """What the levels of a function's argument or result stand for, if it has levels."""
    for way in (_moved_from, _moved_to):
        at: Value | None = value
        while at is not None and at.type.dtype == value.type.dtype:
            readers = (user for user in at.users if user.name == "core.dequantise")
            if op := at.producer("core.quantise") or next(readers, None):
                return Grid.of(op)
            at = way(at)
    return None


def _moved_from(value: Value) -> Value | None:
    op = value.producer(*_MOVES)
    return op.operands[0] if op else None


def _moved_to(value: Value) -> Value | None:
    return next((user.result for user in value.users if user.name in _MOVES), None)
