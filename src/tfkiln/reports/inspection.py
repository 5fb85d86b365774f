"""`tfkiln inspect`."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tfkiln import pipeline
from tfkiln.analysis.memory import memory_profile
from tfkiln.api import Model
from tfkiln.backends.table import BACKENDS
from tfkiln.backends.target import Backend
from tfkiln.errors import BlockedError, Blocker, Error
from tfkiln.formats.attachments import TfliteAttachments
from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_micro import Needs, needs_of
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.formats.flatbuffer_runtimes import oldest_runtime
from tfkiln.ir import Function, Module, Role, Signature, Stage
from tfkiln.ir.cloning import clone_function, clone_module
from tfkiln.reports.layers import counts, described, layers
from tfkiln.reports.tables import size_text, table
from tfkiln.rewrite.passes import collector_paused, run_passes

_VARIABLES_SHOWN = 12


def inspect(model: Model, target: str | None, bounds: Mapping[str, int], profile: str | None = None) -> dict[str, Any]:
    target = target or ("tflite" if profile else None)
    with collector_paused():
        prepared = pipeline.prepare(model._module)
    blockers = [blocker for key, error in prepared.refused.items() for blocker in pipeline.blockers_of(key, error)]
    signatures = {}
    for key, signature in prepared.signatures.items():
        source = prepared.functions[signature.function]
        try:
            lowered = pipeline.specialise(prepared, signature.function)
        except Error as error:
            blockers += pipeline.blockers_of(key, error)
            lowered = None
        signatures[key] = _signature(signature, source, lowered, bounds)
        signatures[key]["layers"] = layers(prepared, signature.function, bounds)
        signatures[key]["placement"] = _placement(prepared, lowered) if lowered else {}
    goal = "compiling"
    runtimes, micro = {}, None
    if isinstance(source_file := model._module.attachments, TfliteAttachments):
        runtimes["this file"] = source_file.oldest_runtime
    if target and not blockers:
        goal, blockers, file = _trial_export(model, target, bounds, profile)
        runtimes |= {"the converted file": oldest_runtime(file)} if file else {}
        micro = needs_of(file)._asdict() if file and profile else None
    return {
        "signatures": signatures,
        "ops": counts(prepared.walk()),
        "variables": _variables(model._module, prepared),
        "runtimes": {file: runtime._asdict() for file, runtime in runtimes.items()},
        "micro": micro,
        "goal": goal,
        "blockers": [asdict(blocker) for blocker in dict.fromkeys(blockers)],
    }


def _signature(signature: Signature, source: Function, lowered: Function | None, bounds: Mapping[str, int]) -> Any:
    function = lowered or source
    return {
        "inputs": {
            name: described(value.type) for name, value in zip(signature.inputs, function.arguments, strict=False)
        },
        "outputs": {
            name: described(value.type) for name, value in zip(signature.outputs, function.results, strict=False)
        },
        "writes": list(signature.writes),
        "core_ops": counts(lowered.walk()) if lowered else {},
        "memory": _memory(lowered, bounds) if lowered else [],
    }


def _memory(function: Function, bounds: Mapping[str, int]) -> list[dict[str, Any]]:
    profile = memory_profile(function.body, bounds)
    return [{"layer": str(op.location), "bytes": live} for op, live in profile.items() if op.role is not Role.CONSTANT]


def _placement(prepared: Module, function: Function) -> dict[str, Any]:
    placement = {}
    for backend in [key for key in BACKENDS if key != "reference"]:
        with collector_paused():
            found = BACKENDS[backend]().partition(_as_compiled(prepared, function, BACKENDS[backend]()))
        placement[backend] = {
            "clusters": [counts(cluster.walk()) for cluster in found.clusters],
            "host": [
                {"layer": str(op.location), "op": op.location.kind, "reason": why} for op, why in found.on_host.items()
            ],
        }
    return placement


def _as_compiled(prepared: Module, function: Function, backend: Backend) -> Function:
    """A back end's own passes concern tables, which only a model with an initializer has."""
    if not (prepared.initializer and prepared.stage is Stage.PREPARED and backend.tf_passes()):
        return clone_function(function)
    module = clone_module(prepared)
    run_passes(module, backend.tf_passes())
    return pipeline.specialise(module, function.name)


def _placement_text(backend: str, placement: Mapping[str, Any]) -> list[str]:
    sizes = [sum(cluster.values()) for cluster in placement["clusters"]]
    if not placement["host"]:
        return [f"  on {backend}, all {sum(sizes)} core ops are compiled"]
    by_reason: dict[str, Counter[str]] = {}
    for op in placement["host"]:
        by_reason.setdefault(op["reason"], Counter())[op["op"]] += 1
    reasons = [f"    {', '.join(kinds)}: {reason}" for reason, kinds in by_reason.items()]
    return [f"  on {backend}, {sum(sizes)} core ops are compiled, in clusters of {sizes}, and the host runs", *reasons]


def _variables(module: Module, prepared: Module) -> list[dict[str, Any]]:
    mutable = {name for entry in prepared.entry_points() for name in (*entry.reads, *entry.writes)}
    return [{"name": name, **described(v.type), "mutable": name in mutable} for name, v in module.variables.items()]


def _trial_export(
    model: Model, target: str, bounds: Mapping[str, int], profile: str | None
) -> tuple[str, list[Blocker], Table | None]:
    """The surest way to know whether a target takes a model is to write it. A `.tflite` file is given back."""
    options: dict[str, Any] = {"profile": profile} if profile else {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model.convert(path := Path(scratch) / "model", target, bounds=bounds, **options)
        except BlockedError as error:
            return error.goal, error.blockers, None
        goal = "running on TFLite Micro" if profile else f"becoming {target}"
        return goal, [], read_model(path)[0] if target == "tflite" else None


def type_text(type: Mapping[str, Any]) -> str:
    return f"{type['dtype']}[{'...' if type['shape'] is None else ', '.join(map(str, type['shape']))}]"


def as_text(report: Mapping[str, Any]) -> str:
    lines = []
    for key, signature in report["signatures"].items():
        lines.append(f"signature {key}")
        sides = (("input", signature["inputs"]), ("output", signature["outputs"]))
        lines += table([side, name, type_text(type)] for side, types in sides for name, type in types.items())
        if any(type["shape"] is None for type in signature["inputs"].values()):
            lines.append("  a call compiles for the ranks that it feeds; give them with --shape to see that below")
        for backend, placement in signature["placement"].items():
            lines += _placement_text(backend, placement)
        if peak := max(signature["memory"], key=lambda step: step["bytes"], default=None):
            lines.append(f"  memory peaks at {size_text(peak['bytes'])} in {peak['layer']}, with unbounded sizes at 1")
    ops = report["ops"]
    lines += [f"{sum(ops.values())} ops", "  " + ", ".join(f"{kind} {count}" for kind, count in ops.items())]
    variables = sorted(report["variables"], key=lambda variable: not variable["mutable"])
    lines.append(f"{len(variables)} variables, {sum(variable['mutable'] for variable in variables)} mutable")
    shown = variables[:_VARIABLES_SHOWN]
    lines += table([each["name"], type_text(each), "mutable" if each["mutable"] else "frozen"] for each in shown)
    if len(shown) < len(variables):
        lines.append(f"  and {len(variables) - len(shown)} more, which --json lists")
    for file, runtime in report["runtimes"].items():
        because = f", for {', '.join(runtime['because'])}" if runtime["because"] else ""
        lines.append(
            f"{file} needs LiteRT {runtime['litert']} or TensorFlow Lite {runtime['tensorflow']}, or later{because}"
        )
    if report["micro"]:
        lines.append(f"on TFLite Micro, the converted file needs {Needs(**report['micro'])}")
    blockers = [Blocker(**blocker) for blocker in report["blockers"]]
    lines.append(
        str(BlockedError(report["goal"], blockers)) if blockers else f"nothing keeps this model from {report['goal']}"
    )
    return "\n".join(lines)
