"""Reads the command line, whose syntax is that of `tf-opt`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tfkiln.errors import Error
from tfkiln.opt_tool.pipeline_flags import STAGES, PipelineFlag, Schedule
from tfkiln.opt_tool.table import flag_named
from tfkiln.rewrite.flags import Flag

SWITCHES = {
    "split-input-file": "Treat each part between `// -----` lines as a file of its own.",
    "verify-diagnostics": "Succeed only if the errors are those that `expected-error` comments announce.",
    "mlir-print-ir-after-all": "Print the module to standard error after each pass.",
    "mlir-print-ir-before-all": "Print the module to standard error before each pass.",
    "verify-each": "Run the verifier after each of the compiler's own passes on `tf.*` ops and on core.",
    "mlir-print-debuginfo": "Print each op's location.",
    "mlir-timing": "Print each pass's time to standard error.",
    "list-passes": "List the passes and their options.",
    "allow-unregistered-dialect": "Accepted and without effect: unknown ops are always carried along.",
    "mlir-disable-threading": "Accepted and without effect.",
    "mlir-print-local-scope": "Accepted and without effect: no aliases are printed.",
}
_ELIDE = "mlir-elide-elementsattrs-if-larger"
_PIPELINE_STEP = re.compile(r'\s*(?:([\w.]+)\s*\(|([\w-]+)\s*(?:\{((?:"[^"]*"|\{[^{}]*\}|[^{}"])*)\})?|(\))|,)\s*')


@dataclass
class Settings:
    steps: list[tuple[Flag, dict[str, Any]]] = field(default_factory=list)
    switches: set[str] = field(default_factory=set)
    elide_above: int | None = None
    schedule: Schedule = field(default_factory=Schedule)

    def add_pass(self, name: str, options: str) -> None:
        if name in STAGES:
            if options:
                raise Error(f"-{name} takes no options. Leave out {options!r}.")
            self.steps += [(flag, {}) for flag in self.schedule.through_stage(name)]
            return
        flag = flag_named(name)
        values = flag.read_options(options)
        if isinstance(flag, PipelineFlag):
            self.steps += [(each, {}) for each in self.schedule.through_pass(flag)]
        elif self.schedule.stage == "native":
            raise Error(f"-{name} does not work on the native back end's ops. Put it before the native passes.")
        else:
            self.steps.append((flag, values))


def read_flags(flags: Iterable[str]) -> Settings:
    settings, words = Settings(), iter(flags)
    for word in words:
        name, equals, value = word.lstrip("-").partition("=")
        if name in SWITCHES:
            if value.lower() not in ("false", "0"):
                settings.switches.add(name)
        elif name in ("pass-pipeline", "p"):
            for step, options in _pipeline(value if equals else next(words, "")):
                settings.add_pass(step, options)
        elif name == _ELIDE:
            if not value.isdecimal():
                raise Error(f"-{_ELIDE} takes a number of elements, as in -{_ELIDE}=16.")
            settings.elide_above = int(value)
        else:
            settings.add_pass(name, value)
    return settings


def _pipeline(text: str) -> Iterator[tuple[str, str]]:
    """The passes and their options in `builtin.module(func.func(cse), inline{option=1})`. Nesting is ignored."""
    position = depth = 0
    while position < len(text) and depth >= 0 and (step := _PIPELINE_STEP.match(text, position)):
        anchor, name, options, closing = step.groups()
        position = step.end()
        if anchor:
            depth += 1
        elif closing:
            depth -= 1
        elif name:
            yield name, options or ""
    if position < len(text) or depth:
        raise Error(
            f"the pass pipeline cannot be read at character {position + 1}. "
            "Write it like this: builtin.module(func.func(cse),inline)"
        )
