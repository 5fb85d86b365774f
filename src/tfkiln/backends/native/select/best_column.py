"""The argmax of a large dense layer, which `kernels/best_column.h` finds while reading a quarter of the bytes."""

import numpy as np

from tfkiln.backends.native.select import packing, products
from tfkiln.backends.native.select.calls import Pointer, struct
from tfkiln.backends.native.select.layers import Layer
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.views import view_of
from tfkiln.ir import Array, Op
from tfkiln.ir.dims import product

_FEWEST_WEIGHTS, _FEWEST_COLUMNS = 2**18, 512
_BLOCK_ROWS = 12
_CHUNK = 256  # Columns rounded at a time, which keeps NumPy's temporaries in the cache.


def select_best_column(plan: Plan, layer: Layer) -> bool:
    """If `layer` is used only for the position of the largest element in some of its rows, compute just that."""
    epilogue, matrix, x = layer.epilogue, layer.matrix, layer.x
    if layer.window or epilogue.addend or epilogue.clamp or epilogue.map or not matrix or not x or matrix.bits < 32:
        return False
    depth, width = matrix.values.shape
    if depth * width < _FEWEST_WEIGHTS or width < _FEWEST_COLUMNS:
        return False
    ops = _path_to_argmax(plan, layer)
    if not ops:
        return False
    *outer, columns = ops[-1].operands[0].type.shape
    view = view_of(ops[-1].operands[0])
    strides = view.strides([product(outer), columns])
    if strides is None or view.start.value is not layer.result or (columns, strides[1]) != (layer.columns, 1):
        return False
    if view.start.offset % columns != 0 or strides[0] % columns != 0:
        return False
    exact = plan.once(np.ascontiguousarray, matrix.values.T)
    rounded, doubt = plan.once(_round, exact)
    if not np.isfinite(doubt).all():
        return False
    described = struct(
        "kiln_best_column_layer",
        rows=product(outer),
        block_rows=_BLOCK_ROWS,
        x=Pointer(x.start.value, x.start.offset + view.start.offset // columns * x.row),
        x_row=strides[0] // columns * x.row,
        rounded=products.describe_packed(plan, layer, rounded),
        doubt=plan.constant(doubt),
        exact=plan.constant(exact),
        y=ops[-1].result,
    )
    scratch = packing.WIDEST_TILE * depth + _BLOCK_ROWS * (depth + width)
    plan.call("kiln_best_column", described, ops[-1].result, [*layer.ops, *ops], scratch)
    return True


def _path_to_argmax(plan: Plan, layer: Layer) -> list[Op]:
    ops, x = [], layer.result
    while (op := plan.next_op(x)) and op.name in ("core.reshape", "core.slice", "core.arg_reduce"):
        ops.append(op)
        if op.kind == "arg_reduce":
            return ops if op.attrs == {"kind": "max", "axis": len(x.type.shape) - 1} else []
        x = op.result
    return []


def _round(exact: Array) -> tuple[packing.Packed, Array]:
    """The weights in 8 bits, and `doubt`. It allows for the rounding of both sums as well as that of the weights."""
    columns, depth = exact.shape
    values, scales, doubt = np.empty(exact.shape, np.int8), *np.empty((2, columns), np.float32)
    with np.errstate(all="ignore"):
        for first in range(0, columns, _CHUNK):
            some = slice(first, first + _CHUNK)
            scales[some] = np.maximum(np.abs(exact[some]).max(1), 1e-30) / 127
            steps = exact[some] / scales[some, None]
            values[some] = whole = np.rint(steps)
            doubt[some] = scales[some] * (1.01 * _lengths(steps - whole) + (depth + 8) * 2.0**-22 * _lengths(steps))
    return packing.pack_int8(values.T, scales[None]), doubt


def _lengths(rows: Array) -> Array:
    lengths: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return lengths
