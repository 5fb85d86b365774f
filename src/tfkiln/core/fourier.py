"""Fourier transforms of the last axis.

They expand to real matrix products: Cooley and Tukey's splitting where the length has small factors, and Bluestein's
convolution where it has a large one or is not known.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tfkiln.core.builder import Builder
from tfkiln.core.definitions import define, same_type
from tfkiln.core.elementwise import ceil, complex_dtype, cos, imag, make_complex, minimum, real, real_dtype, sin
from tfkiln.core.layout import concat, conform, move_axis, pad_along, reshape, reverse
from tfkiln.core.linear import matmul
from tfkiln.core.tensor import Tensor
from tfkiln.ir import Dim, DType, TensorType
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F64, I64

_LARGEST_FACTOR = 64


@dataclass(frozen=True)
class _Parts:
    """A complex tensor as its real and imaginary parts, which every target can compute with."""

    real: Tensor
    imag: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> _Parts:
        return _Parts(function(self.real), function(self.imag))

    def times(self, other: _Parts, multiply: Callable[[Tensor, Tensor], Tensor] = Tensor.__mul__) -> _Parts:
        if self.imag.splat == 0:
            return other.map(lambda part: multiply(self.real, part))
        return _Parts(
            multiply(self.real, other.real) - multiply(self.imag, other.imag),
            multiply(self.real, other.imag) + multiply(self.imag, other.real),
        )

    def conjugate(self) -> _Parts:
        return _Parts(self.real, -self.imag)


def _roots_of_unity(powers: Tensor, order: Dim, dtype: DType) -> _Parts:
    """exp(-2 pi i powers / order). Where they are constants, they are worked out in double precision."""
    b = powers.builder
    if powers.constant is not None and isinstance(order, int):
        angles = powers.constant % order * (-2 * math.pi / order)
        return _Parts(b.constant(np.cos(angles), dtype), b.constant(np.sin(angles), dtype))
    cycles = (powers % order).astype(dtype) / order
    return _Parts(cos(cycles * (2 * math.pi)), sin(cycles * (-2 * math.pi)))


def _steps(b: Builder, count: Dim) -> Tensor:
    return b.constant(np.arange(count), I64) if isinstance(count, int) else b.iota(count, I64)


def _twiddles(b: Builder, rows: Dim, columns: Dim, order: Dim, dtype: DType) -> _Parts:
    if isinstance(rows, int) and isinstance(columns, int):
        return _roots_of_unity(b.constant(np.outer(np.arange(rows), np.arange(columns)), I64), order, dtype)
    return _roots_of_unity(_steps(b, rows)[:, None] * _steps(b, columns), order, dtype)


def _factors(length: int) -> list[int] | None:
    """Splits `length` into a few factors of similar size, none too large for a dense matrix."""
    if length <= _LARGEST_FACTOR:
        return [length]
    ideal = length ** (1 / math.ceil(math.log(length, _LARGEST_FACTOR)))
    divisors = [divisor for divisor in range(2, _LARGEST_FACTOR + 1) if length % divisor == 0]
    if not divisors:
        return None
    first = min(divisors, key=lambda divisor: abs(math.log(divisor / ideal)))
    rest = _factors(length // first)
    return rest and [first, *rest]


def _split_transform(x: _Parts, factors: Sequence[Dim]) -> _Parts:
    """Cooley and Tukey's transform of the rows of a matrix, whose length is the product of `factors`."""
    b, dtype, (count, length) = x.real.builder, x.real.dtype, x.real.shape
    first, rest = factors[0], product(factors[1:])
    dense = _twiddles(b, first, first, first, dtype)
    if len(factors) == 1:
        return x.times(dense, matmul)

    def swapped(part: Tensor, rows: Dim, columns: Dim) -> Tensor:
        return move_axis(reshape(part, (count, rows, columns)), 1, 2)

    x = x.map(lambda part: swapped(part, first, rest) if part.splat != 0 else b.zeros((count, rest, first), dtype))
    x = x.times(dense, matmul).times(_twiddles(b, rest, first, length, dtype))
    x = _split_transform(x.map(lambda part: reshape(swapped(part, rest, first), (count * first, rest))), factors[1:])
    return x.map(lambda part: reshape(swapped(part, first, rest), (count, length)))


def _chirp_transform(x: _Parts) -> _Parts:
    b, dtype, length = x.real.builder, x.real.dtype, x.real.shape[1]
    if isinstance(length, int):
        factors: Sequence[Dim] = _factors(1 << (2 * length).bit_length()) or ()
    else:
        factors = [b.dim(ceil(b.tensor(2 * length, F64) ** (1 / 3)).astype(I64) + 1)] * 3
    padded = product(factors)
    b.require(2 * length, "<=", padded, "a transform of length {} is too long", length)
    steps, around = _steps(b, length), _steps(b, padded)
    distance = minimum(around, padded - around)
    chirp = _roots_of_unity(steps * steps, 2 * length, dtype)
    kernel = _roots_of_unity((distance * distance)[None], 2 * length, dtype).conjugate()
    spectrum = _split_transform(x.times(chirp).map(lambda part: pad_along(part, 1, 0, padded - length)), factors)
    convolved = _split_transform(spectrum.times(_split_transform(kernel, factors)).conjugate(), factors).conjugate()
    return convolved.map(lambda part: part[:, :length] / padded).times(chirp)


def _transform(x: _Parts) -> _Parts:
    b, shape = x.real.builder, x.real.shape
    if shape[-1] == 0:
        return x
    matrix = (product(shape[:-1]), shape[-1])
    rows = x.map(lambda part: b.zeros(matrix, part.dtype) if part.splat == 0 else reshape(part, matrix))
    factors = _factors(shape[-1]) if isinstance(shape[-1], int) else None
    rows = _split_transform(rows, factors) if factors else _chirp_transform(rows)
    return rows.map(lambda part: reshape(part, shape))


def _expand_fft(_: Builder, x: Tensor, inverse: bool) -> Tensor:
    parts = _Parts(real(x), imag(x))
    if inverse:
        parts = _transform(parts.conjugate()).conjugate().map(lambda part: part / x.shape[-1])
    else:
        parts = _transform(parts)
    return make_complex(parts.real, parts.imag)


def _expand_rfft(_: Builder, x: Tensor) -> Tensor:
    half = _transform(_Parts(x, imag(x))).map(lambda part: part[..., : x.shape[-1] // 2 + 1])
    return make_complex(half.real, half.imag)


def _expand_irfft(b: Builder, x: Tensor, length: Dim) -> Tensor:
    """The negative frequencies mirror the positive ones."""
    tails = _Parts(real(x), imag(x)).map(lambda part: reverse(part[..., 1 : (length + 1) // 2], [-1]))
    whole = _Parts(concat([real(x), tails.real], -1), concat([-imag(x), tails.imag], -1))
    return _transform(whole.map(lambda part: conform(part, (*x.shape[:-1], length)))).real / length


define(
    "fft",
    same_type,
    evaluate=lambda x, inverse: (np.fft.ifft if inverse else np.fft.fft)(x) if x.size else x,
    expand=_expand_fft,
)
define(
    "rfft",
    lambda x: TensorType(complex_dtype(x.dtype), (*x.shape[:-1], x.shape[-1] // 2 + 1)),
    evaluate=np.fft.rfft,
    expand=_expand_rfft,
)
define(
    "irfft",
    lambda x, length: TensorType(real_dtype(x.dtype), (*x.shape[:-1], length)),
    evaluate=lambda x, length: np.fft.irfft(x, length),
    expand=_expand_irfft,
)


def fft(x: Tensor, inverse: bool = False) -> Tensor:
    """The complex transform of the last axis. The inverse divides by the length."""
    return x.builder.emit("fft", x, inverse=inverse)


def rfft(x: Tensor) -> Tensor:
    """The transform of a real signal, at the frequencies that are not negative."""
    x.builder.require(1, "<=", x.shape[-1], "cannot transform an empty signal")
    return x.builder.emit("rfft", x)


def irfft(x: Tensor, length: Dim) -> Tensor:
    x.builder.require(1, "<=", length, "cannot transform an empty signal")
    return x.builder.emit("irfft", conform(x, (*x.shape[:-1], length // 2 + 1), "the spectrum"), length=length)
