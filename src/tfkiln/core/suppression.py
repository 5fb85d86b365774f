"""Non-maximum suppression: one loop that takes the best box that is left and drops those that overlap it."""

from collections.abc import Callable
from typing import NamedTuple

from tfkiln.core.control import while_loop
from tfkiln.core.elementwise import maximum, minimum, not_equal, select
from tfkiln.core.indexing import dynamic_update_slice, gather
from tfkiln.core.reductions import arg_reduce, reduce
from tfkiln.core.tensor import Operand, Tensor
from tfkiln.ir import Dim
from tfkiln.ir.dtypes import F32, I32

GONE = F32.lowest
"""The score of a box that can no longer be chosen."""


class Chosen(NamedTuple):
    """A row for each search, best first. After a search's last box, indices are 0 and scores are `GONE`."""

    indices: Tensor
    scores: Tensor

    @property
    def counts(self) -> Tensor:
        return reduce((self.scores > GONE).astype(I32), "sum", [-1])


def select_boxes(scores: Tensor, least: Operand, most: Dim, rescore: Callable[[Tensor, Tensor], Tensor]) -> Chosen:
    """`rescore` takes the scores and each row's newly chosen index, and gives the scores that those leave."""
    b, (searches, boxes) = scores.builder, scores.shape

    def choose(found: Tensor, left: Tensor, indices: Tensor, kept: Tensor) -> list[Tensor]:
        best, score = arg_reduce(left, "max", 1), reduce(left, "max", [1], keepdims=True)
        rescored = rescore(left, best)
        stays = (left > GONE) & (rescored > least) & not_equal(b.iota(boxes), best[:, None])
        indices = dynamic_update_slice(indices, best[:, None], [found], [1])
        kept = dynamic_update_slice(kept, score, [found], [1])
        return [found + 1, select(stays, rescored, GONE), indices, kept]

    def proceed(found: Tensor, left: Tensor, *_: Tensor) -> Tensor:
        return (found < most) & (reduce(left, "max") > GONE)

    empty = Chosen(b.zeros((searches, most), I32), b.full((searches, most), GONE, F32))
    initial = [b.constant(0, I32), select(scores > least, scores, GONE), *empty]
    return Chosen(*while_loop(b, proceed, choose, initial)[2:])


def overlaps_with(boxes: Tensor) -> Callable[[Tensor], Tensor]:
    """The intersection over union of each box with the one that each search names.

    `boxes` is (searches, boxes, 4), or (boxes, 4) if the searches share them.
    """
    first, second = ([boxes[..., at] for at in corner] for corner in ((0, 1), (2, 3)))
    lows, highs = list(map(minimum, first, second)), list(map(maximum, first, second))
    areas = (highs[0] - lows[0]) * (highs[1] - lows[1])

    def overlaps(index: Tensor) -> Tensor:
        def chosen(values: Tensor) -> Tensor:
            return gather(values, index[:, None], -1, batch_dims=values.rank - 1)

        height, width = (
            maximum(minimum(high, chosen(high)) - maximum(low, chosen(low)), 0)
            for low, high in zip(lows, highs, strict=True)
        )
        shared = height * width
        return select((areas > 0) & (chosen(areas) > 0), shared / (areas + chosen(areas) - shared), 0)

    return overlaps
