"""An image or a sound as one example. An input of strings gets the file's bytes, for the model to decode."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from tfkiln.cli.feeds.arrays import Inputs, sole_input
from tfkiln.errors import Error, import_extra
from tfkiln.ir import Array, TensorType
from tfkiln.ir.dtypes import STRING
from tfkiln.runtime.feeds import fits

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def batch_of_one(text: bytes, type: TensorType) -> Array:
    return np.array(text, object).reshape((1,) * (1 if type.dims is None else len(type.dims)))


def read_image(file: Path, inputs: Inputs) -> dict[str, Any]:
    """Upright, with as many channels as the input has, and with the levels that the file stores."""
    name, type = sole_input(file, inputs)
    if type.dtype == STRING:
        return {name: batch_of_one(file.read_bytes(), type)}
    images = import_extra("PIL.Image", "image")
    try:
        with images.open(file) as stored:
            image = import_extra("PIL.ImageOps", "image").exif_transpose(stored)
    except (images.UnidentifiedImageError, images.DecompressionBombError) as error:
        raise Error(f"{file} is not an image, or is too large a one. Save it again as PNG or JPEG.") from error
    if image.mode[0] in "IF":  # Converting would clip its levels to 255.
        raise Error(f"{file} has more than 8 bits to a channel. Scale it as the model expects, and save it as .npy.")
    for channels in (3, 1, 4):
        pixels = np.asarray(image.convert(_MODES[channels])).reshape(image.height, image.width, channels)
        layouts = [pixels[None], pixels, pixels.transpose(2, 0, 1)[None], pixels.reshape(1, -1)]
        layouts += [pixels[None, ..., 0], pixels[..., 0]] if channels == 1 else []
        for array in layouts:
            if fits(type, array):
                if type.dtype.is_float:
                    logging.getLogger("tfkiln").warning(f"{name} gets the levels of {file} unscaled, from 0 to 255")
                return {name: array}
    raise Error(
        f"{file} is {image.height} high and {image.width} wide, but {name!r} is {type}. "
        "Crop or resize it first, as the model's training images were."
    )


def read_sound(file: Path, inputs: Inputs) -> dict[str, Any]:
    """Floats from -1 to 1, as `tf.audio.decode_wav` gives, or 16-bit levels for an input of integers."""
    name, type = sole_input(file, inputs)
    if type.dtype == STRING:
        return {name: batch_of_one(file.read_bytes(), type)}
    soundfile = import_extra("soundfile", "audio")
    try:
        with file.open("rb") as opened:
            samples, rate = soundfile.read(opened, dtype="float32" if type.dtype.is_float else "int16", always_2d=True)
    except soundfile.SoundFileError as error:
        raise Error(f"{file} is not a WAV file, or is damaged. Save it again as WAV.") from error
    frames, channels = samples.shape
    mono = [samples[None, :, 0], samples[:, 0]] if channels == 1 else []
    for array in (*mono, samples[None], samples):
        # Where both sizes are open, (frames, channels) would be taken for a batch of very short sounds.
        if fits(type, array) and (array is not samples or (type.dims and type.dims[-1] == channels)):
            return {name: array}
    raise Error(
        f"{file} has {frames} frames of {channels} channels at {rate} Hz, but {name!r} is {type}. "
        "Cut, pad or mix it down first."
    )
