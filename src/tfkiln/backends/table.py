"""Every back end, by the name that users give."""

import logging
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from tfkiln.backends.mlir.target import Mlir
from tfkiln.backends.native.target import CLibrary, Native
from tfkiln.backends.reference.target import Reference
from tfkiln.backends.target import Backend, Exporter
from tfkiln.backends.tensorflow.target import GraphDef, SavedModel
from tfkiln.backends.tflite.target import TFLite
from tfkiln.backends.xla.target import StableHlo, Xla
from tfkiln.errors import Error, check_choice, did_you_mean

BACKENDS: dict[str, type[Backend]] = {each.key: each for each in (Native, Xla, Reference)}
"""The fastest comes first, since `auto` takes the first that is installed."""
EXPORTERS: dict[str, type[Exporter]] = {
    each.key: each for each in (TFLite, CLibrary, StableHlo, SavedModel, GraphDef, Mlir)
}


def backend_named(name: str, **options: Any) -> Backend:
    check_choice("back end", name, ["auto", *BACKENDS])
    if name != "auto":
        return BACKENDS[name](**options)
    if options.get("replicas", 1) != 1:
        return Xla(**options)
    fastest = next(each for each in BACKENDS.values() if each.is_installed())
    if fastest is not Native:
        _say_once_that_it_is_slow(fastest.key)
    return fastest(**options)


@cache
def _say_once_that_it_is_slow(name: str) -> None:
    logging.getLogger("tfkiln").warning(
        f"using the {name} back end. For more speed, install a C compiler, or run: pip install 'tfkiln[cross]'"
    )


def exporter_for(path: Path, name: str | None, options: Mapping[str, Any]) -> Exporter:
    """Without a `name`, the suffix of `path` decides."""
    name = name or next((each.key for each in EXPORTERS.values() if path.suffix.lower() in each.suffixes), None)
    if name is None:
        raise Error(f"the name {path.name!r} does not say what to write. Add --to with one of {', '.join(EXPORTERS)}.")
    check_choice("target", name, list(EXPORTERS))
    known = [field.name for field in fields(EXPORTERS[name])]
    if unknown := min(options.keys() - known, default=None):
        hint = did_you_mean(unknown, known) or " Leave it out."
        raise Error(f"the {name} target has no option {unknown} (--{unknown.replace('_', '-')}).{hint}")
    return EXPORTERS[name](**options)
