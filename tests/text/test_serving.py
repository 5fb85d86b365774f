"""Whole text models: their tables, the forms that strings are fed in, and the C library."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

import tfkiln
from tfkiln.backends.native import sources

WORDS = ["kiln", "töpfer", "", "a rather long key, of several words", "nul\0inside"]
LINES = ["Kiln", "clay", "", "töpfer", "NUL\0inside", "A rather long key, of several words"]
IDS = [0, -1, 2, 1, 4, 3]


class Vocabulary(tf.Module):
    """Tables in both directions. One key is given twice, which TensorFlow allows."""

    def __init__(self):
        def table(keys, values, default):
            return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)

        self.ids = table([*WORDS, "kiln"], [0, 1, 2, 3, 4, 0], -1)
        self.words = table(tf.constant([40, 0, 10], tf.int64), ["last", "first", "second"], "?")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "text")])
    def serve(self, text):
        ids = self.ids.lookup(tf.strings.lower(text))
        return {"ids": ids, "echo": text + ":" + self.words.lookup(tf.cast(ids, tf.int64) * 10)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, vocabulary = tmp_path_factory.mktemp("vocabulary"), Vocabulary()
    tf.saved_model.save(vocabulary, folder, vocabulary.serve)
    return tfkiln.load(folder)


@pytest.fixture(scope="module")
def library(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "words"
    model.convert(folder, to="c", cpu="native")
    return folder


@pytest.fixture(scope="module", params=["native", "reference", "c"])
def run(request, model):
    if request.param == "c":
        return tfkiln.load_library(request.getfixturevalue("library"))
    return model.compile(request.param)


ENCODED = [line.encode() for line in LINES]
FORMS = {
    "str": LINES,
    "bytes": ENCODED,
    "mixed objects": np.array([*LINES[:3], np.bytes_(ENCODED[3]), np.str_(LINES[4]), ENCODED[5]], object),
    "S": np.array(ENCODED),
    "strided S": np.repeat(ENCODED, 2)[::2],
    "U": np.array(LINES),
    "StringDType": np.array(LINES, np.dtypes.StringDType()),
    "sliced Arrow": pa.array(["before", *LINES])[1:],
    "chunked Arrow": pa.chunked_array([ENCODED[:2], ENCODED[2:]], pa.large_binary()),
    "pandas on Arrow": pd.Series(LINES, dtype="string[pyarrow]"),
    "pandas objects": pd.Series(LINES, dtype=object),
}


@pytest.mark.parametrize("form", FORMS)
def test_strings_in_every_form(run, form):
    names = [b"first", b"?", b"?", b"second", b"last", b"?"]
    for _ in range(2):  # A second call skips the checks of the first.
        results = run(text=FORMS[form])
        assert results["ids"].tolist() == IDS
        assert results["echo"].tolist() == [line + b":" + name for line, name in zip(ENCODED, names, strict=True)]


def test_what_is_not_strings_is_refused(run):
    assert run(text=[])["echo"].shape == (0,)
    run(text=np.array(["a", "b"], object))
    for wrong in (np.array(["a", None], object), [1.5], ["\ud800"], pa.array(["a", None])):
        with pytest.raises(tfkiln.Error, match="strings"):
            run(text=wrong)


def test_calls_that_overlap_keep_their_own_strings(model):
    run, batches = model.compile("native"), [[f"{call} {row}" for row in range(500)] for call in range(40)]
    assert not run.host_ops
    with ThreadPoolExecutor(4) as pool:
        for batch, results in zip(batches, pool.map(run, batches), strict=True):
            assert results["echo"].tolist() == [f"{line}:?".encode() for line in batch]


CALLER = r"""
#include <stdio.h>
#include "words.h"

int main(void) {
    words_model *model;
    words_string text[] = {{"KILN and more", 4}, {NULL, 0}};
    words_serving_default_inputs inputs = {.text = {text, {2}}};
    words_serving_default_outputs outputs;
    if (words_create(NULL, &model) || words_run_serving_default(model, &inputs, &outputs)) return 1;
    for (int i = 0; i < 2; i++)
        printf("%d %.*s\n", outputs.ids.data[i], (int)outputs.echo.data[i].size, outputs.echo.data[i].data);
    text[1].size = 3;
    if (words_run_serving_default(model, &inputs, &outputs) == WORDS_BAD_ARGUMENT) puts(words_error(model));
    words_destroy(model);
}
"""


def test_a_c_program_passes_strings(library, tmp_path):
    (tmp_path / "main.c").write_text(CALLER)
    build = ["cc", "-Wall", "-Werror", f"-I{library}", "main.c", library / "libwords.a", "-pthread", "-lm"]
    subprocess.run(build, cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["0 KILN:first", "2 :?", "a string has a negative size or NULL data"]


def test_static_memory_needs_a_bound_on_the_bytes(model, tmp_path):
    options = {"to": "c", "cpu": "native", "static_memory": True}
    with pytest.raises(tfkiln.Error, match="--bound text_bytes=N"):
        model.convert(tmp_path / "fixed", bounds={"text_0": 8}, **options)
    model.convert(tmp_path / "fixed", bounds={"text_0": 8, "text_bytes": 1024}, **options)
    run = tfkiln.load_library(tmp_path / "fixed")
    with pytest.raises(tfkiln.Error, match="no memory"):
        run(text=["x" * 2000])
    assert run(text=LINES)["ids"].tolist() == IDS


def test_the_text_kernels_can_share_a_translation_unit_with_all_the_others(tmp_path):
    names = [
        name for name in sources.shipped_files() if name.endswith(".c") and name not in ("bridge.c", "text_python.c")
    ]
    includes = "".join(f'#include "{name}"\n' for name in names)
    (tmp_path / "all.c").write_text(f"#define _GNU_SOURCE\n#define KILN_PRIVATE\n#define KILN_MOST_AXES 1\n{includes}")
    folders = [f"-I{folder}" for folder in sources.FOLDERS]
    subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Werror", "-Wno-psabi", *folders, tmp_path / "all.c"], check=True)
