"""Quantising TensorFlow's own models through the public interface, and running what TensorFlow quantised."""

import json
import re
import sys

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from support.harness import normal
from support.litert import operators

import tfkiln
from tfkiln.analysis.noise import decibels
from tfkiln.cli import main
from tfkiln.formats.flatbuffer_model import read_model

IMAGES = normal(12, 1, 8, 8, 8)
IMAGE, FEEDS = IMAGES[0], [{"x": x} for x in IMAGES[1:]]


def weights(*shape, seed=0):
    return normal(*shape, seed=seed) / np.float32(np.prod(shape[:-1]) ** 0.5)


def network(x):
    x = tf.nn.relu(tf.nn.conv2d(x / 4, weights(3, 3, 8, 32) * 4, 1, "SAME", name="first") + normal(32) / 4)
    x = tf.nn.max_pool2d(
        tf.nn.relu6(tf.nn.depthwise_conv2d(x, weights(3, 3, 32, 1) * 6, [1] * 4, "SAME")), 2, 2, "SAME"
    )
    return tf.nn.softmax(tf.matmul(tf.reshape(x, [-1, 512]), weights(512, 32), name="last") + normal(32) / 4)


def saved(function, folder, shape=IMAGE.shape):
    module = tf.Module()
    serve = tf.function(lambda x: {"y": function(x)}, input_signature=[tf.TensorSpec(shape, name="x")], autograph=False)
    tf.saved_model.save(module, str(folder / "model"), signatures=serve)
    return folder / "model"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(network, tmp_path_factory.mktemp("network"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tfkiln", *map(str, words)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr().out

    return run


def litert(path, x):
    return Interpreter(str(path)).get_signature_runner()(x=x)["y"]


def quality(function, path, x):
    return decibels([function(tf.constant(x)).numpy()], [litert(path, x)])


def tensors(path):
    return Interpreter(str(path)).get_tensor_details()


# Calibration


def test_every_way_of_giving_samples_gives_one_file(model, path, tmp_path, command):
    def written(calibration):
        tfkiln.load(model).convert(path, quantize="int8", calibration=calibration)
        return path.read_bytes()

    expected = written(FEEDS)
    assert quality(network, path, IMAGE) > 25
    assert written({"x": x.astype(np.float64)} for x in IMAGES[1:]) == expected
    assert written(tf.data.Dataset.from_tensor_slices({"x": IMAGES[1:]})) == expected
    np.savez(tmp_path / "batch.npz", x=IMAGES[1:5, 0])
    np.savez_compressed(tmp_path / "stack.npz", x=IMAGES[5:])
    files = ["--calibration", tmp_path / "batch.npz", "--calibration", tmp_path / "stack.npz"]
    assert command("convert", model, "-o", path, "--quantize", "int8", *files)[0] == 0
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int7"}, "Did you mean"),
        ({"quantize": "int8"}, "--calibration"),
        ({"calibration": FEEDS}, "--quantize int8"),
        ({"quantize": "fp16", "integer_only": True}, "--quantize int8"),
        ({"quantize": "int8", "calibration": FEEDS, "io_type": "int32"}, "float32, int8, uint8, int16"),
        ({"quantize": "int8", "calibration": FEEDS, "io_type": "int8", "to": "graphdef"}, "cannot say"),
        ({"quantize": "int8", "calibration": FEEDS[0]}, "list of dicts"),
        ({"quantize": "int8", "calibration": [*FEEDS[:2], {"z": IMAGE}]}, "feed 3 .* no input 'z'"),
        ({"quantize": "int8", "calibration": [{}]}, "'x' must be fed"),
        ({"quantize": "int8", "calibration": [{"x": IMAGE[..., :3]}]}, "must have shape"),
        ({"quantize": "int8", "calibration": [{"x": IMAGE * np.nan}]}, "NaN"),
        ({"quantize": "int8", "calibration": [{"x": IMAGE * 0}]}, "zero"),
    ],
)
def test_bad_requests_write_nothing(model, path, options, message):
    with pytest.raises(tfkiln.Error, match=message):
        tfkiln.load(model).convert(path, **options)
    assert not path.exists()


def test_bad_calibration_files(model, path, tmp_path, command):
    np.save(tmp_path / "bare.npy", IMAGE[0, 0])
    (tmp_path / "text.npz").write_text("1, 2, 3")
    for name, message in (("bare.npy", "must have shape"), ("text.npz", "NumPy arrays"), ("none.npz", "cannot read")):
        error, _ = command("convert", model, "-o", path, "--quantize", "int8", "--calibration", tmp_path / name)
        assert message in error
        assert "--feed" not in error


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_calibration_sees_into_a_branch_in_a_loop(tmp_path, path, backend):
    def function(x):
        def step(i, h):
            arms = (lambda seed=seed: tf.tanh(h @ weights(64, 64, seed=seed) / 2) for seed in (1, 2))
            return i + 1, tf.cond(i % 2 == 0, *arms) + x

        return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, [0, x])[1]

    model, x = tfkiln.load(saved(function, tmp_path, [None, 64])), IMAGE.reshape(-1, 64)
    feeds = [{"x": feed["x"].reshape(-1, 64)} for feed in FEEDS]
    model.convert(path, quantize="int8", calibration=feeds)
    assert operators(path).count("quantize") >= 2
    assert quality(function, path, x[:5]) > 30
    y = model.compile(backend, quantize="int8", calibration=feeds)(x=x)["y"]
    assert 30 < decibels([function(x).numpy()], [y]) < 70


def test_a_feed_calibrates_the_signatures_that_it_fits_and_leaves_state_alone(tmp_path):
    module = tf.Module()
    module.total = tf.Variable(tf.zeros([8, 32]))
    rows = [{"x": feed["x"].reshape(8, 64)} for feed in FEEDS]
    add = tf.function(lambda x: {"y": module.total.assign_add(x @ weights(64, 32))}, autograph=False)
    other = tf.function(lambda z: {"y": z @ weights(64, 32, seed=1)}, autograph=False)
    specs = {name: tf.TensorSpec([8, 64], name=name) for name in "xz"}
    signatures = {"add": add.get_concrete_function(specs["x"]), "other": other.get_concrete_function(specs["z"])}
    tf.saved_model.save(module, str(tmp_path), signatures=signatures)
    run, x = tfkiln.load(tmp_path).compile("reference", quantize="int8", calibration=rows), IMAGE.reshape(8, 64)
    with_inputs_rounded = decibels([x @ weights(64, 32)], [run.signatures["add"](x=x)["y"]])
    assert 33 < with_inputs_rounded < decibels([x @ weights(64, 32, seed=1)], [run.signatures["other"](z=x)["y"]]) - 3


# What stays in float


def test_a_layer_that_would_lose_too_much_stays_in_float(tmp_path, path, caplog):
    """One feature is in the thousands, and the first layer's weights make up for that."""
    sizes = np.float32([5000] + [1] * 63)

    def function(x):
        return tf.nn.relu(tf.matmul(x, weights(64, 64) / sizes[:, None], name="raw")) @ weights(64, 32)

    model, rows = tfkiln.load(saved(function, tmp_path, [None, 64])), IMAGES.reshape(12, -1, 64) * sizes
    options = {"quantize": "int8", "calibration": [{"x": x} for x in rows[1:]]}
    model.convert(path, **options)
    assert operators(path) == ["fully_connected", "quantize", "fully_connected", "dequantize"]
    assert quality(function, path, rows[0]) > 30
    with caplog.at_level("INFO", "tfkiln"):
        model.convert(path, **options, integer_only=True)
    assert operators(path) == ["quantize", "fully_connected", "fully_connected", "dequantize"]
    assert float(re.findall(r"the worst output keeps (\S+) dB", caplog.text)[-1]) < 10


def test_a_file_for_a_microcontroller(model, path, tmp_path, command):
    tfkiln.load(model).convert(path, quantize="int8", calibration=FEEDS, integer_only=True, io_type="int8")
    assert {tensor["dtype"] for tensor in tensors(path)} == {np.int8, np.int32}
    np.savez(tmp_path / "feed.npz", x=IMAGE)
    status, text = command("verify", model, path, "--feed", tmp_path / "feed.npz", "--tolerance", 0.1, "--json")
    assert status == 0
    assert [layer["snr_db"] > 25 for layer in json.loads(text)["layers"]] == [True] * 3


def test_int8_ends_around_ops_that_stay_in_float(tmp_path, path, command):
    model = saved(lambda x: tf.sin(network(tf.cos(x)) * 9), tmp_path)
    tfkiln.load(model).convert(path, quantize="int8", calibration=FEEDS, io_type="int8")
    interpreter = Interpreter(str(path))
    assert [end["dtype"] for end in interpreter.get_input_details() + interpreter.get_output_details()] == [np.int8] * 2
    np.savez(tmp_path / "feed.npz", x=IMAGE)
    assert command("verify", model, path, "--feed", tmp_path / "feed.npz", "--tolerance", 0.1)[0] == 0


# Trained ranges


@pytest.mark.parametrize("bits", [8, 4])
def test_a_model_trained_with_fake_quant(tmp_path, path, bits):
    def ranged(x, low, high):
        return tf.quantization.fake_quant_with_min_max_vars(x, low, high)

    def narrow(kernel, peak):
        return tf.quantization.fake_quant_with_min_max_vars(kernel, -peak, peak, bits, narrow_range=True)

    def function(x):
        x = tf.nn.conv2d(ranged(x, -4.0, 4.0), narrow(weights(3, 3, 8, 32), 0.4), 1, "SAME")
        x = tf.nn.batch_normalization(x, normal(32) / 4, 1 + normal(32) ** 2, normal(32) / 4, normal(32), 1e-3)
        x = tf.nn.depthwise_conv2d(ranged(tf.nn.relu(x), 0.0, 6.0), narrow(normal(3, 3, 32, 1), 3.0), [1] * 4, "SAME")
        x = tf.reshape(ranged(x, -20.0, 20.0), [-1, 2048])
        return ranged(x @ narrow(weights(2048, 16), 0.08) + normal(16), -8.0, 8.0)

    tfkiln.load(saved(function, tmp_path)).convert(path, quantize="int8", integer_only=True)
    assert operators(path) == ["quantize", "conv_2d", "depthwise_conv_2d", "reshape", "fully_connected", "dequantize"]
    assert np.abs(litert(path, IMAGE) - function(IMAGE)).max() < 1.01 * 16 / 255
    (dense,) = (tensor for tensor in tensors(path) if list(tensor["shape"]) == [16, 2048])
    np.testing.assert_allclose(dense["quantization_parameters"]["scales"], 0.08 / (2 ** (bits - 1) - 1), rtol=1e-5)
    assert path.stat().st_size < 36_000 * bits / 8 + 5000


# verify


@pytest.mark.parametrize("name", ["model.tflite", "model.mlir", "model.pb"])
def test_verify_lists_layers_worst_first(model, tmp_path, command, name):
    tfkiln.load(model).convert(tmp_path / name, quantize="int4-weights")
    status, text = command("verify", model, tmp_path / name, "--json")
    report = json.loads(text)
    assert status == 1
    assert [layer["layer"].split("/")[-1] for layer in report["layers"]] == ["last", "first", "depthwise"]
    assert 15 < report["layers"][0]["snr_db"] < 25 < 38 < report["layers"][1]["snr_db"]
    assert "of weights" in command("verify", model, tmp_path / name)[1]


# Files from TensorFlow's converter


CALIBRATED = {"representative_dataset": lambda: FEEDS}
INT16 = tf.lite.TargetSpec([tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8])
SETTINGS = {
    "dynamic": {},
    "fp16": {"target_spec": tf.lite.TargetSpec(supported_types=[tf.float16])},
    "int8": CALIBRATED,
    "integer ends": CALIBRATED | {"inference_input_type": tf.int8, "inference_output_type": tf.uint8},
    "int16": CALIBRATED | {"target_spec": INT16},
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_files_that_tensorflow_quantized_run(model, path, command, kind):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(model))
    vars(converter).update(SETTINGS[kind], optimizations=[tf.lite.Optimize.DEFAULT])
    path.write_bytes(converter.convert())
    x = (IMAGE * 30).astype(np.int8) if kind == "integer ends" else IMAGE
    expected = litert(path, x)
    for backend in ("reference", "native"):
        y = tfkiln.load(path).compile(backend)(x=x)["y"]
        assert y.dtype == expected.dtype
        assert decibels([expected], [y]) > 30
    if kind == "int8":
        assert len(json.loads(command("verify", model, path, "--json")[1])["layers"]) == 3


@pytest.mark.parametrize("kind", SETTINGS)
def test_files_that_tensorflow_quantized_stay_as_they_are(model, path, tmp_path, kind):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(model))
    vars(converter).update(SETTINGS[kind], optimizations=[tf.lite.Optimize.DEFAULT])
    path.write_bytes(converter.convert())
    x, loaded = (IMAGE * 30).astype(np.int8) if kind == "integer ends" else IMAGE, tfkiln.load(path)
    weight_bytes = sum(buffer.size for buffer in read_model(path)[1])

    loaded.convert(again := tmp_path / "again.tflite")
    assert sum(buffer.size for buffer in read_model(again)[1]) < 1.1 * weight_bytes
    assert decibels([litert(path, x)], [litert(again, x)]) > 35
    if "int" in kind:
        assert operators(again) == operators(path)
        assert activation_grids(again) == activation_grids(path)
        np.testing.assert_array_equal(litert(again, x), litert(path, x))

    loaded.convert(tmp_path / "net", to="c", freestanding=True)
    assert (tmp_path / "net/net.weights").stat().st_size < 1.1 * weight_bytes
    assert decibels([litert(path, x)], [tfkiln.load_library(tmp_path / "net")(x=x)["y"]]) > 30

    loaded.convert(tmp_path / "model.mlir")
    np.testing.assert_array_equal(
        *(each.compile("reference")(x=x)["y"] for each in (loaded, tfkiln.load(tmp_path / "model.mlir")))
    )


def activation_grids(path):
    (subgraph,) = read_model(path)[0]["subgraphs"]
    results = (subgraph["tensors"][operator["outputs"][0]] for operator in subgraph["operators"])
    grids = ((tensor["type"], tensor["quantization"]) for tensor in results if tensor["type"] != "float32")
    return [(type, *grid["scale"], *grid["zero_point"]) for type, grid in grids]


def test_a_quantised_file_needs_no_calibration(model, path, tmp_path):
    tfkiln.load(model).convert(path, quantize="int8", calibration=FEEDS)
    tfkiln.load(path).convert(again := tmp_path / "again.tflite", quantize="int8", integer_only=True, io_type="uint8")
    assert operators(again)[1:-1] == operators(path)[1:-1]


def test_convert_says_what_it_does_and_what_stays_in_float(tmp_path, path, monkeypatch, capsys):
    model = saved(lambda x: tf.cumsum(network(x), 1), tmp_path)
    np.savez(samples := tmp_path / "samples.npz", x=IMAGES)
    words = ["tfkiln", "convert", model, "-o", path, "--quantize", "int8", "--calibration", samples]
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    with pytest.raises(SystemExit, match="0"):
        main()
    assert re.search(r"(?s)sample 1 of 12.*stay in float: Cumsum 1\n.*keeps \d+", capsys.readouterr().err)


def test_calibration_takes_what_tensorflows_converter_takes(model, tmp_path):
    def refilled(wrap):
        def representative_dataset():
            buffer = np.empty_like(IMAGE)
            for feed in FEEDS:
                buffer[:] = feed["x"]
                yield wrap(buffer)

        return representative_dataset

    def converted(calibration):
        tfkiln.load(model).convert(tmp_path / "model.tflite", quantize="int8", calibration=calibration)
        return (tmp_path / "model.tflite").read_bytes()

    forms = [lambda x: [x], lambda x: [tf.constant(x)], lambda x: x, lambda x: ("serving_default", {"x": x})]
    assert {converted(refilled(wrap)) for wrap in forms} == {converted(FEEDS)}
