"""Builds a library's folder as its Makefile does, since this machine may have no `make`."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tfkiln.backends.native.compilers import NO_COMPILER, PORTABLE_FLAGS, Compiler, installed_compilers, zig_compiler
from tfkiln.backends.native.export.levels import Level
from tfkiln.backends.native.toolchain import working_compiler
from tfkiln.backends.processor import usable_cpus
from tfkiln.errors import import_extra


def choose_compiler(triple: str | None) -> Compiler | None:
    if triple:
        import_extra("ziglang", "cross")
        return zig_compiler(triple)
    if any(installed_compilers()):
        return working_compiler()
    logging.getLogger("tfkiln").warning(f"writing the sources and building nothing: {NO_COMPILER}")
    return None


def library_files(name: str) -> tuple[str, str]:
    return f"lib{name}.a", f"lib{name}.so"


def build_libraries(folder: Path, name: str, compiler: Compiler, levels: Sequence[Level]) -> None:
    """The first of `levels` is the baseline. With none, the compiler's default is."""
    baseline, newer = levels[0].flags(compiler.is_zig).split() if levels else [], levels[1:]
    objects = {f"{name}.o": [*baseline, *(f"-DKILN_WITH_{level.identifier}" for level in newer), f"{name}.c"]}
    for level in newer:
        flags = [*level.flags(compiler.is_zig).split(), f"-DKILN_LEVEL={level.identifier}"]
        objects[f"{name}.{level.identifier}.o"] = [*flags, "kiln/routines.c"]

    def compile_object(target: str) -> None:
        compiler.run([*PORTABLE_FLAGS, "-c", *objects[target], "-o", target], folder)

    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(compile_object, objects))
    static, shared = library_files(name)
    compiler.archive(static, list(objects), folder)
    compiler.run([*baseline, "-O2", "-shared", *objects, "-o", shared, "-pthread", "-lm"], folder)
    for target in objects:
        (folder / target).unlink()
