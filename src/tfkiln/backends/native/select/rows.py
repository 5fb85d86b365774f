"""Softmax, layer normalisation, and means over whole rows."""

from tfkiln.backends.native.select.calls import struct
from tfkiln.backends.native.select.epilogues import other_operand
from tfkiln.backends.native.select.plan import Plan
from tfkiln.ir import Op, Value
from tfkiln.ir.dims import product


def select_softmax(plan: Plan, op: Op) -> None:
    *outer, columns = op.result.type.shape
    layer = struct("kiln_softmax_layer", rows=product(outer), columns=columns, x=op.operands[0], y=op.result)
    plan.call("kiln_softmax", layer, op.result, [op])


def select_layer_norm(plan: Plan, op: Op) -> None:
    *outer, columns = op.result.type.shape
    ops, vectors = [op], dict[str, Value]()
    for field, name in (("scale", "core.mul"), ("offset", "core.add")):
        user = plan.next_op(ops[-1].result)
        vector = other_operand(user, name, ops[-1].result)
        if user and vector and vector.type.shape[-1:] == (product(vector.type.shape),) == (columns,):
            vectors[field] = vector
            ops.append(user)
    x, y, epsilon = op.operands[0], ops[-1].result, float(op.attrs["epsilon"])
    layer = struct("kiln_layer_norm_layer", rows=product(outer), columns=columns, x=x, **vectors, epsilon=epsilon, y=y)
    plan.call("kiln_layer_norm", layer, y, ops)


def select_mean(plan: Plan, op: Op) -> None:
    """Over neighbouring axes that are not the last, as in global average pooling."""
    x, axes = op.operands[0], op.attrs["axes"]
    shape, first, end = x.type.shape, axes[0], axes[-1] + 1
    if end - first == len(axes) and product(shape[end:]) != 1:
        sizes = {"batch": product(shape[:first]), "rows": product(shape[first:end]), "columns": product(shape[end:])}
        plan.call("kiln_mean_of_rows", struct("kiln_mean_layer", **sizes, x=x, y=op.result), op.result, [op])
