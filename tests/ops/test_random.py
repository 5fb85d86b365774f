"""Ops with a seed repeat TensorFlow's numbers. The others have the right distribution, and never repeat."""

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import agrees, assert_close, exported, feed_of, normal
from support.known_failures import tflite_refuses
from tensorflow import raw_ops as raw

import tfkiln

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
    def function(seed):
        normals = raw.StatelessRandomNormal, raw.StatelessTruncatedNormal
        return [
            tf.bitcast(tf.random.stateless_uniform([3, 3], seed, dtype=tf.float64), tf.uint8),
            [op(shape=[41], seed=seed, dtype=tf.float64) for op in normals],
        ]

    agrees(
        function,
        SEED,
        shapes=["open"],
        known_failures=tflite_refuses("StatelessRandomNormal StatelessRandomUniformV2 StatelessTruncatedNormal"),
    )


def test_other_stateless_ops():
    def function(seed, x):
        key, counter, alg = raw.StatelessRandomGetKeyCounterAlg(seed=seed)
        return [
            (tf.random.stateless_normal(tf.shape(x), seed), tf.random.stateless_truncated_normal([99], seed)),
            (raw.StatelessShuffle(value=x, key=key, counter=counter, alg=alg), raw.StatelessRandomGetAlg()),
        ]

    agrees(function, SEED, normal(7, 3), shapes=["open"])


@pytest.mark.slow
def test_draws_by_rejection():
    def function(seed, x):
        return [
            tf.random.stateless_categorical(x[:1], 9, seed),
            tf.random.stateless_gamma([5, 4], seed, [0.3, 1.0, 2.5, 40.0]),
            tf.random.stateless_poisson([9, 5], seed, [0.0, 0.7, 9.0, 10.0, 300.0]),
        ]

    agrees(function, SEED, normal(7, 3), shapes=["open"])


@pytest.mark.slow
def test_the_slope_of_a_gamma_draw():
    alpha, draw = np.float32([0.01, 0.5, 1, 7, 300]), np.float32([[1e-8, 0.1, 2, 3, 290], [0, 4, 30, 9, 340]])
    function = lambda alpha, draw: raw.RandomGammaGrad(alpha=alpha, sample=draw)  # noqa: E731
    agrees(function, alpha, draw, shapes=["static"], known_failures=tflite_refuses("RandomGammaGrad"))


SEEDED = {
    "plain": lambda x: [
        tf.random.uniform(tf.shape(x), seed=1),
        tf.random.truncated_normal([5], seed=2),
        tf.random.uniform([3], 0, 99, tf.int32, seed=3),
        tf.random.shuffle(x, seed=4),
        tf.random.categorical(x[:1], 5, seed=5),
    ],
    "in control flow": lambda x: tf.map_fn(
        lambda row: tf.cond(row[0] > 0, lambda: row + tf.random.normal([3], seed=6), lambda: row),
        x,
        parallel_iterations=1,
    ),
    "by rejection": lambda x: [tf.random.gamma([2], [0.5, 3], seed=7), tf.random.poisson([3], [2.0, 50.0], seed=8)],
}


@pytest.mark.parametrize("kind", ["plain", "in control flow", pytest.param("by rejection", marks=pytest.mark.slow)])
def test_a_seeded_op_goes_on_with_its_stream_from_call_to_call(kind):
    agrees(SEEDED[kind], normal(7, 3), also=[(normal(2, 3),), (normal(7, 3),)], shapes=["open"])


def test_a_seeded_stream_starts_again_in_a_new_model_an_export_and_after_a_reset():
    feed = feed_of([normal(3)])
    with exported(lambda x: x + tf.random.normal([3], seed=1), [normal(3)], "static") as (concrete, model, scratch):
        wanted = [concrete(tf.constant(normal(3)))[0] for _ in range(2)]
        model().convert(scratch / "saved", to="savedmodel")
        model().convert(scratch / "library", to="c")
        run, saved = model().compile("reference"), tfkiln.load(scratch / "saved").compile("reference")
        for call in (run, run, saved, tfkiln.load_library(scratch / "library")):
            call.reset()
            for want in wanted:
                assert_close(*call(feed).values(), want)


def test_a_seeded_op_in_a_branch_that_never_runs_leaves_the_model_stateless():
    def function(x):
        return tf.cond(tf.constant(False), lambda: tf.nn.dropout(x, 0.5, seed=1), lambda: x)

    with exported(function, [normal(3)], "static") as (_, model, __):
        assert not model().compile("reference").variables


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
            tf.random.shuffle(x),
        ]

    moments = [(0.5, 12**-0.5), (0, 1), (0, 0.8796), (1, 2), (0.8, 0.4)]
    for first, second in draws(function, np.arange(50, dtype=np.int32)):
        assert not any(map(np.array_equal, first, second))
        for samples, (mean, deviation) in zip(first, moments, strict=False):
            assert (samples.mean(), samples.std()) == pytest.approx((mean, deviation), abs=0.06 * deviation)
        assert sorted(first[-1]) == list(range(50))


@pytest.mark.slow
def test_stateful_distributions_by_rejection():
    for first, second in draws(
        lambda x: [tf.random.gamma([40_000], x), tf.random.poisson([40_000], x)], np.float32(0.7)
    ):
        assert not any(map(np.array_equal, first, second))
        for samples in first:
            assert (samples.mean(), samples.var()) == pytest.approx((0.7, 0.7), abs=0.07)


def test_each_iteration_of_a_loop_draws_afresh():
    def function(x):
        def row(_):
            return tf.map_fn(lambda _: tf.cond(x[0] < 9, lambda: tf.random.uniform([4]), lambda: tf.zeros([4])), x)

        return tf.stack([tf.map_fn(row, x), tf.map_fn(row, x)])

    for (first,), (second,) in draws(function, normal(3)):
        rows = np.concatenate([first, second]).reshape(-1, 4)
        assert len(np.unique(rows, axis=0)) == len(rows)
