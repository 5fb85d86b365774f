"""Functions that between them call every native text kernel, with inputs to draw for each.

The property tests compare them with TensorFlow, and `fuzz/fuzz_text.py` builds them with sanitizers. Each takes one
vector of strings. Ops that can refuse their input have a function each, so that one's error does not hide another's.
"""

import base64
import io
import struct
import wave
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

raw, strings = tf.raw_ops, tf.strings


@dataclass(frozen=True)
class Subject:
    function: Callable
    strings: st.SearchStrategy
    counts: tuple[int, int]


SUBJECTS: dict[str, Subject] = {}


def subject(each, counts=(0, 5)):
    def register(function):
        def flat(x):
            return tf.nest.flatten(function(x), expand_composites=True)

        SUBJECTS[function.__name__] = Subject(flat, each, counts)
        return function

    return register


def pieces(*choices, most=10):
    return st.lists(st.sampled_from([c.encode() if isinstance(c, str) else c for c in choices]), max_size=most).map(
        b"".join
    )


@st.composite
def damaged(draw, originals):
    """One in three has a few bytes changed, added or lost."""
    data = bytearray(draw(originals))
    for _ in range(draw(st.sampled_from([0, 0, 0, 0, 1, 2]))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.sampled_from([0, 1, 1, 2, len(data)]))] = draw(st.binary(max_size=2))
    return bytes(data)


MALFORMED = (
    b"\xff",
    b"\x80",
    b"\xe2\x82",
    b"\xc0\x80",
    b"\xe0\x80\x80",
    b"\xed\xa0\x80",
    b"\xf4\x90\x80\x80",
    b"\xf0\x9f",
)
WORDS = pieces(*"abAZ_1.,; \t\n\0éßΣς'İǅ😀\u212a\u0301", "ab", ";;", "  ", *MALFORMED, most=14)
LONG = st.lists(WORDS, min_size=8, max_size=20).map(b"".join)
TEXT = st.one_of(WORDS, WORDS, LONG, st.text(max_size=8).map(str.encode), st.binary(max_size=200))
# Python's tables of case may be a version of Unicode older than TensorFlow's, so letters are drawn from old blocks.
CASED_TEXT = st.one_of(WORDS, LONG, st.text(st.characters(min_codepoint=0x280, max_codepoint=0x5FF)).map(str.encode))


@subject(TEXT)
def editing(x):
    both = tf.stack([x, x[::-1]], 1)
    return [
        [strings.lower(x), strings.upper(x), strings.strip(x), strings.length(x), strings.length(x, "UTF8_CHAR")],
        [
            tf.equal(x, "ab"),
            tf.not_equal("", x),
            tf.not_equal(x[:, None], x),
            x + "!",
            x + "!",
            strings.join([x, "é", x], "/"),
        ],
        [strings.reduce_join(both, axes, separator="-") for axes in (0, 1, [1, 0], [0, 1])],
        strings.unsorted_segment_join(both, strings.length(x) % 3, 3, "+"),
        tf.where(strings.length(x) > 3, x, "short"),
    ]


@subject(CASED_TEXT)
def unicode_case(x):
    return strings.lower(x, "utf-8"), strings.upper(x, "utf-8")


@subject(TEXT, counts=(1, 1))
def substrings(x):
    start, length = strings.to_hash_bucket_fast(x, 11) - 5, strings.to_hash_bucket(x, 7) - 1
    return strings.substr(x + "abc", start, length), strings.substr(x, start // 2, length, unit="UTF8_CHAR")


@subject(TEXT)
def splitting(x):
    return [
        [raw.StringSplitV2(input=x, sep=sep, maxsplit=most) for sep in ("", ";", ";;") for most in (-1, 0, 2)],
        [raw.StringSplit(input=x, delimiter=marks, skip_empty=skip) for marks in ("", ",; ") for skip in (True, False)],
    ]


@subject(TEXT)
def ngrams(x):
    words = strings.split(x)
    return [
        strings.ngrams(words, [2, 1], "_"),
        strings.ngrams(words, 3, "", ("<", ">")),
        strings.ngrams(words, 5, "_", "#", 1, preserve_short_sequences=True),
    ]


@subject(TEXT)
def hashes(x):
    size = (1 << 62) + 135
    return [
        [strings.to_hash_bucket_fast(x, size), strings.to_hash_bucket(x, size)],
        strings.to_hash_bucket_strong(x, size, [-3, 1 << 40]),
        [tf.fingerprint(y) for y in (x, tf.stack([x, x + "!"], 1), tf.stack([strings.length(x)] * 3, 1))],
    ]


@subject(WORDS, counts=(1, 4))
def crosses(x):
    words = strings.split(x)
    sizes, dense = tf.cast(strings.length(words), tf.int64) - 2, tf.stack([x, x + "!"], 1)
    sparse = [words.to_sparse(), sizes.to_sparse(), dense, tf.cast(strings.length(dense), tf.int64)]
    parts = {side: [getattr(each, side) for each in sparse[:2]] for side in ("indices", "values")}
    parts |= {"shapes": [each.dense_shape for each in sparse[:2]], "num_buckets": 99, "salt": [5, 7]}
    return [
        [tf.sparse.cross(sparse, separator="|"), tf.sparse.cross_hashed(sparse, 1000), tf.sparse.cross_hashed(sparse)],
        raw.SparseCrossHashed(**parts, dense_inputs=sparse[2:], strong_hash=False),
        raw.SparseCrossHashed(**parts, dense_inputs=[dense], strong_hash=True),  # Dense integers crash TensorFlow here.
        [tf.ragged.cross([words, dense, sparse[1]]), tf.ragged.cross_hashed([sizes, sparse[0]], 77, 5)],
    ]


PATTERNS = [
    ("[[:punct:]]", ""),
    (r"[\s,]", "_"),
    (r"(\pL)(\pL)?", r"\2\\\1\0"),
    (r"a*|b", "-"),
    (r"(?m)^.|;+?$", "?"),
    (r"\b", "|"),
    (r"(?i)(k|ss|ς)[^a]{1,2}", r"<\1>"),
    (r"(?s)(?:(a)|(b)|\B.)+\z", r"\1,\2"),
]


@subject(TEXT)
def regular_expressions(x):
    return [
        [
            strings.regex_replace(x, *pair),
            strings.regex_replace(x, *pair, False),
            strings.regex_full_match(x, f".*{pair[0]}"),
        ]
        for pair in PATTERNS
    ]


@subject(TEXT)
def unicode(x):
    results = []
    for errors, controls in ("replace", False), ("replace", True), ("ignore", True):
        options = {"input": x, "errors": errors, "replacement_char": 0x3A9, "replace_control_characters": controls}
        results.append(raw.UnicodeDecodeWithOffsets(input_encoding="UTF-8", **options))
        results.append(raw.UnicodeTranscode(input_encoding="utf8", output_encoding="UTF-8", **options))
    codes = strings.unicode_decode(x, "UTF-8")
    return results, strings.unicode_encode(codes * 235 - 200, "UTF-8")


@subject(TEXT, counts=(1, 1))
def strict_unicode(x):
    return strings.unicode_encode(strings.unicode_decode(x, "UTF-8", "strict") * 9, "UTF-8", "strict")


@subject(st.binary(min_size=8, max_size=8))
def numbers_as_text(x):
    doubles, floats, longs = (tf.io.decode_raw(x, dtype) for dtype in (tf.float64, tf.float32, tf.int64))
    styles = [{}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"width": 12, "fill": "0"}]
    return [
        [strings.as_string(y, **style) for style in styles for y in (doubles, floats)],
        [strings.as_string(y, width=width) for width in (-1, 6) for y in (longs, tf.cast(longs, tf.int8), longs > 0)],
        strings.as_string(tf.cast(longs, tf.uint64)),
    ]


NUMBER_LIKE = pieces(*"0159.eE+- \t\0xp_(", "0x", "inf", "inity", "NaN", "()", "00000000000", "9999999999", most=6)
FLOAT_TEXT = st.one_of(
    NUMBER_LIKE,
    st.floats().map(lambda number: repr(number).encode()),
    st.floats().map(lambda number: number.hex().encode()),
    st.decimals(-1e6, 1e6, places=5).map(lambda number: str(number).encode()),
    st.integers(1 << 23, 1 << 24).flatmap(lambda n: pieces(*"0001", most=30).map(lambda tail: b"%d.5%s" % (n, tail))),
)
INTEGER_TEXT = st.one_of(
    NUMBER_LIKE,
    st.builds(
        lambda sign, bits, off: b"%d" % (sign * 2**bits + off),
        *map(st.sampled_from, ([1, -1], [4, 31, 32, 63, 64], [-1, 0, 1])),
    ),
)


@subject(FLOAT_TEXT, counts=(1, 1))
def text_as_floats(x):
    return strings.to_number(x, tf.float32), strings.to_number(x, tf.float64)


@subject(INTEGER_TEXT, counts=(1, 1))
def text_as_int32(x):
    return strings.to_number(x, tf.int32)


@subject(INTEGER_TEXT, counts=(1, 1))
def text_as_int64(x):
    return strings.to_number(x, tf.int64)


FIELD = st.one_of(
    pieces("1", "-2", "NA", most=1), pieces("1", "a", '""', ",", "\n").map(b'"%s"'.__mod__), pieces(*'1" \r\n')
)
CSV = damaged(
    st.builds(
        lambda *fields: b",".join(fields), FIELD, pieces("1", "25", most=2), FIELD, pieces("1", ".5", "\n", most=2)
    )
)


@subject(CSV, counts=(0, 2))
def csv(x):
    return tf.io.decode_csv(x, [["none"], tf.zeros([0], tf.int64), [""], [0.25]], na_value="NA")


@subject(CSV, counts=(0, 2))
def chosen_csv_columns(x):
    return tf.io.decode_csv(x, [["none"], ["-"]], select_cols=[0, 2]), tf.io.decode_csv(
        x, [[""]], ",", False, select_cols=[3]
    )


@subject(st.sampled_from([0, 3, 8, 8, 8]).flatmap(lambda size: st.binary(min_size=size, max_size=size)), counts=(0, 3))
def raw_bytes(x):
    return tf.io.decode_raw(x, tf.uint8), tf.io.decode_raw(x, tf.int32, little_endian=False)


@subject(TEXT)
def padded_bytes(x):
    return [
        [
            tf.io.decode_raw(x, tf.int16, fixed_length=6),
            tf.io.decode_raw(x + "\0" * 8, tf.int32, False, fixed_length=8),
        ],
        [tf.io.encode_base64(x, pad) for pad in (False, True)],
    ]


BASE64 = st.binary(max_size=12).map(base64.urlsafe_b64encode)


@subject(damaged(st.one_of(BASE64, BASE64.map(lambda text: text.rstrip(b"=")), pieces(*"aQ-=+"))), counts=(1, 2))
def from_base64(x):
    return tf.io.decode_base64(x)


def _wav(channels, samples, before, after):
    with io.BytesIO() as file:
        with wave.open(file, "wb") as writer:
            writer.setparams((channels, 2, 8000, 0, "NONE", ""))
            writer.writeframes(samples[: len(samples) // (2 * channels) * 2 * channels])
        return file.getvalue()[:12] + before + file.getvalue()[12:] + after


CHUNK = st.sampled_from(
    [b"", b"", b"", *(name + struct.pack("<I", 3) + b"abc" for name in (b"JUNK", b"LIST", b"data"))]
)


@subject(damaged(st.builds(_wav, st.integers(1, 3), st.binary(max_size=40), CHUNK, CHUNK)), counts=(1, 1))
def wav(x):
    file = strings.reduce_join(x)
    return tf.audio.decode_wav(file), tf.audio.decode_wav(file, 2, 5)


# Records are encoded by hand, since the protobuf library would never write the unusual forms.


def _varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number, *contents):
    return _varint(number << 3 | 2) + _varint(len(b"".join(contents))) + b"".join(contents)


def _feature(kind, counts):
    def numbers(field, tag, encoded):
        values = st.sampled_from(counts).flatmap(lambda count: st.lists(encoded, min_size=count, max_size=count))
        packed = values.map(lambda each: _field(field, _field(1, *each) if each else b""))
        return st.one_of(packed, packed, values.map(lambda each: _field(field, *(tag + value for value in each))))

    words = st.sampled_from(counts).flatmap(lambda count: st.lists(WORDS, min_size=count, max_size=count))
    kinds = {
        bytes: words.map(lambda each: _field(1, *(_field(1, word) for word in each))),
        float: numbers(2, b"\x0d", st.floats(width=32).map(lambda number: struct.pack("<f", number))),
        int: numbers(3, b"\x08", st.integers(-(2**63), 2**63 - 1).map(_varint)),
    }
    return _mostly(kinds[kind], st.one_of(st.just(b""), *kinds.values()))


def _mostly(usual, unusual):
    return st.sampled_from([usual] * 24 + [unusual]).flatmap(lambda chosen: chosen)


def _map(field, **values):
    def entry(key, value, step):
        return _field(1, *[_field(1, key.encode()), _field(2, value)][::step])

    order = _mostly(st.just(1), st.just(-1))
    entries = [st.builds(entry, st.just(key), value, order) for key, value in values.items()]
    first, rest = _mostly(entries[0], st.just(b"")), st.lists(st.one_of(entries[1:]), max_size=5)
    return st.builds(lambda first, rest: _field(field, first, *rest), first, rest)


def _steps(kind, counts):
    return st.lists(_feature(kind, counts), max_size=3).map(lambda steps: b"".join(_field(1, step) for step in steps))


ANY = [0, 1, 3]
FEATURES = _map(
    1,
    pair=_feature(float, [2]),
    name=_feature(bytes, [1]),
    count=_feature(int, [1]),
    ids=_feature(int, ANY),
    tags=_feature(bytes, ANY),
    points=_feature(float, [0, 2, 4]),
    unwanted_and_long=_feature(int, ANY),
)
FEATURE_LISTS = _map(2, xy=_steps(float, [2]), word=_steps(bytes, [1]), ids=_steps(int, ANY), tags=_steps(bytes, ANY))
UNKNOWN_FIELD = st.sampled_from([b"", b"", b"", b"\x18\x05", b"\x25abcd", _field(7, b"abc")])
EXAMPLES = damaged(st.builds(lambda *parts: b"".join(parts), FEATURES, UNKNOWN_FIELD, _mostly(st.just(b""), FEATURES)))
SEQUENCES = damaged(st.builds(lambda *parts: b"".join(parts), FEATURES, UNKNOWN_FIELD, FEATURE_LISTS))

CONTEXT = {
    "pair": tf.io.FixedLenFeature([2], tf.float32),
    "name": tf.io.FixedLenFeature([], tf.string, "nameless"),
    "count": tf.io.FixedLenFeature([1], tf.int64, [-1]),
    "ids": tf.io.VarLenFeature(tf.int64),
}
RAGGED = {"tags": tf.io.RaggedFeature(tf.string)}
PADDED = {"points": tf.io.FixedLenSequenceFeature([2], tf.float32, allow_missing=True, default_value=0.5)}
LISTS = {
    "xy": tf.io.FixedLenSequenceFeature([2], tf.float32),
    "word": tf.io.FixedLenSequenceFeature([], tf.string, allow_missing=True),
    "ids": tf.io.VarLenFeature(tf.int64),
}


@subject(EXAMPLES, counts=(0, 3))
def examples(x):
    return tf.io.parse_example(x, CONTEXT | RAGGED | PADDED)


@subject(EXAMPLES, counts=(1, 1))
def single_example(x):
    return tf.io.parse_single_example(strings.reduce_join(x), CONTEXT | RAGGED | PADDED)


@subject(SEQUENCES, counts=(1, 2))
def sequence_examples(x):
    return tf.io.parse_sequence_example(x, CONTEXT | RAGGED, LISTS | RAGGED)


@subject(SEQUENCES, counts=(1, 1))
def single_sequence_example(x):
    """The op of TensorFlow 1, which has a parser of its own."""
    return raw.ParseSingleSequenceExample(
        serialized=strings.reduce_join(x),
        feature_list_dense_missing_assumed_empty=["word"],
        context_sparse_keys=["ids"],
        context_dense_keys=["pair", "name"],
        feature_list_sparse_keys=["ids"],
        feature_list_dense_keys=["xy", "word"],
        context_dense_defaults=[np.zeros(0, np.float32), "nameless"],
        debug_name="",
        context_sparse_types=[tf.int64],
        feature_list_dense_types=[tf.float32, tf.string],
        context_dense_shapes=[[2], []],
        feature_list_sparse_types=[tf.int64],
        feature_list_dense_shapes=[[2], []],
    )


@subject(WORDS)
def loops(x):
    """Enough iterations for the heap to be collected, with a list and a scalar that live through that."""

    def step(count, last, seen):
        last = strings.substr(strings.upper(strings.reduce_join(x) + last) + "." * 900, 1, 1000)
        word = tf.cond(count % 3 == 0, lambda: strings.as_string(count), lambda: strings.substr(last, 0, 4))
        return count + 1, last, seen.write(count, word)

    _, last, seen = tf.while_loop(lambda count, *_: count < 100, step, (0, "", tf.TensorArray(tf.string, 100)))
    return last, seen.stack()
