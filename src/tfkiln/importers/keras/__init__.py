"""Reads Keras files without Keras. Each layer is spelt in `tf.*` ops, so that the rest is as for any other model.

`files` opens the container, `architecture` parses the layers and `weights` hands them their arrays. `steps` unfolds
nested models, `signature` chooses the ends, and `tracing` calls the functions in `layers`, which build a `graph`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tfkiln.errors import Error
from tfkiln.importers.keras.architecture import parse
from tfkiln.importers.keras.files import Saved, opened
from tfkiln.importers.keras.signature import KEY, SignatureBuilder
from tfkiln.importers.keras.tracing import MISFITS
from tfkiln.importers.keras.weights import attach_weights
from tfkiln.ir import Module, Shape


def import_keras(
    path: Path,
    weights: Path | None,
    signature: str | None,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    shapes: Mapping[str, Shape],
) -> Module:
    if signature not in (None, KEY):
        raise Error(f"there is no signature {signature!r}. A Keras file has one, {KEY}.")
    with opened(path, weights) as saved:
        return import_saved(saved, path, inputs, outputs, shapes)


def import_saved(
    saved: Saved, path: Path, inputs: Sequence[str] | None, outputs: Sequence[str] | None, shapes: Mapping[str, Shape]
) -> Module:
    try:
        model, recorded = parse(saved.architecture, saved.version[0])
        if model.network is None:
            raise Error(
                f"{path} holds a subclassed model, {model.class_name}, whose layers are joined by Python code that is "
                "not in the file. Where that class is defined, call model.export('exported'), and load that folder."
            )
        attach_weights(model, saved)
        return SignatureBuilder(model, saved.version, recorded, shapes).build(inputs, outputs)
    except (*MISFITS, RecursionError) as error:
        raise Error(f"{path} is damaged: its layers do not fit together. Save it again.") from error
