"""Which importer a file is for, and what to call a file that is for none."""

import re
from pathlib import Path
from typing import Literal

from tfkiln.errors import Error

Format = Literal["tensorflow", "keras", "tflite", "mlir", "stablehlo"]

_BY_SUFFIX: dict[str, Format] = {".tflite": "tflite", ".mlir": "mlir", ".stablehlo": "stablehlo"}
_BY_SUFFIX |= dict.fromkeys((".keras", ".h5", ".hdf5", ".json"), "keras")
_LOOKED_AT_BYTES = 1 << 16

_TO_TENSORFLOW = "Load the model that it was made from, or convert it to a SavedModel or a .tflite file"
# What the start of each file matches, and what to say of it. The first match counts.
_FOREIGN = (
    (
        rb'\s*\{.*"(modelTopology|weightsManifest)"\s*:',
        "a TensorFlow.js model. Load the Keras file or SavedModel that it was made from. For a layers model, "
        "`tensorflowjs_converter --input_format tfjs_layers_model --output_format keras` writes one",
    ),
    (
        rb"PK\x03\x04.{26}[^\0]{0,200}?(data\.pkl|\.data/|/version)|\x80\x02\x8a\x0al\xfc\x9cF\xf9",
        "a PyTorch file. tfkiln reads TensorFlow and Keras models, so convert it to a .tflite file first",
    ),
    (rb"\x08[\x03-\x1f][\x12\x1a\x28\x3a]", f"an ONNX model. {_TO_TENSORFLOW}"),
    (rb'.{4}\0{4}\{\s*"', "a safetensors file, which holds weights only. Load the model that they belong to"),
    (rb"GGUF", "a GGUF file, which is for llama.cpp. Load a SavedModel, a Keras file or a .tflite file"),
    (
        rb"\x93NUMPY|PK\x03\x04.{26}[^\0]{0,200}?\.npy",
        "a NumPy file, which holds arrays and no model. To feed it, use --feed",
    ),
    (
        rb"\x80[\x02-\x05][\x95c}\](]",
        "a Python pickle, which can run code and is never read. Save the model with Keras",
    ),
)


def format_of(file: Path) -> Format:
    """By its first bytes, where they tell, and else by its suffix. The importer reports a file that cannot be read."""
    opening, suffix = opening_of(file), file.suffix.lower()
    if opening.startswith(b"\x89HDF"):
        return "keras"
    if opening[4:8] == b"TFL3":
        return "tflite"
    for pattern, description in _FOREIGN:
        if re.match(pattern, opening, re.DOTALL):
            raise Error(f"{file} is {description}.")
    return _BY_SUFFIX.get(suffix, "keras" if opening.startswith(b"PK\x03\x04") else "tensorflow")


def is_keras_architecture(file: Path) -> bool:
    return file.suffix.lower() == ".json" and re.search(rb'"class_name\\?"\s*:', opening_of(file)) is not None


def opening_of(file: Path) -> bytes:
    try:
        with file.open("rb") as opened:
            return opened.read(_LOOKED_AT_BYTES)
    except OSError:
        return b""
