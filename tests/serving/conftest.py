import grpc
import pytest
import tensorflow as tf
from servers import Server


def save_toolbox(path):
    """One signature for each thing that a request can ask for."""

    def parsed(inputs):
        features = {"x": tf.io.FixedLenFeature([1], tf.float32), "tag": tf.io.FixedLenFeature([1], tf.string, b"low")}
        return tf.io.parse_example(inputs, features)

    def classify(inputs):
        x, tag = parsed(inputs)["x"], parsed(inputs)["tag"]
        return {"classes": tf.concat([tag, tf.fill(tf.shape(tag), b"high")], 1), "scores": tf.concat([1 - x, x], 1)}

    def mixed(tag, signal, sensor):
        return {"tag": tag, "tag_bytes": tag, "total": tf.reduce_sum(signal, 1), "flag": sensor[:, 0, 0] > 2}

    def endless(x):
        return {"y": tf.while_loop(lambda y: y < 2, lambda y: [tf.sin(y)], [x])[0]}

    two, spec, records = tf.constant(2.0), tf.TensorSpec, [tf.TensorSpec([None], tf.string, "inputs")]
    functions = {
        "serving_default": (lambda x: {"y": x * 0.5 + 3}, [spec([None, 1], name="x")]),
        "scaled": (lambda x, scale=two: {"y": x * scale}, [spec([None], name="x"), spec([], name="scale")]),
        "regress": (lambda inputs: {"outputs": parsed(inputs)["x"] * 0.5 + 3}, records),
        "classify": (classify, records),
        "mixed": (
            mixed,
            [spec([None], tf.string, "tag"), spec([None, 2], tf.int64, "signal"), spec([None, 2, 2], name="sensor")],
        ),
        "endless": (endless, [spec([], name="x")]),
    }
    signatures = {key: tf.function(f, input_signature=specs, autograph=False) for key, (f, specs) in functions.items()}
    tf.saved_model.save(tf.Module(), str(path), signatures)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_toolbox(folder / "box" / "00123")
    (folder / "models.config").write_text(f"""model_config_list {{ config {{
        name: "box" base_path: "{folder / "box"}" model_platform: "tensorflow"
        version_labels {{ key: "stable" value: 123 }} }} }}""")
    flags = "--rest_api_timeout_in_ms=3000", "--max_request_bytes=100000", "--rest_api_num_threads=8"
    with Server(f"--model_config_file={folder / 'models.config'}", *flags) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened
