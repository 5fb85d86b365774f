"""Loading, compiling and feeding."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.harness import assert_close, normal

import tfkiln
from tfkiln.cache_folders import CacheFolder


def saved(path, function, *specs):
    module = tf.Module()
    tf.saved_model.save(module, str(path), signatures=tf.function(function, input_signature=specs))
    return path


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    specs = tf.TensorSpec([None, 2], name="x"), tf.TensorSpec([None], tf.int32, name="k")
    return saved(tmp_path_factory.mktemp("model"), lambda x, k: {"x": x, "again": x, "k": k + 1}, *specs)


@pytest.fixture(scope="module")
def run(model_path):
    return tfkiln.load(model_path, shapes={"x": "batch,2", "k": ["batch"]}).compile("reference")


def test_lists_and_wider_types_are_accepted(run):
    results = run(x=[[0.1, 2]], k=np.array([7], np.int64))
    assert_close(results["x"], np.float32([[0.1, 2]]))
    assert_close(results["k"], np.int32([8]))


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": [[1, 2]], "kk": [1]}, r"no input 'kk'. Did you mean 'k'\?"),
        ({"x": [1, 2], "k": [1]}, r"'x' has shape \[2\], but must have shape \[batch, 2\]"),
        ({"x": [[1, 2, 3]], "k": [1]}, r"has shape \[1, 3\]"),
        ({"x": [[1, 2]], "k": [1, 2]}, "where batch is"),
        ({"x": [[1, 2]], "k": [2**40]}, "cannot hold"),
        ({"x": [[1, 2]], "k": [1.5]}, "cannot hold"),
        ({"x": [[1, 2**24 + 1]], "k": [1]}, "cannot hold"),
        ({"x": [["a", "b"]], "k": [1]}, "must be float32"),
        ({"x": [[1, 2], [3]], "k": [1]}, "not a rectangular array"),
    ],
)
def test_a_wrong_feed_says_what_was_expected(run, feed, message):
    with pytest.raises(tfkiln.Error, match=message):
        run(feed)


@pytest.mark.parametrize("backend", ["reference", "xla", "native"])
def test_results_are_the_callers_own_however_inputs_are_laid_out(model_path, backend):
    run, k = tfkiln.load(model_path).compile(backend), np.int32([1])
    for x in [normal(2, 2), normal(2, 2), normal(2, 2).T, normal(2, 2).astype(">f4")]:
        results = run(x=x, k=k)
        assert_close(results["x"], x.astype(np.float32))
        results["x"][:] = 0
        assert x.all() and results["again"].all()


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_sizes_that_were_taken_as_equal_still_broadcast(tmp_path, backend):
    def tangled(x, mask):
        for _ in range(6):
            x = tf.reshape(tf.tanh(x + mask), [tf.shape(x)[0], -1]) + x
        return {"y": x}

    specs = [tf.TensorSpec([None, None], name=name) for name in ("x", "mask")]
    run = tfkiln.load(saved(tmp_path, tangled, *specs)).compile(backend)
    for mask in (normal(3, 4), normal(1, 4), normal(3, 1), normal(3, 4)):
        assert_close(run(x=normal(3, 4, seed=1), mask=mask)["y"], tangled(normal(3, 4, seed=1), mask)["y"].numpy())
    with pytest.raises(tfkiln.Error, match="do not broadcast"):
        run(x=normal(3, 4), mask=normal(2, 4))


def test_an_input_of_unknown_rank_takes_any(tmp_path):
    run = tfkiln.load(saved(tmp_path, lambda x: {"y": tf.reduce_sum(x, -1)}, tf.TensorSpec(None, name="x"))).compile()
    for x in (normal(3), normal(2, 3, 4)):
        assert_close(run(x=x)["y"], x.sum(-1))


def test_a_blocked_export_names_the_signatures_to_choose_from(tmp_path):
    def serving(function, dtype):
        return tf.function(lambda x: {"y": function(x)}).get_concrete_function(tf.TensorSpec([None], dtype))

    signatures = {"numbers": serving(tf.tanh, tf.float32), "words": serving(tf.strings.lower, tf.string)}
    tf.saved_model.save(tf.Module(), str(tmp_path / "model"), signatures)
    with pytest.raises(tfkiln.Error, match="--signature: numbers, words"):
        tfkiln.load(tmp_path / "model").convert(tmp_path / "model.tflite")


def test_a_user_can_lower_an_op_of_their_own(tmp_path):
    @tfkiln.lowers("MyCube")
    def cube(b, x, *, scale):
        return x * x * x * scale

    (tmp_path / "graph.pbtxt").write_text("""
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "MyCube" input: "x" attr { key: "scale" value { f: 2 } } }
    """)
    assert tfkiln.load(tmp_path / "graph.pbtxt").compile("reference")({"x:0": [3]})["y:0"].tolist() == [54]


def test_a_users_lowering_outlasts_the_import_of_the_built_in_one(tmp_path):
    (tmp_path / "graph.pbtxt").write_text("""
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "Square" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
    """)
    script = """
import tfkiln
tfkiln.lowers("Square")(lambda b, x: x + 1)
import tfkiln.autodiff.rules.tensorflow
assert tfkiln.load("graph.pbtxt").compile("reference")({"x:0": [3]})["y:0"].tolist() == [4]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """The folder of whole compiled models, moved so that the test starts with none."""
    folder = tmp_path / "models"
    monkeypatch.setattr("tfkiln.cache.entries.MODELS", CacheFolder(str(folder), 1 << 30))
    monkeypatch.setattr("tfkiln.extensions._extensions", [])
    return folder


def test_a_compiled_model_is_recalled_until_it_changes_or_its_entry_is_damaged(tmp_path, snapshots, monkeypatch):
    def answer():
        return tfkiln.load(tmp_path / "model").compile("native")(x=[1, 2])["y"].tolist()

    def save(weights):
        saved(tmp_path / "model", lambda x: {"y": x * np.float32(weights)}, tf.TensorSpec([None], name="x"))

    save([2, 3])
    assert answer() == [2, 6]
    with monkeypatch.context() as patch:
        patch.delattr("tfkiln.source.Source.read")
        assert answer() == [2, 6]
    for entry in snapshots.iterdir():
        entry.write_bytes(entry.read_bytes().replace(np.float32(3).tobytes(), np.float32(4).tobytes()))
    assert answer() == [2, 6]
    for entry in snapshots.iterdir():
        entry.write_bytes(entry.read_bytes()[:40])
    assert answer() == [2, 6]
    save([5, 3])
    assert answer() == [5, 6]


def test_signatures_that_share_state_are_recalled_with_their_variables_as_saved(tmp_path, snapshots, monkeypatch):
    module, spec = tf.Module(), [tf.TensorSpec([2], name="x")]
    module.total = tf.Variable([1.0, 2.0])
    module.add = tf.function(lambda x: {"y": module.total.assign_add(x)}, input_signature=spec)
    module.scale = tf.function(lambda x: {"y": module.total * x}, input_signature=spec)
    tf.saved_model.save(module, str(tmp_path / "model"), {"add": module.add, "scale": module.scale})

    def answers(*keys):
        run = tfkiln.load(tmp_path / "model").compile("native")
        results = [run.signatures[key](x=[2, 3])["y"].tolist() for key in keys]
        run.save(tmp_path / "checkpoint")
        run.reset()
        return results, [value.tolist() for value in run.variables.values()]

    assert answers("add") == ([[3, 5]], [[1, 2]])
    assert answers("add", "scale") == ([[3, 5], [6, 15]], [[1, 2]])
    monkeypatch.delattr("tfkiln.source.Source.read")
    assert answers("scale", "add", "add") == ([[2, 6], [3, 5], [5, 8]], [[1, 2]])
    tf.train.Checkpoint(module).read(str(tmp_path / "checkpoint"))
    assert module.total.numpy().tolist() == [5, 8]
