"""What a gradient rule is, for core's ops and for TensorFlow's alike, and the table of them.

A rule takes a `Step`, then the op's operands, and gives a `Gradient` for each operand. Those left off the end have
none. As in TensorFlow, the gradient with respect to a complex number is the conjugate of the derivative.

A core composite that has no rule is expanded first. A TensorFlow op that has none gets the gradient of its lowering.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tfkiln.core import Tensor, summed_to
from tfkiln.rewrite.patterns import op_name


@dataclass(frozen=True)
class Step:
    """One op in the backward pass: its results, the gradients that have reached them, and its attributes."""

    results: Sequence[Tensor]
    gradients: Sequence[Tensor]
    attrs: dict[str, Any]

    @property
    def y(self) -> Tensor:
        """The first result, which most often is the only one."""
        return self.results[0]

    @property
    def g(self) -> Tensor:
        """The gradient of `y`."""
        return self.gradients[0]


@dataclass(frozen=True)
class Sparse:
    """The gradient of an op that reads only part of its operand. `add_to` adds it to the operand's gradient so far.

    In a loop that reads one row in each iteration, this saves building a dense tensor each time.
    """

    add_to: Callable[[Tensor], Tensor]


Gradient: TypeAlias = Tensor | Callable[[], Tensor] | Sparse | None
"""A function is called only if that operand's gradient is needed. None stands for zero."""
Gradients: TypeAlias = Sequence[Gradient]
_Function = TypeVar("_Function", bound=Callable[..., Gradients])


@dataclass(frozen=True)
class Rule:
    """If the op `broadcasts`, `function` may give gradients in the result's shape, and they are summed here."""

    function: Callable[..., Gradients]
    broadcasts: bool

    def apply(
        self, step: Step, operands: Sequence[Tensor], needed: Container[int]
    ) -> Iterator[tuple[int, Tensor | Sparse]]:
        """The positions among `needed` whose gradient is not zero, each with that gradient."""
        for position, gradient in enumerate(self.function(step, *operands)[: len(operands)]):
            if gradient is None or position not in needed:
                continue
            if isinstance(gradient, Sparse):
                yield position, gradient
            else:
                dense = gradient if isinstance(gradient, Tensor) else gradient()
                yield position, summed_to(dense, operands[position].shape) if self.broadcasts else dense


RULES: dict[str, Rule] = {}
"""By the op's full name."""


def rule(*kinds: str, broadcasts: bool = False) -> Callable[[_Function], _Function]:
    """Register the gradient of these ops: `"mul"` for a core op, and `"tf.Relu"` for one of TensorFlow's."""

    def register(function: _Function) -> _Function:
        RULES.update({op_name(kind): Rule(function, broadcasts) for kind in kinds})
        return function

    return register
