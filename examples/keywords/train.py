"""Trains the keyword spotter on words that espeak-ng speaks. It needs Keras, TensorFlow and espeak-ng."""

import io
import subprocess
from pathlib import Path

import keras
import numpy as np
import soundfile

HERE = Path(__file__).parent
WORDS = ("yes", "no", "stop", "go")
VOICES = [f"en-{accent}+{speaker}" for accent in ("us", "gb") for speaker in ("m1", "m3", "m7", "f1", "f2", "f4")]
RATE = 8000
generator = np.random.default_rng(0)


def spoken(word):
    options = {"-v": generator.choice(VOICES), "-p": generator.integers(20, 80), "-s": generator.integers(130, 220)}
    command = ["espeak-ng", "--stdout", *(str(part) for pair in options.items() for part in pair), word]
    samples, rate = soundfile.read(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    spectrum, count = np.fft.rfft(np.trim_zeros(samples)), len(np.trim_zeros(samples)) * RATE // rate
    return np.fft.irfft(spectrum, count)[:RATE]


def one_second(samples):
    """The word begins anywhere, at any loudness, over a little noise."""
    clip, start = generator.normal(0, 0.01, RATE), generator.integers(RATE - len(samples) + 1)
    clip[start : start + len(samples)] += samples / np.abs(samples).max() * generator.uniform(0.3, 0.9)
    return clip.astype(np.float32)[:, None]


def clips(utterances, repeats):
    labels = np.arange(utterances) % len(WORDS)
    said = [spoken(WORDS[label]) for label in labels]
    return np.stack([one_second(each) for _ in range(repeats) for each in said]), np.tile(labels, repeats)


keras.utils.set_random_seed(0)
layers = keras.layers
x = audio = keras.Input([RATE, 1], name="audio")
for layer in (layers.Conv1D(24, 64, strides=32), *(layers.SeparableConv1D(32, 9, strides=2) for _ in range(3))):
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(layer(x)))
model = keras.Model(audio, layers.Dense(len(WORDS), "softmax", name="word")(layers.GlobalAveragePooling1D()(x)))
model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(*clips(240, 6), epochs=10, validation_data=clips(80, 1), verbose=2)
keras.Model(model.input, model.output).save(HERE / "model.keras")

(HERE / "clips").mkdir(exist_ok=True)
for index, (clip, label) in enumerate(zip(*clips(8, 1), strict=True)):
    soundfile.write(HERE / "clips" / f"{WORDS[label]}_{index // len(WORDS)}.wav", clip, RATE, "PCM_U8")
