"""The gradients that have reached each value so far."""

from dataclasses import dataclass, field

from tfkiln import core
from tfkiln.autodiff.protocol import Sparse
from tfkiln.autodiff.replay import Replay
from tfkiln.core import Tensor
from tfkiln.ir import Shape, Value
from tfkiln.ir.dims import min_dim


@dataclass
class Adjoints:
    """A value that is not among `sums` has a gradient of zero."""

    replay: Replay
    sums: dict[Value, Tensor] = field(default_factory=dict)

    def add(self, value: Value, gradient: Tensor | Sparse) -> None:
        if value not in self.replay.active:
            return
        if isinstance(gradient, Sparse):
            self.sums[value] = gradient.add_to(self.total(value))
        else:
            gradient = core.conform(gradient, self.replay[value].shape)
            self.sums[value] = self.sums[value] + gradient if value in self.sums else gradient

    def total(self, value: Value) -> Tensor:
        if value in self.sums:
            return self.sums[value]
        return self.replay.b.zeros(self.replay[value].shape, value.type.dtype)


def refitted(gradient: Tensor, shape: Shape) -> Tensor:
    """`gradient`, cut or padded to `shape`. A target chooses how many spare rows a buffer has; they get no gradient."""
    if gradient.shape == shape:
        return gradient
    kept = [min_dim(have, want) for have, want in zip(gradient.shape, shape, strict=True)]
    padding = [(0, want - size) for want, size in zip(shape, kept, strict=True)]
    return core.pad(gradient[tuple(slice(size) for size in kept)], padding)
