"""Non-maximum suppression, in TensorFlow's forms and in LiteRT's."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.detection import Detector, detect
from tfkiln.core.suppression import GONE, Chosen, overlaps_with, select_boxes
from tfkiln.errors import InvalidError
from tfkiln.ir import Op
from tfkiln.ir.dims import min_dim, provably_le
from tfkiln.ir.dtypes import F32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect, ranked, scalar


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
    """With a positive `sigma`, overlapping boxes lose score rather than go.

    LiteRT's kernel drops a box whose overlap equals the threshold too, and does so whatever `sigma` is.
    """
    boxes = core.conform(boxes, (*ranked(scores, 1, "the list of scores").shape, 4), "the list of boxes")
    if not provably_le(1, scores.size):  # Some targets cannot even prepare a search among no boxes.
        boxes, scores = core.pad_along(boxes, 0, 0, 1), core.pad_along(scores, 0, 0, 1, GONE)
    overlaps, limit = overlaps_with(boxes.astype(F32)[None]), _share(iou_threshold)
    as_litert = op.attrs.get("_as_litert", False)
    softness = scalar(sigma).astype(F32) if sigma else b.constant(0, F32)
    b.check(softness >= 0, "soft_nms_sigma cannot be {}", softness)

    def rescore(left: Tensor, best: Tensor) -> Tensor:
        overlap = overlaps(best)
        hard = core.select(overlap >= limit if as_litert else overlap > limit, GONE, left)
        if softness.splat == 0:
            return hard
        return core.select(
            softness > 0, (hard if as_litert else left) * core.exp(-0.5 / softness * overlap * overlap), hard
        )

    most = b.dim(max_output_size)
    least = scalar(score_threshold).astype(F32) if score_threshold else GONE
    iterations = most if pad_to_max_output_size else min_dim(most, scores.size)
    chosen = select_boxes(scores.astype(F32)[None], least, iterations, rescore)
    count = chosen.counts[0]
    length = most if pad_to_max_output_size else b.dim(count)
    kept = core.select(chosen.scores > GONE, chosen.scores, 0).astype(scores.dtype)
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
        return core.select(core.gather(overlaps, best[0], 1) > scalar(limit), GONE, left)

    chosen = select_boxes(scores[None], scalar(least), min_dim(b.dim(most), scores.size), rescore)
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
    overlaps, most = overlaps_with(boxes), min_dim(per_class, count)
    searches = core.reshape(core.move_axis(scores, 2, 1), (batch * classes, count))
    chosen = select_boxes(
        searches, scalar(score_threshold), most, lambda left, best: core.select(overlaps(best) > limit, GONE, left)
    )

    total = min_dim(total, per_class * classes) if pad_per_class else total
    candidates = core.pad_along(core.reshape(chosen.scores, (batch, classes * most)), 1, 0, total, GONE)
    best, places = core.top_k(candidates, total)
    found = core.reshape(core.gather(boxes, chosen.indices, 1, batch_dims=1), (batch, classes * most, 4))
    found, is_real = core.gather(found, places, 1, batch_dims=1), best > GONE
    return [
        core.select(is_real[..., None], core.clamp(found, 0, 1) if clip_boxes else found, 0),
        core.select(is_real, best, 0),
        core.select(is_real, (places / most).astype(F32), 0),
        Chosen(places, best).counts,
    ]


@lowers("TFLite_Detection_PostProcess")
def detection_post_process(b: Builder, *operands: Tensor, op: Op) -> list[Tensor]:
    """LiteRT's custom op, which the Object Detection API puts at the end of a model that it exports for LiteRT."""
    expect(
        len(operands) == 3 and len(op.results) <= 4,
        "a detector takes boxes, scores and anchors, and gives four results",
    )
    given = Detector._field_defaults | op.attrs
    if missing := [name for name in Detector._fields if not isinstance(given.get(name), int | float)]:
        raise InvalidError(f"{op.kind} lacks its attribute {missing[0]}. Export the model again.")
    detector = Detector(**{name: type(given[name]) for name, type in Detector.__annotations__.items()})
    encodings, scores, anchors = (operand.astype(F32) for operand in operands)
    return detect(encodings, scores, anchors, detector)
