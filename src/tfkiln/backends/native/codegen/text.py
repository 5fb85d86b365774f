"""Lines of C, and the only ways in which text from a model may enter them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class Lines:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def add(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    @contextmanager
    def block(self, head: str = "") -> Iterator[None]:
        self.add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.add("}")

    def __str__(self) -> str:
        return "".join(line + "\n" for line in self._lines)


def string_literal(text: str | bytes) -> str:
    """`?` is escaped too, because two of them start a trigraph."""
    plain = re.compile(rb'[^ -~]|["\\?]')
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return '"' + plain.sub(lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


def comment(text: str) -> str:
    return "/* " + re.sub(r"[^\w ,.:/()\[\]=+-]", "_", text, flags=re.ASCII) + " */"
