"""Writes `.tflite` files that need nothing but LiteRT's builtin operators."""
