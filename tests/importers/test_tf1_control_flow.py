"""Switches, Merges, frames and reference variables, against a TensorFlow session."""

import random
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import tensorflow as tf
from support.eager import EagerModule
from support.graphs import ref_variable, session, tf1_graph, v1, write_graph

from tfkiln.errors import Error
from tfkiln.importers import import_model

FEEDS = [{"x:0": np.float32(x), "n:0": n} for x, n in [([0.5, -1, 2], 3), ([-0.3, 0.2, -2], 2), ([1, 1, 0.1], 0)]]


@pytest.fixture
def agrees(tmp_path):
    """Check a function of a vector and a count on several calls in a row, and count the ops that it imports as."""

    def check(build, shuffle=False):
        with tf1_graph() as graph:
            outputs = tf.nest.flatten(build(v1.placeholder(tf.float32, [3], "x"), v1.placeholder(tf.int32, [], "n")))
            initialize = v1.global_variables_initializer()
        graph_def = graph.as_graph_def()
        if shuffle:
            graph_def.node.sort(key=lambda node: node.name[::-1])
        (tmp_path / "graph.pb").write_bytes(graph_def.SerializeToString())
        names = [output.name for output in outputs]
        module = import_model(tmp_path / "graph.pb", inputs=["x:0", "n:0"], outputs=names)
        run = EagerModule(module)
        with closing(session(graph)) as oracle:
            oracle.run(initialize)
            for feed in FEEDS:
                actual = run(feed)
                for name, expected in zip(names, oracle.run(outputs, feed), strict=True):
                    np.testing.assert_allclose(actual[name], expected, rtol=1e-5, atol=1e-6, strict=True)
        return Counter(op.kind for op in module.walk())

    return check


def repeat(count, body, *values):
    step = lambda i, *values: (i + 1, *tf.nest.flatten(body(i, *values)))  # noqa: E731
    return tf.while_loop(lambda i, *_: i < count, step, (0, *values))[1:]


def test_conditions_on_one_flag_stay_apart(agrees):
    def layers(x, n):
        training = n > 2
        for _ in range(3):
            x = tf.cond(training, lambda x=x: tf.sin(x) + tf.ones([3]) * 2, lambda x=x: x) * 2
        return x

    ops = agrees(layers)
    assert (ops["IfRegion"], ops["OptionalGetValue"], ops["Switch"]) == (3, 0, 0)


def test_a_constant_learning_phase_leaves_no_branch(agrees):
    ops = agrees(lambda x, n: tf.cond(v1.placeholder_with_default(False, []), lambda: tf.sin(x), lambda: tf.cos(x)))
    assert (ops["IfRegion"], ops["Sin"], ops["Cos"]) == (0, 0, 1)


def test_a_condition_nested_in_itself(agrees):
    def build(x, n):
        flag = n > 2
        return tf.cond(flag, lambda: tf.cond(flag, lambda: x * 2, lambda: tf.sin(x)), lambda: x - 1)

    assert agrees(build)["Sin"] == 0


def test_an_index_out_of_range_takes_the_last_branch(agrees):
    def build(x, n):
        attrs = {"T": v1.AttrValue(type=tf.float32.as_datatype_enum), "num_outs": v1.AttrValue(i=3)}
        first, second, last = x.graph.create_op("_SwitchN", [x, n * 2 - 3], attrs=attrs, name="switch").outputs
        return tf.raw_ops.Merge(inputs=[first, second * 2, -last]).output

    assert agrees(build)["CaseRegion"] == 1


def test_a_merge_of_three_tells_which_was_alive(agrees):
    def build(x, n):
        small, large = tf.raw_ops.Switch(data=x, pred=n > 1)
        middle, largest = tf.raw_ops.Switch(data=large, pred=n > 2)
        return list(tf.raw_ops.Merge(inputs=[largest * 3, small, middle + 1]))

    assert agrees(build)["OptionalGetValue"] == 0


def test_an_assertion_in_a_branch_runs_only_there(agrees):
    def checked(x, n):
        with tf.control_dependencies([tf.debugging.Assert(n > 2, [n])]):
            return x + 1

    agrees(lambda x, n: tf.cond(n > 2, lambda: checked(x, n), lambda: x))


def test_a_body_uses_what_its_condition_computed(agrees):
    def build(x, n):
        shared = []

        def condition(i, y):
            shared.append(tf.cond(i > 0, lambda: tf.sin(y), lambda: y * 2))
            return tf.logical_and(i < n, tf.reduce_sum(shared[0]) < 100)

        return tf.while_loop(condition, lambda i, y: (i + 1, y + shared[0]), (0, x))

    agrees(build)


@pytest.mark.parametrize("resource", [False, True])
def test_updates_in_loops_and_branches(agrees, resource):
    def build(x, n):
        total = v1.Variable([1.0, 2, 3], use_resource=resource)

        def body(i, y):
            updated = tf.cond(i % 2 > 0, lambda: v1.assign_add(total, y), lambda: v1.assign(total, total * 0.5))
            return y + updated

        (y,) = tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, body(i, y)), (0, x), parallel_iterations=1)[1:]
        with tf.control_dependencies([y]):
            return y, total.read_value() + 0

    agrees(build)


def test_an_effect_in_a_condition_runs_once_more_than_the_body(agrees):
    def build(x, n):
        calls = ref_variable(0)

        def condition(i):
            with tf.control_dependencies([v1.assign_add(calls, 1)]):
                return i < n

        with tf.control_dependencies(tf.nest.flatten(tf.while_loop(condition, lambda i: i + 1, [0]))):
            return calls + 0

    agrees(build)


def test_a_reference_is_read_when_it_is_used(agrees):
    def build(x, n):
        variable = ref_variable([1.0, 2, 3])
        before, alias = variable * 1, tf.identity(variable)
        with tf.control_dependencies([before, alias]):
            update = v1.assign_add(variable, x)
        with tf.control_dependencies([update]):
            return before, alias * 1

    agrees(build)


@pytest.mark.parametrize("nested", [True, False])
def test_each_condition_on_a_reference_sees_its_value_at_that_time(agrees, nested):
    def build(x, n):
        flag = ref_variable(True)

        def flipped(y):
            with tf.control_dependencies([y]):
                update = v1.assign(flag, n % 2 < 1)
            with tf.control_dependencies([update]):
                return tf.cond(flag, lambda: y * 2, lambda: y * 3)

        if nested:
            return tf.cond(flag, lambda: flipped(x + 1), lambda: flipped(x - 1))
        return flipped(tf.cond(flag, lambda: x + 1, lambda: x - 1))

    agrees(build)


@pytest.mark.parametrize("optimizer", ["GradientDescent", "Adam", "Adagrad", "RMSProp", "Ftrl", "Adadelta"])
def test_training_steps_on_references(agrees, optimizer):
    def build(x, n):
        dense, rows = ref_variable([1.0, 2, 3]), ref_variable(np.ones((4, 3), np.float32))
        loss = tf.reduce_sum(tf.square(dense * x + tf.gather(rows, [n, 1, 1])))
        with tf.control_dependencies([getattr(v1.train, f"{optimizer}Optimizer")(0.1).minimize(loss)]):
            return loss, dense + 0, rows + 0

    assert not any(kind.startswith(("Apply", "SparseApply", "Scatter")) for kind in agrees(build))


def test_the_other_updates_of_references(agrees):
    def build(x, n):
        variable, counter = ref_variable([1.0, 2, 3]), ref_variable(0)
        updated = v1.scatter_nd_add(v1.scatter_mul(v1.assign_sub(variable, x), [0], [2.0]), [[1]], [5.0])
        with tf.control_dependencies([updated]):
            sliced = variable[1:].assign(x[:2])
        total = tf.raw_ops.TemporaryVariable(shape=[3], dtype=tf.float32, var_name="sum")
        total = v1.assign_add(v1.assign(total, x), x)
        total = tf.raw_ops.DestroyTemporaryVariable(ref=total, var_name="sum")
        return sliced + 0, v1.count_up_to(counter, 9), v1.is_variable_initialized(variable), total

    agrees(build)


def random_program(rng, depth, x, y, n):
    """Nested loops and branches over two vectors, whose inner parts capture values from every level."""
    inner = lambda a, b, m=n: random_program(rng, depth - 1, a, b, m)  # noqa: E731
    kind = rng.choice(["if", "if", "while", "sequence"]) if depth else "leaf"
    if kind == "if":
        flag = rng.choice([lambda: n > 1, lambda: tf.reduce_sum(x) > 0, lambda: y[0] > x[1]])()
        first, second = tf.cond(flag, lambda: (inner(x, y), x), lambda: (inner(y, x), tf.cos(y)))
        return first * second
    if kind == "while":
        return tf.add(*repeat(rng.choice([n, 2]), lambda i, a, b: (inner(a, x, i), tf.sin(a) * b), x, y))
    if kind == "sequence":
        return inner(inner(x, y), y)
    return rng.choice([lambda: tf.sin(x) * y, lambda: tf.tanh(x + y), lambda: x * 0.5 + 0.1])()


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(s, marks=pytest.mark.slow) for s in range(16, 120))])
def test_random_programs_and_their_gradients(agrees, seed):
    def build(x, n):
        y = random_program(random.Random(seed), 2 + seed % 2, x, tf.cos(x), n)
        return y, tf.gradients(tf.reduce_sum(y * y), x)

    agrees(build, shuffle=seed % 3 == 0)


@pytest.mark.parametrize("optimizers", [["function"], ["function", "constfold", "arithmetic", "dependency", "loop"]])
@pytest.mark.parametrize("seed", [*range(1, 5), *(pytest.param(s, marks=pytest.mark.slow) for s in range(5, 40))])
def test_random_programs_as_tensorflow_2_freezes_them(tmp_path, seed, optimizers):
    """Freezing lowers While and If to frames and Switches, and Grappler then merges what the branches share."""
    from tensorflow.python.grappler import tf_optimizer

    @tf.function(input_signature=[tf.TensorSpec([3], name="x"), tf.TensorSpec([], tf.int32, "n")], autograph=False)
    def program(x, n):
        return random_program(random.Random(seed), 2 + seed % 2, x, tf.cos(x), n)

    graph = program.get_concrete_function().graph
    meta_graph = v1.train.export_meta_graph(graph_def=graph.as_graph_def(), graph=graph)
    meta_graph.collection_def["train_op"].node_list.value.append("Identity:0")
    config = v1.ConfigProto(graph_options={"rewrite_options": {"optimizers": optimizers, "min_graph_nodes": -1}})
    (tmp_path / "graph.pb").write_bytes(tf_optimizer.OptimizeGraph(config, meta_graph).SerializeToString())
    module = import_model(tmp_path / "graph.pb", inputs=["x:0", "n:0"], outputs=["Identity:0"])
    for feed in FEEDS:
        np.testing.assert_allclose(EagerModule(module)(feed)["Identity:0"], program(*feed.values()), 1e-5, 1e-6)
    kinds = {op.kind for op in module.walk()}
    assert kinds & {"IfRegion", "WhileRegion"} and "OptionalGetValue" not in kinds


def test_frames_inside_a_library_function(agrees):
    from tensorflow.python.framework import function

    def build(x, n):
        @function.Defun(tf.float32, tf.int32)
        def powers(x, n):
            return repeat(n, lambda i, y: tf.cond(i > 0, lambda: y * x, lambda: y + 1), x)[0]

        return powers(x, n)

    ops = agrees(build)
    assert (ops["LegacyCall"], ops["WhileRegion"], ops["IfRegion"]) == (1, 1, 1)


def test_a_merge_that_may_be_dead_is_refused(tmp_path):
    with tf1_graph() as graph:
        x, p, q = v1.placeholder(tf.float32), v1.placeholder(tf.bool), v1.placeholder(tf.bool)
        inputs = [tf.raw_ops.Switch(data=x, pred=flag)[0] for flag in (p, q)]
        tf.raw_ops.Merge(inputs=inputs, name="either")
    with pytest.raises(Error, match="either: the inputs of this Merge"):
        import_model(write_graph(graph, tmp_path / "graph.pb"))


def test_a_random_number_shared_by_condition_and_body_is_refused(tmp_path):
    with tf1_graph() as graph:
        drawn = []
        condition = lambda y: drawn.append(tf.random.uniform([])) or y < drawn[0]  # noqa: E731
        tf.while_loop(condition, lambda y: y + drawn[0], [v1.placeholder(tf.float32, [])])
    with pytest.raises(Error, match="cannot run twice"):
        import_model(write_graph(graph, tmp_path / "graph.pb"))
