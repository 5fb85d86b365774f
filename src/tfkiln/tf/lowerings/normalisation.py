"""Batch normalisation and local response normalisation."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir.dims import max_dim, product
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.geometry import Layout
from tfkiln.tf.lowerings.operands import ranked, widened


def _per_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    """`x` and the vectors, all with the same expression for the number of channels."""
    channels = ranked(vectors[0], 1, "a vector for the channels").shape[0]
    x = core.conform(x, (*x.shape[:-1], channels), "the input")
    return [x, *(core.conform(vector, [channels], "a vector for the channels") for vector in vectors)]


def _normalised_rows(x: Tensor, scale: Tensor, offset: Tensor, epsilon: float) -> Tensor:
    """Keras spells layer normalisation as batch normalisation of one image, whose channels are the rows.

    That op has no scale or offset of its own.
    """
    rows = core.normalize(core.reshape(x.astype(scale.dtype), (scale.size, product(x.shape[2:]))), epsilon)
    rows = rows if scale.splat == 1 else rows * scale[:, None]
    return core.reshape(rows if offset.splat == 0 else rows + offset[:, None], x.shape)


@lowers("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    old_mean: Tensor,
    old_variance: Tensor,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
) -> list[Tensor]:
    """Gives the result, the running mean and variance, the mean and variance that were used, and a spare."""
    layout = Layout.named(data_format)
    wide, scale, offset = _per_channel(layout.enter(x).astype(scale.dtype), scale, offset)
    if is_training:
        axes, count = range(x.rank - 1), product(wide.shape[:-1])
        mean = core.mean(wide, axes)
        centred = wide - mean
        variance = core.mean(centred * centred, axes)
        if layout.channels_first and x.shape[0] == 1:
            y = _normalised_rows(x, scale, offset, epsilon)
        else:
            y = layout.leave(centred * (scale * core.rsqrt(variance + epsilon)) + offset)
        running = [mean, variance * (b.tensor(count, mean.dtype) / max_dim(count - 1, 1))]
        if exponential_avg_factor != 1:
            pairs = zip((old_mean, old_variance), running, strict=True)
            running = [old * (1 - exponential_avg_factor) + new * exponential_avg_factor for old, new in pairs]
    else:
        _, mean, variance = _per_channel(wide, old_mean, old_variance)
        factor = scale * core.rsqrt(variance + epsilon)
        y, running = layout.leave(wide * factor + (offset - mean * factor)), [mean, variance]
    return [y.astype(x.dtype), *running, mean, variance, b.zeros((), scale.dtype)]


@lowers("FusedBatchNormGrad", "FusedBatchNormGradV2", "FusedBatchNormGradV3")
def batch_norm_grad(
    b: Builder,
    gradient: Tensor,
    x: Tensor,
    scale: Tensor,
    mean: Tensor,
    variance: Tensor,
    *_: Tensor,
    epsilon: float,
    data_format: str,
    is_training: bool,
) -> list[Tensor]:
    layout, axes = Layout.named(data_format), range(x.rank - 1)
    wide, scale, mean, variance = _per_channel(layout.enter(x).astype(scale.dtype), scale, mean, variance)
    gradient = core.conform(layout.enter(gradient).astype(scale.dtype), wide.shape, "the gradient")
    inverse = core.rsqrt(variance + epsilon)
    normalised = (wide - mean) * inverse
    for_offset, for_scale = core.reduce(gradient, "sum", axes), core.reduce(gradient * normalised, "sum", axes)
    if is_training:
        count = product(wide.shape[:-1])
        gradient = gradient - for_offset / count - normalised * (for_scale / count)
    spare = b.zeros([0], scale.dtype)
    return [layout.leave((gradient * (scale * inverse)).astype(x.dtype)), for_scale, for_offset, spare, spare]


@lowers("BatchNormWithGlobalNormalization")
def global_batch_norm(
    b: Builder,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    offset: Tensor,
    scale: Tensor,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Tensor:
    x, mean, variance, offset = _per_channel(x, mean, variance, offset)
    factor = core.rsqrt(variance + variance_epsilon)
    factor = factor * scale if scale_after_normalization else factor
    return x * factor + (offset - mean * factor)


def _neighbour_sums(x: Tensor, radius: int) -> Tensor:
    padded = core.pad_along(x, -1, radius, radius)
    views = [core.slice_along(padded, -1, shift, x.shape[-1]) for shift in range(2 * radius + 1)]
    return sum(views[1:], views[0])


@lowers("LRN")
def response_norm(b: Builder, x: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Tensor:
    wide = widened(ranked(x, 4))
    return (wide * (bias + alpha * _neighbour_sums(wide * wide, depth_radius)) ** -beta).astype(x.dtype)


@lowers("LRNGrad")
def response_norm_grad(
    b: Builder, gradient: Tensor, x: Tensor, y: Tensor, *, depth_radius: int, bias: float, alpha: float, beta: float
) -> Tensor:
    dtype = x.dtype
    gradient, x, y = map(widened, (gradient, ranked(x, 4), y))
    norm = bias + alpha * _neighbour_sums(x * x, depth_radius)
    through_norm = x * _neighbour_sums(gradient * y / norm, depth_radius) * (2 * alpha * beta)
    return (gradient * norm**-beta - through_norm).astype(dtype)
