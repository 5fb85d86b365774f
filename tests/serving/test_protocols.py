"""TensorFlow Serving's REST API, and its gRPC services through the official client."""

import gzip
import math
import socket
import time

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

BOX = "/v1/models/box"
ROWS = [
    {"tag": "föö", "signal": [1, 2**60], "sensor": [[1, 2], [3, 4]]},
    {"tag": {"b64": "/wA="}, "signal": [3, 4], "sensor": [[4, 5], [6, 8]]},
]
MIXED = [
    {"tag": "föö", "tag_bytes": {"b64": "ZsO2w7Y="}, "total": 2**60 + 1, "flag": False},
    {"tag": {"b64": "/wA="}, "tag_bytes": {"b64": "/wA="}, "total": 7, "flag": True},
]


def columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.mark.parametrize("path", [BOX, f"{BOX}/versions/123", f"{BOX}/labels/stable"])
def test_status_metadata_and_predict_by_version_and_by_label(server, path):
    available = {"version": "123", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.request(path) == (200, {"model_version_status": [available]})
    metadata = server.request(f"{path}/metadata")[1]
    assert metadata["model_spec"] == {"name": "box", "signature_name": "", "version": "123"}
    x = metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]["x"]
    assert (x["dtype"], [dim["size"] for dim in x["tensor_shape"]["dim"]]) == ("DT_FLOAT", ["-1", "1"])
    assert server.request(f"{path}:predict", {"instances": [[1.0], [2]]}) == (200, {"predictions": [[3.5], [4.0]]})


@pytest.mark.parametrize(
    ("method", "body", "response"),
    [
        ("predict", {"instances": [1.0, 2.0, 5.0]}, {"predictions": [3.5, 4.0, 5.5]}),
        ("predict", {"instances": [{"x": [1]}]}, {"predictions": [[3.5]]}),
        ("predict", {"inputs": [[1], [2]]}, {"outputs": [[3.5], [4]]}),
        ("predict", {"inputs": [[math.inf], [-math.inf]]}, {"outputs": [[math.inf], [-math.inf]]}),
        ("predict", {"signature_name": "scaled", "inputs": {"x": [1], "scale": 5}}, {"outputs": [5]}),
        ("predict", {"signature_name": "scaled", "instances": [1, 4]}, {"predictions": [2, 8]}),
        ("predict", {"signature_name": "mixed", "instances": ROWS}, {"predictions": MIXED}),
        ("predict", {"signature_name": "mixed", "inputs": columns(ROWS)}, {"outputs": columns(MIXED)}),
        ("regress", {"signature_name": "regress", "examples": [{"x": 1.0}, {"x": [2.0]}]}, {"results": [3.5, 4]}),
        (
            "classify",
            {"signature_name": "classify", "context": {"x": 0.25}, "examples": [{}, {"tag": {"b64": "c2Vh"}}]},
            {"results": [[["low", 0.75], ["high", 0.25]], [["sea", 0.75], ["high", 0.25]]]},
        ),
    ],
)
def test_a_request(server, method, body, response):
    assert server.request(f"{BOX}:{method}", body) == (200, response)


def test_nan_and_a_compressed_body(server):
    body = gzip.compress(b'{"instances": [[NaN], [1e0]]}')
    _, response = server.request(f"{BOX}:predict", body, {"Content-Encoding": "gzip"})
    np.testing.assert_array_equal(response["predictions"], [[np.nan], [3.5]])


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/models/half:predict", {"instances": [1]}, 404, "Servable not found for request: Latest(half)"),
        (f"{BOX}/versions/9:predict", {"instances": [1]}, 404, "Servable not found for request: Specific(box, 9)"),
        ("/v1/models/half", None, 404, "Could not find any versions of model half"),
        (f"{BOX}/labels/canary", None, 400, "Unrecognized servable version label"),
        (f"{BOX}:guess", {}, 400, "Malformed request: POST"),
        (f"{BOX}:predict", "{", 400, "JSON Parse error"),
        (f"{BOX}:predict", "[" * 50_000, 400, "JSON Parse error"),
        (f"{BOX}:predict", '{"inputs": ' + "[" * 99 + "]" * 99 + "}", 400, "nests"),
        (f"{BOX}:predict", {"instances": [[1]], "inputs": [[1]]}, 400, "exactly one"),
        (f"{BOX}:predict", {"instances": [[1], [1, 2]]}, 400, "not rectangular"),
        (f"{BOX}:predict", {"instances": [[1, 2]]}, 400, "must have shape"),
        (f"{BOX}:predict", {"instances": [["1"]]}, 400, "expected type: float32"),
        (f"{BOX}:predict", {"instances": [[None]]}, 400, "expected type: float32"),
        (f"{BOX}:predict", {"inputs": {"z": [[1]]}}, 400, "does not have named input: z"),
        (f"{BOX}:predict", {"signature_name": "none", "inputs": 1}, 400, 'name: "none" not found'),
        (f"{BOX}:predict", {"signature_name": "mixed", "instances": [ROWS[0] | {"signal": [1, 2.5]}]}, 400, "int64"),
        (f"{BOX}:predict", {"signature_name": "mixed", "instances": [ROWS[0] | {"tag": {"b64": "*"}}]}, 400, "decoded"),
        (f"{BOX}:regress", {"examples": [{"x": 1.0}]}, 400, "does not take serialised"),
        (f"{BOX}:regress", {"signature_name": "regress", "examples": [{}]}, 400, "x"),
        (f"{BOX}:predict", {"instances": [[1.0]] * 20_000}, 413, "--max_request_bytes"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request(server, path, body, status, message):
    got, response = server.request(path, body)
    assert got == status
    assert message in response["error"]


def test_a_body_that_unpacks_beyond_the_limit(server):
    assert server.request(f"{BOX}:predict", gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"})[0] == 413


def test_an_endless_loop_is_stopped_at_its_deadline(server):
    assert server.request(f"{BOX}:predict", {"signature_name": "endless", "inputs": 5}) == (200, {"outputs": 5})
    assert server.request(f"{BOX}:predict", {"signature_name": "endless", "inputs": 1})[0] == 504
    process = psutil.Process(server.process.pid)

    def is_idle():
        before = process.cpu_times().user
        time.sleep(0.5)
        return process.cpu_times().user == before

    server.wait_until(is_idle, seconds=20)


def test_health_metrics_the_log_and_the_address(server):
    with socket.create_connection(("127.0.0.1", server.rest_port)) as dropped:
        dropped.sendall(b"POST /v1/models/box:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    server.request(BOX)
    assert server.request("/health") == (200, {"ready": True})
    metrics = server.request("/monitoring/prometheus/metrics")[1]
    assert 'tfkiln_request_seconds_count{api="rest",method="status",model="box",status="OK"}' in metrics
    assert 'tfkiln_version_available{model="box",version="123"} 1' in metrics
    assert "--rest_api_num_threads is ignored" in server.log
    listening = [each for each in psutil.Process(server.process.pid).net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}


def spec(signature=""):
    return {"name": "box", "signature_name": signature}


def examples(*xs):
    return {
        "example_list": {"examples": [{"features": {"feature": {"x": {"float_list": {"value": [x]}}}}} for x in xs]}
    }


def predict(channel, signature="", timeout=60, output_filter=(), **inputs):
    tensors = {name: x if hasattr(x, "tensor_shape") else tf.make_tensor_proto(x) for name, x in inputs.items()}
    request = predict_pb2.PredictRequest(model_spec=spec(signature), inputs=tensors, output_filter=output_filter)
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout)


def test_grpc_predict(channel):
    response = predict(channel, x=np.float32([[1], [2]]))
    assert (response.model_spec.version.value, response.outputs["y"].float_val) == (123, [3.5, 4])
    inputs = {"tag": [b"\xff\0"], "signal": np.int64([[1, 2]]), "sensor": np.zeros((1, 2, 2), np.float32)}
    outputs = predict(channel, "mixed", output_filter=["tag", "total"], **inputs).outputs
    assert {name: tf.make_ndarray(y).tolist() for name, y in outputs.items()} == {"tag": [b"\xff\0"], "total": [3]}


def test_grpc_examples(channel):
    stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
    regressed = stub.Regress(regression_pb2.RegressionRequest(model_spec=spec("regress"), input=examples(1, 2))).result
    classified = stub.Classify(
        classification_pb2.ClassificationRequest(model_spec=spec("classify"), input=examples(1, 2))
    ).result
    assert [each.value for each in regressed.regressions] == [3.5, 4]
    assert [(each.label, each.score) for each in classified.classifications[1].classes] == [("low", -1), ("high", 2)]
    tasks = [{"model_spec": spec(key), "method_name": f"tensorflow/serving/{key}"} for key in ("regress", "classify")]
    first, second = stub.MultiInference(inference_pb2.MultiInferenceRequest(tasks=tasks, input=examples(1, 2))).results
    assert (first.regression_result, second.classification_result) == (regressed, classified)


def test_grpc_status_metadata_and_health(channel):
    status = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(
        get_model_status_pb2.GetModelStatusRequest(model_spec=spec())
    )
    assert [(each.version, each.state) for each in status.model_version_status] == [(123, 30)]
    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec=spec(), metadata_field=["signature_def"])
    signatures = get_model_metadata_pb2.SignatureDefMap()
    prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(request).metadata[
        "signature_def"
    ].Unpack(signatures)
    assert list(signatures.signature_def["regress"].outputs) == ["outputs"]
    assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def huge():
    tensor = tf.make_tensor_proto(1.0)
    tensor.tensor_shape.dim.add(size=10**10)
    return tensor


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda channel: predict(channel, x=np.int32([[1]])), "INVALID_ARGUMENT"),
        (lambda channel: predict(channel, x=huge()), "RESOURCE_EXHAUSTED"),
        (lambda channel: predict(channel, x=np.ones((10**5, 1), np.float32)), "RESOURCE_EXHAUSTED"),
        (lambda channel: predict(channel, "endless", timeout=0.3, x=1.0), "DEADLINE_EXCEEDED"),
        (
            lambda channel: channel.unary_unary("/tensorflow.serving.PredictionService/Predict")(b"\xff"),
            "INVALID_ARGUMENT",
        ),
        (
            lambda channel: model_service_pb2_grpc.ModelServiceStub(channel).HandleReloadConfigRequest(
                model_management_pb2.ReloadConfigRequest()
            ),
            "UNIMPLEMENTED",
        ),
    ],
)
def test_a_bad_grpc_request(channel, call, code):
    with pytest.raises(grpc.RpcError) as refusal:
        call(channel)
    assert refusal.value.code().name == code
