"""Lists that grow, on a compiler that needs fixed sizes.

All the buffers of a list get one capacity. A call that outgrows it stops at once and reports how many rows it wanted.
It is then repeated with several times as many. The attempts form a geometric series, so the time stays linear.
"""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Builder
from tfkiln.ir import Function, Op, Role, TensorType, Value
from tfkiln.ir.dims import symbol_name
from tfkiln.ir.dtypes import I32

FIRST_CAPACITY = 64
_GROWTH = 4


def plan_capacities(function: Function) -> int:
    """Mark each `grow` with the `family` of buffers that must be equally long, and give the number of families.

    Buffers are also enlarged on each way into a loop or out of a branch that would otherwise change their length.
    """
    families = _families(function)
    for op in list(function.walk()):
        if op.name == "core.grow":
            op.attrs["family"] = families[op.binds[0]]
        for index, name in _bound_lengths(op):
            if name in families:
                for user in _entrances(op):
                    _enlarge(function, user, index, families[name])
    return len(set(families.values()))


def overflow_code(rows: core.Tensor, family: int, count: int) -> core.Tensor:
    """One positive int32 that says which of `count` families overflowed, and roughly by how much."""
    return core.clamp(rows, 1, I32.highest // count - 1).astype(I32) * count + family


def enlarged(capacities: Sequence[int], code: int) -> tuple[int, ...]:
    rows, family = divmod(code, len(capacities))
    larger = capacities[family] * _GROWTH
    while larger < rows:
        larger *= _GROWTH
    return (*capacities[:family], larger, *capacities[family + 1 :])


def _length(value: Value) -> str | None:
    return symbol_name(value.type.shape[0]) if value.type.shape else None


def _bound_lengths(op: Op) -> list[tuple[int, str]]:
    lengths = enumerate(map(_length, op.results)) if op.regions else ()
    return [(index, name) for index, name in lengths if name and name in op.binds]


def _entrances(op: Op) -> list[Op]:
    return [op] if op.role is Role.LOOP else [arm.terminator for arm in op.blocks]


def _families(function: Function) -> dict[str, int]:
    """Number the symbols that take their values from a `grow`; those that flow into each other share a number."""
    groups: dict[str, set[str]] = {}

    def join(name: str, others: Sequence[str | None]) -> None:
        merged = {name}.union(*(groups.get(other or "", ()) for other in (name, *others)))
        groups.update(dict.fromkeys(merged, merged))

    for _ in range(2):  # A loop's own symbols are known to be capacities only once its body has been seen.
        for op in function.body.walk_inner_first():
            if op.name == "core.grow":
                join(op.binds[0], [_length(op.operands[0])])
            for index, name in _bound_lengths(op):
                users = [*_entrances(op), op.blocks[1].terminator]
                lengths = [_length(user.operands[index]) for user in users]
                if any(length in groups for length in lengths):
                    join(name, lengths)
    leaders = sorted({min(group) for group in groups.values()})
    return {name: leaders.index(min(group)) for name, group in groups.items()}


def _enlarge(function: Function, user: Op, index: int, family: int) -> None:
    b, operands = Builder(function, before=user), list(user.operands)
    buffer, length = b.wrap(operands[index]), function.fresh_symbol()
    type = TensorType(buffer.dtype, (length, *buffer.shape[1:]))
    (grown,) = b.insert("core.grow", [buffer, b.constant(0, I32)], [type], {"family": family}, binds=(str(length),))
    operands[index] = grown.value
    user.set_operands(operands)
