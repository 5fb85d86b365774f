"""Convolutions, pools and normalisation, each with its gradients."""

import numpy as np
import tensorflow as tf
from support.harness import agrees, normal
from tensorflow import raw_ops as raw


def with_gradients(y, *xs):
    return y, tf.gradients(tf.sin(y), list(xs))


def image_of(channels, x):
    """Everything open but the channels, as in a real model."""
    return tf.ensure_shape(x, [None] * (len(x.shape) - 1) + [channels])


def kernel_of(*shape):
    return tf.constant(normal(*shape) / 3)


def test_convolutions():
    def function(x):
        x = image_of(4, x)
        return [
            tf.nn.bias_add(tf.nn.conv2d(x, kernel_of(3, 2, 4, 5), [2, 1], "SAME"), kernel_of(5)),
            tf.nn.conv2d(x, kernel_of(2, 2, 4, 3), 1, "VALID", dilations=[2, 3]),
            tf.nn.conv2d(x, kernel_of(3, 3, 4, 2), 2, [[0, 0], [2, 0], [1, 3], [0, 0]]),
            tf.nn.conv2d(x, kernel_of(3, 3, 2, 6), 1, "SAME"),
            tf.nn.depthwise_conv2d(x, kernel_of(3, 3, 4, 2), [1, 2, 2, 1], "SAME"),
            raw.Conv(input=x, filter=kernel_of(2, 2, 4, 3), strides=[1, 1, 2, 1], padding="SAME"),
            raw.BiasAddV1(value=x, bias=kernel_of(4)),
        ]

    agrees(function, normal(2, 7, 8, 4), also=[(normal(1, 4, 5, 4),)])


def test_convolution_gradients():
    def function(x):
        x, full, depthwise, bias = image_of(3, x), kernel_of(3, 2, 3, 4), kernel_of(2, 2, 3, 2), kernel_of(4)
        return [
            with_gradients(tf.nn.bias_add(tf.nn.conv2d(x, full, 2, "SAME"), bias), x, full, bias),
            with_gradients(tf.nn.conv2d(x, full, [3, 1], "VALID"), x, full),
            with_gradients(tf.nn.depthwise_conv2d(x, depthwise, [1, 2, 2, 1], "VALID"), x, depthwise),
        ]

    agrees(function, normal(2, 7, 6, 3), also=[(normal(1, 4, 5, 3),)])


def test_dilation_spelt_with_blocks():
    def function(x):
        x = image_of(3, x)

        def in_blocks(x, rate, padding, convolve):
            return tf.nn.with_space_to_batch(x, rate, padding, lambda x, *_, **__: convolve(x), [3] * len(rate))

        return [
            in_blocks(x, [2, 3], "SAME", lambda x: tf.nn.conv2d(x, kernel_of(3, 3, 3, 2), 1, "VALID")),
            in_blocks(x[:, 0], [2], "VALID", lambda x: tf.nn.conv1d(x, kernel_of(3, 3, 2), 1, "VALID")),
            tf.nn.depthwise_conv2d(x, kernel_of(3, 3, 3, 1), [1] * 4, "SAME", dilations=[2, 2]),
        ]

    agrees(function, normal(2, 7, 8, 3), also=[(normal(1, 4, 5, 3),)])


def test_volumes():
    def function(x):
        kernel = kernel_of(2, 1, 2, 2, 3)
        patches = tf.extract_volume_patches(x, [1, 2, 1, 2, 1], [1, 2, 2, 2, 1], "SAME")
        pools = [with_gradients(pool(x, 2, [1, 2, 2], "SAME"), x) for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)]
        return with_gradients(tf.nn.conv3d(x, kernel, [1, 1, 2, 1, 1], "SAME"), x, kernel), pools, patches

    agrees(function, normal(1, 3, 4, 3, 2), shapes=["static"])


def test_channels_first():
    @tf.function(jit_compile=True)  # TensorFlow's own CPU kernels lack this layout.
    def function(x):
        kernel, layout = kernel_of(2, 3, 3, 4), {"data_format": "NCHW"}
        y = tf.nn.bias_add(tf.nn.conv2d(x, kernel, [2, 1], "SAME", **layout), kernel_of(4), **layout)
        pools = [pool(y, [2, 3], [1, 2], "SAME", **layout) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)]
        return with_gradients(sum(pools), x, kernel), tf.nn.depth_to_space(y, 2, **layout)

    agrees(function, normal(2, 3, 5, 6), shapes=["static"])


def test_pools():
    def function(x):
        geometries = ((2, 2, "VALID"), ([3, 2], [2, 1], "SAME"))
        pools = [pool(x, *geometry) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d) for geometry in geometries]
        window = {"ksize": [1, 2, 2, 1], "strides": [1, 3, 3, 1], "padding": "SAME"}
        others = raw.MaxPoolV2(input=x, **window), tf.nn.max_pool_with_argmax(x, **window)[0]
        patches = tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME")
        return [with_gradients(y, x) for y in (*pools, *others)], patches

    agrees(function, np.round(normal(2, 5, 7, 2) * 2), also=[(normal(1, 4, 3, 1),)])


def test_rarer_pools():
    def function(x):
        window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
        seen = {"orig_input": x, "orig_output": raw.MaxPool(input=x, **window), "grad": x * x, **window}
        kernel = kernel_of(2, 2, 4)
        return [
            (
                raw.MaxPoolGradGrad(**seen),
                raw.MaxPoolGradGradV2(**seen),
                tf.nn.max_pool(x, [1, 1, 1, 2], [1, 1, 1, 2], "VALID"),
            ),
            tf.nn.max_pool_with_argmax(x, **window, include_batch_in_index=True),
            with_gradients(tf.nn.dilation2d(x, kernel, [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1]), x, kernel),
        ]

    agrees(function, normal(2, 5, 4, 4), shapes=["static"])


def test_normalisation():
    def function(x):
        x, scale, offset = image_of(3, x), kernel_of(3), kernel_of(3) + 1
        given = {"x": x, "scale": scale, "offset": offset, "mean": -scale, "variance": scale * scale + 0.5}
        results = [with_gradients(tf.nn.lrn(x, 1, 2.0, 0.5, 0.75), x)]
        for op, training in ((raw.FusedBatchNorm, True), (raw.FusedBatchNormV2, False), (raw.FusedBatchNormV3, True)):
            y, mean, variance, *_ = op(**given, is_training=training, exponential_avg_factor=0.25)
            results += [with_gradients(y, x, scale, offset), mean, variance]
        rows = {**given, "x": tf.transpose(x[:1], [0, 3, 1, 2])}
        return results, raw.FusedBatchNormV3(**rows, data_format="NCHW")[:3]

    agrees(function, normal(2, 3, 4, 3))


def test_channels_first_pools_along_the_width_alone():
    @tf.function(jit_compile=True)
    def function(x):
        return [tf.nn.max_pool2d(x, [1, 2], strides, "SAME", "NCHW") for strides in ([1, 2], [2, 2])]

    agrees(function, normal(1, 2, 4, 5), shapes=["static"])


def test_the_argmax_of_a_window_with_nan_is_in_that_window():
    def function(x):
        return tf.nn.max_pool_with_argmax(x, [1, 2], [1, 2], "VALID").argmax // 2

    x = np.float32([1, np.nan, 2, 3]).reshape(1, 1, 4, 1)
    agrees(function, x, shapes=["static"])


def test_the_second_gradient_of_a_pool_over_volumes():
    def function(x):
        window = {"ksize": [1, 2, 2, 2, 1], "strides": [1, 1, 2, 2, 1], "padding": "SAME"}
        return raw.MaxPool3DGradGrad(orig_input=x, orig_output=raw.MaxPool3D(input=x, **window), grad=x * x, **window)

    agrees(function, normal(1, 2, 3, 4, 2), shapes=["static"])
