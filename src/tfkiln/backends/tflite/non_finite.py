"""Mends the float kernels that lose NaN or infinity, with a few operators that XNNPACK also runs.

It follows the choice of integer kernels, which have neither and need no mending.
"""

from collections.abc import Callable

import numpy as np

from tfkiln.backends.tflite.vocabulary import UNFUSED, tfl
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Function, Op
from tfkiln.ir.dtypes import F32


def mend_kernels(function: Function) -> None:
    for op in list(function.walk()):
        if op.name in _MENDS and op.result.type.dtype == F32:
            b, users = Builder(function, before=op.next), list(op.result.users)
            b.location = op.location
            mended = _MENDS[op.name](op, b.wrap(op.result), *b.operands(op))
            for user in users:
                user.replace_operand(op.result, mended.value)


def _exp(_: Op, y: Tensor, x: Tensor) -> Tensor:
    """exp(x) is never below x, and MAXIMUM passes on a NaN in its second operand."""
    return tfl("maximum", y.type, y, x)


def _log(_: Op, y: Tensor, x: Tensor) -> Tensor:
    """What x has above the largest float is 0, unless x is infinity or NaN."""
    excess = tfl("sub", x.type, x, x.builder.constant(np.finfo(np.float32).max, F32), fused_activation_function="RELU")
    return tfl("add", y.type, y, excess, **UNFUSED)


def _extreme(_: Op, y: Tensor, *operands: Tensor) -> Tensor:
    for x in operands:
        if x.constant is None:
            y = tfl("add", y.type, y, _zero_unless_nan(_bounded(x)), **UNFUSED)
    return y


def _reduced_extreme(op: Op, y: Tensor, x: Tensor, axes: Tensor) -> Tensor:
    return tfl("add", y.type, y, _zero_unless_nan(tfl("sum", y.type, _bounded(x), axes, **op.attrs)), **UNFUSED)


def _bounded(x: Tensor) -> Tensor:
    return tfl("relu_n1_to_1", x.type, x)


def _zero_unless_nan(bounded: Tensor) -> Tensor:
    return tfl("sub", bounded.type, bounded, bounded, **UNFUSED)


_MENDS: dict[str, Callable[..., Tensor]] = {
    "tfl.exp": _exp,
    "tfl.log": _log,
    "tfl.maximum": _extreme,
    "tfl.minimum": _extreme,
    "tfl.reduce_max": _reduced_extreme,
    "tfl.reduce_min": _reduced_extreme,
}
