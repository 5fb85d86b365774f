"""Builds C for this process, and keeps what it built in a cache that processes can share.

Objects and libraries are handled as bytes, so nothing that happens to the cache can reach a build or a loaded model.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from tfkiln.backends.native.compilers import (
    HOST_FLAG,
    NO_COMPILER,
    PORTABLE_FLAGS,
    BuildError,
    Compiler,
    build_folder,
    installed_compilers,
)
from tfkiln.backends.native.sources import included_files, includes_in, shipped_files, unused_forms
from tfkiln.backends.processor import processor_identity, usable_cpus
from tfkiln.cache_folders import CacheFolder
from tfkiln.locks import forks_held_off

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

CACHE = CacheFolder("native-2", capacity=1 << 30)

_PROBE = """
#include <pthread.h>
#include <stdatomic.h>
typedef float floats __attribute__((vector_size(16)));
typedef int ints __attribute__((vector_size(16)));
ints rounded(floats x) { return __builtin_convertvector(x, ints); }
"""

_shipped_objects: dict[str, "Future[bytes]"] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shipped_objects.clear)  # The threads that would finish them stay behind.


def find_compiler() -> Compiler | None:
    """The first of the installed compilers that can build a shared library."""
    return next((compiler for compiler in installed_compilers() if _failure_of(compiler) is None), None)


def working_compiler() -> Compiler:
    """Raises with the first compiler's own words, if none works."""
    if compiler := find_compiler():
        return compiler
    raise BuildError(next(map(_failure_of, installed_compilers()), NO_COMPILER))


@cache
def _failure_of(compiler: Compiler) -> str | None:
    try:
        Toolchain(compiler).probe()
    except BuildError as error:
        return str(error)
    return None


class Toolchain:
    """Entries are named by a digest of all that went into them: the sources, the compiler, its flags and the CPU."""

    def __init__(self, compiler: Compiler | None = None) -> None:
        self._compiler = compiler or working_compiler()
        self._flags = [*PORTABLE_FLAGS, HOST_FLAG, "-pipe"]
        installed = Path(self._compiler.command[0]).stat()
        version = f"{installed.st_size} {installed.st_mtime_ns}"
        self._machine = digest(*self._compiler.command, *self._flags, version, processor_identity())
        self.identity = digest(self._machine, _shipped_digest())

    def probe(self) -> None:
        _cached(digest(self._machine, _PROBE), lambda: self._link({"probe.c": _PROBE.encode()}))

    def shared_library(self, text: str, sources: Iterable[str]) -> bytes:
        """From a generated translation unit, and the shipped files that it needs."""
        names = sorted(sources)
        return _cached(digest(self.identity, text, *names), partial(self._build_library, text, names))

    def start_compiling(self, sources: Iterable[str], then: Callable[[], object]) -> None:
        """Has other threads compile shipped files, in their plainest forms, for libraries that are yet to be built."""
        with _jobs(wait=False) as jobs:
            for name in sources:
                self._shipped_object(jobs, name, generated="")
            jobs.submit(then)

    def _build_library(self, text: str, names: Sequence[str]) -> bytes:
        files, macros = included_files(includes_in(text)) | {"model.c": text}, unused_forms(includes_in(text), text)
        with _jobs(wait=True) as jobs:
            objects = {"model.o": jobs.submit(self._compile, "model.c", files, macros)}
            objects |= {f"{name}.o": self._shipped_object(jobs, name, text) for name in names}
            return self._link({name: future.result() for name, future in objects.items()})

    def _shipped_object(self, jobs: "Executor", name: str, generated: str) -> "Future[bytes]":
        files, macros = included_files([name]), unused_forms([name], generated)
        key = digest(self._machine, name, *files.values(), *macros)
        future = _shipped_objects.get(key)
        if future is None or (future.done() and future.exception()):
            future = _shipped_objects[key] = jobs.submit(_cached, key, partial(self._compile, name, files, macros))
        return future

    def _compile(self, name: str, files: Mapping[str, str], macros: Sequence[str]) -> bytes:
        given = {file: text.encode() for file, text in files.items()}
        return self._run(given, [*(f"-D{macro}" for macro in macros), "-c", name])

    def _link(self, files: Mapping[str, bytes]) -> bytes:
        lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        return self._run(files, ["-shared", *lookup, *files, "-pthread", "-lm"])

    @forks_held_off()
    def _run(self, files: Mapping[str, bytes], arguments: Sequence[str]) -> bytes:
        try:
            with build_folder() as folder:
                for name, content in files.items():
                    (folder / name).write_bytes(content)
                self._compiler.run([*self._flags, *arguments, "-o", "built"], folder)
                return (folder / "built").read_bytes()
        except OSError as error:
            raise BuildError(f"cannot build the generated C: {error}. Check CC, and the space in TMPDIR.") from error


@contextmanager
def _jobs(wait: bool) -> Iterator["Executor"]:
    from concurrent.futures import ThreadPoolExecutor

    jobs = ThreadPoolExecutor(usable_cpus(), "tfkiln-cc")
    try:
        yield jobs
    finally:
        jobs.shutdown(wait)


def _cached(key: str, build: Callable[[], bytes]) -> bytes:
    """An entry begins with its checksum, and is built again if it no longer matches."""
    if path := CACHE.find(key):
        with suppress(OSError), path.open("rb") as file:
            checksum, content = file.read(hashlib.sha256().digest_size), file.read()
            if checksum == hashlib.sha256(content).digest():
                return content
    content = build()
    CACHE.store(key, lambda path: path.write_bytes(hashlib.sha256(content).digest() + content))
    return content


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:32]


@cache
def _shipped_digest() -> str:
    return digest(*shipped_files().values())
