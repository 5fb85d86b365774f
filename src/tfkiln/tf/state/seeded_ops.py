"""A stateful random op with a seed gets a variable, which counts the blocks of its stream that it has used."""

from functools import partial

import numpy as np

from tfkiln.ir import Module, Op, TensorType, Variable
from tfkiln.ir.dtypes import I64
from tfkiln.ir.module import RANDOM_STATE
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf.lowerings.state import value_form
from tfkiln.tf.state.handles import handle_of
from tfkiln.tf.state.lifting import ASSIGN, READ

_COUNTER = TensorType(I64, ())


def count_seeded_draws(module: Module) -> None:
    """Give each seeded random op a variable for its place in its stream, which goes on from call to call."""
    seeded = [op for op in module.walk() if _is_seeded(op) and not _never_runs(op)]
    for number, op in enumerate(seeded):
        name, emit = f"{RANDOM_STATE}{number}", Emitter.ahead_of(op)
        module.variables[name] = Variable(name, _COUNTER, partial(np.zeros, (), np.int64))
        handle, attrs = handle_of(emit, name), vocabulary.attributes(op)
        attrs.pop("_output_shapes", None)
        operands, types = (
            [emit.value(READ, [handle], _COUNTER, dtype=I64), *op.operands],
            [_COUNTER, *types_of(op.results)],
        )
        used, *results = emit.op(value_form(op.kind), operands, types, **attrs).results
        emit.op(ASSIGN, [handle, used], dtype=I64)
        op.replace(results)


def _is_seeded(op: Op) -> bool:
    if not (op.attrs.get("seed") or op.attrs.get("seed2")) or value_form(op.kind) not in all_lowerings():
        return False
    return all_lowerings()[op.kind].is_built_in


def _never_runs(op: Op) -> bool:
    """Older Keras leaves a seeded dropout in a branch for training, which must not make the model stateful."""
    while holder := op.block.op:
        condition = holder.operands[0].constant if holder.name == "tf.IfRegion" else None
        if condition is not None and condition.ndim == 0 and op.block is holder.blocks[1 if condition else 0]:
            return True
        op = holder
    return False
