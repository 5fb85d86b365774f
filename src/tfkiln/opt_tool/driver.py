"""Runs the passes that the flags name on each part of a text."""

import io
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tfkiln import tf_opt
from tfkiln.backends.mlir.writer import embed_assets
from tfkiln.errors import Error
from tfkiln.ir import Module
from tfkiln.ir.text import parse_module, write_module
from tfkiln.ir.text.literals import NESTED
from tfkiln.ir.verifier import verify
from tfkiln.opt_tool import diagnostics
from tfkiln.opt_tool.native_passes import describe
from tfkiln.opt_tool.pipeline_flags import STAGES, PipelineFlag
from tfkiln.opt_tool.settings import Settings, read_flags
from tfkiln.opt_tool.table import flags_in
from tfkiln.tf.mlir_text import decode_attributes, encode_attributes, tensorflow_style
from tfkiln.tf.validation import check_structure

_SEPARATOR = re.compile(r"^[ \t]*// -----[ \t\r]*$", re.MULTILINE)


def run(text: str, flags: Iterable[str] | str = (), filename: str = "<stdin>") -> str:
    settings = read_flags([flags] if isinstance(flags, str) else flags)
    if "list-passes" in settings.switches:
        return list_passes()
    session, outputs, problems = _Session(settings), [], []
    for part, first_line in _parts(text.removeprefix("\ufeff"), "split-input-file" in settings.switches):
        error = None
        try:
            outputs.append(session.transform(parse_module(part, filename, first_line)))
        except Error as raised:
            if "verify-diagnostics" not in settings.switches:
                raise
            error = raised
        if "verify-diagnostics" in settings.switches:
            problems += diagnostics.complaints(diagnostics.expectations(part, first_line), error, filename)
    if "mlir-timing" in settings.switches:
        sys.stderr.write(session.timing())
    if problems:
        raise Error("\n".join(problems))
    return "\n// -----\n".join(outputs)


def list_passes() -> str:
    lines = []
    for group in (*STAGES, *tf_opt.GROUPS):
        lines.append(f"The compiler's stage -{group}:" if group in STAGES else f"As in tf-opt ({group.lower()}):")
        for flag in flags_in(group):
            lines += [f"  -{flag.name}", f"      {flag.manual.splitlines()[0]}"]
            if flag.defaults:
                lines.append(f"      options: {', '.join(flag.defaults)}")
    return "\n".join(lines) + "\n"


def _parts(text: str, split: bool) -> Iterator[tuple[str, int]]:
    """Each part, with the number of its first line."""
    line = 1
    for part in _SEPARATOR.split(text) if split else [text]:
        yield part, line
        line += part.count("\n")


def _with_nested(module: Module) -> list[Module]:
    modules = [module]
    for outer in modules:
        modules += outer.attrs.get(NESTED, ())
    return modules


class _Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.seconds: dict[str, float] = defaultdict(float)

    def transform(self, module: Module) -> str:
        modules, steps = _with_nested(module), self.settings.steps
        if not steps:
            return self._text(module)
        for each in modules:
            decode_attributes(each)
            check_structure(each)
        for index, (flag, options) in enumerate(steps):
            self._dump(module, "before", flag.name)
            start = time.perf_counter()
            targets = [module] if isinstance(flag, PipelineFlag) else modules
            texts = [text for each in targets if (text := flag.transform(each, **options))]
            self.seconds[flag.name] += time.perf_counter() - start
            if texts and index < len(steps) - 1:
                raise Error(f"-{flag.name} gives text that no later pass reads. Put it last.")
            if texts:
                return "".join(texts)
            self._dump(module, "after", flag.name)
            if "verify-each" in self.settings.switches and isinstance(flag, PipelineFlag) and flag.group != "native":
                verify(module)
        for each in modules:
            encode_attributes(each)
        if self.settings.schedule.stage and module.assets:
            embed_assets(module)  # Importing took their contents out of the text.
        return self._text(module)

    def _text(self, module: Module) -> str:
        text = io.StringIO()
        style = tensorflow_style("mlir-print-debuginfo" in self.settings.switches, self.settings.elide_above)
        write_module(module, text.write, replace(style, describe=describe))
        return text.getvalue()

    def _dump(self, module: Module, when: str, name: str) -> None:
        if f"mlir-print-ir-{when}-all" in self.settings.switches:
            sys.stderr.write(f"// -----// IR Dump {when.title()} {name} //----- //\n{self._text(module)}\n")

    def timing(self) -> str:
        total = sum(self.seconds.values())
        rows = [*self.seconds.items(), ("Total", total)]
        lines = [f"{seconds:9.4f} ({seconds / total if total else 1:6.1%})  {name}" for name, seconds in rows]
        return "\n".join(["  ----Wall Time----  ----Name----", *lines, ""])
