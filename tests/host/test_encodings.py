import gzip
import io
import zlib

import cramjam
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from support.harness import agrees, both_raise, integers, normal

pytestmark = pytest.mark.usefixtures("on_host")
raw = tf.raw_ops


def blob(*data):
    return np.array(data[0] if len(data) == 1 else data, object)


@pytest.mark.parametrize("dtype", [tf.uint8, tf.int16, tf.float32, tf.int64])
def test_raw_bytes(dtype):
    def decode(x):
        padded = [tf.io.decode_raw(x, dtype, fixed_length=length) for length in (8, 24)]
        return padded, tf.io.decode_raw(x, dtype), tf.io.decode_raw(x, dtype, little_endian=False)

    agrees(decode, blob(b"0123456789abcde\0", b"ABCDEFGHIJKLMNOP"))
    both_raise(decode, blob(b"01234567", b"0123456789abcdef"), match="one length", shapes=["open"])


def test_base64():
    def round_trips(x):
        encoded = [tf.io.encode_base64(x, pad) for pad in (False, True)]
        return encoded, list(map(tf.io.decode_base64, encoded))

    agrees(round_trips, blob(b"", b"\xff", b"\xfb\xff", b"kiln\xfe\0"))
    both_raise(tf.io.decode_base64, blob(b"a+b/"), match="urlsafe")
    both_raise(tf.io.decode_base64, blob(b"a"), match="(?i)base64")
    both_raise(tf.io.decode_base64, blob(b"YQ="), match="number of =")


@pytest.mark.parametrize(("kind", "compress"), [("GZIP", gzip.compress), ("ZLIB", zlib.compress)])
def test_compressed_strings_that_are_joined_or_cut_short(kind, compress):
    clay = compress(b"clay")
    agrees(lambda x: tf.io.decode_compressed(x, kind), blob(clay, clay + compress(b"kiln"), clay[:-3], b""))
    both_raise(lambda x: tf.io.decode_compressed(x, kind), blob(b"plain text"), match=f"not {kind}")


def test_zstandard():
    agrees(lambda x: tf.io.decode_compressed(x, "ZSTD"), blob(bytes(cramjam.zstd.compress(b"clay"))))


def test_line_breaks_in_csv():
    def decode(x):
        return tf.io.decode_csv(x, ["", ""])

    agrees(decode, blob(b"\na,b", b"a,\r\nb", b'"a\nb",c', b"a,b,\n", b"\n,"))
    agrees(lambda x: tf.io.decode_csv(x, [""], select_cols=[0]), blob(b'a,b"\n', b"c"))
    for bad in (b"a,b\n", b"a\r,b", b"a,\n"):
        both_raise(decode, blob(bad), match="record", shapes=["open"])


def test_csv():
    records = blob(b'1,2.5,"a,""b""",7', b"2,,NA,8", b'"3", 1e3,,9')
    agrees(lambda x: tf.io.decode_csv(x, [tf.constant([], tf.int32), 0.5, "?", 0], na_value="NA"), records)
    agrees(lambda x: tf.io.decode_csv(x, [0.0, 1], select_cols=[1, 3]), records)
    for bad in (b"1", b",2", b'1,2"', b"1,2,3"):
        both_raise(
            lambda x: tf.io.decode_csv(x, [tf.constant([], tf.int32), 0]), blob(bad), match="record", shapes=["open"]
        )


def test_serialised_tensors():
    agrees(lambda x: tf.io.parse_tensor(tf.io.serialize_tensor(x), tf.float32) + 1, normal(2, 3))
    agrees(lambda x: tf.io.serialize_tensor(x)[None], integers(9, 2, 3))
    both_raise(
        lambda x: tf.io.parse_tensor(x, tf.int32),
        blob(tf.io.serialize_tensor(1.5).numpy()),
        match="not a serialised tensor",
    )


def test_wav():
    def round_trip(audio):
        wav = tf.audio.encode_wav(audio, 8000)
        return wav[None], [tf.audio.decode_wav(wav, *wanted) for wanted in [(-1, -1), (1, 5), (3, 40)]]

    agrees(round_trip, normal(20, 2))
    both_raise(tf.audio.decode_wav, blob(tf.audio.encode_wav(normal(20, 1), 8000).numpy()[:-9]), match="cut short")


def picture(mode, format, **options):
    pixels = np.add.outer(np.arange(19) * 5, np.arange(26) * 3)[..., None] + integers(80, 19, 26, 4)
    image = Image.fromarray(pixels.astype(np.uint8))
    image = image.convert("RGB").convert("P") if mode == "P" else image.convert(mode)
    image.save(file := io.BytesIO(), format, **options)
    return blob(file.getvalue())


def test_images_in_a_graph():
    def decode(x):
        return tf.io.decode_jpeg(x, ratio=2), tf.io.extract_jpeg_shape(x), tf.io.decode_and_crop_jpeg(x, [1, 2, 3, 4])

    whole = picture("RGB", "JPEG")
    agrees(decode, whole, shapes=["open"])
    both_raise(tf.io.decode_jpeg, blob(whole.item()[:-40]), match="damaged", shapes=["open"])
    agrees(tf.io.decode_gif, picture("P", "GIF"), shapes=["open"])
    agrees(tf.io.decode_bmp, picture("RGB", "BMP"), shapes=["open"])


def test_any_format():
    def decode(x):
        return tf.io.decode_image(x), tf.io.decode_image(x, 3, tf.float32, expand_animations=False)

    others = [(picture("RGB", "BMP"),), (picture("P", "GIF"),)]
    agrees(decode, picture("RGB", "PNG"), also=others, shapes=["open"])
    both_raise(decode, blob(b"not an image at all"), match="not an image")


def test_webp():
    agrees(tf.io.decode_webp, picture("RGB", "WEBP", lossless=True), shapes=["open"])


def test_encoded_png_decodes_to_the_same_pixels():
    agrees(lambda x: tf.io.decode_png(tf.io.encode_png(x)), integers(256, 5, 4, 3, dtype=np.uint8))
