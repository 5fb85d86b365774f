"""Programs at the edge of what an optimisation may assume, compared with TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, normal

INT32_MAX = 2**31 - 1


def length(x):
    return tf.shape(x)[0]


def test_a_counter_below_zero_with_the_largest_limit():
    def program(x):
        def proceed(i, j, k):
            return (i < 3) & (j < INT32_MAX) & (k < INT32_MAX)

        return tf.while_loop(proceed, lambda *counters: [c + 1 for c in counters], [0, -1, -length(x)])

    agrees(program, normal(2))


@pytest.mark.parametrize(("start", "other_limit"), [(0, 2**63 - 1), (0, 2**32), (1_700_000_000_000, 2**62)])
def test_iterations_are_counted_in_the_counters_own_type(start, other_limit):
    def program(end, other_end):
        initial = [tf.constant(start, tf.int64), 0]
        return tf.while_loop(lambda t, _: (t < end) & (t < other_end), lambda t, sum: [t + 1, sum + 2], initial)[1]

    agrees(program, np.int64(start + 5), np.int64(other_limit), shapes=["static"])


def test_no_iteration_is_counted_up_to_the_lowest_limit():
    def program(end):
        return tf.while_loop(lambda i, _: i < end, lambda i, total: [i + 1, total + 3], [5, 0])[1]

    agrees(program, np.int32(-(2**31)), shapes=["static"])


@pytest.mark.parametrize(
    ("start", "mixed"),
    [
        (np.int32(0), lambda i: i + 0x7ED55D16 + 0x165667B1),
        (np.int32(0), lambda i: i + (INT32_MAX - 30)),
        (np.int64(2**31), lambda i: tf.cast(i, tf.int32)),
    ],
)
def test_arithmetic_on_a_counter_wraps_around(start, mixed):
    def program(x):
        def step(i, total):
            return i + 1, total + tf.where(mixed(i) < 0, x, 0)

        return tf.while_loop(lambda i, _: i < start + 40, step, [tf.constant(start), x])[1]

    agrees(program, normal(2), shapes=["static"])


def test_a_running_maximum_of_a_size_that_changes():
    def program(x):
        def step(i, most, rows):
            return i + 1, tf.maximum(most, i - length(rows)), tf.concat([rows, x[:1]], 0)[::2]

        invariants = [tf.TensorShape([]), tf.TensorShape([]), tf.TensorShape([None])]
        return tf.while_loop(lambda i, *_: i < 6, step, [0, 0, x], invariants)[1]

    agrees(program, normal(3))


def test_positions_under_a_limit_beyond_int32():
    def program(x):
        positions = tf.range(tf.shape(x, tf.int64)[0])
        return tf.reduce_all((tf.constant(0, tf.int64) <= positions) & (positions < 2**40))

    agrees(program, normal(3), shapes=["open"])


def test_a_scale_that_would_overflow_the_weights():
    agrees(lambda x: (x @ (normal(3, 2) * 1e20)) * 1e20, normal(2, 3) * 1e-25, shapes=["static"])
    agrees(lambda x: (x * 1e5) @ (normal(3, 2) * 1e35), normal(2, 3) * 1e-25, shapes=["static"])


def test_rows_without_elements_may_be_reshaped_to_any_number():
    agrees(lambda x: tf.reshape(x, [7, 0]) @ tf.zeros([0, 4]), normal(2, 3, 0), shapes=["static"])


def test_an_empty_slice_of_a_strided_slice():
    agrees(lambda x: x[::3][2:], normal(4), also=[(normal(7),), (normal(0),)])


def test_a_loop_that_never_runs_does_nothing_that_fails():
    def program(x, n):
        def step(i, total):
            return i + 1, total + 12 // n + 12 % n + tf.cast(x[n - 1] + tf.gather(x, n + 9), tf.int32) + 2 ** (n - 1)

        return tf.while_loop(lambda i, _: i < n, step, [0, 0])[1]

    agrees(program, normal(3), np.int32(0), also=[(normal(0), np.int32(0))])


def test_a_slice_of_a_product_without_columns():
    agrees(lambda x, w: tf.reshape(x @ w, [7, 0])[:3], normal(2, 3), normal(3, 0), shapes=["static"])
