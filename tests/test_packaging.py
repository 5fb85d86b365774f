"""tfkiln installs outside the checkout and does its main jobs: with no extras, and with its oldest dependencies."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from servers import Server
from support.harness import integers
from support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.very_slow]


def run(*command, folder):
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin", "HOME": str(folder)}
    )


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python", ["python3.11", "python3.13"])
def test_a_base_install_runs_and_converts(tmp_path, python, source):
    if not shutil.which(python):
        pytest.skip(f"{python} is not installed")
    uv, tfkiln = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "venv" / "bin" / "tfkiln"
    subprocess.run([*uv, "venv", "--python", shutil.which(python), tmp_path / "venv"], check=True)
    if source == "wheel":
        subprocess.run([*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*uv, "pip", "install", "--python", tmp_path / "venv", package], check=True)

    model = shutil.copytree(ROOT / "examples" / "waves" / "model", tmp_path / "model")
    assert "latency" in run(tfkiln, "bench", model, "--backend", "native", "--seconds", "0", folder=tmp_path).stdout
    assert run(tfkiln, "convert", model, "-o", "model.tflite", folder=tmp_path).returncode == 0
    assert run(tfkiln, "inspect", model, "--html", "page.html", folder=tmp_path).returncode == 0
    assert "pip install 'tfkiln[tflite]'" in run(tfkiln, "verify", model, "model.tflite", folder=tmp_path).stderr
    assert list(tmp_path.glob("venv/lib/*/site-packages/tfkiln/py.typed"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_model_runs_natively_and_is_served_with_no_compiler_on_the_path(tmp_path, source):
    uv, programs = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "venv" / "bin"
    subprocess.run([*uv, "venv", "--python", sys.executable, tmp_path / "venv"], check=True)
    if source == "wheel":
        subprocess.run([*uv, "build", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    address = next(tmp_path.glob("*.whl")).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run(
        [*uv, "pip", "install", "--python", tmp_path / "venv", f"tfkiln[cross,serve] @ {address}"], check=True
    )

    model, wave = ROOT / "examples" / "waves" / "model", [[[0.0], [0.6], [1.0], [0.6]]]
    bare = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path)}}
    script = f"import tfkiln; print(tfkiln.load({str(model)!r}).compile().backend)"
    assert subprocess.check_output([programs / "python", "-c", script], text=True, **bare) == "native\n"
    with Server(model, program=(programs / "tfkiln", "serve"), **bare) as server:
        server.wait_until(lambda: server.request("/health")[0] == 200)
        _, answer = server.request("/v1/models/default:predict", {"instances": wave})
    wanted = tf.saved_model.load(str(model)).signatures["serving_default"](wave=tf.constant(wave))["probabilities"]
    np.testing.assert_allclose(answer["predictions"], wanted, atol=1e-5)


def decoder():
    """It needs Pillow, RE2 and FarmHash."""

    def serve(image, text):
        words = tf.strings.regex_replace(text, "[aeiou]", "")
        return {
            "pixels": tf.io.decode_image(image, 3, expand_animations=False),
            "id": tf.strings.to_hash_bucket_fast(words, 97),
        }

    return tf.function(serve, input_signature=[tf.TensorSpec([], tf.string, name) for name in ("image", "text")])


def test_the_lowest_versions_of_the_dependencies_work(tmp_path):
    uv, venv = [sys.executable, "-m", "uv", "--quiet"], tmp_path / "venv"
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    install = [*uv, "pip", "install", "--python", venv, "--resolution", "lowest-direct"]
    subprocess.run([*install, "--requirements", ROOT / "pyproject.toml", "--extra", "all"], check=True)
    subprocess.run([*install, "--no-deps", ROOT], check=True)

    def succeeds(*words):
        done = run(venv / "bin" / "tfkiln", *words, folder=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for command in ([], ["inspect"], ["run"], ["convert"], ["verify"], ["bench"]):
        assert "Usage" in succeeds(*command, "--help")
    for model in (ROOT / "examples" / "waves" / name for name in ("model", "model.keras")):
        succeeds("inspect", model, "--html", "page.html")
        for export in ("model.tflite", "model.stablehlo", "model.mlir"):
            succeeds("convert", model, "-o", export)
            succeeds("verify", model, export)
    assert succeeds("bench", model, "--seconds", "0", "--json").count("latency") >= 3
    succeeds("convert", model, "-o", "narrow.tflite", "--quantize", "int4-weights")
    succeeds("verify", model, "narrow.tflite", "--tolerance", "0.3")

    serve = decoder()
    tf.saved_model.save(tf.Module(), str(tmp_path / "decoder"), signatures=serve)
    for format in ("PNG", "JPEG", "GIF", "WEBP"):
        Image.fromarray(integers(256, 9, 7, 3, dtype=np.uint8)).save(file := io.BytesIO(), format)
        # NumPy's strings drop zeros at their end.
        feed = {"image": file.getvalue() + b".", "text": b"stoneware"}
        np.savez(tmp_path / "feed.npz", **feed)
        succeeds("run", "decoder", "--backend", "reference", "--feed", "feed.npz", "-o", "out.npz")
        for name, wanted in serve(**feed).items():
            np.testing.assert_array_equal(np.load(tmp_path / "out.npz")[name], wanted)
