"""Restates Fourier transforms of a known length as calls of `support/fourier.c`, which takes short rows.

A long transform becomes two rounds of short ones, and a length with a large prime factor becomes a convolution.
"""

import math

import numpy as np

from tfkiln import core
from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.schedule.schedules import WIDEST_VECTOR_BYTES
from tfkiln.core import Builder, Tensor
from tfkiln.core.elementwise import complex_dtype, real_dtype
from tfkiln.core.fourier import fft
from tfkiln.ir import Array, DType, Op, TensorType
from tfkiln.rewrite.rules import Rules

rules = Rules()

_LONGEST_ROW = 2048
_LARGEST_RADIX = 61
_MOST_STORED_ROOTS = 1 << 16
_STAGGER = 9
"""Spare numbers in a buffer, so that the two buffers do not contend for the same places in the cache."""


def has_known_length(op: Op) -> bool:
    lengths = (value.type.shape[-1] for value in (*op.operands, *op.results))
    return all(isinstance(length, int) and length > 0 for length in lengths)


def _length(x: Tensor) -> int:
    assert isinstance(x.shape[-1], int)
    return x.shape[-1]


def _has_small_factors(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length % factor == 0:
            length //= factor
    return length == 1


def _roots(powers: Array, order: int) -> Array:
    roots: Array = np.exp(powers % order * (-2j * math.pi / order))
    return roots


def _call(x: Tensor, kind: str, length: int, dtype: DType, result_length: int) -> Tensor:
    b, parts = x.builder, real_dtype(x.dtype)
    roots = b.constant(_roots(np.arange(length), length), complex_dtype(parts))
    complex_length = length if kind in ("forward", "inverse") else length // 2 + 1
    # Two buffers, each with two vectors for each number: as many floats as one vector has bytes.
    attrs = {"kind": kind, "scratch_floats": (complex_length + _STAGGER) * WIDEST_VECTOR_BYTES}
    (result,) = b.insert(vocabulary.FOURIER, [x, roots], [TensorType(dtype, (*x.shape[:-1], result_length))], attrs)
    return result


def _fits_in_halves(length: int) -> bool:
    return length % 2 == 0 and length // 2 <= _LONGEST_ROW and _has_small_factors(length)


@rules.on("fft")
def transform_complex_rows(b: Builder, op: Op) -> Tensor:
    (x,), is_inverse = b.operands(op), op.attrs["inverse"]
    length = _length(x)
    if length <= _LONGEST_ROW and _has_small_factors(length):
        return _call(x, "inverse" if is_inverse else "forward", length, x.dtype, length)
    if is_inverse:
        y = fft(core.conj(x))
        return core.make_complex(core.real(y) / length, core.imag(y) / -length)
    return _in_two_rounds(x) if _has_small_factors(length) else _as_convolution(x)


def _in_two_rounds(x: Tensor) -> Tensor:
    """Cooley and Tukey's splitting, with the row laid out as a matrix that is about square."""
    length = _length(x)
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    columns = length // rows
    by_columns = fft(core.move_axis(core.reshape(x, (*x.shape[:-1], rows, columns)), -1, -2))
    turned = core.move_axis(by_columns * _twiddles(x.builder, columns, rows, x.dtype), -1, -2)
    return core.reshape(core.move_axis(fft(turned), -1, -2), x.shape)


def _twiddles(b: Builder, rows: int, columns: int, dtype: DType) -> Tensor:
    """A large table would swell the model, so it is left as the product of two small ones."""
    order = rows * columns
    if order <= _MOST_STORED_ROOTS:
        return b.constant(_roots(np.outer(np.arange(rows), np.arange(columns)), order), dtype)
    step = max(factor for factor in range(1, math.isqrt(rows) + 1) if rows % factor == 0)
    coarse, fine = (
        b.constant(_roots(np.outer(numbers, np.arange(columns)), order), dtype)
        for numbers in (np.arange(0, rows, step), np.arange(step))
    )
    shape = (rows // step, step, columns)
    (product,) = b.insert("core.mul", [coarse[:, None], fine], [TensorType(dtype, shape)])
    return core.reshape(product, (rows, columns))


def _as_convolution(x: Tensor) -> Tensor:
    """Bluestein's algorithm."""
    b, length = x.builder, _length(x)
    padded = min(factor << ((2 * length - 2) // factor).bit_length() for factor in (1, 3, 5))
    chirp = _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spread = core.pad_along(x * b.constant(chirp, x.dtype), x.rank - 1, 0, padded - length)
    convolved = fft(fft(spread) * b.constant(np.fft.fft(kernel), x.dtype), inverse=True)
    return convolved[..., :length] * b.constant(chirp, x.dtype)


@rules.on("rfft")
def transform_real_rows(b: Builder, op: Op) -> Tensor:
    (x,) = b.operands(op)
    length = _length(x)
    if _fits_in_halves(length):
        return _call(x, "from_reals", length, complex_dtype(x.dtype), length // 2 + 1)
    return fft(core.make_complex(x, b.zeros((), x.dtype)))[..., : length // 2 + 1]


@rules.on("irfft")
def transform_to_real_rows(b: Builder, op: Op) -> Tensor:
    (x,), length = b.operands(op), op.attrs["length"]
    if _fits_in_halves(length):
        return _call(x, "to_reals", length, real_dtype(x.dtype), length)
    negative_frequencies = core.reverse(x[..., 1 : (length + 1) // 2], [-1])
    scaled: Tensor = core.real(fft(core.concat([core.conj(x), negative_frequencies], -1))) / length
    return scaled
