"""Reductions, scans and sorting."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tfkiln import core
from tfkiln.analysis.regrouping import last_bit_shows
from tfkiln.backends.tflite.lowering import FLOAT, NUMBER, lowers
from tfkiln.backends.tflite.lowerings.indexing import take
from tfkiln.backends.tflite.lowerings.layout import HIGHEST_RANK, around
from tfkiln.backends.tflite.vocabulary import indices, tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.core.reductions import Reduction, identity_of
from tfkiln.ir import Dim, Op, TensorType
from tfkiln.ir.dtypes import BOOL, F32, I8, I32, I64, U8

_SCANS = {"prod": Tensor.__mul__, "max": core.maximum, "min": core.minimum}


def _reduced(kind: str, out: TensorType, x: Tensor, axes: Sequence[int]) -> Tensor:
    """XNNPACK takes a high rank and then fails on it, so that goes one axis at a time."""
    if x.rank <= HIGHEST_RANK:
        return tfl(kind, out, x, vector(x.builder, axes), keep_dims=False)
    for axis in axes:
        rows, kept = around(x, axis), core.with_dim(x.shape, axis, 1)
        x = core.reshape(_reduced(kind, TensorType(x.dtype, rows.shape[::2]), rows, [1]), kept)
    return core.reshape(x, out.shape)


@lowers("reduce", dtypes=(*NUMBER, BOOL))
def _reduce(b: Builder, out: TensorType, x: Tensor, kind: Reduction, axes: Sequence[int]) -> Tensor:
    if 0 in x.shape:
        return b.full(out.shape, identity_of(kind, x.dtype), x.dtype)
    if x.dtype == BOOL:
        return _reduced("reduce_all" if kind in ("all", "min", "prod") else "reduce_any", out, x, axes)
    return _reduced("sum" if kind == "sum" else f"reduce_{kind}", out, x, axes)


@lowers("mean", dtypes=FLOAT, when=lambda op: not last_bit_shows(op.result))  # XNNPACK multiplies by 1 / count.
def _mean(b: Builder, out: TensorType, x: Tensor, axes: Sequence[int]) -> Tensor:
    return b.full(out.shape, np.nan, F32) if 0 in x.shape else _reduced("mean", out, x, axes)


@lowers("softmax", dtypes=FLOAT)
def _softmax(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    return tfl("softmax", out, x, beta=1.0)


def _has_fixed_rows(op: Op) -> bool:
    """The kernel crashes on rows that turn out to be empty."""
    return isinstance(op.result.type.shape[-1], int)


@lowers("log_softmax", dtypes=FLOAT, when=_has_fixed_rows)
def _log_softmax(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    return tfl("log_softmax", out, x)


@lowers("arg_reduce", dtypes=(*NUMBER, I8, U8))
def _arg_reduce(b: Builder, out: TensorType, x: Tensor, kind: Literal["max", "min"], axis: int) -> Tensor:
    if 0 in x.shape:
        return b.zeros(out.shape, I32)
    if x.dtype == I64:
        return core.arg_reduce(core.equal(x, core.reduce(x, kind, [axis], keepdims=True)).astype(I32), "max", axis)
    if x.dtype == F32:
        x = core.select(core.equal(x, x), x, identity_of(kind, F32))
    return tfl(f"arg_{kind}", out, x, b.constant(axis, I32), output_type="int32")


@lowers("cumulative", dtypes=NUMBER)
def _cumulative(b: Builder, out: TensorType, x: Tensor, kind: Reduction, axis: int) -> Tensor:
    if kind == "sum":
        return tfl("cumsum", out, x, b.constant(axis, I32), exclusive=False, reverse=False)

    # Each round combines an element with the one twice as far back as before. Ahead of the first lies the identity.
    def double(reach: Tensor, partial: Tensor) -> list[Tensor]:
        padded = core.pad_along(partial, axis, 1, 0, identity_of(kind, x.dtype))
        return [reach * 2, _SCANS[kind](take(padded, core.maximum(after - reach, 0), axis), partial)]

    after = b.iota(x.shape[axis]) + 1
    scanned: Tensor = core.while_loop(b, lambda reach, _: reach < x.shape[axis], double, [b.constant(1, I32), x])[1]
    return scanned


def _in_order(x: Tensor) -> Tensor:
    """Integers that sort as `x` does, with NaN last, which TOPK_V2 would put anywhere."""
    if x.dtype != F32:
        return x
    bits = core.bitcast(x, I32)
    return core.select(core.equal(x, x), core.select(bits < 0, I32.lowest - bits, bits), I32.highest)


def _largest(keys: Tensor, k: Dim) -> Tensor:
    """Their positions, the first of equals first."""
    shape, b = (*keys.shape[:-1], k), keys.builder
    return b.insert("tfl.topk_v2", [keys, b.from_dims(k)], [TensorType(keys.dtype, shape), indices(*shape)])[1]


@lowers("argsort", dtypes=NUMBER)
def _argsort(_: Builder, out: TensorType, x: Tensor) -> Tensor:
    return _largest(~_in_order(x), x.shape[-1])


@lowers("top_k", dtypes=NUMBER)
def _top_k(_: Builder, out: TensorType, x: Tensor, k: Dim) -> list[Tensor]:
    positions = _largest(_in_order(x), k)
    return [take(x, positions, x.rank - 1, x.rank - 1), positions]
