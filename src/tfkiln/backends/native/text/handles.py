"""Turns string tensors into tensors of handles, which are uint64."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tfkiln.backends.native.text.calls import Out, TextBuilder, calls_text, literal
from tfkiln.core import Tensor
from tfkiln.errors import Error
from tfkiln.ir import NOWHERE, Array, Function, Op, Role, TensorType, Value
from tfkiln.ir.dtypes import I32, I64, STRING, U64
from tfkiln.passes.simplify.dead_code import remove_dead_code

BY_ADDRESS = replace(STRING, bits=128)
"""The dtype of a function's own strings, each a `kiln_string`. It equals `STRING`, and also says how wide they are."""

_IN_POOL = 1 << 31


def byte_lengths(x: Tensor) -> Tensor:
    """Read from the handles, with no kernel. The cast changes nothing once `x` has become uint64."""
    (handles,) = x.builder.insert("core.cast", [x], [TensorType(U64, x.shape)], {"dtype": U64})
    return (handles & (_IN_POOL - 1)).astype(I32)


def strings_to_handles(function: Function, opening: Op) -> None:
    """`opening` is the function's first op, which makes its `kiln_text`."""
    text = opening.result
    taken = [argument for argument in function.arguments if argument.type.dtype == STRING]
    for argument in taken:
        _take(TextBuilder(function, text, before=opening.next), argument)
    given = _give_results(TextBuilder(function, text, before=function.body.terminator))
    remove_dead_code(function)
    for loop in [op for op in function.walk() if op.role is Role.LOOP and calls_text(op)]:
        _collect_garbage(function, text, loop)
    pool = _pool_constants(function)
    opening.set_operands([TextBuilder(function, text, before=opening).emit("constant", value=pool).value])
    for value in _values_in(function):
        if value.type.dtype == STRING:
            value.type = TensorType(BY_ADDRESS if value in taken or value in given else U64, value.type.dims)


def _take(b: TextBuilder, argument: Value) -> None:
    users, b.location = list(argument.users), NOWHERE
    handles = b.each("kiln_take_strings", b.wrap(argument), checks=True)
    for user in users:
        user.replace_operand(argument, handles.value)


def _give_results(b: TextBuilder) -> list[Value]:
    """These calls come last, since the addresses hold only once the heap has stopped growing."""
    strings = dict.fromkeys(result for result in b.function.results if result.type.dtype == STRING)
    given = {result: b.each("kiln_give_strings", b.wrap(result), checks=True).value for result in strings}
    b.function.body.terminator.set_operands([given.get(result, result) for result in b.function.results])
    return list(given.values())


def _collect_garbage(function: Function, text: Value, loop: Op) -> None:
    """Without this, the heap would keep every string that any iteration has made."""
    generation = TextBuilder(function, text, before=loop).make("kiln_begin_generation", Out(I64, (2,)), checks=True)
    body = loop.blocks[1]
    b = TextBuilder(function, text, before=body.first)
    carried = [b.wrap(argument) for argument in body.arguments if argument.type.dtype == STRING]
    tensors = literal("kiln_handle *const[]", *carried, None)
    counts = literal("int64_t[]", *(tensor.size for tensor in carried), 0)
    b.call("kiln_collect", generation, len(carried), tensors, counts, checks=True)


def _pool_constants(function: Function) -> Array:
    """Replaces each string constant with its handles, and gives the bytes that those refer to."""
    pieces, end = [bytes(1)], 1  # An offset is never 0, so that no substring of a constant has a handle of zero.
    for op in function.walk():
        if op.role is Role.CONSTANT and op.result.type.dtype == STRING:
            strings = op.attrs["value"].ravel().tolist()
            sizes = np.fromiter(map(len, strings), np.uint64, len(strings))
            handles = (sizes.cumsum() - sizes + np.uint64(end)) << 32 | sizes | _IN_POOL
            op.attrs = {"value": handles.reshape(op.attrs["value"].shape)}
            pieces.append(b"".join(strings))
            end += len(pieces[-1])
    if end >= _IN_POOL:
        raise Error('this model has 2 GiB or more of constant strings. Compile it with backend="reference".')
    return np.frombuffer(b"".join([*pieces, bytes(1)]), np.uint8)


def _values_in(function: Function) -> Iterator[Value]:
    yield from function.arguments
    for op in function.walk():
        yield from op.results
        for block in op.blocks:
            yield from block.arguments
