"""Small array helpers that the kernels share."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.ir import Array

FEW = 32
"""Up to this many elements, a list comprehension is quicker than NumPy's overhead."""


def objects(items: Iterable[Any]) -> Array:
    return np.fromiter(items, object)


def each(function: Callable[..., Any], x: Array, dtype: Any = object) -> Array:
    return np.fromiter(map(function, x.flat), dtype, x.size).reshape(x.shape)


def zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.full(shape, b"", object) if dtype.hasobject else np.zeros(shape, dtype)


def held(x: Array) -> Array:
    """`x` in a form that is safe to keep after the op, since whoever gave it may overwrite it."""
    return x.copy() if x.flags.writeable else x


def require_rank(x: Array, rank: int, what: str) -> None:
    if x.ndim != rank:
        raise InvalidError(f"{what} must have rank {rank}, but has shape {list(x.shape)}")


def splits_of(rows: Iterable[Sized]) -> Array:
    return np.array([0, *itertools.accumulate(map(len, rows))], np.int64)


def rows_of(values: Any, splits: Array) -> list[Any]:
    bounds = splits.tolist()
    if splits.ndim != 1 or bounds[:1] != [0] or bounds[-1] != len(values) or bounds != sorted(bounds):
        raise InvalidError(f"row splits must rise from 0 to {len(values)}, the number of values")
    return [values[start:stop] for start, stop in itertools.pairwise(bounds)]


def joined(rows: Iterable[Iterable[Any]], dtype: Any = object) -> Array:
    return np.fromiter(itertools.chain.from_iterable(rows), dtype)


def left_aligned(lengths: Sequence[int]) -> Array:
    """The indices of a sparse matrix whose rows have these lengths."""
    if len(lengths) + sum(lengths) <= FEW:
        flat = [index for row, length in enumerate(lengths) for column in range(length) for index in (row, column)]
        return np.array(flat, np.int64).reshape(-1, 2)
    counts = np.array(lengths, np.int64)
    rows = np.arange(len(counts)).repeat(counts)
    indices = np.empty((len(rows), 2), np.int64)
    indices[:, 0] = rows
    indices[:, 1] = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    return indices


def sparse_rows(rows: Sequence[Sequence[Any]], dtype: Any = object) -> tuple[Array, Array, tuple[int, int]]:
    lengths = list(map(len, rows))
    return left_aligned(lengths), joined(rows, dtype), (len(rows), max(lengths, default=0))


def unstacked(x: Array) -> Iterator[Array]:
    """The slices along the first axis, as arrays even when they are scalars."""
    return (x[index, ...] for index in range(x.shape[0]))


def padded_stack(parts: Sequence[Array], sizes: Sequence[int], fill: Any) -> Array:
    """Stack `parts`, each padded to `sizes`, where a negative size is that of the largest."""
    shapes = [part.shape for part in parts]
    shape = [max(sizes_met) if size < 0 else size for size, *sizes_met in zip(sizes, *shapes, strict=True)]
    batch = np.full((len(parts), *shape), fill, parts[0].dtype)
    for index, part in enumerate(parts):
        window: Any = index, *map(slice, part.shape), ...
        batch[window] = part
    return batch
