"""Ops from old graphs, and others that TensorFlow's Python functions no longer write."""

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import agrees, assert_close, normal
from tensorflow import raw_ops as raw
from tensorflow.python.framework import op_def_library, op_def_registry

import tfkiln

VOLUME, KERNEL, VECTOR = normal(1, 2, 3, 4, 2), normal(1, 2, 2, 2, 2), normal(2)
IMAGE = VOLUME[0]
IN_3D, IN_2D = ({"strides": [1] * rank, "padding": "SAME"} for rank in (5, 4))
LEVELS = {"num_bits": 3, "range_given": True, "input_min": -1.0, "input_max": 2.0}

# For each op that TensorFlow cannot run: its inputs, its attributes, and how its first result is spelt today.
RETIRED = {
    "TopK": ([IMAGE], {"k": 2}, lambda x: tf.math.top_k(x, 2).values),
    "TileGrad": ([IMAGE[0, 0], np.int32([2, 1])], {}, lambda x, _: x[:2] + x[2:]),
    "BatchNormWithGlobalNormalization": (
        [IMAGE, VECTOR, VECTOR**2, -VECTOR, VECTOR + 2],
        {"variance_epsilon": 0.01, "scale_after_normalization": True},
        lambda *inputs: tf.nn.batch_normalization(*inputs, 0.01),
    ),
    "Conv2DBackpropInputV2": (
        [IMAGE, KERNEL[0], IMAGE**2],
        IN_2D,
        lambda x, kernel, gradient: tf.nn.conv2d_transpose(gradient, kernel, x.shape, **IN_2D),
    ),
    "Conv2DBackpropFilterV2": (
        [IMAGE, KERNEL[0], IMAGE**2],
        IN_2D,
        lambda x, kernel, gradient: tf.compat.v1.nn.conv2d_backprop_filter(x, kernel.shape, gradient, **IN_2D),
    ),
    "Conv3DBackpropInput": (
        [VOLUME, KERNEL, VOLUME**2],
        IN_3D,
        lambda x, kernel, gradient: tf.nn.conv3d_transpose(gradient, kernel, x.shape, **IN_3D),
    ),
    "Conv3DBackpropFilter": (
        [VOLUME, KERNEL, VOLUME**2],
        IN_3D,
        lambda x, kernel, gradient: tf.compat.v1.nn.conv3d_backprop_filter(x, kernel.shape, gradient, **IN_3D),
    ),
    "QuantizeAndDequantize": ([IMAGE], LEVELS, lambda x: raw.QuantizeAndDequantizeV2(input=x, **LEVELS)),
    "ParallelConcat": ([VOLUME, -VOLUME], {"N": 2, "shape": [2, 2, 3, 4, 2]}, lambda *parts: tf.concat(parts, 0)),
}


def graph_of(kind, inputs, attrs):
    """The first input is fed, and the others are constants."""
    with tf.Graph().as_default() as graph:
        operands = [tf.compat.v1.placeholder(tf.float32, inputs[0].shape, "x"), *map(tf.constant, inputs[1:])]
    graph_def = graph.as_graph_def()
    node = graph_def.node.add(name="y", op=kind, input=[operand.op.name for operand in operands])
    types = {attr.name: attr.type for attr in op_def_registry.get(kind).attr}
    for name, value in {"T": tf.float32, **attrs}.items():
        node.attr[name].CopyFrom(op_def_library.value_to_attr_value(value, types[name], name))
    return graph_def


@pytest.mark.parametrize("kind", RETIRED)
def test_retired_op(kind, tmp_path):
    inputs, attrs, successor = RETIRED[kind]
    path = tmp_path / "graph.pb"
    path.write_bytes(graph_of(kind, inputs, attrs).SerializeToString())
    for backend in backends.CHOSEN:
        run = backends.RUNNERS[backend](tfkiln.load(path, inputs=["x:0"], outputs=["y:0"]), tmp_path)
        assert_close(run({"x:0": inputs[0]})["y:0"], successor(*inputs), what=backend)


def test_copies_and_markers():
    def function(x):
        copies = raw.Snapshot(input=x), raw.DeepCopy(x=x), raw.GuaranteeConst(input=x)
        watched = [
            op(input=x, tensor_name="x:0") for op in (raw.Copy, raw.CopyHost, raw.DebugIdentity, raw.DebugIdentityV3)
        ]
        return copies, watched, raw.AccumulateNV2(inputs=[x, x * x, -x], shape=x.shape)

    agrees(function, normal(3), shapes=["static"])


def test_a_list_scattered_without_a_length():
    def function(x, indices):
        scattered = raw.TensorListScatter(tensor=x, indices=indices, element_shape=[2])
        return raw.TensorListStack(input_handle=scattered, element_shape=[2], element_dtype=tf.float32)

    agrees(function, normal(2, 2), np.int32([3, 1]), shapes=["static"])
