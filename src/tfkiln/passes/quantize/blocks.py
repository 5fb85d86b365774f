"""Four-bit weights, with a scale for each block of inputs."""

import numpy as np

from tfkiln.core.quantized import NarrowWeights
from tfkiln.ir import Array

BLOCK = 32
_SHARES_OF_WIDEST = np.linspace(0.82, 1.09, 7, dtype=np.float32)
_DAMPING = 0.1
"""How far to distrust the samples, as a share of an input's mean energy."""


def in_blocks(matrix: Array, axis: int, moments: Array | None = None) -> NarrowWeights:
    """`axis` is that of the outputs. `moments` is the sum of x.T @ x over samples of the layer's input."""
    weights = np.array(np.moveaxis(matrix, axis, 1), order="C")
    spread = None if moments is None else _spread(moments)
    values, scales = np.empty(weights.shape, np.int8), []
    for start in range(0, len(weights), BLOCK):
        block = slice(start, start + BLOCK)
        scales.append(_best_scales(weights[block]))
        if spread is None:
            values[block] = _levels(weights[block], scales[-1])
        else:
            values[block] = _round_and_make_up(weights[start:], scales[-1], spread[block, start:])
    return NarrowWeights(np.moveaxis(values, 1, axis).copy(), np.moveaxis(np.stack(scales), 1, axis).copy(), 4)


def _levels(weights: Array, scales: Array) -> Array:
    return np.asarray(np.clip(np.rint(weights / scales), -8, 7))


def _best_scales(block: Array) -> Array:
    """A few ways of rounding are each fitted by least squares. Scales are float16 values, as TFLite stores them."""
    widest = np.maximum(np.maximum(block.max(axis=0) / 7, block.min(axis=0) / -8), 1e-7)
    levels = _levels(block, _SHARES_OF_WIDEST[:, None, None] * widest)
    overlaps = (levels * block).sum(axis=1)
    fitted = overlaps / np.maximum(np.square(levels).sum(axis=1), 1)
    best = np.choose(np.argmax(fitted * overlaps, axis=0), fitted)
    return np.asarray(np.maximum(best, 1e-7).astype(np.float16), np.float32)


def _spread(moments: Array) -> Array | None:
    """Row i says how the weights of later inputs can best stand in for those of input i (GPTQ, Frantar et al. 2022)."""
    energy = np.trace(moments) / len(moments)
    if not 0 < energy < np.inf:
        return None
    factor = np.linalg.cholesky(np.linalg.inv(moments.astype(np.float64) / energy + _DAMPING * np.eye(len(moments)))).T
    return np.asarray(factor / np.diag(factor)[:, None], np.float32)


def _round_and_make_up(weights: Array, scales: Array, spread: Array) -> Array:
    """Round the first block, and adjust the later `weights` to compensate for its error. Gives the block's levels."""
    levels, errors = np.empty((2, BLOCK, len(scales)), np.float32)
    for row in range(BLOCK):
        wanted = weights[row] - spread[:row, row] @ errors[:row]
        levels[row] = _levels(wanted, scales)
        errors[row] = wanted - levels[row] * scales
    weights[BLOCK:] -= spread[:, BLOCK:].T @ errors
    return np.asarray(levels)
