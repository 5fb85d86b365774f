"""What tfkiln raises. Bad input is an `Error`; a failed `assert` is a bug in the compiler."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

BLOCKERS_SHOWN = 6


class Error(Exception):
    """A refusal: its message gives the cause and a remedy."""

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickling skips `__init__`, whose parameters differ by subclass, so any error can leave a worker."""
        return _restored, (type(self), self.args), self.__dict__


def _restored(kind: type[Error], args: tuple[object, ...]) -> Error:
    return kind.__new__(kind, *args)


class InvalidError(Error):
    """The model or its input breaks an op's rules, so TensorFlow would raise too."""


class UnsupportedError(Error):
    """Valid TensorFlow that a stage or a target cannot take."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause
        self.remedy = remedy


@dataclass(frozen=True)
class Blocker:
    """One thing that keeps a model from compiling."""

    layer: str
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"  {self.layer}: {self.cause}" + (f"\n    {self.remedy}" if self.remedy else "")


class BlockedError(Error):
    """Every blocker at once. `goal` completes "... keep this model from", as in "becoming a C library"."""

    def __init__(self, goal: str, blockers: Iterable[Blocker], *hints: str) -> None:
        self.goal = goal
        self.blockers = list(dict.fromkeys(blockers))
        count = "1 thing keeps" if len(self.blockers) == 1 else f"{len(self.blockers)} things keep"
        super().__init__("\n".join([f"{count} this model from {goal}", *map(str, _grouped(self.blockers)), *hints]))


def _grouped(blockers: list[Blocker]) -> list[Blocker]:
    """A long list names each cause once, at its first layer."""
    if len(blockers) <= BLOCKERS_SHOWN:
        return blockers
    layers: dict[tuple[str, str], list[str]] = {}
    for blocker in blockers:
        layers.setdefault((blocker.cause, blocker.remedy), []).append(blocker.layer)
    return [Blocker(f"{first} and {len(rest)} more" if rest else first, *why) for why, (first, *rest) in layers.items()]


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, with its leading space; empty when nothing is close."""
    close = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(what: str, name: str, choices: Sequence[str]) -> None:
    if name not in choices:
        raise Error(f"there is no {what} {name!r}.{did_you_mean(name, choices)} Choose from {', '.join(choices)}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise Error(f"this needs the package {error.name}. Install it with: pip install 'tfkiln[{extra}]'") from error


def printable(text: str) -> str:
    """Names come from the model, so control characters are shown, not sent to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
