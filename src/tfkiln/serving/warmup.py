"""Replays the requests that a version brings in `assets.extra`, before it takes traffic."""

import itertools
import struct
from pathlib import Path

from google.protobuf.message import DecodeError

from tfkiln.cancellation import Cancellation
from tfkiln.errors import Error
from tfkiln.formats.records import read_records
from tfkiln.serving import methods
from tfkiln.serving.config import Limits
from tfkiln.serving.messages import message
from tfkiln.serving.servable import Servable

MOST_REQUESTS = 1000


def warm_up(servable: Servable, folder: Path, limits: Limits) -> int:
    """Gives the number of requests. One that fails makes the version count as broken, as in TensorFlow Serving."""
    file = folder / "assets.extra" / "tf_serving_warmup_requests"
    if not file.is_file():
        return 0
    try:
        with file.open("rb") as opened:
            logs = list(map(message("PredictionLog").FromString, itertools.islice(read_records(opened), MOST_REQUESTS)))
    except (OSError, DecodeError, struct.error) as error:
        raise Error(f"{file} is damaged or cut short. Write it again as a TFRecord file of PredictionLogs.") from error
    for log in logs:
        kind = log.WhichOneof("log_type")
        if kind not in ("predict_log", "classify_log", "regress_log", "multi_inference_log"):
            raise Error(f"{file} has a request that is not a prediction, a classification or a regression. Remove it.")
        request = getattr(log, kind).request
        for task in request.tasks if kind == "multi_inference_log" else [request]:
            endpoint = servable.endpoint(task.model_spec.signature_name)
            if kind == "predict_log":
                feed = methods.tensors_feed(endpoint, request.inputs, limits.request_bytes)
            else:
                feed = methods.examples_feed(endpoint, request.input, limits.request_bytes)
            with Cancellation(limits.seconds).applied():
                endpoint.call(feed)
    return len(logs)
