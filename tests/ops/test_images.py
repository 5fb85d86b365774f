"""Resizing, warping, colour, and non-maximum suppression."""

import numpy as np
import tensorflow as tf
from support.harness import agrees, both_raise, normal
from support.known_failures import litert_fails
from tensorflow import raw_ops as raw

ALIGNMENTS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


def test_resizing():
    def function(x):
        ops, sizes = (raw.ResizeBilinear, raw.ResizeNearestNeighbor), ([9, 3], tf.shape(x)[1:3] * 2)
        return [op(images=x, size=size, **alignment) for op in ops for size in sizes for alignment in ALIGNMENTS]

    agrees(function, normal(2, 5, 7, 3), also=[(normal(1, 1, 4, 1),)])


def test_smoother_resizing():
    def function(x):
        cubic = [raw.ResizeBicubic(images=x, size=[9, 3], **alignment) for alignment in ALIGNMENTS]
        area = [raw.ResizeArea(images=x, size=[7, 3], **alignment) for alignment in ALIGNMENTS[:2]]
        kernels = "lanczos3", "gaussian", "mitchellcubic", "bilinear", "bicubic"
        box = raw.ScaleAndTranslate(images=x, size=[4, 9], scale=[0.7, 1.3], translation=[1.1, -2.0], kernel_type="box")
        return cubic, area, box, [tf.image.resize(x, [8, 3], kernel, antialias=True) for kernel in kernels]

    agrees(function, normal(2, 5, 7, 2), shapes=["static"])


def test_resizing_gradients():
    def function(x):
        return [
            tf.gradients(tf.image.resize(x, [7, 3], way) ** 2, x)
            for way in ("bilinear", "nearest", "bicubic", "lanczos3")
        ]

    agrees(function, normal(1, 4, 5, 2), shapes=["static"])


BOXES = np.float32([[0.1, 0.05, 0.8, 0.9], [0.9, 0.7, 0.2, 0.1], [-0.3, 0.2, 0.6, 1.4]])


def test_crops():
    def function(x, boxes):
        ways = (([3, 4], "bilinear"), ([1, 2], "bilinear"), ([4, 3], "nearest"))
        crops = [tf.image.crop_and_resize(x, boxes, [1, 0, 1], size, method, 0.5) for size, method in ways]
        return crops, tf.gradients([crop * crop for crop in crops], [x, boxes])

    agrees(function, normal(2, 6, 7, 2), BOXES)


def test_projective_transforms():
    def function(x, transforms):
        given = {"images": x, "transforms": transforms, "output_shape": [6, 7]}
        modes = "CONSTANT", "REFLECT", "WRAP", "NEAREST"
        smooth = [
            raw.ImageProjectiveTransformV3(**given, fill_value=2.0, interpolation="BILINEAR", fill_mode=mode)
            for mode in modes
        ]
        return smooth, raw.ImageProjectiveTransformV2(**given, interpolation="NEAREST")

    agrees(function, normal(2, 4, 5, 2), normal(2, 8) * np.float32([2, 2, 3, 2, 2, 3, 0.02, 0.02]), shapes=["static"])


def boxes_of(*shape):
    corners = np.random.default_rng(0).uniform(0, 0.6, (*shape, 2))
    return np.concatenate([corners, corners + 0.5], -1).astype(np.float32)


def test_suppression():
    def function(boxes, scores):
        given = {"boxes": boxes, "scores": scores, "max_output_size": 8, "iou_threshold": 0.3}
        scored = {**given, "score_threshold": -0.5}
        overlaps = tf.matmul(boxes, boxes[::-1], transpose_b=True)
        return [
            (raw.NonMaxSuppression(**given), raw.NonMaxSuppressionV2(**given), raw.NonMaxSuppressionV3(**scored)),
            raw.NonMaxSuppressionV4(**scored, pad_to_max_output_size=True),
            raw.NonMaxSuppressionV5(**{**given, "scores": abs(scores)}, score_threshold=0.2, soft_nms_sigma=0.5),
            tf.image.non_max_suppression_overlaps(overlaps, scores, 5, 1.7),
        ]

    agrees(
        function,
        boxes_of(20),
        np.round(normal(20), 1),
        also=[(boxes_of(0), normal(0))],
        shapes=["open"],
        known_failures=litert_fails(1, "ArgMax over an empty axis"),
    )


def test_suppression_by_class():
    def function(boxes, scores):
        suppress = tf.image.combined_non_max_suppression
        return suppress(boxes, scores, 3, 7, 0.3, 0.4), suppress(boxes[:, :, :1], scores, 2, 9, 0.5, 0.0, True, False)

    agrees(function, boxes_of(2, 10, 3), normal(2, 10, 3), shapes=["static"])


def test_a_crop_of_a_missing_image():
    x = normal(1, 4, 4, 1)
    both_raise(
        lambda x, i: tf.image.crop_and_resize(x, BOXES, i, [2, 2]),
        x,
        np.int32([0, 1, 0]),
        match="is not in",
        shapes=["static"],
    )


def test_colours():
    def function(x):
        image = tf.image
        adjusted = image.adjust_hue(x, -0.3), image.adjust_saturation(x, 1.4), image.adjust_contrast(x, 0.5)
        return image.rgb_to_hsv(x), image.hsv_to_rgb(x), adjusted

    agrees(function, np.round(tf.sigmoid(normal(2, 4, 4, 3)).numpy(), 1))


def test_nan_and_infinity_stay_within_a_filter_s_reach():
    def resized(x):
        x = tf.stop_gradient(x)
        smooth = tf.image.resize(x, [5, 7], antialias=True)
        return tf.image.resize(x, [5, 7], "area"), smooth[0, 0, 0], smooth[0, 2:, :, 0], smooth[0, :2, :, 1]

    x = normal(1, 16, 18, 2)
    x[0, 1, 1, 0], x[0, 14, 15, 1] = np.nan, -np.inf
    agrees(resized, x, shapes=["static"])
