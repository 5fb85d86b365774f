"""The loop around a cell, and the layers that wrap others."""

import math
from functools import partial
from typing import Any, Literal

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, Weight, defines
from tfkiln.importers.keras.graph import Size, Tensor, op
from tfkiln.importers.keras.layers.cells import stacked, state_count, state_shapes
from tfkiln.importers.keras.nests import leaves, mapped
from tfkiln.ir import Value
from tfkiln.ir.dtypes import BOOL, I32

LARGEST_STATE = 1 << 26


def _state_variable(call: Call, index: int, shape: list[Size]) -> Value:
    """Keras saves no state, so it starts as zeros."""
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape) or math.prod(sizes) > LARGEST_STATE:
        raise UnsupportedError("a stateful layer's state has no fixed size, or is too large.", "Fix it with --shape.")
    zeros = partial(np.zeros, sizes, call.variable_dtype.numpy)
    return call.graph.variable((call.layer, index), f"{call.scope}/state_{index}", zeros)


def _swapped(x: Tensor) -> Tensor:
    return ops.transpose(x, [1, 0, *range(2, x.rank)])


def _unrolled(
    step: Any, sequences: list[Tensor], states: list[Tensor], recorded: int | None
) -> tuple[list[Tensor], Tensor | None]:
    """As `Graph.scan`, without a loop."""
    outputs = []
    for rows in zip(*(ops.unstack(x, 0) for x in sequences), strict=True):
        states = step(list(rows), states)
        outputs.append(states[recorded or 0])
    return states, None if recorded is None else op("Pack", outputs, axis=0)


@defines("RNN")
def rnn(
    call: Call,
    inputs: Tensor | list[Any],
    initial_state: Tensor | list[Any] | None = None,
    *,
    return_sequences: bool,
    go_backwards: bool,
    stateful: bool,
    return_state: bool = False,
    unroll: bool = False,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
) -> Tensor | list[Tensor]:
    """Keras 2 lists the initial state among the inputs."""
    cell, (x, *given) = call.layer.sublayer("cell"), leaves([inputs, initial_state or []])
    if not stacked(cell):
        raise UnsupportedError(f"{cell.class_name} is not a cell that tfkiln knows.")
    sequences = [x.astype(call.dtype), *([x.mask.astype(BOOL)] if x.mask and call.sees_mask else [])]
    sequences = [sequence if time_major else _swapped(sequence) for sequence in sequences]
    sequences = [op("ReverseV2", sequence, [0]) if go_backwards else sequence for sequence in sequences]

    shapes = state_shapes(cell, sequences[0])
    handles = [_state_variable(call, *pair) for pair in enumerate(shapes)] if stateful else []
    initial = given or [call.graph.read(handle) for handle in handles]
    if given and handles and not call.is_keras_3:  # There, a recorded state that is not all zeros wins.
        recorded = [call.graph.read(handle).astype(call.dtype) for handle in handles]
        is_set = ops.reduced("Any", op("Pack", [ops.reduced("Any", s.astype(BOOL), None) for s in recorded]), None)
        initial = [ops.where(is_set, *pair) for pair in zip(recorded, given, strict=True)]
    states = [state.astype(call.dtype) for state in initial] or [ops.full(x, shape, 0, call.dtype) for shape in shapes]
    if len(states) != len(shapes):
        raise InvalidError(f"it is given {len(states)} initial states, and has {len(shapes)}")

    def step(rows: list[Tensor], old: list[Tensor]) -> list[Tensor]:
        row, *mask = rows
        new = [state.astype(call.dtype) for state in leaves(call.apply(cell, row, old)[1])]
        return [_unless_masked(mask[0], *pair) for pair in zip(new, old, strict=True)] if mask else new

    output = len(states) - state_count(stacked(cell)[-1])
    run = _unrolled if unroll and sequences[0].shape[0] else call.graph.scan
    states, outputs = run(step, sequences, states, output if return_sequences else None)
    for handle, state in zip(handles, states, strict=False):
        call.graph.assign(handle, state.astype(call.variable_dtype))

    y = outputs or states[output]
    if sequences[1:] and (zero_output_for_mask or initial):
        # A masked step repeats the last output, and that starts as zeros even where the state does not.
        shown = sequences[1] if zero_output_for_mask else op("Cumsum", sequences[1].astype(I32), 0) > 0
        y = _unless_masked(shown if outputs else ops.index(shown, -1), y, 0.0)
    if outputs:
        y = (y if time_major else _swapped(y)).with_mask(x.mask)
    return [y, *states] if return_state else y


def _unless_masked(mask: Tensor, x: Tensor, otherwise: Tensor | float) -> Tensor:
    return ops.where(ops.with_rank(mask, x.rank, at=-1), x, otherwise)


@defines("Bidirectional")
def bidirectional(
    call: Call,
    inputs: Tensor | list[Any],
    initial_state: list[Any] | None = None,
    *,
    merge_mode: Literal["concat", "sum", "ave", "mul"] | None,
) -> Tensor | list[Tensor]:
    x, *given = leaves([inputs, initial_state or []])
    halves = given[: len(given) // 2], given[len(given) // 2 :]
    results = []
    for layer, states in zip(call.layer.children, halves, strict=True):
        layer.options["zero_output_for_mask"] = layer.options["return_sequences"]
        results.append(leaves(call.apply(layer, x, initial_state=states, mask=x.mask if call.sees_mask else None)))
    (forward, *forward_states), (backward, *backward_states) = results
    forward, backward, options = forward.astype(call.dtype), backward.astype(call.dtype), layer.options
    if options["return_sequences"]:
        backward = op("ReverseV2", backward, [0 if options.get("time_major") else 1])
    match merge_mode:
        case "concat":
            outputs = [ops.concat([forward, backward], -1)]
        case "sum" | "ave":
            outputs = [forward + backward if merge_mode == "sum" else (forward + backward) / 2.0]
        case "mul":
            outputs = [forward * backward]
        case None:
            outputs = [forward, backward]
    outputs = [y.with_mask(forward.mask) for y in outputs] + forward_states + backward_states
    return outputs if len(outputs) > 1 else outputs[0]


@defines("TimeDistributed")
def time_distributed(call: Call, inputs: Tensor | list[Tensor]) -> Any:
    """The time steps join the batch."""
    first = leaves(inputs)[0]
    batch, time = first.sizes[:2]

    def joined(x: Tensor) -> Tensor:
        y = ops.reshape(x, [batch * time, *x.sizes[2:]])
        return y.with_mask(joined(x.mask) if x.mask and x.mask.rank > 2 else None)

    def parted(y: Tensor) -> Tensor:
        return ops.reshape(y, [batch, time, *y.sizes[1:]])

    def with_mask(y: Tensor) -> Tensor:
        if call.is_keras_3:
            return parted(y).with_mask(first.mask if call.version < (3, 16) else None)
        if y.mask or not first.mask:
            return parted(y).with_mask(y.mask and parted(y.mask))
        return parted(y).with_mask(ops.reduced("Any", first.mask.astype(BOOL), list(range(2, first.mask.rank))))

    layer = call.layer.sublayer("layer")
    if call.training or any(member.options.get("stateful") for member in layer.family()):
        raise UnsupportedError("what it wraps is stateful or is called with training=True.")
    return mapped(with_mask, call.apply(layer, mapped(joined, inputs, Tensor)), Tensor)


@defines(
    "SpectralNormalization",
    weights=[Weight("kernel", is_alias=True), Weight("vector_u", trainable=False)],
    ignores=["power_iterations"],
)
def spectral_normalization(call: Call, x: Tensor) -> Any:
    """Training has already normalised the kernel that is saved."""
    if call.training:
        raise UnsupportedError("it is called with training=True, which changes its weights.")
    return call.apply(call.layer.sublayer("layer"), x)


@defines("Pipeline", casts_inputs=False)
def pipeline(call: Call, x: Any) -> Any:
    for layer in call.layer.children:
        x = call.apply(layer, x)
    return x
