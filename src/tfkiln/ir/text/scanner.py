"""A position in MLIR text, and the tokens that can be read there."""

import bisect
import re
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from tfkiln.errors import Error

T = TypeVar("T")

NAME = re.compile(r"[A-Za-z_][\w$.]*")
STRING = re.compile(r'"([^"\\\n]*(?:\\.[^"\\\n]*)*)"')
INTEGER = re.compile(r"-?\d+")
_SPACE = re.compile(r"(?:\s+|//[^\n]*)*")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_BRACKET = re.compile(rf"{STRING.pattern}|->|[<>()\[\]{{}}]")
_SHOWN_AROUND_CARET = 70


class ParseError(Error):
    """Text that is not MLIR. `line` counts from 1."""

    def __init__(self, message: str, cause: str, line: int) -> None:
        super().__init__(message)
        self.cause = cause
        self.line = line


class Scanner:
    """Its position is always at the start of a token."""

    def __init__(self, text: str, filename: str, first_line: int = 1) -> None:
        self.text = text
        self.filename = filename
        self.first_line = first_line
        self.move_to(0)

    def move_to(self, position: int) -> None:
        space = _SPACE.match(self.text, position)
        self.end_of_last = position
        self.position = space.end() if space else position

    @property
    def at_end(self) -> bool:
        return self.position >= len(self.text)

    def sees(self, *tokens: str) -> bool:
        return self.text.startswith(tokens, self.position)

    def accept(self, token: str) -> bool:
        if not self.text.startswith(token, self.position):
            return False
        self.move_to(self.position + len(token))
        return True

    def accept_word(self, word: str) -> bool:
        found = NAME.match(self.text, self.position)
        return found is not None and found[0] == word and self.accept(word)

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected '{token}'")

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.move_to(found.end())
        return found

    def require(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        found = self.match(pattern)
        if not found:
            raise self.error(f"expected {what}")
        return found

    def integer(self) -> int:
        return int(self.require(INTEGER, "an integer")[0])

    def string(self) -> str:
        body = self.require(STRING, "a string that ends on this line")[1]
        if "\\" not in body:
            return body
        return _ESCAPE.sub(_unescape, body.encode("utf-8", "surrogateescape")).decode("utf-8", "surrogateescape")

    def name(self) -> str:
        return self.string() if self.sees('"') else self.require(NAME, "a name")[0]

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """Items with commas between them, perhaps none, in a pair of brackets such as "()"."""
        self.expect(brackets[0])
        items = [] if self.sees(brackets[1]) else self.separated(item)
        self.expect(brackets[1])
        return items

    def skip_bracketed(self) -> None:
        depth = 0
        for token in _BRACKET.finditer(self.text, self.position):
            if token[0] in ("<", "(", "[", "{"):
                depth += 1
            elif token[0] in (">", ")", "]", "}"):
                depth -= 1
            if depth == 0:
                self.move_to(token.end())
                return
        raise self.error("this bracket is never closed")

    def since(self, start: int) -> str:
        return self.text[start : self.end_of_last]

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(newline.end() for newline in re.finditer("\n", self.text))]

    def line_and_column(self, position: int) -> tuple[int, int]:
        index = bisect.bisect_right(self._line_starts, position) - 1
        return index + self.first_line, position - self._line_starts[index] + 1

    def error(self, cause: str, position: int | None = None) -> ParseError:
        if position is None:
            position = self.end_of_last if self.at_end else self.position
        line, column = self.line_and_column(position)
        before = self.text[position - min(column - 1, _SHOWN_AROUND_CARET) : position].replace("\t", " ")
        after = self.text[position : position + _SHOWN_AROUND_CARET].partition("\n")[0].rstrip()
        excerpt = f"{before}{after}\n{' ' * len(before)}^"
        return ParseError(f"{self.filename}:{line}:{column}: {cause}\n{excerpt}", cause, line)


def _unescape(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    return bytes.fromhex(code.decode()) if len(code) == 2 else {b"n": b"\n", b"t": b"\t"}.get(code, code)
