"""Finding a C compiler, and the cache of what it built."""

import ctypes
import os
import shutil

import pytest

import tfkiln
from tfkiln.backends.native import loader, sources, toolchain
from tfkiln.backends.native.compilers import BuildError, Compiler
from tfkiln.backends.native.toolchain import Toolchain, find_compiler
from tfkiln.backends.table import backend_named


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TFKILN_CACHE", str(tmp_path / "cache"))
    return toolchain.CACHE.path


def library_holding(number):
    code = Toolchain().shared_library(f"int number = {number};", [])
    return loader.load_copy(lambda file: file.write(code))


def number_in(library):
    return ctypes.c_int.in_dll(library, "number").value


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_warm_cache_is_used_and_a_damaged_entry_is_built_again(cache, monkeypatch):
    first = library_holding(1)
    with monkeypatch.context() as patched:
        patched.setattr(Compiler, "run", lambda *_: pytest.fail("it was compiled again"))
        assert number_in(library_holding(1)) == 1
    for entry in cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert [number_in(first), number_in(library_holding(1))] == [1, 1]


def test_a_cache_that_cannot_be_made_only_costs_time(tmp_path):
    (tmp_path / "cache").touch()
    assert number_in(library_holding(2)) == 2


@pytest.mark.parametrize("has_memory_files", [True, False])
def test_libraries_are_never_taken_for_each_other(has_memory_files, monkeypatch):
    if not has_memory_files:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    assert list(map(number_in, [library_holding(number) for number in (3, 4, 3)])) == [3, 4, 3]


def test_no_compiler_is_an_error_with_a_remedy(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(tfkiln.Error, match="apt install gcc"):
        Toolchain()


def test_auto_passes_over_a_compiler_that_cannot_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", script(tmp_path / "cc", "echo 'fatal error: pthread.h: No such file' >&2; exit 1"))
    assert backend_named("auto").key != "native"
    with pytest.raises(BuildError, match=r"pthread\.h: No such file"):
        Toolchain()


def test_a_failed_build_shows_its_first_error():
    text = "#warning early\nint a = first;\n" + "".join(f"int b{i} = later{i};\n" for i in range(100))
    with pytest.raises(BuildError, match="first") as failure:
        Toolchain().shared_library(text, [])
    assert "early" not in str(failure.value) and "later9" not in str(failure.value)


@pytest.mark.slow
@pytest.mark.very_slow
def test_zig_stands_in_for_a_broken_system_compiler(tmp_path, monkeypatch):
    pytest.importorskip("ziglang")
    script(tmp_path / "cc", "exit 1")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("cc") and find_compiler().is_zig
    assert number_in(library_holding(5)) == 5


def test_forms_that_the_model_never_names_are_switched_off(monkeypatch):
    files = {"a.c": '#include "b.h"\nKILN_USES(KILN_INT4)', "b.h": "KILN_USES(KILN_INT8)", "c.c": "KILN_USES(KILN_C)"}
    monkeypatch.setattr(sources, "shipped_files", lambda: files)
    assert sources.unused_forms(["a.c"], ".format = KILN_INT4,") == ["KILN_UNUSED_KILN_INT8"]
