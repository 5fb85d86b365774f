"""Arithmetic on sizes gives what tensors of its dtype give, and still leaves shapes symbolic."""

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import agrees, exported, feed_of, normal

import tfkiln

INT32_MAX = 2**31 - 1
SIZES = [(1, 2), (3000, 7), (50_000, 70_000), (3_000_000, 2_500_000), (2**30 + 7, 2**30 + 11)]


def on_sizes(program, dtype=tf.int32, sizes=SIZES):
    """Empty tensors have long axes at no cost."""
    first, *others = [tuple(np.zeros((size, 0), np.float32) for size in pair) for pair in sizes]
    agrees(lambda *xs: program(*(tf.shape(x, dtype)[0] for x in xs)), *first, also=others, shapes=["open"])


def test_int32_arithmetic_wraps_around():
    def program(n, m):
        wrapping = [n * 1103515245 + 12345, n * 1_000_003, n * n, n * m, n * m * n, n + m, 3 * n - m, n + INT32_MAX]
        uses = [[x, x % 97, x // 3, tf.maximum(x, 0), tf.cast(x < 0, tf.int32), tf.abs(x)] for x in wrapping]
        casts = [tf.cast(tf.stack(wrapping), dtype) for dtype in (tf.int64, tf.float32)]
        return tf.stack(uses), casts, n * 4096 // 4096, -n % 16_000, (m - n) // 1001, n // 65536 // 65536

    on_sizes(program)


def test_int64_arithmetic_does_not_wrap_at_32_bits():
    def program(n, m):
        wide = tf.stack([n * 1_000_000_000, n * m, n + m, n * n * m * m, n + 2**40, tf.minimum(n, 2**40)])
        return wide, n * 1_000_000_000 // 16_000, n * m % 1_000_003, tf.cast(n * m, tf.int32) // 5

    on_sizes(program, tf.int64)


@pytest.mark.parametrize("dtype", [tf.int8, tf.uint8, tf.int16])
def test_a_narrow_cast_keeps_the_low_bits(dtype):
    on_sizes(lambda n, m: [tf.cast(tf.cast(x, dtype), tf.int32) // 3 for x in (n, n + m)])


def test_a_hash_of_a_size_may_be_a_size_or_a_position():
    table = np.arange(97, dtype=np.float32)
    on_sizes(
        lambda n, m: [tf.ones([n * 1_000_003 % 97 + 1]), tf.constant(table)[n * n % 97], tf.gather(table, n * m % 97)]
    )


def test_a_size_that_has_overflowed_is_never_used():
    empty = [np.zeros((size, 0), np.float32) for size in (50_000, 70_000)]
    with exported(lambda x, y: tf.ones([tf.shape(x)[0] * tf.shape(y)[0] % 97]), empty, "open") as (_, model, _):
        for backend in {*backends.CHOSEN} - {"tflite"}:
            with pytest.raises(tfkiln.Error, match="overflowed to 84"):
                model().compile(backend)(feed_of(empty))


def test_the_arithmetic_of_real_models_stays_symbolic(tmp_path):
    def program(x):
        batch, height, width, _ = tf.unstack(tf.shape(x))
        windows = tf.reshape(x, [batch * height * width * 4096 // 4096 // 2, 2 * 4])
        flat = tf.reshape(windows, tf.cast([batch, tf.size(x) // batch], tf.int64))
        return flat[:, : height * width // 2]

    agrees(program, normal(1, 2, 3, 4), also=[(normal(3, 4, 2, 4),)], shapes=["open"])
    with exported(program, [normal(1, 2, 3, 4)], "open") as (_, model, _):
        model().convert(tmp_path / "core.mlir", to="mlir", stage="core")
    assert "core.size" not in (tmp_path / "core.mlir").read_text()
