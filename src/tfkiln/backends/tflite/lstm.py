"""Finds loops that are plain LSTMs, by what they compute, and writes them as UNIDIRECTIONAL_SEQUENCE_LSTM.

A loop with a mask, a dropout or another activation computes something else, and so stays a loop.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tfkiln import core
from tfkiln.analysis.loops import CountedLoop, counted_loop, scalar_dim
from tfkiln.backends.tflite.gates import Affine, affine, unshaped
from tfkiln.backends.tflite.vocabulary import no_value, tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Function, Op, TensorType, Value
from tfkiln.ir.dtypes import F32
from tfkiln.rewrite.rules import Rules


@dataclass(frozen=True)
class _Cell:
    """`gates` are the input, forget, candidate and output gates, before their activations."""

    hidden_slot: int
    cell_slot: int
    gates: list[Value]


def _operands(value: Value, kind: str) -> Iterator[tuple[Value, ...]]:
    """Those of the op that gives `value`, if it is of this kind: in both orders, if it commutes."""
    if op := value.producer(f"core.{kind}"):
        yield op.operands
        if kind in ("add", "mul"):
            yield op.operands[::-1]


def _cells(loop: Op) -> Iterator[_Cell]:
    """c = f * c + i * g, and h = o * tanh(c)"""
    body = loop.blocks[1]
    candidates = (
        (slot, body.yielded.index(cell), old, [entering, forget, candidate, output])
        for slot, hidden in enumerate(body.yielded)
        for output, squashed in _operands(hidden, "mul")
        for (cell,) in _operands(squashed, "tanh")
        if cell in body.yielded
        for kept, added in _operands(cell, "add")
        for forget, old in _operands(kept, "mul")
        for entering, candidate in _operands(added, "mul")
    )
    for hidden_slot, cell_slot, old, activated in candidates:
        kinds = zip(activated, ("logistic", "logistic", "tanh", "logistic"), strict=True)
        gates = [gate for value, kind in kinds for (gate,) in _operands(value, kind)]
        is_uniform = {value.type for value in (old, body.arguments[hidden_slot], *gates)} == {old.type}
        if old is body.arguments[cell_slot] and len(gates) == 4 and is_uniform:
            yield _Cell(hidden_slot, cell_slot, gates)


def fuse_lstms(function: Function) -> None:
    """The fused op keeps its state in variable tensors, which LiteRT's `CompiledModel` cannot load."""
    rules = Rules()
    rules.on("while")(_fuse)
    rules.apply(function)
    for op in function.walk():
        if op.name == "tfl.copy_state" and not op.result.users:
            op.erase()


def _fuse(b: Builder, loop: Op) -> list[Tensor] | None:
    counted, body = counted_loop(loop), loop.blocks[1]
    if counted is None or any(not op.spec.pure or op.regions for op in body.ops()[:-1]):
        return None
    for cell in _cells(loop):
        hidden = body.arguments[cell.hidden_slot]
        if hidden.type.dtype != F32 or len(hidden.type.shape) != 2:
            continue
        gates = [gate for value in cell.gates if (gate := affine(counted, value))]
        roles = [_role(counted, cell, slot) for slot in range(len(loop.results))]
        if len(gates) == 4 and all(roles) and (x := _sequence(gates, hidden)):
            outputs = _emit(b, loop, cell, gates, b.wrap(x))
            return list(map(partial(_result, outputs), roles, b.operands(loop)))
    return None


def _sequence(gates: list[Affine], hidden: Value) -> Value | None:
    """The one tensor whose rows every gate reads, beside the hidden state."""
    x = next((source for source in gates[0].weights if source is not hidden), hidden)
    is_shared = all(gate.weights.keys() == {x, hidden} for gate in gates)
    return x if is_shared and len(x.type.shape) == 3 else None


def _role(counted: CountedLoop, cell: _Cell, slot: int) -> str | None:
    """What the loop gives in `slot`, if the fused op can give that too."""
    body = counted.loop.blocks[1]
    if not counted.loop.results[slot].users:
        return "unused"
    if slot in (cell.hidden_slot, cell.cell_slot):
        return "hidden" if slot == cell.hidden_slot else "cell"
    hidden = body.yielded[cell.hidden_slot]

    def is_hidden(row: Value) -> bool:
        return unshaped(row) is hidden and row.type.shape[1:] == hidden.type.shape

    if is_hidden(body.yielded[slot]):
        return "last"
    for rows, row, index, *others in _operands(body.yielded[slot], "dynamic_update_slice"):
        if rows is body.arguments[slot] and is_hidden(row) and not others:
            if rows.type.shape[0] == counted.trips and counted.affine(index) == (1, 0):
                return "sequence"
            if rows.type.shape[0] == 1 and scalar_dim(index) == 0:
                return "last"
    return None


def _emit(b: Builder, loop: Op, cell: _Cell, gates: list[Affine], x: Tensor) -> dict[str, Tensor]:
    def copied(x: Tensor) -> Tensor:
        return b.insert("tfl.copy_state", [x, vector(b, x.shape)], [x.type])[0]

    sources, none = (x.value, loop.blocks[1].arguments[cell.hidden_slot]), no_value(b)
    matrices = [b.emit("constant", value=gate.weights[source]) for source in sources for gate in gates]
    biases = [b.emit("constant", value=gate.bias) for gate in gates]
    # The op updates its states in place. Each call writes them first, so nothing is left over from the last one.
    states = [copied(b.operands(loop)[slot]) for slot in (cell.hidden_slot, cell.cell_slot)]
    weights = [*matrices, *[none] * 3, *biases, *[none] * 2]
    result = TensorType(F32, (*x.shape[:2], states[0].shape[1]))
    options = {"fused_activation_function": "TANH", "time_major": True}
    sequence = tfl("unidirectional_sequence_lstm", result, x, *weights, *states, *[none] * 4, **options)
    hidden, memory = map(copied, states)
    return {"sequence": sequence, "hidden": hidden, "cell": memory}


def _result(outputs: dict[str, Tensor], role: str | None, initial: Tensor) -> Tensor:
    if role == "last":
        has_run = initial.builder.from_dims(outputs["sequence"].shape[0]) > 0
        return core.select(has_run, core.expand_dims(outputs["hidden"], 0), initial)
    return outputs.get(str(role), initial)
