"""FakeQuant and its kin."""

import numpy as np
import tensorflow as tf
from support.harness import agrees, normal
from tensorflow import raw_ops as raw

LOW, HIGH = np.float32([-1.3, 0, -0.4]), np.float32([0.9, 2.1, 0])


def test_fake_quant():
    def function(x, low, high):
        quantized = [
            tf.quantization.fake_quant_with_min_max_args(x, -1.1, 0.7, 4),
            tf.quantization.fake_quant_with_min_max_vars(x, low[0], high[0], narrow_range=True),
            tf.quantization.fake_quant_with_min_max_vars(x, low[1], high[2]),
            tf.quantization.fake_quant_with_min_max_vars_per_channel(x, low, high, 5),
        ]
        return quantized, tf.gradients([tf.sin(y) for y in quantized], [x, low, high])

    agrees(function, normal(20, 3), LOW, HIGH)


def test_round_trips():
    def function(x):
        whole, by_column = (
            {"input": x, "input_min": -1.3, "input_max": 0.9},
            {"input_min": LOW, "input_max": HIGH + 0.1},
        )
        latest = raw.QuantizeAndDequantizeV4(**whole, range_given=True, narrow_range=True)
        return [
            raw.QuantizeAndDequantizeV2(**whole, num_bits=4),
            raw.QuantizeAndDequantizeV2(**whole, range_given=True, signed_input=False, round_mode="HALF_UP"),
            raw.QuantizeAndDequantizeV3(input=x, **by_column, num_bits=5, axis=1),
            (latest, raw.QuantizeAndDequantizeV4Grad(gradients=x, **whole)),
        ]

    agrees(function, normal(20, 3), shapes=["static"])


def test_quantize_and_dequantize():
    def function(x):
        results = []
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED"):
            for dtype in (tf.qint8, tf.quint8):
                levels, low, high = tf.quantization.quantize(x, -1.3, 0.9, dtype, mode)
                results += [low, high, tf.quantization.dequantize(levels, low, high, mode)]
        return results

    agrees(function, normal(40), shapes=["static"])


def test_fake_quant_breaks_ties_as_each_kernel_does():
    def function(x):
        quantize = tf.quantization
        return [
            quantize.fake_quant_with_min_max_args(x, -1, 1),
            quantize.fake_quant_with_min_max_vars(x, -1.0, 1.0),
            quantize.fake_quant_with_min_max_vars_per_channel(x[:, None], [-1.0], [1.0]),
        ]

    agrees(function, np.arange(256, dtype=np.float32) / np.float32(127.5) - 1, shapes=["static"])
