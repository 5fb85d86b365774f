"""Stateless ops repeat TensorFlow's numbers. Stateful ones have the right distribution, and never repeat."""

import numpy as np
import pytest
import tensorflow as tf
from support import backends, litert_limits
from support.harness import agrees, exported, feed_of, normal
from tensorflow import raw_ops as raw

SEED = np.int32([7, -3])


def test_uniform_numbers_are_the_same_bits():
    def function(seed):
        floats = [tf.random.stateless_uniform([3, 3], seed, dtype=dtype) for dtype in (tf.float32, tf.float16)]
        bits = [tf.bitcast(x, tf.uint8) for x in (*floats, raw.StatelessRandomUniform(shape=[5], seed=seed))]
        ranged = (
            tf.random.stateless_uniform([5], seed, -4, 90, tf.int32),
            tf.random.stateless_uniform([3], seed, 0, 2**40, tf.int64),
        )
        first = raw.StatelessRandomUniformInt(shape=[2], seed=seed, minval=1, maxval=9)
        full = (
            tf.random.stateless_uniform([3], seed, None, None, tf.uint64),
            raw.StatelessRandomUniformFullInt(shape=[2], seed=seed, dtype=tf.int32),
        )
        return bits, ranged, first, full

    agrees(function, SEED, shapes=["static"])


def test_stateless_ops_that_compute_in_float64():
    def function(seed, x):
        normals = raw.StatelessRandomNormal, raw.StatelessTruncatedNormal
        return [
            tf.bitcast(tf.random.stateless_uniform([3, 3], seed, dtype=tf.float64), tf.uint8),
            [op(shape=[41], seed=seed, dtype=tf.float64) for op in normals],
            tf.random.stateless_categorical(x[:1], 9, seed),
        ]

    agrees(function, SEED, normal(7, 3), shapes=["open"], known_failures=litert_limits.NO_FLOAT64)


def test_other_stateless_ops():
    def function(seed, x):
        key, counter, alg = raw.StatelessRandomGetKeyCounterAlg(seed=seed)
        return [
            (tf.random.stateless_normal(tf.shape(x), seed), tf.random.stateless_truncated_normal([99], seed)),
            (raw.StatelessShuffle(value=x, key=key, counter=counter, alg=alg), raw.StatelessRandomGetAlg()),
        ]

    agrees(function, SEED, normal(7, 3), shapes=["open"])


def draws(function, *inputs):
    """The results of two calls on each back end that runs in process."""
    with exported(function, inputs, "static") as (_, model, __):
        for backend in (name for name in backends.CHOSEN if name != "tflite"):
            run = model().compile(backend)
            yield [
                [results[name] for name in sorted(results)] for results in (run(feed_of(inputs)), run(feed_of(inputs)))
            ]


def test_stateful_distributions():
    count = 40_000

    def function(x):
        return [
            tf.random.uniform([count]),
            tf.random.normal([count]),
            tf.random.truncated_normal([count]),
            tf.random.uniform([count], -2, 5, tf.int32),
            tf.random.categorical(tf.math.log([[0.2, 0.8]]), count),
            tf.random.gamma([count], 0.7),
            tf.random.shuffle(x),
        ]

    moments = [(0.5, 12**-0.5), (0, 1), (0, 0.8796), (1, 2), (0.8, 0.4), (0.7, 0.7**0.5)]
    for first, second in draws(function, np.arange(50, dtype=np.int32)):
        assert not any(map(np.array_equal, first, second))
        for samples, (mean, deviation) in zip(first, moments, strict=False):
            assert (samples.mean(), samples.std()) == pytest.approx((mean, deviation), abs=0.06 * deviation)
        assert sorted(first[-1]) == list(range(50))


def test_each_turn_of_a_loop_draws_afresh():
    def function(x):
        def row(_):
            return tf.map_fn(lambda _: tf.cond(x[0] < 9, lambda: tf.random.uniform([4]), lambda: tf.zeros([4])), x)

        return tf.stack([tf.map_fn(row, x), tf.map_fn(row, x)])

    for (first,), (second,) in draws(function, normal(3)):
        rows = np.concatenate([first, second]).reshape(-1, 4)
        assert len(np.unique(rows, axis=0)) == len(rows)
