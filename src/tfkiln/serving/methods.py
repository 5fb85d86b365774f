"""What TensorFlow Serving's methods feed to a signature, and what they make of its outputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfkiln.errors import Error
from tfkiln.formats.tensors import to_array, to_listed_proto
from tfkiln.ir import Array
from tfkiln.ir.dtypes import DTYPES, STRING, plain_dtype
from tfkiln.serving.messages import Code, RequestError, message
from tfkiln.serving.servable import Arrays, Endpoint, Servable

_DTYPES = {dtype.tf_number: plain_dtype(dtype) for dtype in DTYPES}


def check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise RequestError(
            Code.RESOURCE_EXHAUSTED,
            f"the request stands for more than {most_bytes} bytes. Send smaller ones, or raise --max_request_bytes.",
        )


def tensors_feed(endpoint: Endpoint, tensors: Mapping[str, Any], most_bytes: int) -> Arrays:
    """A `TensorProto` may list one value for a huge shape, so it is measured before it is filled."""
    feed, size = {}, 0
    for name, tensor in tensors.items():
        if name not in endpoint.inputs:
            raise Error(
                f"input tensor alias not found in signature: {name}. The inputs are {', '.join(endpoint.inputs)}."
            )
        dtype = endpoint.inputs[name].dtype
        if (given := _DTYPES.get(tensor.dtype)) != dtype:
            raise Error(f"the input {name} must be {dtype}, but is {given or 'of an unknown type'}.")
        count = math.prod(abs(dim.size) for dim in tensor.tensor_shape.dim[:64])
        repeated = len(tensor.string_val[-1]) * max(count - len(tensor.string_val), 0) if tensor.string_val else 0
        size += count * dtype.numpy.itemsize + repeated
        check_size(size, most_bytes)
        try:
            feed[name] = np.require(to_array(tensor), requirements=["C", "A"])
        except Error:
            raise Error(f"the values of the input {name} do not fit its shape.") from None
    return feed


def fill_outputs(tensors: Any, outputs: Arrays, wanted: Sequence[str]) -> None:
    if unknown := [name for name in wanted if name not in outputs]:
        raise Error(f"output tensor alias not found in signature: {unknown[0]}. The outputs are {', '.join(outputs)}.")
    for name in wanted or outputs:
        tensors[name].CopyFrom(to_listed_proto(outputs[name]))


def examples_feed(endpoint: Endpoint, given: Any, most_bytes: int) -> Arrays:
    """`given` is an `Input` message. Joined messages merge, which gives each example the context's features."""
    if len(endpoint.inputs) != 1 or next(iter(endpoint.inputs.values())).dtype != STRING:
        raise Error(
            "this signature does not take serialised tf.Example records. Use predict, or name another signature."
        )
    context = given.example_list_with_context.context.SerializeToString()
    examples = given.example_list.examples or given.example_list_with_context.examples
    if not examples:
        raise Error("Input is empty.")
    check_size(len(context) * len(examples), most_bytes)
    records = np.fromiter((context + example.SerializeToString() for example in examples), object)
    return dict.fromkeys(endpoint.inputs, records)


def _rows(feed: Arrays) -> int:
    return len(next(iter(feed.values())))


def classification(feed: Arrays, outputs: Arrays) -> Any:
    """A `ClassificationResult`."""
    tables = {name: outputs[name] for name in ("classes", "scores") if name in outputs}
    shapes = {table.shape for table in tables.values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2 or shape[0] != _rows(feed):
        raise Error("classify needs the outputs `classes` or `scores`, of shape [examples, classes]. Use predict.")
    labels, scores = (
        tables.get("classes", np.full(shape, b"", object)),
        tables.get("scores", np.zeros(shape, np.float32)),
    )
    if labels.dtype != object or scores.dtype != np.float32:
        raise Error("classify needs `classes` to be strings and `scores` to be float32. Use predict.")
    result = message("ClassificationResult")()
    for row_labels, row_scores in zip(labels.tolist(), scores.tolist(), strict=True):
        classes = result.classifications.add().classes
        for label, score in zip(row_labels, row_scores, strict=True):
            classes.add(label=label.decode(errors="backslashreplace"), score=score)
    return result


def regression(feed: Arrays, outputs: Arrays) -> Any:
    """A `RegressionResult`."""
    values: Array | None = outputs.get("outputs")
    if values is None or values.dtype != np.float32 or values.shape not in ((_rows(feed),), (_rows(feed), 1)):
        raise Error("regress needs the output `outputs`, with one float32 for each example. Use predict.")
    return message("RegressionResult")(regressions=[{"value": value} for value in values.ravel().tolist()])


def metadata(servable: Servable) -> Any:
    """A `GetModelMetadataResponse`."""
    response = message("GetModelMetadataResponse")(model_spec=model_spec(servable))
    response.metadata["signature_def"].Pack(message("SignatureDefMap")(signature_def=servable.signature_defs))
    return response


def model_spec(servable: Servable, signature: str = "") -> Any:
    return message("ModelSpec")(name=servable.name, version={"value": servable.version}, signature_name=signature)
