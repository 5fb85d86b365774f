"""Replaces the body of a function whose attributes say what it implements with the one LiteRT op that does that."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfkiln.ir import BareType, Block, Function, Module, Op, Region, Role, TensorType, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import F32, I32, opaque_dtype
from tfkiln.ir.text.literals import UNIT
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.passes.custom_lists import make_custom

_Fuse = Callable[[Emitter, Sequence[Value], Sequence[TensorType], Mapping[str, Any]], Sequence[Value] | None]
_CELL_STATE = 3


def fuse_composite_functions(module: Module) -> None:
    """A function whose arguments or attributes do not fit the op keeps its body, which computes the same."""
    for function in module.functions.values():
        claim = function.attrs.get("tf._implements", "")
        name, options = getattr(claim, "name", claim), getattr(claim, "attrs", {})
        fuse = _FUSIONS.get(name) or (_custom(name) if options.get("tfl_fusable_op") else None)
        if function.attrs.get("tf.api_implements", "").startswith("lstm_") and not _needs_cell_state(module, function):
            fuse, options = _keras_lstm, function.attrs
        if fuse and len(function.region.blocks) == 1:
            body = Block(types_of(function.arguments))
            emit = Emitter(body, location=function.body.terminator.location)
            results = fuse(emit, body.arguments, types_of(function.results), options)
            if results is not None:
                emit.op("func.return", emit.retyped(results, types_of(function.results)))
                function.region = Region(body)


def _builtin(name: str, arity: int, order: Sequence[int], outputs: int) -> _Fuse:
    def fuse(emit: Emitter, given: Sequence[Value], types: Sequence[TensorType], _: Any) -> Sequence[Value] | None:
        fits = len(given) >= arity and len(types) == outputs
        return emit.op(name, [given[index] for index in order], types).results if fits else None

    return fuse


def _flexbuffer(options: Mapping[str, Any]) -> bytes:
    from flatbuffers import flexbuffers

    plain = {name: value for name, value in options.items() if isinstance(value, int | float | str)}
    return bytes(flexbuffers.Dumps({name: value for name, value in plain.items() if name != "tfl_fusable_op"}))


def _unpooling_options(options: Mapping[str, Any]) -> bytes | None:
    """A `TfLitePoolParams`, whose last fields the kernel fills in."""
    padding, pairs = (
        {"SAME": 1, "VALID": 2}.get(options.get("padding", "")),
        (options.get("strides"), options.get("pool_size")),
    )
    if not padding or not all(
        isinstance(pair, tuple) and [type(size) for size in pair] == [int, int] for pair in pairs
    ):
        return None
    return struct.pack("<5i20x", padding, *options["strides"][::-1], *options["pool_size"][::-1])


def _custom(code: str, arity: int | None = None, encode: Callable[[Any], bytes | None] = _flexbuffer) -> _Fuse:
    def fuse(
        emit: Emitter, given: Sequence[Value], types: Sequence[TensorType], options: Any
    ) -> Sequence[Value] | None:
        if arity not in (None, len(given)) or (encoded := encode(options)) is None:
            return None
        op = emit.op("tfl.custom", given, types)
        make_custom(op, code, encoded)
        return op.results

    return fuse


def _needs_cell_state(module: Module, function: Function) -> bool:
    """Whether a caller may read the LSTM's cell state, which the fused op does not give.

    Any caller of a public one may.
    """
    users: list[Op] = [op for op in module.walk() if function.name in functions_named(op)]
    if function.attrs.get("sym_visibility") != "private":
        return True
    return any(op.role is not Role.CALL or any(result.users for result in op.results[_CELL_STATE:]) for op in users)


def _keras_lstm(
    emit: Emitter, given: Sequence[Value], types: Sequence[TensorType], attrs: Mapping[str, Any]
) -> Sequence[Value] | None:
    """Keras takes (x, h, c, kernel, recurrent kernel, bias), and gives (last, sequence, h, c, a flag)."""
    if len(given) != 6 or len(types) != 5 or not all(weights.type.is_static for weights in given[3:]):
        return None
    x, hidden, cell, kernel, recurrent, bias = given
    if x.type.dtype != F32 or len(x.type.dims or ()) != 3 or len(types[1].dims or ()) != 3:
        return None
    time_major = bool(attrs.get("tf.time_major", True))
    time, units = 0 if time_major else 1, recurrent.type.shape[0]
    if attrs.get("tf.go_backwards"):
        x = emit.value("ReverseV2", [x, emit.constant([time])], x.type)
    none = emit.value("tfl.no_value", [], BareType(opaque_dtype("none")), value=UNIT)
    weights = [*_gates(emit, kernel), *_gates(emit, recurrent), none, none, none, *_gates(emit, bias)]
    sequence = emit.value(
        "tfl.unidirectional_sequence_lstm",
        [x, *weights, none, none, hidden, cell, none, none, none, none],
        TensorType(F32, (*x.type.shape[:2], units)),
        cell_clip=0.0,
        proj_clip=0.0,
        fused_activation_function="TANH",
        time_major=time_major,
    )
    bounds = [emit.constant([edge] * (time + 1), I32) for edge in (-1, 0, 1)]
    masks = {"begin_mask": time, "end_mask": time, "shrink_axis_mask": 1 << time}
    last = emit.value("StridedSlice", [sequence, *bounds], TensorType(F32, (x.type.shape[1 - time], units)), **masks)
    # Nothing reads the last two results, so any values of their types will do.
    return [last, sequence, last, cell, emit.constant(0, types[4].dtype)]


def _gates(emit: Emitter, weights: Value) -> list[Value]:
    if len(weights.type.shape) == 2:
        weights = emit.value("Transpose", [weights, emit.constant([1, 0])], TensorType(F32, weights.type.shape[::-1]))
    rows, *rest = weights.type.shape
    return emit.op("Split", [emit.constant(0), weights], [TensorType(F32, (rows // 4, *rest))] * 4).results


_FUSIONS: dict[str, _Fuse] = {
    "embedding_matmul": _builtin("tfl.embedding_lookup", 2, (1, 0), 1),
    "non_max_suppression_padded_v2": _builtin("tfl.non_max_suppression_v4", 5, range(5), 2),
    "TFLite_Detection_PostProcess": _custom("TFLite_Detection_PostProcess", 3),
    "addons:MaxUnpooling2D": _custom("MaxUnpooling2D", 2, _unpooling_options),
    "addons:DenseImageWarp": _custom("DenseImageWarp", 2, lambda _: b""),
}
