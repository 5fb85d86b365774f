"""Compares a SavedModel's default signature with TensorFlow's run of it."""

import numpy as np
import tensorflow as tf

import tfkiln
from support import backends
from support.harness import assert_close


def serves_alike(folder, *feeds):
    loaded = tf.saved_model.load(str(folder))
    serve = loaded.signatures["serving_default"]
    expected = [serve(**{name: tf.constant(x) for name, x in feed.items()}) for feed in feeds]
    model = tfkiln.load(folder, signature="serving_default")
    model._instruments.verify = True
    for backend in (name for name in backends.CHOSEN if name != "tflite"):
        run = model.compile(backend)
        for call, (feed, wanted) in enumerate(zip(feeds, expected, strict=True)):
            results = run(feed)
            assert results.keys() == wanted.keys()
            for name, want in wanted.items():
                assert_close(results[name], want.numpy(), what=f"{name} in call {call} on {backend}")


def texts(*items):
    return np.array([item.encode() if isinstance(item, str) else item for item in items], object)


def feature(values):
    if not values:
        return tf.train.Feature()
    if isinstance(values[0], str):
        return tf.train.Feature(bytes_list={"value": [value.encode() for value in values]})
    return tf.train.Feature(**{"float_list" if isinstance(values[0], float) else "int64_list": {"value": values}})


def example(**features):
    named = {name: feature(values) for name, values in features.items()}
    return tf.train.Example(features={"feature": named}).SerializeToString()
