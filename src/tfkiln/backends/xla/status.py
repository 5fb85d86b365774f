"""XLA cannot raise, so a function's checks become one more result, which says which of them failed first."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Block, Function, Op, Role, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dtypes import I32
from tfkiln.passes.loops import carried_values
from tfkiln.passes.partition.host_calls import HOST_CALL
from tfkiln.passes.simplify.forwarding import forward_invariants

_CHECKS = ("core.check", "core.require", HOST_CALL)


def checks_to_status(function: Function) -> list[Op]:
    """Replace the checks with a status, and give them. If there were any, the function gains an int32 result.

    The status is 0, or n if the nth check failed. A check marked `reports` gives minus the operand that it shows
    instead. A loop stops once the status is not 0. A call to the host passes the status on, which keeps such calls in
    order and lets the host skip those that come after a failure.
    """
    threader = _Threader(function)
    if _has_checks(function.body):
        for op in function.body.walk_inner_first():
            if op.role is Role.LOOP and _has_checks(op.blocks[0]):
                _rotate(function, op)
        passed = Builder(function, before=function.body.first).constant(0, I32)
        status = threader.block(function.body, passed.value)
        function.body.terminator.set_operands([*function.results, status])
        forward_invariants(function)
    return threader.checks


class _Threader:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.checks: list[Op] = []

    def block(self, block: Block, status: Value) -> Value:
        for op in block:
            if op.name == HOST_CALL:
                status = self._host_call(op, status)
            elif op.name in _CHECKS:
                status = self._check(op, status)
            elif op.role is Role.LOOP:
                status = self._loop(op, status)
            elif op.role is Role.BRANCH:
                status = carried_values.merge(op, [self.block(arm, status) for arm in op.blocks])
        return status

    def _check(self, op: Op, status: Value) -> Value:
        b = Builder(self.function, before=op)
        self.checks.append(op)
        code = -b.wrap(op.operands[1]) if op.attrs.get("reports") else len(self.checks)
        earlier = b.wrap(status)
        updated = core.select(holds(b, op) | core.not_equal(earlier, 0), earlier, code)
        op.erase()
        return updated.value

    def _host_call(self, op: Op, status: Value) -> Value:
        self.checks.append(op)
        op.attrs = op.attrs | {"code": len(self.checks)}
        op.set_operands([*op.operands, status])
        return op.add_result(status.type)

    def _loop(self, op: Op, status: Value) -> Value:
        condition, body = op.blocks
        in_condition, in_body, afterwards = carried_values.carry(op, status)
        carried_values.set_yielded(op, in_body.index, self.block(body, in_body))
        b = Builder(self.function, before=condition.terminator)
        proceed = b.wrap(condition.yielded[0]) & core.equal(b.wrap(in_condition), 0)
        condition.terminator.set_operands([proceed.value])
        return afterwards


def holds(b: Builder, op: Op) -> Tensor:
    if op.operands:
        return b.wrap(op.operands[0])
    left, right = b.from_dims(op.attrs["left"]), b.from_dims(op.attrs["right"])
    return core.equal(left, right) if op.attrs["relation"] == "==" else left <= right


def _has_checks(block: Block) -> bool:
    return any(op.name in _CHECKS for op in block.walk())


def _rotate(function: Function, loop: Op) -> None:
    """Rotate a loop, since a condition cannot pass a status on.

    It is computed before the loop and at the body's end.
    """
    condition, body = loop.blocks

    def computed(values: Sequence[Value], before: Op) -> Value:
        cloner = Cloner(dict(zip(condition.arguments, values, strict=False)))
        return cloner.inline(condition, before.block, before)[0]

    first, again = computed(loop.operands, loop), computed(body.yielded, body.terminator)
    in_condition, in_body, _ = carried_values.carry(loop, first)
    carried_values.set_yielded(loop, in_body.index, again)
    condition.terminator.set_operands([in_condition])
    for op in condition.ops()[-2::-1]:
        op.erase()
