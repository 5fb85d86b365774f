"""TensorFlow 1's tensor arrays, and the stacks and gradient arrays of its differentiated loops."""

import numpy as np
import pytest
import tensorflow as tf
from support.graphs import tf1_graph, v1, write_graph
from support.harness import normal
from support.sessions import agrees_with_session, both_fail

import tfkiln

pytestmark = pytest.mark.usefixtures("quick_on_reference")


def with_gradient(y, x):
    return [y, tf.convert_to_tensor(tf.gradients(tf.sin(y), x)[0])]


def array(size, **options):
    return tf.TensorArray(tf.float32, size, clear_after_read=False, **options)


def scan(x):
    return tf.scan(lambda h, row: tf.tanh(h * row + 1), x)


def repeated_reads(x):
    rows = array(tf.shape(x)[0]).unstack(x)
    return rows.read(0) * rows.read(0) + tf.reduce_sum(rows.gather([1, 1, 0]) ** 2, 0)


def scattered(x):
    return array(0, dynamic_size=True).scatter([2, 0, 1], x[:3]).write(3, x[0]).stack()


def split_and_joined(x):
    pieces = array(2, infer_shape=False).split(x, [1, tf.shape(x)[0] - 1])
    return array(2, infer_shape=False).write(0, pieces.read(1) * 2).write(1, pieces.read(0)).concat()


def growing(x):
    def step(i, h, rows):
        return i + 1, tf.tanh(h * x[i]), rows.write(i, h)

    return v1.while_loop(lambda i, *_: i < tf.shape(x)[0], step, (0, x[0], array(0, dynamic_size=True)))[2].stack()


def arrays_in_a_loop(x):
    return tf.map_fn(lambda row: scan(row * row), x)


@pytest.mark.parametrize(
    "function",
    [
        scan,
        repeated_reads,
        scattered,
        split_and_joined,
        growing,
        pytest.param(arrays_in_a_loop, marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients(function, tmp_path):
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        outputs = with_gradient(function(x), x)
    agrees_with_session(graph, outputs, [{x: normal(3, 2)}, {x: normal(5, 2)}], tmp_path)


def test_an_array_of_fixed_size_does_not_grow(tmp_path):
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [None, 2], "x")
        output = array(2).unstack(x).stack()
    both_fail(graph, [output], {x: np.zeros((3, 2), np.float32)}, tmp_path, "no element 2 in a list of 2")


def filled(x, **options):
    return tf.TensorArray(tf.float32, 3, **options).unstack(x)


def written_in_a_loop(x, i):
    def step(count, rows):
        return count + 1, rows.write(count * i, x[count])

    return v1.while_loop(lambda count, _: count < 3, step, (0, array(0, dynamic_size=True)))[1].read(0)


@pytest.mark.parametrize(
    ("function", "match"),
    [
        (lambda x, i: array(3).write(0, x[0]).write(i, x[1]).read(0), "written twice"),
        (lambda x, i: array(3).scatter([0, i], x[:2]).read(0), "written twice"),
        (written_in_a_loop, "written twice"),
        (lambda x, i: (rows := filled(x)).read(0) + rows.read(i), "read twice"),
        (lambda x, i: (rows := filled(x)).gather([0, 2]) + rows.read(i), "read twice"),
    ],
)
def test_an_element_is_written_once_and_read_once(function, match, tmp_path):
    with tf1_graph() as graph:
        x, i = v1.placeholder(tf.float32, [3, 2], "x"), v1.placeholder(tf.int32, [], "i")
        output = function(x, i)
    agrees_with_session(graph, [output], [{x: normal(3, 2), i: np.int32(1)}], tmp_path)
    both_fail(graph, [output], {x: normal(3, 2), i: np.int32(0)}, tmp_path, match)


def test_the_loops_that_tensorflow_builds_keep_no_counts(tmp_path):
    with tf1_graph() as graph:
        output = tf.map_fn(tf.sin, scan(v1.placeholder(tf.float32, [None, 2], "x")))
    model = tfkiln.load(write_graph(graph, tmp_path / "graph.pb"), inputs=["x"], outputs=[output.name])
    model.convert(tmp_path / "core.mlir", stage="core")
    assert "twice" not in (tmp_path / "core.mlir").read_text()
