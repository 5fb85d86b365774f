"""Writes `.tflite` files that need nothing but LiteRT's builtin operators."""

from pathlib import Path
from typing import Any

from tfkiln.backends.tflite.converter import to_tfl
from tfkiln.backends.tflite.options import Options
from tfkiln.backends.tflite.serialise import serialise
from tfkiln.files import staged
from tfkiln.formats.flatbuffer_model import write_model
from tfkiln.ir import Module

__all__ = ["Options", "to_tfl", "write_tflite"]


def write_tflite(core_module: Module, path: Path, **options: Any) -> None:
    """`options` are the fields of `Options`."""
    chosen = Options(**options)
    model, buffers = serialise(to_tfl(core_module, chosen), chosen.strip_debug_info)
    with staged(path) as draft:
        write_model(model, buffers, draft)
