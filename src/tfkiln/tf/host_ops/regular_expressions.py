"""Regular expressions, by the RE2 library that TensorFlow uses, so they mean the same and take linear time."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tfkiln.errors import InvalidError, import_extra
from tfkiln.ir import Array
from tfkiln.tf.host_ops.arrays import each
from tfkiln.tf.host_ops.registry import host_op, like_first

_ESCAPE = re.compile(rb"\\([0-9\\])")
# UTF-8 of two to four bytes as RE2 reads it, which takes surrogates too.
_WIDE_CHARACTER = re.compile(
    rb"(?:[\xc2-\xdf]|\xe0[\xa0-\xbf]|[\xe1-\xef][\x80-\xbf]"
    rb"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf])[\x80-\xbf]"
)


@lru_cache(maxsize=256)
def compiled_pattern(pattern: bytes) -> Any:
    re2 = import_extra("re2", "text")
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidError(f"{pattern!r} is not a regular expression: {error}") from None


@lru_cache(maxsize=256)
def _replacer(pattern: bytes, rewrite: bytes, everywhere: bool) -> Callable[[bytes], bytes]:
    """RE2's own rules for replacing, which differ from Python's on empty matches and on escapes."""
    expression = compiled_pattern(pattern)
    if any(int(group) > expression.groups for group in _ESCAPE.findall(rewrite) if group.isdigit()):
        return lambda text: text
    is_literal = b"\\" not in rewrite

    def expand(match: Any) -> bytes:
        return _ESCAPE.sub(lambda escape: (match[int(escape[1])] or b"") if escape[1].isdigit() else b"\\", rewrite)

    def replace(text: bytes) -> bytes:
        pieces: list[bytes] = []
        done = at = 0
        while at <= len(text) and (match := expression.search(text, at)):
            start, end = match.span()
            if pieces and end == done:  # An empty match may not touch the one before, so RE2 skips a character.
                wide = _WIDE_CHARACTER.match(text, at)
                at = wide.end() if wide else at + 1
                continue
            pieces += text[done:start], rewrite if is_literal else expand(match)
            done = at = end
            if not everywhere:
                break
        return b"".join([*pieces, text[done:]])

    return replace


@host_op("StaticRegexReplace", shapes=like_first)
def replace_static(x: Array, *, pattern: bytes, rewrite: bytes, replace_global: bool) -> Array:
    return each(_replacer(pattern, rewrite, replace_global), x)


@host_op("RegexReplace", shapes=like_first)
def replace(x: Array, pattern: Array, rewrite: Array, *, replace_global: bool) -> Array:
    return each(_replacer(pattern.item(), rewrite.item(), replace_global), x)


@host_op("StaticRegexFullMatch", shapes=like_first)
def full_match_static(x: Array, *, pattern: bytes) -> Array:
    return each(compiled_pattern(pattern).fullmatch, x, bool)


@host_op("RegexFullMatch", shapes=like_first)
def full_match(x: Array, pattern: Array) -> Array:
    return full_match_static(x, pattern=pattern.item())
