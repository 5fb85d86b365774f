"""Random ops. The stateless ones repeat TensorFlow's numbers; the stateful ones draw fresh ones and ignore `seed`."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.random import Distribution, Philox, joined, random
from tfkiln.errors import UnsupportedError
from tfkiln.ir import DType, Op, Shape
from tfkiln.ir.dtypes import F32, F64, I32, I64, U64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import is_finite, unsigned
from tfkiln.tf.lowerings.operands import ranked, scalar, static_int
from tfkiln.tf.lowerings.ordering import insertion_points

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


def _draw_classes(logits: Tensor, uniform: Tensor) -> Tensor:
    """Logits that are not finite have no chance."""
    b = logits.builder
    b.require(1, "<=", logits.shape[1], "there are no classes to draw from")
    logits = core.select(is_finite(logits), logits, logits.dtype.lowest).astype(uniform.dtype)
    totals = core.cumulative(core.exp(logits - core.reduce(logits, "max", [1], keepdims=True)), "sum", 1)
    return insertion_points(totals, uniform * totals[:, -1:], after_equal=True)


@lowers("StatelessMultinomial")
def stateless_multinomial(b: Builder, logits: Tensor, count: Tensor, seed: Tensor, *, output_dtype: DType) -> Tensor:
    shape = (ranked(logits, 2, "logits").shape[0], b.dim(count))
    return _draw_classes(logits, _seeded(seed).sample("uniform", shape, F64)).astype(output_dtype)


@lowers("StatelessShuffle")
def stateless_shuffle(b: Builder, x: Tensor, *state: Tensor) -> Tensor:
    """Fisher and Yates's shuffle."""
    if x.rank == 0:
        return x
    count = x.shape[0]
    steps = b.iota(count)
    bits = keyed(*state).integers((count,), 32)
    partners = steps + core.rem(bits, (count - steps).astype(bits.dtype)).astype(I32)

    def swap(index: Tensor, order: Tensor) -> list[Tensor]:
        pair = core.stack([index, core.gather(partners, index)])
        return [core.scatter(order, pair, core.reverse(core.gather(order, pair), [0]))]

    return core.gather(x, core.for_loop(b, count, swap, [steps])[0])


@lowers("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
def sample(b: Builder, shape: Tensor, *, dtype: DType, op: Op) -> Tensor:
    return random(b, distribution_of(op), b.dims(shape), dtype)


@lowers("RandomUniformInt")
def integers(b: Builder, shape: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """From 63 bits, which three floats supply."""
    dims = b.dims(shape)
    _check_range(low, high, dims)
    first, second, third = ((random(b, "uniform", dims, F32) * 2**21).astype(I64) for _ in range(3))
    bits, span = (first * 2**21 + second) * 2**21 + third, high.astype(I64) - low.astype(I64)
    return (low.astype(I64) + core.select(span > 0, bits % core.maximum(span, 1), bits)).astype(low.dtype)


@lowers("Multinomial")
def multinomial(b: Builder, logits: Tensor, count: Tensor, *, output_dtype: DType) -> Tensor:
    shape = (ranked(logits, 2, "logits").shape[0], b.dim(count))
    return _draw_classes(logits, random(b, "uniform", shape, F64 if logits.dtype == F64 else F32)).astype(output_dtype)


@lowers("RandomShuffle")
def shuffle(b: Builder, x: Tensor) -> Tensor:
    return core.gather(x, core.argsort(random(b, "uniform", x.shape[:1], F32))) if x.rank else x


@lowers("RandomGamma")
def gamma(b: Builder, shape: Tensor, alpha: Tensor) -> Tensor:
    """Marsaglia and Tsang's method: each sample is drawn again until it is accepted."""
    dims, dtype = (*b.dims(shape), *alpha.shape), F64 if alpha.dtype == F64 else F32
    wide = alpha.astype(dtype)
    shifted = core.select(wide < 1, wide + 1, wide) - 1 / 3

    def attempt(waiting: Tensor, samples: Tensor) -> list[Tensor]:
        normal = random(b, "normal", dims, dtype)
        root = 1 + normal * core.rsqrt(9 * shifted)
        cube = root * root * root
        bound = normal * normal / 2 + shifted * (1 - cube + core.log(cube))
        rejected = (root <= 0) | (core.log(random(b, "uniform", dims, dtype)) >= bound)
        return [waiting & rejected, core.select(waiting, shifted * cube, samples)]

    initial = [core.broadcast_to(wide > 0, dims), b.full(dims, float("nan"), dtype)]
    samples: Tensor = core.while_loop(b, lambda waiting, _: core.reduce(waiting, "any"), attempt, initial)[1]
    boost = core.select(wide < 1, (1 - random(b, "uniform", dims, dtype)) ** (1 / wide), 1)
    return (boost * samples).astype(alpha.dtype)
