"""The pass that puts kernels in place of core ops."""

from tfkiln.backends.native.select.attention import select_attention, select_matmul
from tfkiln.backends.native.select.convolutions import select_layers, select_pool
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.varying_layers import select_varying_convolution
from tfkiln.ir import Function

_ONE_BY_ONE = {
    "core.avg_pool": select_pool,
    "core.conv": select_varying_convolution,
    "core.matmul": select_matmul,
    "core.max_pool": select_pool,
}


def select_kernels(function: Function, is_compact: bool = False) -> None:
    """Replace the float32 ops that have a kernel, with the neighbours that it can take in. Wide matches go first."""
    plan = Plan(function, is_compact)
    for op in plan.unclaimed("core.softmax"):
        select_attention(plan, op)
    select_layers(plan)
    for op in plan.unclaimed(*_ONE_BY_ONE):
        _ONE_BY_ONE[op.name](plan, op)
    plan.commit()
