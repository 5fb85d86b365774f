"""The argmax or the top k of a large dense layer, for which `kernels/best_column.h` reads a quarter of the bytes."""

import numpy as np

from tfkiln.backends.native.select import packing, products
from tfkiln.backends.native.select.calls import Field, Pointer, struct
from tfkiln.backends.native.select.layers import Layer
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.views import view_of
from tfkiln.ir import Array, Op, Value
from tfkiln.ir.dims import product

_FEWEST_WEIGHTS, _FEWEST_COLUMNS = 2**18, 512
_FEWEST_WEIGHTS_FOR_TOP_K, _COLUMNS_FOR_EACH = 2**20, 64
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
        return _select_best_scores(plan, layer)
    *outer, columns = ops[-1].operands[0].type.shape
    view = view_of(ops[-1].operands[0])
    strides = view.strides([product(outer), columns])
    if strides is None or view.start.value is not layer.result or (columns, strides[1]) != (layer.columns, 1):
        return False
    if view.start.offset % columns != 0 or strides[0] % columns != 0:
        return False
    weights = _describe_weights(plan, layer)
    if weights is None:
        return False
    described = struct(
        "kiln_best_column_layer",
        rows=product(outer),
        block_rows=_BLOCK_ROWS,
        x=Pointer(x.start.value, x.start.offset + view.start.offset // columns * x.row),
        x_row=strides[0] // columns * x.row,
        y=ops[-1].result,
        **weights,
    )
    scratch = packing.WIDEST_TILE * depth + _BLOCK_ROWS * (depth + width)
    plan.call("kiln_best_column", described, ops[-1].result, [*layer.ops, *ops], scratch)
    return True


def _select_best_scores(plan: Plan, layer: Layer) -> bool:
    """Only weights that are too many for the caches are worth a second copy."""
    top, x, matrix = layer.result.sole_user, layer.x, layer.matrix
    assert x and matrix
    (depth, width), count = matrix.values.shape, top.attrs["k"] if top and top.name == "core.top_k" else None
    if plan.is_compact or not isinstance(count, int) or not 0 < count * _COLUMNS_FOR_EACH <= width:
        return False
    if depth * width < _FEWEST_WEIGHTS_FOR_TOP_K or layer.result.type.shape[-1] != width or x.step != 1:
        return False
    is_bound_by_arithmetic = isinstance(layer.rows, int) and layer.rows > 2 * _BLOCK_ROWS
    if is_bound_by_arithmetic or (weights := _describe_weights(plan, layer)) is None:
        return False
    whole = struct(rows=layer.rows, x=x.start, x_row=x.row, **weights)
    described = struct("kiln_best_scores_layer", product=whole, count=count, y=layer.result)
    plan.call("kiln_best_scores", described, layer.result, layer.ops, packing.WIDEST_TILE * depth + 4 * count + 16)
    return True


def _describe_weights(plan: Plan, layer: Layer) -> dict[str, Field | Value] | None:
    assert layer.matrix
    exact = plan.once(np.ascontiguousarray, layer.matrix.values.T)
    rounded, doubt = plan.once(_round, exact)
    if not np.isfinite(doubt).all():
        return None
    packed = products.describe_packed(plan, layer, rounded)
    return {"rounded": packed, "doubt": plan.constant(doubt), "exact": plan.constant(exact)}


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
