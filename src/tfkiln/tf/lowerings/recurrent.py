"""The fused LSTM and GRU ops, and their gradients."""

from dataclasses import dataclass
from typing import NamedTuple

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Op
from tfkiln.ir.dtypes import I32
from tfkiln.tf import vocabulary
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.joining import equal_pieces, pieces
from tfkiln.tf.lowerings.operands import ranked, scalar


class _Step(NamedTuple):
    """All that one step of an LSTM works out, in the order of the ops' results."""

    input_gate: Tensor
    state: Tensor
    forget_gate: Tensor
    output_gate: Tensor
    candidate: Tensor
    squashed_state: Tensor
    output: Tensor


@dataclass(frozen=True)
class _Cell:
    peepholes: list[Tensor] | None
    """How the input, forget and output gates weigh the state."""
    forget_bias: float
    clip: float
    forget_first: bool
    """The second versions order their gates input, forget, candidate, output; the first swap the middle two."""

    @staticmethod
    def of(op: Op, *peepholes: Tensor) -> "_Cell":
        attrs = vocabulary.attributes(op)
        used = list(peepholes) if attrs["use_peephole"] else None
        return _Cell(used, attrs.get("forget_bias", 0.0), attrs.get("cell_clip", 0.0), op.kind.endswith("V2"))

    def forwards(self, gates: Tensor, state: Tensor) -> _Step:
        entering, candidate, forgetting, leaving = self._ordered(*equal_pieces(gates, 1, 4))
        input_gate, candidate = core.logistic(self._peep(entering, 0, state)), core.tanh(candidate)
        forget_gate = core.logistic(self._peep(forgetting + self.forget_bias, 1, state))
        state = input_gate * candidate + forget_gate * state
        state = core.clamp(state, -self.clip, self.clip) if self.clip > 0 else state
        output_gate, squashed = core.logistic(self._peep(leaving, 2, state)), core.tanh(state)
        return _Step(input_gate, state, forget_gate, output_gate, candidate, squashed, output_gate * squashed)

    def backwards(self, step: _Step, previous: Tensor, for_state: Tensor, for_output: Tensor) -> list[Tensor]:
        """The gradients for the previous state, the gates, and the three peepholes."""
        input_gate, state, forget_gate, output_gate, candidate, squashed, _ = step
        leaving = output_gate * (1 - output_gate) * for_output * squashed
        for_state = self._peep((1 - squashed * squashed) * for_output * output_gate + for_state, 2, leaving)
        entering = input_gate * (1 - input_gate) * for_state * candidate
        forgetting = forget_gate * (1 - forget_gate) * for_state * previous
        gates = self._ordered(entering, (1 - candidate * candidate) * for_state * input_gate, forgetting, leaving)
        seen = (entering * previous, forgetting * previous, leaving * state)
        unused = state.builder.zeros(state.shape[1:], state.dtype)
        for_peepholes = [core.reduce(part, "sum", [0]) if self.peepholes else unused for part in seen]
        for_previous = self._peep(self._peep(for_state * forget_gate, 0, entering), 1, forgetting)
        return [for_previous, core.concat(gates, 1), *for_peepholes]

    def _ordered(self, first: Tensor, second: Tensor, third: Tensor, last: Tensor) -> list[Tensor]:
        return [first, third, second, last] if self.forget_first else [first, second, third, last]

    def _peep(self, total: Tensor, gate: int, seen: Tensor) -> Tensor:
        return total + seen * self.peepholes[gate] if self.peepholes else total


def _dense(x: Tensor, hidden: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return core.matmul(core.concat([ranked(x, 2), hidden], 1), weights) + bias


def _at(sequence: Tensor, time: Tensor) -> Tensor:
    return core.dynamic_slice(sequence, [time], [1])[0]


def _step_count(longest: Tensor, x: Tensor) -> Tensor:
    longest = scalar(longest)
    x.builder.check((longest >= 0) & (longest <= ranked(x, 3).shape[0]), "there are not {} steps to run", longest)
    return longest.astype(I32)


@lowers("LSTMBlockCell")
def lstm_cell(b: Builder, x: Tensor, state: Tensor, output: Tensor, weights: Tensor, *rest: Tensor, op: Op) -> _Step:
    *peepholes, bias = rest
    return _Cell.of(op, *peepholes).forwards(_dense(x, output, weights, bias), state)


@lowers("LSTMBlockCellGrad")
def lstm_cell_grad(b: Builder, x: Tensor, state: Tensor, output: Tensor, *rest: Tensor, op: Op) -> list[Tensor]:
    peepholes, saved, (for_state, for_output) = rest[1:4], rest[5:11], rest[11:]
    return _Cell.of(op, *peepholes).backwards(_Step._make([*saved, output]), state, for_state, for_output)


@lowers("BlockLSTM", "BlockLSTMV2")
def block_lstm(
    b: Builder, longest: Tensor, x: Tensor, state: Tensor, output: Tensor, weights: Tensor, *rest: Tensor, op: Op
) -> list[Tensor]:
    """Steps after the last are zeros."""
    *peepholes, bias = rest
    cell, count = _Cell.of(op, *peepholes), _step_count(longest, x)
    shape = (x.shape[1], ranked(weights, 2, "the weights").shape[1] // 4)
    from_input, from_output = pieces(weights, 0, [x.shape[2], shape[1]])
    projected = core.matmul(x, from_input) + bias

    def advance(time: Tensor, state: Tensor, output: Tensor, *history: Tensor) -> list[Tensor]:
        step = cell.forwards(_at(projected, time) + core.matmul(output, from_output), state)
        step = _Step._make(core.conform(part, shape) for part in step)
        written = (core.dynamic_update_slice(past, now[None], [time]) for past, now in zip(history, step, strict=True))
        return [step.state, step.output, *written]

    initial = [core.conform(part, shape, "the first state") for part in (state, output)]
    history = [b.zeros((x.shape[0], *shape), x.dtype)] * len(_Step._fields)
    return core.for_loop(b, count, advance, [*initial, *history])[2:]


@lowers("BlockLSTMGrad", "BlockLSTMGradV2")
def block_lstm_grad(
    b: Builder, longest: Tensor, x: Tensor, state: Tensor, output: Tensor, weights: Tensor, *rest: Tensor, op: Op
) -> list[Tensor]:
    peepholes, history, (for_states, for_outputs) = rest[:3], _Step._make(rest[4:11]), rest[11:]
    cell, count, (steps, batch, width) = _Cell.of(op, *peepholes), _step_count(longest, x), x.shape
    from_input, from_output = pieces(weights, 0, [width, output.shape[1]])
    states, outputs = (
        core.concat([first[None], later], 0)[:steps]
        for first, later in ((state, history.state), (output, history.output))
    )

    def retreat(
        iteration: Tensor, for_state: Tensor, for_output: Tensor, for_gates: Tensor, *totals: Tensor
    ) -> list[Tensor]:
        time = count - 1 - iteration
        step = _Step._make(_at(part, time) for part in history)
        for_state, for_output = for_state + _at(for_states, time), for_output + _at(for_outputs, time)
        for_state, gates, *parts = cell.backwards(step, _at(states, time), for_state, for_output)
        for_output = core.matmul(gates, from_output, transpose_y=True)
        for_gates = core.dynamic_update_slice(for_gates, gates[None], [time])
        carried = [for_state, for_output, for_gates, *map(Tensor.__add__, totals, parts)]
        return [core.conform(value, start.shape) for value, start in zip(carried, zeros, strict=True)]

    shapes = [state.shape, output.shape, (steps, batch, weights.shape[1]), *[state.shape[1:]] * 3]
    zeros = [b.zeros(shape, x.dtype) for shape in shapes]
    for_state, for_output, for_gates, *for_peepholes = core.for_loop(b, count, retreat, zeros)
    seen, gates = (
        core.reshape(part, (steps * batch, part.shape[2])) for part in (core.concat([x, outputs], 2), for_gates)
    )
    for_x = core.matmul(for_gates, from_input, transpose_y=True)
    for_weights = core.matmul(seen, gates, transpose_x=True)
    return [for_x, for_state, for_output, for_weights, *for_peepholes, core.reduce(gates, "sum", [0])]


@lowers("GRUBlockCell")
def gru_cell(
    b: Builder, x: Tensor, state: Tensor, gate_weights: Tensor, weights: Tensor, gate_bias: Tensor, bias: Tensor
) -> list[Tensor]:
    reset, update = equal_pieces(core.logistic(_dense(x, state, gate_weights, gate_bias)), 1, 2)
    candidate = core.tanh(_dense(x, state * reset, weights, bias))
    return [reset, update, candidate, update * (state - candidate) + candidate]


@lowers("GRUBlockCellGrad")
def gru_cell_grad(
    b: Builder, x: Tensor, state: Tensor, gate_weights: Tensor, weights: Tensor, *rest: Tensor
) -> list[Tensor]:
    reset, update, candidate, gradient = rest[2:]

    def through(gradient: Tensor, weights: Tensor) -> list[Tensor]:
        return pieces(core.matmul(gradient, weights, transpose_y=True), 1, [x.shape[1], state.shape[1]])

    for_candidate = gradient * (1 - update) * (1 - candidate * candidate)
    for_x, for_reset_state = through(for_candidate, weights)
    for_reset = for_reset_state * state * reset * (1 - reset)
    for_gates = core.concat([for_reset, gradient * (state - candidate) * update * (1 - update)], 1)
    more_for_x, for_state = through(for_gates, gate_weights)
    return [for_x + more_for_x, for_state + for_reset_state * reset + gradient * update, for_candidate, for_gates]
