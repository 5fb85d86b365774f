"""Operators of LiteRT that TensorFlow has no op for. The reader of `.tflite` files emits them as `tf._LiteRt*`."""
