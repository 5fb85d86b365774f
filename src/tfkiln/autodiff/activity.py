"""Which values a gradient has to pass through."""

from collections.abc import Iterable, Iterator

from tfkiln.autodiff.marks import GIVEN
from tfkiln.ir import Op, Role, Value


def is_differentiable(value: Value) -> bool:
    return value.type.dtype.is_float or value.type.dtype.is_complex


def active_values(variables: Iterable[Value]) -> set[Value]:
    """The floating-point values that depend on `variables`, other than through a `stop_gradient`."""
    active: set[Value] = set()
    pending = list(variables)
    while pending:
        value = pending.pop()
        if value not in active and is_differentiable(value):
            active.add(value)
            pending += [successor for user in value.users for successor in _successors(user, value)]
    return active


def _successors(user: Op, value: Value) -> Iterator[Value]:
    holder = user.block.op if user.role is Role.TERMINATOR else user
    if holder is None or user.name == "core.stop_gradient" or (holder.name == GIVEN and holder is not user):
        return
    if holder.role not in (Role.LOOP, Role.BRANCH):
        yield from holder.results
        return
    for slot, operand in enumerate(user.operands):
        if operand is value:
            yield holder.results[slot]
            if holder.role is Role.LOOP:
                yield holder.blocks[1].arguments[slot]
