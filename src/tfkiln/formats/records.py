"""TFRecord files: each record is framed by its length and by checksums."""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c

from tfkiln.formats.table import masked

_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")


def read_records(file: IO[bytes]) -> Iterator[bytes]:
    """Raises `OSError` or `struct.error` where the file is damaged or cut short."""
    while header := file.read(_HEADER.size):
        length, checksum = _HEADER.unpack(header)
        if checksum != masked(google_crc32c.value(header[:8])):
            raise OSError("a record's length fails its checksum")
        record = file.read(length)
        if _FOOTER.unpack(file.read(_FOOTER.size)) != (masked(google_crc32c.value(record)),):
            raise OSError("a record fails its checksum")
        yield record
