"""Between UTF-8 and code points, and the case of letters."""

from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np

from tfkiln.backends.native.text.calls import Literal, Out, Rows, TextBuilder, literal, needs, text_kernel
from tfkiln.core import Tensor
from tfkiln.ir import Array, Op
from tfkiln.ir.dtypes import I32, I64, STRING

_UNCASED, _CASED, _CASE_IGNORABLE = range(3)
_PLANES_WITH_CASE = range(0x20001), range(0xE0000, 0xE1000)
"""No code point outside these has a case or is ignored by one, and neither is the last of each."""
_SIGMA, _FINAL_SIGMA = "\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER FINAL SIGMA}"


def code_ranges(b: TextBuilder, starts: Array, values: Array) -> Literal:
    return literal("kiln_code_ranges", len(starts), b.constant(starts, I32), b.constant(values, I32))


def _case_kind(character: str) -> int:
    """Python does not tell these two properties, but its rule for a sigma at the end of a word depends on them."""
    if (character + _SIGMA).lower()[-1] == _FINAL_SIGMA:
        return _CASED
    return _CASE_IGNORABLE if ("A" + character + _SIGMA).lower()[-1] == _FINAL_SIGMA else _UNCASED


@cache
def _case_map(to_upper: bool) -> tuple[Array, Array, Sequence[bytes]]:
    """From Python's own tables, as the host's kernel is. `text_unicode.h` describes the form."""
    starts, values, mapped = list[int](), list[int](), [b""]
    for code in chain(*_PLANES_WITH_CASE):
        character = chr(code)
        changed, value = (character.upper(), _UNCASED) if to_upper else (character.lower(), _case_kind(character))
        if changed != character:
            value += 4 * len(mapped)
            mapped.append(changed.encode())
        if code <= 0x80 or value != values[-1]:
            starts.append(code)
            values.append(value)
    return np.array(starts), np.array(values), mapped


@text_kernel("tf.StringLower", "tf.StringUpper")
def change_case(b: TextBuilder, x: Tensor, *, encoding: str, op: Op) -> Tensor:
    to_upper = op.kind == "StringUpper"
    if not encoding:
        return b.each("kiln_change_ascii_case", x, to_upper)
    needs(encoding == "utf-8")
    starts, values, mapped = _case_map(to_upper)
    map = literal("kiln_case_map", code_ranges(b, starts, values), b.strings(mapped), not to_upper)
    return b.each("kiln_change_case", x, map)


def _codec(encoding: str, errors: str, replacement: int, replaces_controls: bool = False) -> Literal:
    needs(encoding.lower() in ("utf-8", "utf8") and errors in ("strict", "replace", "ignore"))
    needs(0 <= replacement < 0xD800 or 0xE000 <= replacement <= 0x10FFFF)
    return literal("kiln_codec", f"KILN_ERRORS_{errors.upper()}", replacement, replaces_controls)


def _decode(b: TextBuilder, x: Tensor, codec: Literal, with_offsets: bool = False) -> tuple[Rows, list[Tensor]]:
    rows = b.count("kiln_count_code_points", x, codec, checks=True)
    offsets = Out(I64, (rows.total,)) if with_offsets else None
    return rows, b.call("kiln_decode_utf8", x.size, x, codec, rows.splits, Out(I32, (rows.total,)), offsets)


@text_kernel("tf.UnicodeDecode", "tf.UnicodeDecodeWithOffsets")
def decode(
    b: TextBuilder,
    x: Tensor,
    *,
    input_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
    op: Op,
) -> list[Tensor]:
    codec = _codec(input_encoding, errors, replacement_char, replace_control_characters)
    rows, decoded = _decode(b, x, codec, with_offsets=op.kind == "UnicodeDecodeWithOffsets")
    return [rows.splits, *decoded]


@text_kernel("tf.UnicodeEncode")
def encode(
    b: TextBuilder, codes: Tensor, splits: Tensor, *, errors: str, output_encoding: str, replacement_char: int
) -> Tensor:
    needs(codes.rank == splits.rank == 1)
    b.require(1, "<=", splits.size, "row splits cannot be empty")
    rows, codec = splits.size - 1, _codec(output_encoding, errors, replacement_char)
    y = Out(STRING, (rows,))
    return b.make("kiln_encode_utf8", rows, splits.astype(I64), codes.size, codes, codec, y, checks=True)


@text_kernel("tf.UnicodeTranscode")
def transcode(
    b: TextBuilder,
    x: Tensor,
    *,
    input_encoding: str,
    output_encoding: str,
    errors: str,
    replacement_char: int,
    replace_control_characters: bool,
) -> Tensor:
    needs(not (errors == "strict" and replace_control_characters))  # That refuses controls, as decoding does not.
    rows, (codes,) = _decode(b, x, _codec(input_encoding, errors, replacement_char, replace_control_characters))
    codec = _codec(output_encoding, errors, replacement_char)
    return b.make("kiln_encode_utf8", x.size, rows.splits, rows.total, codes, codec, Out(STRING, x.shape))
