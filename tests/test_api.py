"""Loading, compiling and feeding."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.harness import assert_close, normal

import tfkiln
from tfkiln.errors import BlockedError, Blocker, UnsupportedError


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
    def masked_layers(x, mask):
        for _ in range(6):
            x = tf.reshape(tf.tanh(x + mask), [tf.shape(x)[0], -1]) + x
        return {"y": x}

    specs = [tf.TensorSpec([None, None], name=name) for name in ("x", "mask")]
    run = tfkiln.load(saved(tmp_path, masked_layers, *specs)).compile(backend)
    for mask in (normal(3, 4), normal(1, 4), normal(3, 1), normal(3, 4)):
        assert_close(
            run(x=normal(3, 4, seed=1), mask=mask)["y"], masked_layers(normal(3, 4, seed=1), mask)["y"].numpy()
        )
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


def test_a_sole_input_needs_no_name(model_path, tmp_path):
    run = tfkiln.load(saved(tmp_path, lambda x: {"y": -x}, tf.TensorSpec([2], name="x"))).compile("reference")
    for call in (run, run.signatures["serving_default"]):
        assert call(np.float32([1, 2]))["y"].tolist() == call([1, 2])["y"].tolist() == [-1, -2]
    with pytest.raises(tfkiln.Error, match="Feed each input by its name"):
        tfkiln.load(model_path).compile("reference")([[1, 2]])


def test_a_compiled_model_says_which_back_end_auto_chose(model_path):
    assert tfkiln.load(model_path).compile().backend == "native"


@pytest.mark.parametrize(
    "error",
    [
        tfkiln.Error("plain"),
        UnsupportedError("a cause.", "A remedy."),
        BlockedError("flying", [Blocker("wing", "it is short.", "Grow it.")], "A hint."),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_can_leave_a_worker_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
