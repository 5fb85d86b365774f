"""MLIR text as a target."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfkiln.backends.target import Exporter, option
from tfkiln.errors import check_choice

if TYPE_CHECKING:
    from tfkiln.ir import Module


@dataclass(frozen=True, kw_only=True)
class Mlir(Exporter):
    key = "mlir"
    suffixes = (".mlir",)
    has_integer_io = True

    stage: str = option("core", "tf, core or tfl.")
    strip_debug_info: bool = option(False, "drop internal names.")

    def __post_init__(self) -> None:
        check_choice("stage", self.stage, ["tf", "core", "tfl"])

    @property
    def takes_core(self) -> bool:
        return self.stage != "tf"

    def write(self, module: Module, path: Path) -> None:
        from tfkiln.backends.mlir.writer import write_mlir

        write_mlir(module, path, self.stage, self.strip_debug_info)
