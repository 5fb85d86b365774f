"""In a `.tflite` file, the grid of a tensor is part of its type."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tfkiln.core import Builder
from tfkiln.core.quantized import LEVEL_TYPES, Grid
from tfkiln.ir import Array, DType, Function, Op, Role, TensorType, Value
from tfkiln.ir.dtypes import dtype_named
from tfkiln.passes.loops.carried_values import suppliers
from tfkiln.passes.quantize.ends import grid_at_an_end

_ENDS = "tfl.grids"
_PASS_LEVELS_ON = """
    broadcast_to concatenation dynamic_update_slice expand_dims gather maximum minimum reshape reverse_v2 select_v2
    slice split squeeze strided_slice transpose
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Quantized(DType):
    """Integers that stand for (value - zero_point) * scale. `scales` has the tensor's rank, or is a scalar."""

    scales: Array = field(default_factory=lambda: np.ones(()), compare=False)
    zero_point: int = 0

    @property
    def varying_axes(self) -> list[int]:
        return [axis for axis, count in enumerate(self.scales.shape) if count > 1]

    @property
    def grid(self) -> Grid:
        return Grid(float(self.scales.flat[0]), self.zero_point, dtype_named(self.name))


def quantized(levels: DType, scales: Array | float, zero_point: int = 0) -> Quantized:
    scales, storage = np.asarray(scales, np.float32), f"{levels.name[0]}{levels.bits}"
    mlir = f"!quant.uniform<{storage}:f32, {float(scales.flat[0]):e}:{zero_point}>" if scales.size == 1 else levels.mlir
    return Quantized(levels.name, levels.kind, levels.bits, mlir, scales=scales, zero_point=zero_point)


def put_on_grid(value: Value, grid: Grid) -> Value:
    value.type = TensorType(quantized(grid.dtype, grid.scale, grid.zero_point), value.type.dims)
    return value


def constant(b: Builder, array: Array, dtype: DType) -> Value:
    """One that is shared with no other user."""
    return b.insert("core.constant", [], [TensorType(dtype, array.shape)], {"value": array})[0].value


def note_grids_at_the_ends(function: Function) -> None:
    """Callers need them, and rewrites may leave no op beside an input or an output that has its grid."""
    function.attrs[_ENDS] = tuple(map(grid_at_an_end, (*function.arguments, *function.results)))


def spread_grids(function: Function) -> None:
    """Levels keep their grid through the ops that only move them, through loops and branches, and in variables."""
    for value, grid in zip((*function.arguments, *function.results), function.attrs.pop(_ENDS), strict=False):
        if grid and value.type.dtype == grid.dtype:
            put_on_grid(value, grid)
    for op in function.walk():
        if op.regions or op.role is Role.TERMINATOR or op.kind in (*_PASS_LEVELS_ON, "assign_variable"):
            b = Builder(function, before=op)
            op.set_operands(
                constant(b, x.constant, x.type.dtype) if x.constant is not None and x.type.dtype in LEVEL_TYPES else x
                for x in op.operands
            )
    neighbours: dict[Value, list[Value]] = {}
    for group in _sharing_levels(function):
        for value in group:
            neighbours.setdefault(value, []).extend(group)
    pending = [value for value in neighbours if isinstance(value.type.dtype, Quantized)]
    while pending:
        dtype = (value := pending.pop()).type.dtype
        for other in neighbours[value]:
            if other.type.dtype == dtype_named(dtype.name):
                other.type = TensorType(dtype, other.type.dims)
                pending.append(other)


def _sharing_levels(function: Function) -> Iterator[list[Value]]:
    variables: dict[str, list[Value]] = {}
    for op in function.walk():
        if op.regions:
            yield from (_in_place(op, place) for place in range(len(op.results)))
        elif op.kind in ("read_variable", "assign_variable") and (handle := op.operands[0].op):
            variables.setdefault(handle.attrs["shared_name"], []).extend([*op.operands[1:], *op.results])
        elif op.kind in _PASS_LEVELS_ON:
            yield [x for x in (*op.operands, *op.results) if x.type.dtype.name in ("int8", "uint8", "int16")]
    yield from variables.values()


def _in_place(op: Op, place: int) -> list[Value]:
    arguments = [block.arguments[place] for block in op.blocks if op.role is Role.LOOP]
    return [op.results[place], *arguments, *(supplier.operands[place] for supplier in suppliers(op))]
