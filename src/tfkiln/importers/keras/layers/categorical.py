"""Layers that turn numbers and strings into indices, and indices into vectors."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tfkiln.importers.keras import ops
from tfkiln.importers.keras.definitions import Call, defines
from tfkiln.importers.keras.graph import Tensor, op, op_results
from tfkiln.ir import Array, DType
from tfkiln.ir.dtypes import F32, I32, I64, STRING

Encoding: TypeAlias = Literal["int", "one_hot", "multi_hot", "binary", "count"]
Salt: TypeAlias = int | Sequence[int] | None

_CROSSING_KEY = 0xDECAFCAFFE


def encoded(indices: Tensor, mode: str, depth: int, dtype: DType, weights: Tensor | None = None) -> Tensor:
    """An index that is `depth` or more counts for nothing."""
    if mode == "int":
        return indices.astype(dtype)
    indices = ops.with_rank(ops.as_indices(indices), 1, at=0)
    if mode == "one_hot":
        indices = ops.squeeze(indices, -1) if indices.rank > 1 and indices.shape[-1] == 1 else indices
        return op("OneHot", indices, depth, indices.graph.constant(1, dtype), 0)
    if indices.rank > 2:
        counts = ops.reduced("Sum", encoded(ops.expand_dims(indices, -1), "one_hot", depth, dtype), 1)
        return counts if mode == "count" else op("Minimum", counts, 1)
    weights = weights or indices.graph.constant(np.zeros(0), F32 if dtype.is_float else I64)
    return op("DenseBincount", indices, depth, weights, binary_output=mode in ("multi_hot", "binary")).astype(dtype)


def hashed(x: Tensor, bins: int, salt: Salt) -> Tensor:
    text = x if x.dtype == STRING else op("AsString", x)
    if salt is None:
        return op("StringToHashBucketFast", text, num_buckets=bins)
    return op("StringToHashBucketStrong", text, num_buckets=bins, key=ops.per_axis(salt, 2))


@defines("CategoryEncoding")
def category_encoding(
    call: Call,
    x: Tensor,
    count_weights: Tensor | None = None,
    *,
    num_tokens: int,
    output_mode: Encoding,
    sparse: Literal[False] = False,
) -> Tensor:
    if not call.is_keras_3:
        ops.check((x >= 0) & (x < num_tokens), f"a category is not between 0 and {num_tokens - 1}")
    dtype = call.variable_dtype if call.is_keras_3 and call.input_dtype.is_float else call.input_dtype
    return encoded(x, output_mode, num_tokens, dtype, count_weights and count_weights.astype(F32))


def _quantiles(summary: Array, count: int) -> list[float]:
    """Keras 2 saves what it learnt as sorted values, and how many of the data each stands for."""
    values, weights = summary
    if len(values) < count:
        return list(values[:-1])
    totals, step = weights.cumsum(), 1 / count
    return list(np.interp(np.arange(0, 1, step) + step, totals / totals[-1], values).astype(np.float32)[:-1])


@defines("Discretization", weights=None, ignores=["epsilon"])
def discretization(
    call: Call,
    x: Tensor,
    *,
    bin_boundaries: Sequence[float] | None,
    num_bins: int | None = None,
    output_mode: Encoding = "int",
    sparse: Literal[False] = False,
) -> Tensor:
    if bin_boundaries is None:
        (summary,) = call.layer.weights.values()
        bin_boundaries = _quantiles(summary.read(), num_bins or 1)
    bins = op(
        "Bucketize", x if x.dtype in (I32, I64) else ops.at_least_float32(x), boundaries=[*map(float, bin_boundaries)]
    )
    dtype = I32 if call.is_keras_3 and output_mode == "int" else call.input_dtype
    return encoded(bins, output_mode, len(bin_boundaries) + 1, dtype)


@defines("Hashing", casts_inputs=False)
def hashing(
    call: Call,
    x: Tensor,
    *,
    num_bins: int,
    salt: Salt,
    mask_value: int | str | None = None,
    output_mode: Encoding = "int",
    sparse: Literal[False] = False,
) -> Tensor:
    keys = x.astype(I64) if x.dtype.is_float and call.is_keras_3 else x
    if mask_value is None or num_bins == 1:
        indices = hashed(keys, num_bins, salt)
    else:
        indices = ops.where(op("Equal", x, mask_value), 0, hashed(keys, num_bins - 1, salt) + 1)
    # Until Keras 2.8 the layer had no `output_mode`, and gave int64 whatever its dtype.
    return encoded(indices, output_mode, num_bins, call.input_dtype if "output_mode" in call.layer.options else I64)


@defines("HashedCrossing", casts_inputs=False)
def hashed_crossing(
    call: Call, xs: list[Tensor], *, num_bins: int, output_mode: Encoding, sparse: Literal[False] = False
) -> Tensor:
    columns = [ops.reshape(x if x.dtype == STRING else x.astype(I64), [-1, 1]) for x in xs]
    attrs = {"hashed_output": True, "num_buckets": num_bins, "hash_key": _CROSSING_KEY}
    _, bins, _ = op_results("SparseCross", [], [], [], columns, out_type=I64, internal_type=I64, **attrs)
    return encoded(ops.reshape(bins, xs[0].sizes), output_mode, num_bins, call.input_dtype)
