"""TensorLists and Optionals, against TensorFlow."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from support import harness
from support.harness import both_raise, exported, normal
from support.known_failures import litert_fails
from tensorflow.python.ops import list_ops

import tfkiln
from tfkiln import pipeline

pytestmark = pytest.mark.usefixtures("quick_on_reference")
agrees = partial(harness.agrees, shapes=["open"])
F32 = tf.float32
THREE, NONE = np.int32(3), np.int32(0)


def loop(count, step, *initial, **options):
    """Carries values of any shape."""
    invariants = [tf.TensorShape([]), *(tf.TensorShape(None) for _ in initial)]
    return tf.while_loop(
        lambda i, *_: i < count, lambda i, *rest: [i + 1, *step(i, *rest)], [0, *initial], invariants, **options
    )[1:]


def empty(shape=None, dtype=F32, limit=None):
    return list_ops.empty_tensor_list(shape, dtype, limit)


def reserve(count, shape=None):
    return list_ops.tensor_list_reserve(shape, count, F32)


def unstack(x):
    return list_ops.tensor_list_from_tensor(x, None)


def stack(items, **options):
    return list_ops.tensor_list_stack(items, F32, **options)


def concat(items):
    return tf.raw_ops.TensorListConcat(input_handle=items, element_dtype=F32)


def get(items, index, shape=None):
    return list_ops.tensor_list_get_item(items, index, F32, shape)


def pop(items, dtype=F32):
    return list_ops.tensor_list_pop_back(items, dtype)


put, push, length = list_ops.tensor_list_set_item, list_ops.tensor_list_push_back, list_ops.tensor_list_length


def resize(items, size):
    return tf.raw_ops.TensorListResize(input_handle=items, size=size)


def prefixes(x, n):
    """A list whose elements differ in length."""
    return loop(n, lambda i, items: [push(items, x[: i + 1])], empty())[0]


def gradient_of(function):
    def differentiated(x, *others):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(tf.sin(function(x, *others)))
        return y, tf.convert_to_tensor(tape.gradient(y, x))

    return differentiated


def core_of(function, *inputs):
    with exported(function, inputs, "open") as (_, model, _):
        (lowered,) = pipeline.to_optimised_core(model()._module).functions.values()
    return lowered


def kinds_in_loops(function):
    return {inner.kind for op in function.walk() if op.kind == "while" for inner in op.walk()}


def test_single_elements():
    def program(x, i):
        items = put(push(unstack(x), x[0] * 2), i, -x[1])
        rest, last = pop(items)
        declared = list_ops.tensor_list_element_shape(reserve(1, [None, 2]), tf.int64)
        return stack(items), stack(rest), last, get(items, i), length(rest), declared

    agrees(program, normal(4, 2), THREE, also=[(normal(2, 5), NONE)])


def test_unset_elements_are_zeros():
    def program(x, i):
        sparse = put(reserve(5), i, x)
        regrown = resize(pop(push(push(empty(), x), x))[0], 4)
        cut = resize(resize(unstack(tf.stack([x, x, x])), i - 2), 3)
        spaced = put(empty(), i, x, resize_if_index_out_of_bounds=True)
        return stack(sparse), get(sparse, 0), stack(reserve(i, [2])), stack(regrown), stack(cut), stack(spaced)

    agrees(program, normal(2), THREE)


def test_an_unset_element_has_the_shape_that_is_asked_for():
    agrees(lambda x: get(put(reserve(2), 0, x), 1, [5]), normal(2), shapes=["static"])


def test_many_elements_at_once():
    def program(x, at, lengths):
        scattered = list_ops.tensor_list_scatter(x[:3], at, None)
        into = list_ops.tensor_list_scatter(x[:3], at, input_handle=unstack(-x))
        pieces = list_ops.tensor_list_split(x, None, lengths)
        both = list_ops.tensor_list_concat_lists(unstack(x), scattered, F32)
        gathered = list_ops.tensor_list_gather(into, at[::-1], F32)
        return stack(scattered), stack(into), gathered, concat(unstack(x)), concat(pieces), get(pieces, 2), stack(both)

    agrees(program, normal(4, 2), np.int32([3, 0, 2]), np.int64([1, 0, 3]))


def test_a_list_grows_for_as_long_as_its_loop_runs():
    def program(x, limit):
        def step(x, items):
            return x + 1, push(items, x)

        return stack(tf.while_loop(lambda x, _: x[0] < limit, step, [x, empty([2])])[1])

    start = np.zeros(2, np.float32)
    agrees(program, start, np.float32(5), also=[(start, np.float32(0)), (start, np.float32(1100))])


def test_a_read_may_come_before_the_first_write():
    def program(x, n):
        def step(i, items):
            return [put(items, i, tf.cond(i > 0, lambda: get(items, i - 1) * 2, lambda: x))]

        return stack(loop(n, step, reserve(n))[0])

    agrees(program, normal(2), THREE)


def test_uneven_elements():
    def program(x, n):
        items = prefixes(x, n)
        rest, last = pop(items)
        evened = list_ops.tensor_list_gather(put(items, 0, x[:2]), [0, 1], F32)
        return concat(items), concat(rest), last, get(items, 1), evened

    agrees(program, normal(4, 2), THREE, also=[(normal(5, 1), np.int32(5))])


def test_elements_whose_size_changes_between_iterations():
    def program(x, n):
        return concat(loop(n, lambda _, x, items: [tf.concat([x, x + 1], 0), push(items, x)], x, empty())[1])

    agrees(program, normal(1, 2), THREE)


def test_branches_give_different_lists():
    def program(x, n):
        items = tf.cond(n > 0, lambda: push(push(empty(), x), x), lambda: push(empty(), x[:1]))
        (kept,) = loop(5, lambda i, kept: [tf.cond(i % 2 < n, lambda: push(kept, x), lambda: kept)], push(empty(), x))
        return stack(items), concat(push(items, x)), stack(kept)

    agrees(program, normal(3), np.int32(1), also=[(normal(3), NONE)])


def test_lists_of_lists():
    def program(x, n):
        (outer,) = loop(
            n, lambda i, outer: [push(outer, prefixes(x, i))], push(empty(dtype=tf.variant), unstack(x[None]))
        )
        inner = [list_ops.tensor_list_get_item(outer, index, tf.variant) for index in (0, 1, n)]
        return concat(inner[0]), length(inner[1]), concat(inner[2])

    agrees(program, normal(3, 2), THREE)


def test_sums_of_lists():
    def program(x, n):
        uneven = tf.add_n([prefixes(x, n), tf.zeros_like(prefixes(x, n)), prefixes(-3 * x, n)])
        disjoint = tf.add_n([put(reserve(2), 0, x), put(reserve(2), 1, x[:1])])
        return (
            stack(tf.add_n([unstack(x), put(reserve(length(unstack(x))), 1, x[0])])),
            concat(uneven),
            concat(disjoint),
        )

    agrees(program, normal(3, 2), THREE)


def test_list_constants():
    from tfkiln.formats.protos import message_class
    from tfkiln.formats.tensors import to_proto

    def program(x):
        # Three elements, of which number 1 is unset; float32; no limit; shape [2].
        shape = tf.TensorShape([2]).as_proto().SerializeToString()
        proto = message_class("TensorProto")(dtype=tf.variant.as_datatype_enum, tensor_shape={})
        data = proto.variant_val.add(
            type_name="tensorflow::TensorList", metadata=b"\1\1\1" + b"\xff" * 9 + b"\1" + shape
        )
        data.tensors.extend([to_proto(normal(2)), to_proto(normal(2, seed=1))])
        attrs = {"dtype": tf.compat.v1.AttrValue(type=proto.dtype), "value": tf.compat.v1.AttrValue()}
        attrs["value"].tensor.ParseFromString(proto.SerializeToString())
        (items,) = x.graph.create_op("Const", [], [tf.variant], attrs=attrs).outputs
        return stack(push(items, x))

    agrees(program, normal(2), shapes=["static"])


def test_lists_of_strings():
    def program(words, n):
        (items,) = loop(n, lambda i, items: [put(items, 2 * i, words[i], True)], empty([], tf.string))
        return list_ops.tensor_list_stack(items, tf.string)

    with exported(program, inputs := (np.array([b"a", b"bc", b"d"], object), THREE), "open") as (_, model, _):
        assert model().compile("reference")({"x0:0": inputs[0], "x1:0": 3})["y0:0"].tolist() == [
            b"a",
            b"",
            b"bc",
            b"",
            b"d",
        ]


def scan(x):
    return tf.scan(lambda h, row: tf.tanh(h * row + 1), x, x[0])


def nested_loops(x):
    def outer(i, h):
        return i + 1, tf.while_loop(lambda j, _: j <= i, lambda j, h: (j + 1, tf.tanh(h * x[j])), (0, h))[1]

    return tf.while_loop(lambda i, _: i < tf.shape(x)[0], outer, (0, x[0]))[1]


def branch_in_loop(x):
    return tf.map_fn(lambda row: tf.cond(row[0] > 0, lambda: tf.exp(row) * row, lambda: tf.cos(row * row)), x)


def uneven_concat(x):
    def step(i, items):
        return i + 1, items.write(i, tf.tanh(x[: i + 1]))

    items = tf.TensorArray(F32, 3, infer_shape=False, element_shape=[None, None])
    return tf.while_loop(lambda i, _: i < 3, step, (0, items))[1].concat()


@pytest.mark.parametrize(
    "function", [scan, pytest.param(nested_loops, marks=pytest.mark.slow), branch_in_loop, uneven_concat]
)
def test_the_gradients_that_tensorflow_builds(function):
    agrees(gradient_of(function), normal(3, 2), also=[(normal(4, 3),)])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x, n: get(unstack(x), n), "no element 3 in a list of 3"),
        (lambda x, n: stack(put(unstack(x), -n, x[0])), "no element -3"),
        (lambda x, n: stack(loop(n + 1, lambda i, items: [put(items, i, x)], reserve(n))[0]), "no element 3"),
        (lambda x, n: stack(loop(n, lambda i, items: [push(items, x)], empty(limit=2))[0]), "full at 2"),
        (lambda x, n: length(loop(n + 1, lambda i, items: pop(items)[:1], unstack(x))[0]), "empty list"),
        (lambda x, n: stack(prefixes(x, n)), "differ in shape"),
        (lambda x, n: stack(reserve(n)), "element_shape"),
        (lambda x, n: stack(push(empty([2, 2]), x[:n])), "shape"),
        (lambda x, n: stack(reserve(n, [1]), num_elements=2), "3 elements, not 2"),
    ],
)
def test_errors(program, message):
    both_raise(program, normal(3, 2), THREE, match=message, shapes=["open"])


def test_elements_of_two_ranks_are_refused():
    with pytest.raises(tfkiln.Error, match="rank 2 and of rank 1"):
        core_of(lambda x, i: get(push(push(empty(), x), x[0]), i), normal(3, 2), NONE)


def test_a_scan_is_one_read_and_one_write_a_step():
    kinds = kinds_in_loops(core_of(scan, normal(3, 2)))
    assert {"dynamic_slice", "dynamic_update_slice"} <= kinds
    assert not kinds & {"check", "grow", "select", "if", "size"}


NO_ROOM = litert_fails(1, "DYNAMIC_UPDATE_SLICE. failed to prepare")
"""For an empty input, LiteRT prepares a write to a buffer with no rows, though it never runs."""


@pytest.mark.parametrize(
    ("write", "known_failures"),
    [
        (lambda i, items, x: push(items, x[i]), None),
        (lambda i, items, x: put(items, i, x[i], True), None),
        (lambda i, items, x: push(push(items, x[i]), -x[i]), NO_ROOM),
        (lambda i, items, x: tf.cond(x[i, 0] > 0, lambda: push(items, x[i]), lambda: items), NO_ROOM),
        (lambda i, items, x: loop(tf.shape(x)[1], lambda _, items: [push(items, x[i])], items)[0], None),
    ],
)
def test_a_counted_loop_reserves_what_it_will_push(write, known_failures):
    def program(x):
        return stack(loop(tf.shape(x)[0], lambda i, items: [write(i, items, x)], empty(tf.shape(x)[1:]))[0])

    assert "grow" not in {op.kind for op in core_of(program, normal(3, 2)).walk()}
    agrees(program, normal(5, 2), also=[(normal(0, 2),), (abs(normal(9, 1)),)], known_failures=known_failures)


def test_a_far_limit_reserves_nothing():
    def program(x):
        def step(i, items):
            return i + 1, put(items, i + 2, x, True)

        return stack(tf.while_loop(lambda i, _: (i < 2**31 - 1) & (i * i < 9), step, (0, empty()))[1])

    agrees(program, normal(2), shapes=["static"])


def test_vectors_of_lists():
    def function(x, count):
        def step(i, lists):
            return [tf.raw_ops.TensorListPushBackBatch(input_handles=lists, tensor=x * tf.cast(i, F32))]

        (lists,) = loop(count, step, tf.stack([empty([3]), list_ops.tensor_list_from_tensor(x, [3])]))
        joined = tf.raw_ops.TensorListConcatLists(input_a=lists, input_b=lists[::-1], element_dtype=F32)
        picked = [*tf.unstack(joined, 2), lists[1], tf.gather(lists, 0)]
        return tf.shape(lists), [stack(items, element_shape=[3]) for items in picked]

    agrees(function, normal(2, 3), THREE, also=[(normal(2, 3), NONE)])


def test_an_op_on_tensors_refuses_a_list():
    def function(x):
        return stack(tf.tile(tf.stack([unstack(x)]), [2])[1])

    with exported(function, [normal(2, 3)], "open") as (_, model, __), pytest.raises(tfkiln.Error, match="Tile cannot"):
        model().compile("reference")
