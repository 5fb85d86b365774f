"""Facts about numbers and their types that many lowerings share."""

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BF16, dtype_named


def truncated(x: Tensor) -> Tensor:
    return x if x.dtype.is_integer else core.select(x < 0, core.ceil(x), core.floor(x))


def is_nan(x: Tensor) -> Tensor:
    return core.not_equal(x, x)


def is_finite(x: Tensor) -> Tensor:
    return abs(x) < x.dtype.highest


def zero_where(condition: Tensor, x: Tensor) -> Tensor:
    return core.select(condition, 0, x)


def unsigned(bits: int) -> DType:
    return dtype_named(f"uint{bits}")


def finite_range(dtype: DType) -> tuple[float, float]:
    if not dtype.is_float:
        return dtype.lowest, dtype.highest
    largest = (2 - 2**-7) * 2.0**127 if dtype == BF16 else float(np.finfo(dtype.numpy).max)
    return -largest, largest
