"""Has ops work on levels themselves, with no way through real numbers. Back ends choose where that serves them."""

from collections.abc import Callable

import numpy as np

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.quantized import Grid, grid_of
from tfkiln.ir import Block, Function, Op, Region, Value
from tfkiln.ir.dtypes import I32
from tfkiln.passes.quantize.units import integer_operands, keeps_grid

_LONGEST_CHAIN = 32


def moved_levels(b: Builder, rounding: Op, wanted: Callable[[Op], bool] = bool) -> Tensor | None:
    """quantise(move(dequantise(q))) -> move(q), for an op that only picks among its operands' elements.

    Operands on other grids are first brought to that of the result.
    """
    op, grid = rounding.operands[0].op, Grid.of(rounding)
    if (
        op is None
        or not _picks_levels(op.results[0])
        or rounding.attrs.get("rounding") == "in_vectors"
        or not wanted(op)
    ):
        return None

    def levels(x: Tensor) -> Tensor:
        source = x.producer("dequantise")
        return (
            b.wrap(source.operands[0])
            if source and Grid.of(source) == grid
            else b.emit("quantise", x, **rounding.attrs)
        )

    read = integer_operands(op)
    operands = [levels(x) if x.value in read else x for x in b.operands(op)]
    if op.kind == "pad":
        operands[1] = b.constant(grid.zero_point, grid.dtype)
    if op.kind == "clamp":
        low, high = grid.levels(np.array([op.attrs["low"], op.attrs["high"]], np.float32)).tolist()
        return core.minimum(core.maximum(operands[0], low), high)
    return b.emit(op.kind, *operands, **op.attrs)


def _picks_levels(value: Value, depth: int = 3) -> bool:
    op = value.op
    if op is None or not op.name.startswith("core.") or not value.sole_user or not keeps_grid(op) or depth == 0:
        return False
    if op.kind == "avg_pool" or op.attrs.get("method") == "bilinear":
        return False
    return all(grid_of(x) or _picks_levels(x, depth - 1) for x in integer_operands(op))


def chain_between_bytes(rounding: Op) -> list[Op] | None:
    """A `dequantise` of bytes and the elementwise ops on it alone, in order, that lead to this `quantise`."""
    chain: list[Op] = []

    def follow(value: Value) -> bool:
        op = value.op
        if value.constant is not None:
            return value.constant.size == 1
        if op is None or op in chain or len(chain) > _LONGEST_CHAIN:
            return op in chain
        definition = core.definition_of(op)
        is_step = definition is not None and definition.elementwise and all(map(follow, op.operands))
        chain.append(op)
        return is_step or op.name == "core.dequantise"

    if rounding.attrs.get("rounding") == "in_vectors" or not follow(rounding.operands[0]):
        return None
    sources = [op for op in chain if op.name == "core.dequantise"]
    is_one_source = len(sources) == 1 and sources[0].result.type.dims == rounding.result.type.dims
    return chain if is_one_source and sources[0].operands[0].type.dtype.bits == 8 else None


def tabulated(b: Builder, rounding: Op, chain: list[Op]) -> Tensor:
    """quantise(f(dequantise(q))) -> table[q]"""
    levels, folding = b.wrap(chain[0].operands[0]), Builder(Function("table", Region(Block())), eager=True)
    lowest = int(levels.dtype.lowest)
    known = {levels.value: folding.constant(np.arange(lowest, lowest + 256), levels.dtype)}
    for op in (*chain, rounding):
        operands = [known.get(x) or folding.constant(np.asarray(x.constant).reshape(())) for x in op.operands]
        known[op.result] = folding.emit(op.kind, *operands, **op.attrs)
    table = b.emit("constant", value=known[rounding.result].constant)
    return core.gather(table, levels.astype(I32) - lowest)
