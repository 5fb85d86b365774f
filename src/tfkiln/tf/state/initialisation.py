"""Variables that may have no value get a flag beside them, which is a variable too."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tfkiln.ir import Module, Op, TensorType, Variable
from tfkiln.ir.dtypes import BOOL
from tfkiln.tf.emitter import Emitter
from tfkiln.tf.state.handles import handle_of
from tfkiln.tf.state.lifting import ASSIGN, READ

_IS_INITIALIZED, _DESTROY = "tf.VarIsInitializedOp", "tf.DestroyResourceOp"
_FLAG = TensorType(BOOL, ())


def track_initialisation(module: Module, uses: Mapping[str, list[Op]]) -> Iterator[str]:
    """Reduce the accesses of these variables to reads and writes, and give the names of the flags that this needs."""
    initializer = module.initializer and module.functions[module.initializer.function]
    at_start = set(initializer.walk()) if initializer else set()
    for name, ops in uses.items():
        variable = module.variables[name]
        is_set_at_start = any(op.name == ASSIGN and op in at_start and op.block.op is None for op in ops)
        if any(op.name == _DESTROY for op in ops):
            doubtful = ops
        else:
            doubtful = [] if variable.load else [op for op in ops if op in at_start] if is_set_at_start else ops
        flagged = doubtful if _needs_flag(doubtful) else []
        for op in ops:
            if op.name == _IS_INITIALIZED and op not in flagged:
                op.replace([Emitter.ahead_of(op).constant(True, BOOL)])
        if flagged:
            yield _add_flag(module, variable, flagged)


def _needs_flag(ops: list[Op]) -> bool:
    """Without a flag, a call is refused if a variable that it might read, or might leave unwritten, has no value."""
    writes = [op for op in ops if op.name == ASSIGN]
    is_asked = any(op.name in (_IS_INITIALIZED, _DESTROY) for op in ops)
    return is_asked or (bool(writes) and all(op.block.op for op in writes))


def _add_flag(module: Module, variable: Variable, ops: list[Op]) -> str:
    flag = f"{variable.name}/is_initialized"
    module.variables[flag] = Variable(flag, _FLAG, partial(np.array, variable.load is not None))
    module.variables[variable.name] = replace(variable, load=variable.saved_or_zeros)
    for op in ops:
        emit = Emitter.ahead_of(op)
        handle = handle_of(emit, flag)
        if op.name == _IS_INITIALIZED:
            op.replace([emit.value(READ, [handle], _FLAG)])
        elif op.name == READ:
            emit.op("_CheckInitialized", [emit.value(READ, [handle], _FLAG)], name=variable.name)
        else:
            emit.op(ASSIGN, [handle, emit.constant(op.name == ASSIGN, BOOL)])
            if op.name == _DESTROY:
                op.erase()
    return flag
