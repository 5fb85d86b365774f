"""Whole models, written as SavedModels, GraphDefs and MLIR, and run by TensorFlow or by tfkiln."""

import numpy as np
import pytest
import tensorflow as tf
from support.graphs import session, tf1_graph
from support.harness import assert_close, normal

import tfkiln
from tfkiln.formats.protos import message_class

X = normal(3, 4)


class Counter(tf.Module):
    """A loop with a list, a branch, a frozen variable, a written one, and a table from an asset."""

    def __init__(self, words):
        self.weights = tf.Variable(normal(4, 4))
        self.total = tf.Variable(tf.zeros(4))
        reader = tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(reader, -1)

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="rows")])
    def step(self, rows):
        states = tf.scan(lambda state, row: tf.tanh(state @ self.weights + row), rows, tf.zeros([1, 4]))
        if tf.reduce_sum(rows) > 0:
            self.total.assign_add(states[-1, 0])
        return {"states": states, "total": self.total.read_value()}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, name="words")])
    def look_up(self, words):
        return {"ids": self.table.lookup(words), "total": self.total.read_value()}


CALLS = [
    ("step", {"rows": abs(X)}),
    ("step", {"rows": -abs(X[:1])}),
    ("look_up", {"words": np.array([b"kiln", b"?", b"clay"], object)}),
    ("step", {"rows": abs(X[1:])}),
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    (folder / "words.txt").write_text("clay\nkiln\n")
    model = Counter(folder / "words.txt")
    tf.saved_model.save(model, folder / "model", {"step": model.step, "look_up": model.look_up})
    return folder / "model", results_in_tensorflow(folder / "model")


def results_in_tensorflow(path):
    loaded = tf.saved_model.load(str(path))
    return [loaded.signatures[key](**tf.nest.map_structure(tf.constant, feed)) for key, feed in CALLS]


def results_in_tfkiln(path):
    run = tfkiln.load(path).compile("reference")
    return [run.signatures[key](feed) for key, feed in CALLS]


def assert_all_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_close(ours[name], theirs[name], what=name)


@pytest.mark.parametrize("strip", [False, True])
def test_a_saved_model_keeps_signatures_state_and_tables(original, tmp_path, strip):
    path, expected = original
    tfkiln.load(path).convert(tmp_path / "out", "savedmodel", strip_debug_info=strip)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert str(path).encode() not in (moved / "saved_model.pb").read_bytes()
    assert (b"scan" in (moved / "saved_model.pb").read_bytes()) != strip
    for _ in range(2):  # Two copies in one process share nothing.
        assert_all_close(results_in_tensorflow(moved), expected)
    assert_all_close(results_in_tfkiln(moved), expected)


def test_a_session_loads_it_as_a_server_does(original, tmp_path):
    path, expected = original
    tfkiln.load(path).convert(tmp_path / "out", "savedmodel")
    with tf.compat.v1.Session(graph=tf.Graph()) as server:
        signatures = tf.compat.v1.saved_model.load(server, ["serve"], str(tmp_path / "out")).signature_def
        got = [
            server.run(
                {name: info.name for name, info in signatures[key].outputs.items()},
                {signatures[key].inputs[name].name: value for name, value in feed.items()},
            )
            for key, feed in CALLS
        ]
    assert_all_close(got, expected)


@pytest.mark.parametrize("stage", ["tf", "core"])
def test_mlir_holds_all_of_a_model(original, tmp_path, stage):
    path, expected = original
    tfkiln.load(path).convert(tmp_path / "model.mlir", stage=stage)
    assert str(path) not in (tmp_path / "model.mlir").read_text()
    assert_all_close(results_in_tfkiln(tmp_path / "model.mlir"), expected)


@pytest.mark.parametrize(("to", "file"), [("savedmodel", "out/saved_model.pb"), ("mlir", "out"), ("graphdef", "out")])
def test_the_same_model_gives_the_same_bytes(original, tmp_path, to, file):
    for folder in ("first", "second"):
        tfkiln.load(original[0], signature="step").convert(tmp_path / folder / "out", to)
    assert (tmp_path / "first" / file).read_bytes() == (tmp_path / "second" / file).read_bytes()


def test_a_graph_def_sets_its_state_up_with_init(original, tmp_path):
    path, expected = original
    with pytest.raises(tfkiln.Error, match="--signature"):
        tfkiln.load(path).convert(tmp_path / "graph.pb")
    tfkiln.load(path, signature="step").convert(tmp_path / "graph.pb")
    with tf.compat.v1.Session(graph=tf.Graph()) as running:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString((tmp_path / "graph.pb").read_bytes()), name="")
        running.run("init")
        got = [
            running.run({"states": "states:0", "total": "total:0"}, {"rows:0": feed["rows"]}) for _, feed in CALLS[:2]
        ]
    assert_all_close(got, expected[:2])
    reopened = tfkiln.load(tmp_path / "graph.pb").compile("reference")
    got = [reopened({"rows:0": feed["rows"]}) for _, feed in CALLS[:2]]
    assert_all_close([{name.removesuffix(":0"): y for name, y in results.items()} for results in got], expected[:2])


@pytest.fixture
def frozen(tmp_path):
    """A TensorFlow 1 loop, and names that are awkward to keep."""
    with tf1_graph() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4], "in/x")
        _, y = tf.while_loop(lambda i, _: i < tf.shape(x)[0], lambda i, y: (i + 1, tf.sin(y) + x), (0, x))
        tf.split(y, 2, axis=1, name="halves")
    (tmp_path / "frozen.pb").write_bytes(graph.as_graph_def().SerializeToString())
    outputs = ["halves:1", "in/x:0"]
    with session(graph) as running:
        expected = running.run(outputs, {x: X})
    return tfkiln.load(tmp_path / "frozen.pb", inputs=["in/x:0"], outputs=outputs), dict(
        zip(outputs, expected, strict=True)
    )


def test_a_frozen_loop_becomes_a_saved_model(frozen, tmp_path):
    model, expected = frozen
    model.convert(tmp_path / "out", "savedmodel")
    loaded = tf.saved_model.load(str(tmp_path / "out"))
    assert_all_close([loaded.signatures["serving_default"](**{"in/x:0": tf.constant(X)})], [expected])


def test_a_graph_def_keeps_its_tensors_names(frozen, tmp_path):
    model, expected = frozen
    model.convert(tmp_path / "out.pb")
    data = (tmp_path / "out.pb").read_bytes()
    assert "StatelessWhile" in {node.op for node in message_class("GraphDef").FromString(data).node}
    with tf.compat.v1.Session(graph=tf.Graph()) as running:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(data), name="")
        assert_all_close([running.run({name: name for name in expected}, {"in/x:0": X})], [expected])
