"""Compiles a Keras LSTM once and calls it on waves of different lengths, with neither Keras nor TensorFlow."""

from pathlib import Path

import numpy as np
from signals import SHAPES, wave

import tfkiln

run = tfkiln.load(Path(__file__).with_name("model.keras")).compile()
generator = np.random.default_rng(1)
for shape, length in zip(SHAPES, (40, 100, 1000), strict=True):
    (probabilities,) = run(wave=[wave(shape, length, generator)])["probabilities"]
    print(f"{length:4} samples of a {shape} wave: {SHAPES[probabilities.argmax()]}, {probabilities.max():.0%} sure")
