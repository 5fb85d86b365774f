"""Uses a value directly where it was only being passed along."""

from collections.abc import Callable

from tfkiln.ir import Function, Op, Role, Value
from tfkiln.passes.loops import carried_values


def forward_identities(function: Function, wanted: Callable[[Op], bool] = lambda _: True) -> None:
    """Remove identities, and so the copies between devices that they stand for: there is one address space."""
    for op in function.walk():
        if op.role is Role.IDENTITY and len(op.operands) == len(op.results) and wanted(op):
            op.replace(op.operands)


def forward_invariants(function: Function) -> bool:
    """Use directly a value that a loop carries unchanged, or that every arm of a branch yields."""
    changed = False
    for op in function.body.walk_inner_first():
        if op.role in (Role.LOOP, Role.BRANCH) and not op.binds and (same := _unchanged(op)):
            for index, value in same.items():
                op.results[index].replace_uses(value)
                if op.role is Role.LOOP:
                    for block in op.blocks:
                        block.arguments[index].replace_uses(value)
            carried_values.drop(op, same)
            changed = True
    return changed


def _unchanged(op: Op) -> dict[int, Value]:
    if op.role is Role.BRANCH:
        columns = enumerate(zip(*(block.yielded for block in op.blocks), strict=True))
        return {index: values[0] for index, values in columns if len(values) > 1 and len(set(values)) == 1}
    body = op.blocks[1]
    slots = enumerate(zip(op.operands, body.arguments, body.yielded, strict=False))
    return {index: initial for index, (initial, before, after) in slots if after in (before, initial)}
