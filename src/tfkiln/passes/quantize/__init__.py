"""One quantiser for every target. `runtime/quantization.py` drives it, since calibrating runs the model."""

WEIGHT_BITS = {"fp16": 16, "int8-weights": 8, "int4-weights": 4, "int8": 8}
"""The modes of quantisation."""
