"""Outputs that appear whole or not at all, and that destroy nothing of the user's."""

import mmap
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from tfkiln.errors import Error

_DRAFT_PREFIX = ".tfkiln-"
_SECONDS_TO_LOCK = 60


@contextmanager
def staged(path: Path, may_replace: Callable[[Path], bool] = lambda file: True) -> Iterator[Path]:
    """Give a path to write a file or a folder at, and move the result to `path` if all goes well.

    If `path` is a link, the result goes where it points. In a folder that exists, entries of other names stay. A file
    that is replaced keeps its mode and owner. Nothing moves if anything is in the way that `may_replace` rejects, or
    that is not a plain file.
    """
    try:
        destination = Path(os.path.realpath(path))
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise Error(f"{path} is a pipe or a device, which tfkiln does not replace. Give the path of a file.")
        with draft_folder(destination if destination.is_dir() else destination.parent) as folder:
            yield folder / "draft"
            moves = list(_moves(folder / "draft", destination))
            _refuse_obstacles(path, [old for new, old in moves if not _can_replace(new, old, may_replace)])
            for new, old in moves:
                _replace(new, old)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}. Free some space or choose another path.") from error


def same_format(suffixes: Sequence[str], mark: bytes) -> Callable[[Path], bool]:
    """For `staged`: a file may be replaced if its name or its bytes say that it is of the format that is written."""

    def may_replace(file: Path) -> bool:
        if file.suffix.lower() in suffixes or not file.stat().st_size:
            return True
        with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(mark) >= 0

    return may_replace


def refuse_overwriting(output: Path, inputs: Iterable[Path]) -> None:
    """Raise if `output` is one of `inputs`, under any name."""
    if output.exists() and any(each.exists() and output.samefile(each) for each in inputs):
        raise Error(f"{output} is part of what is being read, and writing there would destroy it. Choose another path.")


def _moves(new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
    if new.is_dir() and old.is_dir() and not old.is_symlink():
        for entry in sorted(new.iterdir()):
            yield from _moves(entry, old / entry.name)
    else:
        yield new, old


def _can_replace(new: Path, old: Path, may_replace: Callable[[Path], bool]) -> bool:
    if old.is_symlink():
        return False
    return not old.exists() or (new.is_file() and old.is_file() and os.access(old, os.W_OK) and may_replace(old))


def _refuse_obstacles(path: Path, obstacles: list[Path]) -> None:
    if obstacles:
        raise Error(
            f"writing {path} would replace what tfkiln did not write, or what is read-only: "
            f"{', '.join(map(str, obstacles))}. Move that away, or choose another path."
        )


def _replace(new: Path, old: Path) -> None:
    if old.exists():
        shutil.copymode(old, new)
        if sys.platform != "win32":
            with suppress(PermissionError):  # Only root may give a file away.
                os.chown(new, old.stat().st_uid, old.stat().st_gid)
    new.replace(old)


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, removed afterwards. Those that killed writers left there are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    for draft in parent.glob(f"{_DRAFT_PREFIX}*"):
        _remove_if_abandoned(draft)
    with tempfile.TemporaryDirectory(dir=parent, prefix=_DRAFT_PREFIX) as folder, _locked(Path(folder)):
        yield Path(folder)


def _remove_if_abandoned(draft: Path) -> None:
    """A writer locks its folder before it puts anything there, and the lock ends with its process."""
    with suppress(OSError):
        has_begun = any(draft.iterdir()) or time.time() - draft.stat().st_mtime > _SECONDS_TO_LOCK
        if has_begun:
            with _locked(draft) as is_ours:
                if is_ours:
                    shutil.rmtree(draft)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Gives whether the lock was free. Where there are no locks, it never is."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor, is_ours = os.open(folder, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        yield is_ours
    finally:
        os.close(descriptor)
