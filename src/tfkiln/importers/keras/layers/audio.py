"""Spectrograms."""

import math
from typing import Any, Literal

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, Weight, defines
from tfkiln.importers.keras.graph import Tensor, op
from tfkiln.importers.keras.layers.convolutions import convolve
from tfkiln.importers.keras.ops import DataFormat
from tfkiln.ir import Array
from tfkiln.ir.dtypes import F32

_LARGEST_FILTER_BANK = 1 << 24


def _mel_filters(bands: int, bins: int, sampling_rate: float, lowest: float, highest: float) -> Array:
    def mel(hertz: Any) -> Any:
        return 1127.0 * np.log1p(hertz / 700.0)

    frequencies = mel(np.linspace(0, sampling_rate / 2, bins))[:, None]
    edges = np.linspace(mel(lowest), mel(highest), bands + 2)
    rising, falling = (frequencies - edges[:-2]) / np.diff(edges)[:-1], (edges[2:] - frequencies) / np.diff(edges)[1:]
    return np.maximum(0, np.minimum(rising, falling)) * (np.arange(bins) > 0)[:, None]  # type: ignore[no-any-return]


def _window(name: str | None, length: int, fft_length: int) -> Array:
    if name is None:
        return np.ones(fft_length)
    level = 0.5 if name == "hann" else 0.54
    period = length - length % 2  # TensorFlow's periodic windows are symmetric when their length is odd.
    window = level - (1 - level) * np.cos(2 * np.pi * np.arange(length) / period) if period else np.ones(1)
    before = (fft_length - length) // 2
    return np.pad(window, (before, fft_length - length - before))


@defines("MelSpectrogram")
def mel_spectrogram(
    call: Call,
    x: Tensor,
    *,
    fft_length: int,
    sequence_stride: int,
    sequence_length: int,
    window: Literal["hann", "hamming"] | None,
    sampling_rate: float,
    num_mel_bins: int,
    min_freq: float,
    max_freq: float,
    power_to_db: bool,
    top_db: float,
    mag_exp: float,
    min_power: float,
    ref_power: float,
) -> Tensor:
    if not 0 < sequence_length <= fft_length or not 0 < fft_length * num_mel_bins <= _LARGEST_FILTER_BANK:
        raise UnsupportedError(f"{num_mel_bins} bands of a transform of length {fft_length} are not supported.")
    margins = [[0, 0]] * (x.rank - 1) + [[fft_length // 2] * 2]
    x = op("MirrorPad", x.astype(F32), margins, mode="REFLECT")
    starts = ops.arange(x, (x.size(-1) - fft_length) // sequence_stride + 1) * sequence_stride
    frames = op("GatherV2", x, ops.expand_dims(starts, 1) + ops.arange(x, fft_length), -1)
    spectrum = op("RFFT", frames * _window(window, sequence_length, fft_length), [fft_length])
    filters = _mel_filters(num_mel_bins, fft_length // 2 + 1, sampling_rate, min_freq, max_freq)
    y = ops.matmul(op("Pow", op("ComplexAbs", spectrum), mag_exp), filters)
    if power_to_db:
        y = op("Log", op("Maximum", y, min_power)) * (10 / math.log(10)) - 10 * math.log10(
            max(abs(ref_power), min_power)
        )
        y = op("Maximum", y, ops.reduced("Max", y, None) - top_db)
    return ops.move_axis(y, -1, -2).astype(call.dtype)


@defines(
    "STFTSpectrogram",
    weights=[
        Weight("real_kernel", lambda o: o["mode"] != "imag"),
        Weight("imag_kernel", lambda o: o["mode"] != "real"),
    ],
    ignores=["fft_length", "window", "periodic", "scaling"],  # These only initialise the kernels.
)
def stft_spectrogram(
    call: Call,
    x: Tensor,
    *,
    mode: Literal["log", "magnitude", "psd", "real", "imag", "angle", "stft"],
    frame_length: int,
    frame_step: int | None,
    padding: Literal["valid", "same"],
    data_format: DataFormat,
    expand_dims: bool,
) -> Tensor:
    x = x if data_format == "channels_first" else ops.move_axis(ops.ranked(x, 3), -1, 1)
    batch, channels, time = x.sizes
    signals = ops.reshape(x, [batch * channels, time, 1])
    parts = [
        convolve(signals, call.weight(name, [frame_length, 1, None]), frame_step or frame_length // 2, padding, 1)
        for name in call.layer.weights
    ]
    y = _combined(mode, parts)
    _, frames, bins = y.sizes
    y = ops.reshape(y, [batch, channels, frames, bins])
    if expand_dims:
        return y if data_format == "channels_first" else ops.move_axis(y, 1, -1)
    return ops.in_format(ops.reshape(ops.move_axis(y, 1, 2), [batch, frames, channels * bins]), data_format)


def _combined(mode: str, parts: list[Tensor]) -> Tensor:
    if mode in ("real", "imag", "stft"):
        return ops.concat(parts, -1)
    real, imaginary = parts
    if mode == "angle":
        return op("Atan2", imaginary, real)
    power = op("Square", real) + op("Square", imaginary)
    if mode == "psd":
        return power + ops.pad_along(ops.slice_along(power, -1, 1, -1), -1, 1, 1)
    magnitude = op("Sqrt", op("Maximum", power, ops.EPSILON))
    return magnitude if mode == "magnitude" else op("Log", op("Maximum", magnitude, ops.EPSILON))
