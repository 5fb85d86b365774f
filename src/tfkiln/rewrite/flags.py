"""A pass under the name that `tfkiln opt` has for it."""

import inspect
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from tfkiln.errors import Error

Transform: TypeAlias = Callable[..., str | None]
"""Changes a module in place. One whose result is not MLIR that tfkiln reads gives its text instead."""
_TRUTHS = {"": True, "true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Flag:
    """Its options are the keyword parameters of `transform`, and its manual is that function's docstring."""

    name: str
    group: str
    transform: Transform

    @property
    def manual(self) -> str:
        return inspect.getdoc(self.transform) or ""

    @property
    def defaults(self) -> dict[str, Any]:
        parameters = list(inspect.signature(self.transform).parameters.values())[1:]
        return {parameter.name.replace("_", "-"): parameter.default for parameter in parameters}

    def read_options(self, text: str) -> dict[str, Any]:
        """From `a=1 b c=x,y`."""
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise Error(f"the options of -{self.name} cannot be read: {error}.") from error
        pairs = (word.partition("=") for word in words)
        return {name.replace("-", "_"): self._value(name, value) for name, _, value in pairs}

    def _value(self, name: str, text: str) -> Any:
        if name not in self.defaults:
            offer = f"Its options are: {', '.join(self.defaults)}." if self.defaults else "It takes none."
            raise Error(f"-{self.name} has no option {name!r}. {offer}")
        match self.defaults[name]:
            case bool() if text.lower() in _TRUTHS:
                return _TRUTHS[text.lower()]
            case bool():
                raise Error(f"the option {name} of -{self.name} is true or false, not {text!r}.")
            case tuple():
                return tuple(filter(None, text.strip("{}").split(",")))
        return text
