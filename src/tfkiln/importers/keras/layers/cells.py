"""One step of each recurrent layer. A cell gives its output and its new states, of which the output is the first."""

from functools import partial
from typing import Any, Literal

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.architecture import Layer
from tfkiln.importers.keras.definitions import BIAS, KERNEL, Activation, Call, Weight, defines
from tfkiln.importers.keras.graph import Size, Tensor, op
from tfkiln.importers.keras.layers.convolutions import convolve, spatial_kernel
from tfkiln.importers.keras.layers.core import biased
from tfkiln.importers.keras.nests import leaves
from tfkiln.importers.keras.ops import DataFormat, Ints

_WEIGHTS = [KERNEL, Weight("recurrent_kernel"), BIAS]
_CUDNN_WEIGHTS = [*_WEIGHTS[:2], Weight("bias")]
_UNUSED = ["implementation", "unit_forget_bias", "use_cudnn"]
_STATE_COUNTS = {"SimpleRNNCell": 1, "GRUCell": 1, "CuDNNGRUCell": 1, "LSTMCell": 2, "CuDNNLSTMCell": 2}
_STATE_COUNTS |= {"ConvLSTMCell": 2}

_States = list[Tensor] | Tensor


def stacked(cell: Layer) -> list[Layer]:
    """The plain cells in a cell, in order."""
    return [member for member in cell.family() if member.kind in _STATE_COUNTS]


def state_count(cell: Layer) -> int:
    return sum(_STATE_COUNTS[member.kind] for member in stacked(cell))


def state_shapes(cell: Layer, sequence: Tensor) -> list[list[Size]]:
    """`sequence` has time as its first axis, and the batch as its second."""
    shapes: list[list[Size]] = []
    for member in stacked(cell):
        sizes = _image_sizes(member.options, sequence) if member.kind == "ConvLSTMCell" else [member.options["units"]]
        shapes += [[sequence.size(1), *sizes]] * _STATE_COUNTS[member.kind]
    return shapes


def _image_sizes(options: dict[str, Any], sequence: Tensor) -> list[Size]:
    is_first = options.get("data_format") == "channels_first"
    image = sequence.sizes[3:] if is_first else sequence.sizes[2:-1]
    window, strides, rates = (
        ops.per_axis(options[key], len(image)) for key in ("kernel_size", "strides", "dilation_rate")
    )
    lost = [(size - 1) * rate if options["padding"] == "valid" else 0 for size, rate in zip(window, rates, strict=True)]
    sizes = [(size - margin + stride - 1) // stride for size, margin, stride in zip(image, lost, strides, strict=True)]
    return [options["filters"], *sizes] if is_first else [*sizes, options["filters"]]


def _kernels(call: Call, x: Tensor, units: int, gates: int) -> tuple[Tensor, Tensor]:
    return call.weight("kernel", [x.shape[-1], gates * units]), call.weight("recurrent_kernel", [units, gates * units])


@defines("SimpleRNNCell", weights=_WEIGHTS, ignores=_UNUSED)
def simple_cell(
    call: Call,
    x: Tensor,
    states: _States,
    *,
    units: int,
    activation: Activation,
    use_bias: bool,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> list[Any]:
    call.refuse_training(dropout or recurrent_dropout)
    (h,), (kernel, recurrent) = leaves(states), _kernels(call, x, units, 1)
    h = activation(biased(call, ops.matmul(x, kernel)) + ops.matmul(h, recurrent))
    return [h, [h]]


def _lstm_step(gates: Tensor, c: Tensor, activation: Activation, gate: Activation, axis: int = -1) -> list[Any]:
    entering, forget, candidate, output = ops.split(gates, 4, axis)
    c = gate(forget) * c + gate(entering) * activation(candidate)
    h = gate(output) * activation(c)
    return [h, [h, c]]


@defines("LSTMCell", weights=_WEIGHTS, ignores=_UNUSED)
def lstm_cell(
    call: Call,
    x: Tensor,
    states: _States,
    *,
    units: int,
    activation: Activation,
    recurrent_activation: Activation,
    use_bias: bool,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> list[Any]:
    call.refuse_training(dropout or recurrent_dropout)
    (h, c), (kernel, recurrent) = leaves(states), _kernels(call, x, units, 4)
    gates = biased(call, ops.matmul(x, kernel) + ops.matmul(h, recurrent))
    return _lstm_step(gates, c, activation, recurrent_activation)


def _gru_step(inputs: Tensor, inner: Tensor, h: Tensor, activation: Activation, gate: Activation) -> list[Any]:
    """With the reset gate applied after the product."""
    (x_update, x_reset, x_candidate), (h_update, h_reset, h_candidate) = ops.split(inputs, 3), ops.split(inner, 3)
    update = gate(x_update + h_update)
    h = update * h + (1.0 - update) * activation(x_candidate + gate(x_reset + h_reset) * h_candidate)
    return [h, [h]]


@defines("GRUCell", weights=_WEIGHTS, ignores=_UNUSED)
def gru_cell(
    call: Call,
    x: Tensor,
    states: _States,
    *,
    units: int,
    activation: Activation,
    recurrent_activation: Activation,
    use_bias: bool,
    reset_after: bool = False,  # Every Keras whose default is True records it.
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> list[Any]:
    call.refuse_training(dropout or recurrent_dropout)
    (h,), (kernel, recurrent) = leaves(states), _kernels(call, x, units, 3)
    if reset_after:
        products = [ops.matmul(x, kernel), ops.matmul(h, recurrent)]
        if biases := call.optional_weight("bias", [2, 3 * units]):
            products = [op("BiasAdd", *pair) for pair in zip(products, ops.unstack(biases, 0), strict=True)]
        return _gru_step(products[0], products[1], h, activation, recurrent_activation)
    x_update, x_reset, x_candidate = ops.split(biased(call, ops.matmul(x, kernel)), 3)
    h_update, h_reset = ops.split(ops.matmul(h, ops.slice_along(recurrent, 1, None, 2 * units)), 2)
    update, reset = recurrent_activation(x_update + h_update), recurrent_activation(x_reset + h_reset)
    candidate = activation(x_candidate + ops.matmul(reset * h, ops.slice_along(recurrent, 1, 2 * units, None)))
    h = update * h + (1.0 - update) * candidate
    return [h, [h]]


@defines("CuDNNLSTMCell", "CuDNNGRUCell", weights=_CUDNN_WEIGHTS, ignores=_UNUSED)
def cudnn_cell(call: Call, x: Tensor, states: _States, *, units: int) -> list[Any]:
    """cuDNN reads each gate's block of a kernel in column-major order, and has two biases."""
    (h, *c), gates = leaves(states), 4 if "LSTM" in call.layer.kind else 3

    def product(rows: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        blocks = ops.reshape(ops.transpose(ops.reshape(kernel, [-1, gates, units]), [1, 0, 2]), [gates * units, -1])
        return op("BiasAdd", ops.matmul(rows, ops.transpose(blocks, [1, 0])), bias)

    biases = ops.split(call.weight("bias", [2 * gates * units]), 2)
    inputs, inner = map(product, (x, h), _kernels(call, x, units, gates), biases)
    tanh, sigmoid = partial(op, "Tanh"), partial(op, "Sigmoid")
    return _lstm_step(inputs + inner, c[0], tanh, sigmoid) if c else _gru_step(inputs, inner, h, tanh, sigmoid)


@defines("ConvLSTMCell", weights=_WEIGHTS, ignores=_UNUSED)
def conv_lstm_cell(
    call: Call,
    x: Tensor,
    states: _States,
    *,
    filters: int,
    kernel_size: Ints,
    strides: Ints,
    padding: Literal["valid", "same"],
    data_format: DataFormat,
    dilation_rate: Ints,
    activation: Activation,
    recurrent_activation: Activation,
    use_bias: bool,
    dropout: float = 0.0,
    recurrent_dropout: float = 0.0,
) -> list[Any]:
    call.refuse_training(dropout or recurrent_dropout)
    h, c = leaves(states)
    x, h = ops.channels_last(x, data_format), ops.channels_last(h, data_format)
    kernel = spatial_kernel(call, "kernel", kernel_size, x.shape[-1], 4 * filters)
    recurrent = spatial_kernel(call, "recurrent_kernel", kernel_size, filters, 4 * filters)
    gates = biased(call, convolve(x, kernel, strides, padding, dilation_rate)) + convolve(h, recurrent, 1, "same", 1)
    axis = 1 if data_format == "channels_first" else -1
    return _lstm_step(ops.in_format(gates, data_format), c, activation, recurrent_activation, axis)


@defines("StackedRNNCells")
def stacked_cells(call: Call, x: Tensor, states: Any) -> list[Any]:
    old, new = leaves(states), list[Any]()
    for cell in call.layer.children:
        if not stacked(cell):
            raise UnsupportedError(f"{cell.class_name} is not a cell that tfkiln knows.")
        count = state_count(cell)
        x, own = call.apply(cell, x, old[:count])
        old, new = old[count:], [*new, own]
    return [x, new]
