"""Random numbers: the Philox 4x32-10 generator in integer ops, with the same bits as TensorFlow's CPU kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import bitcast, cos, log, maximum, minimum, sin, sqrt
from tfkiln.core.indexing import gather
from tfkiln.core.layout import flatten, reshape, stack
from tfkiln.core.reductions import cumulative, reduce
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Dim, DType, Shape, TensorType
from tfkiln.ir.dims import ceil_div, product
from tfkiln.ir.dtypes import BF16, F16, F32, F64, I32, U32, U64

Distribution = Literal["uniform", "normal", "truncated_normal"]

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_MANTISSA_BITS = {F16: 10, BF16: 7, F32: 23}
_CANDIDATES = 16
"""Normal samples drawn for each group of truncated ones. The chance that too few lie inside is below 1e-14."""
_WORDS_RESERVED = 256
"""How far apart TensorFlow starts the streams of neighbouring truncated samples."""


def halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """The low and the high word of a uint64."""
    return x.astype(U32), (x >> 32).astype(U32)


def joined(low: Tensor, high: Tensor) -> Tensor:
    return low.astype(U64) | (high.astype(U64) << 32)


@dataclass(frozen=True)
class Philox:
    """A stream of blocks of four words. The key and both halves of the counter are uint64 scalars."""

    key: Tensor
    low: Tensor
    high: Tensor

    def blocks(self, offsets: Tensor) -> Tensor:
        """The blocks at these distances from the counter, along a new last axis."""
        low = self.low + offsets.astype(U64)
        words, key = [*halves(low), *halves(self.high + (low < self.low).astype(U64))], list(halves(self.key))
        for _ in range(_ROUNDS):
            (low0, high0), (low1, high1) = (halves(words[2 * i].astype(U64) * _MULTIPLIERS[i]) for i in (0, 1))
            words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
            key = [part + step for part, step in zip(key, _KEY_STEPS, strict=True)]
        return stack(words, -1)

    def integers(self, shape: Shape, bits: int) -> Tensor:
        """Random unsigned integers, of 32 or 64 bits."""
        words = self.words(product(shape) * (bits // 32))
        return _first(words if bits == 32 else joined(*_pairs(words)), shape)

    def sample(self, distribution: Distribution, shape: Shape, dtype: DType) -> Tensor:
        if distribution == "truncated_normal":
            return _first(self._truncated(product(shape), dtype), shape).astype(dtype)
        words = self.words(product(shape) * (2 if dtype == F64 else 1))
        samples = uniform(words, dtype) if distribution == "uniform" else _normal(words, dtype)
        return _first(samples, shape).astype(dtype)

    def words(self, count: Dim) -> Tensor:
        """At least `count` random words."""
        return flatten(self.blocks(self.key.builder.iota(ceil_div(count, 4))))

    def _truncated(self, count: Dim, dtype: DType) -> Tensor:
        """Each group of samples has a stream of its own, and takes the first of its candidates that lie inside."""
        b, group = self.key.builder, 2 if dtype == F64 else 4
        groups = ceil_div(count, group)
        starts = b.iota(groups).astype(U64) * (group * _WORDS_RESERVED // 4)
        words = self.blocks(starts[:, None] + b.iota(_CANDIDATES // group).astype(U64))
        candidates = reshape(_normal(flatten(words), dtype), (groups, _CANDIDATES))
        accepted = cumulative((abs(candidates) < 2).astype(I32), "sum", 1)
        picks = reduce((accepted[:, None] <= b.iota(group)[:, None]).astype(I32), "sum", [2])
        return flatten(gather(candidates, picks, 1, batch_dims=1))


def _first(values: Tensor, shape: Shape) -> Tensor:
    return reshape(values[: product(shape)], shape)


def _pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    paired = reshape(values, (-1, 2))
    return paired[:, 0], paired[:, 1]


def uniform(words: Tensor, dtype: DType) -> Tensor:
    """Floats in [0, 1), each made from as many bits as its mantissa has."""
    if dtype == F64:
        high, low = _pairs(words)
        return bitcast(joined(low, (high & 0xFFFFF) | 0x3FF00000), F64) - 1
    bits = _MANTISSA_BITS[dtype]
    return (words & (1 << bits) - 1).astype(I32).astype(F32) * 2.0**-bits


def doubles(words: Tensor, precision: DType) -> Tensor:
    """The uniform float64s that these words stand for, rounded to `precision`."""
    if precision == F64:
        return uniform(words, F64)
    high, low = (part.astype(I32).astype(F32) for part in (_pairs(words)[0] & 0xFFFFF, _pairs(words)[1] >> 8))
    return minimum((high + low * 2.0**-24) * 2.0**-20, 1 - 2.0**-24)


def _normal(words: Tensor, dtype: DType) -> Tensor:
    return box_muller(uniform(words, F64 if dtype == F64 else F32))


def box_muller(uniforms: Tensor) -> Tensor:
    """A pair of normal numbers from each pair of uniform ones."""
    first, second = _pairs(uniforms)
    radius, angle = sqrt(-2 * log(maximum(first, 1e-7))), second * (2 * math.pi)
    return flatten(stack([sin(angle) * radius, cos(angle) * radius], -1))


# Fresh numbers each time that it runs. A target with no generator of its own first applies `seed_randomness`.
define("random", lambda distribution, shape, dtype: TensorType(dtype, shape), pure=False)


def random(b: Builder, distribution: Distribution, shape: Shape, dtype: DType) -> Tensor:
    return b.emit("random", distribution=distribution, shape=shape, dtype=dtype)
