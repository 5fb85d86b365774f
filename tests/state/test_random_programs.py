"""Random programs of nested loops, branches, list operations and variable updates, in both of TensorFlow's forms.

They compute with small integers, so that every comparison, and so the path taken, is exact.
"""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.graphs import ref_variable, tf1_graph, v1
from support.sessions import agrees_with_session

MODULUS = 101
ACTIONS = ["mix", "append", "append_piece", "read", "read_piece", "scan", "assign", "add", "scatter", "load"]


def blocks(depth):
    action = st.tuples(st.sampled_from(ACTIONS), st.integers(1, 9))
    if depth == 0:
        return st.lists(action, min_size=1, max_size=3)
    loop = st.tuples(st.sampled_from(["count_to_two", "count_to_input", "until_data_says"]), blocks(depth - 1))
    branch = st.tuples(st.just("branch"), blocks(depth - 1), blocks(depth - 1))
    return st.lists(st.one_of(loop, branch, action), min_size=2, max_size=3)


class State(NamedTuple):
    x: tf.Tensor
    rows: tf.TensorArray
    row_count: tf.Tensor
    pieces: tf.TensorArray
    piece_count: tf.Tensor


class Program:
    """Each action waits for `x` and then changes it, which puts side effects in one order in TensorFlow 1 too."""

    def __init__(self, variable, iterations):
        self.variable, self.iterations = variable, iterations

    def outputs(self, block, x):
        options = {"size": 0, "dynamic_size": True, "clear_after_read": False}
        rows, pieces = tf.TensorArray(tf.int32, **options), tf.TensorArray(tf.int32, infer_shape=False, **options)
        state = self.run(block, State(x, rows.write(0, x), tf.constant(1), pieces.write(0, x), tf.constant(1)))
        with tf.control_dependencies([state.x]):
            return [state.x, state.rows.stack(), state.pieces.concat(), self.variable.read_value() + 0]

    def run(self, block, state):
        for name, *arguments in block:
            with tf.control_dependencies([state.x]):
                state = getattr(self, name)(state, *arguments)
        return state

    def mix(self, state, k, *waits):
        with tf.control_dependencies(waits):
            return state._replace(x=tf.ensure_shape((state.x[::-1] * 3 + k) % MODULUS, [3]))

    def append(self, state, k):
        return state._replace(rows=state.rows.write(state.row_count, state.x + k), row_count=state.row_count + 1)

    def append_piece(self, state, k):
        pieces = state.pieces.write(state.piece_count, state.x[: (state.x[0] + k) % 4])
        return state._replace(pieces=pieces, piece_count=state.piece_count + 1)

    def read(self, state, k):
        return self.mix(state, state.rows.read((state.x[1] + k) % state.row_count))

    def read_piece(self, state, k):
        return self.mix(state, tf.reduce_sum(state.pieces.read((state.x[1] + k) % state.piece_count)))

    def scan(self, state, k):
        return self.mix(state, tf.scan(lambda total, entry: total * k + entry, state.x))

    def assign(self, state, k):
        return self.mix(state, k, self.variable.assign(state.x))

    def add(self, state, k):
        return self.mix(state, k, self.variable.assign_add(state.x))

    def scatter(self, state, k):
        return self.mix(state, k, self.variable.scatter_add(tf.IndexedSlices(state.x, state.x % 3)))

    def load(self, state, k):
        return self.mix(state, self.variable.read_value() * k)

    def branch(self, state, then, otherwise):
        def arm(block):
            return lambda: list(self.mix(self.run(block, self.mix(state, 1)), 2))

        return State(*tf.cond(state.x[0] % 2 > 0, arm(then), arm(otherwise)))

    def count_to_two(self, state, body):
        return self._loop(state, body, lambda i, _: i < 2)

    def count_to_input(self, state, body):
        return self._loop(state, body, lambda i, _: i < self.iterations)

    def until_data_says(self, state, body):
        return self._loop(state, body, lambda i, state: i < state.x[2] % 4)

    def _loop(self, state, body, proceed):
        return tf.while_loop(proceed, lambda i, state: (i + 1, self.run(body, state)), (0, state))[1]


def programs(count):
    checks = {"deadline": None, "suppress_health_check": list(HealthCheck)}
    seeded = settings(max_examples=count, derandomize=True, database=None, phases=[Phase.generate], **checks)
    return lambda test: pytest.mark.parametrize("form", ["tf1", "tf2"])(seeded(given(block=blocks(2))(test)))


@programs(2)
def test_a_few_programs(form, block):
    check(form, block)


@pytest.mark.slow
@programs(25)
def test_many_programs(form, block):
    check(form, block)


def check(form, block):
    with tf1_graph() if form == "tf1" else nullcontext(tf.Graph()) as graph, graph.as_default():
        x, iterations = v1.placeholder(tf.int32, [3]), v1.placeholder(tf.int32, [])
        program = Program((ref_variable if form == "tf1" else tf.Variable)([5, 6, 7]), iterations)
        build = program.outputs if form == "tf1" else tf.function(program.outputs, autograph=False)
        outputs = [tf.identity(y) for y in build(block, x)]
    feeds = [{x: np.int32([7, 20, 35]) + count, iterations: np.array(count, np.int32)} for count in (3, 0, 2)]
    with tempfile.TemporaryDirectory() as scratch:
        agrees_with_session(graph, outputs, feeds, Path(scratch))
