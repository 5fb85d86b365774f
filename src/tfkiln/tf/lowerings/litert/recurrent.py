"""The fused recurrent layers, in one direction over (time, batch, features). A matrix is (outputs, inputs)."""

from collections.abc import Callable, Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.quantized import Grid, dequantize, grid_of, quantize, rounded
from tfkiln.ir import Dim
from tfkiln.ir.dtypes import I8, I16
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect, ranked

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda x: x,
    "RELU": core.relu,
    "RELU6": lambda x: core.clamp(x, 0, 6),
    "RELU_N1_TO_1": lambda x: core.clamp(x, -1, 1),
    "TANH": core.tanh,
    "SIGN_BIT": lambda x: (x < 0).astype(x.dtype),
}
_LEAST_VARIANCE = 1e-8
_SUMS, _FRACTIONS = Grid(2.0**-12, 0, I16), Grid(2.0**-15, 0, I16)


def _dense(x: Tensor, weights: Tensor) -> Tensor:
    return core.matmul(x, core.transpose(ranked(weights, 2, "a matrix of weights"), [1, 0]))


def _scan(
    inputs: Tensor, states: Sequence[Tensor], backwards: bool, step: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """`step` takes a row and the states, and gives the next. Gives the first state at each time, then the last ones."""
    b, (steps, batch, _) = inputs.builder, inputs.shape
    rows = [core.reshape(state, (batch, -1)) for state in states]

    def iterate(count: Tensor, sequence: Tensor, *before: Tensor) -> list[Tensor]:
        time = (steps - 1) - count if backwards else count
        after = step(core.dynamic_slice(inputs, [time], [1])[0], *before)
        return [core.dynamic_update_slice(sequence, after[0][None], [time]), *after]

    sequence, *last = core.for_loop(b, steps, iterate, [b.zeros((steps, *rows[0].shape), rows[0].dtype), *rows])
    return [sequence, *(core.reshape(new, old.shape) for new, old in zip(last, states, strict=True))]


@lowers("_LiteRtRnn")
def rnn(
    b: Builder,
    x: Tensor,
    kernel: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    hidden: Tensor,
    *,
    fused_activation_function: str,
    backwards: bool = False,
) -> list[Tensor]:
    activation, inputs = _ACTIVATIONS[fused_activation_function], _dense(ranked(x, 3), kernel) + bias
    return _scan(inputs, [hidden], backwards, lambda row, hidden: [activation(row + _dense(hidden, recurrent))])


@lowers("_LiteRtLstm")
def lstm(
    b: Builder,
    x: Tensor,
    kernel: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    hidden: Tensor,
    cell: Tensor,
    *others: Tensor,
    optional: Sequence[str],
    coupled: bool,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    backwards: bool = False,
) -> list[Tensor]:
    """The gates are stacked as input, forget, candidate and output. `optional` names the operands in `others`.

    Coupled gates have no input gate, and let in what they forget.
    """
    is_plain = not (optional or coupled) and recurrent.rank == 2 and fused_activation_function == "TANH"
    if is_plain and (grids := _integer_grids(x, hidden, cell)):
        return _integer_lstm(x, kernel, recurrent, bias, [hidden, cell], grids, cell_clip, backwards)
    given, activation = dict(zip(optional, others, strict=True)), _ACTIVATIONS[fused_activation_function]
    names = ("input", "forget", "candidate", "output")[coupled:]
    units = bias.size // len(names)
    biases, norms = (_pieces(vector, names, units) for vector in (bias, given.get("norms")))
    peepholes = _pieces(given.get("peepholes"), [name for name in names if name != "candidate"], units)

    def step(row: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        is_diagonal = recurrent.rank == 1
        total = row + (core.concat([hidden] * len(names), 1) * recurrent if is_diagonal else _dense(hidden, recurrent))
        sums = _pieces(total, names, units)

        def gate(name: str, cell: Tensor) -> Tensor:
            total = sums[name] + cell * peepholes[name] if name in peepholes else sums[name]
            total = _standardised(total) * norms[name] + biases[name] if norms else total
            return activation(total) if name == "candidate" else core.logistic(total)

        kept = gate("forget", cell)
        cell = _clipped(
            kept * cell + (1 - kept if coupled else gate("input", cell)) * gate("candidate", cell), cell_clip
        )
        hidden = gate("output", cell) * activation(cell)
        if "projection" in given:
            hidden = _clipped(_dense(hidden, given["projection"]) + given.get("projection_bias", 0), proj_clip)
        return [hidden, cell]

    inputs = _dense(ranked(x, 3), kernel)
    return _scan(inputs if norms else inputs + bias, [hidden, cell], backwards, step)


def _integer_grids(x: Tensor, hidden: Tensor, cell: Tensor) -> list[Grid] | None:
    while move := x.producer("transpose", "reshape"):
        x = x.builder.wrap(move.operands[0])
    grids = [grid for tensor in (x, hidden, cell) if (grid := grid_of(tensor.value))]
    return grids if [grid.dtype for grid in grids] in ([I8, I8, I16], [I16, I16, I16]) else None


def _integer_lstm(
    x: Tensor,
    kernel: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    states: Sequence[Tensor],
    grids: Sequence[Grid],
    cell_clip: float,
    backwards: bool,
) -> list[Tensor]:
    """Every step is rounded to 16 bits, as in LiteRT's kernel. So an export needs no floats for it either.

    That kernel also rounds the hidden state to 8 bits. Doing so here would let the last bit of each target's sigmoid
    change whole levels of all later steps.
    """
    x_grid, _, cell_grid = grids
    state_grids = _FRACTIONS, cell_grid

    def step(row: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        recalled = rounded(_dense(dequantize(hidden, _FRACTIONS), recurrent), _SUMS)
        total, units = rounded(dequantize(row, _SUMS) + recalled, _SUMS), cell.shape[-1]
        entering, kept, candidate, leaving = (
            rounded(squash(rounded(core.slice_along(total, -1, at * units, units), _SUMS)), _FRACTIONS)
            for at, squash in enumerate((core.logistic, core.logistic, core.tanh, core.logistic))
        )
        cell = rounded(kept * dequantize(cell, cell_grid), cell_grid) + rounded(entering * candidate, cell_grid)
        cell = rounded(_clipped(rounded(cell, cell_grid), cell_clip), cell_grid)
        return list(map(quantize, (leaving * rounded(core.tanh(cell), _FRACTIONS), cell), state_grids))

    wide = x_grid if x_grid.dtype == I16 else Grid(x_grid.scale / 128, 0, I16)
    inputs = quantize(_dense(rounded(ranked(x, 3), wide), kernel) + bias, _SUMS)
    results = _scan(inputs, list(map(quantize, states, state_grids)), backwards, step)
    return list(map(dequantize, results, (_FRACTIONS, *state_grids)))


def _pieces(stacked: Tensor | None, names: Sequence[str], size: Dim) -> dict[str, Tensor]:
    if stacked is None:
        return {}
    stacked = core.conform(stacked, (*stacked.shape[:-1], len(names) * size), "an LSTM's gates")
    return {name: core.slice_along(stacked, -1, index * size, size) for index, name in enumerate(names)}


def _standardised(x: Tensor) -> Tensor:
    centred = x - core.mean(x, [-1], keepdims=True)
    return centred * core.rsqrt(core.mean(centred * centred, [-1], keepdims=True) + _LEAST_VARIANCE)


def _clipped(x: Tensor, limit: float) -> Tensor:
    return core.clamp(x, -limit, limit) if limit > 0 else x


@lowers("_LiteRtSvdf")
def svdf(
    b: Builder,
    x: Tensor,
    features: Tensor,
    taps: Tensor,
    bias: Tensor,
    state: Tensor,
    *,
    rank: int,
    fused_activation_function: str,
) -> list[Tensor]:
    """Each filter remembers its last few projections of the input and weighs them. A unit sums `rank` filters."""
    expect(rank > 0, "an SVDF needs a positive rank")
    batch, (filters, memory) = ranked(x, 2).shape[0], ranked(taps, 2, "an SVDF's weights").shape
    history = core.concat([core.reshape(state, (batch, filters, memory))[..., 1:], _dense(x, features)[..., None]], 2)
    sums = core.reduce(core.reshape(history * taps, (batch, filters // rank, rank * memory)), "sum", [2])
    return [_ACTIVATIONS[fused_activation_function](sums + bias), core.reshape(history, state.shape)]
