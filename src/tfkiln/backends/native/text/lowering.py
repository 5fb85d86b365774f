"""Replaces the ops on strings with calls of text kernels, and says which ops have one."""

import importlib
from collections.abc import Sequence
from functools import cache

from tfkiln.backends.native.text.calls import KERNELS, OPEN_TEXT, TEXT_TYPE, NoKernelError, TextBuilder
from tfkiln.backends.native.text.handles import strings_to_handles
from tfkiln.core import NotConstantError, Tensor, definition_of
from tfkiln.errors import Error
from tfkiln.ir import Block, Function, Op, Region, TensorType, Value
from tfkiln.ir.dependencies import symbol_sources
from tfkiln.ir.dtypes import BOOL, I64, STRING
from tfkiln.tf.lowering import Lowering
from tfkiln.tf.passes.embedded_tables import EMBEDDED_LOOKUP

_FAMILIES = ("editing", "encodings", "examples", "hashes", "regex", "tables", "unicode")
_MOVING = ("constant", "select", "gather", "scatter", "dynamic_slice", "dynamic_update_slice", "grow")


@cache
def _kernels() -> dict[str, Lowering]:
    for family in _FAMILIES:
        importlib.import_module(f"{__package__}.ops.{family}")
    return KERNELS


def touches_strings(op: Op) -> bool:
    return any(value.type.dtype == STRING for value in (*op.operands, *op.results))


def is_text_op(op: Op) -> bool:
    """Whether it is for this package to say if `op` can be compiled. A few ops, such as crosses, may see no string."""
    return op.name.startswith("tf.") or touches_strings(op)


def has_text_kernel(op: Op) -> bool:
    """An op that has a lowering here is lowered once on trial, since its attributes and its constants matter."""
    if any(value.type.dims is None or value.type.dtype.kind == "opaque" for value in (*op.operands, *op.results)):
        return False
    if op.name not in _kernels():
        return op.name.startswith("core.") and _only_moves(op)
    if op.name == EMBEDDED_LOOKUP:  # It takes any table, and a trial would lay a large one out twice.
        return True
    trial = Function("trial", Region(Block([TEXT_TYPE])))
    b = TextBuilder(trial, trial.arguments[0])
    operands = [
        b.wrap(trial.body.add_argument(x.type)) if x.constant is None else b.emit("constant", value=x.constant)
        for x in op.operands
    ]
    try:
        results = _lowered(b, op, operands)
    except (NoKernelError, NotConstantError, Error):  # If the op is invalid, the host says why when it runs.
        return False
    return [result.rank for result in results] == [len(result.type.shape) for result in op.results]


def _only_moves(op: Op) -> bool:
    definition = definition_of(op)
    if definition is None:
        return True  # Control flow.
    return definition.moves_data or (op.kind in _MOVING and op.attrs.get("combine", "set") == "set")


def _lowered(b: TextBuilder, op: Op, operands: Sequence[Tensor]) -> list[Tensor]:
    return [result for result in _kernels()[op.name](b, op, operands) if isinstance(result, Tensor)]


def has_heap(function: Function) -> bool:
    """Whether `lower_text` has given it one."""
    return any(op.name == OPEN_TEXT for op in function.body)


def lower_text(function: Function) -> None:
    """Replace the ops on strings with calls of text kernels.

    Every op of `function` must be compilable. Afterwards only its arguments and its results are still strings.
    """
    if has_heap(function):
        return
    ops = [op for op in function.walk() if is_text_op(op)]
    if not ops and not any(argument.type.dtype == STRING for argument in function.arguments):
        return
    opening = function.body.insert(Op(OPEN_TEXT, (), [TEXT_TYPE]), function.body.first)
    layouts: dict[Value, object] = {}
    for op in ops:
        if op.name in _kernels():
            b = TextBuilder(function, opening.result, before=op)
            b.layouts = layouts
            _replace(b, op, _lowered(b, op, b.operands(op)))
    strings_to_handles(function, opening)


def _replace(b: TextBuilder, op: Op, results: Sequence[Tensor]) -> None:
    """The sizes that `op` bound keep their names, since later ops mention them."""
    for name, (value, axis) in symbol_sources(op.results).items():
        if name in op.binds:
            size = b.from_dims(results[value.index].shape[axis], I64)
            b.insert("core.size", [size], [TensorType(BOOL, (value.type.shape[axis], 0))], binds=(name,))
    values = []
    for result, old in zip(results, op.results, strict=True):
        result = result.astype(old.type.dtype)
        if result.shape != old.type.shape:
            (result,) = b.insert("core.reshape", [result], [old.type], {"shape": old.type.shape})
        values.append(result.value)
    op.replace(values)
