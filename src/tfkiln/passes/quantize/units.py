"""Units: the ops that become one integer kernel. The quantiser forms them, and a back end finds them again."""

from dataclasses import dataclass

import numpy as np

from tfkiln.core.quantized import Grid, NarrowWeights
from tfkiln.ir import Array, DType, Op, Value
from tfkiln.ir.dtypes import F32, I16
from tfkiln.passes.quantize.weights import channel_axis

INTEGER_ONLY = "tfkiln.integer_only"
"""Marks a function that a back end must refuse rather than compute in float."""

LAYERS = ("core.matmul", "core.conv", "core.conv_transpose")
_FIXED_GRIDS = {
    "logistic": Grid(1 / 256, -128),
    "softmax": Grid(1 / 256, -128),
    "log_softmax": Grid(1 / 16, 127),
    "tanh": Grid(1 / 128, 0),
}
_FRACTIONS = Grid(2.0**-15, 0, I16)

_FIRST, _ALL = slice(1), slice(None)
_MOVED = {
    **dict.fromkeys(("reshape", "transpose", "slice", "gather", "reverse", "broadcast", "dynamic_slice"), _FIRST),
    **dict.fromkeys(("pad", "clamp", "reduce", "max_pool", "avg_pool", "resize"), _FIRST),
    **dict.fromkeys(("concat", "max", "min"), _ALL),
    "select": slice(1, None),
    "dynamic_update_slice": slice(2),
}
"""The ops whose result shares one grid with these of their operands."""

_RESCALES = ("add", "sub", "mul", "mean", "matmul", "leaky_relu", "rsqrt", "abs", "exp", *_FIXED_GRIDS)
"""Their result has a grid of its own."""

_ONLY_IN_BYTES = ("log_softmax", "gelu", "elu", "hard_swish", "prelu")


def fixed_grid(kind: str, dtype: DType) -> Grid | None:
    """The grid that an integer kernel for this op gives its result, whatever that holds."""
    if kind not in _FIXED_GRIDS:
        return None
    return _FRACTIONS if dtype == I16 else _FIXED_GRIDS[kind].recast(dtype)


def keeps_grid(op: Op) -> bool:
    """Whether the result is on the same grid as the `integer_operands`."""
    if op.kind == "pad":
        padding = op.operands[1].constant
        return padding is not None and padding.ndim == 0 and bool(padding == 0)
    return op.attrs["kind"] in ("max", "min") if op.kind == "reduce" else op.kind in _MOVED


def has_kernel(op: Op) -> bool:
    """Whether an op between layers has an integer kernel."""
    if op.kind == "reduce" and op.attrs["kind"] == "sum":  # Over an open size, it would outgrow any range.
        return all(isinstance(op.operands[0].type.shape[at], int) for at in op.attrs["axes"])
    return keeps_grid(op) or op.kind in (*_RESCALES, *_ONLY_IN_BYTES)


def takes_int16(op: Op) -> bool:
    return has_kernel(op) and op.kind not in _ONLY_IN_BYTES


def integer_operands(op: Op) -> tuple[Value, ...]:
    """What the integer kernel of an op between layers would read. Empty if there is no such kernel."""
    if keeps_grid(op):
        return op.operands[_MOVED[op.kind]]
    return op.operands if has_kernel(op) else ()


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
    """`op` on the levels of `operands`, plus `bias`, is `result`. `output` is the `quantise` that alone uses that, if
    one does, and `clamp` is what may lie between them.

    A layer has one operand, and `weights` with a scale for each output channel.
    """

    op: Op
    operands: tuple[Value, ...]
    grids: tuple[Grid, ...]
    weights: NarrowWeights | None
    bias: Array | None
    result: Value
    clamp: Op | None
    output: Op | None

    @property
    def ops(self) -> list[Op]:
        return list(dict.fromkeys(op for op in (self.op, self.result.op, self.clamp, self.output) if op))

    @property
    def product_scales(self) -> Array:
        """For each channel of a layer, what one unit of its int32 sum stands for."""
        assert self.weights is not None and self.weights.scales is not None
        scales = np.resize(self.weights.scales, np.array(self.op.result.type.shape[-1:]))
        return scales * np.float32(self.grids[0].scale)

    def zero_point_sums(self) -> Array:
        """What the input's zero point adds to each channel of `q @ weights.values`, where padding holds it too."""
        assert self.weights is not None
        values = self.weights.values.T if self.op.attrs.get("transpose_y") else self.weights.values
        return np.asarray(values.reshape(-1, values.shape[-1]).sum(axis=0, dtype=np.int32) * self.grids[0].zero_point)


def is_per_channel(layer: Op, weights: NarrowWeights) -> bool:
    """Whether they are integers with one scale, or with one for each of the layer's output channels."""
    axis, scales = channel_axis(layer, layer.operands[1]), weights.scales
    if scales is None or axis is None or weights.values.shape[axis] != layer.result.type.shape[-1]:
        return False
    return scales.size == 1 or scales.size == scales.shape[axis] == weights.values.shape[axis]


def integer_unit(op: Op) -> IntegerUnit | None:
    """The unit that `op` begins, if all that it reads is on a grid. The value that a `pad` pads with is 0."""
    if not op.name.startswith("core.") or len(op.results) != 1 or op.result.type.dtype != F32:
        return None
    weights = NarrowWeights.of(op.operands[1]) if op.name in LAYERS else None
    if weights and not is_per_channel(op, weights):
        return None
    read = op.operands[:1] if weights else integer_operands(op)
    sources = [source for operand in read if (source := operand.producer("core.dequantise"))]
    if not read or len(sources) < len(read):
        return None
    bias, result = (bias_of(op) if weights else None) or (None, op.result)
    clamp = _sole_user(result, "core.clamp")
    output = _sole_user(clamp.result if clamp else result, "core.quantise")
    operands, grids = tuple(source.operands[0] for source in sources), tuple(map(Grid.of, sources))
    return IntegerUnit(op, operands, grids, weights, bias, result, clamp if output else None, output)


def _sole_user(value: Value, name: str) -> Op | None:
    return value.sole_user if value.sole_user and value.sole_user.name == name else None
