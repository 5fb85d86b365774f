"""`tfkiln verify`: an export against the model that it came from, which the reference back end runs."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.analysis.noise import decibels
from tfkiln.api import Model
from tfkiln.errors import Error
from tfkiln.ir import Array
from tfkiln.reports.exports import exported_signatures, is_library, is_stablehlo
from tfkiln.reports.layer_errors import compare_layers
from tfkiln.reports.samples import Feed, accepted_feeds
from tfkiln.reports.tables import size_text, table
from tfkiln.runtime.feeds import gather_feed
from tfkiln.runtime.signatures import CompiledSignature

_SHAPES_TRIED, _LAYERS_SHOWN = 3, 10
_FAITHFUL_DECIBELS = 90
"""Outputs as good as this differ only by the order of float32 sums."""


def verify(model: Model, artifact: Path, feed: Feed, tolerance: float, seed: int) -> dict[str, Any]:
    """Each feed is run twice, and the first again at the end, which shows state that is lost or that should not be."""
    if not artifact.exists():
        raise Error(f"there is no {artifact}. Write it with `tfkiln convert`.")
    original, exported = model.compile("reference"), exported_signatures(artifact)
    taken = {key: list(signature.inputs) for key, signature in original.signatures.items()}
    if feed and len(taken) > 1 and all(feed.keys() != set(names) for names in taken.values()):
        raise Error(f"no signature takes {list(feed)}. Feed the inputs of one of {taken}.")
    feeds = {
        key: _samples(signature, feed, len(original.signatures) == 1, seed)
        for key, signature in original.signatures.items()
    }
    original.reset()
    rows = []
    for key, samples in feeds.items():
        if key not in exported:
            raise Error(f"{artifact} has no signature {key!r}. Choose one of {list(exported)} with --signature.")
        for call, sample in enumerate([*(sample for sample in samples for _ in range(2)), samples[0]]):
            wanted = original.signatures[key](sample)
            got = exported[key].results(sample, like=wanted)
            rows += [
                {"signature": key, "call": call, "output": name, **_compare(want, got.get(name), tolerance)}
                for name, want in wanted.items()
            ]
    files = [artifact] if artifact.is_file() else [path for path in artifact.rglob("*") if path.is_file()]
    report = {
        "agrees": all(row["agrees"] for row in rows),
        "bytes": sum(path.stat().st_size for path in files),
        "weight_bytes": None,
        "outputs": rows,
        "layers": [],
    }
    is_faithful = all(row["agrees"] and (row["snr_db"] or math.inf) > _FAITHFUL_DECIBELS for row in rows)
    if is_faithful or is_library(artifact) or is_stablehlo(artifact):
        return report
    pairs = {key: [(sample, exported[key].as_taken(sample)) for sample in samples] for key, samples in feeds.items()}
    return report | compare_layers(model, artifact, pairs)


def _samples(signature: CompiledSignature, feed: Feed, is_alone: bool, seed: int) -> list[Feed]:
    signature.prepare()
    if feed and (is_alone or feed.keys() == signature.inputs.keys()):
        return [dict(zip(signature.inputs, gather_feed(feed, signature.inputs, {}), strict=True))]
    return list(itertools.islice(accepted_feeds(signature.inputs, signature, seed), _SHAPES_TRIED))


def _compare(want: Array, got: Array | None, tolerance: float) -> dict[str, Any]:
    row = {"shape": list(want.shape), "error": None, "snr_db": None}
    got = None if got is None else np.asarray(got, object if want.dtype == object else None)
    if got is None or (got.dtype, got.shape) != (want.dtype, want.shape):
        return row | {"agrees": False, "note": "is missing" if got is None else f"is {got.dtype}{list(got.shape)}"}
    if want.dtype.kind in "biuO":
        wrong = int(np.sum(got != want))
        return row | {"agrees": not wrong, "note": f"{wrong} of {want.size} values differ" if wrong else "exact"}
    want, got = want.astype(np.complex128), got.astype(np.complex128)
    finite = np.isfinite(want)
    if not np.array_equal(finite, np.isfinite(got)) or not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return row | {"agrees": False, "note": "NaN or infinity in other places"}
    signal, noise = np.abs(want[finite]), np.abs(got[finite] - want[finite])
    error, largest = float(noise.max(initial=0)), float(signal.max(initial=0))
    snr = decibels([want], [got]) if error and largest else None
    note = f"off by {error:.2g}" + (f", {snr:.0f} dB" if snr is not None else "") if error else "exact"
    return row | {"agrees": error <= tolerance * largest + 1e-7, "error": error, "snr_db": snr, "note": note}


def as_text(report: Mapping[str, Any]) -> str:
    """Each output's worst call, the worst outputs first."""
    worst: dict[tuple[str, str], Any] = {}
    for row in sorted(
        report["outputs"], key=lambda row: (row["agrees"], math.inf if row["snr_db"] is None else row["snr_db"])
    ):
        worst.setdefault((row["signature"], row["output"]), row)
    lines = table(
        [*names, row["shape"], row["note"], "ok" if row["agrees"] else "DIFFERS"] for names, row in worst.items()
    )
    if layers := report["layers"]:
        lines.append(f"the worst of {len(layers)} layers, each with the error that reaches it:")
        lines += table([row["layer"], f"{row['snr_db']:.0f} dB"] for row in layers[:_LAYERS_SHOWN])
    size = size_text(report["bytes"])
    if weights := report["weight_bytes"]:
        size += f", {report['bytes'] / weights:.0%} of the model's {size_text(weights)} of weights"
    calls = len({(row["signature"], row["call"]) for row in report["outputs"]})
    verdict = "agrees with" if report["agrees"] else "differs from"
    return "\n".join([*lines, f"the export ({size}) {verdict} the model over {calls} calls"])
