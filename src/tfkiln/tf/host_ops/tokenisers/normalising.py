"""Unicode normalisation. As in ICU, bytes that are not UTF-8 pass through unchanged."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from tfkiln.errors import InvalidError
from tfkiln.ir import OPEN, Array, Op
from tfkiln.tf.host_ops.arrays import each, joined, splits_of
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import host_op, like_first
from tfkiln.tf.host_ops.tokenisers.models import Fields, read_once

_DEFAULT_IGNORABLE = re.compile(
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f"
    "\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_TRIE, _VALUE_FOR_NUL, _POOL = 1, 2, 3
_IS_CHANGED, _LENGTH_BITS = 1 << 30, 6


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _through_text(change: Callable[[str], str], data: bytes) -> bytes:
    return encoded(change(decoded(data)))


@lru_cache(maxsize=1 << 14)
def _folded(character: str) -> str:
    """Unicode's NFKC_Casefold mapping, which repeats its three steps until nothing changes."""
    text, before = character, ""
    while text != before:
        before, text = text, _DEFAULT_IGNORABLE.sub("", unicodedata.normalize("NFKC", text.casefold()))
    return text


@host_op("CaseFoldUTF8", shapes=like_first)
def fold_case(x: Array) -> Array:
    def fold(text: str) -> str:
        return text.lower() if text.isascii() else unicodedata.normalize("NFC", "".join(map(_folded, text)))

    return each(partial(_through_text, fold), x)


@host_op("NormalizeUTF8", shapes=like_first)
def normalise(x: Array, *, normalization_form: bytes) -> Array:
    form: Any = normalization_form.decode().upper()
    if form not in ("NFC", "NFKC", "NFD", "NFKD"):
        raise InvalidError(f"there is no normal form {form!r}")
    return each(partial(_through_text, partial(unicodedata.normalize, form)), x)


def _replacements(model: Fields) -> dict[int, str]:
    """A value in the trie says whether its character changes, and where in the pool the new text is."""
    values, pool = model.trie(_TRIE) | {b"\0": model.integer(_VALUE_FOR_NUL)}, model.string(_POOL)
    places = {
        key: divmod(value - _IS_CHANGED, 1 << _LENGTH_BITS) for key, value in values.items() if value & _IS_CHANGED
    }
    return {ord(key.decode()): decoded(pool[start : start + size]) for key, (start, size) in places.items()}


def _origins(data: bytes, replacements: dict[int, str]) -> Iterator[int]:
    """For each byte of the normalised text, and for its end, the byte of `data` that it came from."""
    at = 0
    for character in decoded(data):
        width, replacement = len(encoded(character)), replacements.get(ord(character))
        yield from range(at, at + width) if replacement is None else [at] * len(encoded(replacement))
        at += width
    yield at


@host_op("FastBertNormalize", shapes=lambda x, _: [x.shape, (OPEN,), (OPEN,)])
def normalise_for_bert(x: Array, model: Array, *, get_offsets: bool, op: Op, host: Environment) -> tuple[Any, ...]:
    replacements = read_once(_replacements, model, op, host)
    normalised = each(partial(_through_text, lambda text: text.translate(replacements)), x)
    origins = [list(_origins(data, replacements)) for data in x.flat] if get_offsets else []
    return normalised, joined(origins, int), splits_of(origins)
