"""Writes the manual of the passes from their docstrings: `python -m tfkiln.tf_opt.manual EXAMPLES_FOLDER`."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from tfkiln.tf_opt import flags, run
from tfkiln.tf_opt.registry import FLAGS, Flag
from tfkiln.tf_opt.settings import SWITCHES

_HEAD = """\
# Passes

<!-- Generated: python -m tfkiln.tf_opt.manual docs/examples/passes > docs/passes.md -->

`tfkiln opt` runs the compiler's passes on MLIR text, under the flags that `tf-opt` has for them.

```sh
tfkiln opt model.mlir -inline -tf-shape-inference -o out.mlir
tfkiln opt -pass-pipeline='builtin.module(func.func(cse),tf-replicate-to-island{legacy-graph-export=false})' < in.mlir
```

In Python it is `tfkiln.opt(text, ["-inline"])`. A pass's options follow `=`, with spaces between them. Every pass runs
on the whole module, however a pipeline nests it. Errors are worded in tfkiln's way, not in upstream's, and the first
one ends its part of the file. [mlir.md](mlir.md) says which syntax is read.

| Option | Effect |
|---|---|
| `-o FILE` | Write to a file and not to standard output. |
| `-pass-pipeline=TEXT` | Name the passes in MLIR's pipeline syntax. |
| `-mlir-elide-elementsattrs-if-larger=N` | Leave out the data of constants with more than N elements. |"""


def manual(examples: Path) -> str:
    """Each "after" is what the pass makes of its example now."""
    lines = [_HEAD, *(f"| `-{name}` | {effect} |" for name, effect in SWITCHES.items())]
    for group in flags.GROUPS:
        lines += ["", f"## {group}"]
        for flag in (flag for flag in FLAGS.values() if flag.group == group):
            lines += _entry(flag, (examples / f"{flag.name}.mlir").read_text(encoding="utf-8"))
    return "\n".join(lines) + "\n"


def _entry(flag: Flag, example: str) -> Iterator[str]:
    yield f"\n### `-{flag.name}`\n"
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
