"""The gradients that have reached each value so far."""

from dataclasses import dataclass, field

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.ir import Shape, Value
from tfkiln.ir.dims import min_dim
from tfkiln.passes.autodiff.replay import Replay


@dataclass
class Adjoints:
    """A value that is not among `sums` has a gradient of zero."""

    replay: Replay
    sums: dict[Value, Tensor] = field(default_factory=dict)

    def add(self, value: Value, gradient: Tensor) -> None:
        if value in self.replay.active:
            gradient = core.conform(gradient, self.replay[value].shape)
            self.sums[value] = self.sums[value] + gradient if value in self.sums else gradient

    def total(self, value: Value) -> Tensor:
        if value in self.sums:
            return self.sums[value]
        return self.replay.b.zeros(self.replay[value].shape, value.type.dtype)


def refitted(gradient: Tensor, shape: Shape) -> Tensor:
    """Cut or padded to `shape`. A buffer's spare rows have no gradient, and their number is a target's to choose."""
    if gradient.shape == shape:
        return gradient
    kept = [min_dim(have, want) for have, want in zip(gradient.shape, shape, strict=True)]
    padding = [(0, want - size) for want, size in zip(shape, kept, strict=True)]
    return core.pad(gradient[tuple(slice(size) for size in kept)], padding)
