"""Finds the tensors that would lose too much, by rounding them in a copy of the model and judging its outputs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from tfkiln.core import Builder
from tfkiln.core.quantized import Grid, NarrowWeights, rounded
from tfkiln.ir import Function, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.passes.quantize.units import LAYERS

Roundings: TypeAlias = Mapping[Value, Grid | NarrowWeights]


def sensitive_values(function: Function, roundings: Roundings, is_good: Callable[[Function], bool]) -> set[Value]:
    """Those whose rounding alone spoils the outputs. A group that does no harm together is cleared in one trial.

    The weights of a layer that reads such a value count too, since a kernel for narrow weights may round its input.
    """
    found, groups = set[Value](), [list(roundings)]
    while groups:
        group = groups.pop()
        if not group or is_good(_rounded(function, {value: roundings[value] for value in group})):
            continue
        if len(group) == 1:
            found.update(group)
        else:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return found | {user.operands[1] for value in found for user in value.users if user.name in LAYERS}


def _rounded(function: Function, roundings: Roundings) -> Function:
    cloner = Cloner()
    copy = replace(function, region=cloner.region(function.region))
    for original, form in roundings.items():
        value = cloner[original]
        users, b = list(value.users), Builder(copy, before=value.op.next if value.op else value.block.first)
        coarse = rounded(b.wrap(value), form) if isinstance(form, Grid) else form.emit(b)
        for user in users:
            user.replace_operand(value, coarse.value)
    return copy
