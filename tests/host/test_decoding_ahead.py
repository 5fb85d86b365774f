import threading

import numpy as np
import pytest
import tensorflow as tf
from support.harness import exported, feed_of, integers

import tfkiln
from tfkiln.tf.host_ops.images import ops


def first_images(files, count):
    def decode(index):
        return tf.reduce_sum(tf.cast(tf.io.decode_png(files[index], 3), tf.int32), [0, 1])

    every = tf.map_fn(lambda file: tf.shape(tf.io.decode_png(file, 3)), files[:count], fn_output_signature=tf.int32)
    return every, tf.map_fn(decode, tf.range(count))


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_a_loop_has_its_images_decoded_on_other_threads(backend, monkeypatch):
    files = [tf.io.encode_png(integers(256, 40 + size, 50, 3, dtype=np.uint8)).numpy() for size in range(30)]
    inputs = np.array([*files, b"damaged"], object), np.int32(30)
    decoders, decode = set(), ops.png_pixels

    def watched(*arguments, **options):
        decoders.add(threading.current_thread().name)
        return decode(*arguments, **options)

    monkeypatch.setattr(ops, "png_pixels", watched)
    with exported(first_images, inputs, "open") as (concrete, model, _):
        run = model().compile(backend, threads=2)
    for batch in inputs[0], np.roll(inputs[0][:30], 7):  # The damaged file lies past the loop's end.
        results = run(feed_of([batch, inputs[1]]))
        for index, want in enumerate(concrete(tf.constant(batch), tf.constant(30))):
            np.testing.assert_array_equal(results[f"y{index}:0"], want)
    assert any(name.startswith("tfkiln-decoder") for name in decoders)
    with pytest.raises(tfkiln.Error, match="not an image"):
        run(feed_of([inputs[0], np.int32(31)]))
