"""Rewrites around `quantise`, before lowering, that let each integer unit become one operator."""

from tfkiln.core import Builder, Tensor, reshape
from tfkiln.core.quantized import Grid, grid_of, quantize
from tfkiln.ir import Op
from tfkiln.passes.quantize.levels import chain_between_bytes, moved_levels, tabulated
from tfkiln.passes.quantize.units import has_kernel, integer_operands
from tfkiln.passes.simplify import quantized_rules
from tfkiln.rewrite.rules import Rules

rules, for_micro = Rules(quantized_rules.rules), Rules()

_SEVERAL_OPERATORS = ("gather", "reverse", "broadcast", "dynamic_slice", "dynamic_update_slice", "select")


@rules.on("quantise")
def move_levels(b: Builder, op: Op) -> Tensor | None:
    """Other moves stay in float for now, where they can still merge with the operators beside them."""

    def is_wanted(move: Op) -> bool:
        changes_grid = any(grid_of(x) != Grid.of(op) for x in integer_operands(move))
        return move.kind in _SEVERAL_OPERATORS or (changes_grid and move.kind in ("reshape", "transpose", "concat"))

    return moved_levels(b, op, is_wanted)


@rules.on("quantise")
def look_up_what_has_no_kernel(b: Builder, op: Op) -> Tensor | None:
    chain = chain_between_bytes(op)
    return tabulated(b, op, chain) if chain and not all(map(has_kernel, chain[1:])) else None


@for_micro.on("quantise")
def look_up_what_micro_lacks(b: Builder, op: Op) -> Tensor | None:
    chain = chain_between_bytes(op)
    return tabulated(b, op, chain) if chain and any(step.kind in ("gelu", "exp") for step in chain) else None


@rules.on("quantise")
def reshape_before_rounding(b: Builder, op: Op) -> Tensor | None:
    """quantise(reshape(dequantise(quantise(mean(x))))) -> quantise(reshape(mean(x))), so the mean can keep its axes"""
    value = op.operands[0]
    for name in ("core.reshape", "core.dequantise", "core.quantise"):
        step = value.producer(name)
        if step is None or not value.sole_user or (step.kind != "reshape" and Grid.of(step) != Grid.of(op)):
            return None
        value = step.operands[0]
    is_reduction = value.producer("core.mean", "core.reduce")
    return quantize(reshape(b.wrap(value), op.result.type.shape), Grid.of(op)) if is_reduction else None
