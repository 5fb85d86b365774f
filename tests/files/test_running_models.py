"""Once `compile` has returned, nothing that happens to a model's files changes an answer."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from support.graph_files import save, save_squarer

import tfkiln

TWO = {"keys": ("serving_default", "other")}


def overwrite(folder, newer):
    shutil.copytree(newer, folder, dirs_exist_ok=True)  # In place, as `cp -r` does it.


def truncate(folder, _):
    for file in folder.rglob("*.*"):
        file.write_bytes(b"")


def delete(folder, _):
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [save_squarer(tmp_path_factory.mktemp("version"), value, **TWO) for value in (1.0, 2.0)]


@pytest.fixture
def live(versions, tmp_path):
    return shutil.copytree(versions[0], tmp_path / "live")


@pytest.mark.parametrize("harm", [overwrite, truncate, delete])
@pytest.mark.parametrize("backend", ["reference", "native", "xla"])
def test_every_signature_keeps_its_weights(live, versions, backend, harm):
    run = tfkiln.load(live).compile(backend)
    harm(live, versions[1])
    assert [call(x=[999])["y"].item() for call in run.signatures.values()] == [1, 1]


@pytest.mark.parametrize("harm", [overwrite, truncate, delete])
@pytest.mark.parametrize("largest_read", [64, 1 << 23], ids=["large files", "small files"])
def test_a_cached_model_compiles_its_other_signature_as_it_was(
    live, versions, model_cache, monkeypatch, largest_read, harm
):
    monkeypatch.setattr("tfkiln.source._LARGEST_READ", largest_read)
    tfkiln.load(live).compile("native")(x=[0])
    with monkeypatch.context() as patch:
        patch.delattr("tfkiln.source.Source.read")
        run = tfkiln.load(live).compile("native")
    harm(live, versions[1])
    assert run.signatures["other"](x=[999])["y"].item() == 1


@pytest.mark.parametrize("options", [{}, {"quantize": "fp16"}, {"memory_budget": 10**6, "bounds": {"x_0": 1}}], ids=str)
@pytest.mark.parametrize("suffix", [".tflite", ".mlir", ".pb"])
def test_other_formats_keep_their_weights(versions, tmp_path, suffix, options):
    old, new = tmp_path / f"old{suffix}", tmp_path / f"new{suffix}"
    for version, path in zip(versions, (old, new), strict=True):
        tfkiln.load(version, signature="other").convert(path)
    run = tfkiln.load(old).compile("reference", **options)
    old.write_bytes(new.read_bytes())
    assert [y.item() for y in run([999]).values()] == [1]


def test_a_gradient_keeps_its_weights(live, versions):
    model = tfkiln.load(live)
    name = next(name for name, variable in model._module.variables.items() if variable.type.shape == (4, 1))
    run = model.gradient(wrt=[name]).compile("reference")
    overwrite(live, versions[1])
    assert run(x=[999])[f"grad_{name}"].ravel().tolist() == [1] * 4


def test_reset_restores_the_variables_and_tables_that_were_loaded(tmp_path):
    def save_version(path, words, start):
        (tmp_path / "words.txt").write_text(words)
        lines = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
        table, asset = tf.lookup.StaticHashTable(lines, -1), tf.saved_model.Asset(str(tmp_path / "words.txt"))
        total = tf.Variable(start, dtype=tf.int64)

        def call(x):
            length = tf.cast(tf.strings.length(tf.io.read_file(asset)), tf.int64)
            return tf.stack([table.lookup(x), total.assign_add(1), length])

        return save(path, call, [], tf.string, [table, asset, total])

    run = tfkiln.load(save_version(tmp_path / "live", "a\nb\n", 10)).compile("reference")
    overwrite(tmp_path / "live", save_version(tmp_path / "next", "b\nc\na\n", 20))
    run.reset()
    assert run(x="b")["y"].tolist() == [1, 11, 4]


def test_a_model_that_was_overwritten_before_it_was_compiled_is_refused(live, versions, tmp_path):
    model = tfkiln.load(live)
    model.compile("reference")
    overwrite(live, versions[1])
    for use in (lambda: model.compile("reference"), lambda: model.convert(tmp_path / "model.tflite")):
        with pytest.raises(tfkiln.Error, match=r"has changed .* Load it again"):
            use()


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_loaded_model_outlasts_its_folder(live, model_cache, tmp_path, is_cached):
    if is_cached:
        tfkiln.load(live).compile("native")(x=[0])
    model = tfkiln.load(live)
    shutil.rmtree(live)
    model.convert(tmp_path / "model.tflite")
    for each in (model, tfkiln.load(tmp_path / "model.tflite")):
        assert each.compile("reference")(x=np.int32([999]))["y"].item() == 1
