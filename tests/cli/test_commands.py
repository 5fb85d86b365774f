"""The commands, as a user runs them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from support.graph_files import save
from support.paths import ROOT

from tfkiln.cli import main

MODEL = ROOT / "examples" / "waves" / "model"
HOSTILE = "</text><script>alert(1)</script>\\033[2J"
GRAPH = """
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
       attr { key: "shape" value { shape { dim { size: -1 } } } } }
node { name: "%s" op: "%s" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
"""


@pytest.fixture
def tfkiln(monkeypatch, capsys):
    """Gives the exit status, or the error message, and what was printed."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tfkiln", *map(str, words)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def graph(tmp_path):
    def write(name="y", op="Tanh"):
        (tmp_path / "graph.pbtxt").write_text(GRAPH % (name, op))
        return tmp_path / "graph.pbtxt"

    return write


def test_inspect_shows_symbolic_shapes(tfkiln):
    status, text = tfkiln("inspect", MODEL, "--shape", "wave=batch,time,1", "--signature", "serving_default")
    assert status == 0
    assert "float32[batch, time, 1]" in text
    assert "float32[batch, 3]" in text
    report = json.loads(tfkiln("inspect", MODEL, "--json")[1])
    assert report["ops"]["While"] == 1
    assert not any(variable["mutable"] for variable in report["variables"])


def test_run_saves_outputs_under_their_names(tfkiln, graph, tmp_path):
    np.save(tmp_path / "x.npy", [0.0, 1.0])
    status, _ = tfkiln(
        "run", graph(), "--backend", "reference", "--feed", f"x:0={tmp_path}/x.npy", "-o", tmp_path / "y.npz"
    )
    assert status == 0
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y:0"], np.tanh([0, 1]), rtol=1e-6)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inspect", "no such model"], "no such model"),
        (["inspect", MODEL, "--signature", "serving_defualt"], "Did you mean 'serving_default'?"),
        (["inspect", MODEL, "--shape", "wave=1,2,3"], "Only open sizes can be set"),
        (["run", MODEL, "--backend", "refrence"], "Did you mean 'reference'?"),
        (["run", MODEL, "--backend", "reference"], "'wave' must be fed"),
        (["run", MODEL, "--feed", "absent.npz"], "cannot read absent.npz"),
        (["convert", MODEL, "-o", "model.unknown"], "Add --to"),
        (["convert", MODEL, "-o", "model.mlir", "--fuse-lstm"], "--fuse-lstm"),
    ],
)
def test_a_mistake_gets_a_short_message(tfkiln, words, message):
    error, _ = tfkiln(*words)
    assert message in error
    assert len(error) < 400


def test_an_unknown_op_exits_with_1_and_no_traceback(graph):
    done = subprocess.run([sys.executable, "-m", "tfkiln", "run", graph(op="Tahn")], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Tahn is not a TensorFlow op" in done.stderr
    assert "Traceback" not in done.stderr


def test_names_stay_text_on_the_terminal_and_in_html(tfkiln, graph, tmp_path):
    status, text = tfkiln("inspect", graph(HOSTILE, "Tahn"), "--html", tmp_path / "page.html")
    assert status == 1
    assert "\x1b" not in text
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize("name", ["model.tflite", "model.mlir", "model.stablehlo"])
def test_verify_accepts_a_faithful_export(tfkiln, tmp_path, name):
    assert tfkiln("convert", MODEL, "-o", tmp_path / name)[0] == 0
    status, text = tfkiln("verify", MODEL, tmp_path / name)
    assert status == 0
    assert "agrees with the model" in text


def test_verify_rejects_the_export_of_another_model(tfkiln, graph, tmp_path):
    tfkiln("convert", graph(op="Sigmoid"), "-o", tmp_path / "other.mlir")
    status, text = tfkiln("verify", graph(), tmp_path / "other.mlir")
    assert status == 1
    assert "DIFFERS" in text


def test_bench_reports_each_back_end(tfkiln):
    report = json.loads(
        tfkiln("bench", MODEL, "--backend", "reference", "--backend", "native", "--seconds", 0, "--json")[1]
    )
    assert list(report["backends"]) == ["reference", "native"]
    assert any("lstm" in layer and seconds > 0 for layer, seconds in report["layers"].items())
    recurrent = [row for layer, row in report["work"].items() if "lstm" in layer]
    assert any(row["operations"] > 0 and row["bytes"] > 0 and row["share"] > 0 for row in recurrent)


def test_opt_takes_single_dash_flags(tfkiln, tmp_path):
    source = 'func.func @f(%x: tensor<f32>) -> tensor<f32> {\n%y = "tf.Neg"(%x) : (tensor<f32>) -> tensor<f32>\n'
    (tmp_path / "f.mlir").write_text(source + "func.return %x : tensor<f32>\n}")
    assert tfkiln("opt", tmp_path / "f.mlir", "-canonicalize", "-o", tmp_path / "g.mlir")[0] == 0
    assert "tf.Neg" not in (tmp_path / "g.mlir").read_text()


def test_the_shell_completes_commands(tfkiln, monkeypatch):
    for name, value in {"_TFKILN_COMPLETE": "complete_bash", "COMP_WORDS": "tfkiln con", "COMP_CWORD": "1"}.items():
        monkeypatch.setenv(name, value)
    assert tfkiln()[1].split() == ["convert"]


def test_help_imports_nothing_heavy():
    script = "import sys, tfkiln.cli.commands; print(sorted({'numpy', 'google', 'rich'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip() == "[]"


def test_a_string_that_a_file_would_cut_short_is_refused(tfkiln, tmp_path):
    node = r"""node { name: "y" op: "Const" attr { key: "dtype" value { type: DT_STRING } }
        attr { key: "value" value { tensor { dtype: DT_STRING tensor_shape {} string_val: "a\000" } } } }"""
    (tmp_path / "graph.pbtxt").write_text(node)
    message, _ = tfkiln("run", tmp_path / "graph.pbtxt", "--output", "y:0", "-o", tmp_path / "out.npz")
    assert "ends in a zero byte" in message
    assert not (tmp_path / "out.npz").exists()


def test_verify_refuses_a_feed_that_no_signature_takes(tfkiln, tmp_path):
    model, function = tmp_path / "model", tf.function(lambda x: x + 1).get_concrete_function(tf.TensorSpec([2]))
    tf.saved_model.save(tf.Module(), model, {"first": function, "second": function})
    np.savez(tmp_path / "feed.npz", y=np.zeros(2))
    tfkiln("convert", model, "-o", tmp_path / "m.tflite")
    message, _ = tfkiln("verify", model, tmp_path / "m.tflite", "--feed", tmp_path / "feed.npz")
    assert "no signature takes ['y']" in message


def test_inspect_gives_each_layers_shape_parameters_and_arithmetic(tfkiln, tmp_path):
    def dense(x):
        with tf.name_scope("dense"):
            return x @ tf.constant(np.arange(12.0).reshape(3, 4), tf.float32) + [1.0, 2.0, 3.0, 4.0]

    model = save(tmp_path / "model", dense, [None, 3])
    _, text = tfkiln("inspect", model, "--json", "--bound", "x_0=5", "--html", tmp_path / "page.html")
    (layer,) = json.loads(text)["signatures"]["serving_default"]["layers"]
    assert (layer["result"]["shape"], layer["parameters"], layer["operations"]) == (["x_0", 4], 16, 5 * (24 + 4))
    assert "float32[x_0, 4] · 16 parameters · 140 operations" in (tmp_path / "page.html").read_text()


def test_a_blocker_that_fixed_shapes_remove_says_so(tfkiln, tmp_path):
    words = (
        "convert",
        save(tmp_path / "model", tf.tanh, [None, 3]),
        "--to",
        "c",
        "--static-memory",
        "-o",
        tmp_path / "c",
    )
    assert "Fixed input shapes remove this, as with --shape x=1,3." in tfkiln(*words)[0]
    assert tfkiln(*words, "--shape", "x=1,3")[0] == 0
    words = "convert", save(tmp_path / "text", tf.strings.lower, [None], tf.string), "-o", tmp_path / "text.tflite"
    assert "Fixed input shapes" not in tfkiln(*words)[0]


def test_run_and_bench_take_a_built_library(tfkiln, tmp_path):
    tfkiln("convert", save(tmp_path / "model", lambda x: x * 2, [None]), "--to", "c", "-o", tmp_path / "twice")
    assert json.loads(tfkiln("run", tmp_path / "twice", "--feed", "x=[1, 2]", "--json")[1]) == {"y": [2, 4]}
    assert json.loads(tfkiln("bench", tmp_path / "twice", "--seconds", 0, "--json")[1])["backends"]["c"]["latency"] > 0
