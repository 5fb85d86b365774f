"""The pass that puts kernels in place of core ops."""

from tfkiln.backends.native.select.attention import select_attention
from tfkiln.backends.native.select.best_column import select_best_column
from tfkiln.backends.native.select.calls import struct
from tfkiln.backends.native.select.chains import call_in_chains
from tfkiln.backends.native.select.concatenation import concatenate_in_place
from tfkiln.backends.native.select.correlation import select_correlation
from tfkiln.backends.native.select.epilogues import Epilogue, follow_prologue
from tfkiln.backends.native.select.integer import select_integer_layer
from tfkiln.backends.native.select.layers import Layer
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.products import find_product, give_weights
from tfkiln.backends.native.select.sliding import find_pool
from tfkiln.backends.native.select.winograd import select_winograd
from tfkiln.ir import Function
from tfkiln.ir.dims import product

_FINDERS = {
    "core.conv": find_product,
    "core.matmul": find_product,
    "core.avg_pool": find_pool,
    "core.max_pool": find_pool,
}


def select_kernels(function: Function, is_compact: bool = False, is_microcontroller: bool = False) -> None:
    """Replace the ops that have a kernel, with the neighbours that it can take in. Wide matches go first."""
    plan = Plan(function, is_compact)
    for op in plan.unclaimed("core.conv", "core.matmul"):
        select_integer_layer(plan, op, is_microcontroller)
    plan.commit()
    if not is_compact:  # The whole would hold its memory for longer.
        concatenate_in_place(function)
    plan, layers = Plan(function, is_compact), []
    for op in plan.unclaimed("core.softmax"):
        select_attention(plan, op)
    for op in plan.unclaimed("core.kernel_gradient"):
        select_correlation(plan, op)
    for op in plan.unclaimed(*_FINDERS):
        if layer := _FINDERS[op.name](plan, op):
            layer.take_write(plan)
            plan.claimed.update(layer.ops)
            layers.append(layer)
    chainable = [layer for layer in layers if layer.kernel != "kiln_dense" or _choose_algorithm(plan, layer)]
    prologues = [prologue for layer in chainable if (prologue := _find_prologue(plan, layer))]
    call_in_chains(plan, [*chainable, *prologues])
    plan.commit()


def _choose_algorithm(plan: Plan, layer: Layer) -> bool:
    """Says whether the product is still to be called, as one that may join a chain."""
    if select_winograd(plan, layer) or select_best_column(plan, layer):
        return False
    give_weights(plan, layer)
    return True


def _find_prologue(plan: Plan, layer: Layer) -> Layer | None:
    assert layer.x
    x = layer.x.start.value
    *outer, columns = x.type.shape or (1,)
    if x.sole_user is None or columns != layer.x.row or not isinstance(columns, int):
        return None
    found = follow_prologue(plan, x, x.sole_user, columns)
    if found is None:
        return None
    ops, work = found
    plan.claimed.update(ops)
    prologue = Layer("kiln_elementwise", ops[0], product(outer), columns, None, Epilogue(x, ops, map=work))
    prologue.fields["weights"] = struct(columns=columns)
    return prologue
