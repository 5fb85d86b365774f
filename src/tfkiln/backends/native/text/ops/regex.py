"""Regular expressions. One that `patterns` cannot read, or whose automaton is too large, is left to RE2 on the host."""

import re

import numpy as np

from tfkiln.backends.native.text.automata import Automaton, automaton_of
from tfkiln.backends.native.text.calls import Literal, Out, TextBuilder, encoded, literal, needs, single, text_kernel
from tfkiln.backends.native.text.ops.unicode import code_ranges
from tfkiln.backends.native.text.patterns import Characters, parse_pattern, whole_string
from tfkiln.core import Tensor
from tfkiln.ir.dtypes import BOOL, STRING, U16
from tfkiln.tf.host_ops.regular_expressions import compiled_pattern

_REWRITE = re.compile(rb"(?:[^\\]|\\[0-9\\])*")
_ESCAPE = re.compile(rb"\\(.)")


def _as_argument(b: TextBuilder, tables: Automaton) -> Literal:
    classes = code_ranges(b, tables.range_starts, tables.range_classes)
    arrays = tables.earlier, tables.starts, tables.viable, tables.first_edges, tables.edges
    earlier, starts, viable, *edges = (b.emit("constant", value=array) for array in arrays)
    return literal("kiln_regex", classes, earlier.shape[1], earlier, starts, viable.shape[1], viable, *edges)


def _work_space(b: TextBuilder, x: Tensor) -> tuple[Tensor, Out]:
    rows = b.count("kiln_place_states", x)
    return rows.splits, Out(U16, (rows.total,))


def _constant(b: TextBuilder, x: Tensor) -> bytes:
    string: bytes = np.array(b.static(single(x)), object).item()
    return string


@text_kernel("tf.StaticRegexFullMatch")
def full_match_static(b: TextBuilder, x: Tensor, *, pattern: str | bytes) -> Tensor:
    regex = _as_argument(b, automaton_of(whole_string(parse_pattern(encoded(pattern)))))
    return b.call("kiln_match", x.size, x, regex, *_work_space(b, x), Out(BOOL, x.shape))[-1]


@text_kernel("tf.RegexFullMatch")
def full_match(b: TextBuilder, x: Tensor, pattern: Tensor) -> Tensor:
    return full_match_static(b, x, pattern=_constant(b, pattern))


@text_kernel("tf.StaticRegexReplace")
def replace_static(
    b: TextBuilder, x: Tensor, *, pattern: str | bytes, rewrite: str | bytes, replace_global: bool
) -> Tensor:
    pattern, rewrite = encoded(pattern), encoded(rewrite)
    tree = parse_pattern(pattern)
    needs(_REWRITE.fullmatch(rewrite))
    if any(int(group) > compiled_pattern(pattern).groups for group in _ESCAPE.findall(rewrite) if group.isdigit()):
        return x  # As RE2 does.
    if isinstance(tree, Characters) and tree.is_ascii and replace_global and len(rewrite) <= 1:
        return b.each("kiln_replace_bytes", x, b.constant(tree.contains(np.arange(256))), rewrite)
    regex, y = _as_argument(b, automaton_of(tree)), Out(STRING, x.shape)
    return b.call("kiln_replace", x.size, x, regex, rewrite, replace_global, *_work_space(b, x), y)[-1]


@text_kernel("tf.RegexReplace")
def replace(b: TextBuilder, x: Tensor, pattern: Tensor, rewrite: Tensor, *, replace_global: bool) -> Tensor:
    pair = {"pattern": _constant(b, pattern), "rewrite": _constant(b, rewrite)}
    return replace_static(b, x, **pair, replace_global=replace_global)
