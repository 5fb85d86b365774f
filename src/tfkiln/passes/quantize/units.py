"""Units: the ops that become one integer kernel. The quantiser forms them, and a back end finds them again."""

from dataclasses import dataclass

import numpy as np

from tfkiln.core.quantized import Grid, NarrowWeights
from tfkiln.ir import Array, Function, Op, Value
from tfkiln.passes.legalise import legalise

INTEGER_ONLY = "tfkiln.integer_only"
"""Marks a function that a back end must refuse rather than compute in float."""

LAYERS = ("core.matmul", "core.conv", "core.conv_transpose")
FIXED_GRIDS = {
    "logistic": Grid(1 / 256, -128),
    "softmax": Grid(1 / 256, -128),
    "log_softmax": Grid(1 / 16, 127),
    "tanh": Grid(1 / 128, 0),
}
_MOVES = ("reshape", "transpose", "slice", "gather", "max_pool", "avg_pool", "resize")
_RESCALES = ("add", "sub", "mul", "mean", "concat", "gelu", "leaky_relu", "elu", "matmul")
"""Their result has a grid of its own. That of a `concat` is also that of its operands."""


def split_into_units(function: Function) -> None:
    """Expand the activations that have no integer kernel into ops that have one. This comes before calibration."""
    legalise(function, lambda op: op.kind not in ("prelu", "swish", "hard_swish"))


def keeps_grid(op: Op) -> bool:
    """Whether the result is on the grid of the first operand, which alone is int8."""
    if op.kind == "pad":
        padding = op.operands[1].constant
        return padding is not None and padding.ndim == 0 and bool(padding == 0)
    return op.kind in (*_MOVES, "clamp") or (op.kind == "reduce" and op.attrs["kind"] in ("max", "min"))


def int8_operands(op: Op) -> tuple[Value, ...]:
    """What an integer kernel for an op between layers would read. Empty if there is no such kernel."""
    if keeps_grid(op):
        return op.operands[:1]
    if op.kind == "reduce" and op.attrs["kind"] == "sum":  # Over an open size, it would outgrow any range.
        return op.operands if all(isinstance(op.operands[0].type.shape[at], int) for at in op.attrs["axes"]) else ()
    return op.operands if op.kind in (*FIXED_GRIDS, *_RESCALES) else ()


def bias_of(layer: Op) -> tuple[Array, Value] | None:
    """The bias that is the only use of a layer's result, with one value for each channel, and the sum with it."""
    addition, channels = layer.result.sole_user, layer.result.type.shape[-1]
    if addition is None or addition.name != "core.add" or addition.result.type != layer.result.type:
        return None
    left, right = addition.operands
    bias = (right if left is layer.result else left).constant
    if bias is None or not isinstance(channels, int) or bias.size not in (1, *bias.shape[-1:]):
        return None
    return np.broadcast_to(bias.reshape(-1), channels), addition.result


@dataclass(frozen=True)
class IntegerUnit:
    """`op` on int8 `operands`, plus `bias`, is `result`. `output` is the `quantise` that alone uses that, if one does.

    A layer has one operand, and `weights` with a scale for each output channel.
    """

    op: Op
    operands: tuple[Value, ...]
    grids: tuple[Grid, ...]
    weights: NarrowWeights | None
    bias: Array | None
    result: Value
    output: Op | None

    @property
    def product_scales(self) -> Array:
        """For each channel of a layer, what one unit of its int32 sum stands for."""
        assert self.weights is not None and self.weights.scales is not None
        return self.weights.scales.reshape(-1) * np.float32(self.grids[0].scale)

    def zero_point_sums(self) -> Array:
        """What the input's zero point adds to each channel of `q @ weights.values`, where padding holds it too."""
        assert self.weights is not None
        values = self.weights.values.T if self.op.attrs.get("transpose_y") else self.weights.values
        return np.asarray(values.reshape(-1, values.shape[-1]).sum(axis=0, dtype=np.int32) * self.grids[0].zero_point)


def integer_unit(op: Op) -> IntegerUnit | None:
    """The unit that `op` begins, if all that it reads is int8. The value that a `pad` pads with is 0."""
    weights = NarrowWeights.of(op.operands[1]) if op.name in LAYERS else None
    if weights and (weights.scales is None or weights.scales.size != op.result.type.shape[-1]):
        return None
    read = op.operands[:1] if weights else int8_operands(op)
    sources = [source for operand in read if (source := operand.producer("core.dequantise"))]
    if not read or len(sources) < len(read):
        return None
    bias, result = (bias_of(op) if weights else None) or (None, op.result)
    output = result.sole_user if result.sole_user and result.sole_user.name == "core.quantise" else None
    operands, grids = tuple(source.operands[0] for source in sources), tuple(map(Grid.of, sources))
    return IntegerUnit(op, operands, grids, weights, bias, result, output)
