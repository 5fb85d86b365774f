"""Decides which input each word is for, and which reader takes it."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tfkiln.cli.feeds import media, tables
from tfkiln.cli.feeds.arrays import Inputs, read_json, read_numpy
from tfkiln.errors import Error, did_you_mean
from tfkiln.ir.dtypes import STRING

_READERS = {
    **dict.fromkeys((".npy", ".npz"), read_numpy),
    ".json": read_json,
    **dict.fromkeys((".csv", ".tsv"), tables.read_csv),
    ".txt": tables.read_lines,
    ".wav": media.read_sound,
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff"), media.read_image),
}
"""A reader takes a file and the inputs that it may be for, and gives values by input."""


def read_feed(words: Iterable[str] | None, inputs: Inputs) -> dict[str, Any]:
    feed: dict[str, Any] = {}
    for word in words or ():
        values = _read_word(word, inputs)
        if twice := feed.keys() & values.keys():
            raise Error(f"the input {min(twice)!r} is fed twice. Give it once.")
        feed |= values
    return feed


def feed_files(words: Iterable[str] | None) -> list[Path]:
    return [Path(value) for _, value in map(_split, words or ()) if _is_file(value)]


def _split(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    return (name, value) if equals and not _is_file(word) else ("", word)


def _is_file(text: str) -> bool:
    return os.path.exists(text) and not os.path.isdir(text)  # noqa: PTH110, PTH112 (Path raises on a long text.)


def _read_word(word: str, inputs: Inputs) -> Mapping[str, Any]:
    name, value = _split(word)
    if name and name not in inputs:
        raise Error(f"there is no input {name!r}.{did_you_mean(name, inputs)} The model takes {', '.join(inputs)}.")
    candidates = {name: inputs[name]} if name else inputs
    if not name or _is_file(value) or (Path(value).suffix.lower() in _READERS and " " not in value):
        values = _read_file(Path(value), candidates)
        if name and values.keys() != {name}:
            raise Error(f"{value} holds {', '.join(values)}, and not just {name}. Give the file without `{name}=`.")
        return values
    if inputs[name].dtype == STRING:
        return {name: media.batch_of_one(os.fsencode(value), inputs[name])}
    try:
        return {name: json.loads(value)}
    except (ValueError, RecursionError):
        raise Error(f"{value!r} is neither a file nor numbers. Write numbers as in '{name}=[[1, 2.5]]'.") from None


def _read_file(file: Path, inputs: Inputs) -> dict[str, Any]:
    try:
        return _READERS.get(file.suffix.lower(), read_numpy)(file, inputs)
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise Error(f"{file} is not UTF-8 text. Save it again as UTF-8.") from error
