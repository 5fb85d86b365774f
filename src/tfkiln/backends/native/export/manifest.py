"""`library.json`: a library's interface, for Python, and a record of the files that tfkiln wrote beside it."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tfkiln.backends.native.export.contents import Contents
from tfkiln.backends.native.export.interface import MANIFEST, Port
from tfkiln.backends.native.export.released import is_released_file
from tfkiln.errors import Error


class Destination:
    """The folder that a library is to be written to. A file there may be replaced if tfkiln wrote it as it now is."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._manifest = folder.resolve(), _read_manifest(folder)
        self.digests: dict[str, str | None] = self._manifest.get("files", {})
        """None for a library, which `make` builds again with other bytes."""

    def may_replace(self, file: Path) -> bool:
        name = file.relative_to(self._folder).as_posix()
        if name == MANIFEST:
            return bool(self._manifest)
        if name in self.digests:
            return self.digests[name] in (None, _digest(file))
        return is_released_file(self._folder, name)

    def refuse_others(self, names: Iterable[str]) -> None:
        files = [self._folder / name for name in names]
        if others := [str(file) for file in files if file.is_file() and not self.may_replace(file)]:
            raise Error(
                f"the library would replace what tfkiln did not write, or what has been edited: {', '.join(others)}. "
                "Move that away, or give the library a folder of its own."
            )


def interface_of(name: str, contents: Contents) -> dict[str, Any]:
    entries = [routine.entry for routine in contents.routines if routine.entry]
    signatures = {
        entry.key: {
            "function": f"{name}_run_{entry.identifier}",
            "inputs": list(map(_described, entry.inputs)),
            "outputs": list(map(_described, entry.outputs)),
        }
        for entry in entries
    }
    workspace = contents.fixed_bytes + contents.capacities[0] if contents.capacities else 0
    return {"version": 1, "name": name, "workspace_bytes": workspace, "signatures": signatures}


def write_manifest(folder: Path, interface: dict[str, Any], digests: dict[str, str | None]) -> None:
    """Adds the files in `folder` to `digests`."""
    written = {file.relative_to(folder).as_posix(): _digest(file) for file in folder.rglob("*") if file.is_file()}
    manifest = interface | {"files": dict(sorted((digests | written).items()))}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def _described(port: Port) -> dict[str, Any]:
    return {
        "name": port.name,
        "dtype": port.type.dtype.name,
        "shape": [dim if isinstance(dim, int) else None for dim in port.type.shape],
        "optional": port.default is not None,
        "flat": port.is_flat,
    }


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Empty unless tfkiln wrote it. Other tools have a file of this name too."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return {}
    is_ours = isinstance(manifest, dict) and manifest.keys() >= {"version", "name", "workspace_bytes", "signatures"}
    return manifest if is_ours and isinstance(manifest.get("files", {}), dict) else {}


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
