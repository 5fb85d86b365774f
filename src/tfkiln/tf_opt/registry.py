"""The table of the flags that imitate `tf-opt`."""

from collections.abc import Callable
from typing import TypeVar

from tfkiln.rewrite.flags import Flag, Transform

_F = TypeVar("_F", bound=Transform)

FLAGS: dict[str, Flag] = {}


def flag(name: str, group: str) -> Callable[[_F], _F]:
    def register(transform: _F) -> _F:
        FLAGS[name] = Flag(name, group, transform)
        return transform

    return register
