"""Model files become modules of `tf.*` functions."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from tfkiln.errors import Error
from tfkiln.importers.identifying import format_of
from tfkiln.importers.locating import locate
from tfkiln.importers.shapes import ShapeSpec, parse_shape
from tfkiln.ir import Module

__all__ = ["import_model"]


def import_model(
    path: str | Path,
    *,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeSpec] | None = None,
    weights: Path | None = None,
    with_gradients: bool = False,
) -> Module:
    """Import what the chosen outputs reach: those of one signature, of all, or the tensors named.

    Only a Keras file takes `weights`, or needs the inputs' `shapes` in order to be read.
    """
    file = locate(Path(path))
    format = format_of(file)
    tags, inputs, outputs = ([names] if isinstance(names, str) else names for names in (tags, inputs, outputs))
    if format == "keras":
        from tfkiln.importers.keras import import_keras

        given = {name: parse_shape(name, spec) for name, spec in (shapes or {}).items()}
        return import_keras(file, weights, signature, inputs, outputs, given)
    if weights:
        raise Error(f"{file} is not a Keras file, so it has its own weights. Leave out --weights.")
    if format == "tensorflow":
        from tfkiln.importers.tensorflow.files import import_tensorflow

        return import_tensorflow(file, signature, tags, inputs, outputs, with_gradients)
    if format == "tflite":
        from tfkiln.importers.tflite import import_tflite

        return import_tflite(file, signature, inputs, outputs)
    if inputs or outputs:
        raise Error(f"a .{format} file is cut only at its signatures. Leave out --input and --output.")
    if format == "stablehlo":
        from tfkiln.importers.stablehlo import import_stablehlo

        return import_stablehlo(file, signature)
    from tfkiln.importers.mlir.modules import import_mlir

    return import_mlir(file, signature)
