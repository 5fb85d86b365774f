"""Rewrites that keep a quantised model in bytes between its layers, and widen the weights of its float layers."""

import math

from tfkiln import core
from tfkiln.backends.native import vocabulary
from tfkiln.core import Builder, Tensor
from tfkiln.core.definitions import DEFINITIONS
from tfkiln.core.quantized import NarrowWeights, grid_of
from tfkiln.ir import Op, TensorType
from tfkiln.passes.quantize.levels import chain_between_bytes, moved_levels, tabulated
from tfkiln.passes.simplify import quantized_rules
from tfkiln.rewrite.rules import Rules

rules, for_speed, for_size = Rules(quantized_rules.rules), Rules(), Rules()

_CHEAP = ("dequantise", "add", "sub", "mul", "neg", "abs", "clamp", "max", "min", "leaky_relu")
"""A few of these on whole vectors are quicker than looking each element up."""

_FEWEST_TO_LOOK_UP = 256
_FEWEST_TO_KEEP_NARROW = 2**16
"""Fewer weights than this stay in the cache, where widening them would only cost time."""


@rules.on("quantise")
def move_levels(b: Builder, op: Op) -> Tensor | None:
    return moved_levels(b, op)


@rules.on("quantise")
def look_up_activation(b: Builder, op: Op) -> Tensor | None:
    chain, size = chain_between_bytes(op), b.wrap(op.result).size
    if not chain or (isinstance(size, int) and size < _FEWEST_TO_LOOK_UP):
        return None
    is_cheap = all(step.kind in _CHEAP for step in chain) and op.attrs.get("rounding") != "fixed_point"
    return None if is_cheap else tabulated(b, op, chain)


@rules.on("avg_pool")
def average_in_a_nest(b: Builder, op: Op) -> Tensor | None:
    """A nest reads the levels where they lie. The kernel would need them all as floats first."""
    (x,), window = b.operands(op), op.attrs["window"]
    if not grid_of(x.value) or any(pair != (0, 0) for pair in op.attrs["padding"]):
        return None
    shape, steps = op.result.type.shape, {"strides": op.attrs["strides"], "dilations": (1,) * len(window)}
    (seen,) = b.insert(vocabulary.WINDOWS, [x], [TensorType(x.dtype, (*shape[:-1], *window, shape[-1]))], steps)
    return core.reduce(seen, "sum", range(x.rank - 1, seen.rank - 1)) / math.prod(window)


@for_speed.on("widen_weights")
def widen_once(b: Builder, op: Op) -> Tensor | None:
    """For the float layers that would gain nothing from narrow weights, or would have to widen them in every call."""
    weights, users = NarrowWeights.of(op.result), op.result.users
    assert weights is not None
    is_read_narrow = all(user.kind in ("conv", "matmul") and user.operands[1] is op.result for user in users)
    is_few_halves = weights.scales is None and weights.values.size < _FEWEST_TO_KEEP_NARROW
    return b.emit("constant", value=weights.widened()) if is_few_halves or not is_read_narrow else None


@for_size.on("widen_weights")
def widen_in_each_call(b: Builder, op: Op) -> Tensor:
    """For the weights that no kernel reads narrow. Behind a view, they are not folded into floats."""
    (values, *scales), expand = b.operands(op), DEFINITIONS[op.name].expand
    assert expand is not None
    hidden = values if values.size == 1 else b.insert(vocabulary.VIEW, [values], [values.type], {"offset": 0})[0]
    widened: Tensor = expand(b, hidden, *scales, **op.attrs)
    return widened
