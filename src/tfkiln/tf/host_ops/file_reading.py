"""The ops that read files, all of them through `Files`."""

import gzip
import io
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.formats.records import read_records
from tfkiln.ir import Array
from tfkiln.tf.host_ops.datasets import Dataset, Element, dataset_op
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import host_op, scalar


@host_op("ReadFile", shapes=scalar)
def read_file(name: Array, *, host: Environment) -> bytes:
    with host.files.open(name.item()) as file:
        return file.read()


def _decompressed(file: IO[bytes], compression: bytes) -> IO[bytes] | gzip.GzipFile:
    if compression == b"ZLIB":
        return io.BytesIO(zlib.decompress(file.read()))
    return gzip.GzipFile(fileobj=file) if compression == b"GZIP" else file


def _records(host: Environment, names: Array, compression: bytes, split: Callable[..., Iterable[bytes]]) -> Dataset:
    listed = names.ravel().tolist()

    def elements() -> Iterator[Element]:
        for name in listed:
            with host.files.open(name) as file:
                try:
                    yield from ([np.array(record, object)] for record in split(_decompressed(file, compression)))
                except (OSError, EOFError, zlib.error, struct.error) as error:
                    raise InvalidError(f"{file.name} is damaged or cut short: {error}") from None

    return Dataset(elements)


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    return (line.translate(None, b"\r\n") for line in file if line.strip(b"\r"))


@dataset_op("TextLineDataset")
def lines(names: Array, compression: Array, _: Array, *, host: Environment) -> Dataset:
    return _records(host, names, compression.item(), _lines)


@dataset_op("TFRecordDataset", "TFRecordDatasetV2")
def tf_records(names: Array, compression: Array, _: Array, *offsets: Array, host: Environment) -> Dataset:
    if any(offset.any() for offset in offsets):
        raise UnsupportedError("records cannot be read from an offset.", "Skip the first ones instead.")
    return _records(host, names, compression.item(), read_records)


@dataset_op("FixedLengthRecordDataset", "FixedLengthRecordDatasetV2")
def fixed_records(
    names: Array, header: Array, size: Array, footer: Array, _: Array, *compression: Array, host: Environment
) -> Dataset:
    start, width, end = int(header), int(size), -int(footer) or None

    def split(file: IO[bytes]) -> Iterator[bytes]:
        body = file.read()[start:end]
        if len(body) % width:
            raise OSError(f"{len(body)} bytes do not divide into records of {width}")
        return (body[at : at + width] for at in range(0, len(body), width))

    return _records(host, names, compression[0].item() if compression else b"", split)
