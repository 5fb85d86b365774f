"""The forms of ops that XLA's CPU compiler runs well."""

import math
from functools import reduce

from tfkiln import core
from tfkiln.core import Builder, Tensor, windows
from tfkiln.ir import Function, Op, Role
from tfkiln.ir.dims import evaluate
from tfkiln.ir.dtypes import BF16, F16, F32
from tfkiln.rewrite.rules import Rules

CPU_FORMS = Rules()

_MOST_TAPS = 128
_FEWEST_ROWS_IN_A_BATCH = 8


def multiplies_batches_in_a_loop(function: Function) -> bool:
    """Whether it does so, as a recurrent network does. That is the one case in which YNNPACK is faster than Eigen."""
    looped = (op for loop in function.body if loop.role is Role.LOOP for op in loop.walk() if op.kind == "matmul")
    return any(
        math.prod(evaluate(dim, {}) for dim in op.result.type.shape[:-1]) >= _FEWEST_ROWS_IN_A_BATCH for op in looped
    )


@CPU_FORMS.on("conv")
def depthwise_as_shifted_products(b: Builder, op: Op) -> Tensor | None:
    """XLA runs a grouped convolution one group at a time, but fuses this sum into one vectorised loop."""
    x, kernel = b.operands(op)
    *window, depth, outputs = (evaluate(dim, {}) for dim in kernel.shape)
    if depth != 1 or op.attrs["groups"] == 1 or not 0 < math.prod(window) <= _MOST_TAPS:
        return None
    shape, dtype = op.result.type.shape, F32 if x.dtype in (F16, BF16) else x.dtype
    repeated = core.broadcast_to(x[..., None], (*x.shape, outputs // x.shape[-1]))
    padded = core.pad(core.reshape(repeated, (*x.shape[:-1], outputs)), [(0, 0), *op.attrs["padding"], (0, 0)])
    padded, kernel = b.emit("barrier", padded.astype(dtype)), kernel.astype(dtype)
    taps = windows.taps(window, op.attrs["strides"], op.attrs["dilations"], shape[1:-1])
    return reduce(Tensor.__add__, (padded[index] * kernel[position] for position, index in taps)).astype(x.dtype)
