"""WordPiece: each word is cut into the longest pieces that the vocabulary has, from its start onwards."""

import re
import unicodedata
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Op
from tfkiln.tf.host_ops.arrays import objects, rows_of, splits_of
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import host_op, shared
from tfkiln.tf.host_ops.tokenisers.models import Fields, read_once
from tfkiln.tf.host_ops.tokenisers.splitting import spans_in

_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,3}|.", re.DOTALL)
_SPACES = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_SET_APART = (
    r"!-/:-@\[-`{-~"
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f"
)
"""Besides punctuation, BERT makes a word of each ASCII symbol and each Chinese character."""
_TRIE, _SUFFIX_ROOT, _MOST_BYTES, _SUFFIX_MARK, _UNKNOWN, _UNKNOWN_ID, _PIECES_OF_MARK = 0, 3, 4, 5, 6, 7, 8
_SPLITS_WORDS, _CAN_JOIN, _PIECES, _ARE_SUFFIXES = 10, 11, 12, 13
_WORDS_REMEMBERED = 1 << 15


class Piece(NamedTuple):
    text: bytes
    begin: int
    end: int


@dataclass(frozen=True)
class Wordpiece:
    """Each piece but the first has `suffix_mark` before it. Without an `unknown`, text stands for itself."""

    vocabulary: Container[bytes]
    suffix_mark: bytes
    unknown: bytes | None
    most_bytes: int
    most_characters: int = 0
    splits_unknown_characters: bool = False

    def pieces(self, word: bytes) -> list[Piece]:
        whole = [Piece(word if self.unknown is None else self.unknown, 0, len(word))]
        if len(word) > self.most_bytes:
            return whole
        bounds = range(len(word) + 1) if word.isascii() else [0, *(found.end() for found in _CHARACTER.finditer(word))]
        pieces, first = list[Piece](), 0
        while first < len(bounds) - 1:
            mark, begin = self.suffix_mark if first else b"", bounds[first]
            furthest = min(first + (self.most_characters or len(bounds)), len(bounds) - 1)
            ends = range(furthest, first, -1)
            last = next((at for at in ends if mark + word[begin : bounds[at]] in self.vocabulary), None)
            if last is None and not self.splits_unknown_characters:
                return whole
            first = last or first + 1
            text = word[begin : bounds[first]] if last or self.unknown is None else self.unknown
            pieces.append(Piece(mark + text, begin, bounds[first]))
        return pieces


def _columns(rows: Sequence[Sequence[Piece]]) -> tuple[Array, Sequence[int], Sequence[int]]:
    pieces = [piece for row in rows for piece in row]
    texts, begins, ends = zip(*pieces, strict=True) if pieces else ((), (), ())
    return objects(texts), begins, ends


def _piece_shapes(words: Tensor, _: Tensor, *, output_row_partition_type: bytes) -> list[Any]:
    return [(shared(),), (words.size + (output_row_partition_type == b"row_splits"),), (shared(),), (shared(),)]


@host_op("WordpieceTokenizeWithOffsets", shapes=_piece_shapes)
def tokenise(
    words: Array,
    table: Array,
    *,
    suffix_indicator: bytes,
    max_bytes_per_word: int,
    max_chars_per_token: int,
    use_unknown_token: bool,
    unknown_token: bytes,
    split_unknown_characters: bool,
    output_row_partition_type: bytes,
) -> tuple[Any, ...]:
    unknown, limits = unknown_token if use_unknown_token else None, (max_bytes_per_word, max(max_chars_per_token, 0))
    cutter = Wordpiece(table.item(), suffix_indicator, unknown, *limits, split_unknown_characters)

    @cache
    def pieces(word: bytes) -> list[Piece]:
        if len(word) > max_bytes_per_word and unknown is not None:  # TensorFlow gives the unknown token's own length.
            return [Piece(unknown, 0, len(unknown))]
        return cutter.pieces(word)

    rows = list(map(pieces, words.flat))
    texts, begins, ends = _columns(rows)
    return texts, splits_of(rows) if output_row_partition_type == b"row_splits" else list(map(len, rows)), begins, ends


@cache
def _bert_word() -> re.Pattern[str]:
    characters = map(chr, range(0x80, 0x20000))
    apart = _SET_APART + "".join(each for each in characters if unicodedata.category(each).startswith("P"))
    return re.compile(f"[{apart}]|[^{apart}{_SPACES}]+")


class _FastModel:
    """The fast tokeniser's trie is an index of the same vocabulary, and gives the same pieces."""

    def __init__(self, model: Fields) -> None:
        unknown, unknown_id = model.string(_UNKNOWN), model.integer(_UNKNOWN_ID)
        mark, pieces_of_mark = model.string(_SUFFIX_MARK), model.vector(_PIECES_OF_MARK, np.int32).tolist()
        values = model.trie(_TRIE, (model.integer(_SUFFIX_ROOT), mark))
        if len(pieces_of_mark) == 1:  # The mark may be a piece itself.
            values[mark] = pieces_of_mark[0]
        # A value has its piece's id between eight bits of length and a flag. Punctuation that is not in the vocabulary
        # is in the trie all the same, with the unknown token's id.
        ids = {piece: value >> 8 & (1 << 22) - 1 for piece, value in values.items()}
        vocabulary = {piece for piece, id in ids.items() if id != unknown_id or piece == unknown}
        self.ids, self.splits_words = ids | {unknown: unknown_id}, model.flag(_SPLITS_WORDS)
        cutter = Wordpiece(vocabulary, mark, unknown, model.integer(_MOST_BYTES))
        self._remembered = lru_cache(_WORDS_REMEMBERED)(cutter.pieces)
        self._cutter = cutter

    def pieces(self, data: bytes) -> list[Piece]:
        spans = spans_in(data, _bert_word()) if self.splits_words else [(0, len(data))]
        return [
            Piece(text, start + begin, start + end)
            for start, stop in spans
            for text, begin, end in self._word_pieces(data[start:stop])
        ]

    def _word_pieces(self, word: bytes) -> list[Piece]:
        return (self._remembered if len(word) <= self._cutter.most_bytes else self._cutter.pieces)(word)


def _fast_shapes(x: Tensor, _: Tensor) -> list[Any]:
    return [(shared(),), (shared(),), (x.size + 1,), (shared(),), (shared(),)]


@host_op("FastWordpieceTokenizeWithOffsets", shapes=_fast_shapes)
def tokenise_fast(x: Array, model: Array, *, op: Op, host: Environment) -> tuple[Any, ...]:
    tokeniser = read_once(_FastModel, model, op, host)
    rows = list(map(tokeniser.pieces, x.flat))
    texts, begins, ends = _columns(rows)
    return texts, list(map(tokeniser.ids.__getitem__, texts)), splits_of(rows), begins, ends


def _spellings(model: Fields) -> list[tuple[bytes, bytes]]:
    """How each piece is written at the start of a row, and after another piece."""
    if not model.flag(_CAN_JOIN):
        raise InvalidError("this tokeniser cannot join pieces. Build it with support_detokenization=True")
    pieces, mark = zip(model.strings(_PIECES), model.vector(_ARE_SUFFIXES), strict=True), model.string(_SUFFIX_MARK)
    return [(mark + piece, piece) if is_suffix else (piece, b" " + piece) for piece, is_suffix in pieces]


@host_op("TFText>FastWordpieceDetokenize", shapes=lambda _, splits, __: (splits.size - 1,))
def join_pieces(ids: Array, splits: Array, model: Array, *, op: Op, host: Environment) -> Array:
    spellings = read_once(_spellings, model, op, host)
    if np.any((ids < 0) | (ids >= len(spellings))):
        raise InvalidError(f"an id is not among the vocabulary's {len(spellings)}")
    rows = rows_of(ids.tolist(), splits)
    return objects(b"".join(spellings[id][min(place, 1)] for place, id in enumerate(row)) for row in rows)
