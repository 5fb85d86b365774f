"""Numbers as text, CSV, raw bytes, Base64 and WAV."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.backends.native.text.calls import Out, TextBuilder, encoded, literal, needs, single, text_kernel
from tfkiln.core import Tensor
from tfkiln.ir import Dim, DType
from tfkiln.ir.dtypes import BOOL, F32, F64, I32, I64, STRING, U32, U64

_MOST_DIGITS = 100


def _number_type(dtype: DType) -> str:
    needs(dtype in (F32, F64, I32, I64, U32, U64))
    return f"KILN_AS_{dtype.name.upper()}"


@text_kernel("tf.StringToNumber")
def to_number(b: TextBuilder, x: Tensor, *, out_type: DType) -> Tensor:
    return b.each("kiln_parse_numbers", x, _number_type(out_type), gives=out_type, checks=True)


def decimal(b: TextBuilder, x: Tensor) -> Tensor:
    return as_string(b, x, precision=-1, scientific=False, shortest=False, width=-1, fill="")


@text_kernel("tf.AsString")
def as_string(
    b: TextBuilder, x: Tensor, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str
) -> Tensor:
    needs(fill in ("", " ", "+", "-", "0", "#") and max(width, precision) <= _MOST_DIGITS)
    if x.dtype.is_float:
        needs(not (scientific and shortest))
        x, letter = x.astype(F64), "g" if shortest else "e" if scientific else "f"
    else:
        needs(precision < 0 and not scientific and not shortest)
        if x.dtype == BOOL:
            return core.select(x, b.strings(b"true"), b.strings(b"false"))
        if x.dtype == STRING and width <= 0:
            return x
        needs(x.dtype.is_integer and fill != "#")
        x, letter = (x.astype(U64), "u") if x.dtype.kind == "uint" else (x.astype(I64), "d")
    format = literal("kiln_number_format", ord(fill or "\0"), ord(letter), max(width, 0), max(precision, -1))
    return b.each("kiln_format_numbers", x, format)


@text_kernel("tf.DecodeCSV")
def decode_csv(
    b: TextBuilder,
    records: Tensor,
    defaults: list[Tensor],
    *,
    field_delim: str,
    use_quote_delim: bool,
    na_value: str,
    select_cols: Sequence[int],
) -> list[Tensor]:
    delimiter, count = encoded(field_delim), len(defaults)
    needs(len(delimiter) == 1 and delimiter not in b'"\r\n' and count and len(select_cols) in (0, count))
    needs(list(select_cols) == sorted(set(select_cols)) and min(select_cols, default=0) >= 0)
    selected = b.constant(select_cols, I64) if select_cols else None
    layout = literal("kiln_csv_layout", delimiter[0], use_quote_delim, count, selected)
    fields = b.make(
        "kiln_find_fields", records.size, records, layout, Out(STRING, (count, *records.shape)), checks=True
    )

    def decoded(number: int, default: Tensor) -> Tensor:
        needs(default.size in (0, 1))
        column = literal("kiln_csv_column", number, encoded(na_value), default if default.size else None)
        if default.dtype == STRING:
            return b.each("kiln_string_column", fields[number], column, checks=True)
        type = _number_type(default.dtype)
        return b.each("kiln_number_column", fields[number], column, type, gives=default.dtype, checks=True)

    return [decoded(number, default) for number, default in enumerate(defaults)]


def _width(dtype: DType, little_endian: bool) -> int:
    """C's bool may hold only 0 or 1, which raw bytes need not be."""
    needs(dtype != BOOL and dtype.bits >= 8 and (little_endian or not dtype.is_complex))
    return dtype.bits // 8


def _decode_raw(b: TextBuilder, x: Tensor, elements: Dim, dtype: DType, little_endian: bool) -> Tensor:
    width, y = _width(dtype, little_endian), Out(dtype, (*x.shape, elements))
    return b.make("kiln_decode_raw", x.size, x, elements * width, 1 if little_endian else width, y)


@text_kernel("tf.DecodeRaw")
def decode_raw(b: TextBuilder, x: Tensor, *, out_type: DType, little_endian: bool) -> Tensor:
    elements = b.make("kiln_count_raw_elements", x.size, x, _width(out_type, little_endian), Out(I64, ()), checks=True)
    return _decode_raw(b, x, b.size(elements), out_type, little_endian)


@text_kernel("tf.DecodePaddedRaw")
def decode_padded_raw(b: TextBuilder, x: Tensor, length: Tensor, *, out_type: DType, little_endian: bool) -> Tensor:
    size, width = b.dim(single(length)), _width(out_type, little_endian)
    b.require(1, "<=", size, "the fixed length must be positive, but is {}", size)
    b.require(size // width * width, "==", size, f"{{}} bytes do not divide into elements of {out_type}", size)
    return _decode_raw(b, x, size // width, out_type, little_endian)


@text_kernel("tf.DecodeBase64")
def decode_base64(b: TextBuilder, x: Tensor) -> Tensor:
    return b.each("kiln_decode_base64", x, checks=True)


@text_kernel("tf.EncodeBase64")
def encode_base64(b: TextBuilder, x: Tensor, *, pad: bool) -> Tensor:
    return b.each("kiln_encode_base64", x, pad)


@text_kernel("tf.DecodeWav")
def decode_wav(b: TextBuilder, file: Tensor, *, desired_samples: int, desired_channels: int) -> list[Tensor]:
    facts, samples = b.call("kiln_open_wav", single(file), Out(I64, (3,)), Out(STRING, ()), checks=True)
    desired = enumerate((desired_samples, desired_channels))
    shape = tuple(b.size(facts[axis]) if size < 0 else size for axis, size in desired)
    return [b.make("kiln_decode_wav", facts, samples, *shape, Out(F32, shape)), facts[2]]
