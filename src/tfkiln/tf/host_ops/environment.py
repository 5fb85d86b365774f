"""What host ops can reach beyond their operands."""

import io
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from tfkiln.errors import Error
from tfkiln.ir import Array, Module, Op, SymbolRef
from tfkiln.locks import new_lock

_T = TypeVar("_T")


class Files:
    """The only way from a model to the file system: it reads the model's assets and the folders that were allowed."""

    def __init__(self, roots: Iterable[str | Path]) -> None:
        self._roots = [Path(root).resolve() for root in roots]
        self._held: dict[str, bytes] = {}

    def hold(self, assets: Iterable[Path]) -> None:
        """Read these now, so that a running model does not follow them. One that is missing fails when it is used."""
        for asset in assets:
            for file in (asset, *asset.rglob("*")):
                if file.is_file() and any(file.resolve().is_relative_to(root) for root in self._roots):
                    with self.open(os.fsencode(file)) as opened:
                        self._held[os.path.normpath(file)] = opened.read()

    def permitted(self, name: bytes) -> Path:
        path = Path(os.path.realpath(os.fsdecode(name)))
        if not any(path.is_relative_to(root) for root in self._roots):
            raise Error(
                f"the model asks to read {path}, which is not among its assets. "
                f"If it may, add --allow-read {path.parent}, or compile(allow_read=[...])."
            )
        return path

    def open(self, name: bytes) -> BinaryIO:
        if (held := self._held.get(os.path.normpath(os.fsdecode(name)))) is not None:
            return io.BytesIO(held)
        path = self.permitted(name)
        try:
            return path.open("rb")
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}. Put the file back, or copy the model again.") from error


class Environment:
    """The resources, files and functions of one compiled model."""

    def __init__(self, module: Module, allow_read: Iterable[str | Path] = ()) -> None:
        self.module = module
        self.files = Files([*module.assets, *allow_read])
        self.files.hold(module.assets)
        self._resources: dict[Hashable, Any] = {}
        self._lock = new_lock()

    def resource(self, op: Op, make: Callable[[], _T]) -> _T:
        """The table, queue or iterator that `op` names, made on first use. An anonymous one is new each time."""
        if op.kind.startswith("Anonymous"):
            return make()
        key = op.kind, op.attrs.get("container") or "", op.attrs.get("shared_name") or op.location.layer or op
        with self._lock:
            if key not in self._resources:
                self._resources[key] = make()
            resource: _T = self._resources[key]
            return resource

    def reset(self, initialise: Callable[[], object] | None = None) -> None:
        """Replace all resources. Calls under way keep those that they hold, and none sees one half filled."""
        with self._lock:
            self._resources.clear()
            if initialise:
                initialise()

    def call(self, function: SymbolRef, *arguments: Array) -> Sequence[Array]:
        """Run one of the model's functions."""
        raise NotImplementedError
