"""Takes core to a `.tflite` file."""

import logging
from pathlib import Path

from tfkiln.backends.tflite.converter import to_tfl
from tfkiln.backends.tflite.serialise import serialise
from tfkiln.backends.tflite.target import TFLite
from tfkiln.files import same_format, staged
from tfkiln.formats.attachments import TfliteAttachments
from tfkiln.formats.flatbuffer_micro import DESCRIPTION, needs_of
from tfkiln.formats.flatbuffer_model import read_model, write_model
from tfkiln.formats.flatbuffer_tflite import IDENTIFIER
from tfkiln.ir import Module


def write_tflite(module: Module, path: Path, options: TFLite) -> None:
    model, buffers = serialise(to_tfl(module, options), options.strip_debug_info)
    model |= {"description": DESCRIPTION} if options.is_micro else {}
    packed = module.attachments.packed_files if isinstance(module.attachments, TfliteAttachments) else ()
    with staged(path, same_format(options.suffixes, IDENTIFIER)) as draft:
        write_model(model, buffers, draft, packed)
    if options.is_micro:
        logging.getLogger("tfkiln").info(f"on TFLite Micro, this file needs {needs_of(read_model(path)[0])}")
