"""The end of a single-shot detector, as LiteRT defines it: decode boxes from anchors, and suppress those that overlap.

It is a composite so that a `.tflite` file can hold it as one operator.
"""

from typing import Any, NamedTuple

import numpy as np

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define
from tfkiln.core.elementwise import exp, select
from tfkiln.core.indexing import gather
from tfkiln.core.layout import concat, conform, flatten, pad_along, reshape, transpose
from tfkiln.core.reductions import reduce, top_k
from tfkiln.core.suppression import GONE, Chosen, overlaps_with, select_boxes
from tfkiln.core.tensor import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import TensorType
from tfkiln.ir.dtypes import F32, I32


class Detector(NamedTuple):
    """The op's attributes, under LiteRT's names."""

    max_detections: int
    max_classes_per_detection: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    detections_per_class: int = 100
    use_regular_nms: bool = False

    @property
    def rows(self) -> int:
        return self.max_detections * self.max_classes_per_detection

    @property
    def result_types(self) -> list[TensorType]:
        return [TensorType(F32, shape) for shape in ((1, self.rows, 4), (1, self.rows), (1, self.rows), (1,))]


def detect(encodings: Tensor, scores: Tensor, anchors: Tensor, detector: Detector) -> list[Tensor]:
    """Gives boxes, classes and scores, best first and then zeros, and the number of detections.

    `encodings` is (1, boxes, 4 or more) and `anchors` is (boxes, 4), both as centres and sizes. `scores` is
    (1, boxes, classes), and may have a column for the background first.
    """
    counts = detector.rows, detector.max_detections, detector.num_classes, detector.detections_per_class
    if min(counts) < 1 or detector.rows > I32.highest or not 0 < detector.nms_iou_threshold <= 1:
        raise InvalidError(f"a detector needs positive counts and an overlap in (0, 1], and this is {detector}")
    if (encodings.rank, scores.rank, anchors.rank) != (3, 3, 2):
        raise InvalidError("a detector takes boxes and scores of rank 3, and anchors of rank 2")
    b, boxes, columns = scores.builder, anchors.shape[0], scores.shape[2]
    b.require(4, "<=", encodings.shape[2], "a box needs 4 numbers, not {}", encodings.shape[2])
    for low, high in ((detector.num_classes, columns), (columns, detector.num_classes + 1)):
        b.require(low, "<=", high, "there are {} scores for {} classes", columns, detector.num_classes)
    encodings = conform(encodings, (1, boxes, encodings.shape[2]), "the list of boxes")
    scores = conform(scores, (1, boxes, columns), "the list of scores")
    anchors = conform(anchors, (boxes, 4), "the list of anchors")
    return b.emit_all("detect", encodings, scores, anchors, **detector._asdict())


def _expand_detect(_: Builder, encodings: Tensor, scores: Tensor, anchors: Tensor, **attrs: Any) -> list[Tensor]:
    detector = Detector(**attrs)
    corners = _decoded(encodings[0], anchors, detector)
    search = _search_each_class if detector.use_regular_nms else _search_best_classes
    (boxes, classes, best), count = search(corners, scores[0, :, scores.shape[2] - detector.num_classes :], detector)
    is_real = best > GONE
    columns = [
        select(is_real[:, None], gather(corners, boxes), 0),
        select(is_real, classes.astype(F32), 0),
        select(is_real, best, 0),
    ]
    return [*(pad_along(x, 0, 0, detector.rows - x.shape[0])[None] for x in columns), count.astype(F32)]


define("detect", lambda *_, **attrs: Detector(**attrs).result_types, expand=_expand_detect)


def _decoded(encodings: Tensor, anchors: Tensor, detector: Detector) -> Tensor:
    """Each box as (top, left, bottom, right)."""
    scales = np.array([detector.y_scale, detector.x_scale, detector.h_scale, detector.w_scale], np.float32)
    offsets, sizes = encodings[:, :4] / scales, anchors[:, 2:]
    centres, halves = offsets[:, :2] * sizes + anchors[:, :2], exp(offsets[:, 2:]) * sizes * 0.5
    return concat([centres - halves, centres + halves], 1)


def _search(corners: Tensor, scores: Tensor, most: int, detector: Detector) -> Chosen:
    """One search for each row of `scores`."""
    overlaps = overlaps_with(corners)

    def rescore(left: Tensor, best: Tensor) -> Tensor:
        return select(overlaps(best) > detector.nms_iou_threshold, GONE, left)

    return select_boxes(select(scores >= detector.nms_score_threshold, scores, GONE), GONE, most, rescore)


def _search_each_class(corners: Tensor, scores: Tensor, detector: Detector) -> tuple[list[Tensor], Tensor]:
    """Regular suppression: a box suppresses only those of its own class. Gives boxes, classes, scores and a count."""
    most = min(detector.detections_per_class, detector.max_detections)
    chosen = _search(corners, transpose(scores, [1, 0]), most, detector)
    candidates = flatten(chosen.scores)
    best, places = top_k(candidates, min(detector.max_detections, most * detector.num_classes))
    return [gather(flatten(chosen.indices), places), places / most, best], Chosen(places[None], best[None]).counts


def _search_best_classes(corners: Tensor, scores: Tensor, detector: Detector) -> tuple[list[Tensor], Tensor]:
    """Fast suppression: each box competes with its highest score, and then has a row for each of its best classes."""
    b, width = scores.builder, detector.max_classes_per_detection
    chosen = _search(corners, reduce(scores, "max", [1])[None], detector.max_detections, detector)
    boxes = chosen.indices[0]
    best, classes = top_k(gather(scores, boxes), min(width, detector.num_classes))
    best = select(reshape(chosen.scores, (detector.max_detections, 1)) > GONE, best, GONE)
    spare = width - best.shape[1]
    columns = (
        boxes[:, None] + b.zeros([width], I32),
        pad_along(classes, 1, 0, spare),
        pad_along(best, 1, 0, spare, GONE),
    )
    return list(map(flatten, columns)), chosen.counts
