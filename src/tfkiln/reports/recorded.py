"""`verify --expect`: outputs that the user recorded from TensorFlow, in a file that may hold their inputs too."""

import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from tfkiln.errors import Error, did_you_mean
from tfkiln.ir import Array


def read_recording(path: Path) -> dict[str, Array]:
    remedy = "Write it with numpy.savez(FILE, **outputs), giving strings as numpy.array(values, bytes)."
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        if not loaded.files:
            raise Error(f"{path} holds no arrays. {remedy}")
        return dict(loaded)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"{path} does not hold plain NumPy arrays. {remedy}") from error


def under_names(recording: Mapping[str, Array], names: Collection[str]) -> dict[str, Array]:
    """The arrays that have these names, where `y` and `y:0` are the same."""
    plain = {name.removesuffix(":0"): array for name, array in recording.items()}
    return {name: plain[name.removesuffix(":0")] for name in names if name.removesuffix(":0") in plain}


def recorded_outputs(
    recording: Mapping[str, Array], inputs: Collection[str], like: Mapping[str, Array]
) -> dict[str, Array]:
    """Under the names of the outputs `like`, and in their dtypes wherever that only rounds."""
    known = {name.removesuffix(":0") for name in (*inputs, *like)}
    strangers = [name for name in recording if name.removesuffix(":0") not in known]
    if strangers == ["arr_0"] and len(like) == 1:
        outputs = dict.fromkeys(like, recording["arr_0"])
    elif strangers:
        hint = did_you_mean(strangers[0], like)
        raise Error(f"--expect has {strangers[0]!r}, which is no output.{hint} The outputs are {list(like)}.")
    else:
        outputs = under_names(recording, like)
    if not outputs:
        raise Error(f"--expect has inputs only. Add some of the outputs {list(like)} to it.")
    return {name: _as_dtype(array, like[name].dtype) for name, array in outputs.items()}


def _as_dtype(array: Array, dtype: np.dtype[np.generic]) -> Array:
    if array.dtype.kind in "SU":
        return (np.char.encode(array) if array.dtype.kind == "U" else array).astype(object)
    is_rounding = dtype.kind not in "biuO" and array.dtype.kind == ("c" if dtype.kind == "c" else "f")
    is_same = dtype.kind != "O" and array.dtype.kind in "biu" and np.array_equal(array.astype(dtype), array)
    return array.astype(dtype) if is_rounding or is_same else array
