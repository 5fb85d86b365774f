"""Calls, loops, branches and assertions."""

from collections.abc import Sequence
from functools import partial

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.ir import Op
from tfkiln.tf.stablehlo.calling import as_message
from tfkiln.tf.stablehlo.lowering import Lazy, Walk, rule
from tfkiln.tf.stablehlo.programs import TOKEN


@rule("func.call", "composite", lazy=True)
def call(walk: Walk, op: Op, *operands: Lazy) -> list[Lazy]:
    return walk.call(op.attrs.get("callee") or op.attrs["decomposition"], operands)


@rule("optimization_barrier", "Sharding", "sdy.sharding_constraint", "xla.sdy.FuncResultSharding", lazy=True)
def identity(walk: Walk, op: Op, *operands: Lazy) -> Sequence[Lazy]:
    return operands


@rule("create_token", "after_all")
def token(walk: Walk, op: Op, *_: Tensor) -> Tensor:
    return walk.b.zeros(TOKEN.shape, TOKEN.dtype)


@rule("while")
def loop(walk: Walk, op: Op, *initial: Tensor) -> list[Tensor]:
    """JAX carries a loop's weights through it unchanged. Here they stay outside, where they are seen to be constant."""
    condition, body = op.blocks
    changing = [at for at, value in enumerate(body.terminator.operands) if value is not body.arguments[at]]

    def among_all(carried: Sequence[Tensor]) -> list[Tensor]:
        changed = dict(zip(changing, carried, strict=True))
        return [changed.get(at, x) for at, x in enumerate(initial)]

    def step(*carried: Tensor) -> list[Tensor]:
        results = walk.block(body, *among_all(carried))
        return [results[at] for at in changing]

    def proceed(*carried: Tensor) -> Tensor:
        return walk.block(condition, *among_all(carried))[0]

    return among_all(core.while_loop(walk.b, proceed, step, [initial[at] for at in changing]))


@rule("if")
def branch(walk: Walk, op: Op, condition: Tensor) -> list[Tensor]:
    return core.branch(condition, *(partial(walk.block, arm) for arm in op.blocks))


@rule("case")
def switch(walk: Walk, op: Op, index: Tensor, first: int = 0) -> list[Tensor]:
    """An index out of range takes the last arm."""
    arm, *rest = op.blocks[first:]
    if not rest:
        return walk.block(arm)
    return core.branch(core.equal(index, first), lambda: walk.block(arm), lambda: switch(walk, op, index, first + 1))


@rule("shape_assertion")
def shape_assertion(walk: Walk, op: Op, holds: Tensor, *shown: Tensor) -> list[Tensor]:
    message = op.attrs["error_message"]
    sizes = [walk.b.known_entries(size)[0] for size in shown]
    for place, size in enumerate(sizes):
        message = message.replace(f"{{{place}}}", str(size))
    message = as_message(message.partition(" Using the following")[0])
    comparison = holds.producer("equal", "less_equal")
    sides = [walk.b.known_entries(x)[0] for x in walk.b.operands(comparison)] if comparison else []
    if comparison and sides[0] is not None and sides[1] is not None:
        walk.b.require(sides[0], "==" if comparison.kind == "equal" else "<=", sides[1], message)
    else:
        walk.b.check(holds, message)
    return []
