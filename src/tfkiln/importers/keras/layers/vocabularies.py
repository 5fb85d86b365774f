"""Layers with a vocabulary: lookups, and the vectorisation of text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, defines
from tfkiln.importers.keras.graph import Tensor, as_array, op, op_results
from tfkiln.importers.keras.layers.categorical import Encoding, Salt, encoded, hashed
from tfkiln.ir import Array, DType
from tfkiln.ir.dtypes import F32, I64, STRING

Mode: TypeAlias = Encoding | Literal["tf_idf", "tf-idf"]
Tokens: TypeAlias = Sequence[str] | Sequence[int] | np.ndarray | None
Numbers: TypeAlias = Sequence[float] | np.ndarray | None

_PUNCTUATION = r"""[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']"""
_UNUSED = ["vocabulary_size", "has_input_vocabulary", "vocabulary_dtype"]
_MOST_SPECIAL_TOKENS = 1 << 24
_MOST_NGRAMS = 1000


@dataclass
class _Vocabulary:
    """The indices are the mask's, if the output is of indices; then those for unknown tokens; then the tokens'."""

    call: Call
    dtype: DType
    mode: Mode
    mask_token: Any
    oov_token: Any
    oov_count: int
    given: Tokens

    def __post_init__(self) -> None:
        if not 0 <= self.oov_count <= _MOST_SPECIAL_TOKENS:
            raise InvalidError(f"there cannot be {self.oov_count} indices for unknown tokens")
        self.first_oov = int(self.mask_token is not None and self.mode == "int")
        self.first_token = self.first_oov + self.oov_count
        self.stored = [dataset.read() for dataset in self.call.layer.weights.values()]
        listed = self._listed()
        special = [self.mask_token] * self.first_oov + [self.oov_token] * self.oov_count
        self.lists_special = None not in special and np.array_equal(
            as_array(special, self.dtype), listed[: len(special)]
        )
        self.tokens = listed[self.first_token :] if self.lists_special else listed

    def _listed(self) -> Array:
        """From the layer's options, or else from where each format keeps a vocabulary that was learnt."""
        if self.given is not None:
            return as_array(self.given, self.dtype)
        if (text := self.call.layer.vocabulary) is not None:
            lines = text.replace(b"\r\n", b"\n").rstrip(b"\n").split(b"\n")
            return as_array(lines if self.dtype == STRING else [int(line) for line in lines], self.dtype)
        for array in self.stored:
            if array.ndim == 1 and array.dtype == self.dtype.numpy:
                return array
        raise UnsupportedError("its vocabulary is not in the file.", "Save the model as a .keras file, which holds it.")

    def indices(self, x: Tensor, method: str = "floormod", salt: Salt = None) -> Tensor:
        x = x if self.dtype == STRING else x.astype(I64)
        values = np.arange(len(self.tokens), dtype=np.int64) + self.first_token
        found = x.graph.look_up(x, self.tokens, values, self.first_oov if self.oov_count == 1 else -1)
        if self.mask_token is not None:
            found = ops.where(op("Equal", x, self.mask_token), 0 if self.mode == "int" else I64.highest, found)
        if self.oov_count == 0:
            ops.check(found >= 0, "a token is not in the vocabulary, which has no index for unknown ones")
        elif self.oov_count > 1:
            is_hashed = self.dtype == STRING or method == "farmhash"
            bucket = hashed(x, self.oov_count, salt) if is_hashed else op("FloorMod", x, self.oov_count)
            found = ops.where(found < 0, bucket + self.first_oov, found)
        return found

    def inverse(self, x: Tensor) -> Tensor:
        x, keys = x.astype(I64), np.arange(len(self.tokens), dtype=np.int64) + self.first_token
        found = x.graph.look_up(x, keys, self.tokens, self.oov_token)
        return found if self.mask_token is None else ops.where(op("Equal", x, 0), self.mask_token, found)

    def encoded(self, indices: Tensor, padded_size: int | None, idf_weights: Numbers) -> Tensor:
        if self.mode == "int":
            return indices
        depth = padded_size or self.first_token + len(self.tokens)
        indices = op("Minimum", indices, depth)
        if self.mode not in ("tf_idf", "tf-idf"):
            return encoded(indices, self.mode, depth, I64 if self.call.is_keras_3 else self.call.dtype)
        weights = self._idf(idf_weights)
        padded = ops.pad_along(indices.graph.constant(weights, F32), 0, 0, depth - len(weights))
        return encoded(indices, "count", depth, F32) * padded

    def _idf(self, given: Numbers) -> Array:
        """Unknown tokens get the average weight, unless the weights were given with them."""
        for array in self.stored:
            if array.ndim == 1 and array.dtype.kind == "f":
                return array
        if given is None:
            raise UnsupportedError("its weights are not in the file.", "Save the model as a .keras file.")
        weights = np.asarray(given, np.float32)
        return weights if self.lists_special else np.pad(weights, (self.first_token, 0), constant_values=weights.mean())


@defines("StringLookup", "IntegerLookup", weights=None, ignores=_UNUSED, casts_inputs=False)
def lookup(
    call: Call,
    x: Tensor,
    *,
    max_tokens: int | None,
    num_oov_indices: int,
    mask_token: str | int | None,
    oov_token: str | int | None,
    invert: bool,
    output_mode: Mode,
    pad_to_max_tokens: bool,
    vocabulary: Tokens = None,
    idf_weights: Numbers = None,
    oov_method: Literal["floormod", "farmhash"] = "floormod",
    salt: Salt = None,
    sparse: Literal[False] = False,
    encoding: Literal["utf-8", "utf8", "UTF-8"] | None = None,
) -> Tensor:
    dtype = STRING if call.layer.kind == "StringLookup" else I64
    table = _Vocabulary(call, dtype, output_mode, mask_token, oov_token, num_oov_indices, vocabulary)
    if invert:
        return table.inverse(x)
    return table.encoded(table.indices(x, oov_method, salt), max_tokens if pad_to_max_tokens else None, idf_weights)


@defines("TextVectorization", weights=None, ignores=_UNUSED, casts_inputs=False)
def text_vectorization(
    call: Call,
    x: Tensor,
    *,
    max_tokens: int | None,
    standardize: Literal["lower_and_strip_punctuation", "lower", "strip_punctuation"] | None,
    split: Literal["whitespace", "character"] | None,
    ngrams: ops.Ints | None,
    output_mode: Mode,
    output_sequence_length: int | None,
    pad_to_max_tokens: bool,
    vocabulary: Tokens = None,
    idf_weights: Numbers = None,
    sparse: Literal[False] = False,
    ragged: Literal[False] = False,
    encoding: Literal["utf-8", "utf8", "UTF-8"] | None = None,
) -> Tensor:
    table = _Vocabulary(call, STRING, output_mode, "", "[UNK]", 1, vocabulary)
    if standardize and "lower" in standardize:
        x = op("StringLower", x)
    if standardize and "punctuation" in standardize:
        x = op("StaticRegexReplace", x, pattern=_PUNCTUATION, rewrite="")
    if split is None and ngrams is None:
        indices = table.indices(x)
        if output_sequence_length is not None:
            indices = ops.slice_along(indices, -1, None, output_sequence_length)
            indices = ops.pad_along(indices, -1, 0, output_sequence_length - indices.size(-1))
    else:
        tokens, splits = _tokens(x, split)
        if ngrams is not None:
            widths = list(range(1, min(ngrams, _MOST_NGRAMS + 1) + 1)) if isinstance(ngrams, int) else list(ngrams)
            if len(widths) > _MOST_NGRAMS:
                raise UnsupportedError(f"it makes more than {_MOST_NGRAMS} kinds of n-gram.")
            unpadded = {"left_pad": "", "right_pad": "", "pad_width": 0, "preserve_short_sequences": False}
            tokens, splits = op_results("StringNGrams", tokens, splits, separator=" ", ngram_widths=widths, **unpadded)
        shape = call.graph.constant([-1, output_sequence_length or -1], I64)
        blank = 0 if output_mode == "int" else I64.highest
        indices = op(
            "RaggedTensorToTensor", shape, table.indices(tokens), blank, [splits], row_partition_types=["ROW_SPLITS"]
        )
        indices = ops.reshape(indices, [x.size(0), indices.size(1)])
    return table.encoded(indices, max_tokens if pad_to_max_tokens else None, idf_weights)


def _tokens(x: Tensor, split: str | None) -> tuple[Tensor, Tensor]:
    """Those of all the rows, and where each row's begin."""
    if split is None:
        rows, columns = ops.ranked(x, 2).sizes
        return ops.reshape(x, [-1]), (ops.arange(x, rows + 1) * columns).astype(I64)
    texts = ops.ranked(ops.squeeze(x, -1) if x.rank > 1 else x, 1)
    if split == "character":
        splits, codes = op_results("UnicodeDecode", texts, input_encoding="UTF-8")
        each = ops.arange(x, codes.size(0) + 1).astype(I64)
        return op("UnicodeEncode", codes, each, output_encoding="UTF-8"), splits
    positions, words, _ = op_results("StringSplitV2", texts, "")
    rows = ops.index(positions, slice(None), 0)
    lengths = op("DenseBincount", rows, x.graph.constant(texts.size(0)).astype(I64), x.graph.constant(np.zeros(0), I64))
    return words, ops.pad_along(op("Cumsum", lengths, 0), 0, 1, 0)
