"""The backward pass: carries gradients from a block's results back to what it uses."""

from typing import Any

from tfkiln import core
from tfkiln.autodiff.adjoints import Adjoints, refitted
from tfkiln.autodiff.marks import GIVEN, REFUSED
from tfkiln.autodiff.protocol import RULES, Step
from tfkiln.core import Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Block, Op, Role, Value
from tfkiln.ir.dependencies import values_used


def backward(block: Block, adjoints: Adjoints) -> None:
    """`adjoints.replay` must already have run `block` forwards, and recorded its loops."""
    for op in reversed(block):
        if any(result in adjoints.sums for result in op.results):
            adjoints.replay.b.location = op.location
            _check_differentiable(op)
            if op.role is Role.LOOP:
                _loop(op, adjoints)
            elif op.role is Role.BRANCH:
                _branch(op, adjoints)
            elif op.name == GIVEN:
                _given(op, adjoints)
            else:
                _plain(op, adjoints)


def _check_differentiable(op: Op) -> None:
    if op.name == REFUSED:
        raise UnsupportedError(f"{op.location}: {op.attrs['cause']}", op.attrs["remedy"])
    has_rule = op.regions or op.name in RULES
    if not has_rule or any(value.type.dims is None for value in (*op.operands, *op.results)):
        raise UnsupportedError(
            f"{op.location}: {op.location.kind or op.kind} has no gradient here.",
            "Put tf.stop_gradient after it, or give the model's inputs a rank with --shape.",
        )


def _given(op: Op, adjoints: Adjoints) -> None:
    gradients = adjoints.replay.given(op.blocks[0], *map(adjoints.total, op.results))
    for place, gradient in zip(op.attrs["targets"], gradients, strict=False):
        adjoints.add(op.operands[place], gradient)


def _plain(op: Op, adjoints: Adjoints) -> None:
    replay = adjoints.replay
    operands = [replay[operand] for operand in op.operands]
    step = Step([replay[op.result]], [adjoints.sums.pop(op.result)], replay.attrs(op))
    needed = {position for position, value in enumerate(op.operands) if value in replay.active}
    for position, gradient in RULES[op.name].apply(step, operands, needed):
        adjoints.add(op.operands[position], gradient)


def _captured(op: Op, adjoints: Adjoints) -> list[Value]:
    """The active values from outside that a loop's body, or a branch's arms, use."""
    blocks = op.blocks[1:] if op.role is Role.LOOP else op.blocks
    used = (value for block in blocks for inner in block for value in values_used(inner) if value.block is not block)
    return [value for value in dict.fromkeys(used) if value in adjoints.replay.active]


def _branch(op: Op, adjoints: Adjoints) -> None:
    """A second branch runs the arm that was taken forwards again, and then backwards."""
    captured = _captured(op, adjoints)

    def reverse(arm: Block) -> list[Tensor]:
        inner = Adjoints(adjoints.replay.rerun())
        inner.sums = {value: adjoints.sums[value] for value in captured if value in adjoints.sums}
        inner.replay.block(arm)
        for result, value in zip(op.results, arm.yielded, strict=True):
            if result in adjoints.sums:
                inner.add(value, refitted(adjoints.sums[result], inner.replay[value].shape))
        backward(arm, inner)
        return list(map(inner.total, captured))

    then, otherwise = op.blocks
    totals = core.branch(adjoints.replay[op.operands[0]], lambda: reverse(then), lambda: reverse(otherwise))
    adjoints.sums.update(zip(captured, totals, strict=True))


def _loop(op: Op, adjoints: Adjoints) -> None:
    """A second loop visits the iterations from last to first, and sums the captured values' gradients."""
    replay, body = adjoints.replay, op.blocks[1]
    tape, captured = replay.tapes[op], _captured(op, adjoints)
    slots = [slot for slot, argument in enumerate(body.arguments) if argument in replay.active]

    def reverse(done: Tensor, *sums: Any) -> list[Tensor]:
        known = {value: items.peek(tape.trip_count - 1 - done) for value, items in tape.lists.items()}
        iteration = replay.rerun(known)
        iteration.block(body, *(known[argument] for argument in body.arguments))
        inner = Adjoints(iteration, dict(zip(captured, sums[len(slots) :], strict=True)))
        for slot, gradient in zip(slots, sums, strict=False):
            inner.add(body.yielded[slot], refitted(gradient, iteration[body.yielded[slot]].shape))
        backward(body, inner)
        return [*(inner.total(body.arguments[slot]) for slot in slots), *map(inner.total, captured)]

    initial = [*(adjoints.total(op.results[slot]) for slot in slots), *map(adjoints.total, captured)]
    totals = core.for_loop(replay.b, tape.trip_count, reverse, initial)
    adjoints.sums.update(zip(captured, totals[len(slots) :], strict=True))
    for slot, gradient in zip(slots, totals, strict=False):
        adjoints.add(op.operands[slot], refitted(gradient, replay[op.operands[slot]].shape))
