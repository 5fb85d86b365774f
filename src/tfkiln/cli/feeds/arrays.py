"""Files that hold arrays as they are: NumPy's and JSON."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tfkiln.errors import Error
from tfkiln.ir import TensorType

Inputs: TypeAlias = Mapping[str, TensorType]


def sole_input(file: Path, inputs: Inputs) -> tuple[str, TensorType]:
    """The input for a file that names none."""
    if len(inputs) != 1:
        choices = f", with one of {', '.join(inputs)}" if inputs else ""
        raise Error(f"cannot tell which input {file} is for. Write it as NAME={file}{choices}.")
    return next(iter(inputs.items()))


def read_numpy(file: Path, inputs: Inputs) -> dict[str, Any]:
    try:
        loaded = np.load(file)
        return {sole_input(file, inputs)[0]: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(
            f"{file} does not hold plain NumPy arrays. Write it with numpy.save or savez, "
            "or give it the suffix of its format: .json, .csv, .txt, .wav or an image's."
        ) from error


def read_json(file: Path, inputs: Inputs) -> dict[str, Any]:
    """An object of inputs, a list of such objects with one for each row, or the value of a sole input."""
    try:
        value = json.loads(file.read_bytes())
    except json.JSONDecodeError as error:
        raise Error(f"{file} is not JSON: {error.msg} at line {error.lineno}, column {error.colno}.") from error
    except RecursionError:
        raise Error(f"{file} nests too deeply to be a tensor.") from None
    if isinstance(value, dict):
        return value
    if isinstance(value, list) and value and isinstance(value[0], dict):
        if not all(isinstance(row, dict) and row.keys() == value[0].keys() for row in value):
            raise Error(f"the rows of {file} name different inputs. Give each row the same keys.")
        return {name: [row[name] for row in value] for name in value[0]}
    return {sole_input(file, inputs)[0]: value}
