"""Reads `.tflite` files. Each builtin is spelt in `tf.*` ops, so that the rest is as for any other model."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tfkiln.errors import Error
from tfkiln.formats.flatbuffer import Table
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.importers.tflite.subgraphs import ModelReader
from tfkiln.ir import Array, Module


def import_tflite(path: Path, signature: str | None = None) -> Module:
    return import_tables(partial(read_model, path), path, signature)


def import_tables(read: Callable[[], tuple[Table, Sequence[Array]]], path: Path, signature: str | None) -> Module:
    """`read` gives the tables and the buffers of the model that is in `path`."""
    try:
        return ModelReader(*read()).read(signature)
    except (ArithmeticError, LookupError, MemoryError, TypeError, ValueError, struct.error) as error:
        raise Error(f"{path} is damaged: its operators and tensors do not fit together. Convert it again.") from error
