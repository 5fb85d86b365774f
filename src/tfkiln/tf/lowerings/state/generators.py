"""`tf.random.Generator`, whose variable holds the two words of a Philox counter and then its key."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.random import Philox
from tfkiln.core.sampling import BLOCKS_RESERVED
from tfkiln.ir import DType, Op
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import I64, U64
from tfkiln.tf.lowerings.operands import ranked, scalar
from tfkiln.tf.lowerings.random import distribution_of, integers_between, keyed
from tfkiln.tf.lowerings.state import updates

_WORDS = 3


def _stream(state: Tensor, algorithm: Tensor) -> Philox:
    state.builder.require(_WORDS, "<=", ranked(state, 1, "the state").shape[0], "Philox needs a state of three words")
    words = core.bitcast(state, U64)
    return keyed(words[2:_WORDS], words[:2], scalar(algorithm))


def _advanced(state: Tensor, stream: Philox, samples: Tensor) -> Tensor:
    low = stream.low + samples.astype(U64) * BLOCKS_RESERVED
    counter = core.stack([low, stream.high + (low < stream.low).astype(U64)])
    return core.concat([core.bitcast(counter, I64), state[2:]], 0)


@updates("RngSkip", "RngReadAndSkip")
def skip(b: Builder, state: Tensor, algorithm: Tensor, samples: Tensor) -> list[Tensor]:
    return [_advanced(state, _stream(state, algorithm), scalar(samples)), state[:_WORDS]]


@updates("StatefulUniform", "StatefulStandardNormalV2", "StatefulTruncatedNormal", "StatefulUniformFullInt")
@updates("StatefulUniformInt")
def sample(
    b: Builder, state: Tensor, algorithm: Tensor, shape: Tensor, *limits: Tensor, dtype: DType, op: Op
) -> list[Tensor]:
    stream, dims = _stream(state, algorithm), b.dims(shape)
    if limits:
        samples = integers_between(stream, dims, *limits)
    elif dtype.is_integer:
        samples = core.bitcast(stream.integers(dims, dtype.bits), dtype)
    else:
        samples = stream.sample(distribution_of(op), dims, dtype)
    return [_advanced(state, stream, b.from_dims(product(dims), I64)), samples]
