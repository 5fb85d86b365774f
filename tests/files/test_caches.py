"""A cache saves time, and never costs anything else."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support.graph_files import save, save_squarer

import tfkiln
from tfkiln.cache_folders import CacheFolder
from tfkiln.tf import lowering


def test_a_compiled_model_is_recalled_until_it_changes_or_its_entry_is_damaged(tmp_path, model_cache, monkeypatch):
    def answer():
        return tfkiln.load(tmp_path / "model").compile("native")(x=[1, 2])["y"].tolist()

    def scale_by(weights):
        save(tmp_path / "model", lambda x: x * np.float32(weights), [None])

    scale_by([2, 3])
    assert answer() == [2, 6]
    with monkeypatch.context() as patch:
        patch.delattr("tfkiln.source.Source.read")
        assert answer() == [2, 6]
    for entry in model_cache.iterdir():
        entry.write_bytes(entry.read_bytes().replace(np.float32(3).tobytes(), np.float32(4).tobytes()))
    assert answer() == [2, 6]
    for entry in model_cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:40])
    assert answer() == [2, 6]
    scale_by([5, 3])
    assert answer() == [5, 6]


def test_signatures_that_share_state_are_recalled_with_their_variables_as_saved(tmp_path, model_cache, monkeypatch):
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


def test_a_users_lowering_is_never_stored(tmp_path, model_cache, monkeypatch):
    save(tmp_path / "model", tf.tanh, [1], keys=("serving_default", "other"))
    run = tfkiln.load(tmp_path / "model").compile("native")
    monkeypatch.setitem(lowering.all_lowerings(), "Tanh", lowering.all_lowerings()["Tanh"])
    tfkiln.lowers("Tanh")(lambda b, x: x + 100)
    assert run(x=[0.0])["y"].item() == 100
    assert not model_cache.exists()


def test_everything_works_where_no_cache_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFKILN_CACHE", str(tmp_path / "file" / "cache"))
    archive = shutil.make_archive(tmp_path / "model", "tar", save_squarer(tmp_path / "model", 3.0))
    for backend in ("native", "xla"):
        assert tfkiln.load(archive).compile(backend)(x=[0])["y"].item() == 9


def test_workers_load_one_archive_at_once(tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "model", "tar", save_squarer(tmp_path / "model", 3.0))
    for attempt in range(5):
        monkeypatch.setenv("TFKILN_CACHE", str(tmp_path / f"cache{attempt}"))
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda _: tfkiln.load(archive).compile("reference")(x=[0])["y"].item(), range(4))
        assert list(answers) == [9] * 4


@pytest.mark.parametrize("number", [errno.EROFS, errno.ENOSPC])
def test_a_cache_that_takes_no_more_still_gives_what_it_has(tmp_path, monkeypatch, number):
    def write(path):
        if path.is_relative_to(cache.path):
            refuse()
        path.write_text("new")

    def refuse(*_):
        raise OSError(number, os.strerror(number))

    cache = CacheFolder("entries", 1000)
    monkeypatch.setenv("TFKILN_CACHE", str(tmp_path))
    cache.store("warm", lambda path: path.write_text("old"))
    monkeypatch.setattr(os, "utime", refuse)
    cache.store("optional", write)
    assert [cache.fetch(key, write).read_text() for key in ("warm", "cold")] == ["old", "new"]
    assert [path.name for path in cache.path.iterdir()] == ["warm"]


def test_the_least_recently_used_entries_go_first(tmp_path):
    cache = CacheFolder(str(tmp_path), 25)
    for age, key in enumerate("ab"):
        cache.store(key, lambda path: path.write_bytes(bytes(10)))
        os.utime(tmp_path / key, (age, age))
    cache.find("a")
    cache.store("c", lambda path: path.write_bytes(bytes(10)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]
