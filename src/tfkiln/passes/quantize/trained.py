"""Models that were trained with FakeQuant keep their own ranges."""

import numpy as np

from tfkiln.core import Builder, Tensor, clamp
from tfkiln.core.quantized import Grid, rounded
from tfkiln.ir import Function, Op
from tfkiln.passes.optimise import OPTIMISATIONS
from tfkiln.rewrite.rules import Rules

_rules = Rules()


def keep_trained_ranges(function: Function) -> None:
    """Use the ranges that a model was trained with.

    Weights become the rounded constants that training saw. Batch normalisation then folds into those, and their steps
    are found again when they are narrowed.
    """
    if any(op.name == "core.fake_quant" for op in function.walk()):
        _rules.apply(function)
        for optimise in OPTIMISATIONS:
            optimise(function)


@_rules.on("fake_quant")
def round_to_trained_levels(b: Builder, op: Op) -> Tensor | None:
    """fake_quant(x, low, high) -> dequantise(quantise(x)), or a constant"""
    x, low, high = b.operands(op)
    if low.constant is None or high.constant is None or op.attrs["bits"] > 8 or np.any(high.constant <= low.constant):
        return None
    first, last = int(op.attrs["narrow_range"]), (1 << op.attrs["bits"]) - 1
    scales = (high.constant - low.constant) / np.float32(last - first)
    zero = np.clip(np.floor(first - low.constant / scales + 0.5), first, last)
    levels = first - zero, last - zero
    if x.constant is not None:
        return b.constant(np.clip(np.floor(x.constant / scales + 0.5), *levels) * scales, x.dtype)
    if scales.size != 1:
        return None
    grid = Grid(scales.item(), int(zero.item()) - 128)
    if (first, last) != (0, 255):
        x = clamp(x, *(level.item() * grid.scale for level in levels))
    return rounded(x, grid)
