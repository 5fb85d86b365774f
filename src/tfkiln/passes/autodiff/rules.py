"""The table of core ops' gradients. A composite that has no rule here is expanded first.

As in TensorFlow, the gradient with respect to a complex number is the conjugate of the derivative.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tfkiln.core import Tensor


@dataclass(frozen=True)
class Step:
    """An op's result `y`, and the gradient `g` that has reached it."""

    g: Tensor
    y: Tensor
    attrs: dict[str, Any]


Gradients: TypeAlias = Sequence[Callable[[], Tensor] | None]
"""For each operand, a way to build its gradient, should that be needed. Those left out at the end have none."""

RULES: dict[str, Callable[..., Gradients]] = {}
"""From a step and the op's operands."""
BROADCASTING: set[str] = set()
"""The ops whose rules leave it to the caller to undo broadcasting."""
SPARSE_RULES: dict[str, Callable[..., Tensor]] = {}
"""For ops that read a part of their first operand. Each takes that operand's gradient so far, and adds to it."""


def rule(*kinds: str, broadcasts: bool = False) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
    def register(function: Callable[..., Gradients]) -> Callable[..., Gradients]:
        RULES.update({f"core.{kind}": function for kind in kinds})
        BROADCASTING.update(f"core.{kind}" for kind in kinds if broadcasts)
        return function

    return register
