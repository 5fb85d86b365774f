"""Mends the float kernels that lose NaN, with a few operators that XNNPACK also runs.

MAXIMUM and MINIMUM pass on a NaN in their second operand, which is how one is put back. An ADD would not do: without
XNNPACK it turns infinity into the largest float. This follows the choice of integer kernels, which need no mending.
"""

from collections.abc import Callable

from tfkiln.backends.tflite.vocabulary import UNFUSED, tfl
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Function, Op
from tfkiln.ir.dtypes import F32


def keep_nans(function: Function) -> None:
    for op in list(function.walk()):
        if op.name in _MENDS and op.result.type.dtype == F32:
            b, users = Builder(function, before=op.next), list(op.result.users)
            b.location = op.location
            mended = _MENDS[op.name](op, b.wrap(op.result), *b.operands(op))
            for user in users:
                user.replace_operand(op.result, mended.value)


def _exp(_: Op, result: Tensor, x: Tensor) -> Tensor:
    """exp(x) is never below x."""
    return tfl("maximum", result.type, result, x)


def _extreme(op: Op, result: Tensor, x: Tensor, y: Tensor) -> Tensor:
    for limit, other in ((x, y), (y, x)):
        if limit.constant is not None and limit.type.dims == ():
            op.set_operands([limit.value, other.value])
            return result
    return _with_nans_of(result, tfl("add", result.type, _bounded(x), _bounded(y), **UNFUSED))


def _reduced_extreme(op: Op, result: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    return _with_nans_of(result, tfl("sum", result.type, _bounded(x), axes, **op.attrs))


def _bounded(x: Tensor) -> Tensor:
    """So that only NaN makes a sum NaN, and infinities of both signs do not."""
    return tfl("relu6", x.type, x)


def _with_nans_of(result: Tensor, sums: Tensor) -> Tensor:
    lowest = tfl("minimum", sums.type, sums.builder.constant(F32.lowest, F32), sums)
    return tfl("maximum", result.type, result, lowest)


_MENDS: dict[str, Callable[..., Tensor]] = {
    "tfl.exp": _exp,
    "tfl.maximum": _extreme,
    "tfl.minimum": _extreme,
    "tfl.reduce_max": _reduced_extreme,
    "tfl.reduce_min": _reduced_extreme,
}
