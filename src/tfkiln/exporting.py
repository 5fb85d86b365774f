"""Chooses a target's writer, and brings a module to the stage that it takes."""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tfkiln import pipeline
from tfkiln.errors import BlockedError, Error, check_choice, did_you_mean
from tfkiln.ir import Module
from tfkiln.rewrite.passes import Instruments
from tfkiln.shrinking import Shrinking
from tfkiln.tf.passes.custom_lists import keep_lists_custom
from tfkiln.tf.passes.ranks import assume_ranks, assume_vectors

_WRITERS = {
    "tflite": ("tflite", "write_tflite"),
    "c": ("native", "write_library"),
    "stablehlo": ("xla", "write_stablehlo"),
    "savedmodel": ("tensorflow", "write_saved_model"),
    "graphdef": ("tensorflow", "write_graph_def"),
    "mlir": ("mlir", "write_mlir"),
}
_SUFFIXES = {".tflite": "tflite", ".mlir": "mlir", ".pb": "graphdef", ".pbtxt": "graphdef", ".stablehlo": "stablehlo"}
_NEEDING_RANKS = ("tflite", "c", "stablehlo")
_KEEPING_UNKNOWN = ("allow_custom_ops", "allow_select_tf_ops", "legalize_custom_tensor_list_ops")


def export(
    module: Module,
    path: Path,
    target: str | None,
    shrinking: Shrinking,
    options: Mapping[str, Any],
    instruments: Instruments,
) -> None:
    target = target or _SUFFIXES.get(path.suffix.lower())
    if target is None:
        raise Error(f"the name {path.name!r} does not say what to write. Add --to with one of {', '.join(_WRITERS)}.")
    check_choice("target", target, list(_WRITERS))
    write = _writer(target, options)
    try:
        write(_lowered(module, target, shrinking, options, instruments), path)
    except BlockedError as error:
        if len(keys := [*module.signatures, *module.refused]) == 1:
            raise
        hint = f"Or keep one signature with --signature: {', '.join(keys)}."
        raise BlockedError(error.goal, error.blockers, hint) from None


def _lowered(
    module: Module, target: str, shrinking: Shrinking, options: Mapping[str, Any], instruments: Instruments
) -> Module:
    if options.get("stage") == "tf":
        if shrinking.is_wanted:
            raise Error("quantising and memory budgets come after the tf stage. Write the core stage instead.")
        return module
    keep_unknown = any(map(options.get, _KEEPING_UNKNOWN))
    early_passes = [assume_ranks] if target in _NEEDING_RANKS else []
    early_passes += [assume_vectors] if target == "c" else []
    early_passes += [keep_lists_custom] if options.get("legalize_custom_tensor_list_ops") else []

    def to_core(form: Module) -> Module:
        return pipeline.to_core(form, instruments, keep_unknown, before_lowering=early_passes)

    return shrinking.applied(module, to_core, target)


def _writer(target: str, options: Mapping[str, Any]) -> Callable[[Module, Path], object]:
    """A writer names its options as parameters, or as the fields of an `Options` beside it."""
    package = importlib.import_module(f"tfkiln.backends.{_WRITERS[target][0]}")
    write = getattr(package, _WRITERS[target][1])
    taken = list(inspect.signature(write).parameters)[2:]
    if taken == ["options"]:
        taken = list(inspect.signature(package.Options).parameters)
    for option in sorted(options.keys() - {*taken, "bounds"}):  # A target that allocates freely needs no bounds.
        hint = did_you_mean(option, taken) or " Leave it out."
        raise Error(f"the {target} target has no option {option} (--{option.replace('_', '-')}).{hint}")
    return functools.partial(write, **{name: value for name, value in options.items() if name in taken})
