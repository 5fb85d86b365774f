"""Tensors and examples in the JSON of TensorFlow Serving's REST API."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from tfkiln.errors import Error
from tfkiln.ir import Array, DType
from tfkiln.ir.dtypes import BOOL, STRING
from tfkiln.serving.messages import message
from tfkiln.serving.servable import Arrays, Endpoint

DEEPEST_TENSOR = 32


def parse(body: bytes) -> dict[str, Any]:
    """orjson is several times as fast, but JSON proper has no NaN and no infinities."""
    try:
        request = json.loads(body) if b"NaN" in body or b"Infinity" in body else orjson.loads(body)
    except (ValueError, RecursionError) as error:
        raise Error(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict):
        raise Error("the request must be a JSON object.")
    if not isinstance(request.get("signature_name", ""), str):
        raise Error("signature_name must be a string.")
    return request


def dump(response: Any) -> bytes:
    text = orjson.dumps(response, default=_listed, option=orjson.OPT_SERIALIZE_NUMPY)
    return json.dumps(response, default=_listed).encode() if b"null" in text else text  # orjson's spelling of NaN.


def _listed(value: Any) -> Any:
    return value.tolist()


def _is_bytes(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"} and isinstance(value["b64"], str)


def _as_bytes(value: Any) -> bytes:
    """Either alphabet of Base64 is taken, with or without its padding."""
    try:
        if isinstance(value, str):
            return value.encode()
        text = value["b64"].rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError as error:
        raise Error(f"a string cannot be decoded: {error}") from None


def to_array(name: str, value: Any, dtype: DType) -> Array:
    try:
        items = np.array(value, object)
    except ValueError:
        raise Error(f"the input {name} is not rectangular. Pad its rows to one length.") from None
    if items.ndim > DEEPEST_TENSOR:
        raise Error(f"the input {name} nests more than {DEEPEST_TENSOR} deep.")
    flat = items.ravel().tolist()
    kinds = set(map(type, flat))
    if list in kinds:
        raise Error(f"the input {name} is not rectangular. Pad its rows to one length.")
    if dtype == STRING and all(isinstance(item, str) or _is_bytes(item) for item in flat):
        return np.fromiter(map(_as_bytes, flat), object).reshape(items.shape)
    if dtype == STRING or not kinds <= ({bool} if dtype == BOOL else {int} if dtype.is_integer else {int, float}):
        raise Error(f"the input {name} has a value that is not of the expected type: {dtype}.")
    try:
        with np.errstate(over="ignore"):
            return np.array(flat, dtype.numpy).reshape(items.shape)
    except OverflowError:
        raise Error(f"the input {name} has a value that {dtype} cannot hold.") from None


def predict_feed(endpoint: Endpoint, request: Mapping[str, Any]) -> Arrays:
    if ("instances" in request) == ("inputs" in request):
        raise Error("Missing 'inputs' or 'instances' key. A request has exactly one of them.")
    columns = _columns(request["instances"]) if "instances" in request else request["inputs"]
    if not isinstance(columns, dict) or _is_bytes(columns):
        required = [name for name in endpoint.inputs if name not in endpoint.optional] or list(endpoint.inputs)
        if len(required) != 1:
            raise Error(f"the inputs are {', '.join(endpoint.inputs)}, so each value needs its input's name.")
        columns = {required[0]: columns}
    if unknown := columns.keys() - endpoint.inputs.keys():
        raise Error(
            f"JSON object: does not have named input: {min(unknown)}. The inputs are {', '.join(endpoint.inputs)}."
        )
    return {name: to_array(name, value, endpoint.inputs[name].dtype) for name, value in columns.items()}


def _columns(instances: Any) -> Any:
    if not isinstance(instances, list) or not instances:
        raise Error("instances must be a list with at least one value.")
    first = instances[0]
    if not isinstance(first, dict) or _is_bytes(first):
        return instances
    if not all(isinstance(instance, dict) and instance.keys() == first.keys() for instance in instances):
        raise Error("the instances name different inputs. Give each the same keys.")
    return {name: [instance[name] for instance in instances] for name in first}


def predict_response(outputs: Arrays, by_rows: bool) -> dict[str, Any]:
    values = {name: _as_json(name, array) for name, array in outputs.items()}
    if not by_rows:
        return {"outputs": next(iter(values.values())) if len(values) == 1 else values}
    firsts = {array.shape[:1] for array in outputs.values()}
    if len(firsts) != 1 or () in firsts:
        raise Error(
            "the outputs have no batch size in common, so they have no rows. Use 'inputs' in place of 'instances'."
        )
    if len(values) == 1:
        return {"predictions": next(iter(values.values()))}
    return {"predictions": [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]}


def _as_json(name: str, array: Array) -> Any:
    if array.dtype == object:
        spelt = (_spelt(item, name.endswith("_bytes")) for item in array.flat)
        return np.fromiter(spelt, object).reshape(array.shape).tolist()
    if array.dtype.kind == "c":
        raise Error(f"the output {name} is complex, which JSON cannot hold. Use gRPC.")
    return array if array.dtype.kind in "biu" or array.dtype.itemsize >= 4 else array.astype(np.float32)


def _spelt(item: bytes, is_binary: bool) -> Any:
    """Bytes that are not UTF-8 would not be JSON, so they go in Base64 under any name."""
    with suppress(UnicodeDecodeError):
        if not is_binary:
            return item.decode()
    return {"b64": base64.b64encode(item).decode()}


def examples_input(request: Mapping[str, Any]) -> Any:
    """An `Input` message."""
    examples, given = request.get("examples"), message("Input")()
    if not isinstance(examples, list):
        raise Error("the request must have a list of examples.")
    _fill(given.example_list_with_context.context, request.get("context", {}))
    for features in examples:
        _fill(given.example_list_with_context.examples.add(), features)
    return given


def _fill(example: Any, features: Any) -> None:
    if not isinstance(features, dict):
        raise Error("each example, and the context, must be a JSON object.")
    for name, value in features.items():
        values = value if isinstance(value, list) else [value]
        kinds = set(map(type, values))
        try:
            feature = example.features.feature[name]
            if kinds == {int}:
                feature.int64_list.value.extend(values)
            elif kinds in ({float}, {int, float}):
                feature.float_list.value.extend(values)
            elif all(isinstance(item, str) or _is_bytes(item) for item in values):
                feature.bytes_list.value.extend(map(_as_bytes, values))
            else:
                raise Error(f"the feature {name} must hold only numbers or only strings.")
        except (ValueError, OverflowError):
            raise Error(f"the feature {name!a} has a name or a number that an example cannot hold.") from None
