"""Reads a regular expression in RE2's syntax into a tree.

RE2 itself checks the pattern first, and is asked which characters each class takes. So only the structure is read here,
and Unicode's properties and case folding are exactly those of the library that TensorFlow uses.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TypeAlias

import numpy as np

from tfkiln.backends.native.text.calls import needs
from tfkiln.ir import Array
from tfkiln.tf.host_ops.regular_expressions import compiled_pattern

EDGE, NEWLINE, WORD, OTHER = NEIGHBOURS = range(4)
"""What can lie on one side of a position. A pair of these is a context, whose number is 4 * before + after."""
OVERLONG = sys.maxunicode + 1
"""Stands for the overlong forms of UTF-8, which RE2 lets into a class that has every character beyond ASCII."""

_DEEPEST = 50


@dataclass(frozen=True)
class Characters:
    """One character, from the ranges that begin and end at alternate `bounds`."""

    bounds: tuple[int, ...]

    @property
    def is_ascii(self) -> bool:
        return len(self.bounds) % 2 == 0 and max(self.bounds, default=0) <= 0x80

    def contains(self, codes: Array) -> Array:
        inside: Array = np.searchsorted(self.bounds, codes, "right") % 2 == 1
        return inside


@dataclass(frozen=True)
class Assertion:
    """Takes nothing, and holds in the contexts whose bits are set."""

    contexts: int


@dataclass(frozen=True)
class Chain:
    parts: tuple["Pattern", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Pattern", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Pattern"
    least: int
    most: int | None
    is_greedy: bool


@dataclass(frozen=True)
class Group:
    body: "Pattern"
    number: int


Pattern: TypeAlias = Characters | Assertion | Chain | Choice | Repeat | Group


def _where(holds: Callable[[int, int], bool]) -> Assertion:
    return Assertion(sum(holds(before, after) << 4 * before + after for before in NEIGHBOURS for after in NEIGHBOURS))


_ASSERTIONS = {
    r"\A": _where(lambda before, _: before == EDGE),
    r"\z": _where(lambda _, after: after == EDGE),
    r"\b": _where(lambda before, after: (before == WORD) != (after == WORD)),
    r"\B": _where(lambda before, after: (before == WORD) == (after == WORD)),
    "^": _where(lambda before, _: before in (EDGE, NEWLINE)),
    "$": _where(lambda _, after: after in (EDGE, NEWLINE)),
}
_WITHOUT_MULTILINE = {"^": r"\A", "$": r"\z"}

_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|[pP].|x..|[0-7]{1,3}|.)"
_ATOM = re.compile(rf"\[\^?\]?(?:\[:\^?[a-z]+:\]|{_ESCAPE}|[^\]])*\]|{_ESCAPE}|.", re.DOTALL)
_NUMBER = "0|[1-9][0-9]{0,7}"
_REPEAT = re.compile(rf"(?:(?P<sign>[*+?])|\{{(?P<least>{_NUMBER})(?P<comma>,(?P<most>{_NUMBER})?)?\}})(?P<lazy>\?)?")
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_FLAGS = re.compile(r"\(\?(?P<set>[imsU]*)(?:-(?P<cleared>[imsU]*))?(?P<end>[:)])")
_GROUP = re.compile(r"\((?:\?P?<[^>]*>)?")
_QUOTED = re.compile(r"\\Q(.*?)(?:\\E|\Z)", re.DOTALL)


def whole_string(pattern: Pattern) -> Pattern:
    return Chain((pattern, _ASSERTIONS[r"\z"]))


@lru_cache(maxsize=64)
def parse_pattern(pattern: bytes) -> Pattern:
    compiled_pattern(pattern)
    text = pattern.decode(errors="surrogateescape")
    needs(not re.search("[\udc80-\udcff]", text))
    return _Parser(text).choice(frozenset(), 0)


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.at, self.groups = text, 0, 0

    def take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self.text, self.at):
            self.at = found.end()
        return found

    def choice(self, flags: frozenset[str], depth: int) -> Pattern:
        """Reads to the end of the pattern, or past the bracket that closes the group."""
        needs(depth < _DEEPEST)
        options: list[list[Pattern]] = [[]]
        while self.at < len(self.text) and self.text[self.at] != ")":
            parts = options[-1]
            if self.text[self.at] == "|":
                self.at += 1
                options.append([])
            elif found := self.take(_REPEAT):
                needs(parts)
                parts.append(_repeated(parts.pop(), found, flags))
            elif found := self.take(_FLAGS):
                changed = flags.union(found["set"]).difference(found["cleared"] or "")
                if found["end"] == ":":
                    parts.append(self.choice(changed, depth + 1))
                else:
                    flags = changed
            elif self.take(_GROUP):
                number = self.groups = self.groups + 1
                parts.append(Group(self.choice(flags, depth + 1), number))
            elif found := self.take(_QUOTED):
                parts += [_atom(rf"\x{{{ord(character):x}}}", flags) for character in found[1]]
            elif found := self.take(_ATOM):
                parts.append(_atom(found[0], flags))
        self.at += 1
        chains = [parts[0] if len(parts) == 1 else Chain(tuple(parts)) for parts in options]
        return chains[0] if len(chains) == 1 else Choice(tuple(chains))


def _repeated(body: Pattern, found: re.Match[str], flags: frozenset[str]) -> Repeat:
    if found["sign"]:
        least, most = _SIGNS[found["sign"]]
    else:
        least = int(found["least"])
        most = int(found["most"]) if found["most"] else None if found["comma"] else least
    needs(most is not None or not _may_be_empty(body))  # Engines differ on which match such a loop prefers.
    return Repeat(body, least, most, is_greedy=bool(found["lazy"]) == ("U" in flags))


def _may_be_empty(pattern: Pattern) -> bool:
    match pattern:
        case Chain(parts):
            return all(map(_may_be_empty, parts))
        case Choice(options):
            return any(map(_may_be_empty, options))
        case Repeat(body, least):
            return least == 0 or _may_be_empty(body)
        case Group(body):
            return _may_be_empty(body)
    return isinstance(pattern, Assertion)


def _atom(text: str, flags: frozenset[str]) -> Pattern:
    if text in _ASSERTIONS:
        return _ASSERTIONS[text if "m" in flags else _WITHOUT_MULTILINE.get(text, text)]
    needs(text != r"\C")
    if len(text) == 1 and text != "." and "i" not in flags:
        return Characters((ord(text), ord(text) + 1))
    return _probed(f"(?{''.join(sorted(flags & {'i', 's'}))}:{text})")


_OVERLONG_FORM = b"\xe0\x80\x80"
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]|\\[pPx0-7]")
_ASCII_PROBES = (*range(0x81), 0x17F, 0x180, 0x212A, 0x212B, OVERLONG)
"""A class that names only ASCII changes at no other code points. The long s and the kelvin sign fold to s and k."""


@lru_cache(maxsize=256)
def _probed(atom: str) -> Characters:
    """Runs RE2 over the characters in their order, and notes where its matches begin and end."""
    probes, offsets, text = _all_characters() if _BEYOND_ASCII.search(atom) else _encoded(np.array(_ASCII_PROBES))
    spans = [end for found in compiled_pattern(f"{atom}+".encode()).finditer(text) for end in found.span()]
    return Characters(tuple(probes[np.searchsorted(offsets, [end for end in spans if end < len(text)])].tolist()))


@cache
def _all_characters() -> tuple[Array, Array, bytes]:
    return _encoded(np.arange(OVERLONG + 1, dtype=np.int32))


def _encoded(codes: Array) -> tuple[Array, Array, bytes]:
    """The code points, which end with `OVERLONG`, where each begins in their UTF-8, and that UTF-8."""
    text = codes[:-1].astype("<u4").tobytes().decode("utf-32-le", "surrogatepass").encode(errors="surrogatepass")
    widths = np.searchsorted([0, 0x80, 0x800, 0x10000], codes, "right").astype(np.int32)
    return codes, widths.cumsum(dtype=np.int32) - widths, text + _OVERLONG_FORM
