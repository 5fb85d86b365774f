"""The C that ships with tfkiln, and which parts of it a model needs."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

FOLDERS = [Path(__file__).parent / name for name in ("kernels", "support", "text/kernels")]


@cache
def shipped_files() -> dict[str, str]:
    """Read once, so that a process builds from one version of them even if tfkiln is upgraded under it."""
    return {path.name: path.read_text() for folder in FOLDERS for path in sorted(folder.glob("*.[ch]"))}


def included_files(names: Iterable[str]) -> dict[str, str]:
    """The text of these files, and of all the shipped files that they include."""
    found: dict[str, str] = {}
    pending = list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = shipped_files()[name]
            pending += includes_in(found[name])
    return dict(sorted(found.items()))


def includes_in(text: str) -> list[str]:
    return re.findall(r'^#include "([\w.]+)"', text, re.MULTILINE)


def unused_forms(names: Iterable[str], generated: str) -> list[str]:
    """Macros that switch off what these files guard with `KILN_USES` (common.h) and the generated C never mentions."""
    guarded = {form for text in included_files(names).values() for form in _guarded_forms(text)}
    return [f"KILN_UNUSED_{form}" for form in sorted(guarded) if not re.search(rf"{form}\b", generated)]


@cache
def _guarded_forms(text: str) -> list[str]:
    return re.findall(r"(?<!#define )KILN_USES\((\w+)\)", text)
