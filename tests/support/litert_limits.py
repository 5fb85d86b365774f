"""What LiteRT's kernels cannot do, as `known_failures` for the op harness."""

NON_FINITE = {"tflite": "its kernels do not keep to IEEE rules at NaN, infinity and zero"}
NO_FLOAT64 = {"tflite": "it has no float64 arithmetic"}
NO_COMPLEX = {"tflite": "it has no complex arithmetic for this"}
NO_STRINGS = {"tflite": "it has no kernel for this on strings"}
NO_EMPTY = {"tflite open": "it fails on some empty tensors"}
