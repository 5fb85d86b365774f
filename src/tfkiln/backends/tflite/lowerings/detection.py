"""A detector's post-processing, as the custom operator that every LiteRT build registers."""

from typing import Any

import numpy as np

from tfkiln import core
from tfkiln.backends.tflite.lowering import lowers
from tfkiln.core import Builder, Tensor
from tfkiln.core.detection import Detector
from tfkiln.ir import TensorType
from tfkiln.tf.passes.custom_lists import make_custom


@lowers("detect")
def _detect(b: Builder, _: TensorType, *operands: Tensor, **attrs: Any) -> list[Tensor]:
    from flatbuffers import flexbuffers

    detector = Detector(**attrs)
    boxes, classes, scores, count = b.insert("tfl.custom", operands, detector.result_types)
    assert count.value.op is not None
    make_custom(count.value.op, "TFLite_Detection_PostProcess", bytes(flexbuffers.Dumps(attrs)))
    if detector.use_regular_nms and detector.max_classes_per_detection == 1:
        return [boxes, classes, scores, count]
    # The kernel leaves the rows that it does not fill as they were, holding an earlier call's boxes or other tensors.
    is_filled = count > _detection_of_each_row(detector)[None]
    return [
        core.select(is_filled[..., None], boxes, 0),
        *(core.select(is_filled, x, 0) for x in (classes, scores)),
        count,
    ]


def _detection_of_each_row(detector: Detector) -> Any:
    """Its number, or one that is never reached."""
    rows = np.arange(detector.rows, dtype=np.float32)
    if detector.use_regular_nms:
        return rows
    detections, columns = np.divmod(rows, detector.max_classes_per_detection)
    return np.where(columns < detector.num_classes, detections, detector.max_detections)
