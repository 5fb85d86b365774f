"""Cutting text into words, and trimming rows of tokens to a length."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import OPEN, Array
from tfkiln.tf.host_ops.arrays import joined, left_aligned, objects, splits_of
from tfkiln.tf.host_ops.registry import host_op, shared
from tfkiln.tf.host_ops.regular_expressions import compiled_pattern
from tfkiln.tf.host_ops.tokenisers.normalising import decoded, encoded

_LOOKS_BACK = re.compile(rb"(?<!\[)\^|\\[AbB]")


def spans_in(data: bytes, token: re.Pattern[str]) -> list[tuple[int, int]]:
    """The bytes at which each match begins and ends."""
    text = decoded(data)
    spans = [found.span() for found in token.finditer(text)]
    if len(text) == len(data):
        return spans
    starts = np.cumsum([0, *(len(encoded(character)) for character in text)]).tolist()
    return [(starts[begin], starts[end]) for begin, end in spans]


def _tokens(x: Array, rows: Sequence[Sequence[tuple[int, int]]]) -> tuple[Array, Array, Array]:
    """The tokens, where each begins, and where each ends."""
    tokens = objects(data[begin:end] for data, row in zip(x.flat, rows, strict=True) for begin, end in row)
    begins, ends = joined(rows, (np.int64, 2)).reshape(-1, 2).T
    return tokens, begins, ends


def _delimiters(data: bytes, pattern: bytes) -> Iterator[tuple[int, int]]:
    """TensorFlow searches what is left after each match as if it were a string of its own."""
    expression = compiled_pattern(pattern)
    if not _LOOKS_BACK.search(pattern):
        yield from (found.span(1) for found in expression.finditer(data))
        return
    at = 0
    while found := expression.search(data[at:]):
        yield at + found.start(1), (at := at + found.end())


@host_op("RegexSplitWithOffsets", shapes=lambda x, *_: [(shared(),)] * 3 + [(x.size + 1,)])
def split_at_pattern(x: Array, pattern: Array, kept_pattern: Array) -> tuple[Array, ...]:
    is_kept = lru_cache(maxsize=None)(compiled_pattern(kept_pattern.item()).fullmatch)

    def spans(data: bytes) -> Iterator[tuple[int, int]]:
        done = 0
        for begin, end in _delimiters(data, pattern.item()):
            if begin == end:
                raise InvalidError("the pattern to split at matches the empty string")
            if begin > done:
                yield done, begin
            if is_kept(data[begin:end]):
                yield begin, end
            done = end
        if done < len(data):
            yield done, len(data)

    rows = [list(spans(data)) for data in x.flat]
    return *_tokens(x, rows), splits_of(rows)


@lru_cache(maxsize=4)
def _word_between(spaces: bytes) -> re.Pattern[str]:
    """A word and the space after it. `spaces` has a bit for each code point."""
    codes = np.flatnonzero(np.unpackbits(np.frombuffer(spaces, np.uint8), bitorder="little"))
    listed = re.escape("".join(map(chr, codes)) + " ")
    return re.compile(f"[^{listed}]+[{listed}]")


@host_op(
    "TFText>WhitespaceTokenizeWithOffsetsV2", shapes=lambda x, _: [(shared(),), (x.size + 1,), (shared(),), (shared(),)]
)
def split_at_spaces(x: Array, spaces: Array) -> tuple[Array, ...]:
    """As in TensorFlow, a word keeps all but the last byte of a space that takes several."""
    word = _word_between(spaces.item())
    rows = [[(begin, end - 1) for begin, end in spans_in(data + b" ", word)] for data in x.flat]
    tokens, begins, ends = _tokens(x, rows)
    return tokens, splits_of(rows), begins, ends


def _trimmed_shapes(_: Tensor, values: Sequence[Tensor], splits: Sequence[Tensor]) -> list[Any]:
    return [*[(OPEN,)] * len(values), *(each.shape for each in splits)]


@host_op("TFText>RoundRobinTrim", shapes=_trimmed_shapes)
def trim_in_turn(budget: Array, values: Sequence[Array], splits: Sequence[Array]) -> list[Array]:
    """In each row, the segments take one token each in turn until the budget is spent."""
    lengths, most = np.stack([np.diff(each) for each in splits], 1), max(int(budget.item()), 0)
    rounds = np.zeros((len(lengths), 1), np.int64)
    for bit in reversed(range(most.bit_length())):  # The most whole rounds that fit, by bisection.
        fits = np.minimum(lengths, rounds + (1 << bit)).sum(1, keepdims=True) <= most
        rounds += fits << bit
    kept, wants_more = np.minimum(lengths, rounds), lengths > rounds
    kept += wants_more & (wants_more.cumsum(1) <= most - kept.sum(1, keepdims=True))
    places = [left_aligned(counts.tolist()) for counts in kept.T]
    trimmed = [x[starts[at[:, 0]] + at[:, 1]] for x, starts, at in zip(values, splits, places, strict=True)]
    return [*trimmed, *(np.concatenate([[0], counts.cumsum()]) for counts in kept.T)]
