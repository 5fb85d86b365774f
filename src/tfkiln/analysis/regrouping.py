"""The one rule for when a rewrite may regroup floating-point arithmetic.

Regrouping moves a result by a few units in the last place of its terms. That is harmless in an ordinary layer, whose
sums each runtime adds in an order of its own. It is a wrong answer where the model counts on exact arithmetic: a box
blur that is cast to bytes, a sum of squares under a root, a mask of -1e9. So every rewrite that regroups, on any
target, asks here about

- what follows the result: `last_bit_shows` and `noise_shows`;
- what the weights look like: `is_handmade` and `suits_winograd`;
- the size of the constants that move: the `may_` functions, which ask the other two questions as well.

What the input holds is known only at run time. The native Winograd kernel looks at each patch before it mixes it.
"""

from collections.abc import Callable, Iterator

import numpy as np

from tfkiln.ir import Array, Op, Role, Value
from tfkiln.ir.dtypes import F32, F64

_STEPS = {"floor", "ceil", "round", "sign", "rem", "floor_div", "floor_mod", "bitcast", "size", "nonzero"}
_STEPS |= {"equal", "not_equal", "less", "less_equal"}
_RANKINGS = {"arg_reduce", "argsort", "top_k"}
_POLES = {"sqrt": 0, "rsqrt": 0, "log": 0, "pow": 0, "div": 1, "atan2": 1}
"""For each, the operand to which it is endlessly sensitive near zero."""
_PRODUCTS = {"matmul", "conv", "conv_transpose", "kernel_gradient"}
_INEXACT = {"exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "logistic", "erf", "erfc", "gelu", "swish"}
_INEXACT |= {"elu", "softmax", "log_softmax", "fft", "rfft", "irfft"}
"""No two runtimes agree on the last bits of these, so no model can count on them."""
_QUANTIZERS = {"quantise", "fake_quant", "observe"}
"""A value that is halfway between two of their steps is equally well served by either."""

_LONGEST_WALK = 2000
_SAMPLED_RUNS, _RUN = 8, 256
_FEW_WEIGHTS = 64
_LARGEST_TERM = 2.0**12
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, 2.0**24


# What follows the result


def last_bit_shows(value: Value) -> bool:
    """Whether the last bit of `value` can decide a rounding, a cast or a comparison, however far away."""
    return _reaches(value, lambda op, _: _is_step(op), _blurs_last_bit)


def noise_shows(value: Value) -> bool:
    """Whether it matters if `value` is off by a rounding error of its neighbours, so that it may lose its sign, an
    exact zero, or a tie. Besides steps, that shows in a ranking and near a pole."""

    def amplifies(op: Op, operand: Value) -> bool:
        at_pole = op.kind in _POLES and op.operands[_POLES[op.kind]] is operand and not _is_positive(operand)
        return _is_step(op) or op.kind in _RANKINGS or (at_pole and not _is_whole_power(op))

    return _reaches(value, amplifies, lambda op, _: _is_ordinary_product(op))


def _reaches(start: Value, found: Callable[[Op, Value], bool], stops: Callable[[Op, Value], bool]) -> bool:
    """Follows a float through its users, into regions and round loops. A walk that grows too long assumes the worst."""
    pending, seen = [start], {start}
    while pending:
        value = pending.pop()
        if not (value.type.dtype.is_float or value.type.dtype.is_complex):
            continue
        for user in value.users:
            if found(user, value) or len(seen) > _LONGEST_WALK:
                return True
            if user.kind not in _QUANTIZERS and not stops(user, value):
                unseen = set(_carried_on(user, value)) - seen
                seen |= unseen
                pending += unseen
    return False


def _carried_on(user: Op, value: Value) -> Iterator[Value]:
    """The values that `user` makes of `value`."""
    holder = user.block.op if user.role is Role.TERMINATOR else user if user.role is Role.LOOP else None
    if holder is None:
        yield from user.results
        return
    for place, operand in enumerate(user.operands):
        if operand is value:
            yield from holder.results[place : place + 1]
            for block in holder.blocks:
                yield from block.arguments[place : place + 1]


def _is_step(op: Op) -> bool:
    """An op that is left to the host, such as one that prints or buckets a number, may be one."""
    if op.kind == "cast":
        return not (op.result.type.dtype.is_float or op.result.type.dtype.is_complex)
    return op.kind in _STEPS or (op.name.startswith("tf.") and op.role is Role.PLAIN)


def _is_whole_power(op: Op) -> bool:
    exponent = op.operands[1].constant if op.kind == "pow" else None
    return exponent is not None and bool(np.all((exponent > 0) & (exponent == np.floor(exponent))))


def _blurs_last_bit(op: Op, operand: Value) -> bool:
    if op.kind in ("add", "sub"):  # As in a residual connection.
        return any(_is_layer_output(other) for other in op.operands if other is not operand)
    return op.kind in _INEXACT or _is_ordinary_product(op)


def _is_layer_output(value: Value) -> bool:
    while (op := value.producer("core.add", "core.mul", "core.reshape")) and all(
        other.constant is not None for other in op.operands[1:]
    ):
        value = op.operands[0]
    return value.op is not None and _is_ordinary_product(value.op)


def _is_ordinary_product(op: Op) -> bool:
    """Weights that are quantised, or known only at run time, are taken to be learned."""
    return op.kind in _PRODUCTS and not any(
        weights is not None and (weights.size < _FEW_WEIGHTS or is_handmade(weights))
        for weights in map(_constant_behind, op.operands)
    )


def _is_positive(value: Value, or_zero: bool = False, depth: int = 12) -> bool:
    """Whether it stays clear of zero however its inputs are rounded, as a variance plus epsilon does."""
    if value.constant is not None:
        return bool(np.all(value.constant >= 0 if or_zero else value.constant > 0))
    op = value.op
    if op is None or depth == 0:
        return False
    if op.kind in ("exp", "logistic", "softmax"):
        return True
    if op.kind == "select":
        return all(_is_positive(arm, or_zero, depth - 1) for arm in op.operands[1:])
    if op.kind in ("abs", "dims") or (op.kind == "mul" and op.operands[0] is op.operands[1]):
        return or_zero
    if op.kind in ("reduce", "mean"):  # A sum of many squares is not near zero by accident.
        return _is_positive(op.operands[0], True, depth - 1)
    if op.kind in ("reshape", "broadcast", "transpose", "cast", "sqrt", "mul", "div"):
        return all(_is_positive(operand, or_zero, depth - 1) for operand in op.operands)
    if op.kind not in ("add", "max") or not any(_is_positive(x, or_zero, depth - 1) for x in op.operands):
        return False
    return op.kind == "max" or all(_is_positive(operand, True, depth - 1) for operand in op.operands)


# What the weights look like


def _constant_behind(value: Value) -> Array | None:
    while view := value.producer("core.reshape", "core.transpose", "core.broadcast"):
        value = view.operands[0]
    return value.constant


def is_handmade(weights: Array) -> bool:
    """Whether weights look written down and not learned: a few sizes repeated, or small multiples of a power of two.

    Sums with such weights are often exact, in any order, and models count on that. Only a sample is read.
    """
    if weights.size > _SAMPLED_RUNS * _RUN:
        starts = np.linspace(0, weights.size - _RUN, _SAMPLED_RUNS, dtype=np.intp)
        weights = weights.flat[np.add.outer(starts, np.arange(_RUN))]
    sizes = np.abs(weights[weights != 0]).astype(np.float64)
    if sizes.size == 0 or not np.isfinite(sizes).all():
        return True
    steps = np.ldexp(sizes, 12 - np.frexp(sizes.max())[1])
    # Weights that were trained to a few bits repeat too, but they are many, and of both signs.
    may_be_quantized = weights.size >= _FEW_WEIGHTS and weights.min() < 0 < weights.max()
    few = 2 if may_be_quantized else min(16, sizes.size // 2)
    return bool((steps == np.rint(steps)).all()) or len(np.unique(sizes)) <= few


def suits_winograd(kernel: Array) -> bool:
    """Whether a kernel of (taps, channels, outputs) leaves nothing to notice if each output is off by a rounding error
    of the whole patch. A filter of one sign promises the sign of its result, and a masked tap promises independence."""
    highest, lowest = kernel.max(1), kernel.min(1)
    sizes = np.maximum(highest, -lowest)
    largest = float(sizes.max())
    if not _SMALLEST_SCALE < largest < _LARGEST_SCALE or is_handmade(kernel):
        return False
    is_alive = sizes.max(0) > largest / _LARGEST_TERM
    has_one_sign = (highest.max(0) <= 0) | (lowest.min(0) >= 0)
    has_masked_tap = sizes.min(0) == 0
    return not np.any(is_alive & (has_one_sign | has_masked_tap))


# The constants that move


def may_fold_scale(weights: Array, scale: Array, result: Value) -> bool:
    """Whether `result`, which is a product with `weights` times `scale`, may be a product with their product."""
    sizes = np.abs(scale)
    if not _SMALLEST_SCALE <= sizes.max(initial=0) <= _LARGEST_SCALE or not _stays_in_range(weights, scale):
        return False
    is_exact = np.all(np.frexp(sizes)[0] == 0.5)
    return bool(is_exact) or not (is_handmade(weights) or last_bit_shows(result))


def _stays_in_range(weights: Array, scale: Array) -> bool:
    """Weights that decay has left at the bottom of the range, as in a dead channel, may drop out of it."""
    limits = np.finfo(scale.dtype)
    sizes = np.abs(scale)
    largest = max(float(weights.max(initial=0)), -float(weights.min(initial=0))) * float(sizes.max())
    if not float(limits.tiny) * _LARGEST_SCALE < largest < float(limits.max) / _LARGEST_SCALE:
        return False
    if np.all((sizes >= _SMALLEST_SCALE) | (sizes == 0)):
        return True
    with np.errstate(under="ignore"):
        is_lost = (np.abs(weights * scale) < limits.tiny) & (sizes != 0)
    return not np.any(is_lost & (np.abs(weights) > limits.tiny * _LARGEST_SCALE))


def may_distribute(weights: Array, result: Value) -> bool:
    """Whether a product with `weights` may change places with a sum or a weighted mean, on the way to `result`."""
    return not is_handmade(weights) and not noise_shows(result)


def may_invert(divisor: float, result: Value) -> bool:
    """Whether `result`, which is a quotient, may be a product with the reciprocal."""
    return _SMALLEST_SCALE <= abs(divisor) <= _LARGEST_SCALE and not last_bit_shows(result)


def may_move_terms(weights: Value | Array | None, result: Value, *terms: Array) -> bool:
    """Whether constant `terms` may join a product's sum earlier than the model adds them, on the way to `result`.

    A large term rounds away what is added after it, and masks and rounding tricks are made of that.
    """
    if result.type.dtype.is_integer:
        return True
    if result.type.dtype not in (F32, F64) or not all(np.all(np.abs(term) <= _LARGEST_TERM) for term in terms):
        return False
    known = _constant_behind(weights) if isinstance(weights, Value) else weights
    if known is None or (known.size >= _FEW_WEIGHTS and not is_handmade(known)):
        return True  # There is no exact sum to preserve.
    return not last_bit_shows(result) and (not is_handmade(known) or all(map(_is_whole, terms)))


def _is_whole(array: Array) -> bool:
    return bool(np.all(array == np.rint(array)))


def may_merge_constants(inner: Op, outer: Op) -> bool:
    """Whether (x + c) + d may be x + (c + d), or the same with products and quotients."""
    constants = [_constant_behind(operand) for op in (inner, outer) for operand in op.operands]
    sizes = [np.abs(constant) for constant in constants if constant is not None]
    if outer.kind in ("add", "sub"):
        in_range = all(np.all(size <= _LARGEST_TERM) for size in sizes)
    else:
        in_range = all(np.all((size <= _LARGEST_SCALE) & ((size >= _SMALLEST_SCALE) | (size == 0))) for size in sizes)
    return in_range and not last_bit_shows(outer.result)
