"""ParseExample and ParseSequenceExample. Their versions differ in where the keys come from, and in batching."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tfkiln import core
from tfkiln.backends.native.text.calls import (
    Literal,
    Out,
    Rows,
    TextBuilder,
    constant_strings,
    encoded,
    literal,
    needs,
    text_kernel,
)
from tfkiln.backends.native.text.ops.tables import Layout
from tfkiln.core import Tensor
from tfkiln.ir import OPEN, DType, Op, PartialShape
from tfkiln.ir.dtypes import F32, I64, STRING
from tfkiln.tf.host_ops.examples import FeatureTypes, by_part, feature_list_types, feature_types

_LISTS = {STRING: "KILN_BYTES_LIST", F32: "KILN_FLOAT_LIST", I64: "KILN_INT64_LIST"}
_EXAMPLE, _CONTEXT, _FEATURE_LIST = "KILN_IN_EXAMPLE", "KILN_IN_CONTEXT", "KILN_IN_LIST"


@dataclass(frozen=True)
class _Keys:
    sparse: Sequence[bytes]
    dense: Sequence[bytes]
    ragged: Sequence[bytes] = ()


def _fixed_sizes(dims: Sequence[object] | None) -> tuple[int, ...]:
    sizes = tuple(size for size in dims or () if isinstance(size, int))
    needs(dims is not None and len(sizes) == len(dims))
    return sizes


class _Records:
    """A batch of records, and for each key the encoded feature that each record has under it."""

    def __init__(self, b: TextBuilder, serialized: Tensor, place: str, keys: _Keys, skips_empty: bool = False) -> None:
        listed = [*keys.sparse, *keys.dense, *keys.ragged]
        needs(serialized.rank <= 1 and len(set(listed)) == len(listed))
        self.b, self.place, self.keys, self.batch = b, place, keys, serialized.shape
        layout, count = Layout.of(np.array(listed, object)), serialized.size
        skipping = set(keys.dense if skips_empty else ())
        skips = b.constant(np.array([key in skipping for key in layout.keys], bool))
        arguments = count, serialized, place, len(listed), layout.as_argument(b), skips
        found = b.make("kiln_find_features", *arguments, Out(STRING, (len(listed), count)), checks=True)
        self.encoded = {key: found[row] for row, key in enumerate(layout.keys)}

    def feature(self, key: bytes, dtype: DType) -> Literal:
        needs(dtype in _LISTS)
        return literal("kiln_feature", key, _LISTS[dtype], self.place)

    def values(self, x: Tensor, key: bytes, dtype: DType, stride: int = 1) -> tuple[Rows, Tensor]:
        """Any number from each of the encoded features `x`."""
        feature = self.feature(key, dtype)
        rows = self.b.count("kiln_count_values", x, feature, stride, checks=True)
        return rows, self.b.make("kiln_decode_values", x.size, x, feature, rows.splits, Out(dtype, (rows.total,)))

    def fixed_values(self, x: Tensor, key: bytes, dtype: DType, size: int, default: Tensor | None = None) -> Tensor:
        y = Out(dtype, (x.size, size))
        return self.b.make("kiln_dense_feature", x.size, x, self.feature(key, dtype), size, default, y, checks=True)

    def unbatched(self, indices: Tensor, values: Tensor, shape: Tensor) -> list[Tensor]:
        return [indices, values, shape] if self.batch else [indices[:, 1:], values, shape[1:]]

    def sparse(self, key: bytes, dtype: DType) -> list[Tensor]:
        rows, values = self.values(self.encoded[key], key, dtype)
        return self.unbatched(*rows.sparse(values))

    def ragged(self, key: bytes, dtype: DType) -> list[Tensor]:
        rows, values = self.values(self.encoded[key], key, dtype)
        return [values, rows.splits]

    def dense(self, key: bytes, dtype: DType, shape: PartialShape, default: Tensor) -> Tensor:
        if shape.dims and shape.dims[0] == OPEN:
            inner = _fixed_sizes(shape.dims[1:])
            stride = math.prod(inner)
            needs(stride and default.size == 1 and self.place == _EXAMPLE)
            rows, values = self.values(self.encoded[key], key, dtype, stride)
            longest = self.b.size(rows.longest() / stride)
            return core.reshape(rows.padded(values, longest * stride, default), (*self.batch, longest, *inner))
        dims = _fixed_sizes(shape.dims)
        size = math.prod(dims)
        needs(default.size in (0, size))
        values = self.fixed_values(self.encoded[key], key, dtype, size, default if default.size else None)
        return core.reshape(values, (*self.batch, *dims))

    def features(self, types: FeatureTypes, defaults: Sequence[Tensor]) -> list[Tensor]:
        _check_counts(self.keys, types)
        needs(len(defaults) == len(types.dense))
        return [
            *by_part(map(self.sparse, self.keys.sparse, types.sparse)),
            *map(self.dense, self.keys.dense, types.dense, types.shapes, defaults),
            *by_part(map(self.ragged, self.keys.ragged, types.ragged)),
        ]

    def steps(self, key: bytes, is_required: bool = False) -> tuple[Rows, Tensor]:
        """The encoded feature at each step of a feature list."""
        lists = self.encoded[key]
        rows = self.b.count("kiln_count_steps", lists, key, is_required, checks=True)
        return rows, self.b.make("kiln_find_steps", lists.size, lists, Out(STRING, (rows.total,)))

    def sparse_list(self, key: bytes, dtype: DType) -> list[Tensor]:
        records, steps = self.steps(key)
        rows, values = self.values(steps, key, dtype)
        within = rows.indices()
        indices = core.concat([core.gather(records.indices(), within[:, 0]), within[:, 1:]], 1)
        shape = core.stack([self.b.from_dims(records.count, I64), records.longest(), rows.longest()])
        return self.unbatched(indices, values, shape)

    def ragged_list(self, key: bytes, dtype: DType) -> list[Tensor]:
        records, steps = self.steps(key)
        rows, values = self.values(steps, key, dtype)
        return [values, records.splits, rows.splits]

    def dense_list(self, key: bytes, dtype: DType, shape: PartialShape, is_required: bool) -> list[Tensor]:
        """The padded values, and the number of steps in each record."""
        b, dims = self.b, _fixed_sizes(shape.dims)
        size = math.prod(dims)
        needs(size)
        records, steps = self.steps(key, is_required)
        values, longest = self.fixed_values(steps, key, dtype, size), b.size(records.longest())
        padded = Rows(b, records.splits * size).padded(values, longest * size, b.zeros((), dtype))
        return [core.reshape(padded, (*self.batch, longest, *dims)), core.reshape(records.lengths(), self.batch)]

    def feature_lists(self, types: FeatureTypes, optional: Iterable[bytes], with_lengths: bool) -> list[Tensor]:
        _check_counts(self.keys, types)
        may_lack = set(optional)
        required = [key not in may_lack for key in self.keys.dense]
        dense = map(self.dense_list, self.keys.dense, types.dense, types.shapes, required)
        return [
            *by_part(map(self.sparse_list, self.keys.sparse, types.sparse)),
            *by_part(parts if with_lengths else parts[:1] for parts in dense),
            *by_part(map(self.ragged_list, self.keys.ragged, types.ragged)),
        ]


def _check_counts(keys: _Keys, types: FeatureTypes) -> None:
    needs(len(keys.sparse) == len(types.sparse) and len(keys.ragged) == len(types.ragged))
    needs(len(keys.dense) == len(types.dense) == len(types.shapes))


def _keys(b: TextBuilder, *groups: Tensor | list[Tensor]) -> _Keys:
    return _Keys(*(list(constant_strings(b, group if isinstance(group, list) else [group])) for group in groups))


def _named_keys(*groups: Sequence[str]) -> _Keys:
    return _Keys(*(list(map(encoded, group)) for group in groups))


def _parse_examples(b: TextBuilder, op: Op, data: Tensor, keys: _Keys, defaults: list[Tensor]) -> list[Tensor]:
    return _Records(b, data, _EXAMPLE, keys, skips_empty=True).features(feature_types(op), defaults)


@text_kernel("tf.ParseExample")
def parse_example(
    b: TextBuilder,
    data: Tensor,
    _: Tensor,
    sparse: list[Tensor],
    dense: list[Tensor],
    defaults: list[Tensor],
    *,
    op: Op,
) -> list[Tensor]:
    return _parse_examples(b, op, data, _keys(b, sparse, dense), defaults)


@text_kernel("tf.ParseExampleV2")
def parse_example_v2(
    b: TextBuilder,
    data: Tensor,
    _: Tensor,
    sparse: Tensor,
    dense: Tensor,
    ragged: Tensor,
    defaults: list[Tensor],
    *,
    op: Op,
) -> list[Tensor]:
    return _parse_examples(b, op, data, _keys(b, sparse, dense, ragged), defaults)


@text_kernel("tf.ParseSingleExample")
def parse_single_example(
    b: TextBuilder,
    data: Tensor,
    defaults: list[Tensor],
    *,
    sparse_keys: Sequence[str],
    dense_keys: Sequence[str],
    op: Op,
) -> list[Tensor]:
    return _parse_examples(b, op, data, _named_keys(sparse_keys, dense_keys), defaults)


def _parse_sequences(
    b: TextBuilder,
    op: Op,
    data: Tensor,
    context: _Keys,
    lists: _Keys,
    defaults: list[Tensor],
    optional: Iterable[bytes],
) -> list[Tensor]:
    with_lengths = op.kind != "ParseSingleSequenceExample"
    return [
        *_Records(b, data, _CONTEXT, context).features(feature_types(op), defaults),
        *_Records(b, data, _FEATURE_LIST, lists).feature_lists(feature_list_types(op), optional, with_lengths),
    ]


@text_kernel("tf.ParseSingleSequenceExample")
def parse_single_sequence_example(
    b: TextBuilder, data: Tensor, optional: Tensor, *rest: list[Tensor], op: Op
) -> list[Tensor]:
    *keys, defaults, _ = rest
    canonical = b.each("kiln_rewrite_sequences", data, checks=True)
    context, lists = _keys(b, *keys[:2]), _keys(b, *keys[2:])
    return _parse_sequences(b, op, canonical, context, lists, defaults, constant_strings(b, [optional]))


@text_kernel("tf.ParseSequenceExample")
def parse_sequence_example(
    b: TextBuilder,
    data: Tensor,
    _: Tensor,
    defaults: list[Tensor],
    *,
    context_sparse_keys: Sequence[str],
    context_dense_keys: Sequence[str],
    feature_list_sparse_keys: Sequence[str],
    feature_list_dense_keys: Sequence[str],
    feature_list_dense_missing_assumed_empty: Sequence[str],
    op: Op,
) -> list[Tensor]:
    context = _named_keys(context_sparse_keys, context_dense_keys)
    lists = _named_keys(feature_list_sparse_keys, feature_list_dense_keys)
    optional = map(encoded, feature_list_dense_missing_assumed_empty)
    return _parse_sequences(b, op, data, context, lists, defaults, optional)


@text_kernel("tf.ParseSequenceExampleV2")
def parse_sequence_example_v2(
    b: TextBuilder,
    data: Tensor,
    _: Tensor,
    context_sparse: Tensor,
    context_dense: Tensor,
    context_ragged: Tensor,
    list_sparse: Tensor,
    list_dense: Tensor,
    list_ragged: Tensor,
    is_optional: Tensor,
    defaults: list[Tensor],
    *,
    op: Op,
) -> list[Tensor]:
    context = _keys(b, context_sparse, context_dense, context_ragged)
    lists = _keys(b, list_sparse, list_dense, list_ragged)
    optional = [key for key, may_lack in zip(lists.dense, np.ravel(b.static(is_optional)), strict=False) if may_lack]
    return _parse_sequences(b, op, data, context, lists, defaults, optional)
