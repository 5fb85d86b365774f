"""Inputs and outputs in int8, for devices whose sensors and callers have no floats."""

from collections.abc import Mapping

from tfkiln.core import Builder
from tfkiln.core.quantized import Grid, dequantize, quantize
from tfkiln.ir import Function, Signature, TensorType, Value
from tfkiln.ir.dtypes import F32, I8
from tfkiln.passes.quantize.ranges import Range


def take_int8_at_the_ends(function: Function, signature: Signature, ranges: Mapping[Value, Range]) -> list[str]:
    """Make the inputs and outputs int8. Gives the names of those that stay float32 because they have no range."""
    results, stuck = list(function.results), []
    for index, (name, result) in enumerate(zip(signature.outputs, results, strict=False)):
        if source := result.producer("core.dequantise"):
            results[index] = source.operands[0]
        elif grid := ranges.get(result, Range()).grid:
            b = Builder(function, before=function.body.terminator)
            results[index] = quantize(b.wrap(result), grid).value
        elif result.type.dtype == F32:
            stuck.append(name)
    function.body.terminator.set_operands(results)
    for name, argument in zip(signature.inputs, function.arguments, strict=False):
        grids = [Grid.of(user) for user in argument.users if user.name == "core.quantise"]
        if grid := grids[0] if grids else ranges.get(argument, Range()).grid:
            _take_int8(function, argument, grid)
        elif argument.type.dtype == F32:
            stuck.append(name)
    return stuck


def _take_int8(function: Function, argument: Value, grid: Grid) -> None:
    users, b = list(argument.users), Builder(function, before=function.body.first)
    argument.type = TensorType(I8, argument.type.dims)
    reals = dequantize(b.wrap(argument), grid).value
    for user in users:
        if user.name == "core.quantise" and Grid.of(user) == grid:
            user.replace([argument])
        else:
            user.replace_operand(argument, reals)


def grid_at_an_end(value: Value) -> Grid | None:
    """What the levels of a function's argument or result stand for, if it was made int8."""
    op = value.producer("core.quantise") or next((user for user in value.users if user.name == "core.dequantise"), None)
    return Grid.of(op) if op else None
