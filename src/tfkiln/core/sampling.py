"""Draws from distributions that take a varying number of random words, as TensorFlow's CPU kernels make them.

TensorFlow works in float64 here whatever the dtype. The composites have that as their `precision`, which a target with
no float64 lowers: it then reads the same words, and gives the same draws but for about one in a million.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tfkiln.core.activations import horner
from tfkiln.core.builder import Builder
from tfkiln.core.control import while_loop
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import clamp, equal, exp, floor, log, rsqrt, select, sqrt
from tfkiln.core.indexing import gather
from tfkiln.core.layout import broadcast_to, flatten, reshape, stack, transpose
from tfkiln.core.random import Philox, box_muller, doubles
from tfkiln.core.reductions import cumulative, reduce
from tfkiln.core.searching import insertion_points
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Dim, DType, TensorType
from tfkiln.ir.dtypes import F64, I32, I64

BLOCKS_RESERVED = 256
"""How far apart TensorFlow starts the streams of neighbouring draws."""
_SMALL_RATE = 10
_FACTORIALS_LISTED = 16


@dataclass(frozen=True)
class Source:
    """Turns a block of words into a pair of numbers, of which the second is handed out first."""

    convert: Callable[[Tensor], Tensor]
    dtype: DType


class Streams:
    """A stream for each draw of a vector, with a buffer for each source. `state` is what a loop has to carry."""

    def __init__(self, generator: Philox, sources: Sequence[Source], state: Sequence[Tensor]) -> None:
        self._generator, self._sources, self.state = generator, sources, list(state)

    @staticmethod
    def starting(generator: Philox, sources: Sequence[Source], samples: Dim, parameters: Dim) -> Streams:
        """For a flattened matrix with a row for each sample. TensorFlow numbers the draws column by column."""
        b, count = generator.key.builder, samples * parameters
        numbers = flatten(transpose(reshape(b.iota(count, I64), (parameters, samples)), [1, 0]))
        buffers = [(b.zeros((count, 2), each.dtype), b.zeros((count,), I32)) for each in sources]
        return Streams(generator, sources, [numbers * BLOCKS_RESERVED, *(x for pair in buffers for x in pair)])

    def at(self, state: Sequence[Tensor]) -> Streams:
        return Streams(self._generator, self._sources, state)

    def take(self, source: Source, wanted: Tensor) -> Tensor:
        """The next number of each stream. Only those that are `wanted` move on."""
        at = 1 + 2 * self._sources.index(source)
        blocks, (numbers, left) = self.state[0], self.state[at : at + 2]
        refills = wanted & equal(left, 0)
        fresh = reshape(source.convert(flatten(self._generator.blocks(blocks))), numbers.shape)
        numbers = select(refills[:, None], fresh, numbers)
        left = select(refills, 2, left) - wanted.astype(I32)
        self.state[0], self.state[at : at + 2] = blocks + refills.astype(I64), [numbers, left]
        return gather(numbers, left, 1, batch_dims=1)

    def until_accepted(
        self, attempt: Callable[[Streams, Tensor, Tensor], tuple[Tensor, Tensor]], waiting: Tensor, values: Tensor
    ) -> Tensor:
        """`attempt` takes the streams, which draws are waiting, and their values. It gives verdicts and values."""

        def step(waiting: Tensor, values: Tensor, *state: Tensor) -> list[Tensor]:
            streams = self.at(state)
            accepted, drawn = attempt(streams, waiting, values)
            return [
                waiting & ~accepted,
                select(waiting[:, None] if values.rank > 1 else waiting, drawn, values),
                *streams.state,
            ]

        initial = [waiting, values, *self.state]
        final: list[Tensor] = while_loop(waiting.builder, lambda waiting, *_: reduce(waiting, "any"), step, initial)
        self.state = final[2:]
        return final[1]


def _expand_gamma(b: Builder, key: Tensor, low: Tensor, high: Tensor, alphas: Tensor, precision: DType) -> Tensor:
    """Marsaglia and Tsang's method, for a matrix of shapes with a row for each sample."""
    uniforms = Source(lambda words: doubles(words, precision), precision)
    normals = Source(lambda words: box_muller(doubles(words, precision)), precision)
    streams = Streams.starting(Philox(key, low, high), [uniforms, normals], *alphas.shape)
    alpha = flatten(alphas).astype(precision)
    is_exponential, is_small = equal(alpha, 1), alpha < 1
    shifted = select(is_small, alpha + 2 / 3, alpha - 1 / 3)

    def attempt(streams: Streams, waiting: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        x = streams.take(normals, waiting)
        root = 1 + x * rsqrt(9 * shifted)
        cube, u = root * root * root, streams.take(uniforms, waiting & (root > 0))
        is_under = (u < 1 - 0.0331 * (x * x) * (x * x)) | (log(u) < x * x / 2 + shifted * (1 - cube + log(cube)))
        return (root > 0) & is_under, shifted * cube

    draws = streams.until_accepted(attempt, (shifted > 0) & ~is_exponential, b.full(alpha.shape, math.nan, precision))
    u = streams.take(uniforms, is_small | is_exponential)
    draws = select(is_exponential, -log(1 - u), select(is_small, draws * u ** (1 / alpha), draws))
    return reshape(draws, alphas.shape).astype(alphas.dtype)


def _log_factorial(n: Tensor) -> Tensor:
    """From a table, and beyond it by Stirling's series."""
    table = n.builder.constant([math.lgamma(k + 1) for k in range(_FACTORIALS_LISTED)], n.dtype)
    series = horner(1 / (n * n), [-1 / 1680, 1 / 1260, -1 / 360, 1 / 12]) / n
    stirling = (n + 0.5) * log(n) - n + math.log(2 * math.pi) / 2 + series
    return select(n < _FACTORIALS_LISTED, gather(table, clamp(n, 0, _FACTORIALS_LISTED - 1).astype(I32)), stirling)


def _expand_poisson(
    b: Builder, key: Tensor, low: Tensor, high: Tensor, rates: Tensor, dtype: DType, precision: DType
) -> Tensor:
    """For a matrix of rates with a row for each sample."""
    uniforms = Source(lambda words: doubles(words, precision), precision)
    streams = Streams.starting(Philox(key, low, high), [uniforms], *rates.shape)
    rate = flatten(rates).astype(precision)

    def multiply(streams: Streams, waiting: Tensor, so_far: Tensor) -> tuple[Tensor, Tensor]:
        """Knuth's method counts the uniform factors that it takes for a product to fall to exp(-rate)."""
        product = so_far[:, 0] * streams.take(uniforms, waiting)
        return product <= exp(-rate), stack([product, so_far[:, 1] + 1], 1)

    def reject(streams: Streams, waiting: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        """Hörmann's transformed rejection with a squeeze."""
        u, v = streams.take(uniforms, waiting) - 0.5, streams.take(uniforms, waiting)
        slope = 0.931 + 2.53 * sqrt(rate)
        curve, margin = -0.059 + 0.02483 * slope, 0.5 - abs(u)
        count = floor((2 * curve / margin + slope) * u + rate + 0.43)
        is_squeezed = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (slope - 2))
        height = log(v * (1.1239 + 1.1328 / (slope - 3.4)) / (curve / (margin * margin) + slope))
        is_under = height <= -rate + count * log(rate) - _log_factorial(count)
        return is_squeezed | ((count >= 0) & ((margin >= 0.013) | (v <= margin)) & is_under), count

    start = broadcast_to(b.constant([1, -1], precision), (*rate.shape, 2))
    few = streams.until_accepted(multiply, rate < _SMALL_RATE, start)[:, 1]
    many = streams.until_accepted(reject, (rate >= _SMALL_RATE) & (rate < math.inf), rate)
    return reshape(select(rate < _SMALL_RATE, few, many), rates.shape).astype(dtype)


def classes_at(logits: Tensor, shares: Tensor) -> Tensor:
    """The class at each share, from 0 to 1, of a row's probability. Logits that are not finite have none of it."""
    logits = select(abs(logits) < math.inf, logits, -math.inf).astype(shares.dtype)
    totals = cumulative(exp(logits - reduce(logits, "max", [1], keepdims=True)), "sum", 1)
    return insertion_points(totals, shares * totals[:, -1:], after_equal=True)


def _expand_classes(
    b: Builder, key: Tensor, low: Tensor, high: Tensor, logits: Tensor, count: Dim, precision: DType
) -> Tensor:
    draws = logits.shape[0] * count
    shares = doubles(Philox(key, low, high).words(2 * draws), precision)[:draws]
    return classes_at(logits, reshape(shares, (logits.shape[0], count)))


define("draw_gamma", lambda *types, **_: types[-1], expand=_expand_gamma)
define("draw_poisson", lambda *types, dtype, **_: TensorType(dtype, types[-1].shape), expand=_expand_poisson)
define("draw_classes", lambda *types, count, **_: TensorType(I32, (types[-1].shape[0], count)), expand=_expand_classes)


def draw(kind: Literal["gamma", "poisson", "classes"], generator: Philox, parameters: Tensor, **attrs: Any) -> Tensor:
    state = generator.key, generator.low, generator.high
    return parameters.builder.emit(f"draw_{kind}", *state, parameters, **attrs, precision=F64)
