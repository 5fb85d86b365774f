"""Folders of disposable entries that processes share. A folder that cannot be used costs time and nothing else."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tfkiln.errors import Error
from tfkiln.files import draft_folder


@dataclass(frozen=True)
class CacheFolder:
    """`name` carries the version of the entries' format. Beyond `capacity` bytes, the least recently used go.

    An entry is a file or a folder. It appears whole, and is never changed in place.
    """

    name: str
    capacity: int

    @property
    def path(self) -> Path:
        import platformdirs

        return Path(os.environ.get("TFKILN_CACHE") or platformdirs.user_cache_dir("tfkiln")).absolute() / self.name

    def find(self, key: str, is_intact: Callable[[Path], bool] = Path.exists) -> Path | None:
        """Finding an entry counts as a use of it."""
        return _intact(self.path / key, is_intact)

    def store(self, key: str, write: Callable[[Path], object]) -> None:
        """For an entry that only saves time later. `write` makes it at the path that it is given."""
        with suppress(OSError):
            self._add(self.path / key, write, is_intact=lambda entry: False)

    def fetch(self, key: str, write: Callable[[Path], object], is_intact: Callable[[Path], bool] = Path.exists) -> Path:
        """For an entry that is needed now. Where the cache cannot take it, it lasts as long as this process.

        `write` raises `OSError` if the disk refuses, and is then called again with another path.
        """
        with suppress(OSError):
            return self.find(key, is_intact) or self._add(self.path / key, write, is_intact)
        try:
            entry = _private_folder(os.getpid()) / self.name / key
            return _intact(entry, is_intact) or self._add(entry, write, is_intact)
        except OSError as error:
            raise Error(
                f"cannot write to the cache or to the temporary folder: {error.strerror}. "
                "Free some space, or set TFKILN_CACHE to a folder that can be written."
            ) from error

    def _add(self, entry: Path, write: Callable[[Path], object], is_intact: Callable[[Path], bool]) -> Path:
        with draft_folder(entry.parent) as scratch:
            draft = scratch / entry.name
            write(draft)
            # Another process may have made the same entry meanwhile, and be using it.
            if entry.is_dir() and not _intact(entry, is_intact):
                with suppress(FileNotFoundError):
                    entry.rename(scratch / ".damaged")
            try:
                draft.replace(entry)
            except OSError:
                if not _intact(entry, is_intact):
                    raise
        with suppress(OSError):
            self._evict(sparing=entry)
        return entry

    def _evict(self, sparing: Path) -> None:
        total = 0
        for entry in sorted(sparing.parent.glob("[!.]*"), key=lambda path: -path.stat().st_mtime_ns):
            total += sum(part.stat().st_size for part in (entry.rglob("*") if entry.is_dir() else [entry]))
            if total > self.capacity and entry != sparing:
                with draft_folder(entry.parent) as scratch:
                    entry.rename(scratch / entry.name)


def _intact(entry: Path, is_intact: Callable[[Path], bool]) -> Path | None:
    with suppress(OSError):
        if is_intact(entry):
            with suppress(OSError):
                os.utime(entry)
            return entry
    return None


@cache
def _private_folder(owner: int) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="tfkiln-"))

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child inherits this hook.
            shutil.rmtree(folder, ignore_errors=True)

    return folder
