"""Non-maximum suppression: one loop that takes the best box that is left and drops those that overlap it."""

from collections.abc import Callable
from typing import NamedTuple

from tfkiln import core
from tfkiln.core import Builder, Operand, Tensor
from tfkiln.ir import Dim, Op
from tfkiln.ir.dims import min_dim, provably_le
from tfkiln.ir.dtypes import F32, I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import ranked, scalar

_GONE = F32.lowest


class _Chosen(NamedTuple):
    """A row for each search, best first. After a search's last box, indices are 0 and scores are `_GONE`."""

    indices: Tensor
    scores: Tensor

    @property
    def counts(self) -> Tensor:
        return core.reduce((self.scores > _GONE).astype(I32), "sum", [-1])


def _suppress(scores: Tensor, least: Operand, most: Dim, rescore: Callable[[Tensor, Tensor], Tensor]) -> _Chosen:
    """`rescore` takes the scores and each row's newly chosen index, and gives the scores that those leave."""
    b, (searches, boxes) = scores.builder, scores.shape

    def choose(turn: Tensor, left: Tensor, indices: Tensor, kept: Tensor) -> list[Tensor]:
        best, score = core.arg_reduce(left, "max", 1), core.reduce(left, "max", [1], keepdims=True)
        rescored = rescore(left, best)
        stays = (left > _GONE) & (rescored > least) & core.not_equal(b.iota(boxes), best[:, None])
        indices = core.dynamic_update_slice(indices, best[:, None], [turn], [1])
        kept = core.dynamic_update_slice(kept, score, [turn], [1])
        return [turn + 1, core.select(stays, rescored, _GONE), indices, kept]

    def proceed(turn: Tensor, left: Tensor, *_: Tensor) -> Tensor:
        return (turn < most) & (core.reduce(left, "max") > _GONE)

    empty = _Chosen(b.zeros((searches, most), I32), b.full((searches, most), _GONE, F32))
    initial = [b.constant(0, I32), core.select(scores > least, scores, _GONE), *empty]
    return _Chosen(*core.while_loop(b, proceed, choose, initial)[2:])


def _overlaps_with(boxes: Tensor) -> Callable[[Tensor], Tensor]:
    """For (searches, boxes, 4): the intersection over union of each box with the one of its row that is named."""
    first, second = ([boxes[..., at] for at in corner] for corner in ((0, 1), (2, 3)))
    lows, highs = list(map(core.minimum, first, second)), list(map(core.maximum, first, second))
    areas = (highs[0] - lows[0]) * (highs[1] - lows[1])

    def overlaps(index: Tensor) -> Tensor:
        def chosen(values: Tensor) -> Tensor:
            return core.gather(values, index[:, None], 1, batch_dims=1)

        height, width = (
            core.maximum(core.minimum(high, chosen(high)) - core.maximum(low, chosen(low)), 0)
            for low, high in zip(lows, highs, strict=True)
        )
        shared = height * width
        return core.select((areas > 0) & (chosen(areas) > 0), shared / (areas + chosen(areas) - shared), 0)

    return overlaps


def _share(threshold: Tensor) -> Tensor:
    threshold = scalar(threshold).astype(F32)
    threshold.builder.check((threshold >= 0) & (threshold <= 1), "iou_threshold must be in [0, 1], not {}", threshold)
    return threshold


@lowers("NonMaxSuppression")
def suppress_v1(
    b: Builder, boxes: Tensor, scores: Tensor, most: Tensor, *, iou_threshold: float, op: Op
) -> list[Tensor]:
    return suppress(b, boxes, scores, most, b.constant(iou_threshold, F32), op=op)


@lowers("NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4", "NonMaxSuppressionV5")
def suppress(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    max_output_size: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor | None = None,
    sigma: Tensor | None = None,
    *,
    pad_to_max_output_size: bool = False,
    op: Op,
) -> list[Tensor]:
    """With a positive `sigma`, overlapping boxes lose score rather than go."""
    boxes = core.conform(boxes, (*ranked(scores, 1, "the list of scores").shape, 4), "the list of boxes")
    if not provably_le(1, scores.size):  # Some targets cannot even prepare a search among no boxes.
        boxes, scores = core.pad_along(boxes, 0, 0, 1), core.pad_along(scores, 0, 0, 1, _GONE)
    overlaps, limit = _overlaps_with(boxes.astype(F32)[None]), _share(iou_threshold)
    softness = scalar(sigma).astype(F32) if sigma else b.constant(0, F32)
    b.check(softness >= 0, "soft_nms_sigma cannot be {}", softness)

    def rescore(left: Tensor, best: Tensor) -> Tensor:
        overlap = overlaps(best)
        hard = core.select(overlap > limit, _GONE, left)
        if softness.splat == 0:
            return hard
        return core.select(softness > 0, left * core.exp(-0.5 / softness * overlap * overlap), hard)

    most = b.dim(max_output_size)
    least = scalar(score_threshold).astype(F32) if score_threshold else _GONE
    turns = most if pad_to_max_output_size else min_dim(most, scores.size)
    chosen = _suppress(scores.astype(F32)[None], least, turns, rescore)
    count = chosen.counts[0]
    length = most if pad_to_max_output_size else b.dim(count)
    kept = core.select(chosen.scores > _GONE, chosen.scores, 0).astype(scores.dtype)
    indices = chosen.indices[0, :length]
    if op.kind == "NonMaxSuppressionV5":
        return [indices, kept[0, :length], count]
    return [indices, count] if op.kind == "NonMaxSuppressionV4" else [indices]


@lowers("NonMaxSuppressionWithOverlaps")
def suppress_by_matrix(
    b: Builder, overlaps: Tensor, scores: Tensor, most: Tensor, limit: Tensor, least: Tensor
) -> Tensor:
    overlaps = core.conform(overlaps, ranked(scores, 1, "the list of scores").shape * 2, "the matrix of overlaps")

    def rescore(left: Tensor, best: Tensor) -> Tensor:
        return core.select(core.gather(overlaps, best[0], 1) > scalar(limit), _GONE, left)

    chosen = _suppress(scores[None], scalar(least), min_dim(b.dim(most), scores.size), rescore)
    return chosen.indices[0, : b.dim(chosen.counts)]


@lowers("CombinedNonMaxSuppression")
def suppress_by_class(
    b: Builder,
    boxes: Tensor,
    scores: Tensor,
    max_per_class: Tensor,
    max_total: Tensor,
    iou_threshold: Tensor,
    score_threshold: Tensor,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> list[Tensor]:
    """One search for each class of each image, then each image's best over all classes."""
    batch, count, classes = ranked(scores, 3, "the scores").shape
    per_class, total, limit = b.dim(max_per_class), b.dim(max_total), _share(iou_threshold)
    b.require(1, "<=", min_dim(per_class, total), "at least one box must be asked for")
    boxes = core.conform(boxes, (batch, count, ranked(boxes, 4, "the boxes").shape[2], 4), "the boxes")
    boxes = core.broadcast_to(core.move_axis(boxes, 2, 1), (batch, classes, count, 4))
    boxes = core.reshape(boxes, (batch * classes, count, 4))
    overlaps, most = _overlaps_with(boxes), min_dim(per_class, count)
    searches = core.reshape(core.move_axis(scores, 2, 1), (batch * classes, count))
    chosen = _suppress(
        searches, scalar(score_threshold), most, lambda left, best: core.select(overlaps(best) > limit, _GONE, left)
    )

    total = min_dim(total, per_class * classes) if pad_per_class else total
    candidates = core.pad_along(core.reshape(chosen.scores, (batch, classes * most)), 1, 0, total, _GONE)
    best, places = core.top_k(candidates, total)
    found = core.reshape(core.gather(boxes, chosen.indices, 1, batch_dims=1), (batch, classes * most, 4))
    found, is_real = core.gather(found, places, 1, batch_dims=1), best > _GONE
    return [
        core.select(is_real[..., None], core.clamp(found, 0, 1) if clip_boxes else found, 0),
        core.select(is_real, best, 0),
        core.select(is_real, (places / most).astype(F32), 0),
        _Chosen(places, best).counts,
    ]
