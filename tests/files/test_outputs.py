"""An output destroys nothing that is not an older version of it."""

import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.graph_files import save
from typer.testing import CliRunner

import tfkiln
from tfkiln.cli.commands import app
from tfkiln.files import staged

FILE_TARGETS = ["tflite", "stablehlo", "graphdef", "mlir"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    total = tf.Variable([1.0])
    return save(tmp_path_factory.mktemp("model"), lambda x: total.assign_add(x), [1], kept=[total])


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("target", FILE_TARGETS)
def test_a_file_of_another_kind_is_refused_and_an_export_is_replaced(folder, tmp_path, target):
    model, out = tfkiln.load(folder), tmp_path / "notes.txt"
    out.write_text("mine")
    with pytest.raises(tfkiln.Error, match=r"did not write.*notes\.txt"):
        model.convert(out, target)
    assert out.read_text() == "mine"
    out.unlink()
    model.convert(out, target)
    model.convert(out, target)


@pytest.mark.parametrize(
    ("output", "target"),
    [
        ("model", "savedmodel"),
        ("link", "savedmodel"),
        ("model/saved_model.pb", "graphdef"),
        ("link/variables/variables.index", "tflite"),
        ("other/saved_model.pb", "graphdef"),
    ],
)
def test_a_model_is_not_written_over(folder, tmp_path, output, target):
    (tmp_path / "link").symlink_to(folder)
    shutil.copytree(folder, tmp_path / "other")
    before = contents(tmp_path)
    with pytest.raises(tfkiln.Error, match="another path"):
        tfkiln.load(folder).convert(tmp_path / output, target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "words",
    [
        "run model --backend reference --feed feed.npz -o feed.npz",
        "run model --backend reference --feed feed.npz -o model/saved_model.pb",
        "inspect model --html model/saved_model.pb",
        "convert model.mlir -o model.mlir",
        "opt model.mlir -cse -o model.mlir",
    ],
)
def test_no_command_writes_over_what_it_reads(folder, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    np.savez("feed.npz", x=[1.0])
    tfkiln.load(folder).convert("model.mlir", stage="tf")
    before = contents(tmp_path)
    assert "would destroy it" in str(CliRunner().invoke(app, words.split()).exception)
    assert contents(tmp_path) == before


def test_a_checkpoint_is_not_saved_over_the_models_own(folder):
    with pytest.raises(tfkiln.Error, match="would destroy it"):
        tfkiln.load(folder).compile("reference").save(folder / "variables" / "variables")


def test_a_link_and_a_mode_are_kept(folder, tmp_path):
    private, link = tmp_path / "private.tflite", tmp_path / "link.tflite"
    private.touch(0o600)
    link.symlink_to(private)
    tfkiln.load(folder).convert(link)
    assert link.is_symlink()
    assert (private.read_bytes()[4:8], stat.S_IMODE(private.stat().st_mode)) == (b"TFL3", 0o600)


def test_a_pipe_is_refused(folder, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tfkiln.Error, match="a pipe or a device"):
        tfkiln.load(folder).convert(tmp_path / "pipe", "tflite")
    assert (tmp_path / "pipe").is_fifo()


def test_nothing_in_a_folder_moves_if_one_thing_is_in_the_way(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "b").mkdir()
    with pytest.raises(tfkiln.Error, match="/b"), staged(tmp_path) as draft:
        draft.mkdir()
        (draft / "a").write_text("new")
        (draft / "b").write_text("new")
    assert contents(tmp_path) == {tmp_path / "a": b"old"}


def test_a_killed_writers_draft_is_cleared_and_a_live_one_is_not(tmp_path):
    script = """
import os, pathlib, sys
from tfkiln.files import staged
with staged(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "killed"], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    with staged(tmp_path / "slow") as slow:
        slow.write_text("whole")
        with staged(tmp_path / "quick") as quick:
            quick.write_text("whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["quick", "slow"]
