"""A full disk, Ctrl-C and absurd files end the command with one short message, and leave an old output as it was."""

import subprocess
import sys

import pytest
from support.paths import ROOT

MODEL = ROOT / "examples" / "waves" / "model"
TARGETS = ["tflite", "c", "stablehlo", "savedmodel", "graphdef", "mlir"]
PRESS_CTRL_C_WHILE_WRITING = """
def press(event, arguments):
    if event == "open" and "draft" in str(arguments[0]) and "w" in str(arguments[1]):
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press)
"""


def limits(**amounts):
    return "\n".join(f"resource.setrlimit(resource.RLIMIT_{name}, ({n}, {n}))" for name, n in amounts.items())


def fails_briefly(words, setup):
    script = f"import resource, signal, sys\nfrom tfkiln.cli import main\n{setup}\nmain()"
    command = [sys.executable, "-B", "-c", script, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert 0 < len(done.stderr) < 500
    return done.stderr


@pytest.fixture(params=TARGETS)
def converting(request, tmp_path):
    out = tmp_path / "out"
    old = out / "old" if request.param in ("c", "savedmodel") else out
    old.parent.mkdir(exist_ok=True)
    old.write_text("old")
    yield ["convert", MODEL, "--signature", "serving_default", "--to", request.param, "-o", out]
    assert {*tmp_path.rglob("*")} == {out, old}
    assert old.read_text() == "old"


def test_a_full_disk(converting):
    assert "Free some space" in fails_briefly(converting, limits(FSIZE=1000))


def test_ctrl_c(converting):
    assert "interrupted" in fails_briefly(converting, PRESS_CTRL_C_WHILE_WRITING)


def constant(size):
    tensor = f"tensor {{ dtype: DT_FLOAT tensor_shape {{ dim {{ size: {size} }} }} float_val: [1, 2] }}"
    return f"""node {{ name: "c" op: "Const" attr {{ key: "value" value {{ {tensor} }} }}
        attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
        node {{ name: "y" op: "Neg" input: "c" attr {{ key: "T" value {{ type: DT_FLOAT }} }} }}"""


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("terabytes.pbtxt", constant(4 * 10**12), "a tensor claims"),
        ("gigabytes.pbtxt", constant(10**10), "damaged"),
        ("deep.pbtxt", "node { " + 'attr { key: "f" value { func { ' * 100_000, "damaged"),
        ("deep.mlir", '"a.b"() ({' * 100_000, "deep"),
    ],
    ids=lambda value: value[:12],
)
def test_an_absurd_file_is_refused_within_a_cap_on_memory_and_time(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    words = ["convert", tmp_path / name, "-o", tmp_path / "out.tflite"]
    assert message in fails_briefly(words, limits(DATA=1 << 30, CPU=30))
