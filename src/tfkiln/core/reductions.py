"""Reductions, scans and sorting."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np

from tfkiln.core.definitions import define, same_type
from tfkiln.core.elementwise import equal, select
from tfkiln.core.indexing import gather
from tfkiln.core.layout import normal_axis, pad_along, reshape, reverse, slice_along, with_dim
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Array, Dim, DType, Shape, TensorType
from tfkiln.ir.dims import max_dim, product
from tfkiln.ir.dtypes import I32, dtype_of

Reduction = Literal["sum", "prod", "max", "min", "any", "all"]
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def identity_of(kind: Reduction, dtype: DType) -> float:
    """What reducing no elements gives."""
    return {"sum": 0, "prod": 1, "max": dtype.lowest, "min": dtype.highest, "any": False, "all": True}[kind]


def identity_bytes(kind: str, dtype: DType) -> bytes:
    return np.asarray(identity_of(cast(Reduction, kind), dtype), dtype.numpy).tobytes()


def _widened(x: Array) -> Array:
    """Floats add up in double precision, so that the reference is never the less exact side."""
    return x.astype(np.float64) if dtype_of(x).is_float else x


def _reduced_type(x: TensorType, axes: Sequence[int], **_: Any) -> TensorType:
    return TensorType(x.dtype, tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes))


def _reduce(x: Array, kind: Reduction, axes: tuple[int, ...]) -> Any:
    return _UFUNCS[kind].reduce(_widened(x), axes, initial=identity_of(kind, dtype_of(x))).astype(x.dtype)


def _reduce_dims(x: Array, kind: Reduction, axes: tuple[int, ...]) -> Any:
    return _UFUNCS[kind].reduce(x, axes) if kind in ("sum", "prod") else None


define("reduce", _reduced_type, evaluate=_reduce, on_dims=_reduce_dims)


def _reduction(name: str, x: Tensor, axes: Iterable[int] | None, keepdims: bool, **attrs: Any) -> Tensor:
    axes = tuple(range(x.rank) if axes is None else sorted({normal_axis(axis, x.rank) for axis in axes}))
    reduced = x.builder.emit(name, x, axes=axes, **attrs) if axes else x
    return reshape(reduced, [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]) if keepdims else reduced


def reduce(x: Tensor, kind: Reduction, axes: Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    return _reduction("reduce", x, axes, keepdims, kind=kind)


def summed_to(x: Tensor, shape: Shape) -> Tensor:
    """Sum `x` down to `shape`, which is the gradient of a broadcast. It need not be known which open sizes are 1."""
    b, x = x.builder, reduce(x, "sum", range(x.rank - len(shape)))
    x = reduce(x, "sum", [axis for axis, size in enumerate(shape) if size == 1 != x.shape[axis]], keepdims=True)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            b.require((size - 1) * (size - x.shape[axis]), "==", 0, "cannot sum shape {} to {}", x.shape, shape)
            total = reduce(x, "sum", [axis], keepdims=True)
            # A size of 1 may have been broadcast to 0, which leaves no element to take.
            padded = pad_along(x, axis, 0, max_dim(size - x.shape[axis], 0))
            x = select(equal(b.from_dims(size), 1), total, slice_along(padded, axis, 0, size))
    return x


def _expand_mean(_: Any, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return reduce(x, "sum", axes) / product(x.shape[axis] for axis in axes)


define("mean", _reduced_type, expand=_expand_mean)


def mean(x: Tensor, axes: Iterable[int] | None = None, keepdims: bool = False) -> Tensor:
    """The mean along `axes`, for floats or complex numbers."""
    return _reduction("mean", x, axes, keepdims)


def _arg_reduce(x: Array, kind: Reduction, axis: int) -> Any:
    if x.shape[axis] == 0:
        return np.zeros(x.shape[:axis] + x.shape[axis + 1 :])
    if dtype_of(x).is_float:
        x = np.where(np.isnan(x), identity_of(kind, dtype_of(x)), x)
    return np.argmax(x, axis) if kind == "max" else np.argmin(x, axis)


define("arg_reduce", lambda x, kind, axis: TensorType(I32, _reduced_type(x, [axis]).shape), evaluate=_arg_reduce)


def arg_reduce(x: Tensor, kind: Literal["max", "min"], axis: int) -> Tensor:
    """The first position of the extreme, as int32. NaN counts as the opposite extreme."""
    return x.builder.emit("arg_reduce", x, kind=kind, axis=normal_axis(axis, x.rank))


define(
    "cumulative",
    same_type,
    evaluate=lambda x, kind, axis: _UFUNCS[kind].accumulate(_widened(x), axis).astype(x.dtype),
)


def cumulative(x: Tensor, kind: Literal["sum", "prod", "max", "min"], axis: int) -> Tensor:
    """An inclusive scan, forwards along `axis`."""
    return x.builder.emit("cumulative", x, kind=kind, axis=normal_axis(axis, x.rank))


define("argsort", lambda x: TensorType(I32, x.shape), evaluate=lambda x: np.argsort(_widened(x), kind="stable"))


def argsort(x: Tensor) -> Tensor:
    """The stable ascending order of the last axis, as int32. NaN comes last."""
    return x.builder.emit("argsort", x)


def _top_k_type(x: TensorType, k: Dim) -> list[TensorType]:
    return [TensorType(dtype, with_dim(x.shape, len(x.shape) - 1, k)) for dtype in (x.dtype, I32)]


def _expand_top_k(_: Any, x: Tensor, k: Dim) -> list[Tensor]:
    # Sorting the mirror image keeps ties in order of position, and needs no negation, which unsigned types lack.
    indices = (x.shape[-1] - 1 - reverse(argsort(reverse(x, [-1])), [-1]))[..., :k]
    return [gather(x, indices, -1, batch_dims=x.rank - 1), indices]


define("top_k", _top_k_type, expand=_expand_top_k)


def top_k(x: Tensor, k: Dim) -> list[Tensor]:
    """The `k` largest along the last axis, largest first, and their int32 positions."""
    x.builder.require(k, "<=", x.shape[-1], "cannot take the top {} of shape {}", k, x.shape)
    return x.builder.emit_all("top_k", x, k=k)
