import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, both_raise, exported, feed_of, integers, normal

import tfkiln

pytestmark = pytest.mark.usefixtures("on_host")
raw, strings = tf.raw_ops, tf.strings


def text(*items):
    return np.array([item.encode() if isinstance(item, str) else item for item in items], object)


LINES = text("Fire the  clay", "", " töpfer ΟΔΟΣ ß ", "a,b;;c,", "one ", "\t\v\n", b"nul\0", "😀x")
BROKEN = text(b"a\xff\xfeb", b"\xe2\x82", b"\xf0\x9f\x98x\x01\xed\xa0\x80", "�é", "")
NONE = text()
REPEATS = text(*(bytes(range(200, 200 + size)) for size in range(50)), b"\0\0", b"x" * 300)


def parts(x):
    return tf.nest.flatten(x, expand_composites=True)


def test_case_length_and_strip():
    def edit(x):
        cased = [change(x, encoding) for change in (strings.lower, strings.upper) for encoding in ("", "utf-8")]
        return cased, strings.strip(x), strings.length(x), strings.length(x, "UTF8_CHAR")

    agrees(edit, LINES.reshape(2, 4), also=[(NONE.reshape(0, 3),)])


@pytest.mark.parametrize("unit", ["BYTE", "UTF8_CHAR"])
def test_substr(unit):
    words = text("töpfer", "kiln😀", "clay")
    windows = [(0, 2), (-3, 2), (4, 9), (1, -1), ([1, 2, 3], [2, 0, 1]), ([[0], [1]], [[1], [2]])]
    agrees(lambda x: [strings.substr(x, *window, unit=unit) for window in windows], words)
    both_raise(lambda x: strings.substr(x, 5, 1, unit=unit), words, match="outside a string")


@pytest.mark.parametrize("separator", ["", ",", ";;", " "])
def test_split(separator):
    agrees(lambda x: [raw.StringSplitV2(input=x, sep=separator, maxsplit=n) for n in (-1, 0, 1, 2)], LINES)


@pytest.mark.parametrize("delimiter", ["", ",", ",; "])
def test_split_at_any_byte(delimiter):
    def split(x):
        return [raw.StringSplit(input=x, delimiter=delimiter, skip_empty=skip) for skip in (True, False)]

    agrees(split, LINES, also=[(NONE,)])


def test_joins():
    def join(x):
        reduced = [
            strings.reduce_join(x, axes, keep, "-") for axes in (0, [2, 0], [0, -1], None) for keep in (False, True)
        ]
        segments = strings.unsorted_segment_join(x, [[2, 0], [2, 2]], 4, "+")
        return reduced, segments, strings.join([x, "!", x], "/"), strings.join(["a", x[0, 0, 0]])

    agrees(join, LINES.reshape(2, 2, 2))


@pytest.mark.parametrize(("pad", "width"), [(None, None), (("<", ">"), None), ("#", 1)])
def test_ngrams(pad, width):
    def grams(x):
        keeps = (False,) if pad and width is None else (False, True)
        return [parts(strings.ngrams(strings.split(x), n, "_", pad, width, k)) for n in ([2, 1], 5) for k in keeps]

    agrees(grams, LINES, also=[(text("", ""),)])


@pytest.mark.parametrize(
    ("pattern", "rewrite"),
    [(r"[[:punct:]]", ""), (r"(\pL)(\pL)?", r"\2\\\1\0"), ("e*", "-"), ("^.", "?"), (r"\b", "|"), ("", ".")],
)
def test_regular_expressions(pattern, rewrite):
    def apply(x, given):
        replaced = [strings.regex_replace(x, p, rewrite, every) for p in (pattern, given) for every in (True, False)]
        return replaced, strings.regex_full_match(x, f".*{pattern}"), strings.regex_full_match(x, given)

    agrees(apply, LINES, text(pattern).reshape(()), shapes=["open"])


@pytest.mark.parametrize("pattern", [r"\B", ""])
def test_empty_matches_among_wide_and_broken_characters(pattern):
    x = np.array(
        ["aaé".encode(), "a€😀".encode(), b"a\x80\x80", b"\xed\xa0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80"], object
    )
    agrees(lambda x: strings.regex_replace(x, pattern, "-"), x, shapes=["open"])


def test_a_bad_regular_expression_is_an_error():
    both_raise(strings.regex_full_match, LINES, text("(").reshape(()), match="not a regular expression")


def test_hashes():
    def hashes(x):
        size = (1 << 62) + 135
        return [
            strings.to_hash_bucket_fast(x, size),
            strings.to_hash_bucket(x, size),
            strings.to_hash_bucket_strong(x, size, [-3, 1 << 40]),
            [tf.fingerprint(y) for y in (x, tf.reshape(x, [-1, 2]), tf.reshape(strings.length(x), [-1, 4]))],
        ]

    agrees(hashes, REPEATS)


@pytest.mark.parametrize("errors", ["replace", "ignore"])
@pytest.mark.parametrize("controls", [False, True])
def test_unicode_decoding(errors, controls):
    def decode(x):
        options = {"input": x, "errors": errors, "replacement_char": 63, "replace_control_characters": controls}
        return [
            raw.UnicodeDecode(input_encoding="UTF-8", **options),
            raw.UnicodeDecodeWithOffsets(input_encoding="utf8", **options),
            raw.UnicodeDecodeWithOffsets(input_encoding="ISO-8859-1", **options),
            raw.UnicodeTranscode(input_encoding="UTF-8", output_encoding="UTF-16-BE", **options),
        ]

    agrees(decode, np.concatenate([LINES, BROKEN]), also=[(NONE,)], shapes=["open"])


@pytest.mark.parametrize("encoding", ["UTF-16", "UTF-32"])
def test_byte_order_comes_from_a_mark_and_is_otherwise_big_endian(encoding):
    def decode(x):
        return raw.UnicodeDecodeWithOffsets(input=x, input_encoding=encoding)

    forms = [("", "be"), ("\ufeff", "be"), ("\ufeff", "le")]
    first, *others = [(np.array([f"{mark}h😀i".encode(f"{encoding}-{order}")], object),) for mark, order in forms]
    agrees(decode, *first, also=others, shapes=["open"])


@pytest.mark.parametrize(
    ("encoding", "data"),
    [
        ("UTF16LE", b"a\0b\0"),
        ("windows-1252", b"\x80\x81\x9d"),
        ("Shift_JIS", b"\x81\x60\x87\x40\x7f"),
        ("EUC-JP", b"\xa1\xc1\x85a"),
        ("Big5", b"\xa1\x45\xa1\xe3"),
    ],
)
def test_encodings_are_read_with_icu_s_tables(encoding, data):
    agrees(lambda x: raw.UnicodeDecodeWithOffsets(input=x, input_encoding=encoding), text(data), shapes=["open"])


def test_strict_unicode():
    both_raise(lambda x: parts(strings.unicode_decode(x, "UTF-8", "strict")), BROKEN, match="not valid utf-8")


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-32-BE"])
def test_unicode_encoding(encoding):
    codes = np.array([65, 0x1F600, -1, 0xD800, 0x110000, 246, 0xFFFE, 0xFDD0, 0], np.int32)
    rows = {"input_splits": tf.constant([0, 3, 3, 9], tf.int64).numpy(), "output_encoding": encoding}
    agrees(lambda x: raw.UnicodeEncode(input_values=x, **rows), codes)


def test_numbers_as_strings():
    floats = np.array([0, -1.5, 1e-7, 123456789, np.inf, np.nan, 0.1], np.float32)
    styles = [{}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"width": 12, "fill": "0"}]
    agrees(lambda x: [strings.as_string(y, **style) for style in styles for y in (x, tf.cast(x, tf.float64))], floats)
    agrees(lambda x: [strings.as_string(y, width=n) for n in (-1, 6) for y in (x, x > 0)], integers(99, 5, low=-99))


def test_strings_as_numbers():
    agrees(strings.to_number, text("1.5", " -2e3 ", "inf", "NaN", "0x10", "+7", ".5", "1e99", "16777217.00000000001"))
    agrees(lambda x: strings.to_number(x, tf.int64), text("12", " -7 ", "9223372036854775807"))
    for bad in ("1_0", "", "1.5", "2147483648"):
        both_raise(lambda x: strings.to_number(x, tf.int32), text(bad), match="not a number", shapes=["open"])


def test_format():
    def describe(x, n, s):
        shown = [x, x[0, 0, 0], n, n > 3, s, s[2], x[:0]]
        return [strings.format("<{}>", [item], summarize=edge) for item in shown for edge in (1, 3, -1)]

    agrees(describe, normal(3, 2, 7), integers(9, 8), LINES, shapes=["static"])


def test_printing(capsys):
    def loud(x):
        tf.print("sum", tf.reduce_sum(x), x)
        return raw.Print(input=x, data=[x], message="once ", first_n=1)

    x = np.arange(4, dtype=np.int32)
    with exported(loud, [x], "open") as (_, model, _):
        run = model().compile("reference")
    run(feed_of([x]))
    run(feed_of([x]))
    assert sorted(capsys.readouterr().err.splitlines()) == ["once [0 1 2...]", "sum 6 [0 1 2 3]", "sum 6 [0 1 2 3]"]


def test_printing_to_a_file_is_refused(tmp_path):
    def leak(x):
        tf.print(x, output_stream=f"file://{tmp_path}/out.txt")
        return x

    with exported(leak, [LINES], "open") as (_, model, _), pytest.raises(tfkiln.Error, match="may write none"):
        model().compile("reference")(feed_of([LINES]))
    assert not list(tmp_path.iterdir())
