"""Moves the reads and writes of variables out of regions, which then take and give values instead."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tfkiln.ir import Block, Function, Op, Role, TensorType, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.passes.loops import carried_values
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.state.aliases import is_handle

READ, ASSIGN = "tf.ReadVariableOp", "tf.AssignVariableOp"


@dataclass
class Accesses:
    """What a block does to one variable: it may read the value on entry, and it may write another for its exit."""

    read: Op | None = None
    write: Op | None = None

    @property
    def value(self) -> Value:
        """The variable's value after these accesses."""
        if self.write:
            return self.write.operands[1]
        assert self.read
        return self.read.result

    def dissolve(self, incoming: Value | None) -> Value | None:
        """Erase the accesses, given the variable's value on entry to the block. Gives its value on exit."""
        if self.read:
            assert incoming
            self.read.replace([incoming])
        if not self.write:
            return incoming
        outgoing = self.write.operands[1]
        self.write.erase()
        return outgoing


def forward_accesses(block: Block, handles: Collection[Value]) -> dict[Value, Accesses]:
    """Leave at most one read and then one write of each handle. No op in between may see the variables."""
    found: dict[Value, Accesses] = {}
    for op in block:
        if op.name not in (READ, ASSIGN) or op.operands[0] not in handles:
            continue
        accesses = found.setdefault(op.operands[0], Accesses())
        if op.name == ASSIGN:
            if accesses.write:
                accesses.write.erase()
            accesses.write = op
        elif accesses.read or accesses.write:
            op.replace([accesses.value])
        else:
            accesses.read = op
    return found


def lift_all(function: Function, handles: Iterable[Value]) -> None:
    """Leave the accesses of each handle in the block that defines it. Only reads and writes may use the handles."""
    order = {handle: index for index, handle in enumerate(handles)}
    if not order:
        return
    for op in function.body.walk_inner_first():
        if op.regions:
            lift(op, sorted(filter(order.__contains__, _accessed_in(op)), key=order.__getitem__))


def lift(op: Op, handles: list[Value] | None = None) -> None:
    """Read before a loop, a branch or an op with one region, and write after it. Lift from inner ops first.

    By default this is done for each handle that `op` only reads and writes. Different handles must not be aliases.
    """
    slots = capture_carried_handles(op) if op.role is Role.LOOP and handles is None else {}
    if handles is None:
        handles = [handle for handle in _in_order(_accessed_in(op)) if _is_only_accessed(handle, op)]
    if op.role is Role.LOOP:
        _lift_from_loop(op, handles, slots)
    elif handles:
        _lift_from_arms(op, handles)


def _accessed_in(op: Op) -> list[Value]:
    """The handles from outside that are read or written directly in `op`'s blocks."""
    blocks = op.blocks
    handles = (inner.operands[0] for block in blocks for inner in block if inner.name in (READ, ASSIGN))
    return [handle for handle in dict.fromkeys(handles) if handle.block not in blocks]


def _in_order(handles: list[Value]) -> list[Value]:
    def position(handle: Value) -> tuple[int, int]:
        return handle.block.ops().index(handle.op) if handle.op else -1, handle.index

    return sorted(handles, key=position)


def _is_only_accessed(handle: Value, op: Op) -> bool:
    return all(user.name in (READ, ASSIGN) and user.block.op is op for user in handle.users if user.is_inside(op))


def _lift_from_arms(op: Op, handles: list[Value]) -> None:
    before, after = Emitter.ahead_of(op), Emitter.behind(op)
    arms = [forward_accesses(block, set(handles)) for block in op.blocks]
    for handle in handles:
        accesses = [arm.get(handle, Accesses()) for arm in arms]
        type, is_written = _value_type(handle, accesses), any(arm.write for arm in accesses)
        is_needed = any(arm.read or not arm.write for arm in accesses)
        incoming = before.value(READ, [handle], type) if is_needed else None
        outgoing = [arm.dissolve(incoming) for arm in accesses]
        if is_written:
            after.op(ASSIGN, [handle, carried_values.merge(op, [value for value in outgoing if value], type)])


def _lift_from_loop(loop: Op, handles: list[Value], slots: dict[Value, int]) -> None:
    condition, body = loop.blocks
    if any(op.name == ASSIGN and op.operands[0] in handles for op in condition):
        _test_at_the_end(loop)
    before, after = Emitter.ahead_of(loop), Emitter.behind(loop)
    tested, stepped = (forward_accesses(block, set(handles)) for block in loop.blocks)
    for handle in handles:
        test, step = tested.get(handle, Accesses()), stepped.get(handle, Accesses())
        if not (test.read or step.read or step.write):
            continue
        initial = before.value(READ, [handle], _value_type(handle, [test, step]))
        if not step.write and handle not in slots:
            test.dissolve(initial)
            step.dissolve(initial)
            continue
        slot = _carry_in_place(loop, slots.pop(handle), initial) if handle in slots else _carry(loop, initial)
        test.dissolve(condition.arguments[slot])
        carried_values.set_yielded(loop, slot, step.dissolve(body.arguments[slot]) or initial)
        if step.write:
            after.op(ASSIGN, [handle, loop.results[slot]])
    carried_values.drop(loop, set(slots.values()))


def _carry(loop: Op, initial: Value) -> int:
    carried_values.carry(loop, initial)
    return len(loop.results) - 1


def _carry_in_place(loop: Op, slot: int, initial: Value) -> int:
    loop.set_operands([initial if index == slot else operand for index, operand in enumerate(loop.operands)])
    for values in (loop.results, *(block.arguments for block in loop.blocks)):
        values[slot].type = initial.type
    return slot


def capture_carried_handles(loop: Op) -> dict[Value, int]:
    """Use directly the handles that a loop carries unchanged. Gives the positions that are then unused."""
    body = loop.blocks[1]
    slots: dict[Value, int] = {}
    for slot, handle in enumerate(loop.operands):
        if is_handle(handle) and body.yielded[slot] in (handle, body.arguments[slot]):
            for values in (loop.results, *(block.arguments for block in loop.blocks)):
                values[slot].replace_uses(handle)
            carried_values.set_yielded(loop, slot, body.arguments[slot])
            slots.setdefault(handle, slot)
    return slots


def _test_at_the_end(loop: Op) -> None:
    """Rotate a loop whose condition writes, since a condition can yield no state.

    It then runs before the loop and at the end of the body.
    """
    condition, body = loop.blocks

    def test(carried: Iterable[Value], before: Op) -> Value:
        return Cloner(dict(zip(condition.arguments, carried, strict=True))).inline(condition, before.block, before)[0]

    first, following = test(loop.operands, loop), test(body.yielded, body.terminator)
    slot = _carry(loop, first)
    carried_values.set_yielded(loop, slot, following)
    condition.terminator.set_operands([condition.arguments[slot]])
    for op in reversed(condition.ops()[:-1]):
        op.erase()


def _value_type(handle: Value, accesses: Iterable[Accesses]) -> TensorType:
    if handle.type.dtype.subtypes:
        return handle.type.dtype.subtypes[0]
    types = [arm.value.type for arm in accesses if arm.read or arm.write]
    return types[0] if len(set(types)) == 1 else TensorType(types[0].dtype)
