"""XLA in this process, and StableHLO files, as targets."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfkiln.backends.target import Backend, Executable, Exporter, HostKernels, option
from tfkiln.errors import import_extra

if TYPE_CHECKING:
    from tfkiln.ir import Function, Module
    from tfkiln.passes.partition import Partition


class Xla(Backend):
    key = "xla"

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec("jax") is not None

    def partition(self, function: Function) -> Partition:
        from tfkiln.backends.xla.clusters import partition_for_xla

        return partition_for_xla(function)

    def compile(self, function: Function, host: HostKernels) -> Executable:
        import_extra("jax", "xla")
        from tfkiln.backends.xla.compiler import compile_function

        return compile_function(function, host, self.replicas)


@dataclass(frozen=True, kw_only=True)
class StableHlo(Exporter):
    key = "stablehlo"
    suffixes = (".stablehlo",)
    needs_ranks = True

    bytecode: bool = option(False, "write portable bytecode.")

    def write(self, module: Module, path: Path) -> None:
        from tfkiln.backends.xla.export import write_stablehlo

        write_stablehlo(module, path, bytecode=self.bytecode, bounds=self.bounds)
