"""`tfkiln inspect`."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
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
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.formats.flatbuffer_runtimes import Runtime, oldest_runtime
from tfkiln.ir import OPEN, Function, Module, Op, Role, Signature, Stage, TensorType
from tfkiln.ir.cloning import clone_function, clone_module
from tfkiln.reports.tables import size_text, table
from tfkiln.rewrite.passes import collector_paused, run_passes

_VARIABLES_SHOWN = 12


def inspect(model: Model, target: str | None, bounds: Mapping[str, int]) -> dict[str, Any]:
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
        signatures[key]["placement"] = _placement(prepared, lowered) if lowered else {}
    goal = "compiling"
    runtimes = {}
    if isinstance(source_file := model._module.attachments, TfliteAttachments):
        runtimes["this file"] = source_file.oldest_runtime
    if target and not blockers:
        goal, blockers, runtime = _trial_export(model, target, bounds)
        runtimes |= {"the converted file": runtime} if runtime else {}
    return {
        "signatures": signatures,
        "ops": _counts(prepared.walk()),
        "variables": _variables(model._module, prepared),
        "runtimes": {file: runtime._asdict() for file, runtime in runtimes.items()},
        "goal": goal,
        "blockers": [asdict(blocker) for blocker in dict.fromkeys(blockers)],
    }


def _signature(signature: Signature, source: Function, lowered: Function | None, bounds: Mapping[str, int]) -> Any:
    function = lowered or source
    return {
        "inputs": {name: _type(value.type) for name, value in zip(signature.inputs, function.arguments, strict=False)},
        "outputs": {name: _type(value.type) for name, value in zip(signature.outputs, function.results, strict=False)},
        "writes": list(signature.writes),
        "layers": _layers(source),
        "core_ops": _counts(lowered.walk()) if lowered else {},
        "memory": _memory(lowered, bounds) if lowered else [],
    }


def _type(type: TensorType) -> dict[str, Any]:
    """A size that depends on data has no name that would mean anything to the user."""
    sizes = type.dims and [
        OPEN if any(name[0] == "_" for name in getattr(dim, "symbols", ())) else dim for dim in type.dims
    ]
    shape = None if sizes is None else [dim if isinstance(dim, int) else str(dim) for dim in sizes]
    return {"dtype": type.dtype.name, "shape": shape}


def _counts(ops: Iterable[Op]) -> dict[str, int]:
    counted = (op.kind.removesuffix("Region") for op in ops if op.role not in (Role.TERMINATOR, Role.CONSTANT))
    return dict(Counter(counted).most_common())


def _layers(function: Function) -> list[dict[str, Any]]:
    """The function's ops grouped by name scope, each group with those that feed it."""
    ops = [op for op in function.walk() if op.role not in (Role.TERMINATOR, Role.CONSTANT)]
    scopes = {op: op.location.layer.rpartition("/")[0] or str(op.location) for op in ops}
    members: dict[str, list[Op]] = {}
    for op in ops:
        members.setdefault(scopes[op], []).append(op)
    return [
        {
            "name": scope,
            "ops": _counts(group),
            "after": sorted({scopes[v.op] for op in group for v in op.operands if v.op in scopes and v.op} - {scope}),
        }
        for scope, group in members.items()
    ]


def _memory(function: Function, bounds: Mapping[str, int]) -> list[dict[str, Any]]:
    profile = memory_profile(function.body, bounds)
    return [{"layer": str(op.location), "bytes": live} for op, live in profile.items() if op.role is not Role.CONSTANT]


def _placement(prepared: Module, function: Function) -> dict[str, Any]:
    placement = {}
    for backend in [key for key in BACKENDS if key != "reference"]:
        with collector_paused():
            found = BACKENDS[backend]().partition(_as_compiled(prepared, function, BACKENDS[backend]()))
        placement[backend] = {
            "clusters": [_counts(cluster.walk()) for cluster in found.clusters],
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
    return [{"name": name, **_type(v.type), "mutable": name in mutable} for name, v in module.variables.items()]


def _trial_export(model: Model, target: str, bounds: Mapping[str, int]) -> tuple[str, list[Blocker], Runtime | None]:
    """The surest way to know whether a target takes a model is to write it."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model.convert(path := Path(scratch) / "model", target, bounds=bounds)
        except BlockedError as error:
            return error.goal, error.blockers, None
        return f"becoming {target}", [], oldest_runtime(read_model(path)[0]) if target == "tflite" else None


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
    counts = report["ops"]
    lines += [f"{sum(counts.values())} ops", "  " + ", ".join(f"{kind} {count}" for kind, count in counts.items())]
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
    blockers = [Blocker(**blocker) for blocker in report["blockers"]]
    lines.append(
        str(BlockedError(report["goal"], blockers)) if blockers else f"nothing keeps this model from {report['goal']}"
    )
    return "\n".join(lines)
