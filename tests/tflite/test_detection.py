"""A detector's post-processing, and other functions whose bodies are only stand-ins."""

import numpy as np
import pytest
import tensorflow as tf
from flatbuffers import flexbuffers
from support.backends import CHOSEN, RUNNERS
from support.litert import operators
from support.tflite_files import File, T, by_position, constant, fed

import tfkiln

OPTIONS = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, "use_regular_nms": False}
OPTIONS |= {
    "nms_score_threshold": 0.5,
    "nms_iou_threshold": 0.2,
    "y_scale": 10.0,
    "x_scale": 8.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}
RANDOM = np.random.default_rng(0)
ANCHORS = RANDOM.uniform(0.2, 0.6, (40, 4)).astype(np.float32)
BOXES = RANDOM.normal(size=(1, 40, 6)).astype(np.float32)
SCORES = RANDOM.permutation(160).reshape(1, 40, 4).astype(np.float32) / 160


def detector(path, operands, **options):
    encoded = bytes(flexbuffers.Dumps(OPTIONS | options))
    return File(path).subgraph([("TFLite_Detection_PostProcess", operands, [T() for _ in range(4)], encoded)])


def on_litert(path, *arrays, rows_filled):
    """LiteRT's kernel leaves the other rows as they were."""
    *columns, count = by_position(path)(*arrays)
    for column in columns:
        column[0, ~rows_filled(np.arange(column.shape[1]), count[0])] = 0
    return [*columns, count]


def assert_all_close(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.parametrize("backend", CHOSEN)
@pytest.mark.parametrize(
    ("options", "rows_filled"),
    [
        ({"max_classes_per_detection": 4}, lambda row, count: (row // 4 < count) & (row % 4 < 3)),
        ({"use_regular_nms": True, "detections_per_class": 3}, lambda row, count: row < count),
    ],
    ids=["fast", "regular"],
)
def test_a_detector_finds_what_it_finds_on_litert(path, tmp_path, backend, options, rows_filled):
    theirs = detector(tmp_path / "theirs.tflite", [fed(BOXES), fed(SCORES), constant(ANCHORS)], **options).write()
    run = RUNNERS[backend](tfkiln.load(theirs), tmp_path)
    for scores in (SCORES, SCORES * 0.51, SCORES * 0):
        results = run({"t0": BOXES, "t1": scores})
        assert_all_close(
            [results[f"t{at}"] for at in range(3, 7)], on_litert(theirs, BOXES, scores, rows_filled=rows_filled)
        )
    assert backend != "tflite" or "TFLite_Detection_PostProcess" in operators(path)


def test_a_quantised_detector_with_tied_scores(path):
    boxes = fed(BOXES * 30 + 128, "uint8", scale=1 / 30, zero_point=128)
    scores = fed(SCORES[..., 1:] * 8, "uint8", scale=1 / 8)
    anchors = constant(ANCHORS * 256, "uint8", scale=1 / 256)
    detector(path, [boxes, scores, anchors], use_regular_nms=True, max_detections=30).same_as_litert()


def saved_with(folder, claim, body):
    stand_in = tf.function(body, experimental_implements=claim)
    specs = tf.TensorSpec([None, 40, 6], name="boxes"), tf.TensorSpec([None, 40, 4], name="scores")
    serve = tf.function(lambda boxes, scores: stand_in(boxes, scores, tf.identity(ANCHORS)), input_signature=specs)
    root = tf.Module()
    root.serve = serve
    tf.saved_model.save(root, str(folder), serve)
    return folder


def test_a_frozen_graph_that_ends_in_the_op(path, tmp_path):
    """As the API exported for TensorFlow 1."""
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(tf.float32, BOXES.shape, "boxes")
        tf.compat.v1.placeholder(tf.float32, SCORES.shape, "scores")
        tf.constant(ANCHORS, name="anchors")
    proto, fields = graph.as_graph_def(), {int: "i", float: "f", bool: "b"}
    node = proto.node.add(name="detect", op="TFLite_Detection_PostProcess", input=["boxes", "scores", "anchors"])
    for key, value in OPTIONS.items():
        setattr(node.attr[key], fields[type(value)], value)
    (tmp_path / "graph.pb").write_bytes(proto.SerializeToString())
    theirs = detector(tmp_path / "theirs.tflite", [fed(BOXES), fed(SCORES), constant(ANCHORS)]).write()
    tfkiln.load(tmp_path / "graph.pb").convert(path)
    assert_all_close(by_position(path)(BOXES, SCORES), on_litert(theirs, BOXES, SCORES, rows_filled=np.less))


def test_the_object_detection_apis_stand_in_is_computed(path, tmp_path):
    fields = {int: "i", float: "f", bool: "b"}
    attrs = (f'attr {{ key: "{key}" value {{ {fields[type(x)]}: {str(x).lower()} }} }}' for key, x in OPTIONS.items())
    claim = f'name: "TFLite_Detection_PostProcess" {" ".join(attrs)}'
    model = tfkiln.load(
        saved_with(tmp_path / "saved", claim, lambda boxes, scores, anchors: [tf.constant(0.0) for _ in range(4)])
    )
    theirs = detector(path, [fed(BOXES), fed(SCORES), constant(ANCHORS)]).write()
    wanted = on_litert(theirs, BOXES, SCORES, rows_filled=np.less)
    model.convert(tmp_path / "exported", to="savedmodel")
    model.convert(tmp_path / "text.mlir", stage="tf")
    for form in (model, tfkiln.load(tmp_path / "exported"), tfkiln.load(tmp_path / "text.mlir")):
        assert_all_close(form.compile("reference")(boxes=BOXES, scores=SCORES).values(), wanted)


@pytest.mark.parametrize(
    "body", [lambda x, y, z: tf.zeros([2]), lambda x, y, z: tf.function(lambda x: tf.zeros(tf.shape(x)))(x)]
)
def test_any_other_stand_in_is_refused(path, tmp_path, body):
    with pytest.raises(tfkiln.Error, match="only a stand-in for my_fused_op"):
        tfkiln.load(saved_with(tmp_path / "saved", "my_fused_op", body)).convert(path)
