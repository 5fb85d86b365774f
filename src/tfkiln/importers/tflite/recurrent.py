"""The fused recurrent layers. Each gives its results, and then the new values of the operands that hold its state."""

from collections.abc import Sequence
from typing import Any

from tfkiln.importers.tflite.spelling import Spelling, check_dtypes, reads
from tfkiln.ir import Value
from tfkiln.ir.dtypes import F32

STATES = {
    "svdf": (4,),
    "rnn": (4,),
    "unidirectional_sequence_rnn": (4,),
    "bidirectional_sequence_rnn": (4, 8),
    "lstm": (18, 19),
    "unidirectional_sequence_lstm": (18, 19),
    "bidirectional_sequence_lstm": (35, 36, 37, 38),
}
"""The operands that each overwrites."""
BASIC_LSTM_STATES = (1, 4)

Operands = Sequence[Any]


def _layer(tf: Spelling, results: int, kind: str, *operands: Any, **attrs: Any) -> list[Value]:
    check_dtypes(operands, [F32] * len(operands))
    return tf.giving(*[F32] * results).all(kind, *operands, **attrs)


def _joined(tf: Spelling, parts: Operands, axis: int = 0) -> Value | None:
    """Those that are there. An LSTM with coupled gates leaves out its input gate's."""
    present = list(filter(None, parts))
    return tf("ConcatV2", *present, axis) if len(present) > 1 else next(iter(present), None)


def _swapped(tf: Spelling, x: Value, time_major: bool) -> Value:
    return x if time_major else tf("Transpose", x, [1, 0, 2])


def _rnn(
    tf: Spelling, x: Value, layer: Operands, states: Operands, extra_weights: Operands, **options: Any
) -> list[Value]:
    kernel, recurrent, bias = layer
    kernel = _joined(tf, [kernel, *extra_weights], 1)
    return _layer(tf, 2, "_LiteRtRnn", x, kernel, recurrent, bias, *states, **options)


def _lstm(
    tf: Spelling, x: Value, layer: Operands, states: Operands, extra_weights: Operands, **options: Any
) -> list[Value]:
    """`layer` is the op's operands from the input gate's weights to the projection's bias, and then any norms."""
    kernel = _joined(tf, [_joined(tf, layer[:4]), _joined(tf, extra_weights)], 1)
    optional = {
        "peepholes": _joined(tf, layer[8:11]),
        "projection": layer[15],
        "projection_bias": layer[16],
        "norms": _joined(tf, layer[17:]),
    }
    given = {name: value for name, value in optional.items() if value}
    operands = x, kernel, _joined(tf, layer[4:8]), _joined(tf, layer[11:15]), *states, *given.values()
    return _layer(tf, 3, "_LiteRtLstm", *operands, optional=(*given,), coupled=not layer[0], **options)


@reads("rnn")
def _rnn_step(tf: Spelling, x: Value, *operands: Any, **options: Any) -> list[Value]:
    sequence, state = _rnn(tf, tf("ExpandDims", x, 0), operands[:3], operands[3:], (), **options)
    return [tf("Squeeze", sequence, squeeze_dims=(0,)), state]


@reads("unidirectional_sequence_rnn")
def _rnn_sequence(tf: Spelling, x: Value, *operands: Any, time_major: bool, **options: Any) -> list[Value]:
    sequence, state = _rnn(tf, _swapped(tf, x, time_major), operands[:3], operands[3:], (), **options)
    return [_swapped(tf, sequence, time_major), state]


@reads("lstm")
def _lstm_step(tf: Spelling, x: Value, *operands: Any, kernel_type: str, **options: Any) -> list[Value]:
    if kernel_type == "BASIC":
        return _basic_lstm(tf, x, *operands)
    sequence, *states = _lstm_sequence(tf, tf("ExpandDims", x, 0), *operands, time_major=True, **options)
    return [tf("Squeeze", sequence, squeeze_dims=(0,)), *states]


def _basic_lstm(tf: Spelling, x: Value, hidden: Value, weights: Value, bias: Value, cell: Value) -> list[Value]:
    joined = tf("ConcatV2", x, hidden, -1)
    gates = tf.biased(tf("BatchMatMulV2", joined, weights, adj_y=True), bias)
    entering, candidate, forgetting, leaving = tf.giving(*[F32] * 4).all("Split", -1, gates)
    added = tf("Mul", tf("Sigmoid", entering), tf("Tanh", candidate))
    cell = tf("AddV2", added, tf("Mul", tf("Sigmoid", forgetting), cell))
    hidden = tf("Mul", tf("Sigmoid", leaving), tf("Tanh", cell))
    return [hidden, cell, joined, gates, hidden, cell]


@reads("unidirectional_sequence_lstm")
def _lstm_sequence(tf: Spelling, x: Value, *operands: Any, time_major: bool, **options: Any) -> list[Value]:
    layer = (*operands[:17], *operands[19:])
    sequence, *states = _lstm(tf, _swapped(tf, x, time_major), layer, operands[17:19], (), **options)
    return [_swapped(tf, sequence, time_major), *states]


@reads("bidirectional_sequence_rnn")
def _rnn_both_ways(tf: Spelling, x: Value, *operands: Any, **options: Any) -> list[Value]:
    forwards, backwards = ((operands[at : at + 3], [operands[at + 3]], [operands[9 + at // 4]]) for at in (0, 4))
    return _both_ways(tf, _rnn, x, operands[8], [forwards, backwards], **options)


@reads("bidirectional_sequence_lstm")
def _lstm_both_ways(tf: Spelling, x: Value, *operands: Any, **options: Any) -> list[Value]:
    forwards = operands[:17], operands[34:36], operands[39:43]
    backwards = operands[17:34], operands[36:38], operands[43:47]
    return _both_ways(tf, _lstm, x, operands[38], [forwards, backwards], **options)


def _both_ways(
    tf: Spelling,
    layer: Any,
    x: Value,
    auxiliary: Value | None,
    directions: Sequence[Operands],
    *,
    time_major: bool,
    merge_outputs: bool,
    **options: Any,
) -> list[Value]:
    """An auxiliary input joins the input if it has weights. Otherwise it is what the backward direction reads."""
    has_weights = any(directions[0][2])
    inputs = [_joined(tf, [x, auxiliary], 2) or x] * 2 if has_weights else [x, auxiliary or x]
    sequences, states = [], []
    for backwards, sequence, operands in zip((False, True), inputs, directions, strict=True):
        result, *last = layer(tf, _swapped(tf, sequence, time_major), *operands, backwards=backwards, **options)
        sequences.append(_swapped(tf, result, time_major))
        states += last
    return [*([tf("ConcatV2", *sequences, 2)] if merge_outputs else sequences), *states]


@reads("svdf")
def _svdf(
    tf: Spelling, x: Value, features: Value, taps: Value, bias: Value | None, state: Value, **options: Any
) -> list[Value]:
    bias = bias or tf.value(0.0)
    return _layer(tf, 2, "_LiteRtSvdf", x, features, taps, bias, state, **options)
