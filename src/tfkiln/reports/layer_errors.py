"""Where an export loses precision: the result of each convolution and matrix product, against the model's own.

The export is read back and interpreted, so that this sees inside loops and branches, whatever the format.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln import pipeline
from tfkiln.analysis.noise import SignalToNoise
from tfkiln.api import Model, load
from tfkiln.errors import Error
from tfkiln.ir import Array, Module, Op, Value
from tfkiln.ir.attributes import attribute_key
from tfkiln.passes.quantize.ranges import observe
from tfkiln.passes.quantize.units import LAYERS
from tfkiln.reports.clipping import Clipping
from tfkiln.reports.exports import ExportedSignature
from tfkiln.reports.samples import Feed
from tfkiln.runtime.calibration import interpreted

_MOST_DECIBELS = 200
"""JSON has no infinities."""


def _with_its_scales(layer: Op) -> Value:
    """In a `.tflite` file, a dense layer with narrow weights leaves their scales to a product under its own name."""
    user = layer.result.sole_user
    return (
        user.result
        if user and user.name == "core.mul" and user.location.layer == layer.location.layer
        else layer.result
    )


class _Watched:
    """Modifies the core module that it is given."""

    def __init__(self, module: Module) -> None:
        self._seen: dict[str, list[Array]] = {}
        for op in list(module.walk()):
            if op.name in LAYERS and op.location.layer:
                observe(_with_its_scales(op), self._seen.setdefault(op.location.layer, []).append)
        self._compiled = interpreted(module)

    def layer_results(self, key: str, feed: Feed) -> dict[str, Array]:
        """By name and flat, with the iterations of a loop one after another."""
        for arrays in self._seen.values():
            arrays.clear()
        self._compiled.signatures[key](feed)
        return {name: np.concatenate(arrays, axis=None) for name, arrays in self._seen.items() if arrays}


def compare_layers(
    model: Model, artifact: Path, signatures: Mapping[str, ExportedSignature], feeds: Mapping[str, Sequence[Feed]]
) -> dict[str, Any]:
    """Layers are paired by name, and come worst first."""
    core = model._core()
    constants = [op.attrs["value"] for op in core.walk() if op.name == "core.constant"]
    weight_bytes = sum({attribute_key(array): array.nbytes for array in constants}.values())
    original, noises = _Watched(core), defaultdict[str, SignalToNoise](SignalToNoise)
    clipping = Clipping()
    with suppress(Error):  # LiteRT runs a few ops that tfkiln cannot read. The outputs are still worth reporting.
        # Optimising would fold the export's scales into its layers.
        module = pipeline.lower(pipeline.prepare(load(artifact)._module))
        clipping.watch(module)
        exported = _Watched(module)
        for key, samples in feeds.items():
            for feed in samples:
                for fed, grid in signatures[key].grids_for(feed).items():
                    clipping.record_reals(f"the input {fed}", grid, feed[fed])
                as_exported = signatures[key].as_taken(feed)
                wanted, got = original.layer_results(key, feed), exported.layer_results(key, as_exported)
                for spelling, result in got.items():
                    name = next((name for name in _former_names(spelling) if name in wanted), None)
                    if name and wanted[name].size == result.size:
                        noises[name].add(wanted[name], result)
    ratios = {name: max(-_MOST_DECIBELS, min(measured.decibels, _MOST_DECIBELS)) for name, measured in noises.items()}
    layers = [{"layer": name, "snr_db": ratios[name]} for name in sorted(ratios, key=ratios.__getitem__)]
    return {"weight_bytes": weight_bytes, "layers": layers, "clipped": clipping.rows()}


def _former_names(name: str) -> Iterator[str]:
    """Reading a loop back adds scopes. TensorFlow's converter joins the names of fused ops, and may add a digit."""
    for part in [*name.split(";"), *re.sub(r"\d$", "", name).split(";")]:
        scopes = part.split("/")
        yield from ("/".join(scopes[start:]) for start in range(len(scopes)))
