"""Constants, the ops that cross between sizes and tensors, and the two ops that can fail."""

from typing import Any

import numpy as np

from tfkiln.core.definitions import define
from tfkiln.core.folding import wrapped
from tfkiln.ir import Role, TensorType
from tfkiln.ir.dtypes import BOOL

define("constant", lambda value: TensorType.of(value), Role.CONSTANT, evaluate=lambda value: value)

define(
    "iota",
    lambda size, dtype: TensorType(dtype, (size,)),
    evaluate=lambda size, dtype: np.arange(size).astype(dtype.numpy),
)

# A small integer tensor of dimensions, listed flat in `values`.
define(
    "dims",
    lambda values, shape, dtype: TensorType(dtype, shape),
    evaluate=lambda values, shape, dtype: np.array([wrapped(value, dtype) for value in values], dtype.numpy).reshape(
        shape
    ),
)

# Binds a symbol to an integer scalar. The result is empty: it is there so that its shape can carry the size.
define(
    "size",
    lambda scalar, fresh: TensorType(BOOL, (fresh, 0)),
    evaluate=lambda scalar: np.empty((max(int(scalar), 0), 0), bool),
    data_dependent=True,
)


def _no_results(*_: TensorType, **__: Any) -> list[TensorType]:
    return []


# check(holds, *shown) {message} fails on data; require {left, relation, right, message, shown} fails on sizes alone.
define("check", _no_results, pure=False)
define("require", _no_results, pure=False)
