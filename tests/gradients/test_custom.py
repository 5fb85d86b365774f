"""Gradients that the model's author has set: `tf.custom_gradient` and its older kin."""

import numpy as np
import pytest
import tensorflow as tf
from support.graphs import write_graph
from support.harness import assert_close, exported, normal
from tensorflow.python.framework.function import Defun

import tfkiln

X = normal(3, 4) * 2


@tf.custom_gradient
def rounded(x):
    return tf.round(x), lambda g: g


@tf.custom_gradient
def clipped_backwards(x):
    return tf.identity(x), lambda g: tf.clip_by_norm(g, 0.5)


@tf.custom_gradient
def two_results(x, count, y):
    only_backwards = tf.cos(x)
    return (x * y, x + tf.cast(count, x.dtype)), lambda g, h: (g * only_backwards + h * y, None, None)


class Customised(tf.Module):
    def __init__(self):
        self.scale, self.table = tf.Variable(normal(4), name="scale"), tf.constant(normal(3, 4, seed=1))

    def plain(self, x):
        return tf.square(clipped_backwards(rounded(x) * x)) + tf.nn.silu(x)

    def several(self, x):
        return tf.multiply(*two_results(x, tf.shape(x)[0], tf.sin(x)))

    def with_state(self, x):
        @tf.custom_gradient
        def scaled(x):
            def gradient(g, variables):
                return g * self.table + self.scale, [tf.reduce_max(g * x, 0)]

            return x * self.scale, gradient

        return tf.tanh(scaled(x) + self.table)

    def in_loop_and_branch(self, x):
        def step(i, h):
            return i + 1, clipped_backwards(tf.tanh(h)) * x + tf.cond(i > 0, lambda: tf.nn.silu(x), lambda: rounded(h))

        return tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]


def saved(function, folder, module=None):
    signature = tf.function(lambda x: {"y": function(x)}, input_signature=[tf.TensorSpec([None, 4], name="x")])
    tf.saved_model.save(module or tf.Module(), folder, signature)
    return tfkiln.load(folder, shapes={"x": "rows,4"})


@pytest.mark.parametrize("name", ["plain", "several", "with_state", "in_loop_and_branch"])
def test_stored_gradients_are_used(name, tmp_path):
    module, x, weights = Customised(), tf.constant(X), normal(3, 4, seed=2)
    model = saved(getattr(module, name), tmp_path, module)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = getattr(module, name)(x)
    wrt = {"x": x} | dict.fromkeys(model._module.variables, module.scale)
    results = model.gradient(wrt=list(wrt), output_gradients=True).compile("reference")(x=X, grad_y=weights)
    assert_close(results["y"], y.numpy())
    for source, want in tape.gradient(y, wrt, tf.constant(weights)).items():
        assert_close(results[f"grad_{source}"], want.numpy())


def test_a_second_gradient_honours_them_too(tmp_path):
    def function(x):
        return rounded(x) * tf.square(x) * tf.stop_gradient(x)

    x = tf.constant(X)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = function(x)
        slope = inner.gradient(y, x)
    second = saved(function, tmp_path).gradient(wrt=["x"]).gradient("grad_x", wrt=["x"])
    assert_close(second.compile("reference")(x=X)["grad_grad_x"], outer.gradient(slope, x).numpy())


def test_the_gradients_of_tensorflow_1(tmp_path):
    with tf.Graph().as_default() as graph:
        backwards = Defun(tf.float32, tf.float32, func_name="backwards")(lambda x, g: g * x * 3)
        x = tf.compat.v1.placeholder(tf.float32, [3], "x")
        with graph.gradient_override_map({"Sign": "Identity"}):
            tf.add(
                tf.sign(x),
                Defun(tf.float32, func_name="floor", grad_func=backwards)(lambda x: tf.floor(x))(x),
                name="y",
            )
    model = tfkiln.load(write_graph(graph, tmp_path / "graph.pb"), inputs=["x:0"], outputs=["y:0"])
    results = model.gradient(wrt=["x:0"]).compile("reference")({"x:0": np.float32([-1, 0.5, 2])})
    assert results["grad_x:0"].tolist() == [-2, 2.5, 7]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (rounded, "IdentityN: its custom gradient CustomGradient-\\d+ is not stored"),
        (lambda x: tf.raw_ops.PreventGradient(input=x, message="too dear"), "forbids a gradient here. too dear"),
    ],
)
def test_a_gradient_that_is_missing_is_refused_only_where_it_is_needed(function, message):
    with exported(lambda x, y: function(x) * y, (X, X), "open") as (_, load, _):
        with pytest.raises(tfkiln.Error, match=message):
            load().gradient(wrt=["x0:0"])
        results = load().gradient(wrt=["x1:0"]).compile("reference")({"x0:0": X, "x1:0": X})
        assert_close(results["grad_x1:0"], function(tf.constant(X)).numpy())
