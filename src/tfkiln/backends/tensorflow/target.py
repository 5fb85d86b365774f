"""TensorFlow's own formats as targets."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tfkiln.backends.target import Exporter, option

if TYPE_CHECKING:
    from tfkiln.ir import Module


@dataclass(frozen=True, kw_only=True)
class SavedModel(Exporter):
    key = "savedmodel"

    strip_debug_info: bool = option(False, "drop internal names.")

    def write(self, module: Module, path: Path) -> None:
        from tfkiln.backends.tensorflow.saved_model import write_saved_model

        write_saved_model(module, path, self.strip_debug_info)

    def outputs(self, path: Path) -> list[Path]:
        return [path, path / "saved_model.pb", path / "saved_model.pbtxt", *path.glob("variables/*")]


@dataclass(frozen=True, kw_only=True)
class GraphDef(Exporter):
    key = "graphdef"
    suffixes = (".pb", ".pbtxt")

    strip_debug_info: bool = option(False, "drop internal names.")

    def write(self, module: Module, path: Path) -> None:
        from tfkiln.backends.tensorflow.graphs import write_graph_def

        write_graph_def(module, path, self.strip_debug_info)
