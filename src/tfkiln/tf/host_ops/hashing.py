"""TensorFlow's string hashes, bit for bit: FarmHash, its variant of MurmurHash, and SipHash-2-4."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from tfkiln.errors import InvalidError, import_extra
from tfkiln.ir import Array
from tfkiln.tf.host_ops.arrays import each, objects
from tfkiln.tf.host_ops.registry import host_op, like_first

_MURMUR = np.uint64(0xC6A4A7935BD1E995)
_MURMUR_SEED = np.uint64(0xDECAFCAFFE)
_SIP_STATE = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8")


@cache
def _farmhash() -> Callable[[bytes], int]:
    fingerprint: Callable[[bytes], int] = import_extra("farmhash", "text").fingerprint64
    return fingerprint


def fingerprints(x: Array) -> Array:
    return each(_farmhash(), x, np.uint64)


def _shift_mix(x: Array) -> Array:
    mixed: Array = x ^ (x >> 47)
    return mixed


def chain_fingerprints(first: Array, second: Array) -> Array:
    mixed = (first ^ _MURMUR ^ (_shift_mix(second * _MURMUR) * _MURMUR)) * _MURMUR
    return _shift_mix(_shift_mix(mixed) * _MURMUR)


def _by_word_count(x: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Strings that can be hashed side by side: their positions, their lengths, and a row for each 8-byte word.

    The last row holds the 0 to 7 bytes that are left over.
    """
    lengths = each(len, x, np.uint64).ravel()
    for count in np.unique(lengths // 8).tolist():
        at = np.flatnonzero(lengths // 8 == count)
        words = x.ravel()[at].astype(f"S{8 * count + 8}").view("<u8").reshape(len(at), count + 1)
        yield at, lengths[at], words.T


def murmur_hashes(x: Array) -> Array:
    hashes = np.empty(x.size, np.uint64)
    for at, lengths, words in _by_word_count(x):
        state = _MURMUR_SEED ^ (lengths * _MURMUR)
        for word in _shift_mix(words[:-1] * _MURMUR) * _MURMUR:
            state = (state ^ word) * _MURMUR
        state = np.where(lengths % 8, (state ^ words[-1]) * _MURMUR, state)
        hashes[at] = _shift_mix(_shift_mix(state) * _MURMUR)
    return hashes.reshape(x.shape)


def _rotated(x: Array, bits: int) -> Array:
    return (x << bits) | (x >> 64 - bits)


def _sip_rounds(count: int, a: Array, b: Array, c: Array, d: Array) -> tuple[Array, Array, Array, Array]:
    for _ in range(count):
        a, c = a + b, c + d
        a, b, d = _rotated(a, 32), _rotated(b, 13) ^ a, _rotated(d, 16) ^ c
        a, c = a + d, c + b
        b, c, d = _rotated(b, 17) ^ c, _rotated(c, 32), _rotated(d, 21) ^ a
    return a, b, c, d


def keyed_hashes(x: Array, key: Sequence[int] | Array) -> Array:
    hashes = np.empty(x.size, np.uint64)
    start = _SIP_STATE ^ np.tile(np.array(key, np.int64).view(np.uint64), 2)
    for at, lengths, words in _by_word_count(x):
        a, b, c, d = start[:, None].repeat(len(at), 1)
        for word in (*words[:-1], words[-1] | (lengths << 56)):
            a, b, c, d = _sip_rounds(2, a, b, c, d ^ word)
            a = a ^ word
        a, b, c, d = _sip_rounds(4, a, b, c ^ 0xFF, d)
        hashes[at] = a ^ b ^ c ^ d
    return hashes.reshape(x.shape)


@host_op("StringToHashBucketFast", shapes=like_first)
def fast_buckets(x: Array, *, num_buckets: int) -> Array:
    return fingerprints(x) % num_buckets


@host_op("StringToHashBucket", shapes=like_first)
def buckets(x: Array, *, num_buckets: int) -> Array:
    return murmur_hashes(x) % num_buckets


@host_op("StringToHashBucketStrong", shapes=like_first)
def strong_buckets(x: Array, *, num_buckets: int, key: Sequence[int]) -> Array:
    return keyed_hashes(x, key) % num_buckets


@host_op("Fingerprint", shapes=lambda x, _: (x.shape[0], 8))
def fingerprint(x: Array, method: Array) -> Array:
    if method.item() != b"farmhash64":
        raise InvalidError(f"there is no fingerprint method {method.item()!r}")
    words = fingerprints(x).astype("<u8") if x.dtype.hasobject else x
    if not x.dtype.hasobject or x.size != len(x):
        words = fingerprints(objects(row.tobytes() for row in words)).astype("<u8")
    return words.reshape(len(x), 1).view(np.uint8)
