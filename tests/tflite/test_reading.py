"""Files from TensorFlow's converter, damaged files, and the tfl stage as text."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import flexbuffers
from support.harness import assert_close, normal
from support.litert import module_of, operators
from tensorflow.python.framework import op_def_registry

import tfkiln
from tfkiln import core
from tfkiln.backends.mlir.writer import write_mlir
from tfkiln.backends.tflite.target import TFLite
from tfkiln.formats.flatbuffer_model import read_model, write_model
from tfkiln.runtime.quantization import quantize

layers, DEFAULT = tf_keras.layers, [tf.lite.Optimize.DEFAULT]
FLEX = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]


def convert(path, function, shape, root=None, target=None, **options):
    traced = tf.function(function).get_concrete_function(tf.TensorSpec(shape, name="x"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], root or tf.Module())
    vars(converter).update(options)
    vars(converter.target_spec).update(target or {})
    path.write_bytes(converter.convert())


def assert_same_as_litert(path, *calls, tolerance=1e-4):
    ours, theirs = tfkiln.load(path).compile("reference"), Interpreter(str(path)).get_signature_runner()
    for x in calls:
        results = ours(x=x)
        for name, wanted in theirs(x=x).items():
            assert_close(results[name], wanted, tolerance, name)


def network(x):
    x = tf.nn.relu6(tf.nn.conv2d(x, normal(3, 3, 8, 16) / 8, 1, "VALID") + normal(16))
    x = tf.nn.avg_pool2d(tf.nn.depthwise_conv2d(x, normal(3, 3, 16, 2) / 3, [1] * 4, "SAME"), 2, 2, "VALID")
    x = tf.nn.conv2d_transpose(x, normal(2, 2, 4, 32) / 8, [tf.shape(x)[0], 4, 4, 4], 2)
    return tf.reshape(x, [-1, 64]) @ (normal(64, 32) / 8)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"optimizations": DEFAULT, "target": {"supported_types": [tf.float16]}}, 1e-4),
        ({"optimizations": DEFAULT}, 2e-2),  # LiteRT quantises each layer's input too.
        ({"optimizations": DEFAULT, "representative_dataset": lambda: [[normal(3, 6, 6, 8)]]}, 2e-2),
    ],
    ids=["float32", "float16", "dynamic range", "int8"],
)
def test_a_convolutional_network(path, options, tolerance):
    convert(path, network, [None, 6, 6, 8], **options)
    assert_same_as_litert(path, normal(3, 6, 6, 8), normal(1, 6, 6, 8), tolerance=tolerance)


def test_many_builtins(path):
    def function(x):
        order, volume = tf.argsort(x[0]), tf.reshape(x, [1, 2, 2, 3, 2])
        results = [
            (tf.nn.l2_normalize(x, -1), tf.nn.lrn(volume[0]), x * tf.nn.relu6(x + 3) / 6, tf.nn.gelu(x)),
            (tf.one_hot(order, 7), tf.cumsum(x, 1, True, True), tf.pad(x, [[1, 1], [2, 0]], "REFLECT")),
            (tf.where(x > 0), tf.unique(order % 3), tf.split(x, [1, -1], 1), tf.abs(tf.signal.rfft(x[:, :4]))),
            (tf.image.resize(volume[0], [5, 5]), tf.cond(x[0, 0] > 0, lambda: x + 1, lambda: x * 2)),
            tf.nn.conv3d_transpose(volume, normal(3, 3, 3, 4, 2), [1, 4, 4, 6, 4], 2),
            tf.image.non_max_suppression_with_scores(x[:, :4], x[:, 4], 3, 0.5, -9.0),
        ]
        return tf.nest.flatten(results)

    convert(path, function, [4, 6])
    assert_same_as_litert(path, normal(4, 6), -normal(4, 6))


def test_suppression_pads_its_results_as_on_litert(path):
    def function(x):
        given = {"boxes": x[:, :4], "scores": x[:, 4], "iou_threshold": 0.5, "score_threshold": 0.0}
        padded = tf.raw_ops.NonMaxSuppressionV4(**given, max_output_size=6, pad_to_max_output_size=True)
        return [*padded, *tf.image.non_max_suppression_with_scores(**given, max_output_size=6)]

    convert(path, function, [4, 6])
    assert_same_as_litert(path, normal(4, 6), -normal(4, 6))


def test_sparse_weights(path):
    weights = normal(64, 16) * (normal(16, 16) > 1).repeat(4, 0)
    convert(path, lambda x: x @ weights, [2, 64], optimizations=[tf.lite.Optimize.EXPERIMENTAL_SPARSITY])
    assert any(tensor["sparsity"] for tensor in read_model(path)[0]["subgraphs"][0]["tensors"])
    assert_same_as_litert(path, normal(2, 64))


def test_a_variable_that_a_loop_changes(path):
    root = tf.Module()
    root.total = tf.Variable(tf.ones(3))

    def function(x):
        for index in tf.range(tf.shape(x)[0]):
            root.total.assign_add(x[index])
        return root.total + 0

    convert(path, function, [None, 3], root)
    assert_same_as_litert(path, normal(2, 3), normal(4, 3))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "operator"), [("LSTM", "unidirectional_sequence_lstm"), ("GRU", "while")])
def test_recurrent_layers_keep_the_state_that_they_keep_on_litert(path, kind, operator):
    model = tf_keras.Sequential([layers.Input(batch_shape=[2, 5, 3]), getattr(layers, kind)(4)])
    convert(path, lambda x: model(x), [2, 5, 3], model)
    assert operator in operators(path)
    assert_same_as_litert(path, normal(2, 5, 3), normal(2, 5, 3))


def custom_operators(path):
    model, _ = read_model(path)
    for operator in (operator for subgraph in model["subgraphs"] for operator in subgraph["operators"]):
        if code := model["operator_codes"][operator["opcode_index"]]["custom_code"]:
            options = operator["custom_options"]
            yield code, len(operator["inputs"]), b"" if options is None else options.tobytes()


def both_files(tmp_path, function, shape, ours, theirs):
    traced = tf.function(function).get_concrete_function(tf.TensorSpec(shape, name="x"))
    tf.saved_model.save(tf.Module(), str(tmp_path / "saved"), traced)
    paths = tmp_path / "ours.tflite", tmp_path / "theirs.tflite"
    tfkiln.load(tmp_path / "saved").convert(paths[0], **ours)
    convert(paths[1], function, shape, **theirs)
    return paths


def test_flex_ops_are_those_that_tensorflow_writes(tmp_path):
    def function(x):
        return {"y": tf.strings.join([tf.strings.as_string(x, precision=1), "m"], "-")}

    def nodes(path):
        for code, count, options in custom_operators(path):
            kind, node = flexbuffers.GetRoot(options).AsVector
            node = tf.compat.v1.NodeDef.FromString(node.AsStringBytes)
            # The Flex delegate fills in defaults.
            defaults = {attr.name: attr.default_value for attr in op_def_registry.get(node.op).attr}
            yield code, count, kind.AsString, node.op, list(node.input), defaults | dict(node.attr)

    paths = both_files(tmp_path, function, [2], {"allow_select_tf_ops": True}, {"target": {"supported_ops": FLEX}})
    assert list(nodes(paths[0])) == list(nodes(paths[1]))
    for path in paths:
        assert tfkiln.load(path).compile("reference")(x=[1, 2])["y"].tolist() == [b"1.0-m", b"2.0-m"]


def test_custom_list_ops_are_those_that_tensorflow_writes(tmp_path):
    def function(x):
        return {"y": tf.map_fn(lambda row: tf.cast(row * 9, tf.int64), x, fn_output_signature=tf.int64)}

    option = {"legalize_custom_tensor_list_ops": True}
    paths = both_files(tmp_path, function, [None, None], option, option | {"allow_custom_ops": True})
    assert sorted(custom_operators(paths[0])) == sorted(custom_operators(paths[1])) != []
    for path in paths:
        x = normal(3, 2)
        assert_close(tfkiln.load(path).compile("reference")(x=x)["y"], function(x)["y"].numpy())


def dense(b, x):
    return core.tanh(core.matmul(x, b.constant(normal(128, 64) / 12)) + normal(64)) * 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: graph["operators"][1].update(inputs=[]),
        lambda graph: graph["operators"][1].update(inputs=[99]),
        lambda graph: graph["operators"][1].update(outputs=[2, 3]),
        lambda graph: graph["tensors"][0].update(type="int32"),
        lambda graph: graph["tensors"][2].update(shape=[5]),
    ],
)
def test_a_damaged_file_gets_one_message(path, tmp_path, damage):
    TFLite().write(module_of(dense, normal(2, 128), open_axes=False), path)
    model, buffers = read_model(path)
    damage(model["subgraphs"][0])
    write_model(model, buffers[1:], tmp_path / "damaged.tflite")
    with pytest.raises(tfkiln.Error, match="is damaged"):
        tfkiln.load(tmp_path / "damaged.tflite").compile("reference")


@pytest.mark.parametrize("mode", ["fp16", "int8-weights", "int4-weights", "int8"])
def test_text_of_the_tfl_stage_runs_as_the_file_does(path, tmp_path, mode):
    feed = {"x0": normal(2, 128)}
    module = module_of(dense, feed["x0"], open_axes=False)
    quantize(module, mode, [feed] if mode == "int8" else [], reach="throughout")
    TFLite().write(module, path)
    write_mlir(module, tmp_path / "model.mlir", stage="tfl")
    file, text = (tfkiln.load(each).compile("reference")(feed)["y0"] for each in (path, tmp_path / "model.mlir"))
    np.testing.assert_array_equal(text, file)
