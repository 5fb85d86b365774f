"""Finds the functions of one value that have no integer kernel, such as softplus. A table of 256 can stand for each."""

from collections.abc import Iterator
from typing import NamedTuple

from tfkiln.core import definition_of
from tfkiln.ir import Function, Op, TensorType, Value
from tfkiln.ir.dtypes import F32
from tfkiln.passes.quantize.units import has_kernel


class Curve(NamedTuple):
    """`ops`, in order, compute the result of the last from `source` and scalars alone. `users` read that result."""

    source: Value
    ops: list[Op]
    users: list[Op]


def curves(function: Function) -> Iterator[Curve]:
    sources: dict[Value, Value] = {}
    steps: dict[Value, list[Op]] = {}
    for op in function.walk():
        definition, varying = definition_of(op), [x for x in op.operands if x.constant is None or x.constant.size != 1]
        roots = {sources.get(x, x) for x in varying}
        if definition is None or not definition.elementwise or len(roots) != 1:
            continue
        (root,) = roots
        if root.type == TensorType(F32, op.result.type.dims) and root.constant is None:
            sources[op.result] = root
            steps[op.result] = list(dict.fromkeys([*(step for x in varying for step in steps.get(x, ())), op]))
    for value, ops in steps.items():
        users = [user for user in value.users if sources[value] not in map(sources.get, user.results)]
        if users and value.type.dtype == F32 and not all(map(has_kernel, ops)):
            yield Curve(sources[value], ops, users)
