"""Prints docs/core.md from the table of core ops."""

import importlib
import inspect
import pkgutil

import numpy as np

from tfkiln import core
from tfkiln.core.definitions import DEFINITIONS, Definition

HEAD = """# Core ops

Every model is lowered to these ops, and every target starts from them. `scripts/generate_core_table.py` writes this
page. An op's parameters are its operands, in order, and then its attributes, which are in `op.attrs`. The file that
defines an op holds its type rule, and its meaning as NumPy code or as an expansion.

Three more ops give a function its structure:

- The operands of `while` are the first loop-carried values. Its first region takes those values and yields a
  condition, and its second takes them and yields the next ones.
- The operand of `if` is a condition, and each of its two regions yields the results.
- `yield` ends a region, as `func.return` ends a function.
"""
SECTIONS = {
    "Primitives": "A target implements each of these, or reports it as a blocker.",
    "Composites": "`legalise` expands those for which a target has no kernel.",
}
IN_WORDS = {
    "check": "holds, *shown, message",
    "require": "left, relation, right, message, shown",
    "max_pool": "x, window, strides, padding",
    "dynamic_update_slice": "x, update, *starts, axes",
}
"""The parameters of the ops whose rules do not name them."""


def row(definition: Definition) -> str:
    rule = definition.expand or definition.evaluate or definition.infer
    if isinstance(rule, np.ufunc):
        names = ["x", "y"][: rule.nin]
    elif rule.__module__.startswith("tfkiln"):
        names = [str(each).partition(":")[0].partition("=")[0] for each in inspect.signature(rule).parameters.values()]
        names = names[1:] if definition.expand else names
    else:
        names = ["condition", "x", "y"] if rule is np.where else ["x"]
    traits = {
        "elementwise": definition.elementwise,
        "binds a size": definition.data_dependent,
        "has an effect": not definition.pure,
    }
    notes = ", ".join(trait for trait, has_it in traits.items() if has_it)
    home = next(
        each.__module__ for each in (rule, definition.infer) if getattr(each, "__module__", "").startswith("tfkiln")
    )
    parameters, file = IN_WORDS.get(definition.kind, ", ".join(names)), home.removeprefix("tfkiln.").replace(".", "/")
    return f"| `{definition.kind}` | `{parameters}` | {notes} | `{file}.py` |"


def page() -> str:
    for module in pkgutil.walk_packages(core.__path__, "tfkiln.core."):
        importlib.import_module(module.name)
    lines = [HEAD]
    for title, sentence in SECTIONS.items():
        members = [each for each in DEFINITIONS.values() if bool(each.expand) == (title == "Composites")]
        lines += [f"## {title}", "", sentence, "", "| Op | Parameters | Notes | Defined in |", "|---|---|---|---|"]
        lines += [*sorted(map(row, members)), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
