"""How `XlaCallModule` calls its module, and how a function in one of tfkiln's own files is called."""

from collections.abc import Mapping, Sequence
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.random import random
from tfkiln.errors import InvalidError
from tfkiln.ir import Function, Op, Value
from tfkiln.ir.dtypes import F32, U32
from tfkiln.tf.stablehlo.lowering import Walk
from tfkiln.tf.stablehlo.programs import TOKEN, Program, program_of

CALLEE = "_tfkiln_function"
"""The attribute of an `XlaCallModule` that calls another function than `main`."""


def callee_of(op: Op) -> tuple[Program, str]:
    return program_of(op.attrs["module"].encode(errors="surrogateescape")), op.attrs.get(CALLEE, "main")


def notes_on(function: Function, values: Sequence[Value]) -> list[Mapping[str, Any]]:
    """The attributes of each of a function's arguments, or of each of its results."""
    key = "arg_attrs" if values is function.arguments else "res_attrs"
    return list(function.attrs.get(key) or [{}] * len(values))


def fed_places(function: Function, platforms: Sequence[str]) -> list[int]:
    """Of the arguments that the op's operands are for. A module for several platforms first takes its own's index."""
    notes = notes_on(function, function.arguments)
    fed = [
        at for at, x in enumerate(function.arguments) if not _is_token(x, notes[at]) and "tfkiln.seed" not in notes[at]
    ]
    return fed[1:] if len(platforms) > 1 else fed


def given_places(function: Function) -> list[int]:
    """Of the results that are the op's."""
    notes, hidden = notes_on(function, function.results), {"tfkiln.status", "tfkiln.size"}
    return [at for at, y in enumerate(function.results) if not _is_token(y, notes[at]) and hidden.isdisjoint(notes[at])]


def _is_token(value: Value, notes: Mapping[str, Any]) -> bool:
    return value.type is TOKEN or "jax.token" in notes


def call_module(
    b: Builder, program: Program, name: str, platforms: Sequence[str], operands: Sequence[Tensor]
) -> list[Tensor]:
    function = program.functions.get(name)
    if function is None or len(fed_places(function, platforms)) != len(operands):
        raise InvalidError(f"its StableHLO has no function {name} of {len(operands)} arguments")
    fed, arguments = dict(zip(fed_places(function, platforms), operands, strict=True)), []
    for place, (argument, notes) in enumerate(
        zip(function.arguments, notes_on(function, function.arguments), strict=True)
    ):
        if place in fed:
            arguments.append(_conformed(fed[place], argument))
        elif "tfkiln.seed" in notes:
            arguments.append((random(b, "uniform", (4,), F32) * 2**23).astype(U32))
        elif _is_token(argument, notes):
            arguments.append(b.zeros(TOKEN.shape, TOKEN.dtype))
        else:
            arguments.append(b.constant(platforms.index("CPU") if "CPU" in platforms else 0, argument.type.dtype))
    results = Walk(b, program, b.location.layer).block(function.body, *arguments)
    noted = list(zip(results, notes_on(function, function.results), strict=True))
    for status, notes in noted:
        if "tfkiln.status" in notes:
            _check_status(status, notes["tfkiln.status"])
    sizes = {notes["tfkiln.size"]: size for size, notes in noted if "tfkiln.size" in notes}
    return [_unpadded(*noted[place], sizes) for place in given_places(function)]


def _conformed(x: Tensor, argument: Value) -> Tensor:
    declared = argument.type
    if x.dtype != declared.dtype or x.rank != len(declared.shape):
        raise InvalidError(f"its StableHLO takes {declared}, and is given {x.type}")
    shape = (stated if isinstance(stated, int) else size for stated, size in zip(declared.shape, x.shape, strict=True))
    return core.conform(x, shape, "an input")


def _check_status(status: Tensor, messages: Sequence[str]) -> None:
    status.builder.check(status >= 0, "a list outgrew the bound that the StableHLO was written with")
    for number, message in enumerate(messages, 1):
        status.builder.check(core.not_equal(status, number), as_message(message))


def as_message(text: str) -> str:
    """Braces in a check's message stand for values."""
    return text.replace("{", "(").replace("}", ")")


def stated_sizes(notes: Mapping[str, Any]) -> list[str]:
    return [size for size in notes.get("tfkiln.shape", "[]")[1:-1].split(", ") if size]


def _unpadded(x: Tensor, notes: Mapping[str, Any], sizes: Mapping[str, Tensor]) -> Tensor:
    """A result whose size depends on data is padded to its bound, and its size is another result."""
    for axis, name in zip(range(x.rank), stated_sizes(notes), strict=False):
        if name in sizes:
            size = x.builder.dim(sizes[name])
            x.builder.require(size, "<=", x.shape[axis], "a size of {} exceeds its bound", size)
            x = core.slice_along(x, axis, 0, size)
    return x
