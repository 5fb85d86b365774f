"""Rounding to the levels of a quantised type while staying in floats, as models are trained to expect."""

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define, same_type
from tfkiln.core.elementwise import clamp, equal, floor, select
from tfkiln.core.rounding import round_half_away, unfused
from tfkiln.core.tensor import Tensor


def nudged(low: Tensor, high: Tensor, bits: int, narrow_range: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The range moved so that zero is one of its levels, and the step between levels. A range of [0, 0] stays."""
    first, last = int(narrow_range), (1 << bits) - 1
    is_unset = equal(low, 0) & equal(high, 0)
    step = select(is_unset, 1, (high - low) / (last - first))
    zero = round_half_away(clamp(first - low / step, first, last))
    return (first - zero) * step, select(is_unset, 0, (last - zero) * step), step


def _expand_fake_quant(
    _: Builder, x: Tensor, low: Tensor, high: Tensor, bits: int, narrow_range: bool, by_inverse: bool
) -> Tensor:
    least, most, step = nudged(low, high, bits, narrow_range)
    inverse = select(equal(low, high), 1, ((1 << bits) - 1 - int(narrow_range)) / (high - low))

    def in_steps(distance: Tensor) -> Tensor:
        return unfused(distance * inverse) if by_inverse else distance / step

    return floor(in_steps(clamp(x, least, most) - least) - floor(in_steps(-least) + 0.5) + 0.5) * step


define("fake_quant", same_type, expand=_expand_fake_quant)


def fake_quant(x: Tensor, low: Tensor, high: Tensor, bits: int, narrow_range: bool, by_inverse: bool = False) -> Tensor:
    """Round `x` to one of `2 ** bits` levels from `low` to `high`, which are scalars or vectors along the last axis.

    One of TensorFlow's kernels divides by the step, and the others multiply by its inverse, as `by_inverse` asks. The
    choice decides ties, and that matters because pixels scaled to [-1, 1] are all ties.
    """
    return x.builder.emit("fake_quant", x, low, high, bits=bits, narrow_range=narrow_range, by_inverse=by_inverse)
