"""Native code in this process, and C libraries, as targets."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfkiln.backends.target import Backend, Call, Executable, Exporter, HostKernels, Image, option
from tfkiln.errors import Error

if TYPE_CHECKING:
    from tfkiln.ir import Function, Module
    from tfkiln.passes.partition import Partition
    from tfkiln.rewrite.passes import Pass


@dataclass(frozen=True, kw_only=True)
class Native(Backend):
    key = "native"
    integer_reach = "chains"

    def __post_init__(self) -> None:
        if self.replicas != 1:
            raise Error('only the xla back end has replicas. Compile with backend="xla".')

    @classmethod
    def is_installed(cls) -> bool:
        from tfkiln.backends.native.toolchain import find_compiler

        return find_compiler() is not None

    def tf_passes(self) -> list[Pass]:
        from tfkiln.tf.passes.embedded_tables import embed_tables

        return [embed_tables]

    def partition(self, function: Function) -> Partition:
        from tfkiln.backends.native.stages import partition_for_native

        return partition_for_native(function)

    def compile(self, function: Function, host: HostKernels) -> Executable:
        from tfkiln.backends.linking import link
        from tfkiln.backends.native.compiler import build_program
        from tfkiln.backends.native.executable import load

        found = self.partition(function)
        programs = {cluster: build_program(cluster) for cluster in found.clusters}
        call = link(function, found, lambda cluster: load(programs[cluster], self.threads), host)
        if function not in programs:
            return Executable(call, found.host_ops)
        return Executable(call, found.host_ops, programs[function].image(), takes_any_strings=True)

    def image_version(self) -> str | None:
        from tfkiln.backends.native.toolchain import Toolchain

        return Toolchain().identity if self.is_installed() else None

    def expect(self, module: Module) -> None:
        from tfkiln.backends.native.head_start import start_compiling_for

        start_compiling_for(module)

    def load(self, image: Image) -> Call | None:
        from tfkiln.backends.native.executable import Program, load

        return load(Program.from_image(image), self.threads)

    def footprint(self, module: Module) -> int:
        from tfkiln.backends.native.footprint import arena_bytes

        return arena_bytes(module, self.bounds, self.threads)


@dataclass(frozen=True, kw_only=True)
class CLibrary(Exporter):
    key = "c"
    needs_ranks = True
    integer_reach = "chains"
    has_integer_io = True

    name: str | None = option(None, "the prefix of the library's symbols.")
    static_memory: bool = option(False, "never allocate.")
    freestanding: bool = option(False, "need no operating system or C library. Memory is then static.")
    triple: str | None = option(None, "cross-compile, as for aarch64-linux-gnu, wasm32-wasi or thumbv7em-none-eabihf.")
    cpu: str | None = option(None, "build for one level of processor, as x86-64-v3 or native, and not for all.")

    def tf_passes(self) -> list[Pass]:
        from tfkiln.tf.passes.embedded_tables import embed_tables
        from tfkiln.tf.passes.ranks import assume_vectors

        return [assume_vectors, embed_tables]

    def write(self, module: Module, path: Path) -> None:
        from tfkiln.backends.native.export.platforms import platform_for
        from tfkiln.backends.native.export.writer import write_library

        platform = platform_for(self.triple, self.cpu, self.freestanding)
        is_static = self.static_memory or platform.system == "freestanding"
        write_library(module, path, platform, self.name, dict(self.bounds) if is_static else None)

    def footprint(self, module: Module) -> int:
        from tfkiln.backends.native.export.platforms import platform_for
        from tfkiln.backends.native.footprint import workspace_bytes

        return workspace_bytes(module, self.bounds, platform_for(self.triple, self.cpu, self.freestanding).machine)
