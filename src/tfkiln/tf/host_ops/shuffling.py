"""Shuffled and random datasets. With a seed, the order is TensorFlow's."""

import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.ir import Array
from tfkiln.locks import new_lock
from tfkiln.tf.host_ops.datasets import INFINITE, UNKNOWN, Dataset, Element, dataset_op

_WORD = 0xFFFFFFFF


def _philox(seed: int, stream: int) -> Iterator[int]:
    """The 32-bit words of Philox-4x32-10, as TensorFlow seeds it."""
    for count in itertools.count():
        a, b, c, d = count & _WORD, count >> 32, stream & _WORD, stream >> 32 & _WORD
        low_key, high_key = seed & _WORD, seed >> 32 & _WORD
        for _ in range(10):
            first, second = a * 0xD2511F53, c * 0xCD9E8D57
            a, b, c, d = second >> 32 ^ b ^ low_key, second & _WORD, first >> 32 ^ d ^ high_key, first & _WORD
            low_key, high_key = (low_key + 0x9E3779B9) & _WORD, (high_key + 0xBB67AE85) & _WORD
        yield from (a, b, c, d)


def _streams(first: Array, second: Array, differ: bool) -> Callable[[], Iterator[int]]:
    """Gives the words for each pass over a dataset that has these seeds."""
    seeds = (int(first), int(second)) if first or second else (secrets.randbits(64), secrets.randbits(64))
    fresh_seeds, lock = _philox(*seeds), new_lock()

    def words() -> Iterator[int]:
        with lock:
            return _philox(next(fresh_seeds), next(fresh_seeds)) if differ else _philox(*seeds)

    return words


def seeded_words(seed: int, seed2: int) -> Iterator[int]:
    """With both seeds 0, fresh ones."""
    return _streams(np.array(seed), np.array(seed2), differ=False)()


def _shuffle(elements: Iterable[Element], size: int | None, words: Iterator[int]) -> Iterator[Element]:
    stream = iter(elements)
    buffer = deque(itertools.islice(stream, size))
    while buffer:
        pick = next(words) % len(buffer)
        buffer[0], buffer[pick] = buffer[pick], buffer[0]
        yield buffer.popleft()
        buffer.extend(itertools.islice(stream, 1))


@dataset_op("ShuffleDataset", "ShuffleDatasetV3")
def shuffled(
    source: Array, size: Array, first: Array, second: Array, *_: Array, reshuffle_each_iteration: bool
) -> Dataset:
    dataset: Dataset = source.item()
    if size <= 0 and size != UNKNOWN:
        raise InvalidError(f"the shuffle buffer's size must be positive, but is {size}")
    words, limit = _streams(first, second, reshuffle_each_iteration), None if size == UNKNOWN else int(size)
    return Dataset(lambda: _shuffle(dataset.elements(), limit, words()), dataset.size)


@dataset_op("RandomDataset", "RandomDatasetV2")
def random_words(first: Array, second: Array, *_: Array, rerandomize_each_iteration: bool = False) -> Dataset:
    words = _streams(first, second, rerandomize_each_iteration)
    return Dataset(lambda: ([np.array(word, np.int64)] for word in words()), INFINITE)
