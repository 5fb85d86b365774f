"""The outputs of a call, shown or saved."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.errors import Error
from tfkiln.files import same_format, staged
from tfkiln.ir import Array, TensorType


def as_text(outputs: Mapping[str, Array]) -> str:
    return "\n".join(f"{name}: {TensorType.of(array)}\n{array}" for name, array in outputs.items())


def as_lists(outputs: Mapping[str, Array]) -> dict[str, Any]:
    """JSON has no bytes and no complex numbers: they become text and pairs."""

    def plain(array: Array) -> Array:
        if array.dtype == object:
            return np.vectorize(lambda item: item.decode(errors="backslashreplace"), [object])(array)  # type: ignore[no-any-return]
        return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array

    return {name: plain(array).tolist() for name, array in outputs.items()}


def save(outputs: Mapping[str, Array], path: Path) -> None:
    """As `numpy.savez`, which cannot take every name. Strings are stored so that they load without pickle."""
    for name, array in outputs.items():
        if array.dtype == object and any(item.endswith(b"\0") for item in array.flat):
            raise Error(f"a string in {name!r} ends in a zero byte, which a .npz file would drop. Use --json instead.")
    with staged(path, same_format([".npz"], b"\x93NUMPY")) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array.astype("S") if array.dtype == object else array)
