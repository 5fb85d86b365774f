"""The C compilers on this machine, and how to run them."""

import importlib.util
import os
import platform
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from tfkiln.cache_folders import CacheFolder
from tfkiln.errors import Error, printable
from tfkiln.files import draft_folder

ARITHMETIC_FLAGS = ("-fno-fast-math", "-fno-math-errno")
PORTABLE_FLAGS = ("-std=gnu11", "-O2", "-fPIC", "-Wno-psabi", *ARITHMETIC_FLAGS)
HOST_FLAG = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
NO_COMPILER = (
    "there is no C compiler. Install one (apt install gcc, xcode-select --install on a Mac, "
    "or pip install 'tfkiln[cross]'), or name it in CC."
)

_ROOM_TO_BUILD = 64 << 20
_LINES_SHOWN = 5


class BuildError(Error):
    """A compiler is missing, or could not build the generated C."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    archiver: tuple[str, ...] = ("ar",)
    is_zig: bool = False

    def run(self, arguments: Sequence[str], folder: Path) -> None:
        self._run([*self.command, *arguments], folder)

    def archive(self, library: str, objects: Sequence[str], folder: Path) -> None:
        self._run([*self.archiver, "rcs", library, *objects], folder)

    def _run(self, command: Sequence[str], folder: Path) -> None:
        import subprocess

        try:
            with build_folder() as scratch:
                settings = os.environ | {"TMPDIR": str(scratch)} | (_zig_caches(scratch) if self.is_zig else {})
                done = subprocess.run(command, cwd=folder, env=settings, input=b"", capture_output=True, check=False)
        except OSError as error:
            raise BuildError(f"cannot run {command[0]}: {error.strerror}. Install it, or name another in CC.") from None
        if done.returncode:
            said = _first_error((done.stderr + done.stdout).decode(errors="replace"))
            raise BuildError(
                f"{command[0]} could not build the generated C. It needs to be GCC 10 or Clang 12, or later, with the "
                f"C library's headers; CC names another.\n{said or f'It ended with status {done.returncode}.'}"
            )


def installed_compilers() -> Iterator[Compiler]:
    """The one that `CC` names, as it does for `make`. Without that, all that there are, the system's own first."""
    named = shlex.split(os.environ.get("CC", ""))
    for name, *arguments in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            yield Compiler((str(Path(path).absolute()), *arguments))
    if not named and (found := zig_compiler()):
        yield found


def zig_compiler(triple: str | None = None) -> Compiler | None:
    """From the `ziglang` package. It is Clang, with a linker and the C libraries of many targets."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    zig = str(Path(package.origin).with_name("zig"))
    return Compiler((zig, "cc", "-g0", *(("-target", triple) if triple else ())), (zig, "ar"), is_zig=True)


def android_compiler(triple: str) -> Compiler | None:
    """The Clang of the NDK that the environment names."""
    roots = [Path(root) for name in ("ANDROID_NDK_HOME", "ANDROID_NDK_ROOT") if (root := os.environ.get(name))]
    for clang in (found for root in roots for found in root.absolute().glob("toolchains/llvm/prebuilt/*/bin/clang")):
        return Compiler((str(clang), f"--target={triple}"), (str(clang.with_name("llvm-ar")),))
    return None


def _zig_caches(folder: Path) -> dict[str, str]:
    """Zig fails without a cache that it can write. It keeps its C libraries in the global one, which saves seconds."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "zig")  # noqa: PTH111
    shared = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR", usual))
    private = folder / "zig-cache"
    return {"ZIG_LOCAL_CACHE_DIR": str(private), "ZIG_GLOBAL_CACHE_DIR": str(shared if _has_room(shared) else private)}


def _first_error(output: str) -> str:
    """Later errors mostly follow from the first, and warnings may come before it."""
    lines = output.strip().splitlines()
    first = next((at for at, line in enumerate(lines) if re.search(r"\berror\b ?:|undefined reference", line)), 0)
    return printable("\n".join(line[:300] for line in lines[first : first + _LINES_SHOWN]))


def temporary_places() -> Iterator[Path]:
    """Folders with room for a build. Memory stands in for a disk that is full or read-only."""
    places = [*filter(Path.is_dir, [Path("/dev/shm")]), CacheFolder("builds", capacity=0).path]
    with suppress(OSError):
        places.insert(0, Path(tempfile.gettempdir()))
    return filter(_has_room, places)


def build_folder() -> AbstractContextManager[Path]:
    for place in temporary_places():
        return draft_folder(place)
    raise BuildError("there is nowhere to build the generated C. Set TMPDIR to a folder with some space in it.")


def _has_room(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return os.access(folder, os.W_OK | os.X_OK) and shutil.disk_usage(folder).free >= _ROOM_TO_BUILD
    except OSError:
        return False
