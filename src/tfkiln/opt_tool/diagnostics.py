"""Compares the error that a run gave with those that the text's comments announce."""

import re
from dataclasses import dataclass

from tfkiln.errors import Error

_EXPECTATION = re.compile(r"expected-error(-re)?\s*(?:@\s*([+-]\d+|above|below|unknown))?\s*\{\{(.*)\}\}")


@dataclass(frozen=True)
class Expectation:
    """`line` is None where the error may be anywhere."""

    written_at: int
    line: int | None
    pattern: str
    text: str


def expectations(text: str, first_line: int) -> list[Expectation]:
    found = {
        number: match
        for number, line in enumerate(text.split("\n"), first_line)
        if (match := _EXPECTATION.search(line))
    }
    expected = []
    for number, match in found.items():
        is_regex, where, wanted = match.groups()
        line = number
        if where in ("above", "below"):
            while line in found:
                line += 1 if where == "below" else -1
        elif where != "unknown":
            line += int(where or 0)
        parts = re.split(r"\{\{(.*?)\}\}", wanted) if is_regex else [wanted]
        pattern = "".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts))
        expected.append(Expectation(number, None if where == "unknown" else line, pattern, wanted))
    return expected


def complaints(expected: list[Expectation], error: Error | None, filename: str) -> list[str]:
    """What is wrong with having got this error, or none."""
    message = str(error or "")
    lines = {int(line) for line in re.findall(rf"{re.escape(filename)}:(\d+):", message)}
    met = [it for it in expected if error and (it.line is None or not lines or it.line in lines) and _says(message, it)]
    missing = [
        f'{filename}:{it.written_at}: the expected error "{it.text}" was not produced'
        for it in expected
        if it not in met
    ]
    return [*([f"unexpected error: {message}"] if error and not met else []), *missing]


def _says(message: str, expectation: Expectation) -> bool:
    try:
        return re.search(expectation.pattern, message) is not None
    except re.error as error:
        raise Error(f"line {expectation.written_at}: the pattern cannot be read: {error}") from error
