"""Lists and dicts of things, nested to any depth, as Keras passes tensors between layers."""

from collections.abc import Callable, Iterator
from typing import Any


def named_leaves(nest: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Each leaf with the keys and indices that lead to it, in the nest's own order."""
    if isinstance(nest, dict | list):
        for key, item in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from named_leaves(item, (*path, key))
    else:
        yield path, nest


def leaves(nest: Any) -> list[Any]:
    """In the order by which Keras numbers them, which sorts a dict's keys."""
    if isinstance(nest, dict):
        return [leaf for key in sorted(nest) for leaf in leaves(nest[key])]
    return [leaf for item in nest for leaf in leaves(item)] if isinstance(nest, list) else [nest]


def mapped(function: Callable[[Any], Any], nest: Any, kind: type) -> Any:
    """The nest with `function` applied to its leaves of this type."""
    if isinstance(nest, dict):
        return {key: mapped(function, item, kind) for key, item in nest.items()}
    if isinstance(nest, list):
        return [mapped(function, item, kind) for item in nest]
    return function(nest) if isinstance(nest, kind) else nest
