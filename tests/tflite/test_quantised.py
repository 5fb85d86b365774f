"""Quantised files: their size, their kernels, their error, and reading them back."""

import numpy as np
import pytest
from support.core_semantics import normal
from support.litert import module_of, operators, runner

import tfkiln
from tfkiln import core
from tfkiln.analysis.noise import decibels
from tfkiln.backends.tflite import write_tflite
from tfkiln.runtime.quantisation import quantise

IMAGES, WORDS = normal(8, 8, 8, 16), np.arange(8, dtype=np.int32) * 9


def network(b, x, words):
    def conv(x, shape, groups=1):
        kernel = b.constant(normal(*shape) / np.sqrt(np.prod(shape[:-1]), dtype=np.float32))
        return core.maximum(core.conv(x, kernel, (1, 1), ((1, 1), (1, 1)), groups=groups) + normal(shape[-1]) / 4, 0)

    x = conv(x, (3, 3, 16, 128))
    x = core.mean(conv(x, (3, 3, 1, 128), groups=128) + x, [1, 2])
    return [core.matmul(x, b.constant(normal(128, 256))) + 1, core.gather(b.constant(normal(100, 128)), words)]


def written(path, mode=None, **how):
    module = module_of(network, IMAGES, WORDS, open_axes=False)
    if mode:
        quantise(module, mode, [{"x0": IMAGES, "x1": WORDS}] if mode == "int8" else [], throughout=True, **how)
    write_tflite(module, path)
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
