#!/usr/bin/env python
"""Whether two rewrites for accelerators would pay on JAX's default device, for the first convolution of a CNN.

Space-to-depth trades the stride for channels. An input layout is the order of axes that XLA picks when it may.
"""

import timeit
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

from tfkiln.backends.xla.client import CPU_OPTIONS

STEMS = {"resnet50": (7, 64), "mobilenet_v2": (3, 32)}
SIZE, STRIDE, CHANNELS = 224, 2, 3

convolve = partial(jax.lax.conv_general_dilated, padding="VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def blocks_to_channels(x):
    """Of the first two axes, into the third."""
    x = jnp.pad(x, [(0, -size % STRIDE) for size in x.shape[:2]] + [(0, 0)] * (x.ndim - 2))
    height, width, channels, *rest = x.shape
    blocks = x.reshape(height // STRIDE, STRIDE, width // STRIDE, STRIDE, channels, *rest).swapaxes(1, 2)
    return blocks.reshape(height // STRIDE, width // STRIDE, -1, *rest)


def strided(image, kernel):
    return convolve(image[None], kernel, (STRIDE, STRIDE))


def space_to_depth(image, kernel):
    return convolve(blocks_to_channels(image)[None], blocks_to_channels(kernel), (1, 1))


def compiled(function, *arrays, **options):
    shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    return jax.jit(function, **options).lower(*shapes).compile(CPU_OPTIONS if jax.default_backend() == "cpu" else None)


def milliseconds(function, *arrays):
    run = compiled(function, *arrays)
    return 1e3 * np.median(timeit.repeat(lambda: run(*arrays).block_until_ready(), number=1, repeat=200))


print(f"{'ms':14} {'strided':>8} {'space-to-depth':>15}  the image's layout")
for name, (window, filters) in STEMS.items():
    image = np.ones((SIZE + window - STRIDE, SIZE + window - STRIDE, CHANNELS), np.float32)
    kernel = np.ones((window, window, CHANNELS, filters), np.float32)
    chosen = compiled(strided, image, kernel, in_shardings=Format(Layout.AUTO)).input_formats[0][0].layout
    times = [milliseconds(form, image, kernel) for form in (strided, space_to_depth)]
    print(f"{name:14} {times[0]:8.3f} {times[1]:15.3f}  {chosen.major_to_minor}")
