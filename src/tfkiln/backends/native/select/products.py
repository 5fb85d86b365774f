"""Every matrix product and convolution, for `kernels/dense.h`. They differ in where their weights come from.

Constant weights are packed now. Computed ones are packed by ops, which stand outside any loop that does not change
them. Those that are used once are read where they lie, and packed a piece at a time by the kernel.
"""

import math

import numpy as np

from tfkiln import core
from tfkiln.backends.native.select import packing, sliding
from tfkiln.backends.native.select.calls import Field, Pointer, Struct, struct
from tfkiln.backends.native.select.epilogues import follow_epilogue
from tfkiln.backends.native.select.layers import Layer
from tfkiln.backends.native.select.maps import Operand, matrix_of
from tfkiln.backends.native.select.matrices import Matrix
from tfkiln.backends.native.select.packing import PANEL, Packed, whole_panels
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.views import View, view_of
from tfkiln.backends.native.select.windows import MOST_AXES, Window, usual
from tfkiln.ir import Dim, Op, Shape, Value
from tfkiln.ir.dims import evaluate, product

_FEW_COLUMNS = 4
_FEWEST_CHANNELS_IN_A_PIECE = 32
_KEEP_ZEROS = ("core.reshape", "core.slice", "core.pad", "core.concat", "core.transpose", "core.max_pool")


def find_product(plan: Plan, op: Op) -> Layer | None:
    """The layer that a `core.conv` or a `core.matmul` begins. A product has yet to be given its weights."""
    (x, weights), matrix = op.operands, Matrix.of(op)
    *outer, columns = op.result.type.shape
    window, groups, stack = None, op.attrs.get("groups", 1), product([])
    if op.kind == "conv":
        kernel = weights.type.shape
        if not weights.type.is_static or 0 in kernel or len(kernel) > MOST_AXES + 2:
            return None
        window = Window.of(op, x, tuple(evaluate(taps, {}) for taps in kernel[:-2])).behind()
        if sliding.is_depthwise(op):
            return sliding.find_depthwise(plan, op, window)
        x, depth = window.x, product(kernel[:-1])
        window = None if groups == 1 and all(axis.is_identity for axis in window.axes) else window
    else:
        depth = x.type.shape[-1 - op.attrs["transpose_x"]]
        if len(weights.type.shape) > 2:
            stack, outer = product(outer[:-1]), outer[-1:]
    epilogue = follow_epilogue(plan, op, columns)
    layer = Layer("kiln_dense", op, product(outer), columns, None, epilogue, window, depth, groups, stack, matrix)
    layer.fields["block_rows"] = block_rows(layer)
    if op.kind == "conv":
        layer.x = matrix_of(x, product(x.type.shape[:-1]), x.type.shape[-1])
        layer.fields |= {"groups": groups, "x_group": x.type.shape[-1] // groups, "x_step": 1}
    else:
        _take_left_matrices(plan, layer, x)
    return layer


def _take_left_matrices(plan: Plan, layer: Layer, x: Value) -> None:
    """A transposed operand is read in place only where too few columns use it to pay for turning it."""
    op, shape = layer.op, (layer.stack, layer.rows, layer.depth)
    if op.attrs["transpose_x"]:
        x = core.move_axis(plan.builder(op).wrap(x), -1, -2).value
    start, (matrix, row, step) = _strided(x, shape)
    if step != 1 and (layer.matrix or usual(layer.columns) > 4 * PANEL):
        start, (matrix, row, step) = Pointer(x), (layer.rows * layer.depth, layer.depth, 1)
    layer.x = Operand(start, layer.depth if layer.rows == 1 else row, step)
    layer.fields |= {"groups": layer.stack, "x_step": step}
    if layer.stack != 1:
        layer.fields |= {"is_stack": 1, "x_group": matrix}


def _strided(value: Value, shape: Shape) -> tuple[Pointer, Shape]:
    """Where a stack of matrices begins, and the distances between its matrices, its rows and its columns."""
    view = view_of(value)
    strides = view.strides(shape)
    if strides is None:
        view, strides = View.whole(value), (shape[1] * shape[2], shape[2], 1)
    return view.start, (strides[0], *(1 if size == 1 else at for size, at in zip(shape[1:], strides[1:], strict=True)))


def block_rows(layer: Layer) -> int:
    """As many as leave half of a 512 KiB cache to the weights and results that stream through it. Where the weights
    stay in the nearest cache, so should the rows."""
    depth, columns = usual(layer.depth), usual(layer.columns)
    if depth * columns <= 2**12:
        return 60
    distinct = depth // layer.window.axes[-1].taps if layer.window else depth
    fitting = 2**16 // distinct
    return min(max(fitting - fitting % 30, 60), 180)


def give_weights(plan: Plan, layer: Layer) -> None:
    weights, matrix = layer.op.operands[1], layer.matrix
    if matrix and _has_few_columns(layer):
        _give_columns(plan, layer, matrix)
    elif matrix:
        give_panels(plan, layer, matrix.pack(plan, layer.groups))
    elif layer.op.kind == "conv" or _is_worth_packing(plan, layer, weights):
        _give_computed_panels(plan, layer, weights)
    else:
        _give_strided(plan, layer, weights)
    if layer.window:
        layer.scratch_floats += _patch_floats(layer, layer.window)


def _has_few_columns(layer: Layer) -> bool:
    """Then vectors are filled along the depth instead, if it comes in long enough pieces."""
    piece = layer.depth
    if layer.window:
        width, channels = layer.window.axes[-1], layer.window.channels // layer.groups
        piece = channels * (width.taps if width.dilation == 1 and layer.groups == 1 else 1)
    return usual(layer.columns) // layer.groups <= _FEW_COLUMNS and usual(piece) >= PANEL


def _patch_floats(layer: Layer, window: Window) -> int:
    rows, depth = block_rows(layer), usual(layer.depth)
    are_copied = depth // window.taps < _FEWEST_CHANNELS_IN_A_PIECE
    return 2 * rows * window.taps + (rows + 1 if are_copied else 3) * depth + 3 * PANEL


def describe_weights(plan: Plan, layer: Layer, **fields: Field | Value) -> Struct:
    """`kiln_weights`."""
    bias = layer.epilogue.bias
    padded = None if bias is None else plan.constant(packing.in_panels(bias.reshape(layer.groups, 1, -1)).reshape(-1))
    return struct(depth=layer.depth, columns=layer.columns // layer.groups, bias=padded, **fields)


def describe_packed(plan: Plan, layer: Layer, packed: Packed) -> Struct:
    panels, size = plan.constant(packed.panels), packed.panels[0].nbytes
    return describe_weights(plan, layer, panels=panels, format=packed.format, block=packed.block, panel_bytes=size)


def give_panels(plan: Plan, layer: Layer, packed: Packed) -> None:
    panels, depth = packed.panels, packed.depth
    layer.fields["weights"] = describe_packed(plan, layer, packed)
    layer.fields["weights_group_bytes"] = panels.nbytes // layer.groups if layer.groups > 1 else None
    layer.fields["multiply"] = "kiln_multiply_block"
    if packed.format != "KILN_FLOAT32":
        layer.scratch_floats += packing.WIDEST_TILE * depth
    elif _may_skip_zeros(layer):
        taps = layer.window.taps if layer.window else 1
        layer.fields["multiply"] = "kiln_multiply_sparse"
        layer.scratch_floats += 2 * block_rows(layer) * taps * math.ceil(depth / taps / 64)


def _may_skip_zeros(layer: Layer) -> bool:
    """Whether x comes from a ReLU, and the layer is one that `kiln_multiply_sparse` takes."""
    channels = usual(layer.depth) // (layer.window.taps if layer.window else 1)
    if not layer.matrix or layer.groups > 1 or usual(layer.columns) < 4 * PANEL:
        return False
    if channels % PANEL or channels < 3 * PANEL:
        return False
    x = layer.op.operands[0]
    while view := x.producer(*_KEEP_ZEROS):
        x = view.operands[0]
    clamp, values = x.producer("core.clamp"), layer.matrix.values
    return clamp is not None and clamp.attrs["low"] == 0 and bool(np.isfinite([values.min(), values.max()]).all())


def _give_columns(plan: Plan, layer: Layer, matrix: Matrix) -> None:
    columns = plan.constant(plan.once(packing.aligned, matrix.widened().T))
    layer.fields["weights"] = describe_weights(plan, layer, panels=columns, row_step=1, column_step=layer.depth)
    layer.fields["weights_group_bytes"] = 4 * matrix.values.size // layer.groups
    layer.fields["multiply"] = "kiln_multiply_strided"


def _is_worth_packing(plan: Plan, layer: Layer, weights: Value) -> bool:
    """A loop uses them many times."""
    is_hoisted = plan.place_for(weights, layer.op) is not layer.op
    is_one_matrix = len(weights.type.shape) == 2 and weights.type.is_static and 0 not in weights.type.shape
    return is_hoisted and is_one_matrix and not plan.is_compact and not _has_few_columns(layer)


def _give_computed_panels(plan: Plan, layer: Layer, weights: Value) -> None:
    matrix = plan.builder_for(weights, layer.op).wrap(weights)
    matrix = core.move_axis(matrix, -1, -2) if layer.op.attrs.get("transpose_y") else matrix
    depth, columns = evaluate(layer.depth, {}), evaluate(layer.columns, {}) // layer.groups
    padded = core.pad_along(core.reshape(matrix, (depth, layer.groups, columns)), 2, 0, -columns % PANEL)
    panels = core.move_axis(core.reshape(padded, (depth, layer.groups * whole_panels(columns) // PANEL, PANEL)), 1, 0)
    layer.fields["weights"] = describe_weights(
        plan, layer, panels=panels.value, block=depth, panel_bytes=4 * PANEL * depth
    )
    layer.fields["weights_group_bytes"] = 4 * depth * whole_panels(columns)
    layer.fields["multiply"] = "kiln_multiply_block"


def _give_strided(plan: Plan, layer: Layer, weights: Value) -> None:
    stored: tuple[Dim, ...] = (layer.stack, *weights.type.shape[-2:])
    start, (matrix, first, second) = _strided(weights, stored)
    row, column = (second, first) if layer.op.attrs["transpose_y"] else (first, second)
    steps = {"row_step": row, "column_step": column, "panel_bytes": 4 * PANEL * layer.depth}
    layer.fields["weights"] = describe_weights(plan, layer, panels=start, **steps)
    layer.fields["weights_group_bytes"] = 4 * matrix
    layer.fields["multiply"] = "kiln_multiply_strided"
