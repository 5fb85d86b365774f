"""Colour spaces, and adjustments of colour."""

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect, scalar, widened


def _channels(pixels: Tensor) -> list[Tensor]:
    pixels = core.conform(widened(pixels), (*pixels.shape[:-1], 3), "an image")
    return [pixels[..., channel : channel + 1] for channel in range(3)]


def _hue_and_range(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The hue in [0, 1], the brightest channel, and how far the darkest is below it."""
    red, green, blue = _channels(pixels)
    value = core.maximum(core.maximum(red, green), blue)
    chroma = value - core.minimum(blue, core.minimum(green, red))  # The order decides a tie's gradient.
    others = core.select(core.equal(green, value), (blue - red) / chroma + 2, (red - green) / chroma + 4)
    hue = core.select(chroma > 0, core.select(core.equal(red, value), (green - blue) / chroma, others) / 6, 0)
    return core.select(hue < 0, hue + 1, hue), value, chroma


def _rgb(hue: Tensor, value: Tensor, chroma: Tensor) -> Tensor:
    """Each channel is a trapezoid over the hue; red's is upside down because it straddles zero."""
    levels = abs(hue * 6 - np.array([3.0, 2, 4])) * np.array([1.0, -1, -1]) + np.array([-1.0, 2, 2])
    return value - chroma * (1 - core.clamp(levels, 0, 1))


@lowers("RGBToHSV")
def rgb_to_hsv(b: Builder, pixels: Tensor) -> Tensor:
    hue, value, chroma = _hue_and_range(pixels)
    return core.concat([hue, core.select(value > 0, chroma / value, 0), value], -1).astype(pixels.dtype)


@lowers("HSVToRGB")
def hsv_to_rgb(b: Builder, pixels: Tensor) -> Tensor:
    hue, saturation, value = _channels(pixels)
    return _rgb(hue, value, saturation * value).astype(pixels.dtype)


@lowers("AdjustHue")
def adjust_hue(b: Builder, pixels: Tensor, delta: Tensor) -> Tensor:
    hue, value, chroma = _hue_and_range(pixels)
    return _rgb((hue + scalar(delta)) % 1, value, chroma).astype(pixels.dtype)


@lowers("AdjustSaturation")
def adjust_saturation(b: Builder, pixels: Tensor, factor: Tensor) -> Tensor:
    hue, value, chroma = _hue_and_range(pixels)
    saturation = core.clamp(core.select(value > 0, chroma / value, 0) * scalar(factor), 0, 1)
    return _rgb(hue, value, saturation * value).astype(pixels.dtype)


@lowers("AdjustContrastv2")
def adjust_contrast(b: Builder, images: Tensor, factor: Tensor) -> Tensor:
    expect(images.rank >= 3, f"shape {list(images.shape)} is not that of an image")
    mean = core.mean(widened(images), [-3, -2], keepdims=True)
    return ((widened(images) - mean) * scalar(factor) + mean).astype(images.dtype)
