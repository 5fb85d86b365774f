"""Trains the model in this folder, which tells waveforms of any length apart. Only this script needs TensorFlow."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from signals import SHAPES, wave

keras.utils.set_random_seed(0)
generator = np.random.default_rng(0)
labels = generator.integers(len(SHAPES), size=3000)
waves = np.stack([wave(SHAPES[label], 48, generator) for label in labels])

layers = keras.layers
model = keras.Sequential(
    [
        keras.Input([None, 1], name="wave"),
        layers.LSTM(24, return_sequences=True),
        layers.GlobalAveragePooling1D(),
        layers.Dense(len(SHAPES), "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(waves, labels, batch_size=100, epochs=12, verbose=2)

keras.Model(model.inputs[0], {"probabilities": model.outputs[0]}).save(Path(__file__).with_name("model.keras"))

# The same model as a SavedModel.
archive = keras.export.ExportArchive()
archive.track(model)
archive.add_endpoint(
    "serving_default", lambda wave: {"probabilities": model(wave)}, [tf.TensorSpec([None, None, 1], name="wave")]
)
archive.write_out(Path(__file__).with_name("model"), verbose=False)
