"""Programs that count on exact arithmetic, which no rewrite may regroup, and ordinary layers, which they do."""

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import agrees, assert_close, exported, feed_of, normal

from tfkiln import core
from tfkiln.analysis import regrouping
from tfkiln.backends.native import select
from tfkiln.ir import Block, Function, Op, Region, TensorType
from tfkiln.ir.dtypes import F32, I32

KERNEL = normal(3, 3, 32, 32) / 17
GREY_LEVELS = np.repeat(np.arange(256, dtype=np.float32), 9).reshape(256, 3, 3, 1)


def conv(x, kernel):
    return tf.nn.conv2d(x, kernel, 1, "SAME")


def image_with_a_hole():
    x = normal(1, 32, 32, 32)
    x[:, 9:22, 9:22] = 0
    return x


def through_a_loop(x):
    return tf.while_loop(lambda i, _: i < tf.shape(x)[0] // 100, lambda i, y: [i + 1, y[::-1]], [0, x])[1]


def test_a_blur_of_a_flat_image_is_that_image():
    def program(x):
        def box():
            return tf.nn.conv2d(x, tf.ones([3, 3, 1, 1]), 1, "VALID")

        rows = tf.reshape(x, [-1, 9])
        blurs = [
            box() / 9,
            through_a_loop(tf.reshape(rows @ tf.fill([9, 2], 5.0) / 45, [-1, 1, 2])),
            tf.nn.avg_pool2d(x * 7, 3, 1, "VALID") / 7,
            tf.reduce_mean(tf.tile(rows, [1, 5])[:, :41], 1),
            tf.sqrt(tf.square(rows) @ tf.ones([9, 3]) / 9),
        ]
        return [tf.cast(blur, tf.int32) for blur in blurs]

    agrees(program, GREY_LEVELS, shapes=["static"])


def test_large_constants_are_added_in_order():
    def program(x):
        magic, product = 1.5 * 2**23, x @ (normal(16, 8) * 4)
        zero = x[:, :1] * 0
        scores = tf.matmul(x, x, transpose_b=True)
        return [
            product + magic - magic,
            tf.nn.softmax(scores + (zero - 30) + (zero - 1e9)) @ x,
            tf.nn.softmax((tf.matmul(x, 2 * x, transpose_b=True) - 30 - 1e9) / 4) @ x,
        ]

    x = normal(5, 16)
    with exported(program, [x], "static") as (_, model, scratch):
        for backend in backends.CHOSEN:
            results = backends.RUNNERS[backend](model(), scratch)(feed_of([x]))
            for index, want in enumerate(program(tf.constant(x))):  # Eagerly, since Grappler merges constants too.
                assert_close(results[f"y{index}:0"], want, what=f"result {index} on {backend}")


def test_a_scale_is_not_folded_out_of_range():
    def program(huge, tiny):
        weights = np.abs(normal(32, 4))
        one_small_column = np.array([1, 1, 1, 1e-25], np.float32)
        return [
            tf.math.log(y)
            for y in (
                huge @ (weights * 1e-25) * 1e-25,
                huge @ (weights * one_small_column) * one_small_column,
                tiny @ (weights * 1e25) * 1e25,
                (huge * 1e-25) @ (weights * 1e-26),
            )
        ]

    agrees(program, np.full((2, 32), 1e30, np.float32), np.full((2, 32), 1e-30, np.float32), shapes=["static"])


def test_zeros_and_signs_survive_a_convolution():
    def program(x):
        return [
            x / tf.sqrt(conv(x * x, np.abs(KERNEL)) + 1e-6),
            conv(tf.abs(x), tf.ones([3, 3, 32, 32])) > 0,
            tf.equal(conv(x, KERNEL), 0),
        ]

    agrees(program, image_with_a_hole(), shapes=["static"])


def test_an_odd_pixel_reaches_only_the_outputs_whose_window_holds_it():
    clean = image_with_a_hole()
    with exported(lambda x: conv(x, KERNEL), [clean], "static") as (_, model, _):
        run = model().compile("native")
        for pixel in (0, 1e4, -1e9, 3e38, np.inf, np.nan):
            x = clean.copy()
            x[0, 6, 6, 3] = x[0, 31, 0, 31] = x[0, 15, 16, 0] = pixel
            windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(1, 1), (1, 1), (0, 0)]), (3, 3), (0, 1))
            want, size = (np.einsum("yxcij,ijco->yxo", f(windows), f(KERNEL), dtype=float) for f in (np.array, np.abs))
            got, finite = run(feed_of([x]))["y0:0"][0], np.isfinite(want)
            np.testing.assert_array_equal(got[~finite], want[~finite])
            assert (np.abs(got[finite] - want[finite]) <= 3e-6 * size[finite]).all()


def kernel_chosen(kernel, follow):
    function = Function("layer", Region(Block([TensorType(F32, (1, 32, 32, 32))])))
    b = core.Builder(function)
    y = core.conv(b.wrap(function.arguments[0]), b.constant(kernel), (1, 1), ((1, 1), (1, 1)))
    function.body.insert(Op("func.return", [follow(y).value]))
    select.select_kernels(function)
    return next(op.attrs["call"].function for op in function.body if op.name == select.KERNEL)


def group_norm(y):
    centred = y - core.mean(y, (1, 2), keepdims=True)
    return centred * core.rsqrt(core.mean(centred * centred, (1, 2), keepdims=True) + 1e-3)


def next_layer(y):
    return core.arg_reduce(core.matmul(core.maximum(y, 0), y.builder.constant(normal(32, 10))), "max", -1)


@pytest.mark.parametrize("follow", [core.tanh, group_norm, next_layer])
def test_ordinary_layers_keep_winograd(follow):
    assert kernel_chosen(KERNEL, follow) == "kiln_winograd"


@pytest.mark.parametrize(
    ("kernel", "follow"),
    [
        (np.abs(KERNEL), core.tanh),
        (np.rint(KERNEL * 50), core.tanh),
        (KERNEL * np.tri(3, dtype=np.float32)[..., None, None], core.tanh),
        (KERNEL, lambda y: core.log(core.flatten(y) + 1e-6)),
        (KERNEL, lambda y: core.tanh(y) > 0),
        (KERNEL, lambda y: core.arg_reduce(core.flatten(y), "max", 0)),
        (
            KERNEL,
            lambda y: core.while_loop(y.builder, lambda z: z[0, 0, 0, 0].astype(I32) < 9, lambda z: [z + 1], [y])[0],
        ),
    ],
)
def test_other_layers_are_convolved_directly(kernel, follow):
    assert kernel_chosen(kernel, follow) != "kiln_winograd"


def test_learned_weights_are_told_from_handmade_ones():
    learned = [KERNEL, normal(3, 3, 8, 1), KERNEL.astype(np.float16), np.abs(KERNEL), KERNEL * (KERNEL > 0.05)]
    learned.append(np.rint(KERNEL * 30) / 30)
    bell = np.exp(-np.square(np.arange(-2, 3, dtype=np.float32)))
    handmade = [np.full((3, 3), 1 / 9), np.outer(bell, bell), np.arange(900.0).reshape(30, 30) / 8, np.eye(300)]
    assert not any(map(regrouping.is_handmade, learned))
    assert all(map(regrouping.is_handmade, handmade))
