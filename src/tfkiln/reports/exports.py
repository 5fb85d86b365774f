"""Calls an export with its model's own feeds, and gives the results in its model's terms."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.api import load, load_library
from tfkiln.backends.table import EXPORTERS
from tfkiln.core.quantized import Grid
from tfkiln.errors import Error, import_extra
from tfkiln.formats.flatbuffer_micro import DESCRIPTION, needs_of
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.ir import Array
from tfkiln.ir.dtypes import dtype_named
from tfkiln.reports.samples import Feed


@dataclass(frozen=True)
class ExportedSignature:
    """A GraphDef adds a port to each name. The grids are those of the inputs and outputs that are levels."""

    call: Callable[[Feed], Mapping[str, Array]]
    port: str = ""
    input_grids: Mapping[str, Grid] = field(default_factory=dict)
    output_grids: Mapping[str, Grid] = field(default_factory=dict)

    def grids_for(self, feed: Feed) -> dict[str, Grid]:
        return _of_floats(self.input_grids, feed)

    def as_taken(self, feed: Feed) -> Feed:
        grids = self.grids_for(feed)
        return {self._name(name): grids[name].levels(x) if name in grids else x for name, x in feed.items()}

    def results(self, feed: Feed, like: Mapping[str, Array]) -> dict[str, Array]:
        given, grids = self.call(self.as_taken(feed)), _of_floats(self.output_grids, like)
        results = {name: given[self._name(name)] for name in like if self._name(name) in given}
        return {name: grids[name].reals(y) if name in grids else y for name, y in results.items()}

    def _name(self, name: str) -> str:
        return name if ":" in name else name + self.port


def is_library(artifact: Path) -> bool:
    return (artifact / "Makefile").exists()


def is_stablehlo(artifact: Path) -> bool:
    if not artifact.is_file():
        return False
    with artifact.open("rb") as file:
        return file.read(64).startswith((b"ML\xefR", b"module @model attributes {jax."))


def exported_signatures(artifact: Path) -> dict[str, ExportedSignature]:
    if is_stablehlo(artifact):
        return _on_xla(artifact)
    if artifact.suffix == ".tflite":
        return _on_micro(artifact) if runs_on_micro(artifact) else _on_litert(artifact)
    for exporter in EXPORTERS.values():
        if artifact.suffix in exporter.suffixes and artifact.suffix not in (".pb", ".pbtxt", ".mlir", ".stablehlo"):
            raise Error(f"verify cannot run the files of the {exporter.key} target. Compare them in their own runtime.")
    compiled = load_library(artifact) if is_library(artifact) else load(artifact).compile("reference")
    port = ":0" if artifact.suffix in (".pb", ".pbtxt") else ""
    return {key: ExportedSignature(call, port) for key, call in compiled.signatures.items()}


def _on_xla(path: Path) -> dict[str, ExportedSignature]:
    import_extra("jax", "xla")
    from tfkiln.backends.xla.exported import ExportedModule

    module = ExportedModule(path)
    return {key: ExportedSignature(partial(module.call, name)) for key, name in module.signatures.items()}


def runs_on_micro(artifact: Path) -> bool:
    """Whether it was written for TFLite Micro, and that is installed."""
    is_possible = artifact.suffix == ".tflite" and importlib.util.find_spec("tflite_micro") is not None
    return is_possible and read_model(artifact)[0]["description"] == DESCRIPTION


def _on_micro(path: Path) -> dict[str, ExportedSignature]:
    """In just the arena that was reported for it."""
    runtime, (model, _) = importlib.import_module("tflite_micro.python.tflite_micro.runtime"), read_model(path)
    (signature,), subgraph = model["signature_defs"], model["subgraphs"][0]
    inputs, outputs = (
        {end["name"]: list(subgraph[side]).index(end["tensor_index"]) for end in signature[side] or ()}
        for side in ("inputs", "outputs")
    )
    try:
        micro = runtime.Interpreter.from_file(str(path), arena_size=needs_of(model).arena_bytes)
    except RuntimeError as error:
        raise Error(f"TFLite Micro cannot load {path}: {error}. Upgrade it, or convert the model again.") from error

    def call(feed: Feed) -> dict[str, Array]:
        try:
            for name, place in inputs.items():
                micro.set_input(np.asarray(feed[name], order="C"), place)
            micro.invoke()
        except (RuntimeError, ValueError) as error:
            raise Error(f"TFLite Micro fails on inputs that the model takes: {error}") from error
        return {name: micro.get_output(place) for name, place in outputs.items()}

    def grids(side: str) -> dict[str, Grid]:
        tensors = {end["name"]: subgraph["tensors"][end["tensor_index"]] for end in signature[side] or ()}
        return {
            name: Grid(float(grid["scale"][0]), int(grid["zero_point"][0]), dtype_named(tensor["type"]))
            for name, tensor in tensors.items()
            if (grid := tensor["quantization"])
        }

    return {signature["signature_key"]: ExportedSignature(call, "", grids("inputs"), grids("outputs"))}


def _on_litert(path: Path) -> dict[str, ExportedSignature]:
    litert = import_extra("ai_edge_litert.interpreter", "tflite")
    try:
        interpreter = litert.Interpreter(str(path))
    except ValueError as error:
        raise Error(f"LiteRT cannot load {path}: {error} Convert the model again.") from error

    def signature(key: str) -> ExportedSignature:
        def call(feed: Feed) -> Any:
            try:
                return interpreter.get_signature_runner(key)(**feed)
            except (RuntimeError, ValueError) as error:
                raise Error(f"LiteRT fails on inputs that the model takes: {error}") from error

        runner = interpreter.get_signature_runner(key)
        return ExportedSignature(call, "", _grids(runner.get_input_details()), _grids(runner.get_output_details()))

    return {key: signature(key) for key in interpreter.get_signature_list()}


def _grids(ends: Mapping[str, Any]) -> dict[str, Grid]:
    return {
        name: Grid(scale, zero_point, dtype_named(np.dtype(end["dtype"]).name))
        for name, end in ends.items()
        for scale, zero_point in [end["quantization"]]
        if scale
    }


def _of_floats(grids: Mapping[str, Grid], arrays: Mapping[str, Array]) -> dict[str, Grid]:
    return {name: grid for name, grid in grids.items() if name in arrays and arrays[name].dtype.kind == "f"}
