"""Layers whose work the native back end moves, skips or shares, compared with TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, assert_close, exported, feed_of, integers, normal

from tfkiln import core
from tfkiln.backends.native import select, stages
from tfkiln.core.resizing import resize
from tfkiln.ir import Block, Function, Op, Region, TensorType
from tfkiln.ir.dtypes import F32


def agrees_natively(program, *calls, mode="open"):
    with exported(program, calls[0], mode) as (_, model, _):
        run = model().compile("native")
        for call in calls:
            results = run(feed_of(call))
            for index, want in enumerate(program(*map(tf.constant, call))):
                assert_close(results[f"y{index}:0"], want, what=f"result {index}")


def pointwise(x, columns):
    return tf.nn.conv2d(x, normal(1, 1, x.shape[-1], columns) / 5, 1, "SAME") + normal(columns)


def test_pointwise_layers_beside_upsampling_pools_and_gathers():
    def program(x, picks):
        x = tf.ensure_shape(x, [None, None, None, 24])
        large = [tf.image.resize(x, 2 * tf.shape(x)[1:3], method) for method in ("nearest", "bilinear", "nearest")]
        rows = tf.reshape(x, [-1, 24])
        return [
            tf.nn.relu(pointwise(tf.concat([large[0], tf.tanh(large[2] * 2)], -1), 20)),
            pointwise(large[1], 17),
            pointwise(tf.repeat(x, 3, 1), 16),
            tf.nn.avg_pool2d(pointwise(x, 19), 3, 2, "SAME"),
            tf.concat([tf.gather(rows, picks[:, 0]), tf.gather(rows, picks[:, 1])], 1) @ normal(48, 18),
            tf.nn.depthwise_conv2d(x, normal(3, 3, 24, 2), [1] * 4, "SAME"),
        ]

    agrees_natively(program, *((normal(2, 5, 4, 24), integers(40, count, 2)) for count in (200, 3, 0)))


def rows_multiplied(build):
    function = Function("layers", Region(Block([TensorType(F32, (1, 8, 8, 24))])))
    function.body.insert(Op("func.return", [build(core.Builder(function).wrap(function.arguments[0])).value]))
    stages.reorder_layers(function)
    return [op.result.type.shape[1:3] for op in function.body if op.kind == "matmul"]


@pytest.mark.parametrize(("weights", "side"), [(normal(24, 16), 8), (np.ones((24, 16), np.float32), 16)])
def test_only_learned_weights_change_places_with_a_blend(weights, side):
    def build(x):
        return core.matmul(resize(x, (16, 16), "bilinear", False, True), x.builder.emit("constant", value=weights))

    assert rows_multiplied(build) == [(side, side)]


def test_hidden_keys_are_skipped_only_where_they_have_no_weight():
    def program(q, k, v):
        q, k, v = (tf.ensure_shape(x, [3, 150, 8]) for x in (q, k, v))
        causal = np.tri(150, dtype=bool)
        late = causal & (np.arange(150) >= 40)  # The first queries see nothing, and so everything.
        return [
            tf.nn.softmax(tf.matmul(q, k, transpose_b=True) + np.where(causal, 0, -1e4).astype(np.float32)) @ v,
            tf.nn.softmax(tf.where(causal, tf.matmul(k, q, transpose_b=True) * 0.5, -np.inf)) @ v,
            tf.nn.softmax(tf.where(~late, -1e9, tf.matmul(q, q, transpose_b=True))) @ v,
        ]

    q, k, v = (np.rint(2 * normal(3, 150, 8, seed=seed)) for seed in range(3))
    loud, poisoned = k.copy(), v.copy()
    loud[:, 140, 0], poisoned[0, 149, 0] = 2**16, np.inf
    agrees_natively(program, (q, k, v), (q, loud, v), (q, k, poisoned), mode="static")


def test_a_transposed_convolution_keeps_an_infinity_in_its_window():
    x = normal(1, 6, 5, 3)
    x[0, 2, 2, 1] = np.inf
    agrees(lambda x: tf.nn.conv2d_transpose(x, normal(3, 5, 4, 3), [1, 12, 15, 4], [2, 3]), x, shapes=["static"])


def test_computed_weights_are_packed_before_the_loop_that_uses_them():
    function = Function("recurrence", Region(Block([TensorType(F32, (5, 20)), TensorType(F32, (20, 20))])))
    b = core.Builder(function)
    x, weights = map(b.wrap, function.arguments)
    (y,) = core.while_loop(b, lambda h: h[0, 0] < 9, lambda h: [core.matmul(h, weights, transpose_y=True)], [x])
    function.body.insert(Op("func.return", [y.value]))
    select.select_kernels(function)
    (call,) = (op for op in function.walk() if op.name == select.KERNEL)
    assert "kiln_multiply_block" in call.attrs["call"].layer.leaves()
    assert call.operands[1].block is function.body

    def program(x, weights):
        return [tf.while_loop(lambda i, _: i < 3, lambda i, h: [i + 1, tf.tanh(h @ weights)], [0, x])[1]]

    agrees_natively(program, (normal(5, 20), normal(20, 20) / 4), mode="static")


def conv(x, taps, columns, seed=0):
    return tf.nn.relu(tf.nn.conv2d(x, normal(taps, taps, x.shape[-1], columns, seed=seed) / 9, 1, "SAME"))


def test_layers_write_into_the_concatenations_that_others_still_read():
    def program(x):
        grown = first = conv(tf.ensure_shape(x, [None, None, None, 5]), 3, 20)
        for seed in range(3):
            inner, grown = grown, tf.concat([grown, conv(tf.tanh(grown), 3 - 2 * (seed % 2), 17, seed)], -1)
        kept, changed = tf.split(conv(grown, 1, 32), 2, -1)
        added = changed + conv(changed, 3, 16)
        twice = tf.concat([kept, added, tf.nn.max_pool2d(added, 3, 1, "SAME"), added, first], -1)
        looped = tf.while_loop(lambda i, _: i < 2, lambda i, y: [i + 1, y + first], [0, first])[1]
        return [twice, tf.reduce_mean(inner, (1, 2)), looped, tf.concat([grown, grown], -1)]

    agrees_natively(program, (normal(2, 9, 7, 5),), (normal(1, 1, 1, 5),))


def test_a_block_that_appends_channels_copies_nothing():
    function = Function("block", Region(Block([TensorType(F32, (1, 8, 8, 24))])))
    b = core.Builder(function)
    x = core.matmul(b.wrap(function.arguments[0]), b.constant(normal(24, 32)))
    for _ in range(3):
        x = core.concat([x, core.matmul(x, b.constant(normal(x.shape[-1], 16)))], -1)
    function.body.insert(Op("func.return", [x.value]))
    stages.lower(function, is_compact=False)
    assert [op.kind for op in function.body if op.kind != "constant"] == ["empty", *["kernel"] * 4, "return"]


def test_the_gradient_of_a_kernel():
    def program(x, gradient, signal, its_gradient):
        backwards = tf.compat.v1.nn.conv2d_backprop_filter
        x, gradient = tf.ensure_shape(x, [None, None, None, 15]), tf.ensure_shape(gradient, [None, None, None, 37])
        signal, its_gradient = (tf.ensure_shape(z, [1, 1, None, 2]) for z in (signal, its_gradient))
        return [
            backwards(x, [3, 3, 15, 37], gradient, [1, 2, 1, 1], "SAME"),
            backwards(signal, [1, 4, 2, 2], its_gradient, [1] * 4, "SAME"),
        ]

    signals = normal(1, 1, 600, 2), normal(1, 1, 600, 2, seed=1)
    agrees_natively(program, *((normal(n, 41, 9, 15), normal(n, 21, 9, 37), *signals) for n in (17, 1, 0)))


def test_the_top_k_of_many_items_are_those_of_the_exact_scores():
    """The items differ from each other by far less than rounding them to 8 bits does."""
    items = normal(1, 64) + 3e-3 * normal(17_003, 64)

    def program(x):
        return [
            tf.math.top_k(tf.matmul(tf.ensure_shape(x, [None, 64]), items, transpose_b=True) + items[:, 0], 30).values
        ]

    agrees_natively(program, (normal(5, 64),), (normal(1, 64) * 0,), (normal(0, 64),))
    with exported(program, [normal(5, 64)], "open") as (_, model, _):
        (best,) = model().compile("native")(feed_of([normal(5, 64)])).values()
        np.testing.assert_allclose(best, program(normal(5, 64))[0], rtol=0, atol=2e-5)
