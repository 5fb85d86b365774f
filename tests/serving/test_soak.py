"""Five minutes of traffic, with swaps, broken versions, bad requests and dropped connections."""

import itertools
import random
import shutil
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tensorflow as tf
from servers import Server
from support.graph_files import save
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

SECONDS = 300
PREDICT = "/v1/models/default:predict"
FACTORS = 1, 2, 3


def save_scaler(path, factor):
    """Row x of its table is x * factor, and it says which factor that is."""
    table = tf.Variable(np.arange(250_000, dtype=np.float32)[:, None].repeat(4, 1) * factor)
    return save(
        path, lambda x: tf.gather(table, x) * [1.0, 1.0, 1.0, 0.0] + [0, 0, 0, factor], [None], tf.int32, [table]
    )


def is_right(x, rows):
    factor = rows[0][3]
    return factor in FACTORS and rows == [[each * factor] * 3 + [factor] for each in x]


@pytest.mark.slow
def test_no_answer_is_wrong_or_lost_and_memory_stays_flat(tmp_path):
    models, base = [save_scaler(tmp_path / f"times{factor}", factor) for factor in FACTORS], tmp_path / "base"
    shutil.copytree(models[0], base / "1")
    stop, counts = threading.Event(), Counter()

    def over_rest():
        x = random.choices(range(250_000), k=random.randint(1, 9))
        status, response = server.request(PREDICT, {"instances": x})
        assert status == 200 and is_right(x, response["predictions"]), response

    def over_grpc():
        x = random.choices(range(250_000), k=random.randint(1, 9))
        request = predict_pb2.PredictRequest(model_spec={"name": "default"}, inputs={"x": tf.make_tensor_proto(x)})
        assert is_right(x, tf.make_ndarray(stub.Predict(request, 60).outputs["y"]).tolist())

    def misbehave():
        body, status = random.choice([("{", 400), ({"instances": [10**7]}, 400), ({"instances": [1] * 50_000}, 413)])
        assert server.request(PREDICT, body)[0] == status
        with socket.create_connection(("127.0.0.1", server.rest_port)) as dropped:
            whole = f'POST {PREDICT} HTTP/1.1\r\nHost: a\r\nContent-Length: 18\r\n\r\n{{"instances": [1]}}'
            dropped.sendall(whole[: random.randint(1, len(whole))].encode())

    def swap(numbers=itertools.count(2)):  # noqa: B008
        number = next(numbers)
        folder = shutil.copytree(models[number % 3], base / str(number))
        if number % 4 == 0:
            next(folder.glob("variables/*.data*")).write_bytes(b"broken")
        shutil.rmtree(base / str(number - 5), ignore_errors=True)
        stop.wait(3)

    def repeat(action):
        while not stop.is_set():
            action()
            counts[action.__name__] += 1

    flags = f"--model_base_path={base}", "--enable_batching", "--max_request_bytes=100000"
    with Server(*flags) as server, ThreadPoolExecutor(8) as pool:
        channel = grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)])
        stub, process, megabytes = (
            prediction_service_pb2_grpc.PredictionServiceStub(channel),
            psutil.Process(server.process.pid),
            [],
        )
        running = [
            pool.submit(repeat, action) for action in (over_rest, over_rest, over_grpc, over_grpc, misbehave, swap)
        ]
        try:
            for _ in range(SECONDS):
                time.sleep(1)
                megabytes.append(process.memory_info().rss / 2**20)
        finally:
            stop.set()
        for each in running:
            each.result()
        log = server.log
    _, early, *_, late = (np.median(fifth) for fifth in np.array_split(megabytes, 5))
    print(counts, f"{log.count('is ready')} versions, {early:.0f} MB then {late:.0f} MB")
    assert "Traceback" not in log
    assert log.count("is ready") > 20
    assert late < early + 15
