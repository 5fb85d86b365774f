"""ParseExample and ParseSequenceExample. Their versions differ in where the keys come from, and in batching."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.formats.protos import message_class
from tfkiln.ir import OPEN, Array, DType, Op, PartialShape, Shape
from tfkiln.tf.host_ops import features
from tfkiln.tf.host_ops.arrays import each, joined, sparse_rows, splits_of
from tfkiln.tf.host_ops.registry import host_op, like_first, sparse


@dataclass(frozen=True)
class FeatureTypes:
    """The types that an op asks for, among a record's features or among its feature lists."""

    sparse: Sequence[DType]
    dense: Sequence[DType]
    shapes: Sequence[PartialShape]
    ragged: Sequence[DType]

    @staticmethod
    def of(op: Op, prefix: str, dense: str) -> "FeatureTypes":
        names = (f"{prefix}sparse_types", dense, f"{prefix}dense_shapes", f"{prefix}ragged_value_types")
        return FeatureTypes(*(op.attrs.get(name, ()) for name in names))


def feature_types(op: Op) -> FeatureTypes:
    is_sequence = "Sequence" in op.kind
    return FeatureTypes.of(op, "context_", "Tcontext_dense") if is_sequence else FeatureTypes.of(op, "", "Tdense")


def feature_list_types(op: Op) -> FeatureTypes:
    return FeatureTypes.of(op, "feature_list_", "feature_list_dense_types")


def by_part(tensors: Iterable[Sequence[Any]]) -> list[Any]:
    """The ops give all the indices, then all the values, and so on."""
    return list(itertools.chain(*zip(*tensors, strict=True)))


def _names(keys: Iterable[Any]) -> list[str]:
    return [(key if isinstance(key, bytes) else key.item()).decode() for key in keys]


def _unbatched(indices: Array, values: Array, shape: Sequence[int]) -> Sequence[Any]:
    return indices[:, 1:], values, shape[1:]


def _feature_shapes(layout: FeatureTypes, batch: Shape) -> list[Any]:
    return [
        *by_part(sparse((*batch, OPEN), index) for index in range(len(layout.sparse))),
        *((*batch, *(shape.dims or ())) for shape in layout.shapes),
        *by_part([[(OPEN,), (batch[0] + 1 if batch else 2,)]] * len(layout.ragged)),
    ]


def _gather_features(
    records: Sequence[Any],
    layout: FeatureTypes,
    keys: Sequence[Iterable[Any]],
    defaults: Sequence[Array],
    is_batch: bool,
) -> list[Any]:
    sparse_keys, dense_keys, ragged_keys = map(_names, keys)

    def rows(key: str, dtype: DType) -> list[Sequence[Any]]:
        return [row or () for row in features.column(records, key, dtype)]

    sparses = [
        sparse_rows(rows(key, dtype), dtype.numpy) for key, dtype in zip(sparse_keys, layout.sparse, strict=True)
    ]
    denses = [
        features.dense(features.column(records, key, dtype), key, dtype, shape, default)
        for key, dtype, shape, default in zip(dense_keys, layout.dense, layout.shapes, defaults, strict=True)
    ]
    raggeds = [(rows(key, dtype), dtype) for key, dtype in zip(ragged_keys, layout.ragged, strict=True)]
    return [
        *by_part(sparses if is_batch else itertools.starmap(_unbatched, sparses)),
        *(denses if is_batch else [tensor[0, ...] for tensor in denses]),
        *by_part((joined(found, dtype.numpy), splits_of(found)) for found, dtype in raggeds),
    ]


def _example_shapes(serialized: Tensor, *_: Any, op: Op) -> list[Any]:
    return _feature_shapes(feature_types(op), serialized.shape)


def _parse_examples(op: Op, serialized: Array, keys: Sequence[Iterable[Any]], defaults: Sequence[Array]) -> list[Any]:
    records = [example.features.feature for example in features.parse_records("Example", serialized)]
    return _gather_features(records, feature_types(op), keys, defaults, serialized.ndim == 1)


@host_op("ParseExample", shapes=_example_shapes)
def parse_example(data: Array, _: Array, sparse: Any, dense: Any, defaults: Sequence[Array], *, op: Op) -> list[Any]:
    return _parse_examples(op, data, (sparse, dense, ()), defaults)


@host_op("ParseExampleV2", shapes=_example_shapes)
def parse_example_v2(
    data: Array, _: Array, sparse: Array, dense: Array, ragged: Array, defaults: Sequence[Array], *, op: Op
) -> list[Any]:
    return _parse_examples(op, data, (sparse, dense, ragged), defaults)


@host_op("ParseSingleExample", shapes=_example_shapes)
def parse_single_example(data: Array, defaults: Sequence[Array], *, sparse_keys: Any, dense_keys: Any, op: Op) -> Any:
    return _parse_examples(op, data, (sparse_keys, dense_keys, ()), defaults)


def _sequence_shapes(serialized: Tensor, *_: Any, op: Op) -> list[Any]:
    batch, layout = serialized.shape, feature_list_types(op)
    return [
        *_feature_shapes(feature_types(op), batch),
        *by_part(sparse((*batch, OPEN, OPEN), f"list{index}") for index in range(len(layout.sparse))),
        *((*batch, OPEN, *(shape.dims or ())) for shape in layout.shapes),
        *[batch] * (len(layout.dense) if _gives_lengths(op) else 0),
        *by_part([[(OPEN,), (batch[0] + 1 if batch else 2,), (OPEN,)]] * len(layout.ragged)),
    ]


def _gives_lengths(op: Op) -> bool:
    return op.kind != "ParseSingleSequenceExample"


def _parse_sequences(
    op: Op, serialized: Array, keys: Sequence[Iterable[Any]], defaults: Sequence[Array], optional: Iterable[Any]
) -> list[Any]:
    """`keys` are those of the sparse, dense and ragged context, then the same for the feature lists."""
    examples, is_batch = features.parse_records("SequenceExample", serialized), serialized.ndim == 1
    records, layout = [example.feature_lists.feature_list for example in examples], feature_list_types(op)
    sparse_keys, dense_keys, ragged_keys = map(_names, keys[3:])
    for key in sorted(set(dense_keys).difference(_names(optional))):
        if not all(key in record for record in records):
            raise InvalidError(f"the feature list {key!r} is required, but a record lacks it")
    sparses = [
        features.sparse_steps(features.steps(records, key, dtype), dtype)
        for key, dtype in zip(sparse_keys, layout.sparse, strict=True)
    ]
    denses, lengths = [], []
    for key, dtype, shape in zip(dense_keys, layout.dense, layout.shapes, strict=True):
        steps = features.steps(records, key, dtype)
        denses.append(features.dense_steps(steps, key, dtype, shape))
        lengths.append(list(map(len, steps)))
    per_record = denses + lengths if _gives_lengths(op) else denses
    raggeds = zip(ragged_keys, layout.ragged, strict=True)
    return [
        *_gather_features(
            [example.context.feature for example in examples], feature_types(op), keys[:3], defaults, is_batch
        ),
        *by_part(sparses if is_batch else itertools.starmap(_unbatched, sparses)),
        *(per_record if is_batch else [tensor[0] for tensor in per_record]),
        *by_part(features.ragged_steps(features.steps(records, key, dtype), dtype) for key, dtype in raggeds),
    ]


@host_op("ParseSingleSequenceExample", shapes=_sequence_shapes)
def parse_single_sequence_example(data: Array, optional: Array, *rest: Any, op: Op) -> list[Any]:
    *keys, defaults, _ = rest
    return _parse_sequences(op, data, (*keys[:2], (), *keys[2:], ()), defaults, optional)


@host_op("ParseSequenceExample", shapes=_sequence_shapes)
def parse_sequence_example(
    data: Array,
    _: Array,
    defaults: Sequence[Array],
    *,
    context_sparse_keys: Sequence[bytes],
    context_dense_keys: Sequence[bytes],
    feature_list_sparse_keys: Sequence[bytes],
    feature_list_dense_keys: Sequence[bytes],
    feature_list_dense_missing_assumed_empty: Sequence[bytes],
    op: Op,
) -> list[Any]:
    keys = context_sparse_keys, context_dense_keys, (), feature_list_sparse_keys, feature_list_dense_keys, ()
    return _parse_sequences(op, data, keys, defaults, feature_list_dense_missing_assumed_empty)


@host_op("ParseSequenceExampleV2", shapes=_sequence_shapes)
def parse_sequence_example_v2(data: Array, _: Array, *rest: Any, op: Op) -> list[Any]:
    *keys, is_optional, defaults = rest
    return _parse_sequences(op, data, keys, defaults, itertools.compress(keys[4], is_optional))


@host_op("DecodeJSONExample", shapes=like_first)
def decode_json_example(x: Array) -> Array:
    from google.protobuf import json_format

    try:
        return each(lambda text: json_format.Parse(text, message_class("Example")()).SerializeToString(), x)
    except json_format.ParseError as error:
        raise InvalidError(f"a record is not a tf.train.Example in JSON: {error}") from None
