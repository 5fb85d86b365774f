"""The argument and the flags with which every command says what model to read."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tfkiln.cli.options import assignments

if TYPE_CHECKING:
    from tfkiln.api import Model


@dataclass(frozen=True)
class ModelChoice:
    path: Annotated[Path, typer.Argument(metavar="MODEL", help="A SavedModel, or a Keras, TFLite or other file.")]
    signature: Annotated[str | None, typer.Option(metavar="KEY", help="Keep this signature alone.")] = None
    tag: Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="A tag of the MetaGraph to read.")] = (
        None
    )
    input: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A tensor or a layer to feed.")] = None
    output: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A tensor or a layer to compute.")] = None
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SIZES", help="An input's shape, as x=batch,time,3.")
    ] = None
    weights: Annotated[Path | None, typer.Option(metavar="FILE", help="The weights for a Keras model.")] = None

    def load(self) -> "Model":
        from tfkiln.api import load

        shapes = assignments("--shape", self.shape)
        return load(
            self.path,
            signature=self.signature,
            tags=self.tag,
            inputs=self.input,
            outputs=self.output,
            shapes=shapes,
            weights=self.weights,
        )


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of `ModelChoice` in place of the command's first parameter, which is one."""

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        command(ModelChoice(**{field.name: flags.pop(field.name) for field in fields(ModelChoice)}), **flags)

    path, *choices = inspect.signature(ModelChoice).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (path, *own, *choices)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {}
    return run
