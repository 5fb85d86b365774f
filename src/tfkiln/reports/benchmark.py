"""`tfkiln bench`."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import psutil

from tfkiln.api import Model
from tfkiln.backends.native.peaks import Peaks
from tfkiln.backends.table import BACKENDS
from tfkiln.errors import Error
from tfkiln.reports.layer_profile import profile_layers
from tfkiln.reports.samples import Feed, accepted_feeds
from tfkiln.reports.tables import size_text, table, time_text
from tfkiln.runtime.library import Library

_LAYERS_SHOWN = 10


def bench(
    model: Model, backends: Sequence[str] | None, feed: Feed, seconds: float, threads: int | None
) -> dict[str, Any]:
    if not feed:
        signature = model.compile("reference").default
        feed = next(accepted_feeds(signature.inputs, signature, seed=0))
    rows = {}
    for backend in backends or BACKENDS:
        try:
            rows[backend] = _measure(partial(model.compile, backend, threads=threads), feed, seconds)
        except Error as error:
            if backends:
                raise
            rows[backend] = {"refused": str(error)}
    layers = _profile(model, feed, threads) if "latency" in rows.get("native", ()) else {}
    seconds_by_layer = {name: layer.pop("seconds") for name, layer in layers.items()}
    return {"inputs": _shapes(feed), "backends": rows, "layers": seconds_by_layer, "work": layers}


def bench_library(library: Library, key: str, feed: Feed, seconds: float) -> dict[str, Any]:
    call = library.signatures[key]
    feed = feed or next(accepted_feeds(library.types(key, "inputs"), call, seed=0))
    rows = {"c": _measure(lambda: call, feed, seconds)}
    return {"inputs": _shapes(feed), "backends": rows, "layers": {}, "work": {}}


def _shapes(feed: Feed) -> dict[str, list[int]]:
    return {name: list(np.shape(value)) for name, value in feed.items()}


def _measure(start_up: Callable[[], Callable[[Feed], object]], feed: Feed, seconds: float) -> dict[str, Any]:
    process = psutil.Process()
    resident, start = process.memory_info().rss, time.perf_counter()
    run = start_up()
    run(feed)
    first = time.perf_counter() - start
    latency = median_seconds(lambda: run(feed), seconds)
    return {"latency": latency, "first_result": first, "memory": max(process.memory_info().rss - resident, 0)}


def _profile(model: Model, feed: Feed, threads: int | None) -> dict[str, dict[str, Any]]:
    layers = profile_layers(model, feed, threads)
    if not layers:
        return {}
    peaks = Peaks(threads)
    rows = {}
    for name, layer in layers.items():
        share = peaks.share(layer.work, max(layer.seconds, 1e-9))
        rows[name] = {"seconds": layer.seconds, **asdict(layer.work), "share": share.fraction, "limit": share.limit}
    return rows


def median_seconds(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def as_text(report: Mapping[str, Any]) -> str:
    measured = {backend: row for backend, row in report["backends"].items() if "refused" not in row}
    rows = [
        [backend, time_text(row["latency"]), time_text(row["first_result"]), size_text(row["memory"])]
        for backend, row in measured.items()
    ]
    lines = ["inputs: " + ", ".join(f"{name} {shape}" for name, shape in report["inputs"].items())]
    lines += table([["back end", "latency", "first result", "memory added"], *rows])
    lines += [
        f"  {backend}: {row['refused']}" for backend, row in report["backends"].items() if backend not in measured
    ]
    if layers := sorted(report["layers"].items(), key=lambda item: -item[1]):
        total = sum(seconds for _, seconds in layers) or 1
        shares = {name: f"{work['share']:4.0%} of {work['limit']}" for name, work in report["work"].items()}
        lines.append("slowest layers, in native code, with their share of this machine's peak")
        lines += table(
            [f"{seconds / total:4.0%}", time_text(seconds), shares[name], name]
            for name, seconds in layers[:_LAYERS_SHOWN]
        )
    return "\n".join(lines)
