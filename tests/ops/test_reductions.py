"""Reductions, scans, sorting, searching and segments."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.harness import agrees, both_raise, integers, normal
from support.known_failures import tflite_refuses
from tensorflow import raw_ops as raw

REDUCTIONS = [tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min, tf.reduce_mean]


def test_reductions():
    def function(x):
        plain = [reduce(x, [0, -1], keepdims=True) for reduce in [*REDUCTIONS, tf.math.reduce_euclidean_norm]]
        logical = tf.reduce_any(x > 1, 1), tf.reduce_all(x > -1), tf.reduce_mean(tf.cast(x * 9, tf.int32), 1)
        return plain, logical, tf.argmax(x, 1), tf.argmin(tf.round(x), -1, tf.int32), tf.reduce_sum(x, [])

    agrees(function, normal(2, 3, 4), also=[(normal(1, 7, 1),)])


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_reduction(data):
    shape = data.draw(arrays.array_shapes(min_dims=2, max_dims=4, min_side=0, max_side=3))
    x = data.draw(arrays.arrays(np.float32, shape, elements=st.sampled_from([0, 1, -2.5, 3, np.inf, -np.inf])))
    axes = data.draw(arrays.valid_tuple_axes(x.ndim, min_size=1))
    agrees(lambda x: [reduce(x, axes) for reduce in REDUCTIONS], x, shapes=["static"])


def test_scans():
    def function(x):
        scans = tf.cumsum, tf.math.cumprod, lambda x, *rest: tf.math.cumulative_logsumexp(x * 50, *rest)[:, 1:-1]
        return [
            scan(x, 1, exclusive, reverse) for scan in scans for exclusive, reverse in ((False, False), (True, True))
        ]

    agrees(function, normal(2, 7))


def test_top_k_and_its_kin():
    def function(x, targets):
        return [
            (tf.math.top_k(x, 3), tf.sort(x), tf.argsort(x, 0, stable=True)),
            [raw.NthElement(input=x, n=2, reverse=reverse) for reverse in (False, True)],
            (tf.math.in_top_k(targets, x, 2), raw.InTopK(predictions=x, targets=targets, k=3)),
        ]

    agrees(function, np.round(normal(4, 6) * 2) + 0.5, np.int32([0, 5, 9, 2]))


def test_searching():
    def function(rows, values):
        found = [tf.searchsorted(rows, values, side) for side in ("left", "right")]
        return found, [raw.Bucketize(input=values, boundaries=list(range(0, 60, step))) for step in (1, 20)]

    values = integers(60, 2, 30, low=-2).astype(np.float32)
    rows = np.sort(integers(50, 2, 41)).astype(np.float32)
    agrees(function, rows, values, also=[(rows[:, :1], values), (rows[:, :32], values)])


def test_unique():
    def function(x):
        flat = tf.reshape(x, [-1])
        by_axis = raw.UniqueV2(x=x, axis=[0]), raw.UniqueWithCountsV2(x=x, axis=[-1], out_idx=tf.int64)
        return tf.unique(flat), tf.unique_with_counts(flat), by_axis, raw.ListDiff(x=flat, y=x[0])

    agrees(function, np.int32([[3, 1, 3], [2, 7, 2], [3, 1, 3], [0, 1, 0]]), also=[(np.int32([[4]]),)])


def test_unsorted_segments_and_bins():
    def function(x, ids):
        kinds = "Sum", "Prod", "Max", "Min"
        segments = [
            getattr(raw, f"UnsortedSegment{kind}")(data=x, segment_ids=ids - 1, num_segments=5) for kind in kinds
        ]
        rows = tf.stack([ids, ids // 2])
        counts = [
            raw.Bincount(arr=ids, size=4, weights=x[:, 0]),
            raw.Bincount(arr=ids, size=6, weights=tf.zeros([0], tf.int32)),
            [
                raw.DenseBincount(input=rows, size=3, weights=tf.zeros([0]), binary_output=flag)
                for flag in (False, True)
            ],
        ]
        return [tf.clip_by_value(found, -9, 9) for found in segments], counts

    agrees(function, normal(6, 2), np.int32([4, 0, 1, 4, 2, 1]))


def test_sorted_segments():
    def function(x, ids):
        kinds = "Sum", "Prod", "Max", "Min"
        first = [getattr(raw, f"Segment{kind}")(data=x, segment_ids=ids) for kind in (*kinds, "Mean")]
        second = tf.function(
            lambda: [getattr(raw, f"Segment{kind}V2")(data=x, segment_ids=ids, num_segments=5) for kind in kinds],
            jit_compile=True,
        )()
        return first, second

    agrees(function, normal(5, 2), np.int32([0, 0, 2, 3, 3]))


def test_histogram():
    agrees(
        lambda x: tf.histogram_fixed_width(x, [-1.0, 1.0], 5),
        normal(4, 9),
        shapes=["static"],
        known_failures=tflite_refuses("HistogramFixedWidth"),
    )


@pytest.mark.parametrize(
    ("function", "match"),
    [
        (lambda ids: tf.math.segment_sum([1.0, 2.0, 3.0], ids), "sorted|increas"),
        (lambda ids: tf.math.unsorted_segment_sum([1.0, 2.0, 3.0], ids, 2), "is not below"),
        (lambda ids: raw.Bincount(arr=-ids, size=3, weights=tf.zeros([0])), "negative"),
        (lambda ids: tf.math.top_k(ids, ids[0] + 2), "at least|cannot take|fewer"),
    ],
)
def test_errors(function, match):
    both_raise(function, np.int32([2, 0, 1]), match=match, shapes=["static"])


def test_sorted_segments_keep_their_infinities():
    def function(x, ids):
        return tf.math.segment_max(x, ids), tf.math.segment_min(-x, ids)

    agrees(function, np.float32([-np.inf, -np.inf, 1]), np.int32([0, 0, 2]), shapes=["static"])
