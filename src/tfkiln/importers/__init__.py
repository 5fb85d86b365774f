"""Model files become modules of `tf.*` functions."""

from collections.abc import Sequence
from pathlib import Path

from tfkiln.errors import Error
from tfkiln.importers.locating import locate
from tfkiln.ir import Module

__all__ = ["import_model"]


def import_model(
    path: str | Path,
    *,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    with_gradients: bool = False,
) -> Module:
    """Import what the chosen outputs reach: those of one signature, of all, or the tensors named."""
    file = locate(Path(path))
    suffix = file.suffix.lower()
    tags, inputs, outputs = ([names] if isinstance(names, str) else names for names in (tags, inputs, outputs))
    if suffix not in (".mlir", ".tflite", ".stablehlo"):
        from tfkiln.importers.tensorflow.files import import_tensorflow

        return import_tensorflow(file, signature, tags, inputs, outputs, with_gradients)
    if inputs or outputs:
        raise Error(f"a {suffix} file is cut only at its signatures. Leave out --input and --output.")
    if suffix == ".stablehlo":
        from tfkiln.importers.stablehlo import import_stablehlo

        return import_stablehlo(file, signature)
    if suffix == ".mlir":
        from tfkiln.importers.mlir.modules import import_mlir

        return import_mlir(file, signature)
    from tfkiln.importers.tflite import import_tflite

    return import_tflite(file, signature)
