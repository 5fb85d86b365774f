"""Random ops. Those that have a seed, stateless or not, give TensorFlow's numbers. The others draw fresh ones."""

from collections.abc import Callable

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.random import Distribution, Philox, joined, random
from tfkiln.core.sampling import BLOCKS_RESERVED, classes_at, draw
from tfkiln.errors import UnsupportedError
from tfkiln.ir import Dim, DType, Op, Shape
from tfkiln.ir.dims import ceil_div, max_dim, product
from tfkiln.ir.dtypes import F32, F64, I32, I64, U64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import unsigned
from tfkiln.tf.lowerings.operands import expect, ranked, scalar, static_int
from tfkiln.tf.lowerings.state import updates

_SCRAMBLING_KEY = 0x02461E29_3EC8F720
_PHILOX, _AUTO_SELECT = 1, 3


def distribution_of(op: Op) -> Distribution:
    return "truncated_normal" if "Truncated" in op.kind else "normal" if "Normal" in op.kind else "uniform"


def _seeded(seed: Tensor) -> Philox:
    """One block of Philox scrambles the seed, so that neither half of it needs to be strong."""
    b, seed = seed.builder, core.bitcast(core.conform(seed, [2], "the seed").astype(I64), U64)
    mixed = Philox(b.constant(_SCRAMBLING_KEY, U64), seed[0], seed[1]).blocks(b.constant(0, U64))
    return Philox(joined(mixed[0], mixed[1]), b.constant(0, U64), joined(mixed[2], mixed[3]))


def keyed(key: Tensor, counter: Tensor, algorithm: Tensor) -> Philox:
    b = key.builder
    if algorithm.constant is not None and static_int(algorithm) not in (_PHILOX, _AUTO_SELECT):
        raise UnsupportedError("of the random generators, only Philox is supported.", "Export with alg='philox'.")
    b.check(core.equal(algorithm, _PHILOX) | core.equal(algorithm, _AUTO_SELECT), "the generator must be Philox")
    b.require(2, "<=", ranked(counter, 1, "the counter").shape[0], "Philox needs a counter of two words")
    return Philox(core.conform(key, [1], "the key")[0], counter[0], counter[1])


def _generator(state: tuple[Tensor, ...]) -> Philox:
    """The first version of each op takes a seed, and the second a key, a counter and an algorithm."""
    return _seeded(*state) if len(state) == 1 else keyed(*state)


@lowers("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
def key_and_counter(b: Builder, seed: Tensor, *, op: Op) -> list[Tensor]:
    stream = _seeded(seed)
    return [stream.key[None], core.stack([stream.low, stream.high]), algorithm(b)][: len(op.results)]


@lowers("StatelessRandomGetAlg")
def algorithm(b: Builder) -> Tensor:
    return b.constant(_PHILOX, I32)


@lowers("StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal")
@lowers("StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessTruncatedNormalV2")
def stateless_sample(b: Builder, shape: Tensor, *state: Tensor, dtype: DType, op: Op) -> Tensor:
    return _generator(state).sample(distribution_of(op), b.dims(shape), dtype)


@lowers("StatelessRandomUniformFullInt", "StatelessRandomUniformFullIntV2")
def stateless_bits(b: Builder, shape: Tensor, *state: Tensor, dtype: DType) -> Tensor:
    return core.bitcast(_generator(state).integers(b.dims(shape), dtype.bits), dtype)


def _check_range(low: Tensor, high: Tensor, shape: Shape) -> None:
    if 0 not in shape:
        low.builder.check(scalar(low) < scalar(high), "there is no integer from {} up to {}", low, high)


def integers_between(stream: Philox, shape: Shape, low: Tensor, high: Tensor) -> Tensor:
    _check_range(low, high, shape)
    bits = stream.integers(shape, low.dtype.bits)
    return low + core.bitcast(core.rem(bits, core.bitcast(high - low, unsigned(low.dtype.bits))), low.dtype)


@lowers("StatelessRandomUniformInt", "StatelessRandomUniformIntV2")
def stateless_integers(b: Builder, shape: Tensor, *rest: Tensor) -> Tensor:
    return integers_between(_generator(rest[:-2]), b.dims(shape), *rest[-2:])


def _logits(x: Tensor) -> Tensor:
    x.builder.require(1, "<=", ranked(x, 2, "logits").shape[1], "there are no classes to draw from")
    return x


@lowers("StatelessMultinomial")
def stateless_multinomial(b: Builder, logits: Tensor, count: Tensor, seed: Tensor, *, output_dtype: DType) -> Tensor:
    return draw("classes", _seeded(seed), _logits(logits), count=b.dim(count)).astype(output_dtype)


def _for_each(sample: Callable[[Tensor], Tensor], shape: Shape, parameters: Tensor) -> Tensor:
    """Samples for each element of the parameters, whose shape is the end of `shape`.

    `sample` takes a matrix that has a row of parameters for each sample.
    """
    leading = len(shape) - parameters.rank
    expect(leading >= 0, f"the shape {list(shape)} must end with that of the parameters, {list(parameters.shape)}")
    row = core.flatten(core.conform(parameters, shape[leading:], "the parameters"))
    return core.reshape(sample(core.broadcast_to(row, (product(shape[:leading]), row.size))), shape)


@lowers("StatelessRandomGammaV2", "StatelessRandomGammaV3")
def stateless_gamma(b: Builder, shape: Tensor, *rest: Tensor) -> Tensor:
    return _for_each(lambda alphas: draw("gamma", _generator(rest[:-1]), alphas), b.dims(shape), rest[-1])


@lowers("StatelessRandomPoisson")
def stateless_poisson(b: Builder, shape: Tensor, seed: Tensor, rate: Tensor, *, dtype: DType) -> Tensor:
    return _for_each(lambda rates: draw("poisson", _seeded(seed), rates, dtype=dtype), b.dims(shape), rate)


@lowers("StatelessShuffle")
def stateless_shuffle(b: Builder, x: Tensor, *state: Tensor) -> Tensor:
    return _shuffled(keyed(*state), x) if x.rank else x


def _shuffled(stream: Philox, x: Tensor) -> Tensor:
    """Fisher and Yates's shuffle."""
    b, count = x.builder, x.shape[0]
    steps, bits = b.iota(count), stream.integers((count,), 32)
    partners = steps + core.rem(bits, (count - steps).astype(bits.dtype)).astype(I32)

    def swap(index: Tensor, order: Tensor) -> list[Tensor]:
        pair = core.stack([index, core.gather(partners, index)])
        return [core.scatter(order, pair, core.reverse(core.gather(order, pair), [0]))]

    return core.gather(x, core.for_loop(b, count, swap, [steps])[0])


# Stateful ops with no seed


@lowers("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def sample(b: Builder, shape: Tensor, *, dtype: DType, op: Op) -> Tensor:
    return random(b, distribution_of(op), b.dims(shape), dtype)


@lowers("RandomUniformInt")
def integers(b: Builder, shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Each integer is made from 63 random bits, which three floats supply."""
    dims = b.dims(shape)
    _check_range(low, high, dims)
    first, second, third = ((random(b, "uniform", dims, F32) * 2**21).astype(I64) for _ in range(3))
    bits, span = (first * 2**21 + second) * 2**21 + third, high.astype(I64) - low.astype(I64)
    return (low.astype(I64) + core.select(span > 0, bits % core.maximum(span, 1), bits)).astype(low.dtype)


@lowers("Multinomial")
def multinomial(b: Builder, logits: Tensor, count: Tensor, *, output_dtype: DType) -> Tensor:
    shares = random(b, "uniform", (_logits(logits).shape[0], b.dim(count)), F64 if logits.dtype == F64 else F32)
    return classes_at(logits, shares).astype(output_dtype)


@lowers("RandomShuffle")
def shuffle(b: Builder, x: Tensor) -> Tensor:
    return core.gather(x, core.argsort(random(b, "uniform", x.shape[:1], F32))) if x.rank else x


def _fresh(b: Builder) -> Philox:
    parts = (random(b, "uniform", (4,), F32) * 2**23).astype(I32)
    return Philox(joined(parts[0], parts[1]), b.constant(0, U64), joined(parts[2], parts[3]))


def _gamma(stream: Philox, shape: Tensor, alpha: Tensor) -> Tensor:
    return _for_each(lambda alphas: draw("gamma", stream, alphas), (*shape.builder.dims(shape), *alpha.shape), alpha)


def _poisson(stream: Philox, shape: Tensor, rate: Tensor, dtype: DType) -> Tensor:
    return _for_each(
        lambda rates: draw("poisson", stream, rates, dtype=dtype), (*shape.builder.dims(shape), *rate.shape), rate
    )


@lowers("RandomGamma")
def gamma(b: Builder, shape: Tensor, alpha: Tensor) -> Tensor:
    return _gamma(_fresh(b), shape, alpha)


@lowers("RandomPoisson", "RandomPoissonV2")
def poisson(b: Builder, shape: Tensor, rate: Tensor, *, dtype: DType) -> Tensor:
    return _poisson(_fresh(b), shape, rate, dtype)


# Stateful ops with a seed. Each takes the number of blocks that it has used, and gives the new number first.


def _resumed(used: Tensor, op: Op) -> Philox:
    key, stream = (used.builder.constant(op.attrs.get(name, 0) % 2**64, U64) for name in ("seed", "seed2"))
    return Philox(key, core.bitcast(used, U64), stream)


def _reserving(used: Tensor, count: Dim, draws: Tensor) -> list[Tensor]:
    return [used + used.builder.from_dims(count, I64) * BLOCKS_RESERVED, draws]


@updates("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def seeded_sample(b: Builder, used: Tensor, shape: Tensor, *, dtype: DType, op: Op) -> list[Tensor]:
    draws = _resumed(used, op).sample(distribution_of(op), b.dims(shape), dtype)
    return _reserving(used, draws.size, draws)


@updates("RandomUniformInt")
def seeded_integers(b: Builder, used: Tensor, shape: Tensor, low: Tensor, high: Tensor, *, op: Op) -> list[Tensor]:
    draws = integers_between(_resumed(used, op), b.dims(shape), low, high)
    return _reserving(used, draws.size, draws)


@updates("Multinomial")
def seeded_multinomial(
    b: Builder, used: Tensor, logits: Tensor, count: Tensor, *, output_dtype: DType, op: Op
) -> list[Tensor]:
    draws = draw("classes", _resumed(used, op), _logits(logits), count=b.dim(count)).astype(output_dtype)
    return _reserving(used, draws.shape[0] * ceil_div(draws.shape[1], 4) * 8, draws)


@updates("RandomShuffle")
def seeded_shuffle(b: Builder, used: Tensor, x: Tensor, *, op: Op) -> list[Tensor]:
    if x.rank == 0:
        return [used, x]
    blocks = b.from_dims(ceil_div(max_dim(x.shape[0] - 1, 0), 4), I64)
    return [core.select(b.from_dims(x.size) > 1, used + blocks, used), _shuffled(_resumed(used, op), x)]


@updates("RandomGamma")
def seeded_gamma(b: Builder, used: Tensor, shape: Tensor, alpha: Tensor, *, op: Op) -> list[Tensor]:
    draws = _gamma(_resumed(used, op), shape, alpha)
    return _reserving(used, draws.size, draws)


@updates("RandomPoisson", "RandomPoissonV2")
def seeded_poisson(b: Builder, used: Tensor, shape: Tensor, rate: Tensor, *, dtype: DType, op: Op) -> list[Tensor]:
    draws = _poisson(_resumed(used, op), shape, rate, dtype)
    return _reserving(used, draws.size, draws)
