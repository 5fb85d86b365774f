"""Kinds of model that are in no other suite, to show how far the speed carries. The first feed of each is timed."""

import tensorflow as tf
import tf_keras
from benchmark import _keras
from field import conv_norm, fit_norms, one_input
from kit import Recipes, ints, normal, spec

CASES = Recipes()
L = tf_keras.layers


@CASES.add
def volume_segmenter():
    """A 3-D U-Net with instance norms, over a scan of 32 voxels a side."""

    def block(x, width):
        return L.LeakyReLU(0.01)(L.GroupNormalization(-1)(L.Conv3D(width, 3, padding="same")(x)))

    scan = L.Input([32, 32, 32, 1])
    fine = block(block(scan, 12), 12)
    coarse = block(block(L.MaxPool3D()(fine), 24), 24)
    joined = L.Concatenate()([L.Conv3DTranspose(12, 2, 2)(coarse), fine])
    return one_input(tf_keras.Model(scan, L.Conv3D(3, 1)(block(joined, 12))), [None, 32, 32, 32, 1], [1, 32, 32, 32, 1])


@CASES.add
def super_resolution():
    """Residual blocks and a pixel shuffle, which make a picture three times as large."""
    image = L.Input([None, None, 3])
    x = first = L.Conv2D(28, 3, padding="same")(image)
    for _ in range(4):
        x = x + 0.1 * L.Conv2D(28, 3, padding="same")(L.PReLU(shared_axes=[1, 2])(L.Conv2D(28, 3, padding="same")(x)))
    larger = tf.clip_by_value(tf.nn.depth_to_space(L.Conv2D(27, 3, padding="same")(x + first), 3), -1, 1)
    return one_input(tf_keras.Model(image, larger), [None, None, None, 3], [1, 90, 160, 3])


@CASES.add
def point_cloud():
    """Edge convolutions over the 16 nearest of 1,024 points."""
    points = L.Input([1024, 3])
    squares = tf.reduce_sum(points * points, -1, keepdims=True)
    nearness = 2 * tf.matmul(points, points, transpose_b=True) - squares - tf.transpose(squares, [0, 2, 1])
    neighbours, x = tf.math.top_k(nearness, 16).indices, points
    for width in (32, 64):
        around, centre = tf.gather(x, neighbours, batch_dims=1), tf.tile(x[:, :, None], [1, 1, 16, 1])
        x = tf.reduce_max(L.Dense(width, "relu")(tf.concat([centre, around - centre], -1)), 2)
    classes = L.Dense(40)(L.GlobalMaxPool1D()(L.Dense(256, "relu")(x)))
    return one_input(tf_keras.Model(points, classes), [None, 1024, 3], [1, 1024, 3])


@CASES.add
def shuffle_net():
    """ShuffleNetV2's blocks: half of the channels are convolved, and then all are interleaved."""
    image = L.Input([160, 160, 3])
    x = L.MaxPool2D(3, 2, "same")(conv_norm(image, 24, 3, 2, "relu"))
    for width, repeats in ((58, 3), (116, 5), (232, 3)):
        x = conv_norm(L.DepthwiseConv2D(3, 2, "same")(x), 2 * width, activation="relu")
        for _ in range(repeats):
            kept, changed = tf.split(x, 2, -1)
            changed = L.BatchNormalization()(
                L.DepthwiseConv2D(3, padding="same")(conv_norm(changed, width, activation="relu"))
            )
            pairs = L.Reshape([*x.shape[1:3], 2, width])(
                L.Concatenate()([kept, conv_norm(changed, width, activation="relu")])
            )
            x = L.Reshape(x.shape[1:])(L.Permute([1, 2, 4, 3])(pairs))
    model = fit_norms(tf_keras.Model(image, L.Dense(100)(L.GlobalAveragePooling2D()(x))), normal(4, 160, 160, 3))
    return one_input(model, [None, 160, 160, 3], [1, 160, 160, 3])


@CASES.add
def interest_ranking():
    """Attention from each of 200 candidates to a history of 50 items, then crosses and a mixture of experts."""
    history, candidate = L.Input([50], dtype="int32"), L.Input([], dtype="int32")
    table = L.Embedding(50_000, 18, embeddings_initializer="he_normal")
    seen, wanted = table(history), table(candidate)
    each = tf.tile(wanted[:, None], [1, 50, 1])
    scores = L.Dense(1)(L.Dense(36, "sigmoid")(tf.concat([seen, each, seen - each, seen * each], -1)))
    weights = tf.nn.softmax(tf.where(history[..., None] > 0, scores, -1e9), 1)
    x = first = tf.concat([tf.reduce_sum(weights * seen, 1), wanted], -1)
    for _ in range(2):
        x = first * L.Dense(36)(x) + x
    experts = tf.stack([L.Dense(40, "relu")(L.Dense(80, "relu")(x)) for _ in range(4)], 1)
    mixed = tf.reduce_sum(experts * L.Dense(4, "softmax")(x)[..., None], 1)
    specs = [spec("history", [None, 50], tf.int32), spec("candidate", [None], tf.int32)]
    feeds = [{"history": ints(50_000, 200, 50), "candidate": ints(50_000, 200)}]
    return _keras(tf_keras.Model([history, candidate], L.Dense(1, "sigmoid")(mixed)), specs, feeds)


@CASES.add
def window_attention():
    """Two stages of Swin's shifted windows, with a learned bias for each pair of positions."""
    image = L.Input([112, 112, 3])
    x = L.Conv2D(48, 4, 4)(image)
    for side, width in ((28, 48), (14, 96)):
        count, heads = side // 7, width // 24
        for shift in (0, 3):
            moved = tf.reshape(
                tf.roll(L.LayerNormalization()(x), [-shift] * 2, [1, 2]), [-1, count, 7, count, 7, width]
            )
            windows = tf.reshape(tf.transpose(moved, [0, 1, 3, 2, 4, 5]), [-1, 49, width])
            q, k, v = tf.unstack(
                tf.transpose(tf.reshape(L.Dense(3 * width)(windows), [-1, 49, 3, heads, 24]), [2, 0, 3, 1, 4])
            )
            seen = tf.nn.softmax(tf.matmul(q * 24**-0.5, k, transpose_b=True) + normal(heads, 49, 49)) @ v
            merged = L.Dense(width)(tf.reshape(tf.transpose(seen, [0, 2, 1, 3]), [-1, count, count, 7, 7, width]))
            x = x + tf.roll(
                tf.reshape(tf.transpose(merged, [0, 1, 3, 2, 4, 5]), [-1, side, side, width]), [shift] * 2, [1, 2]
            )
            x = x + L.Dense(width)(L.Dense(4 * width, "gelu")(L.LayerNormalization()(x)))
        x = L.Dense(2 * width)(tf.nn.space_to_depth(x, 2))
    model = tf_keras.Model(image, L.Dense(100)(L.GlobalAveragePooling2D()(x)))
    return one_input(model, [None, 112, 112, 3], [1, 112, 112, 3])
