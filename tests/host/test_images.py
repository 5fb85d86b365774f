"""Images as people save them, decoded to TensorFlow's pixels. The kernels are called directly, as there are so many."""

import io
import itertools
import struct
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support.harness import integers

from tfkiln.errors import InvalidError
from tfkiln.ir.dtypes import dtype_named
from tfkiln.tf.host_ops.images import ops

PIXELS = (np.add.outer(np.arange(37) * 2, np.arange(45) * 2)[..., None] + integers(90, 37, 45, 4)).astype(np.uint8)
PIXELS[:3] = PIXELS[:3, :, :1]
SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}


def same(kind, data, window=None, **attrs):
    """Both give the same pixels, or both refuse."""
    op, given = SimpleNamespace(kind=kind, attrs=attrs), {"channels": attrs.get("channels", 0)}
    given |= {"dtype": dtype_named(attrs["dtype"])} if "dtype" in attrs else {}
    given |= {"expand_animations": attrs.get("expand_animations", True)} if kind == "DecodeImage" else {}
    inputs = {"contents": data} | ({"crop_window": window} if window else {})

    def ours():
        arrays = np.array(data, object), *([np.array(window)] if window else [])
        return (ops.decode_and_crop if window else ops.decode)(*arrays, op=op, **given)

    try:
        wanted = getattr(tf.raw_ops, kind)(**inputs, **attrs).numpy()
    except tf.errors.InvalidArgumentError:
        with pytest.raises(InvalidError):
            ours()
    else:
        np.testing.assert_array_equal(ours(), wanted, f"{window} {attrs}", strict=True)


def saved(mode, format, **options):
    image = Image.fromarray(PIXELS)
    image = image.convert("RGB").convert(mode) if mode in ("P", "CMYK") else image.convert(mode)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png(colour, depth, **extra):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    samples = PIXELS[..., : SAMPLES[colour]].astype(int) * 251 % (1 << depth)
    bits = np.unpackbits(samples.astype(">u2")[..., None].view(np.uint8), -1)[..., -depth:]
    rows = b"".join(b"\0" + row.tobytes() for row in np.packbits(bits.reshape(len(bits), -1), -1))
    chunks = {"IHDR": struct.pack(">IIBBBBB", 45, 37, depth, colour, 0, 0, 0)}
    chunks |= {name: data for name, data in extra.items() if name != "tRNS"}
    chunks |= {"PLTE": PIXELS[5:, :, :3].tobytes()[: 3 << depth]} if colour == 3 else {}
    if "tRNS" in extra:
        chunks["tRNS"] = b"\x07\x80" if colour == 3 else samples[9, 9].astype(">u2").tobytes()
    chunks |= {"IDAT": zlib.compress(rows), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(name.encode(), data) for name, data in chunks.items())


@pytest.mark.parametrize(
    ("colour", "depth"),
    [(0, 1), (0, 4), (0, 8), (0, 16), (2, 8), (2, 16), (3, 2), (3, 8), (4, 8), (4, 16), (6, 8), (6, 16)],
)
def test_png(colour, depth):
    extras = [{}, {"sRGB": b"\0"}, {"gAMA": struct.pack(">I", 55_000)}, *([{"tRNS": True}] if colour < 4 else [])]
    for extra, channels, dtype in itertools.product(extras, (0, 1, 3, 4), ("uint8", "uint16", "float32")):
        same("DecodeImage", png(colour, depth, **extra), channels=channels, dtype=dtype)


def test_png_with_long_metadata_or_damage():
    same("DecodePng", png(2, 8, zTXt=b"note\0\0" + zlib.compress(b"a" * 2_000_000)))
    whole = saved("RGB", "PNG")
    for damaged in (whole[:-12], whole[:200], whole[:90] + b"?" + whole[91:], whole[:8]):
        same("DecodePng", damaged)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("L", {}),
        ("CMYK", {}),
        ("RGB", {"subsampling": "4:4:4"}),
        ("RGB", {"subsampling": "4:2:2"}),
        ("RGB", {"subsampling": "4:2:0"}),
        ("RGB", {"progressive": True}),
        ("RGB", {"keep_rgb": True}),
        ("RGB", {"format": "MPO", "save_all": True, "append_images": [Image.new("RGB", (5, 5))]}),
    ],
)
def test_jpeg(mode, options):
    data, is_narrow = saved(mode, **{"format": "JPEG"} | options), options.get("subsampling") == "4:2:2"
    for channels, ratio, method, fancy in itertools.product((0, 1), (1, 2, 8), ("", "INTEGER_ACCURATE"), (True, False)):
        attrs = {"channels": channels, "ratio": ratio, "dct_method": method, "fancy_upscaling": fancy}
        if ratio == 1 or not (method and is_narrow):
            same("DecodeJpeg", data, **attrs)
        if not (method and is_narrow):
            for window in [[1, 3, 9, 13], [5, 16, 12, 6], [16, 19, 16, 20], [0, 0, 37, 46]] if ratio < 8 else []:
                same("DecodeAndCropJpeg", data, window, **attrs)
    for dtype in ("uint16", "float32"):
        same("DecodeImage", data, dtype=dtype, channels=3)
    same("DecodeGif", data)
    same("DecodeJpeg", data.replace(b"\xff\xdb", b"stray\xff\xdb", 1) + b"and more")
    same("DecodeJpeg", data[: len(data) // 3])
    same("DecodeAndCropJpeg", data[:-40], [0, 0, 12, 45], try_recover_truncated=True)


@pytest.mark.parametrize(
    "options", [{}, {"transparency": 40}, {"disposal": 2, "transparency": 0}, {"interlace": False}]
)
def test_gif(options):
    first, changed = Image.fromarray(PIXELS[..., :3]), PIXELS[..., :3].copy()
    changed[5:20, 9:30] = 255 - changed[5:20, 9:30]
    later = [Image.fromarray(each) for each in (changed, changed[::-1])]
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=later, **options)
    for data in (file.getvalue(), saved("P", "GIF", **options), saved("L", "GIF", **options)):
        same("DecodeGif", data)
        same("DecodeImage", data, expand_animations=False, dtype="uint16")
        same("DecodeImage", data, channels=1)
    same("DecodeGif", file.getvalue()[:900])


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBA"])
def test_bmp(mode):
    for channels in (0, 3, 4):
        same("DecodeImage", saved(mode, "BMP"), channels=channels, dtype="float32")
    same("DecodeBmp", saved(mode, "BMP")[:-9])


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_webp(mode):
    animation = {"save_all": True, "append_images": [Image.fromarray(PIXELS[::-1]).convert(mode)]}
    for options in ({}, {"lossless": True}, animation):
        same("DecodeWebP", saved(mode, "WEBP", **options))
        same("DecodeImage", saved(mode, "WEBP", **options))


@pytest.mark.parametrize("channels", [1, 3])
def test_an_encoded_jpeg_has_the_same_pixels(channels):
    pixels = np.ascontiguousarray(PIXELS[..., :channels])
    ours, theirs = (
        ops.encode_jpeg_at_quality(pixels, 40),
        tf.raw_ops.EncodeJpegVariableQuality(images=pixels, quality=40),
    )
    np.testing.assert_array_equal(tf.io.decode_jpeg(ours), tf.io.decode_jpeg(theirs))
