"""Saves a Keras model in each format, and compares what tfkiln makes of the files with what Keras computes."""

import importlib
import logging
import warnings
import zipfile
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tfkiln
from support import backends
from support.harness import assert_close
from tfkiln.formats import hdf5, hdf5_listing

FORMATS = ("keras", "folder", "h5", "json")
# Keras 3 fails to save these as `.h5`.
NOT_IN_H5 = ("Solarization", "RandomBrightness", "RandomColorDegeneration", "RandomPosterization", "RandomSaturation")
NOT_IN_H5 += ("RandomSharpness",)
each_keras = pytest.mark.parametrize("keras", ["keras", "tf_keras"], indirect=True)


@pytest.fixture
def keras(request):
    """Keras 3 unless `each_keras` says otherwise. HDF5 is listed in this process, which saves 0.2 s for each file."""
    module = importlib.import_module(getattr(request, "param", "keras"))

    def listed(file, most_bytes):
        return b"".join(hdf5_listing.listing(file._file.name, most_bytes))

    with mock.patch.object(hdf5.Hdf5File, "_listing", listed):
        yield module


def is_keras_3(keras):
    """Of the package, or of a model."""
    return not getattr(keras, "__name__", type(keras).__module__).startswith("tf_keras")


def randomised(model):
    """Zeros and ones would hide a weight that is missing or misplaced."""
    generator = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in str(getattr(weight, "dtype", "")):
            value = np.asarray(weight)
            weight.assign((value + generator.uniform(0.05, 0.3, value.shape)).astype(value.dtype))
    for layer in model.layers:
        if type(layer).__name__ == "Normalization":
            layer.finalize_state()
    return model


def save(model, format, folder):
    logging.getLogger("absl").setLevel(logging.ERROR)
    path = folder / f"model.{'keras' if format == 'folder' else format}"
    with warnings.catch_warnings(action="ignore"):
        if format == "json":
            path = folder / "architecture.json"
            path.write_text(model.to_json())
            model.save_weights(str(folder / "architecture.weights.h5"))
        else:
            model.save(str(path))
    if format == "folder":
        with zipfile.ZipFile(path) as archive:
            archive.extractall(path := folder / "unzipped")
    return path


def answers(model, inputs):
    """Keras's, flat and in the model's order."""
    given = [tf.constant(x) for x in inputs] if inputs[1:] else tf.constant(inputs[0])
    outputs = model(given, training=False)
    return [np.asarray(y) for y in (outputs.values() if isinstance(outputs, dict) else tf.nest.flatten(outputs))]


def agrees_with_keras(model, inputs, folder, formats=FORMATS, tolerance=1e-4, only=None):
    """The first format runs on the chosen back ends, or `only` on those, and the others on the reference."""
    if is_keras_3(model) and any(type(layer).__name__ in NOT_IN_H5 for layer in model.layers):
        formats = [format for format in formats if format != "h5"]
    paths = {format: save(model, format, folder) for format in formats}
    expected = answers(model, inputs)
    feed = dict(zip((x._keras_history[0].name for x in model.inputs), inputs, strict=True))
    chosen = [backend for backend in backends.CHOSEN if only is None or backend in only]
    for format, path in paths.items():
        for backend in chosen if format == formats[0] else ["reference"]:
            results = backends.RUNNERS[backend](tfkiln.load(path), folder)(feed)
            names = list(tfkiln.load(path).compile("reference")(feed)) if backend == "tflite" else results
            for name, wanted in zip(names, expected, strict=True):
                assert_close(results[name], wanted, tolerance, f"{name} from the {format} file on {backend}")
