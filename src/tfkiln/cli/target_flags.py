"""The flags of `tfkiln convert` that belong to one target or another. They are made from the targets' fields."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer

from tfkiln.backends.table import EXPORTERS

_Command = TypeVar("_Command", bound=Callable[..., None])

_OPTIONS = {
    key: {field.name: field for field in dataclasses.fields(exporter) if "help" in field.metadata}
    for key, exporter in EXPORTERS.items()
}
_FIELDS = {name: field for options in _OPTIONS.values() for name, field in options.items()}
assert all(
    field.default == _FIELDS[name].default for options in _OPTIONS.values() for name, field in options.items()
), "two exporters have an option of one name, and so one flag, but give it different defaults"


def with_target_flags(command: _Command) -> _Command:
    """Typer reads a command's flags from its signature, so they take the place of its `**` parameter there."""
    *own, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*own, *map(_parameter, _FIELDS.values())])  # type: ignore[attr-defined]
    return command


def chosen_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The options whose flags were given. A switch stands for the opposite of its option's default."""
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    return {name: not _FIELDS[name].default if value is True else value for name, value in given.items()}


def _parameter(field: "dataclasses.Field[Any]") -> inspect.Parameter:
    targets = ", ".join(key for key, options in _OPTIONS.items() if field.name in options)
    flag = ("--no-" if field.default is True else "--") + field.name.replace("_", "-")
    option = typer.Option(flag, help=f"{targets}: {field.metadata['help']}")
    annotation: object
    if isinstance(field.default, bool):
        annotation, default = Annotated[bool, option], False
    elif isinstance(field.default, int):
        annotation, default = Annotated[int | None, option], None
    else:
        annotation, default = Annotated[str | None, option], None
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
