"""Libraries from `--to c`, called from C, C++ and Python."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.harness import assert_close, integers, normal
from support.toolchains import TOOLCHAINS

import tfkiln
from tfkiln.runtime.library import Library

TOKENS, ROWS = integers(20, 2, 5), normal(2, 3)
COUNTER_BOUNDS = {"x_0": 4, "steps": 8}


class Tagger(tf.Module):
    """An embedding and a bidirectional RNN."""

    def __init__(self):
        self.table = tf.Variable(normal(20, 12))
        self.cells = [tf.Variable(normal(12, 12, seed=seed) / 3) for seed in range(2)]

    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32, "tokens")])
    def tag(self, tokens):
        x = tf.gather(self.table, tf.transpose(tokens))
        forwards, backwards = (
            tf.scan(lambda h, row, cell=cell: tf.tanh(row + h @ cell), x, tf.zeros_like(x[0]), reverse=bool(turned))
            for turned, cell in enumerate(self.cells)
        )
        return {"scores": tf.concat([forwards, backwards], -1)}


class Counter(tf.Module):
    """State, two signatures, and a list that grows."""

    def __init__(self):
        self.total = tf.Variable([1.0, 2.0, 3.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x"), tf.TensorSpec([], tf.int32, "steps")])
    def add(self, x, steps):
        trail = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[3])
        for i in tf.range(steps):
            trail = trail.write(i, self.total.assign_add(tf.reduce_sum(x, 0) / 8))
        return {"trail": trail.stack()}

    @tf.function(input_signature=[])
    def read(self):
        return {"total": self.total.read_value()}


def saved(module, folder, **signatures):
    tf.saved_model.save(module, str(folder), signatures)
    return tfkiln.load(folder)


def saved_function(function, folder, *specs):
    return saved(
        tf.Module(), folder, serving_default=tf.function(function, autograph=False).get_concrete_function(*specs)
    )


def run(*command, folder):
    if not shutil.which(command[0]) and "/" not in command[0]:
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Both libraries, their SavedModels, and TensorFlow's answers as C arrays."""
    folder, tagger, counter = tmp_path_factory.mktemp("libraries"), Tagger(), Counter()
    saved(tagger, folder / "saved_tagger", serving_default=tagger.tag).convert(folder / "tagger", to="c")
    model = saved(counter, folder / "saved_counter", add=counter.add, read=counter.read)
    model.convert(folder / "counter", to="c", static_memory=True, bounds=COUNTER_BOUNDS)
    counter.add(ROWS, 8)
    answers = {"tokens": TOKENS, "rows": ROWS, **tagger.tag(TOKENS), **counter.add(ROWS, 8), **counter.read()}
    with (folder / "answers.h").open("w") as header:
        header.write("#include <stdint.h>\n")
        for name, array in answers.items():
            type, numbers = "int32_t" if name == "tokens" else "float", np.ravel(array).tolist()
            header.write(f"static const {type} {name}[] = {{{', '.join(map(str, numbers))}}};\n")
    return folder


@pytest.mark.parametrize("toolchain", ["host", "sanitized", "neon", pytest.param("clang", marks=pytest.mark.slow)])
def test_two_models_in_one_program(folder, toolchain):
    built = toolchain == "host"
    models = [f"{name}/lib{name}.a" if built else f"{name}/{name}.c" for name in ("tagger", "counter")]
    TOOLCHAINS[toolchain].run(
        folder, ["-I.", "-Wa,-Itagger,-Icounter", Path(__file__).parent / "two_models.c", *models]
    )


def test_python_calls_every_signature(folder):
    library, counter = Library(folder / "counter"), Counter()
    for steps in (3, 0, 8):
        assert_close(library.signatures["add"](x=ROWS, steps=steps)["trail"], counter.add(ROWS, steps)["trail"])
    assert_close(library.signatures["read"]()["total"], counter.total)
    library.reset()
    assert library.signatures["read"]()["total"].tolist() == [1, 2, 3]
    with pytest.raises(tfkiln.Error, match="no default signature"):
        library(x=ROWS, steps=1)


def test_python_hears_of_failed_checks(folder):
    library, tagger = Library(folder / "tagger"), Tagger()
    with pytest.raises(tfkiln.Error, match="Gather"):
        library(tokens=[[20]])
    assert_close(library(tokens=TOKENS)["scores"], tagger.tag(TOKENS)["scores"])


def test_a_static_library_never_allocates_and_exports_only_its_own_names(folder):
    symbols = run("nm", "-g", "counter/libcounter.a", folder=folder).splitlines()
    assert not [line for line in symbols if line.endswith(("alloc", "memalign", "free", "mmap"))]
    defined = {line.split()[-1] for line in symbols if len(line.split()) == 3}
    assert defined == {f"counter_{name}" for name in ("create", "destroy", "reset", "error", "run_add", "run_read")}
    assert not [line for line in run("nm", "counter/libcounter.a", folder=folder).splitlines() if " b " in line.lower()]


def test_make_and_cmake_build_the_example(folder, tmp_path):
    shutil.copytree(folder / "counter", tmp_path / "a folder")
    run("make", "clean", "all", "CFLAGS=-O0", folder=tmp_path / "a folder")
    run("cmake", "-S", "a folder", "-B", "build", folder=tmp_path)
    run("cmake", "--build", "build", folder=tmp_path)
    for example in ("a folder/example", "build/counter_example"):
        assert run(example, folder=tmp_path).splitlines() == ["trail: [0, 3]", "total: [3]"]


@pytest.mark.slow
def test_a_triple_cross_compiles(folder, tmp_path):
    pytest.importorskip("ziglang")
    for name, options in (("tagger", {}), ("counter", {"static_memory": True, "bounds": COUNTER_BOUNDS})):
        tfkiln.load(folder / f"saved_{name}").convert(tmp_path / name, to="c", triple="aarch64-linux-gnu", **options)
    program = Path(__file__).parent / "two_models.c"
    TOOLCHAINS["neon"].run(tmp_path, ["-I.", f"-I{folder}", program, "tagger/libtagger.a", "counter/libcounter.a"])


def test_names_from_a_model_stay_text(tmp_path):
    names = ['*/ int x; "\\\n??/', "class", "Class", "9", "$(shell false)", "{}", "é"]

    def function(x):
        with tf.control_dependencies([tf.Assert(x[0] > 0, [names[0] + "%s%n"])]):
            return {name: x + at for at, name in enumerate(names)}

    out = tmp_path / "$(odd) name;"
    saved_function(function, tmp_path / "saved", tf.TensorSpec([2], name="new")).convert(out, to="c")
    run("c++", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", "-x", "c++", "odd_name.h", folder=out)
    library = Library(out)
    assert {name: y[0] for name, y in library(new=[1, 2]).items()} == {name: 1 + at for at, name in enumerate(names)}
    with pytest.raises(tfkiln.Error, match="%s%n"):
        library(new=[-1, 2])


def test_random_numbers_differ_between_calls_and_repeat_after_a_reset(tmp_path):
    saved_function(lambda: {"y": tf.random.uniform([8])}, tmp_path / "saved").convert(tmp_path / "dice", to="c")
    library = Library(tmp_path / "dice")
    first, second = library()["y"], library()["y"]
    library.reset()
    assert not np.array_equal(first, second) and np.array_equal(first, library()["y"])


def test_an_input_of_any_rank_becomes_a_vector(tmp_path):
    model = saved_function(lambda x: {"y": x * 2}, tmp_path / "saved", tf.TensorSpec(None, name="x"))
    model.convert(tmp_path / "twice", to="c")
    assert Library(tmp_path / "twice")(x=[1, 2, 3])["y"].tolist() == [2, 4, 6]


def test_the_header_says_what_int8_levels_stand_for(tmp_path):
    weights, x = normal(3, 4), normal(50, 3)
    model = saved_function(lambda x: {"y": x @ weights}, tmp_path / "saved", tf.TensorSpec([None, 3], name="x"))
    model.convert(tmp_path / "net", to="c", quantize="int8", calibration=[{"x": x}], io_type="int8")
    defined = re.findall(r"#define NET_SERVING_DEFAULT_(\w+) \(?([^f)]+)", (tmp_path / "net" / "net.h").read_text())
    number = {name: float(text) for name, text in defined}
    levels = np.clip(np.rint(x / number["INPUTS_X_SCALE"]) + number["INPUTS_X_ZERO_POINT"], -128, 127)
    y = number["OUTPUTS_Y_SCALE"] * (Library(tmp_path / "net")(x=levels)["y"] - number["OUTPUTS_Y_ZERO_POINT"])
    np.testing.assert_allclose(y, x @ weights, atol=0.03 * np.abs(x @ weights).max())


def test_all_blockers_come_at_once(tmp_path):
    def function(text, x):
        return {"same": tf.identity(text), "y": x + 1}

    model = saved_function(
        function, tmp_path / "saved", tf.TensorSpec([], tf.string, "text"), tf.TensorSpec([], name="x")
    )
    with pytest.raises(tfkiln.Error, match=r"(?s)text: the C target has no string.*same: the C target has no string"):
        model.convert(tmp_path / "library", to="c")
    assert not (tmp_path / "library").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_memory": True}, "--bound x_0=N"),
        ({"static_memory": True, "bounds": {"x_0": 4}}, "--bound steps=N"),
        ({"static_memory": True, "bounds": {"x_0": 4, "step": 8}}, "Did you mean 'steps'"),
        ({"triple": "x86_64-linux; true"}, "not a target triple"),
        ({"name": "two words"}, "two_words"),
    ],
)
def test_refusals_say_what_to_do(folder, tmp_path, options, message):
    with pytest.raises(tfkiln.Error, match=message):
        tfkiln.load(folder / "saved_counter").convert(tmp_path / "library", to="c", **options)


def test_a_folder_without_a_library_is_refused(folder, tmp_path):
    with pytest.raises(tfkiln.Error, match="convert --to c"):
        Library(tmp_path)
    shutil.copy(folder / "counter" / "library.json", tmp_path)
    with pytest.raises(tfkiln.Error, match="make -C"):
        Library(tmp_path)
