"""Stores the weights of layers and embeddings in fewer bits."""

from collections.abc import Collection, Mapping

import numpy as np

from tfkiln.core import Builder, Tensor
from tfkiln.core.quantized import NarrowWeights
from tfkiln.ir import Array, Function, Op, Value
from tfkiln.ir.dtypes import F32
from tfkiln.passes.quantize.blocks import BLOCK, in_blocks
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.passes.simplify.dead_code import remove_dead_code

_SMALLEST = 1024
"""Weights with fewer elements than this stay in float: the saving would not pay for the scales and the error."""
_GLANCE = 16
"""Looking at this many weights of a channel is enough to rule out most grids."""


def narrow_weights(
    function: Function, bits: int, spared: Collection[Value] = (), moments: Mapping[Op, Array] | None = None
) -> None:
    """Store weights in 16, 8 or 4 bits.

    Only dense layers go down to 4. Weights that a narrow form cannot hold stay as they are.
    """
    for op in list(function.walk()):
        array = op.result.constant if op.name == "core.constant" else None
        if array is None or op.result.type.dtype != F32 or array.size < _SMALLEST or op.result in spared:
            continue
        by_axis: dict[int, list[Op]] = {}
        for user in op.result.users:
            if (axis := channel_axis(user, op.result)) is not None:
                by_axis.setdefault(axis if bits < 16 else 0, []).append(user)
        for axis, users in by_axis.items():
            is_dense = all(user.kind == "matmul" for user in users)
            seen = [moments[user] for user in users if user in moments] if moments else []
            if narrow := _narrowed(
                array, axis, bits if is_dense else max(bits, 8), sum(seen[1:], seen[0]) if seen else None
            ):
                widened = narrow.emit(Builder(function, before=op)).value
                for user in users:
                    if user.kind == "gather":
                        user.replace([_gather_then_widen(Builder(function, before=user), user, narrow).value])
                    else:
                        user.replace_operand(op.result, widened)
    merge_duplicates(function)
    remove_dead_code(function)


def _gather_then_widen(b: Builder, op: Op, table: NarrowWeights) -> Tensor:
    def rows(array: Array) -> Tensor:
        return b.emit("gather", b.constant(array), b.wrap(op.operands[1]), **op.attrs).astype(F32)

    return rows(table.values) if table.scales is None else rows(table.values) * rows(table.scales)


def channel_axis(user: Op, weights: Value) -> int | None:
    """The axis of `weights` whose entries reach separate outputs of `user`, if that uses them as weights."""
    rank = len(weights.type.shape)
    if user.name == "core.gather":
        return 0 if user.operands[0] is weights and rank == 2 and user.attrs["axis"] == 0 else None
    if user.operands[1:2] != (weights,) or user.operands[0] is weights:
        return None
    if user.name == "core.matmul" and rank == 2:
        return 0 if user.attrs["transpose_y"] else 1
    return {"core.conv": rank - 1, "core.conv_transpose": rank - 2}.get(user.name)


def per_channel(weights: Array, axis: int, smallest_scales: Array | float = 0.0) -> NarrowWeights:
    """Symmetric int8. Weights that already lie on a grid keep it, and so lose nothing."""
    channels = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
    peaks = np.abs(channels).max(axis=1)
    scales = peaks / _steps_to_peaks(channels, peaks)
    scales[peaks == 0] = scales[peaks > 0].min(initial=1)  # A bias is rounded by its channel's scale.
    scales = np.maximum(scales, np.maximum(smallest_scales, np.finfo(np.float32).tiny)).astype(np.float32)
    scales = scales.reshape([-1 if at == axis else 1 for at in range(weights.ndim)])
    values = np.clip(np.rint(weights / scales), -127, 127).astype(np.int8, order="C")
    return NarrowWeights(values, scales, 4 if values.min() >= -8 and values.max() <= 7 else 8)


def _steps_to_peaks(channels: Array, peaks: Array) -> Array:
    """For each channel, the fewest equal steps from zero to its peak that meet all its weights, or else 127."""
    counts, widest = np.full(len(peaks), 127, np.float32), channels[np.argmax(peaks)]
    glance = widest[widest != 0][:_GLANCE] / peaks.max()
    if not any(_are_whole(glance, steps) for steps in range(1, 128)):
        return counts
    shares = channels / np.where(peaks > 0, peaks, 1)[:, None]
    for steps in range(1, 127):
        likely = np.flatnonzero((counts == 127) & _are_whole(shares[:, :_GLANCE], steps))
        counts[likely[_are_whole(shares[likely], steps)]] = steps
    # A channel that is whole by chance, as one with a lone weight is, should not coarsen its bias.
    return counts if np.all(_are_whole(shares[counts == 127], 127)) else np.full_like(counts, 127)


def _are_whole(shares: Array, steps: int) -> Array:
    """For each row, whether all its shares are multiples of 1 / `steps`, but for float32's rounding."""
    multiples = shares * steps
    return np.asarray(np.all(np.abs(multiples - np.rint(multiples)) <= 1e-6 * steps, axis=-1))


def _narrowed(weights: Array, axis: int, bits: int, moments: Array | None) -> NarrowWeights | None:
    peak = max(-weights.min(), weights.max())
    if not np.isfinite(peak):
        return None
    if bits == 16:
        half = np.finfo(np.float16)
        return NarrowWeights(weights.astype(np.float16), None, 16) if half.tiny * 16 < peak <= half.max else None
    narrow = per_channel(weights, axis)
    fits_blocks = bits == 4 and weights.shape[1 - axis] % BLOCK == 0 and 1e-3 < peak < 1e4
    return in_blocks(weights, axis, moments) if fits_blocks and narrow.bits > 4 else narrow
