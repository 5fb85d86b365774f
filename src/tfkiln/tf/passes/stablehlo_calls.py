"""Looks into the StableHLO that a model calls, before its variables are frozen."""

from contextlib import suppress

from tfkiln.errors import Error
from tfkiln.ir import Function, Op


def forward_stablehlo_arguments(function: Function) -> None:
    """Use an operand of `XlaCallModule` in place of a result that only passes it on.

    Keras on JAX passes its frozen statistics through the model and stores them again, which would keep them mutable.
    """
    for op in function.walk():
        if op.name == "tf.XlaCallModule":
            with suppress(Error, KeyError):  # Lowering the op reports what is wrong with it, as a blocker.
                _forward(op)


def _forward(op: Op) -> None:
    from tfkiln.tf.stablehlo import calling

    program, name = calling.callee_of(op)
    fed = calling.fed_places(program.functions[name], op.attrs.get("platforms", ()))
    operands = dict(zip(fed, op.operands, strict=False))
    results = dict(zip(calling.given_places(program.functions[name]), op.results, strict=False))
    for result, argument in program.passed_through(name).items():
        if result in results and argument in operands:
            results[result].replace_uses(operands[argument])
