"""Quantised files: their size, their kernels, their error, and reading them back."""

import numpy as np
import pytest
from support.core_semantics import normal
from support.litert import module_of, operators, runner

import tfkiln
from tfkiln import core
from tfkiln.analysis.noise import decibels
from tfkiln.backends.tflite.target import TFLite
from tfkiln.core.resizing import resize
from tfkiln.runtime.quantization import quantize

IMAGES, WORDS = normal(8, 8, 8, 16), np.arange(8, dtype=np.int32) * 9


def network(b, x, words):
    def conv(x, shape, groups=1):
        kernel = b.constant(normal(*shape) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32))
        return core.relu(core.conv(x, kernel, (1, 1), ((1, 1), (1, 1)), groups=groups) + normal(shape[-1]) / 4)

    x = conv(x, (3, 3, 16, 128))
    x = core.mean(conv(x, (3, 3, 1, 128), groups=128) + x, [1, 2])
    return [core.matmul(x, b.constant(normal(128, 256))) + 1, core.gather(b.constant(normal(100, 128)), words)]


def written(path, mode=None, **how):
    module = module_of(network, IMAGES, WORDS, open_axes=False)
    if mode:
        quantize(module, mode, [{"x0": IMAGES, "x1": WORDS}] if mode == "int8" else [], reach="throughout", **how)
    TFLite().write(module, path)
    return path.stat().st_size


@pytest.mark.parametrize(
    ("mode", "share", "least"),
    [("fp16", 0.52, 60), ("int8-weights", 0.3, 30), ("int4-weights", 0.22, 14), ("int8", 0.31, 28)],
)
def test_size_error_and_reading_back(path, tmp_path, mode, share, least):
    float_size = written(tmp_path / "float.tflite")
    assert written(path, mode) < share * float_size
    results = runner(path)(IMAGES, WORDS)
    assert decibels(runner(tmp_path / "float.tflite")(IMAGES, WORDS), results) > least
    read = tfkiln.load(path).compile("reference")(x0=IMAGES, x1=WORDS)
    assert decibels(results, [read["y0"], read["y1"]]) > 35


def test_int8_stays_int8_between_layers(path):
    written(path, "int8")
    layers = ["quantize", "conv_2d", "depthwise_conv_2d", "add", "mean", "fully_connected", "dequantize"]
    assert operators(path)[:7] == layers


def first_layer(b, x):
    return core.conv(x, b.constant(normal(3, 3, 16, 16) / 12), (1, 1), ((1, 1), (1, 1)))


def upsample(b, x):
    return core.conv_transpose(x, b.constant(normal(2, 2, 8, 16) / 4), (16, 16), (2, 2), ((0, 0), (0, 0))) + normal(8)


BETWEEN_LAYERS = {
    "transpose_conv": upsample,
    "leaky_relu": lambda b, x: core.leaky_relu(x, 0.2),
    "elu": lambda b, x: core.elu(x),
    "relu": lambda b, x: core.relu(x) + x,
    "minimum": lambda b, x: core.clamp(x, -np.inf, 1.5) - x * 2,
    "maximum": lambda b, x: core.clamp(x, -1.5, 1.5) - x * 2,
    "logistic": lambda b, x: core.swish(x),
    "hard_swish": lambda b, x: core.hard_swish(x),
    "prelu": lambda b, x: core.prelu(x, normal(16), summed=True),
    "rsqrt": lambda b, x: core.normalize(x, 1e-5),
    "resize_bilinear": lambda b, x: resize(x, (12, 16), "bilinear", False, True),
    "cast": lambda b, x: core.sin(x),
    "mul": lambda b, x: -x,
    "reduce_max": lambda b, x: core.reduce(x, "max", [1, 2]),
    "sum": lambda b, x: core.reduce(x, "sum", [1]),
    "log_softmax": lambda b, x: core.log_softmax(x),
    "gather": lambda b, x: core.gather(x, b.constant(np.int32([5, 0, 2])), 1),
}


@pytest.mark.parametrize("kind", BETWEEN_LAYERS)
def test_integer_kernels(path, tmp_path, kind):
    module = module_of(lambda b, x: BETWEEN_LAYERS[kind](b, first_layer(b, x)), IMAGES, open_axes=False)
    TFLite().write(module, tmp_path / "float.tflite")
    quantize(module, "int8", [{"x0": IMAGES}], reach="everywhere")
    TFLite().write(module, path)
    assert kind in operators(path)
    assert operators(path).count("dequantize") == 1
    assert decibels(runner(tmp_path / "float.tflite")(IMAGES), runner(path)(IMAGES)) > 28


def test_a_mean_keeps_its_axes(path):
    def squeeze_and_excite(b, x):
        y = first_layer(b, x)
        return y * core.reshape(core.mean(y, [1, 2]), (8, 1, 1, 16))

    module = module_of(squeeze_and_excite, IMAGES, open_axes=False)
    quantize(module, "int8", [{"x0": IMAGES}], reach="throughout")
    TFLite().write(module, path)
    assert operators(path) == ["quantize", "conv_2d", "mean", "mul", "dequantize"]


def test_words_to_a_class_in_integers(path):
    table = normal(100, 32)

    def classify(b, words):
        return core.arg_reduce(core.matmul(core.gather(b.constant(table), words), b.constant(table.T)), "max", 1)

    module = module_of(classify, WORDS, open_axes=False)
    quantize(module, "int8", [{"x0": WORDS}], reach="everywhere")
    TFLite().write(module, path)
    assert "dequantize" not in operators(path)
    np.testing.assert_array_equal(runner(path)(WORDS)[0], WORDS)


@pytest.mark.parametrize("guard", [lambda x: x + 1e-6, lambda x: core.clamp(x, 1e-6, np.inf)])
def test_an_epsilon_is_not_rounded_away(path, guard):
    def normalise(b, x):
        y = first_layer(b, x)
        return y / guard(core.mean(y * y, [0, 1, 2]))

    module = module_of(normalise, IMAGES, open_axes=False)
    quantize(module, "int8", [{"x0": IMAGES}], reach="throughout")
    TFLite().write(module, path)
    assert np.isfinite(runner(path)(IMAGES / 1000)[0]).all()


def test_integers_only_is_refused_where_litert_has_no_kernel(path):
    volume = normal(1, 4, 4, 4, 8)
    module = module_of(
        lambda b, x: core.conv(x, b.constant(normal(2, 2, 2, 8, 8)), (1, 1, 1), ((0, 0),) * 3), volume, open_axes=False
    )
    quantize(module, "int8", [{"x0": volume}], reach="everywhere")
    with pytest.raises(tfkiln.Error, match="no integer CONV_3D"):
        TFLite().write(module, path)
