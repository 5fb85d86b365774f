"""`XlaDotV2` and `XlaConvV2` on int8: written by `opt`, and read as TensorFlow runs them under XLA."""

import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, feed_of, integers
from support.known_failures import tflite_refuses
from tensorflow import raw_ops as raw
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2

import tfkiln
from tfkiln.ir.text import parse_module


def shifted(q, zero_point=0):
    wide = tf.cast(q, tf.int32)
    return wide - zero_point if zero_point else wide


def in_floats(convolve, **attrs):
    return lambda x, w: convolve(*(tf.cast(q, tf.float32) for q in (shifted(x, -7), shifted(w))), **attrs)


def product(multiply, **attrs):
    return lambda x, y: multiply(shifted(x, 5), shifted(y, -128), **attrs)


CASES = {
    "transposed": (product(tf.matmul, transpose_a=True, transpose_b=True), (3, 2), (4, 3)),
    "shared weights": (product(lambda x, y: raw.BatchMatMulV2(x=x, y=y)), (2, 5, 3), (3, 4)),
    "broadcast batches": (product(lambda x, y: raw.BatchMatMulV2(x=x, y=y, adj_y=True)), (2, 1, 5, 3), (6, 4, 3)),
    "einsum": (product(lambda x, y: tf.einsum("abcd,aecd->aebc", x, y)), (2, 3, 4, 5), (2, 6, 4, 5)),
    "conv": (in_floats(tf.nn.conv2d, strides=[2, 3], padding="SAME"), (2, 7, 5, 4), (2, 3, 4, 6)),
    "dilated": (in_floats(tf.nn.conv2d, strides=1, padding="SAME", dilations=2), (1, 5, 6, 4), (2, 3, 4, 2)),
    "depthwise": (in_floats(tf.nn.depthwise_conv2d, strides=[1, 2, 2, 1], padding="SAME"), (1, 6, 5, 3), (3, 3, 3, 2)),
    "conv3d": (in_floats(tf.nn.conv3d, strides=[1] * 5, padding="VALID"), (1, 3, 4, 3, 2), (2, 2, 2, 2, 3)),
}


def graph_of(function, shapes):
    specs = [tf.TensorSpec(shape, tf.int8, f"x{index}") for index, shape in enumerate(shapes)]
    traced = tf.function(lambda x, y: tf.identity(function(x, y), name="y"), autograph=False)
    return traced.get_concrete_function(*specs).graph.as_graph_def()


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_widened_products_become_xlas(name, is_open, tmp_path):
    function, *shapes = CASES[name]
    arrays = [integers(128, *shape, low=-128, dtype=np.int8) for shape in shapes]
    expected = function(*arrays).numpy()
    if is_open:
        shapes[0] = [None] * (len(shapes[0]) - 1) + [shapes[0][-1]]
    (tmp_path / "before.pb").write_bytes(graph_of(function, shapes).SerializeToString())
    model = tfkiln.load(tmp_path / "before.pb", inputs=["x0:0", "x1:0"], outputs=["y:0"])
    model.convert(tmp_path / "before.mlir", stage="tf")
    flags = ["-tf-shape-inference", "-quant-replace-cast-hacks-with-tf-xla-ops"]
    text = tfkiln.opt((tmp_path / "before.mlir").read_text(), flags)
    (op,) = (op for op in parse_module(text).walk() if op.kind in ("XlaDotV2", "XlaConvV2"))
    assert [value.type.dtype.name for value in (*op.operands[:2], op.result)] == ["int8", "int8", "int32"]
    (tmp_path / "after.mlir").write_text(text)
    for backend in ("reference", "native") if is_open else ("reference",):
        (y,) = tfkiln.load(tmp_path / "after.mlir").compile(backend)(feed_of(arrays)).values()
        np.testing.assert_array_equal(y, expected, strict=True)


def test_reading_agrees_with_xla():
    dot = xla_data_pb2.DotDimensionNumbers(lhs_contracting_dimensions=[3], rhs_contracting_dimensions=[2])
    conv = xla_data_pb2.ConvolutionDimensionNumbers(
        input_feature_dimension=3,
        input_spatial_dimensions=[1, 2],
        kernel_input_feature_dimension=2,
        kernel_output_feature_dimension=3,
        kernel_spatial_dimensions=[0, 1],
        output_feature_dimension=3,
        output_spatial_dimensions=[1, 2],
    )

    @tf.function(jit_compile=True)
    def function(x, w):
        geometry, how = (
            ([2, 1], [[1, 0], [2, 2]], [1, 1], [1, 2], conv),
            {"preferred_element_type": tf.int32, "use_v2": True},
        )
        return xla.dot_general(x, w, dot, **how), xla.conv(x, w[:, :, :200], *geometry, feature_group_count=3, **how)

    # These sums pass 2**24, so they are wrong if a back end takes them in float32.
    x, w = (integers(128, *shape, low=100, dtype=np.int8) for shape in ((1, 5, 6, 600), (3, 3, 600, 6)))
    agrees(function, x, w, shapes=["static"], known_failures=tflite_refuses("XlaConvV2", "int32"))
