"""Libraries from `--to c`, called from C, C++ and Python."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support.harness import assert_close, integers, normal
from support.toolchains import IS_X86, TOOLCHAINS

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


def tagger_scores():
    tagger = Tagger()
    return tagger.tag(TOKENS)["scores"]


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
    model.convert(folder / "counter", to="c", static_memory=True, bounds=COUNTER_BOUNDS, cpu="native")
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
    functions = ("create", "destroy", "reset", "error", "stop_when", "workers", "use_workers", "cpu", "run_add")
    assert defined == {f"counter_{name}" for name in (*functions, "run_read")} | {"kiln_workers_1"}
    assert "kiln" not in run("nm", "-D", "tagger/libtagger.so", folder=folder)


def level_and_sum(folder, library, *emulator):
    """What a program that links `library`, a build of tagger, says."""
    sources = [Path(__file__).parent / "print_level.c", library]
    run("cc", f"-I{folder}", *sources, "-o", "level", "-pthread", "-lm", folder=library.parent)
    level, total = run(*emulator, "./level", folder=library.parent).split()
    return level, float(total)


@pytest.mark.skipif(not IS_X86, reason="needs an x86-64 compiler")
@pytest.mark.parametrize(
    ("processor", "level"),
    [("qemu64", "baseline"), ("SandyBridge", "baseline"), ("Haswell,-xsave", "baseline"), ("Haswell", "x86-64-v3")],
)
def test_a_library_runs_its_best_code_on_an_older_processor(folder, processor, level):
    said = level_and_sum(folder, folder / "tagger" / "libtagger.a", "qemu-x86_64", "-cpu", processor)
    assert said == (level, pytest.approx(np.sum(tagger_scores()), abs=1e-4))


@pytest.mark.skipif(not IS_X86, reason="needs an x86-64 compiler")
def test_make_and_cmake_build_every_level_or_the_one_that_is_named(folder, tmp_path):
    copy = Path(shutil.copytree(folder / "counter", tmp_path / "a folder"))
    run("make", "clean", "all", "CFLAGS=-O0 -ffast-math", "ARCH=", folder=copy)
    run("cmake", "-S", copy, "-B", "build", "-DCOUNTER_ARCH=", "-DCMAKE_C_FLAGS=-ffast-math", folder=tmp_path)
    run("cmake", "--build", "build", folder=tmp_path)
    for built, example in ((copy, "example"), (tmp_path / "build", "counter_example")):
        assert "counter_routines_x86_64_v4" in run("nm", example, folder=built)
        assert run("qemu-x86_64", "-cpu", "qemu64", example, folder=built).splitlines() == [
            "trail: [0, 3]",
            "total: [3]",
        ]
    run("make", "clean", "all", "CFLAGS=-O0", "ARCH=-march=x86-64", folder=copy)
    assert "counter_routines" not in run("nm", "example", folder=copy)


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
    saved_function(function, tmp_path / "saved", tf.TensorSpec([2], name="new")).convert(out, to="c", cpu="native")
    run("c++", "-Wall", "-Wextra", "-pedantic", "-Werror", "-fsyntax-only", "-x", "c++", "odd_name.h", folder=out)
    library = Library(out)
    assert {name: y[0] for name, y in library(new=[1, 2]).items()} == {name: 1 + at for at, name in enumerate(names)}
    with pytest.raises(tfkiln.Error, match="%s%n"):
        library(new=[-1, 2])


def test_random_numbers_differ_between_calls_and_repeat_after_a_reset(tmp_path):
    saved_function(lambda: {"y": tf.random.uniform([8])}, tmp_path / "saved").convert(
        tmp_path / "dice", to="c", cpu="native"
    )
    library = Library(tmp_path / "dice")
    first, second = library()["y"], library()["y"]
    library.reset()
    assert not np.array_equal(first, second) and np.array_equal(first, library()["y"])


def test_an_input_of_any_rank_becomes_a_vector(tmp_path):
    model = saved_function(lambda x: {"y": x * 2}, tmp_path / "saved", tf.TensorSpec(None, name="x"))
    model.convert(tmp_path / "twice", to="c", cpu="native")
    assert Library(tmp_path / "twice")(x=[1, 2, 3])["y"].tolist() == [2, 4, 6]


def test_the_header_says_what_int8_levels_stand_for(tmp_path):
    weights, x = normal(3, 4), normal(50, 3)
    model = saved_function(lambda x: {"y": x @ weights}, tmp_path / "saved", tf.TensorSpec([None, 3], name="x"))
    model.convert(tmp_path / "net", to="c", cpu="native", quantize="int8", calibration=[{"x": x}], io_type="int8")
    defined = re.findall(r"#define NET_SERVING_DEFAULT_(\w+) \(?([^f)]+)", (tmp_path / "net" / "net.h").read_text())
    number = {name: float(text) for name, text in defined}
    levels = np.clip(np.rint(x / number["INPUTS_X_SCALE"]) + number["INPUTS_X_ZERO_POINT"], -128, 127)
    y = number["OUTPUTS_Y_SCALE"] * (Library(tmp_path / "net")(x=levels)["y"] - number["OUTPUTS_Y_ZERO_POINT"])
    np.testing.assert_allclose(y, x @ weights, atol=0.03 * np.abs(x @ weights).max())


def test_all_blockers_come_at_once(tmp_path):
    def function(text, x):
        return {"plain": tf.io.decode_compressed(text), "packed": tf.io.serialize_tensor(x)}

    model = saved_function(
        function, tmp_path / "saved", tf.TensorSpec([], tf.string, "text"), tf.TensorSpec([], name="x")
    )
    with pytest.raises(tfkiln.Error, match=r"(?s)(only Python runs this (DecodeCompressed|SerializeTensor).*){2}"):
        model.convert(tmp_path / "library", to="c")
    assert not (tmp_path / "library").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_memory": True}, "--bound x_0=N"),
        ({"static_memory": True, "bounds": {"x_0": 4}}, "--bound steps=N"),
        ({"static_memory": True, "bounds": {"x_0": 4, "step": 8}}, "Did you mean 'steps'"),
        ({"triple": "x86_64-linux; true"}, "not a target triple"),
        ({"cpu": "x86-64-v9"}, "no CPU level"),
        ({"cpu": "native", "triple": "aarch64-linux-gnu"}, "Name a level"),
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


def test_a_loaded_library_does_not_follow_its_files(folder, tmp_path):
    copy = Path(shutil.copytree(folder / "tagger", tmp_path / "tagger"))
    library = Library(copy)
    (copy / "libtagger.so").write_bytes(b"")
    assert_close(library(tokens=TOKENS)["scores"], tagger_scores())
    with pytest.raises(tfkiln.Error, match="make -C"):
        Library(copy)


def test_too_many_weights_are_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tfkiln.backends.native.export.writer._MOST_WEIGHT_BYTES", 100)
    with pytest.raises(tfkiln.Error, match="at most 2 GB"):
        tfkiln.load(folder / "saved_tagger").convert(tmp_path / "library", to="c")


@pytest.fixture
def write_sources(folder, monkeypatch):
    """Without a compiler, which is quick."""
    monkeypatch.setenv("CC", "no-such-compiler")
    return lambda path, **options: tfkiln.load(folder / "saved_tagger").convert(path, to="c", **options)


def contents_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["Makefile", "app.c", "app.h", "library.json", "libapp.a", "kiln/threads.c"])
def test_a_users_file_is_refused_by_name_and_nothing_is_written(write_sources, tmp_path, name):
    (tmp_path / "app" / name).parent.mkdir(parents=True)
    (tmp_path / "app" / name).write_text('{"name": "mine"}')
    with pytest.raises(tfkiln.Error, match=f"app/{name}"):
        write_sources(tmp_path / "app")
    assert contents_of(tmp_path / "app") == {Path(name): b'{"name": "mine"}'}


def test_a_library_replaces_an_earlier_one_unless_it_was_edited(folder, write_sources, tmp_path):
    out = Path(shutil.copytree(folder / "counter", tmp_path / "counter"))
    (out / "main.c").write_text("mine")
    write_sources(out)
    assert "tokens" in (out / "counter.h").read_text() and (out / "main.c").read_text() == "mine"
    assert not (out / "libcounter.so").exists()
    write_sources(out, name="other")
    write_sources(out)
    with (out / "example.c").open("a") as example:
        example.write("/* mine */")
    before = contents_of(out)
    with pytest.raises(tfkiln.Error, match=r"example\.c"):
        write_sources(out)
    assert contents_of(out) == before


@pytest.fixture
def released(tmp_path):
    """The folder that tfkiln 0.1 wrote for y = tanh(x), with x of shape [?, 2]."""
    shutil.unpack_archive(Path(__file__).parent / "version_1.tar.xz", tmp_path, filter="data")
    return tmp_path / "net"


def test_a_library_of_the_first_release_loads(released):
    run("make", "libnet.so", folder=released)
    assert_close(Library(released)(x=ROWS.T)["y"], np.tanh(ROWS.T))


def test_a_folder_of_the_first_release_is_replaced_unless_it_was_edited(released, write_sources):
    makefile = (released / "Makefile").read_text()
    (released / "Makefile").write_text(makefile.replace("-O2", "-O3"))
    with pytest.raises(tfkiln.Error, match=r"edited: \S*Makefile\."):
        write_sources(released)
    (released / "Makefile").write_text(makefile)
    write_sources(released)
    assert "tokens" in (released / "net.h").read_text()


def test_signatures_share_their_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    weights, spec = normal(64, 64), tf.TensorSpec([8, 64], name="x")
    functions = {key: tf.function(lambda x, f=f: f(x @ weights), [spec]) for key, f in (("a", tf.sin), ("b", tf.cos))}
    saved(tf.Module(), tmp_path / "saved", **functions).convert(tmp_path / "net", to="c")
    assert (tmp_path / "net" / "net.weights").stat().st_size < 1.5 * weights.nbytes
