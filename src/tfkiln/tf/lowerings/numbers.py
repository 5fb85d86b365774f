"""Facts about numbers and their types that many lowerings share."""

from collections.abc import Sequence

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BF16, F64, dtype_named


def truncated(x: Tensor) -> Tensor:
    return x if x.dtype.is_integer else core.select(x < 0, core.ceil(x), core.floor(x))


def is_nan(x: Tensor) -> Tensor:
    return core.not_equal(x, x)


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < x.dtype.highest


def scale_of(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Roughly the largest magnitude along `axes`, which are kept. Values divided by it can be squared safely."""
    sizes = abs(x)
    limit = 1e300 if sizes.dtype == F64 else 1e37  # Its reciprocal is a normal number too.
    return core.clamp(core.reduce(sizes, "max", axes, keepdims=True), 1 / limit, limit)


def scaled(z: Tensor, factor: Tensor) -> Tensor:
    """`z` times a real factor."""
    return core.make_complex(core.real(z) * factor, core.imag(z) * factor) if z.dtype.is_complex else z * factor


def squared_size(z: Tensor) -> Tensor:
    return core.real(z) * core.real(z) + core.imag(z) * core.imag(z) if z.dtype.is_complex else z * z


def zero_where(condition: Tensor, x: Tensor) -> Tensor:
    return core.select(condition, 0, x)


def unsigned(bits: int) -> DType:
    return dtype_named(f"uint{bits}")


def finite_range(dtype: DType) -> tuple[float, float]:
    if not dtype.is_float:
        return dtype.lowest, dtype.highest
    largest = (2 - 2**-7) * 2.0**127 if dtype == BF16 else float(np.finfo(dtype.numpy).max)
    return -largest, largest
