"""Normalisations. Under mixed precision they compute in float32, as Keras's do."""

from typing import Any

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, Weight, defines
from tfkiln.importers.keras.graph import Operand, Tensor, op
from tfkiln.importers.keras.ops import Ints

_GAMMA, _BETA = Weight("gamma", "scale"), Weight("beta", "center")
_MOVING = [Weight(name, trainable=False) for name in ("moving_mean", "moving_variance")]
_RENORM = [Weight(name, "renorm", trainable=False) for name in ("moving_stddev", "renorm_mean", "renorm_stddev")]


def _parameter(call: Call, name: str, x: Tensor, axes: list[int]) -> Tensor | None:
    """A weight with an entry for each position along `axes`, made to broadcast against `x`."""
    weight = call.optional_weight(name, dtype=x.dtype)
    if weight is None or (weight.rank == x.rank > len(axes)):
        return weight
    return ops.along(call.weight(name, [x.shape[axis] for axis in axes], x.dtype), axes, x.rank)


def normalized(
    x: Tensor, mean: Tensor, variance: Tensor, gamma: Tensor | None, beta: Tensor | None, epsilon: float
) -> Tensor:
    scale = op("Rsqrt", variance + epsilon)
    scale = scale * gamma if gamma else scale
    return x * scale + (beta - mean * scale if beta else -mean * scale)


@defines(
    "BatchNormalization",
    "BatchNormalizationV1",
    "BatchNormalizationV2",
    "SyncBatchNormalization",
    weights=[_GAMMA, _BETA, *_MOVING, *_RENORM],
    ignores=["momentum", "synchronized", "renorm_clipping", "renorm_momentum", "fused"],
    keeps_mask=True,
)
def batch_normalization(
    call: Call, x: Tensor, *, axis: Ints, epsilon: float, center: bool, scale: bool, renorm: bool = False
) -> Tensor:
    wide, axes = ops.at_least_float32(x), ops.axes_of(x, axis)
    gamma, beta, mean, variance = (_parameter(call, weight.name, wide, axes) for weight in (_GAMMA, _BETA, *_MOVING))
    assert mean and variance
    if call.training and call.layer.trainable:
        if renorm or x.mask:
            raise UnsupportedError("it is called with training=True, and has a mask or renorm=True.")
        mean, variance = ops.moments(wide, [other for other in range(x.rank) if other not in axes])
    return normalized(wide, mean, variance, gamma, beta, epsilon).astype(call.dtype)


@defines(
    "LayerNormalization",
    weights=[
        Weight("gamma", lambda options: options["scale"] or options["rms_scaling"]),
        Weight("beta", lambda options: options["center"] and not options["rms_scaling"]),
    ],
    keeps_mask=True,
    casts_inputs=False,
)
def layer_normalization(
    call: Call, x: Tensor, *, axis: Ints, epsilon: float, center: bool, scale: bool, rms_scaling: bool = False
) -> Tensor:
    x, axes = ops.at_least_float32(x), ops.axes_of(x, axis)
    gamma, beta = (_parameter(call, name, x, axes) for name in ("gamma", "beta"))
    mean, variance = ops.moments(x, axes)
    if rms_scaling and gamma:
        return (x * op("Rsqrt", variance + epsilon) * gamma).astype(call.dtype)
    return normalized(x, mean, variance, gamma, beta, epsilon).astype(call.dtype)


@defines("RMSNormalization", weights=[Weight("scale")])
def rms_normalization(call: Call, x: Tensor, *, axis: Ints = -1, epsilon: float = 1e-6) -> Tensor:
    wide = ops.at_least_float32(x)
    mean_square = ops.reduced("Mean", op("Square", wide), axis, keepdims=True)
    return (wide * op("Rsqrt", mean_square + epsilon) * call.weight("scale").astype(wide.dtype)).astype(x.dtype)


@defines(
    "GroupNormalization", "Addons>GroupNormalization", weights=[_GAMMA, _BETA], keeps_mask=True, casts_inputs=False
)
def group_normalization(
    call: Call, x: Tensor, *, groups: int, axis: int, epsilon: float, center: bool, scale: bool
) -> Tensor:
    if x.mask and not call.is_keras_3:
        raise UnsupportedError("Keras 2's group normalisation of a masked input is not supported.")
    x, axis = ops.at_least_float32(x), ops.normal_axis(axis, x.rank)
    channels, sizes = ops.fixed_size(x, axis), x.sizes
    split = [channels, 1] if groups == -1 else [groups, channels // groups]
    grouped = ops.reshape(x, [*sizes[:axis], *split, *sizes[axis + 1 :]])
    gamma, beta = (
        weight and ops.along(ops.reshape(weight, split), [axis, axis + 1], grouped.rank)
        for weight in (call.optional_weight(name, [channels], x.dtype) for name in ("gamma", "beta"))
    )
    mean, variance = ops.moments(grouped, [other for other in range(1, grouped.rank) if other != axis])
    return ops.reshape(normalized(grouped, mean, variance, gamma, beta, epsilon), sizes).astype(call.dtype)


@defines("UnitNormalization", keeps_mask=True)
def unit_normalization(call: Call, x: Tensor, *, axis: Ints | None) -> Tensor:
    return ops.l2_normalize(x.astype(call.dtype), axis, 1e-24 if call.is_keras_3 else 1e-12)


def _is_adapted(options: dict[str, Any]) -> bool:
    return options["mean"] is None


@defines(
    "Normalization",
    weights=[Weight(name, _is_adapted, trainable=False) for name in ("mean", "variance", "count")],
    keeps_mask="in Keras 3",
)
def normalization(
    call: Call,
    x: Tensor,
    *,
    axis: Ints | None,
    mean: Operand | None = None,
    variance: Operand | None = None,
    invert: bool = False,
) -> Tensor:
    x, axes = x.astype(call.dtype), ops.axes_of(x, [] if axis is None else axis)

    def statistic(name: str, given: Operand | None) -> Tensor:
        value = call.weight(name) if mean is None else call.graph.constant(given, call.dtype)
        if value.rank > len(axes):  # Keras reshapes whatever has the right number of entries.
            value = ops.reshape(value, [x.size(axis) for axis in axes])
        return ops.along(value, axes[len(axes) - value.rank :], x.rank)

    centre, deviation = statistic("mean", mean), op("Maximum", op("Sqrt", statistic("variance", variance)), ops.EPSILON)
    return centre + x * deviation if invert else (x - centre) / deviation
