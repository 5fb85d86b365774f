"""Rounding at the same points, and in the same way, as TensorFlow's kernels."""

from tfkiln.core.elementwise import floor, minimum, select
from tfkiln.core.tensor import Tensor

_FAR_OUTSIDE = 1e30


def round_half_away(x: Tensor) -> Tensor:
    """As C's `round`."""
    below = floor(abs(x))
    size = below + (abs(x) - below >= 0.5).astype(x.dtype)
    return select(x < 0, -size, size)


def unfused(product: Tensor) -> Tensor:
    """Force a product to be rounded before anything is added to it.

    Otherwise a compiler may use a fused multiply-add for one use of a position and not for another, and the two would
    disagree about its floor.
    """
    return minimum(product, _FAR_OUTSIDE)
