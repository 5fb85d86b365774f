"""Rounding just where, and just as, TensorFlow's kernels do."""

from tfkiln.core.elementwise import floor, minimum, select
from tfkiln.core.tensor import Tensor

_FAR_OUTSIDE = 1e30


def round_half_away(x: Tensor) -> Tensor:
    """As C's `round`."""
    below = floor(abs(x))
    size = below + (abs(x) - below >= 0.5).astype(x.dtype)
    return select(x < 0, -size, size)


def unfused(product: Tensor) -> Tensor:
    """A product that is rounded before anything is added to it.

    A compiler may fuse the two in one use of a position and not in another, and then they disagree about its floor.
    """
    return minimum(product, _FAR_OUTSIDE)
