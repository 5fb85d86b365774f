"""What `load` was asked for, and a fingerprint of all that the answer depends on."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tfkiln.importers import import_model
from tfkiln.ir import Module
from tfkiln.shapes import ShapeSpec, name_sizes

_LARGEST_HASHED = 1 << 23


@dataclass(frozen=True)
class Source:
    """`file` is the model's main file."""

    file: Path
    signature: str | None
    tags: Sequence[str] | None
    inputs: Sequence[str] | None
    outputs: Sequence[str] | None
    shapes: Mapping[str, ShapeSpec]

    def read(self) -> Module:
        choice = {"tags": self.tags, "inputs": self.inputs, "outputs": self.outputs}
        module = import_model(self.file, signature=self.signature, **choice)
        if self.file.suffix.lower() == ".mlir":
            module = self._out_of_tfl(module)
        name_sizes(module, self.shapes)
        return module

    def _out_of_tfl(self, module: Module) -> Module:
        """Text of the tfl stage is read as the `.tflite` file that it stands for."""
        from tfkiln.importers.mlir.modules import is_tfl_stage

        if not is_tfl_stage(module):
            return module
        from tfkiln.backends.tflite.text import tables_of
        from tfkiln.importers.tflite import import_tables

        return import_tables(lambda: tables_of(module), self.file, self.signature)

    def fingerprint(self) -> str:
        """Large files go by their place and times. A checkpoint's index is small, and has each tensor's checksum."""
        folder, digest = self.file.parent, hashlib.sha256(ascii(self).encode())
        beside = (
            [path for path in folder.iterdir() if path.name.startswith(f"{self.file.stem}.")]
            if self.file.suffix == ".meta"
            else []
        )
        for path in [self.file, *sorted(beside), *sorted(folder.glob("variables/*"))]:
            digest.update(_stamp(path))
            if path.is_file() and path.stat().st_size <= _LARGEST_HASHED:
                digest.update(path.read_bytes())
        for parent, _, names in sorted(os.walk(Path(__file__).parent)):
            digest.update(b"".join(_stamp(Path(parent, name)) for name in sorted(names) if name.endswith(".py")))
        return digest.hexdigest()[:32]


def _stamp(path: Path) -> bytes:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns};".encode()
