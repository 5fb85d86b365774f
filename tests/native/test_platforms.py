"""C libraries for other systems, run where there is something to run them on."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.harness import assert_close, normal

import tfkiln
from tfkiln.backends.native.export.platforms import platform_for

HERE = Path(__file__).parent
BOARD = HERE.parent.parent / "examples/keywords/board"
ZIG = (sys.executable, "-m", "ziglang")
X = normal(2, 24, 24, 3)


def network(x):
    x = tf.nn.relu(tf.nn.conv2d(x, normal(3, 3, 3, 20) / 5, 2, "SAME"))
    x = tf.nn.depthwise_conv2d(x, normal(3, 3, 20, 1) / 3, [1] * 4, "SAME")
    rows = tf.transpose(tf.reduce_mean(x, 2), [1, 0, 2])
    state = tf.foldl(lambda state, row: tf.tanh(row + state @ (normal(20, 20) / 4)), rows)
    return {"y": tf.nn.softmax(state @ normal(20, 5))}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    function = tf.function(network, [tf.TensorSpec([None, *X.shape[1:]], name="x")], autograph=False)
    tf.saved_model.save(tf.Module(), str(folder), function.get_concrete_function())
    return tfkiln.load(folder)


@pytest.fixture
def convert(model, tmp_path):
    """Gives the library's folder, with TensorFlow's answer beside the header."""

    def write(**options):
        if "triple" in options:
            pytest.importorskip("ziglang")
        model.convert(tmp_path / "net", to="c", bounds={"x_0": 2}, **options)
        arrays = {"x": X, "y": network(X)["y"].numpy()}
        lines = [f"static const float {name}[] = {{{str(a.ravel().tolist())[1:-1]}}};\n" for name, a in arrays.items()]
        (tmp_path / "net" / "answers.h").write_text(f"#define X_SHAPE {{{str(X.shape)[1:-1]}}}\n{''.join(lines)}")
        return tmp_path / "net"

    return write


def run(*command, folder, **variables):
    if "/" not in str(command[0]) and not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("spelt", "system", "triple", "flags"),
    [
        ("aarch64-unknown-linux-gnu", "posix", "aarch64-linux-gnu", None),
        ("x86_64-w64-mingw32", "windows", "x86_64-windows-gnu", None),
        ("wasm32-unknown-wasip1", "wasm", "wasm32-wasi", "-mcpu=generic+simd128"),
        ("aarch64-linux-android", "android", "aarch64-linux-android21", None),
        ("thumbv6m-none-eabi", "freestanding", "thumb-freestanding-eabi", "-mcpu=cortex_m0plus"),
        ("thumb-freestanding-eabihf", "freestanding", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp"),
        ("riscv32-unknown-none-elf", "freestanding", "riscv32-freestanding", None),
    ],
)
def test_triples_are_taken_in_their_usual_spellings(spelt, system, triple, flags):
    platform = platform_for(spelt, None, freestanding=False)
    assert (platform.system, platform.triple, platform.cpu and platform.cpu.zig_flags) == (system, triple, flags)


def test_a_freestanding_library_asks_nothing_of_the_system(convert):
    folder = convert(freestanding=True)
    needed = set(run("nm", "-u", "--format=just-symbols", "libnet.a", folder=folder).split())
    assert needed <= {"memcpy", "memmove", "memset", "_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail"}
    assert_close(tfkiln.load_library(folder)(x=X)["y"], network(X)["y"])


@pytest.mark.slow
@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("triple", "board"), [("thumbv7em-none-eabihf", "mps2-an386"), ("thumbv6m-none-eabi", "mps2-an385")]
)
def test_a_cortex_m_gives_the_answer(convert, caplog, triple, board):
    folder, platform = convert(triple=triple), platform_for(triple, None, freestanding=True)
    flash, weights = map(int, re.search(r"flash: (\d+) bytes .* (\d+) of weights", caplog.text).groups())
    assert weights == (folder / "net.weights").stat().st_size < flash < (folder / "libnet.a").stat().st_size
    run("make", "clean", "all", f"ZIG={' '.join(ZIG)}", folder=folder)
    target = ["-target", platform.triple, platform.cpu.zig_flags, "-Os", "-I.", f"-T{BOARD / 'memory.ld'}"]
    sources = [BOARD / "start.c", HERE / "check_answer.c", "libnet.a"]
    run(*ZIG, "cc", *target, *sources, "-o", "image", folder=folder)
    emulated = ["-M", board, "-display", "none", "-nodefaults", "-semihosting", "-kernel", "image"]
    run("qemu-system-arm", *emulated, folder=folder)


@pytest.mark.slow
@pytest.mark.very_slow
def test_node_gives_the_answer(convert):
    folder = convert(triple="wasm32-wasi")
    (folder / "main.mjs").write_text(f"""
        import {{readFileSync}} from "node:fs";
        import {{load}} from "./net.mjs";
        const model = await load(readFileSync("net.wasm")), data = {X.ravel().tolist()};
        try {{ model.run({{x: {{data, shape: [2, 24, 72, 1]}}}}); }} catch (error) {{ console.log(error.message); }}
        const {{y}} = model.run({{x: {{data, shape: {list(X.shape)}}}}});
        console.log(JSON.stringify([[...y.data], y.shape]));
    """)
    for _ in ("as converted", "as made"):
        refusal, answer = run("node", "main.mjs", folder=folder).splitlines()
        assert "has shape [2, 24, 72, 1]" in refusal
        assert_close(np.reshape(*json.loads(answer)).astype(np.float32), network(X)["y"])
        run("make", "clean", "all", f"ZIG={' '.join(ZIG)}", folder=folder)


@pytest.mark.slow
@pytest.mark.very_slow
@pytest.mark.parametrize("library", ["libnet.a", "net.dll"])
def test_wine_gives_the_answer(convert, tmp_path_factory, library):
    folder = convert(triple="x86_64-windows-gnu", **({"cpu": "x86-64"} if library == "net.dll" else {}))
    program = ["-target", "x86_64-windows-gnu", "-O2", "-I.", HERE / "check_answer.c", library]
    run(*ZIG, "cc", *program, "-o", "check.exe", folder=folder)
    run("wine", "check.exe", folder=folder, WINEPREFIX=str(tmp_path_factory.getbasetemp() / "wine"), WINEDEBUG="-all")


def test_android_is_built_with_the_ndk_that_is_named(model, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("ANDROID_NDK_ROOT", raising=False)
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path / "ndk"))
    model.convert(tmp_path / "net", to="c", triple="aarch64-linux-android")
    assert "ANDROID_NDK_HOME" in caplog.text and not (tmp_path / "net" / "libnet.a").exists()
    (clang := tmp_path / "ndk/toolchains/llvm/prebuilt/linux-x86_64/bin/clang").parent.mkdir(parents=True)
    clang.write_text('#!/bin/sh\necho "error: $1" >&2; exit 1\n')
    clang.chmod(0o755)
    with pytest.raises(tfkiln.Error, match="--target=aarch64-linux-android21"):
        model.convert(tmp_path / "net", to="c", triple="aarch64-linux-android")
