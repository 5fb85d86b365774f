"""What `load` was asked for: a model's files as they were then, and the part of the model to read."""

import hashlib
import mmap
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from tfkiln.cache_folders import CacheFolder
from tfkiln.errors import Error
from tfkiln.formats.mapping import MappedFile
from tfkiln.importers import import_model
from tfkiln.importers.locating import companions, locate
from tfkiln.importers.shapes import ShapeSpec, name_sizes
from tfkiln.ir import Module

_COPIES = CacheFolder("sources-1", capacity=4 << 30)
_LARGEST_READ = 1 << 23
"""Larger files are mapped, and go into the fingerprint by their identity and times alone."""


@dataclass(frozen=True)
class Selection:
    signature: str | None = None
    tags: Sequence[str] | None = None
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    shapes: Mapping[str, ShapeSpec] = field(default_factory=dict)
    weights: Path | None = None
    """Absolute. It replaces the weights of a Keras model."""


@dataclass(frozen=True)
class Source:
    """It holds the files' contents, so it can be read after they have been moved or deleted."""

    path: Path
    """As the user gave it: a file, a folder or an archive."""
    main_file: Path
    selection: Selection
    contents: Mapping[Path, bytes | mmap.mmap]
    stamps: Sequence[bytes] | None
    """Of the files on disk, which are read in place for as long as these match."""

    @classmethod
    def open(cls, path: Path, selection: Selection) -> Self:
        main_file = locate(path).absolute()
        files = [file for file in (main_file, *companions(main_file)) if file.is_file()]
        files += [selection.weights] if selection.weights and selection.weights not in files else []
        try:
            stamps = list(map(_stamp, files))
            return cls(path.absolute(), main_file, selection, {file: _content(file) for file in files}, stamps)
        except OSError as error:
            raise Error(f"cannot read {error.filename or path}: {error.strerror}.") from error

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.contents]

    @cached_property
    def fingerprint(self) -> str:
        """Covers the model, the selection and tfkiln's own code. A checkpoint's index has each tensor's checksum."""
        digest = hashlib.sha256(ascii((self.main_file, self.selection, self.stamps)).encode())
        for content in self.contents.values():
            if isinstance(content, bytes):
                digest.update(content)
        for parent, _, names in sorted(os.walk(Path(__file__).parent)):
            digest.update(b"".join(_stamp(Path(parent, name)) for name in sorted(names) if name.endswith(".py")))
        return digest.hexdigest()[:32]

    def detached(self) -> Self:
        """A source that nothing done to the files can reach. Large ones are copied to nameless temporary files."""
        contents = {file: _private(content) for file, content in self.contents.items()}
        return replace(self, contents=contents, stamps=None)

    def read(self, with_gradients: bool = False) -> Module:
        """`with_gradients` also imports the model's custom gradients, which only differentiation wants."""
        return self._import(Path(self.main_file.anchor) if self.is_in_place() else self._copied_root(), with_gradients)

    def is_in_place(self) -> bool:
        return all(file.exists() for file in self.contents) and list(map(_stamp, self.contents)) == self.stamps

    def __reduce__(self) -> tuple[object, ...]:
        contents = {file: _checked(content)[:] for file, content in self.contents.items()}
        return type(self), (self.path, self.main_file, self.selection, contents, None)

    def _copied_root(self) -> Path:
        """Importers read by path, so the contents are written out again, under a folder in the cache."""
        digests = {
            Path(*file.parts[1:]): hashlib.sha256(_checked(each)).digest() for file, each in self.contents.items()
        }

        def write(root: Path) -> None:
            for file, content in zip(digests, self.contents.values(), strict=True):
                (root / file).parent.mkdir(parents=True, exist_ok=True)
                (root / file).write_bytes(_checked(content))

        def is_intact(root: Path) -> bool:
            return all(_digest_of(root / file) == digest for file, digest in digests.items())

        return _COPIES.fetch(hashlib.sha256(ascii(digests).encode()).hexdigest()[:32], write, is_intact)

    def _import(self, root: Path, with_gradients: bool) -> Module:
        """The files lie under `root` as they once did under the root of the file system."""
        chosen, file = self.selection, root.joinpath(*self.main_file.parts[1:])
        module = import_model(
            file,
            signature=chosen.signature,
            tags=chosen.tags,
            inputs=chosen.inputs,
            outputs=chosen.outputs,
            shapes=chosen.shapes,
            weights=chosen.weights and root.joinpath(*chosen.weights.parts[1:]),
            with_gradients=with_gradients,
        )
        if file.suffix.lower() == ".mlir":
            module = _out_of_tfl(module, file, chosen.signature)
        name_sizes(module, chosen.shapes)
        return module


def _out_of_tfl(module: Module, file: Path, signature: str | None) -> Module:
    """Text of the tfl stage is read as the `.tflite` file that it stands for."""
    from tfkiln.importers.mlir.modules import is_tfl_stage

    if not is_tfl_stage(module):
        return module
    from tfkiln.backends.tflite.text import tables_of
    from tfkiln.importers.tflite import import_tables

    return import_tables(lambda: tables_of(module), file, signature)


def _content(file: Path) -> bytes | mmap.mmap:
    return file.read_bytes() if file.stat().st_size <= _LARGEST_READ else MappedFile.open(file)


def _checked(content: bytes | mmap.mmap) -> bytes | mmap.mmap:
    if isinstance(content, MappedFile):
        content.check_unchanged()
    return content


def _private(content: bytes | mmap.mmap) -> bytes | mmap.mmap:
    if not isinstance(content, MappedFile):
        return content
    with tempfile.TemporaryFile() as file:
        for start in range(0, len(content), _LARGEST_READ):
            file.write(_checked(content)[start : start + _LARGEST_READ])
            content.release()
        content.check_unchanged()
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _digest_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _stamp(path: Path) -> bytes:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns};".encode()
