"""Builds a library's folder as its Makefile does, since this machine may have no `make`."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tfkiln.backends.native import compilers
from tfkiln.backends.native.compilers import ARITHMETIC_FLAGS, Compiler
from tfkiln.backends.native.export.levels import Level
from tfkiln.backends.native.export.platforms import Platform
from tfkiln.backends.native.export.sizes import flash_and_ram
from tfkiln.backends.native.toolchain import working_compiler
from tfkiln.backends.processor import usable_cpus
from tfkiln.errors import import_extra

_NO_NDK = "Android needs its NDK. Name it in ANDROID_NDK_HOME, or add the folder to your app's CMake build."


def choose_compiler(platform: Platform) -> Compiler | None:
    if platform.triple and platform.system != "android":
        import_extra("ziglang", "cross")
        return compilers.zig_compiler(platform.triple)
    if platform.triple:
        found, lack = compilers.android_compiler(platform.triple), _NO_NDK
    else:
        found, lack = working_compiler() if any(compilers.installed_compilers()) else None, compilers.NO_COMPILER
    if found is None:
        logging.getLogger("tfkiln").warning(f"writing the sources and building nothing: {lack}")
    return found


def library_files(name: str, platform: Platform) -> list[str]:
    return list(filter(None, [f"lib{name}.a", platform.shared_library(name)]))


@dataclass(frozen=True)
class Build:
    """The first of `levels` is the baseline; with none, the compiler's default is. `functions` are the public ones."""

    name: str
    platform: Platform
    compiler: Compiler
    levels: Sequence[Level]
    functions: list[str]

    def run(self, folder: Path) -> tuple[int, int] | None:
        """For bare metal, gives the bytes of flash and of RAM that the library itself takes."""
        objects = self._objects()

        def compile_object(target: str) -> None:
            flags = [*self.platform.compile_flags, *ARITHMETIC_FLAGS]
            self.compiler.run([*flags, "-c", *objects[target], "-o", target], folder)

        with ThreadPoolExecutor(usable_cpus()) as pool:
            list(pool.map(compile_object, objects))
        self.compiler.archive(f"lib{self.name}.a", list(objects), folder)
        before = set(folder.iterdir())
        if shared := self.platform.shared_library(self.name):
            flags = [*self._baseline(), "-O2", *self.platform.shared_flags(self.functions)]
            self.compiler.run([*flags, *objects, "-o", shared, *self.platform.system_libraries], folder)
        sizes = flash_and_ram(folder / f"{self.name}.o") if self.platform.is_bare_metal else None
        by_products = {file for file in folder.iterdir() if file.name != shared} - before  # As for a debugger.
        for file in (*(folder / target for target in objects), *by_products):
            file.unlink()
        return sizes

    def _baseline(self) -> list[str]:
        return self.levels[0].flags(self.compiler.is_zig).split() if self.levels else []

    def _objects(self) -> dict[str, list[str]]:
        """Each object, and the arguments that compile it."""
        name, newer = self.name, self.levels[1:]
        objects = {f"{name}.o": [*self._baseline(), *(f"-DKILN_WITH_{each.identifier}" for each in newer), f"{name}.c"]}
        for level in newer:
            flags = [*level.flags(self.compiler.is_zig).split(), f"-DKILN_LEVEL={level.identifier}"]
            objects[f"{name}.{level.identifier}.o"] = [*flags, "kiln/routines.c"]
        return objects
