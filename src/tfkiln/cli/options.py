"""The options that several commands share, and their values as Python takes them."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfkiln.errors import Error, printable

if TYPE_CHECKING:
    from tfkiln.api import Model
    from tfkiln.ir import TensorType

Bounds = Annotated[
    list[str] | None, typer.Option("--bound", metavar="SIZE=N", help="The largest value of an open size, as time=512.")
]
Feeds = Annotated[
    list[str] | None,
    typer.Option("--feed", metavar="[NAME=]FILE|NAME=VALUE", help="Inputs: NumPy, JSON, CSV, text, an image or WAV."),
]
Json = Annotated[bool, typer.Option("--json", help="Report as JSON.")]
Threads = Annotated[int | None, typer.Option(min=1, help="How many threads native code may use.")]


def assignments(option: str, words: list[str] | None) -> dict[str, str]:
    for word in words or ():
        if "=" not in word:
            raise Error(f"{option} {word} has no `=`. Write it as {option} NAME=VALUE.")
    return {name: value for name, _, value in (word.rpartition("=") for word in words or ())}


def read_bounds(words: Bounds) -> dict[str, int]:
    bounds = assignments("--bound", words)
    for name, value in bounds.items():
        if not value.isdecimal():
            raise Error(f"the bound {value!r} on {name} is not a size. Write it as --bound {name}=512.")
    return {name: int(value) for name, value in bounds.items()}


def read_feed(words: Feeds, model: "Model") -> dict[str, Any]:
    """For any of the model's signatures. Where they differ about an input, the default one decides."""
    from tfkiln.cli import feeds

    module = model._module
    inputs: dict[str, TensorType] = {}
    for key in sorted(module.signatures, key=lambda key: key == "serving_default"):
        signature = module.signatures[key]
        arguments = module.functions[signature.function].arguments
        inputs |= {name: argument.type for name, argument in zip(signature.inputs, arguments, strict=False)}
    return feeds.read_feed(words, inputs)


def show(report: Any, text: str, as_json: bool) -> None:
    print(json.dumps(report, indent=2) if as_json else printable(text))


@contextmanager
def reporting() -> Iterator[None]:
    """Shows what the compiler has to say besides warnings, such as what stayed in float."""
    logger = logging.getLogger("tfkiln")
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """A spinner, on a terminal only."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console

    with Console(stderr=True).status(doing):
        yield
