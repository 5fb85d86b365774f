"""`tfkiln verify`: an export against the model that it came from, which the reference back end runs."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.api import Model, load
from tfkiln.errors import Error, InvalidError
from tfkiln.ir import Array, Role
from tfkiln.reports.comparison import Comparison, compare, settle_doubts
from tfkiln.reports.coverage import Coverage, vocabulary_of
from tfkiln.reports.exports import ExportedSignature, exported_signatures, is_library, is_stablehlo, runs_on_micro
from tfkiln.reports.layer_errors import compare_layers
from tfkiln.reports.probe import Probe
from tfkiln.reports.recorded import read_recording, recorded_outputs, under_names
from tfkiln.reports.samples import Feed, accepted_feeds
from tfkiln.reports.tables import size_text, table
from tfkiln.runtime.compiled import Compiled
from tfkiln.runtime.feeds import gather_feed

_SHAPES_TRIED, _LAYERS_SHOWN = 3, 10
_FAITHFUL_DECIBELS = 90
"""Outputs as good as this differ only by the order of float32 sums."""


@dataclass
class _Call:
    """`outputs` are compared with the model's, and `recorded` with those that the user gave."""

    key: str
    feed: Feed
    outputs: dict[str, Comparison]
    recorded: dict[str, Comparison]


def verify(
    model: Model, artifact: Path, feed: Feed, tolerance: float, seed: int, expect: Path | None = None
) -> dict[str, Any]:
    if not artifact.exists():
        raise Error(f"there is no {artifact}. Write it with `tfkiln convert`.")
    original, exported, probe = model.compile("reference"), exported_signatures(artifact), _probe(model)
    if missing := [key for key in original.signatures if key not in exported]:
        raise Error(f"{artifact} has no signature {missing[0]!r}. Choose one of {list(exported)} with --signature.")
    recording = read_recording(expect) if expect else {}
    given = _given_feeds(original, feed, recording)
    gaps: list[str] = []
    feeds = given if recording else {}
    for key in () if recording else original.signatures:
        feeds[key] = given.get(key) or _made_up_feeds(model, original, probe, artifact, key, seed, gaps)
    calls = _compared_calls(original, exported, feeds, recording, tolerance, probe)
    if probe:
        halves = [half for call in calls for half in (call.outputs, call.recorded)]
        settle_doubts(halves, partial(_trial, probe, calls, tolerance))
    files = [artifact] if artifact.is_file() else [path for path in artifact.rglob("*") if path.is_file()]
    report: dict[str, Any] = _report(calls, gaps) | {"bytes": sum(path.stat().st_size for path in files)}
    report["on_micro"] = runs_on_micro(artifact)
    is_faithful = all(row["agrees"] and (row["snr_db"] or math.inf) > _FAITHFUL_DECIBELS for row in report["outputs"])
    if is_faithful or not _can_be_read(artifact) or not probe:
        return report
    return report | compare_layers(
        model, artifact, exported, {key: each[:_SHAPES_TRIED] for key, each in feeds.items()}
    )


def _probe(model: Model) -> Probe | None:
    """None for a model that can only be lowered once it is fed, as when a rank is unknown."""
    try:
        return Probe(model._core())
    except Error:
        return None


def _can_be_read(artifact: Path) -> bool:
    return not is_library(artifact) and not is_stablehlo(artifact)


def _given_feeds(original: Compiled, feed: Feed, recording: Mapping[str, Array]) -> dict[str, list[Feed]]:
    """For the signatures that take the user's inputs."""
    found = {}
    for key, signature in original.signatures.items():
        signature.prepare()
        whole = feed or under_names(recording, signature.inputs)
        is_for_it = whole.keys() == signature.inputs.keys() or (whole and len(original.signatures) == 1)
        if is_for_it and (feed or recording):
            found[key] = [dict(zip(signature.inputs, gather_feed(whole, signature.inputs, {}), strict=True))]
    taken = {key: list(signature.inputs) for key, signature in original.signatures.items()}
    if feed and not found:
        raise Error(f"no signature takes {list(feed)}. Feed the inputs of one of {taken}.")
    if recording and not found:
        raise Error(f"--expect needs the inputs that gave those outputs. Give --feed, or add {taken} to the file.")
    if recording and len(found) > 1:
        raise Error(f"several signatures take these inputs. Choose one of {list(found)} with --signature.")
    return found


def _made_up_feeds(
    model: Model, original: Compiled, probe: Probe | None, artifact: Path, key: str, seed: int, gaps: list[str]
) -> list[Feed]:
    """Adds to `gaps` what they do not reach."""
    signature = original.signatures[key]
    feeds = list(itertools.islice(accepted_feeds(signature.inputs, signature, seed), _SHAPES_TRIED))
    if probe is None or not (probe.tables or probe.choices or any(x.dtype == object for x in feeds[0].values())):
        return feeds
    tables = _constants_of(artifact) if probe.tables else []
    coverage = Coverage(probe, key, signature.inputs, tables, vocabulary_of(model._module), seed)
    with suppress(InvalidError):  # A stateful model may take a feed at one time and not at another.
        for feed in feeds:
            coverage.call(feed)
    feeds += coverage.more_feeds(feeds[0])
    gaps += [gap for gap in coverage.gaps() if gap not in gaps]
    return feeds


def _constants_of(artifact: Path) -> list[Array]:
    with suppress(Error):
        if _can_be_read(artifact):
            module = load(artifact)._module
            values = [op.attrs.get("value") for op in module.walk() if op.role is Role.CONSTANT]
            values += [variable.load() for variable in module.variables.values() if variable.load]
            return [value for value in values if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
    return []


def _compared_calls(
    original: Compiled,
    exported: Mapping[str, ExportedSignature],
    feeds: Mapping[str, Sequence[Feed]],
    recording: Mapping[str, Array],
    tolerance: float,
    probe: Probe | None,
) -> list[_Call]:
    """The first feeds are run twice, and the very first again at the end, which shows state that is lost or leaked."""
    is_random, is_stateful = (probe.is_random, probe.is_stateful) if probe else (False, True)
    drawn = {key: _random_outputs(original, key, each[0]) if is_random else set() for key, each in feeds.items()}
    original.reset()
    calls: list[_Call] = []
    for key, samples in feeds.items():
        twice = [sample for sample in samples[:_SHAPES_TRIED] for _ in range(2)]
        for feed in [*twice, *samples[_SHAPES_TRIED:], samples[0]]:
            if is_stateful or not calls or calls[-1].feed is not feed:
                wanted = original.signatures[key](feed)
            got = exported[key].results(feed, like=wanted)
            outputs = {
                name: _of_random(want, got.get(name)) if name in drawn[key] else compare(want, got.get(name), tolerance)
                for name, want in wanted.items()
            }
            expected = recorded_outputs(recording, feed, wanted) if recording and not calls else {}
            recorded = {name: compare(want, got.get(name), tolerance) for name, want in expected.items()}
            calls.append(_Call(key, feed, outputs, recorded))
    return calls


def _random_outputs(original: Compiled, key: str, feed: Feed) -> set[str]:
    """Those that differ between runs from the same state."""
    runs = []
    for _ in range(4):
        original.reset()
        runs.append(original.signatures[key](feed))
    return {name for name in runs[0] if len({repr(run[name].tolist()) for run in runs}) > 1}


def _of_random(want: Array, got: Array | None) -> Comparison:
    is_alike = got is not None and (got.dtype, got.ndim) == (want.dtype, want.ndim)
    return Comparison(want.shape, "is random") if is_alike else compare(want, got, 0)


def _trial(
    probe: Probe, calls: Sequence[_Call], tolerance: float, number: int
) -> Iterator[tuple[Mapping[str, Comparison], Mapping[str, Array]]]:
    """A model with no state runs only the feeds that are in doubt, and each of them once."""
    probe.start_trial(number, tolerance)
    is_stateful, last = probe.is_stateful, dict[int, dict[str, Array]]()
    for call in calls:
        if is_stateful or any(each.doubts.size for each in (*call.outputs.values(), *call.recorded.values())):
            with suppress(InvalidError):
                if is_stateful or id(call.feed) not in last:
                    first = {key: y for key, y in last.items() if key == id(calls[0].feed)}
                    last = first | {id(call.feed): probe.call(call.key, call.feed)}
                yield from ((half, last[id(call.feed)]) for half in (call.outputs, call.recorded))


def _report(calls: Sequence[_Call], gaps: Sequence[str]) -> dict[str, Any]:
    rows, by_output = [], dict[tuple[str, str], list[Comparison]]()
    for key, group in itertools.groupby(calls, lambda call: call.key):
        for number, call in enumerate(group):
            for against, comparisons in (("model", call.outputs), ("recording", call.recorded)):
                for name, comparison in comparisons.items():
                    rows.append({"signature": key, "call": number, "output": name, "against": against})
                    rows[-1] |= comparison.as_row()
                    by_output.setdefault((key, name), []).append(comparison)
    gaps = list(gaps)
    for (_, name), history in by_output.items():
        if all(each.agrees and not each.compared for each in history):
            gaps.append(f"nothing of {name} could be compared: it {history[0].note}")
        elif all(each.agrees and (each.is_zero or not each.compared) for each in history):
            gaps.append(f"{name} was zero in every call")
    compared = sum(row["compared"] for row in rows)
    agrees = all(row["agrees"] for row in rows) and (compared > 0 or not rows)
    of_layers: dict[str, Any] = {"weight_bytes": None, "layers": [], "clipped": []}
    return {"agrees": agrees, "compared": compared, "outputs": rows, "gaps": gaps, **of_layers}


def as_text(report: Mapping[str, Any]) -> str:
    """Each output's worst call, the worst outputs first."""
    worst: dict[tuple[str, str], Any] = {}
    for row in sorted(report["outputs"], key=_badness):
        name = row["output"] if row["against"] == "model" else f"{row['output']} (recorded)"
        worst.setdefault((row["signature"], name), row)
    lines = table([*names, row["shape"], row["note"], _verdict(row)] for names, row in worst.items())
    if layers := report["layers"]:
        lines.append(f"the worst of {len(layers)} layers, each with the error that reaches it:")
        lines += table([row["layer"], f"{row['snr_db']:.0f} dB"] for row in layers[:_LAYERS_SHOWN])
    if clipped := report["clipped"]:
        lines.append("these clip, in the order that they run. Calibrate on inputs like the ones used here:")
        lines += table(
            [row["layer"], f"{row['share']:.2%} of its values", f"up to {row['reach']:.2g} times its range"]
            for row in clipped[:_LAYERS_SHOWN]
        )
    lines += [f"note: {gap}" for gap in report["gaps"]]
    size = size_text(report["bytes"]) + ", on TFLite Micro" * report["on_micro"]
    if weights := report["weight_bytes"]:
        size += f", {report['bytes'] / weights:.0%} of the model's {size_text(weights)} of weights"
    if not report["agrees"] and all(row["agrees"] for row in report["outputs"]):
        return "\n".join([*lines, "nothing could be compared. Give inputs that the model makes sense of with --feed"])
    calls = len({(row["signature"], row["call"]) for row in report["outputs"]})
    wrong = {row["against"] for row in report["outputs"] if not row["agrees"]}
    others = " and the ".join(sorted(wrong or {row["against"] for row in report["outputs"]} or {"model"}))
    return "\n".join(
        [*lines, f"the export ({size}) {'differs from' if wrong else 'agrees with'} the {others} over {calls} calls"]
    )


def _badness(row: Mapping[str, Any]) -> tuple[bool, bool, float]:
    return row["agrees"], not row["compared"], math.inf if row["snr_db"] is None else row["snr_db"]


def _verdict(row: Mapping[str, Any]) -> str:
    return "DIFFERS" if not row["agrees"] else "ok" if row["compared"] else "not compared"
