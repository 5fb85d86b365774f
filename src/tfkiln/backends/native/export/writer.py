"""Writes a library's folder, and builds it."""

import hashlib
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tfkiln.backends.native import sources
from tfkiln.backends.native.bufferize.memory import ALIGNMENT
from tfkiln.backends.native.codegen.elements import width_of
from tfkiln.backends.native.codegen.text import comment, string_literal
from tfkiln.backends.native.compilers import ARITHMETIC_FLAGS, USUAL_FLAGS
from tfkiln.backends.native.export.blockers import library_blockers
from tfkiln.backends.native.export.building import build_libraries, choose_compiler, library_files
from tfkiln.backends.native.export.contents import Contents, compile_module
from tfkiln.backends.native.export.interface import MANIFEST, Port, library_name
from tfkiln.backends.native.export.levels import SPELLINGS, architecture_of, named_level, useful_levels
from tfkiln.backends.native.export.manifest import Destination, write_manifest
from tfkiln.errors import BlockedError, Error
from tfkiln.files import staged
from tfkiln.ir import Array, Module
from tfkiln.ir.cloning import clone_module
from tfkiln.ir.dims import evaluate, symbols_of
from tfkiln.passes.randomness import seed_randomness

_TEMPLATES = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
_EXAMPLE_SIZE = 32
_MOST_WEIGHT_BYTES = 2_000_000_000  # Code reaches only what lies within 2 GiB of it.


def write_library(
    module: Module,
    path: Path,
    name: str | None = None,
    static_memory: bool = False,
    bounds: dict[str, int] | None = None,
    triple: str | None = None,
    cpu: str | None = None,
) -> None:
    """`name`, by default the folder's, begins each public symbol. `bounds` matter only with `static_memory`."""
    if triple is not None and not re.fullmatch(r"\w+(-[\w.]+){1,2}", triple, re.ASCII):
        raise Error(f"{triple!r} is not a target triple. Write it as --triple aarch64-linux-gnu.")
    if name is not None and name != library_name(name):
        raise Error(f"{name!r} cannot begin the names in a C library. Use one such as {library_name(name)!r}.")
    name, sole_level = name or library_name(path.resolve().name), named_level(cpu, triple) if cpu else None
    destination = Destination(path)
    destination.refuse_others([*_template_targets(name).values(), MANIFEST, f"{name}.weights", *library_files(name)])
    contents = _compile(module, (bounds or {}) if static_memory else None)
    compiler = choose_compiler(triple)
    shipped = sources.included_files([*contents.unit.sources, "generated.h", "instance.c", "levels.h"])
    levels = useful_levels(shipped.values())
    build_facts = {"triple": triple, "cpu": sole_level, "levels": levels, "is_zig": compiler and compiler.is_zig}

    with staged(path, destination.may_replace) as folder:
        (folder / "kiln").mkdir(parents=True)
        for file, text in shipped.items():
            (folder / "kiln" / file).write_text(text)
        _write_sources(folder, name, contents, bounds or {}, build_facts)
        write_manifest(folder, name, contents, destination.digests | dict.fromkeys(library_files(name)))
        if compiler:
            chosen = [sole_level] if sole_level else levels.get(architecture_of(triple), [])
            build_libraries(folder, name, compiler, chosen)
    if not compiler:
        for stale in library_files(name):  # They hold the model that was there before.
            (path / stale).unlink(missing_ok=True)


def _compile(module: Module, bounds: dict[str, int] | None) -> Contents:
    module = clone_module(module)
    random = [each for each in module.functions.values() if seed_randomness(each)]
    if blockers := library_blockers(module):
        raise BlockedError("becoming a C library", blockers)
    return replace(compile_module(module, bounds), is_random=bool(random))


def _template_targets(name: str) -> dict[str, str]:
    return {each: each.removesuffix(".jinja").replace("model", name) for each in _TEMPLATES.list_templates()}


def _write_sources(folder: Path, name: str, contents: Contents, bounds: dict[str, int], facts: dict[str, Any]) -> None:
    unit, entries = contents.unit, [routine.entry for routine in contents.routines if routine.entry]
    defaults = [port.default for entry in entries for port in entry.inputs if not port.is_text]
    for array in (*(variable.saved for variable in contents.variables), *defaults):
        if array is not None:
            unit.constant(array)
    offsets, fingerprint = _write_weights(folder / f"{name}.weights", unit.constants)

    def example_shape(port: Port) -> list[int]:
        sizes = {size: min(bounds.get(size, _EXAMPLE_SIZE), _EXAMPLE_SIZE) for size in symbols_of(port.type.shape)}
        return [evaluate(dim, sizes) for dim in port.type.shape]

    templates = jinja2.Environment(
        loader=_TEMPLATES,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"comment": comment, "string": string_literal, "example_shape": example_shape}
    templates.filters |= {"bytes_each": width_of, "offset": lambda array: offsets[unit.constant(array)]}
    code = str(unit)
    facts = facts | {
        "name": name,
        "NAME": name.upper(),
        "contents": contents,
        "entries": entries,
        "has_text": any(port.is_text for entry in entries for port in (*entry.inputs, *entry.outputs)),
        "fingerprint": fingerprint,
        "code": code,
        "unused_forms": sources.unused_forms([*unit.sources, "generated.h"], code),
        "flags": " ".join(USUAL_FLAGS),
        "exact_flags": " ".join(ARITHMETIC_FLAGS),
        "spellings": SPELLINGS,
    }
    for template, target in _template_targets(name).items():
        (folder / target).write_text(templates.get_template(template).render(facts))


def _write_weights(path: Path, arrays: list[Array]) -> tuple[list[int], str]:
    """Gives where each array starts, and a digest of them all."""
    if (size := sum(array.nbytes for array in arrays)) > _MOST_WEIGHT_BYTES:
        raise Error(
            f"a C library holds at most 2 GB of weights, and this model has {size / 1e9:.1f} GB. "
            "Shrink them with --quantize int8-weights, or run the model from Python."
        )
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
