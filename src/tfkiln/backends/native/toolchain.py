"""Builds C with the system's compiler, and keeps what it built in a cache that processes can share."""

import hashlib
import os
import platform
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from tfkiln.backends.processor import processor_identity
from tfkiln.errors import Error
from tfkiln.files import cache_folder, evict, staged

SOURCE_FOLDERS = [Path(__file__).parent / name for name in ("kernels", "support")]
PORTABLE_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-fno-math-errno", "-Wno-psabi")
HOST_FLAG = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
_CAPACITY = 1 << 30
NO_COMPILER = (
    "there is no C compiler. Install one (apt install gcc, or xcode-select --install on a Mac), or name it in CC."
)


def find_compiler() -> list[str] | None:
    """The command that `CC` gives, as it does for `make`, or else `cc`."""
    name, *arguments = shlex.split(os.environ.get("CC", "")) or ["cc"]
    path = shutil.which(name)
    return [path, *arguments] if path else None


def source_path(name: str) -> Path:
    return next(folder / name for folder in SOURCE_FOLDERS if (folder / name).exists())


def run_tool(command: Sequence[str | Path], folder: Path | None = None) -> None:
    import subprocess

    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        output = (done.stderr or done.stdout).strip()[-2000:]
        raise Error(f"{command[0]} could not build the generated C. It needs GCC 10 or Clang 12, or later.\n{output}")


class Toolchain:
    """Entries are named by a digest of all that went into them: the sources, the compiler, its flags and the CPU."""

    def __init__(self) -> None:
        compiler = find_compiler()
        if compiler is None:
            raise Error(NO_COMPILER)
        self.folder = cache_folder("native-1")
        self._command = [*compiler, *PORTABLE_FLAGS, HOST_FLAG, "-pipe"]
        installed = Path(compiler[0]).stat()
        self.identity = digest(
            *self._command, f"{installed.st_size} {installed.st_mtime_ns}", processor_identity(), _shipped_sources()
        )

    def shared_library(self, text: str, sources: Iterable[str]) -> Path:
        """From a translation unit, and the shipped files that it needs."""
        names = sorted(sources)
        return self._cached(f"{digest(self.identity, text, *names)}.so", lambda draft: self._link(text, names, draft))

    def _link(self, text: str, names: Sequence[str], library: Path) -> None:
        from concurrent.futures import ThreadPoolExecutor

        source, main = library.with_name("model.c"), library.with_name("model.o")
        source.write_text(text)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiled = pool.submit(self._compile, source, main)
            objects = list(pool.map(self._object, names))
            compiled.result()
        lookup = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        run_tool([*self._command, "-shared", *lookup, main, *objects, "-o", library, "-pthread", "-lm"])
        with suppress(OSError):
            evict(self.folder, _CAPACITY)

    def _object(self, name: str) -> Path:
        return self._cached(f"{digest(self.identity, name)}.o", lambda draft: self._compile(source_path(name), draft))

    def _compile(self, source: Path, target: Path) -> None:
        run_tool([*self._command, *(f"-I{folder}" for folder in SOURCE_FOLDERS), "-c", source, "-o", target])

    def _cached(self, name: str, build: Callable[[Path], None]) -> Path:
        """An entry appears whole, and is built again if it no longer matches the checksum beside it."""
        entry, checksum = self.folder / name, self.folder / f"{name}.sum"
        if not is_intact(entry):
            with staged(checksum) as checksum_draft, staged(entry) as draft:
                build(draft)
                if _read_shipped_sources() != _shipped_sources():  # The entry would not be what its name says.
                    raise Error("tfkiln's own files have changed since this process began. Start it again.")
                checksum_draft.write_bytes(hashlib.sha256(draft.read_bytes()).digest())
        return entry


def is_intact(entry: Path) -> bool:
    """Asking counts as a use, which puts off the entry's eviction."""
    checksum = entry.with_name(f"{entry.name}.sum")
    with suppress(OSError):
        os.utime(entry)
        os.utime(checksum)
    try:
        return hashlib.sha256(entry.read_bytes()).digest() == checksum.read_bytes()
    except OSError:
        return False


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:32]


def _read_shipped_sources() -> str:
    return digest(*(path.read_text() for folder in SOURCE_FOLDERS for path in sorted(folder.glob("*.[ch]"))))


_shipped_sources = cache(_read_shipped_sources)
