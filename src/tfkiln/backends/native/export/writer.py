"""Writes a library's folder, and builds it."""

import hashlib
import logging
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tfkiln.backends.native import sources
from tfkiln.backends.native.bufferize.memory import ALIGNMENT
from tfkiln.backends.native.codegen.elements import width_of
from tfkiln.backends.native.codegen.text import comment, string_literal
from tfkiln.backends.native.compilers import ARITHMETIC_FLAGS
from tfkiln.backends.native.export.blockers import library_blockers
from tfkiln.backends.native.export.building import Build, choose_compiler, library_files
from tfkiln.backends.native.export.contents import Contents, compile_module
from tfkiln.backends.native.export.interface import MANIFEST, Port, library_name
from tfkiln.backends.native.export.levels import SPELLINGS, useful_levels
from tfkiln.backends.native.export.manifest import Destination, interface_of, write_manifest
from tfkiln.backends.native.export.platforms import Platform
from tfkiln.errors import BlockedError, Error
from tfkiln.files import staged
from tfkiln.ir import Array, Module
from tfkiln.ir.cloning import clone_module
from tfkiln.ir.constant_pool import ConstantPool
from tfkiln.ir.dims import evaluate, symbols_of
from tfkiln.passes.randomness import seed_randomness

_FUNCTIONS = ("create", "destroy", "reset", "error", "stop_when", "workers", "use_workers", "cpu")
_EXAMPLE_SIZE = 32
_MOST_WEIGHT_BYTES = 2_000_000_000  # Code reaches only what lies within 2 GiB of it.


def write_library(
    module: Module, path: Path, platform: Platform, name: str | None = None, bounds: dict[str, int] | None = None
) -> None:
    """`name`, by default the folder's, begins each public symbol. With `bounds`, memory is static."""
    if name is not None and name != library_name(name):
        raise Error(f"{name!r} cannot begin the names in a C library. Use one such as {library_name(name)!r}.")
    name, destination = name or library_name(path.resolve().name), Destination(path)
    templates, libraries = _templates(platform), library_files(name, platform)
    destination.refuse_others([*_targets(templates, name).values(), MANIFEST, f"{name}.weights", *libraries])
    contents = _compile(module, bounds, platform)
    shipped = _shipped_files(contents, platform)
    compiler, interface = choose_compiler(platform), interface_of(name, contents)
    levels = {} if platform.system == "freestanding" else useful_levels(shipped.values())
    functions = [f"{name}_{function}" for function in _FUNCTIONS]
    functions += [signature["function"] for signature in interface["signatures"].values()]
    facts = {"platform": platform, "compiler": compiler, "levels": levels, "interface": interface}

    with staged(path, destination.may_replace) as folder:
        (folder / "kiln").mkdir(parents=True)
        for file, text in shipped.items():
            (folder / "kiln" / file).write_text(text)
        _write_sources(folder, templates, name, contents, bounds or {}, facts | {"functions": functions})
        write_manifest(folder, interface, destination.digests | dict.fromkeys(libraries))
        if compiler:
            chosen = [platform.cpu] if platform.cpu else levels.get(platform.architecture, [])
            if sizes := Build(name, platform, compiler, chosen, functions).run(folder):
                _report(*sizes, (folder / f"{name}.weights").stat().st_size, interface["workspace_bytes"])
    for stale in {f"lib{name}.a", f"lib{name}.so", *libraries}.difference(libraries if compiler else ()):
        if (path / stale).is_file() and destination.may_replace((path / stale).resolve()):
            (path / stale).unlink()  # It holds the model that was there before.


def _report(flash: int, ram: int, weights: int, workspace: int) -> None:
    logging.getLogger("tfkiln").warning(
        f"flash: {flash} bytes ({flash - weights} of code and {weights} of weights)\n"
        f"RAM: {ram + workspace} bytes ({workspace} of workspace), besides the stack and the inputs"
    )


def _shipped_files(contents: Contents, platform: Platform) -> dict[str, str]:
    shipped = sources.included_files([*contents.unit.sources, "generated.h", "instance.c", "levels.h"])
    if platform.system == "freestanding" and any(file.startswith("text") for file in shipped):
        raise Error("strings need a C library. Start after them with --input, or leave out --freestanding.")
    return shipped


def _compile(module: Module, bounds: dict[str, int] | None, platform: Platform) -> Contents:
    module = clone_module(module)
    random = [each for each in module.functions.values() if seed_randomness(each)]
    if blockers := library_blockers(module):
        raise BlockedError("becoming a C library", blockers)
    return replace(compile_module(module, bounds, platform.machine), is_random=bool(random))


def _templates(platform: Platform) -> jinja2.Environment:
    """A system's overlay adds templates, or replaces some."""
    here = Path(__file__).parent
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader([here / "overlays" / platform.system, here / "templates"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _targets(templates: jinja2.Environment, name: str) -> dict[str, str]:
    return {each: each.removesuffix(".jinja").replace("model", name) for each in templates.list_templates()}


def _write_sources(
    folder: Path,
    templates: jinja2.Environment,
    name: str,
    contents: Contents,
    bounds: dict[str, int],
    facts: dict[str, Any],
) -> None:
    unit, entries = contents.unit, [routine.entry for routine in contents.routines if routine.entry]
    defaults = [port.default for entry in entries for port in entry.inputs if not port.is_text]
    for array in (*(variable.saved for variable in contents.variables), *defaults):
        if array is not None:
            unit.constant(array)
    offsets, fingerprint = _write_weights(folder / f"{name}.weights", unit.constants)

    def example_shape(port: Port) -> list[int]:
        sizes = {size: min(bounds.get(size, _EXAMPLE_SIZE), _EXAMPLE_SIZE) for size in symbols_of(port.type.shape)}
        return [evaluate(dim, sizes) for dim in port.type.shape]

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
        "exact_flags": " ".join(ARITHMETIC_FLAGS),
        "spellings": SPELLINGS,
    }
    for template, target in _targets(templates, name).items():
        (folder / target).write_text(templates.get_template(template).render(facts))


def _write_weights(path: Path, arrays: list[Array]) -> tuple[list[int], str]:
    """Gives where each array starts, and a digest of them all."""
    offsets, digest, pool, written = [], hashlib.sha256(), ConstantPool(), dict[Hashable, int]()
    with path.open("wb") as file:
        for array in arrays:
            offsets.append(written.setdefault(pool.key(array), file.tell()))
            if offsets[-1] != file.tell():  # Another signature has the same weights.
                continue
            if file.tell() + array.nbytes > _MOST_WEIGHT_BYTES:
                raise Error(
                    "a C library holds at most 2 GB of weights, and this model has more. "
                    "Shrink them with --quantize int8-weights, or run the model from Python."
                )
            dense = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            digest.update(dense.data)
            file.write(dense.data)
            file.write(bytes(-file.tell() % ALIGNMENT))
        file.write(bytes(ALIGNMENT))
    return offsets, digest.hexdigest()[:16]
