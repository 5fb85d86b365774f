"""Updates of variables, in and out of control flow, over several calls."""

import numpy as np
import pytest
import tensorflow as tf
from support.graphs import ref_variable, tf1_graph, v1
from support.harness import normal
from support.sessions import agrees_with_session, both_fail

from tfkiln.formats.protos import op_registry

pytestmark = pytest.mark.usefixtures("quick_on_reference")
IN_PROCESS = ("reference", "xla", "native")
OPTIMISERS = sorted(kind for kind in op_registry() if kind.startswith(("ResourceApply", "ResourceSparseApply")))


def agrees_over_calls(build, calls, scratch, **options):
    """`build` makes variables and gives a function, whose side effects TensorFlow keeps in order."""
    with tf.Graph().as_default() as graph:
        inputs = [v1.placeholder(tf.as_dtype(x.dtype), [None] * x.ndim) for x in map(np.asarray, calls[0])]
        outputs = [tf.identity(y) for y in tf.nest.flatten(tf.function(build(), autograph=False)(*inputs))]
    feeds = [dict(zip(inputs, map(np.asarray, call), strict=True)) for call in calls]
    agrees_with_session(graph, outputs, feeds, scratch, **options)


def values(*variables):
    return [variable.read_value() for variable in variables]


def test_updates_in_loops_and_branches(tmp_path):
    def build():
        total, steps = tf.Variable([0.0, 1.0]), tf.Variable(0)

        def step(i, x):
            tf.switch_case(i % 3, [lambda: total.assign_add(x), lambda: total.assign(x), lambda: total.assign_sub(x)])
            tf.cond(i > 0, lambda: steps.assign_add(1), lambda: i)
            return i + 1, x + total

        return lambda x, n: [tf.while_loop(lambda i, _: i < n, step, (0, x))[1], *values(total, steps)]

    agrees_over_calls(build, [(normal(2), np.int32(n)) for n in (4, 0, 2)], tmp_path)


def test_a_condition_may_write(tmp_path):
    def build():
        tests = tf.Variable(0)
        return lambda n: [tf.while_loop(lambda _: tests.assign_add(1) < n, lambda x: [x + tests], [0]), *values(tests)]

    agrees_over_calls(build, [(np.int32(n),) for n in (4, 0, 9)], tmp_path)


def test_handles_that_are_chosen_at_run_time(tmp_path):
    def build():
        first, second, fixed, other = (tf.Variable(float(value)) for value in range(4))

        def read(handle):
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

        def function(n):
            def swap(i, a, b):
                tf.raw_ops.AssignAddVariableOp(resource=a, value=tf.cast(i, tf.float32))
                return i + 1, b, a

            picked = tf.cond(n > 2, lambda: tf.identity(fixed.handle), lambda: tf.identity(other.handle))
            iterations, a, b = tf.while_loop(lambda i, *_: i < n, swap, (0, first.handle, second.handle))
            with tf.control_dependencies([iterations]):
                return read(a), read(b), read(picked)

        return function

    agrees_over_calls(build, [(np.int32(n),) for n in (3, 2, 0)], tmp_path)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_sparse_updates_with_repeated_indices(dtype, tmp_path):
    def build():
        names = ["Update", "Add", "Sub", "Mul", "Div", "Min", "Max", "NdUpdate", "NdAdd", "NdSub", "NdMin", "NdMax"]
        variables = [tf.Variable((normal(4, 2) * 50).astype(dtype)) for _ in range(len(names) + 1)]

        def function(at, rows):
            for name, variable in zip(names, variables, strict=False):
                where = (
                    {"ref": variable.handle, "indices": at[:, None]}
                    if "Nd" in name
                    else {"resource": variable.handle, "indices": at}
                )
                getattr(tf.raw_ops, f"ResourceScatter{name}")(**where, updates=rows)
            variables[-1][1:3, 0].assign(rows[0])
            tf.raw_ops.ResourceScatterAdd(resource=variables[-1].handle, indices=at, updates=rows[0, 0])
            return *values(*variables), tf.gather(variables[1], at), variables[2].gather_nd(at[:, None])

        return function

    rows = np.array([[2, -3], [4, 5], [-2, 3]], dtype)
    agrees_over_calls(build, [(np.int32([3, 0, 3]), rows), (np.int32([1, 1, 1]), rows)], tmp_path)


@pytest.mark.parametrize("kind", OPTIMISERS)
def test_optimisers(kind, tmp_path):
    definition = op_registry()[kind]
    switches = [attr.name for attr in definition.attr if attr.type == "bool" and attr.name != "use_locking"]
    slots = [argument.name for argument in definition.input_arg if argument.type == tf.resource.as_datatype_enum]

    def build():
        settings = [dict.fromkeys(switches, on) for on in ([False, True] if switches else [False])]
        # Each slot is larger than the square of the one before, so that a centred variance is positive.
        copies = [{name: tf.Variable(normal(4, 2) * 0.1 + 0.5 + at) for at, name in enumerate(slots)} for _ in settings]
        for variables in copies:
            if "mg" in variables:
                variables["mg"] = tf.Variable(normal(4, 2) * 0.1)

        def function(grad, indices):
            given = {"grad": grad, "delta": grad, "indices": indices, "lr_power": -0.4, "global_step": np.int64(2)}
            for variables, options in zip(copies, settings, strict=True):
                given |= {name: variable.handle for name, variable in variables.items()}
                inputs = {x.name: given.get(x.name, 0.9 - 0.07 * at) for at, x in enumerate(definition.input_arg)}
                getattr(tf.raw_ops, kind)(**inputs, **options)
            return [values(*variables.values()) for variables in copies]

        return function

    calls = [(normal(4, 2, seed=seed) * 3, np.int32([2, 0, 2, 3])) for seed in (1, 2)]
    # The formulas are the same for every back end, so two of them are enough to try the rest.
    agrees_over_calls(build, calls, tmp_path, only=None if kind.endswith("Ftrl") else ["reference"])


def test_a_variable_of_open_shape_changes_size(tmp_path):
    def build():
        seen = tf.Variable(np.zeros((0, 2), np.float32), shape=[None, 2])
        return lambda x: [seen.assign(tf.concat([seen, x], 0)), tf.raw_ops.VariableShape(input=seen.handle)]

    agrees_over_calls(build, [(normal(rows, 2),) for rows in (1, 3, 0)], tmp_path, only=IN_PROCESS)


def test_reference_variables(tmp_path):
    with tf1_graph() as graph:
        x = v1.placeholder(tf.float32, [None])
        seen, calls = ref_variable([1.0]), ref_variable(0)
        outputs = [v1.assign(seen, tf.concat([seen, x], 0), validate_shape=False) + 0, calls.count_up_to(5)]
        temporary = tf.raw_ops.TemporaryVariable(shape=[1], dtype=tf.float32, var_name="sum")
        summed = v1.assign_add(v1.assign(temporary, x[:1]), x[-1:])
        outputs.append(tf.raw_ops.DestroyTemporaryVariable(ref=summed, var_name="sum"))
    agrees_with_session(graph, outputs, [{x: normal(2)}, {x: normal(3)}], tmp_path, only=IN_PROCESS)


def test_a_variable_that_the_first_call_sets(tmp_path):
    def build():
        handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="first")

        def function(x):
            def assign():
                with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=x)]):
                    return tf.identity(x)

            tf.cond(tf.raw_ops.VarIsInitializedOp(resource=handle), lambda: x, assign)
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)

        return function

    agrees_over_calls(build, [(np.float32(3),), (np.float32(4),)], tmp_path)


def test_a_critical_section(tmp_path):
    def build():
        count, section = tf.Variable(0), tf.CriticalSection()
        return lambda n: section.execute(lambda: count.assign_add(n))

    agrees_over_calls(build, [(np.int32(3),), (np.int32(4),)], tmp_path)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda v, x: v.assign_add(x), "shape"),
        (lambda v, x: v.scatter_add(tf.IndexedSlices(x, [0, 1, 2])), "index"),
        (lambda v, x: tf.raw_ops.DestroyResourceOp(resource=v.handle), "before it is given a value"),
    ],
)
def test_errors(update, message, tmp_path):
    with tf.Graph().as_default() as graph:
        x, variable = v1.placeholder(tf.float32, [None]), tf.Variable([1.0, 2.0])
        with tf.control_dependencies([update(variable, x)]):
            output = variable.read_value()
    both_fail(graph, [output], {x: normal(3)}, tmp_path, message)


def test_a_generator_goes_on_from_its_state(tmp_path):
    def build():
        state = tf.Variable(np.int64([-300, 5, 77]))
        generator, common = tf.random.Generator(state=state, alg="philox"), {"resource": state.handle, "algorithm": 1}

        def draw(x):
            raw, shape = tf.raw_ops, tf.shape(x)
            floats = (raw.StatefulUniform, raw.StatefulStandardNormalV2, raw.StatefulTruncatedNormal)
            raw.RngSkip(**common, delta=3)
            return [
                (generator.normal(shape), generator.uniform([2], 0, 9, tf.int32), generator.make_seeds(1)),
                [op(**common, shape=shape) for op in floats],
                raw.StatefulUniformInt(**common, shape=shape, minval=-2, maxval=50),
                raw.StatefulUniformFullInt(**common, shape=shape, dtype=tf.int32),
                values(state),
            ]

        return draw

    agrees_over_calls(build, [(normal(5),), (normal(2),)], tmp_path)
