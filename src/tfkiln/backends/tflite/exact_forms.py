"""Slower forms of the ops that XNNPACK approximates, for where the last bit shows."""

import numpy as np

from tfkiln import core
from tfkiln.analysis.regrouping import last_bit_shows
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op
from tfkiln.ir.dtypes import F32
from tfkiln.rewrite.rules import Rules

rules = Rules()


@rules.on("sqrt")
def root_as_power(b: Builder, op: Op) -> Tensor | None:
    """sqrt(x) -> x ** 0.5, since XNNPACK's root of 57 * 57 is less than 57"""
    (x,) = b.operands(op)
    if x.dtype != F32 or not last_bit_shows(op.result):
        return None
    return core.select(x < 0, np.nan, b.elementwise("pow", x, 0.5))
