"""Flags, version folders, libraries and draining."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf
from servers import Server
from support.graph_files import save, save_squarer
from tensorflow_serving.apis import prediction_log_pb2

import tfkiln
from tfkiln.serving.flags import read_flags
from tfkiln.serving.versions import Registry


@pytest.fixture(scope="module")
def squarers(tmp_path_factory):
    return {value: save_squarer(tmp_path_factory.mktemp("squarer"), float(value)) for value in (1, 2, 3)}


class Watched:
    """A registry that polls when it is told to."""

    def __init__(self, *flags):
        self.config = read_flags([*map(str, flags), "--backend=reference"])
        self.registry = Registry(self.config)
        self.poll()

    def poll(self):
        for _ in range(2):  # A folder is loaded once it has been seen twice unchanged.
            self.registry.refresh(self.config.models)

    def answer(self, version=None):
        return (
            self.registry.find("default", version, None).endpoint("").call({"x": tf.constant([0]).numpy()})["y"].item()
        )

    def states(self):
        return {number: status["state"] for number, status in self.registry.models["default"].statuses().items()}


def test_a_version_takes_over_only_once_it_is_whole(squarers, tmp_path):
    shutil.copytree(squarers[1], tmp_path / "1")
    watched = Watched(f"--model_base_path={tmp_path}")
    shard = next(shutil.copytree(squarers[2], tmp_path / "2").glob("variables/*.data*"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:100])
    watched.poll()
    assert (watched.answer(), watched.states()) == (1, {1: "AVAILABLE", 2: "END"})
    shard.write_bytes(whole)
    watched.poll()
    assert (watched.answer(), watched.states()) == (4, {1: "END", 2: "AVAILABLE"})
    shutil.rmtree(tmp_path / "2")
    watched.poll()
    assert watched.answer() == 1
    shutil.rmtree(tmp_path / "1")
    watched.poll()
    assert watched.answer() == 1


@pytest.mark.parametrize(
    ("policy", "served"),
    [("all {}", [1, 2, 3]), ("latest { num_versions: 2 }", [2, 3]), ("specific { versions: 1 }", [1])],
)
def test_version_policies(squarers, tmp_path, policy, served):
    for value, folder in squarers.items():
        (tmp_path / str(value)).symlink_to(folder)
    model = f'name: "default" base_path: "{tmp_path}" model_version_policy {{ {policy} }}'
    (tmp_path / "config").write_text(f"model_config_list {{ config {{ {model} }} }}")
    watched = Watched(f"--model_config_file={tmp_path / 'config'}")
    assert {number: watched.answer(number) for number in watched.states()} == {number: number**2 for number in served}


@pytest.mark.parametrize(("row", "answer"), [(0, 4), (10**6, 1)], ids=["passes", "fails"])
def test_a_version_must_pass_its_warm_up(squarers, tmp_path, row, answer):
    shutil.copytree(squarers[1], tmp_path / "1")
    (extra := shutil.copytree(squarers[2], tmp_path / "2") / "assets.extra").mkdir()
    log = prediction_log_pb2.PredictionLog(predict_log={"request": {"inputs": {"x": tf.make_tensor_proto([row])}}})
    with tf.io.TFRecordWriter(str(extra / "tf_serving_warmup_requests")) as writer:
        writer.write(log.SerializeToString())
    assert Watched(f"--model_base_path={tmp_path}").answer() == answer


def test_a_library_is_loaded_only_when_it_is_asked_for(squarers, tmp_path):
    tfkiln.load(squarers[2]).convert(tmp_path / "2", "c", name="two")
    shutil.copytree(squarers[1], tmp_path / "1")
    assert Watched(f"--model_base_path={tmp_path}").answer() == 1
    assert Watched(f"--model_base_path={tmp_path}", "--allow_libraries").answer() == 4
    assert Watched(tmp_path / "2").answer() == 4
    shutil.copytree(squarers[3], tmp_path / "2", dirs_exist_ok=True)
    assert Watched(tmp_path / "2").answer() == 9


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to serve"),
        ("m --ssl_config_file=a", "does not honour --ssl_config_file"),
        ("m --rest_api_prot=1", "Did you mean '--rest_api_port'"),
        ("m --port=8501", "are the same"),
        ("--model_base_path=gs://bucket/m", "not a local path"),
        ("m --batching_parameters_file=b", "needs --enable_batching"),
        ("--model_config_file=absent", "cannot read absent"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(tfkiln.Error, match=message):
        read_flags(flags.split())


def test_no_request_fails_during_a_swap(squarers, tmp_path):
    shutil.copytree(squarers[1], tmp_path / "1")
    with Server(f"--model_base_path={tmp_path}", "--file_system_poll_wait_seconds=0.1") as server:
        responses = []

        def has_swapped():
            responses.append(server.request("/v1/models/default:predict", {"instances": [5]}))
            return responses[-1] != responses[0]

        has_swapped()
        shutil.copytree(squarers[2], tmp_path / "2")
        server.wait_until(has_swapped)
    assert [responses[0], responses[-1]] == [(200, {"predictions": [[y]]}) for y in (1, 4)]


def test_sigterm_lets_a_request_finish_and_a_full_queue_refuses(tmp_path):
    def count(x):
        return tf.while_loop(lambda i, y: i < x, lambda i, y: [i + 1, tf.cos(y)], [0, 0.0])[1]

    with (
        Server(save(tmp_path / "count", count, [], tf.int32), "--max_queued_requests=1") as server,
        ThreadPoolExecutor() as pool,
    ):
        slow = pool.submit(server.request, "/v1/models/count:predict", {"inputs": 10**8})
        server.wait_until(lambda: "tfkiln_pending_requests 1" in server.request("/metrics")[1])
        assert server.request("/v1/models/default:predict", {"inputs": 1})[0] == 503
        server.process.send_signal(signal.SIGTERM)
        assert slow.result() == (200, {"outputs": pytest.approx(0.739085)})
        assert server.process.wait(60) == 0
