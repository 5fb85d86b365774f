"""Hashes of strings, and feature crosses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tfkiln import core
from tfkiln.backends.native.text.calls import Out, Rows, TextBuilder, literal, needs, single, text_kernel
from tfkiln.backends.native.text.ops.editing import join_last_axis
from tfkiln.backends.native.text.ops.encodings import decimal
from tfkiln.core import Tensor
from tfkiln.ir import Op
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import I32, I64, STRING, U8, U64

_HASHES = {"Fast": "KILN_FARMHASH", "": "KILN_MURMUR", "Strong": "KILN_SIPHASH"}
_SEPARATOR = b"_X_"


def _words(b: TextBuilder, numbers: int | Sequence[int]) -> Tensor:
    return b.constant(np.array(numbers, np.int64).view(np.uint64))


@text_kernel(*(f"tf.StringToHashBucket{suffix}" for suffix in _HASHES))
def buckets(b: TextBuilder, x: Tensor, *, num_buckets: int, key: Sequence[int] = (0, 0), op: Op) -> Tensor:
    needs(num_buckets > 0 and len(key) == 2)
    hash = _HASHES[op.kind.removeprefix("StringToHashBucket")]
    return b.each("kiln_hash_strings", x, hash, _words(b, key), num_buckets, gives=U64)


def _fingerprints(b: TextBuilder, x: Tensor) -> Tensor:
    """An integer is its own fingerprint."""
    return b.each("kiln_hash_strings", x, "KILN_FARMHASH", None, 0, gives=U64) if x.dtype == STRING else x.astype(U64)


def _bytes_of(x: Tensor) -> Tensor:
    """Little-endian, along a new last axis."""
    b, bits = x.builder, x.dtype.bits
    shifts = b.constant(range(0, bits, 8), U64)
    return (core.expand_dims(x.astype(U64), -1) >> shifts).astype(U8)


def _hash_rows(b: TextBuilder, x: Tensor, hash: str, key: Tensor | None = None) -> Tensor:
    return b.make("kiln_hash_rows", x.shape[0], product(x.shape[1:]), x, hash, key, Out(U64, x.shape[:1]))


@text_kernel("tf.Fingerprint")
def fingerprint(b: TextBuilder, x: Tensor, method: Tensor) -> Tensor:
    needs(b.static(method) == b"farmhash64" and x.rank and (x.dtype == STRING or x.dtype in (U8, I32, I64, U64)))
    if x.dtype != STRING:
        return _bytes_of(_hash_rows(b, _bytes_of(x), "KILN_FARMHASH"))
    each, columns = _fingerprints(b, x), product(x.shape[1:])
    needs(isinstance(columns, int))
    return _bytes_of(core.flatten(each) if columns == 1 else _hash_rows(b, _bytes_of(each), "KILN_FARMHASH"))


@dataclass(frozen=True)
class _Column:
    values: Tensor
    splits: Tensor


def _sparse_columns(
    b: TextBuilder, indices: Sequence[Tensor], values: Sequence[Tensor], shapes: Sequence[Tensor]
) -> list[_Column]:
    columns = []
    for at, found, shape in zip(indices, values, shapes, strict=True):
        needs(found.rank == shape.rank == 1 and at.rank == 2)
        at, rows = core.conform(at, (found.size, 2), "the indices"), b.dim(core.conform(shape, (2,), "the shape")[0])
        columns.append(_Column(found, b.make("kiln_sparse_splits", found.size, 2, at, rows, Out(I64, (rows + 1,)))))
    return columns


def _dense_columns(b: TextBuilder, matrices: Sequence[Tensor]) -> list[_Column]:
    needs(all(matrix.rank == 2 for matrix in matrices))
    return [_Column(core.flatten(x), b.iota(x.shape[0] + 1, I64) * b.from_dims(x.shape[1], I64)) for x in matrices]


def _combinations(
    b: TextBuilder, columns: Sequence[_Column], encode: Callable[[Tensor], Tensor]
) -> tuple[Rows, Tensor]:
    """The rows, and a matrix with the encoded values that make up each combination."""
    needs(columns and all(column.values.dtype in (I64, STRING) for column in columns))
    count = columns[0].splits.size - 1
    b.require(0, "<=", count, "row splits cannot be empty")
    for column in columns:
        b.require(column.splits.size - 1, "==", count, "the features to cross must all have the same number of rows")
    values = [encode(column.values) for column in columns]
    splits = literal("const int64_t *const[]", *(column.splits.astype(I64) for column in columns))
    given = literal("kiln_cross_columns", len(columns), count, splits, literal("const uint64_t *const[]", *values))
    totals = literal("int64_t[]", *(x.size for x in values))
    rows = Rows(b, b.make("kiln_count_combinations", given, totals, Out(I64, (count + 1,)), checks=True))
    return rows, b.make("kiln_list_combinations", given, rows.splits, Out(values[0].dtype, (rows.total, len(columns))))


def _joined(b: TextBuilder, columns: Sequence[_Column], separator: Tensor | bytes) -> tuple[Rows, Tensor]:
    rows, parts = _combinations(b, columns, lambda x: x if x.dtype == STRING else decimal(b, x))
    return rows, join_last_axis(b, parts, separator)


def _chained(b: TextBuilder, hashes: Tensor, seed: Tensor | None, buckets: Tensor) -> Tensor:
    return b.make("kiln_chain_hashes", *hashes.shape, hashes, seed, buckets, Out(I64, hashes.shape[:1]))


def _crossed(b: TextBuilder, columns: Sequence[_Column], hashed: bool, buckets: int, key: int) -> tuple[Rows, Tensor]:
    if not hashed:
        return _joined(b, columns, _SEPARATOR)
    rows, parts = _combinations(b, columns, lambda x: _fingerprints(b, x))
    return rows, _chained(b, parts, _words(b, key), b.constant(buckets, I64))


@text_kernel("tf.SparseCross")
def cross(b: TextBuilder, *inputs: list[Tensor], hashed_output: bool, num_buckets: int, hash_key: int) -> list[Tensor]:
    columns = _sparse_columns(b, *inputs[:3]) + _dense_columns(b, inputs[3])
    rows, values = _crossed(b, columns, hashed_output, num_buckets, hash_key)
    return rows.sparse(values)


@text_kernel("tf.SparseCrossV2")
def cross_joined(
    b: TextBuilder, indices: list[Tensor], values: list[Tensor], shapes: list[Tensor], dense: list[Tensor], mark: Tensor
) -> list[Tensor]:
    rows, joined = _joined(b, _sparse_columns(b, indices, values, shapes) + _dense_columns(b, dense), single(mark))
    return rows.sparse(joined)


@text_kernel("tf.SparseCrossHashed")
def cross_hashed(
    b: TextBuilder,
    indices: list[Tensor],
    values: list[Tensor],
    shapes: list[Tensor],
    dense: list[Tensor],
    buckets: Tensor,
    strong: Tensor,
    salt: Tensor,
) -> list[Tensor]:
    """TensorFlow hashes only the first four bytes of an integer here, and a dense one only if the hash is strong."""
    needs(salt.size == 2 and all(x.dtype in (I64, STRING) for x in (*values, *dense)))
    is_strong, key = b.static(strong), salt.astype(U64)
    hash = "KILN_SIPHASH" if is_strong else "KILN_FARMHASH"

    def hashed(column: _Column, keeps_integers: bool) -> _Column:
        x = column.values
        if x.dtype == STRING:
            x = b.each("kiln_hash_strings", x, hash, key, 0, gives=U64)
        elif not keeps_integers:
            x = _hash_rows(b, _bytes_of(x.astype(I32)), hash, key)
        return _Column(x.astype(I64), column.splits)

    columns = [hashed(column, False) for column in _sparse_columns(b, indices, values, shapes)]
    columns += [hashed(column, not is_strong) for column in _dense_columns(b, dense)]
    rows, parts = _combinations(b, columns, lambda x: x.astype(U64))
    return rows.sparse(_chained(b, parts, None, single(buckets)))


@text_kernel("tf.RaggedCross")
def ragged_cross(
    b: TextBuilder, *inputs: list[Tensor], input_order: str, hashed_output: bool, num_buckets: int, hash_key: int
) -> list[Tensor]:
    needs(all(x.rank == 1 for x in (*inputs[0], *inputs[1])))
    supplies = {
        "R": list(map(_Column, inputs[0], inputs[1])),
        "S": _sparse_columns(b, *inputs[2:5]),
        "D": _dense_columns(b, inputs[5]),
    }
    needs(sorted(input_order) == sorted("".join(kind * len(supply) for kind, supply in supplies.items())))
    rows, values = _crossed(b, [supplies[kind].pop(0) for kind in input_order], hashed_output, num_buckets, hash_key)
    return [values, rows.splits]
