"""Chooses ranks for the inputs that have none, such as placeholders without a shape. An export needs them."""

import math
from typing import Literal

from tfkiln.core.broadcast_constraints import TooManyConstraintsError
from tfkiln.errors import Error
from tfkiln.ir import OPEN, Function, Module, Op, Signature, TensorType, Value
from tfkiln.ir.dtypes import BOOL, F32, I32, I64
from tfkiln.tf.walk import lower_function

Assumption = Literal["flat", "checked"]

_HIGHEST_TRIED = 5
_ASSUMED = "tfkiln.assumed_ranks"
_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")
_AT_ANY_RANK = {
    (F32, I32, I64): ("Add", "AddV2", "Sub", "Mul", "Neg", "Maximum", "Minimum", *_COMPARISONS),
    (F32,): ("Div", "RealDiv", "Abs", "Exp", "Log", "Sqrt", "Square", "Relu", "Sigmoid", "Tanh"),
    (BOOL,): ("LogicalAnd", "LogicalOr", "LogicalNot"),
    (BOOL, F32, I32, I64): ("ToBool",),
}
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod")


def works_at_any_rank(op: Op) -> bool:
    """Whether `op` needs no rank. A target then keeps the rank open, or asks the user for one."""
    dtypes = [operand.type.dtype for operand in op.operands]
    if op.kind in REDUCTIONS:
        return dtypes == [F32, I32]
    return any(op.kind in kinds and dtypes[0] in taken for taken, kinds in _AT_ANY_RANK.items())


def assumption_about(module: Module, entry: Signature, name: str) -> Assumption | None:
    """`flat` if the input is only reshaped, and is taken as a vector; `checked` if its rank was chosen for it."""
    assumed: dict[tuple[str, ...], Assumption] = module.attrs.get(_ASSUMED, {})
    return assumed.get((*entry.inputs, name))


def assume_ranks(prepared: Module) -> None:
    """Give each input that needs a rank the lowest at which the model is valid. The module must be prepared."""
    assumed: dict[tuple[str, ...], Assumption] = {}
    for entry in prepared.signatures.values():
        function = prepared.functions[entry.function]
        unranked = {name: x for name, x in zip(entry.inputs, function.arguments, strict=False) if x.type.dims is None}
        if not unranked or not _count_stuck(function):
            continue
        for name, argument in list(unranked.items()):
            if all(user.name == "tf.Reshape" and user.operands[1] is not argument for user in argument.users):
                argument.type, assumed[(*entry.inputs, name)] = TensorType(argument.type.dtype, (OPEN,)), "flat"
                del unranked[name]
        for argument in unranked.values():
            _give_lowest_rank(function, argument)
        stuck = _count_stuck(function)
        for name, argument in unranked.items():
            ranked, argument.type = argument.type, TensorType(argument.type.dtype)
            if _count_stuck(function) > stuck:
                argument.type, assumed[(*entry.inputs, name)] = ranked, "checked"
    prepared.attrs[_ASSUMED] = assumed


def assume_vectors(prepared: Module) -> None:
    """For a target that cannot leave a rank open: an input that the model takes at any rank becomes a vector."""
    for entry in prepared.signatures.values():
        function = prepared.functions[entry.function]
        for argument in function.arguments[: len(entry.inputs)]:
            if argument.type.dims is None:
                argument.type = TensorType(argument.type.dtype, (OPEN,))
                if _count_stuck(function) == math.inf:
                    argument.type = TensorType(argument.type.dtype)


def _give_lowest_rank(function: Function, argument: Value) -> None:
    """An input that is only reshaped by its own shape is valid at any rank. It is most likely a batch of rows.

    Records that are parsed may be a scalar or a vector, and a vector serves for both.
    """
    is_batch = {user.name for user in argument.users} == {"tf.Shape", "tf.Reshape"}
    is_parsed = any(user.kind.startswith(("ParseExample", "ParseSequenceExample")) for user in argument.users)
    likely = 2 if is_batch else 1 if is_parsed else 0
    ranks = sorted(range(_HIGHEST_TRIED + 1), key=lambda rank: rank < likely)
    for dims in (*((OPEN,) * rank for rank in ranks), None):
        argument.type = TensorType(argument.type.dtype, dims)
        if _count_stuck(function) < math.inf:
            break


def _count_stuck(function: Function) -> float:
    """How many ops cannot be lowered for lack of a rank. Infinity if the model is not valid with these ranks."""
    try:
        lowered = lower_function(function, None, True)
    except TooManyConstraintsError:
        return 0
    except Error:
        return math.inf
    unlowered = (op for op in lowered.walk() if op.name.startswith("tf.") and not works_at_any_rank(op))
    return sum(any(value.type.dims is None for value in op.operands) for op in unlowered)
