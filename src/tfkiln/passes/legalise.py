"""Expands the composites that a target has no kernel for."""

from collections.abc import Callable

from tfkiln.core import Builder, Tensor
from tfkiln.core.definitions import DEFINITIONS
from tfkiln.ir import Function, Op
from tfkiln.rewrite.rules import Rules


def legalise(function: Function, accepts: Callable[[Op], bool]) -> bool:
    """Expand each composite that `accepts` turns down, including those that other expansions bring in."""

    def expand(b: Builder, op: Op) -> Tensor | list[Tensor] | None:
        expansion = DEFINITIONS[op.name].expand
        return None if expansion is None or accepts(op) else expansion(b, *b.operands(op), **op.attrs)

    rules = Rules()
    rules.on(*(name for name, definition in DEFINITIONS.items() if definition.expand))(expand)
    return rules.apply(function)
