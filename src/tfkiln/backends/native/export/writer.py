"""Writes a library's folder, and builds it."""

import hashlib
import json
import logging
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tfkiln.backends.native import toolchain
from tfkiln.backends.native.bufferize.memory import ALIGNMENT
from tfkiln.backends.native.codegen.elements import width_of
from tfkiln.backends.native.codegen.text import comment, string_literal
from tfkiln.backends.native.export.blockers import library_blockers
from tfkiln.backends.native.export.contents import Contents, compile_module
from tfkiln.backends.native.export.interface import MANIFEST, Entry, Port, library_name
from tfkiln.errors import BlockedError, Error, import_extra
from tfkiln.files import staged
from tfkiln.ir import Array, Module
from tfkiln.ir.cloning import clone_module
from tfkiln.ir.dims import evaluate, symbols_of
from tfkiln.passes.randomness import seed_randomness

_EXAMPLE_SIZE = 32


def write_library(
    module: Module,
    path: Path,
    name: str | None = None,
    static_memory: bool = False,
    bounds: dict[str, int] | None = None,
    triple: str | None = None,
) -> None:
    """`name`, by default the folder's, begins each public symbol. `bounds` matter only with `static_memory`."""
    if triple is not None and not re.fullmatch(r"\w+(-[\w.]+){1,2}", triple, re.ASCII):
        raise Error(f"{triple!r} is not a target triple. Write it as --triple aarch64-linux-gnu.")
    if name is not None and name != library_name(name):
        raise Error(f"{name!r} cannot begin the names in a C library. Use one such as {library_name(name)!r}.")
    module = clone_module(module)
    random = [each for each in module.functions.values() if seed_randomness(each)]
    if blockers := library_blockers(module):
        raise BlockedError("becoming a C library", blockers)
    contents = replace(compile_module(module, (bounds or {}) if static_memory else None), is_random=bool(random))
    name = name or library_name(path.resolve().name)
    with staged(path) as folder:
        folder.mkdir()
        _write_sources(folder, name, contents, bounds or {}, triple)
        _build(folder, name, triple)


def _write_sources(folder: Path, name: str, contents: Contents, bounds: dict[str, int], triple: str | None) -> None:
    unit, entries = contents.unit, [routine.entry for routine in contents.routines if routine.entry]
    held = [*(variable.saved for variable in contents.variables), *(port.default for e in entries for port in e.inputs)]
    for array in held:
        if array is not None:
            unit.constant(array)
    offsets, fingerprint = _write_weights(folder / f"{name}.weights", unit.constants)

    def example_shape(port: Port) -> list[int]:
        sizes = {size: min(bounds.get(size, _EXAMPLE_SIZE), _EXAMPLE_SIZE) for size in symbols_of(port.type.shape)}
        return [evaluate(dim, sizes) for dim in port.type.shape]

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"comment": comment, "string": string_literal, "example_shape": example_shape}
    templates.filters |= {"bytes_each": width_of, "offset": lambda array: offsets[unit.constant(array)]}
    facts = {"name": name, "NAME": name.upper(), "contents": contents, "entries": entries, "triple": triple}
    facts |= {"fingerprint": fingerprint, "flags": " ".join(toolchain.PORTABLE_FLAGS), "host": toolchain.HOST_FLAG}
    for template in templates.list_templates():
        target = template.removesuffix(".jinja").replace("model", name)
        (folder / target).write_text(templates.get_template(template).render(facts))
    (folder / MANIFEST).write_text(json.dumps(_manifest(name, contents, entries), indent=1) + "\n")
    (folder / "kiln").mkdir()
    headers = [header for source in toolchain.SOURCE_FOLDERS for header in source.glob("*.h")]
    for file in (*headers, *map(toolchain.source_path, [*unit.sources, "instance.c"])):
        shutil.copyfile(file, folder / "kiln" / file.name)


def _write_weights(path: Path, arrays: list[Array]) -> tuple[list[int], str]:
    """Gives where each array starts, and a digest of them all."""
    offsets, digest = [], hashlib.sha256()
    with path.open("wb") as file:
        for array in arrays:
            offsets.append(file.tell())
            dense = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            digest.update(dense.data)
            file.write(dense.data)
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.write(bytes(ALIGNMENT))
    return offsets, digest.hexdigest()[:16]


def _manifest(name: str, contents: Contents, entries: list[Entry]) -> dict[str, Any]:
    def described(ports: list[Port]) -> list[dict[str, Any]]:
        return [
            {
                "name": port.name,
                "dtype": port.type.dtype.name,
                "shape": [dim if isinstance(dim, int) else None for dim in port.type.shape],
                "optional": port.default is not None,
                "flat": port.is_flat,
            }
            for port in ports
        ]

    signatures = {
        entry.key: {
            "function": f"{name}_run_{entry.identifier}",
            "inputs": described(entry.inputs),
            "outputs": described(entry.outputs),
        }
        for entry in entries
    }
    workspace = contents.fixed_bytes + contents.capacities[0] if contents.capacities else 0
    return {"version": 1, "name": name, "workspace_bytes": workspace, "signatures": signatures}


def _build(folder: Path, name: str, triple: str | None) -> None:
    """As the Makefile does, which this machine may have no `make` for."""
    if triple:
        import_extra("ziglang", "cross")
        zig = [sys.executable, "-m", "ziglang"]
        compiler, archiver = [*zig, "cc", "-target", triple], [*zig, "ar"]
    elif found := toolchain.find_compiler():
        compiler, archiver = [*found, toolchain.HOST_FLAG], ["ar"]
    else:
        logging.getLogger("tfkiln").warning(f"wrote the sources and built nothing: {toolchain.NO_COMPILER}")
        return
    toolchain.run_tool([*compiler, *toolchain.PORTABLE_FLAGS, "-c", f"{name}.c", "-o", f"{name}.o"], folder)
    toolchain.run_tool([*archiver, "rcs", f"lib{name}.a", f"{name}.o"], folder)
    toolchain.run_tool([*compiler, "-shared", f"{name}.o", "-o", f"lib{name}.so", "-pthread", "-lm"], folder)
    (folder / f"{name}.o").unlink()
