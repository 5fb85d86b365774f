"""Writes the manual of the passes from their docstrings: `python -m tfkiln.opt_tool.manual EXAMPLES_FOLDER`."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from tfkiln import tf_opt
from tfkiln.opt_tool import run
from tfkiln.opt_tool.pipeline_flags import STAGES
from tfkiln.opt_tool.settings import SWITCHES
from tfkiln.opt_tool.table import flags_in
from tfkiln.rewrite.flags import Flag

_HEAD = """\
# Passes

<!-- Generated: python -m tfkiln.opt_tool.manual docs/examples/passes > docs/passes.md -->

`tfkiln opt` runs passes on MLIR text. It has two sets of flags:

- [The compiler's passes](#the-compilers-passes) are the ones that `tfkiln run` and `tfkiln convert` use. Run them one
  at a time to see what the compiler does to a model.
- [The flags of `tf-opt`](#the-flags-of-tf-opt) imitate the TensorFlow passes of the same names, for people who have
  MLIR of their own. Compiling a model never goes through them.

```sh
tfkiln convert saved_model -o model.mlir --stage tf
tfkiln opt model.mlir -optimise -mlir-print-ir-after-all -mlir-elide-elementsattrs-if-larger=16
tfkiln opt model.mlir -inline -tf-shape-inference -o out.mlir
tfkiln opt -pass-pipeline='builtin.module(func.func(cse),tf-replicate-to-island{legacy-graph-export=false})' < in.mlir
```

In Python it is `tfkiln.opt(text, ["-inline"])`. A pass's options follow `=`, with spaces between them. Every pass runs
on the whole module, however a pipeline nests it. Errors are worded in tfkiln's way, not in upstream's, and the first
one ends its part of the file. [mlir.md](mlir.md) says which syntax is read, and [adding-a-pass.md](adding-a-pass.md)
how to write a pass.

| Option | Effect |
|---|---|
| `-o FILE` | Write to a file and not to standard output. |
| `-pass-pipeline=TEXT` | Name the passes in MLIR's pipeline syntax. |
| `-mlir-elide-elementsattrs-if-larger=N` | Leave out the data of constants with more than N elements. |"""

_OWN_PASSES = """
## The compiler's passes

The tables list them in the order in which they first run. A stage's flag, such as `-optimise`, runs the pipeline to the
end of that stage. A pass's flag runs it to that pass, since a pass relies on those before it. The optimisations are the
exception: once the module is core, each runs alone, and they may be given in any order.

Up to the end of `-optimise`, the output is a model that `tfkiln opt` and `tfkiln.load` read again. The native passes
print loop nests and kernel calls as comments, so their output is only for reading. They plan for no processor in
particular, as they do for a C library.

Some steps of the compiler have no flag. Quantising and memory budgets need more than the text, and `tfkiln convert
--to mlir` shows their result. The passes that a single target adds before lowering are left out too, so a table of
strings stays on the host here. The TFLite and XLA back ends each run as a whole, under `-tfl-legalize-tf` and
`-xla-legalize-tf`."""

_IMITATIONS = """
## The flags of tf-opt

Each aims at the effect of the upstream pass, not at its exact text. Some are one of the compiler's passes, adapted to
text that must keep its functions. The code of the others is in `tfkiln/tf_opt/passes`, and only these flags use it."""


def manual(examples: Path) -> str:
    """Each "after" is what the pass makes of its example now."""
    lines = [_HEAD, *(f"| `-{name}` | {effect} |" for name, effect in SWITCHES.items()), _OWN_PASSES]
    for stage, summary in STAGES.items():
        lines += ["", f"### `-{stage}`", "", summary, "", "| Flag | What it does |", "|---|---|"]
        lines += [f"| `-{flag.name}` | {flag.manual.splitlines()[0]} |" for flag in flags_in(stage)]
    lines.append(_IMITATIONS)
    for group in tf_opt.GROUPS:
        lines += ["", f"### {group}"]
        for flag in flags_in(group):
            lines += _entry(flag, (examples / f"{flag.name}.mlir").read_text(encoding="utf-8"))
    return "\n".join(lines) + "\n"


def _entry(flag: Flag, example: str) -> Iterator[str]:
    yield f"\n#### `-{flag.name}`\n"
    yield flag.manual.replace("Differs:", "**Unlike upstream:**")
    if flag.defaults:
        options = (f"`{name}={_spelled(default)}`" for name, default in flag.defaults.items())
        yield f"\nOptions, with their defaults: {', '.join(options)}."
    yield "\n<details><summary>Before and after</summary>\n"
    for passes in ([], [f"-{flag.name}"]):
        yield f"```mlir\n{_without_module(run(example, passes))}```\n"
    yield "</details>"


def _spelled(default: object) -> str:
    return ",".join(default) if isinstance(default, tuple) else str(default).lower()


def _without_module(text: str) -> str:
    is_bare = text.startswith("module {\n")
    return textwrap.dedent(text.removeprefix("module {\n").removesuffix("}\n")) if is_bare else text


if __name__ == "__main__":
    sys.stdout.write(manual(Path(sys.argv[1])))
