"""Tensors packed into strings: raw bytes, Base64, compression, CSV, WAV and `TensorProto`."""

import base64
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import cramjam
import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.formats.protos import parse_binary
from tfkiln.formats.tensors import to_array, to_proto
from tfkiln.ir import OPEN, Array, DType, Shape
from tfkiln.tf.host_ops.arrays import each, require_rank
from tfkiln.tf.host_ops.formatting import parse_number
from tfkiln.tf.host_ops.registry import host_op, like_first, scalar

_WAV_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")
_WAV_CHUNK = struct.Struct("<4sI")
_WAV_FORMAT = struct.Struct("<HHIIHH")
_FULL_SCALE = np.float32(1 << 15)
_GZIP_HEADER = 16  # Added to zlib's window size.


def _unpacked(x: Array, data: bytes, width: int, dtype: DType, little_endian: bool) -> Array:
    size = dtype.numpy.itemsize
    if width % size:
        raise InvalidError(f"{width} bytes do not divide into elements of {dtype}")
    values = np.frombuffer(data, dtype.numpy).reshape(*x.shape, width // size)
    return values if little_endian else values.byteswap()


@host_op("DecodeRaw", shapes=lambda x: (*x.shape, OPEN))
def decode_raw(x: Array, *, out_type: DType, little_endian: bool) -> Array:
    lengths = set(map(len, x.flat))
    if len(lengths) > 1:
        raise InvalidError(
            f"all strings must have one length, but they have from {min(lengths)} to {max(lengths)} bytes"
        )
    return _unpacked(x, b"".join(x.flat), max(lengths, default=0), out_type, little_endian)


def _padded_shape(x: Tensor, length: Tensor, *, out_type: DType) -> Shape:
    return (*x.shape, x.builder.dim(length) // out_type.numpy.itemsize)


@host_op("DecodePaddedRaw", shapes=_padded_shape)
def decode_padded_raw(x: Array, length: Array, *, out_type: DType, little_endian: bool) -> Array:
    if length <= 0:
        raise InvalidError(f"the fixed length must be positive, but is {length}")
    return _unpacked(x, x.astype(f"S{length}").tobytes(), int(length), out_type, little_endian)


@host_op("DecodeBase64", shapes=like_first)
def decode_base64(x: Array) -> Array:
    def decode(text: bytes) -> bytes:
        if b"+" in text or b"/" in text:
            raise InvalidError("this Base64 has + or / in it. Encode it with - and _, as base64.urlsafe_b64encode does")
        body = text.rstrip(b"=")
        padded = body + b"=" * (-len(body) % 4)
        if text not in (body, padded):
            raise InvalidError("this Base64 has the wrong number of = at its end")
        return base64.b64decode(padded, b"-_", validate=True)

    return each(decode, x)


@host_op("EncodeBase64", shapes=like_first)
def encode_base64(x: Array, *, pad: bool) -> Array:
    return each(lambda data: base64.urlsafe_b64encode(data).rstrip(b"" if pad else b"="), x)


def _inflated(data: bytes, kind: bytes) -> bytes:
    """GZIP members follow one another. As in TensorFlow, a stream that is cut short gives what it has."""
    parts = []
    while data:
        stream = zlib.decompressobj(zlib.MAX_WBITS + (_GZIP_HEADER if kind == b"GZIP" else 0))
        parts.append(stream.decompress(data))
        data = stream.unused_data if kind == b"GZIP" else b""
    return b"".join(parts)


@host_op("DecodeCompressed", shapes=like_first)
def decode_compressed(x: Array, *, compression_type: bytes) -> Array:
    def decompress(data: bytes) -> bytes:
        try:
            if compression_type == b"ZSTD":
                return bytes(cramjam.zstd.decompress(data))
            return _inflated(data, compression_type)
        except (zlib.error, cramjam.DecompressionError) as error:
            raise InvalidError(f"the data is not {compression_type.decode()}: {error}") from None

    return each(decompress, x) if compression_type else x


def _csv_fields(record: bytes, delimiter: bytes, use_quotes: bool) -> Iterable[bytes]:
    is_plain = b"\n" not in record and b"\r" not in record and not (use_quotes and b'"' in record)
    return record.split(delimiter) if record and is_plain else _scanned_fields(record, delimiter, use_quotes)


def _scanned_fields(record: bytes, delimiter: bytes, use_quotes: bool) -> Iterator[bytes]:
    """Line breaks are skipped before a field and kept between quotes. Anywhere else they are an error."""
    forms = rb'"(?P<quoted>(?:[^"]|"")*)"|[^"\r\n%s]*' if use_quotes else rb"[^\r\n%s]*"
    mark = re.escape(delimiter)
    field = re.compile(rb"[\r\n]*+(%s)(?:%s|\Z)" % (forms % mark, mark))
    at, end = 0, len(record.rstrip(b"\r\n"))
    while at < end:
        if not (found := field.match(record, at)):
            raise InvalidError(f"the record {record!r} has a quote or a line break that is not inside a quoted field")
        yield found["quoted"].replace(b'""', b'"') if found[1][:1] == b'"' and use_quotes else found[1]
        at = found.end()
    if record.endswith(delimiter):
        yield b""


@host_op("DecodeCSV", shapes=like_first)
def decode_csv(
    records: Array,
    defaults: Sequence[Array],
    *,
    OUT_TYPE: Sequence[DType],
    field_delim: bytes,
    use_quote_delim: bool,
    na_value: bytes,
    select_cols: Sequence[int],
) -> list[Array]:
    last = select_cols[-1] + 1 if select_cols else None  # What follows the last chosen field is not even checked.
    rows = [list(islice(_csv_fields(record, field_delim, use_quote_delim), last)) for record in records.flat]
    rows = [[row[at] for at in select_cols if at < len(row)] for row in rows] if select_cols else rows
    if odd := [row for row in rows if len(row) != len(defaults)]:
        raise InvalidError(f"a record has {len(odd[0])} fields, where {len(defaults)} are needed")

    def parse(field: bytes, column: int) -> Any:
        if field and field != na_value:
            return parse_number(field, OUT_TYPE[column]) if OUT_TYPE[column].is_numeric else field
        if not defaults[column].size:
            raise InvalidError(f"field {column} is required, but a record leaves it empty")
        return defaults[column].item()

    return [
        np.array([parse(row[column], column) for row in rows], dtype.numpy).reshape(records.shape)
        for column, dtype in enumerate(OUT_TYPE)
    ]


@host_op("ParseTensor", shapes=lambda _: None)
def parse_tensor(data: Array, *, out_type: DType) -> Array:
    tensor = parse_binary("TensorProto", data.item())
    if tensor is None or tensor.dtype != out_type.tf_number:
        raise InvalidError(f"the string is not a serialised tensor of {out_type}")
    return to_array(tensor)


@host_op("SerializeTensor", shapes=scalar)
def serialize_tensor(x: Array) -> Any:
    return to_proto(x.copy()).SerializeToString()


def _wav_chunks(data: bytes) -> dict[bytes, memoryview]:
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        raise InvalidError("the string is not a WAV file")
    chunks, at = {}, 12
    while at + _WAV_CHUNK.size <= len(data):
        name, size = _WAV_CHUNK.unpack_from(data, at)
        at += _WAV_CHUNK.size
        chunks[name] = memoryview(data)[at : at + size]
        if len(chunks[name]) < size:
            raise InvalidError("the WAV file is cut short")
        at += size + size % 2
    return chunks


def _wav_shapes(_: Tensor, *, desired_samples: int, desired_channels: int) -> list[Shape]:
    return [tuple(OPEN if size < 0 else size for size in (desired_samples, desired_channels)), ()]


@host_op("DecodeWav", shapes=_wav_shapes)
def decode_wav(data: Array, *, desired_samples: int, desired_channels: int) -> tuple[Array, int]:
    """Missing samples are silence, and missing channels repeat the last."""
    chunks = _wav_chunks(data.item())
    if len(chunks.get(b"fmt ", b"")) < _WAV_FORMAT.size or b"data" not in chunks:
        raise InvalidError("the WAV file lacks its format or its samples")
    encoding, channels, rate, _, _, bits = _WAV_FORMAT.unpack_from(chunks[b"fmt "])
    if (encoding, bits) != (1, 16) or not channels:
        raise InvalidError("only 16-bit PCM WAV files can be decoded")
    count = len(chunks[b"data"]) // (2 * channels)
    samples = np.frombuffer(chunks[b"data"], "<i2", count * channels).reshape(count, channels)
    if desired_channels not in (-1, channels):
        samples = samples.take(range(desired_channels), 1, mode="clip")
    audio = np.zeros((count if desired_samples < 0 else desired_samples, samples.shape[1]), np.float32)
    np.multiply(samples[: len(audio)], 1 / _FULL_SCALE, out=audio[:count])
    return audio, rate


@host_op("EncodeWav", shapes=scalar)
def encode_wav(audio: Array, sample_rate: Array) -> bytes:
    require_rank(audio, 2, "the audio")
    rounded = np.trunc(audio.astype(np.float64) * _FULL_SCALE + np.copysign(0.5, audio))
    data = rounded.clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes()
    channels, rate = audio.shape[1], int(sample_rate)
    if not 0 < rate * channels < 1 << 31 or channels >= 1 << 15:
        raise InvalidError(f"a WAV file cannot hold {channels} channels at {rate} Hz")
    layout = b"fmt ", _WAV_FORMAT.size, 1, channels, rate, 2 * channels * rate, 2 * channels, 16
    return _WAV_HEADER.pack(b"RIFF", _WAV_HEADER.size - 8 + len(data), b"WAVE", *layout, b"data", len(data)) + data
