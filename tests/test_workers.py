"""Models go to other processes by pickle."""

import importlib.util
import pickle
import shutil
import subprocess
import sys

import pytest
import tensorflow as tf
from support.graph_files import save, save_squarer
from support.paths import ROOT

import tfkiln


def test_a_pickle_needs_none_of_the_models_files(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")
    lines = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    table, total = tf.lookup.StaticHashTable(lines, -1), tf.Variable(10, dtype=tf.int64)
    model = tfkiln.load(
        save(tmp_path / "model", lambda x: total.assign_add(table.lookup(x)), [], tf.string, [table, total])
    )
    run = model.compile("reference")
    run("b")
    shutil.rmtree(tmp_path)
    model_copy, *copies = (pickle.loads(pickle.dumps(each)) for each in (model, run, run))
    assert [each("b")["y"] for each in (model_copy.compile("reference"), *copies, run)] == [11, 12, 12, 12]


def test_a_model_without_state_is_compiled_once_in_a_process(tmp_path):
    data = pickle.dumps(tfkiln.load(save_squarer(tmp_path, 3.0)).compile("reference"))
    assert pickle.loads(data) is pickle.loads(data)
    assert pickle.loads(data)([0])["y"].item() == 9


def test_a_gradient_is_pickled(tmp_path):
    gradient = tfkiln.load(save(tmp_path, lambda x: x * x, [])).gradient(wrt=["x"])
    assert pickle.loads(pickle.dumps(gradient)).compile("reference")(3.0)["grad_x"] == 6


def test_a_worker_that_lacks_a_users_lowering_refuses_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr("tfkiln.extensions._extensions", [tf.tanh])
    data = pickle.dumps(tfkiln.load(save(tmp_path, tf.tanh, [])))
    monkeypatch.setattr("tfkiln.extensions._extensions", [])
    with pytest.raises(tfkiln.Error, match="had registered tanh"):
        pickle.loads(data)


@pytest.mark.parametrize(
    ("example", "engine"),
    [
        ("with_multiprocessing", "multiprocessing"),
        pytest.param("with_ray", "ray", marks=pytest.mark.slow),
        pytest.param("with_spark", "pyspark", marks=pytest.mark.slow),
    ],
)
def test_an_example_scores_in_workers(example, engine):
    if importlib.util.find_spec(engine) is None:
        pytest.skip("it needs the extra `engines`")
    done = subprocess.run(
        [sys.executable, ROOT / f"examples/scoring/{example}.py"], capture_output=True, text=True, timeout=600
    )
    assert "The workers scored 64 waves as this process does." in done.stdout, done.stderr
