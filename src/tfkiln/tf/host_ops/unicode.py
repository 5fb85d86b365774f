"""Between encoded text and code points."""

import codecs
import re
import sys
from collections.abc import Sequence

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.ir import OPEN, Array
from tfkiln.tf.host_ops.arrays import objects, rows_of, splits_of
from tfkiln.tf.host_ops.registry import host_op, like_first, shared

_MALFORMED = 0xD800
"""A lone surrogate, which no decoder gives, stands for each malformed sequence."""
_LAST_CONTROL = 0x1F
_MARKED = ("utf-16", "utf-32")
"""These take their byte order from a mark at the start of a string, and are big-endian without one."""
_ICU_NAMES = {
    **{f"utf{bits}{order}": f"utf-{bits}-{order}" for bits in (16, 32) for order in ("be", "le")},
    "ucs2": "utf-16",
    "ucs4": "utf-32",
    "shiftjis": "cp932",
    "sjis": "cp932",
    "big5": "cp950",
    "tis620": "cp874",
}
"""Where Python lacks one of ICU's names, or means another table by it. ICU ignores case and punctuation."""
_IBM_CONTROLS = {0x1A: 0x1C, 0x1C: 0x7F, 0x7F: 0x1A}
_ICU_READINGS = {
    **dict.fromkeys(("cp932", "cp850", "cp866"), _IBM_CONTROLS),
    "cp437": _IBM_CONTROLS | {0xB5: 0x3BC},
    "euc_jp": {0x301C: 0xFF5E, 0x2016: 0x2225, 0x2212: 0xFF0D, 0xA2: 0xFFE0, 0xA3: 0xFFE1, 0xAC: 0xFFE2},
    "gb2312": {0xFF07: 0xB4},
}
"""From the code point that Python's table gives to the one that ICU's gives for the same bytes."""
_C1_CONTROLS = range(0x80, 0xA0)


def _codec(name: bytes) -> str:
    try:
        codec = codecs.lookup(_ICU_NAMES.get(re.sub(r"[\W_]", "", name.decode().lower()), name.decode())).name
        "".encode(codec)  # Python also has codecs that are not for text.
    except LookupError:
        raise InvalidError(f"there is no text encoding {name!r}") from None
    return codec


def _byte_order(data: bytes, codec: str) -> tuple[str, int]:
    """The codec of the text itself, and the length of the mark before it."""
    if codec not in _MARKED:
        return codec, 0
    for ordered in (f"{codec}-le", f"{codec}-be"):
        if data.startswith(mark := "\ufeff".encode(ordered)):
            return ordered, len(mark)
    return f"{codec}-be", 0


def _runs(data: bytes, codec: str) -> list[tuple[int, str]]:
    """The stretches of good text, and the mark for each fault between them, with the byte at which each starts."""
    runs: list[tuple[int, str]] = []
    (codec, at), view = _byte_order(data, codec), memoryview(data)
    while True:
        try:
            return [*runs, (at, str(view[at:], codec))]
        except UnicodeDecodeError as fault:
            start = at + fault.start
            runs.append((at, str(view[at:start], codec)))
            # ICU reads the bytes that these tables leave unassigned as the controls that have their numbers.
            is_control = codec.startswith(("cp125", "cp874", "euc", "gb2312")) and data[start] in _C1_CONTROLS
            runs.append((start, chr(data[start] if is_control else _MALFORMED)))
            at = start + 1 if is_control else at + fault.end


def _code_points(text: str) -> Array:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4")


def _byte_starts(start: int, text: str, codec: str) -> Array:
    codes = _code_points(text)
    if codec == "utf-8":
        widths = np.searchsorted([0, 0x80, 0x800, 0x10000], codes, "right")
    else:
        widths = np.array([len(character.encode(codec, "replace")) for character in text], np.int64)
    return np.asarray(start + widths.cumsum() - widths)


def _offsets(data: bytes, codec: str) -> Array:
    """The byte at which each character starts. A byte order mark counts as part of the first."""
    ordered, _ = _byte_order(data, codec)
    starts = np.concatenate([_byte_starts(*run, ordered) for run in _runs(data, codec)])
    starts[:1] = 0
    return starts


def _mended(
    codes: Array, splits: Array, faulty: Array, errors: bytes, replacement: int
) -> tuple[Array, Array, Array | slice]:
    """The code points and their row splits once faults are dealt with, and which of the old ones are left."""
    if not faulty.any():
        return codes, splits, slice(None)
    if errors != b"ignore":
        return np.where(faulty, replacement, codes), splits, slice(None)
    kept = np.flatnonzero(~faulty)
    return codes[kept], kept.searchsorted(splits), kept


def _decode(
    x: Array, codec: str, errors: bytes, replacement: int, replace_controls: bool
) -> tuple[Array, Array, Array | slice]:
    texts = ["".join([text for _, text in _runs(data, codec)]) for data in x.flat]
    whole = "".join(texts)
    codes = _code_points(whole.translate(_ICU_READINGS[codec]) if codec in _ICU_READINGS else whole)
    faulty = codes == _MALFORMED
    if errors == b"strict" and faulty.any():
        raise InvalidError(f"a string is not valid {codec}")
    if replace_controls:
        faulty |= codes <= _LAST_CONTROL
    return _mended(codes, splits_of(texts), faulty, errors, replacement)


@host_op("UnicodeDecode", shapes=lambda x: [(x.size + 1,), (OPEN,)])
def decode(
    x: Array, *, input_encoding: bytes, errors: bytes, replacement_char: int, replace_control_characters: bool
) -> Sequence[Array]:
    codes, splits, _ = _decode(x, _codec(input_encoding), errors, replacement_char, replace_control_characters)
    return splits, codes


@host_op("UnicodeDecodeWithOffsets", shapes=lambda x: [(x.size + 1,), (shared(),), (shared(),)])
def decode_with_offsets(
    x: Array, *, input_encoding: bytes, errors: bytes, replacement_char: int, replace_control_characters: bool
) -> Sequence[Array]:
    codec = _codec(input_encoding)
    codes, splits, kept = _decode(x, codec, errors, replacement_char, replace_control_characters)
    starts = [_offsets(data, codec) for data in x.flat]
    return splits, codes, np.concatenate([np.zeros(0, np.int64), *starts])[kept]


def _encode(codes: Array, splits: Array, encoding: bytes) -> Array:
    text, codec = codes.astype("<i4").tobytes().decode("utf-32-le"), _codec(encoding)
    return objects(row.encode(codec) for row in rows_of(text, splits))


@host_op("UnicodeEncode", shapes=lambda _, splits: (splits.size - 1,))
def encode(codes: Array, splits: Array, *, errors: bytes, output_encoding: bytes, replacement_char: int) -> Array:
    faulty = (codes < 0) | (codes > sys.maxunicode) | ((codes >= 0xD800) & (codes <= 0xDFFF))
    if errors == b"strict" and faulty.any():
        raise InvalidError(f"{codes[faulty][0]} is not a Unicode character")
    codes, splits, _ = _mended(codes, splits, faulty, errors, replacement_char)
    return _encode(codes, splits, output_encoding)


def _has_controls(x: Array, codec: str) -> bool:
    return any(ord(min(text, default=" ")) <= _LAST_CONTROL for data in x.flat for _, text in _runs(data, codec))


@host_op("UnicodeTranscode", shapes=like_first)
def transcode(
    x: Array,
    *,
    input_encoding: bytes,
    output_encoding: bytes,
    errors: bytes,
    replacement_char: int,
    replace_control_characters: bool,
) -> Array:
    codes, splits, _ = _decode(x, _codec(input_encoding), errors, replacement_char, replace_control_characters)
    if errors == b"strict" and replace_control_characters and _has_controls(x, _codec(input_encoding)):
        raise InvalidError("a string has a control character")
    return _encode(codes, splits, output_encoding).reshape(x.shape)
