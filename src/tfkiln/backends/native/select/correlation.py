"""The gradient of a convolution with respect to its kernel, for `kernels/correlation.h`."""

from tfkiln import core
from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.select.calls import struct
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.windows import MOST_AXES, Axis, Window
from tfkiln.ir import Op, TensorType
from tfkiln.ir.dims import evaluate
from tfkiln.ir.dtypes import F32

_MOST_PARTS, _MOST_PARTIAL_SUMS = 8, 2**18
_SCRATCH_FLOATS = 2**14


def select_correlation(plan: Plan, op: Op) -> None:
    """One with groups is left to its expansion."""
    type, attrs, b = op.result.type, op.attrs, plan.builder(op)
    if attrs["groups"] > 1 or not type.is_static or 0 in type.shape or len(attrs["window"]) > MOST_AXES:
        return
    b.location = op.location
    x, gradient = b.operands(op)
    x = core.pad(x, [(0, 0), *attrs["padding"], (0, 0)])
    axes = list(map(Axis, x.shape[1:-1], gradient.shape[1:-1], attrs["window"], attrs["strides"], attrs["dilations"]))
    window = Window(x.value, (*[Axis()] * (MOST_AXES - len(axes)), *axes))
    parts = max(1, min(_MOST_PARTS, _MOST_PARTIAL_SUMS // evaluate(b.wrap(op.result).size, {})))
    (sums,) = b.insert(vocabulary.EMPTY, [], [TensorType(F32, (parts, *type.shape))], {})
    described = struct(
        "kiln_correlation_layer",
        window=window.describe(),
        x=x.value,
        gradient=gradient.value,
        columns=type.shape[-1],
        parts=parts,
        y=sums.value,
    )
    plan.call("kiln_correlate", described, sums.value, [op], _SCRATCH_FLOATS)
    op.result.replace_uses(core.reduce(sums, "sum", [0]).value)
