"""Reductions over whole axes and over windows."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from tfkiln import core
from tfkiln.core import Tensor, pooling
from tfkiln.core.reductions import Reduction, identity_of
from tfkiln.core.windows import Padding
from tfkiln.ir import Block, Dim, Op
from tfkiln.ir.dims import max_dim, product, provably_le
from tfkiln.ir.dtypes import BOOL
from tfkiln.tf.lowerings.numbers import is_nan
from tfkiln.tf.lowerings.operands import fixed
from tfkiln.tf.lowerings.xla_ops import padded
from tfkiln.tf.stablehlo.layout import dense_attribute
from tfkiln.tf.stablehlo.lowering import Walk, combiner, rule, spelling, unsupported

_OF_NUMBERS: dict[str | None, Reduction] = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_OF_BOOLS: dict[str | None, Reduction] = {
    **dict.fromkeys(("or", "add", "maximum"), "any"),
    **dict.fromkeys(("and", "multiply", "minimum"), "all"),
}
_JAX_ARG_REDUCTION = (
    "NE 0 0",
    "or 4 5",
    "EQ 0 2",
    "LT 1 3",
    "and 7 8",
    "or 6 9",
    "select 6 0 2",
    "select 10 1 3",
    "return 11 12",
)
"""The region of `jnp.argmax` and of `jnp.argmin`, after its first comparison."""
_PAIRWISE = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "any": "or", "all": "and"}
_MOST_VIEWS = 16


def _kind(region: Block, initial: Sequence[Tensor]) -> Reduction | None:
    """Core's name for this reduction, if it starts from nothing."""
    kind = (_OF_BOOLS if initial[0].dtype == BOOL else _OF_NUMBERS).get(combiner(region))
    return kind if kind and initial[0].splat == identity_of(kind, initial[0].dtype) else None


def _split(operands: Sequence[Tensor], count: int) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs, in the types that they accumulate in, and the initial values."""
    initial = list(operands[count : 2 * count])
    return [x.astype(start.dtype) for x, start in zip(operands, initial, strict=False)], initial


@rule("reduce")
def reduce(walk: Walk, op: Op, *operands: Tensor) -> list[Tensor]:
    (inputs, initial), axes, (region,) = _split(operands, len(op.results)), op.attrs["dimensions"], op.blocks
    if kind := _kind(region, initial):
        return [core.reduce(inputs[0], kind, axes)]
    return _arg_reduction(op, inputs, initial) or _folded(walk, region, inputs, initial, axes)


def _arg_reduction(op: Op, inputs: Sequence[Tensor], initial: Sequence[Tensor]) -> list[Tensor] | None:
    """The first extreme and its position. In JAX, NaN is the most extreme of all."""
    first, *rest = spelling(op.blocks[0])
    if first not in ("GT 0 2", "LT 0 2") or tuple(rest) != _JAX_ARG_REDUCTION:
        return None
    x, axes, iota = inputs[0], op.attrs["dimensions"], op.operands[1].op
    is_position = iota and iota.name.endswith("iota") and [iota.attrs["iota_dimension"]] == axes
    kind: Literal["max", "min"] = "max" if first.startswith("GT") else "min"
    if not is_position or x.dtype == BOOL or (initial[0].splat, initial[1].splat) != (identity_of(kind, x.dtype), 0):
        return None
    extreme, position = core.reduce(x, kind, axes), core.arg_reduce(x, kind, axes[0])
    if x.dtype.is_float:
        position = core.select(is_nan(extreme), core.arg_reduce(is_nan(x).astype(x.dtype), "max", axes[0]), position)
    return [extreme, position.astype(inputs[1].dtype)]


def _folded(
    walk: Walk, region: Block, inputs: Sequence[Tensor], initial: Sequence[Tensor], axes: Sequence[int]
) -> list[Tensor]:
    """Any other reduction is a loop over the elements of `axes`."""
    others = [axis for axis in range(inputs[0].rank) if axis not in axes]
    shape, count = [inputs[0].shape[axis] for axis in others], product(inputs[0].shape[axis] for axis in axes)
    rows = [core.reshape(core.transpose(x, [*sorted(axes), *others]), (count, *shape)) for x in inputs]

    def step(index: Tensor, *totals: Tensor) -> list[Tensor]:
        results = walk.block(region, *totals, *(core.gather(x, index) for x in rows))
        return [core.broadcast_to(result, shape) for result in results]

    return core.for_loop(walk.b, count, step, [core.broadcast_to(start, shape) for start in initial])


class _Axis(NamedTuple):
    """How windows slide along one axis. `gap` dilates the input, and `dilation` the window."""

    size: Dim
    stride: int
    gap: int
    dilation: int
    low: Dim
    high: Dim


_WHOLE = _Axis(1, 1, 1, 1, 0, 0)


def _geometry(op: Op, rank: int) -> list[_Axis]:
    names = "window_dimensions", "window_strides", "base_dilations", "window_dilations"
    lows, highs = dense_attribute(op, "padding", (rank, 2)).T.tolist()
    return list(map(_Axis, *(op.attrs.get(name) or [1] * rank for name in names), lows, highs))


@rule("reduce_window")
def reduce_window(walk: Walk, op: Op, *operands: Tensor) -> list[Tensor]:
    return _over_windows(walk, op.blocks[0], *_split(operands, len(op.results)), _geometry(op, operands[0].rank))


@rule("stablehlo.dynamic_reduce_window")
def dynamic_reduce_window(walk: Walk, op: Op, *operands: Tensor) -> list[Tensor]:
    sizes, *steps, amounts = map(walk.integers, operands[-5:])
    geometry = list(map(_Axis, sizes, *(map(fixed, each) for each in steps), amounts[::2], amounts[1::2]))
    region = walk.program.functions[op.attrs["called_computations"][0]].body
    return _over_windows(walk, region, *_split(operands, len(op.results)), geometry)


def _over_windows(
    walk: Walk, region: Block, inputs: list[Tensor], initial: list[Tensor], geometry: list[_Axis]
) -> list[Tensor]:
    sliding = {axis: each for axis, each in enumerate(geometry) if each != _WHOLE}
    kind, (x, *_) = _kind(region, initial), inputs
    if kind == "max" and _is_pool(geometry):
        return [core.pool(x, "max", *_pool_geometry(geometry))]
    if kind:
        for axis, each in sliding.items():
            x = _reduced_along(x, initial[0], kind, axis, each)
        return [x]
    for axis, each in reversed(sliding.items()):
        inputs = [_windows(x, start, axis, each) for x, start in zip(inputs, initial, strict=True)]
    return _folded(walk, region, inputs, initial, [axis + place for place, axis in enumerate(sliding, 1)])


def average_pool(walk: Walk, total: Op, divisor: Tensor) -> Tensor | None:
    """The result of a `reduce_window` divided by `divisor`, if that is the mean of each window without its padding."""
    (x, *_), initial = _split([walk[value] for value in total.operands], len(total.results))
    geometry = _geometry(total, x.rank)
    if _kind(total.blocks[0], initial) != "sum" or not _is_pool(geometry) or divisor.constant is None:
        return None
    window, strides, padding = _pool_geometry(geometry)
    if any(pair != (0, 0) for pair in padding):
        counts = pooling.window_counts(x, window, strides, padding).constant
    else:
        counts = np.asarray(math.prod(window))
    is_mean = counts is not None and (counts == divisor.constant).all()
    return core.pool(x, "avg", window, strides, padding) if is_mean else None


def _pool_geometry(geometry: Sequence[_Axis]) -> tuple[Sequence[int], Sequence[int], Padding]:
    window, strides, _, _, lows, highs = zip(*geometry[1:-1], strict=True)
    return window, strides, tuple(zip(lows, highs, strict=True))


def _is_pool(geometry: Sequence[_Axis]) -> bool:
    """Over (batch, *spatial, channels), with padding that no window lies wholly in."""
    return (
        len(geometry) in (3, 4, 5)
        and geometry[0] == geometry[-1] == _WHOLE
        and all(isinstance(each.size, int) and each.gap == each.dilation == 1 for each in geometry)
        and all(
            provably_le(0, pad) and provably_le(pad + 1, each.size)
            for each in geometry
            for pad in (each.low, each.high)
        )
    )


def _reduced_along(x: Tensor, fill: Tensor, kind: Reduction, axis: int, how: _Axis) -> Tensor:
    size = x.shape[axis]
    if kind != "any" and kind != "all" and how[:4] == (size, 1, 1, 1):
        if (how.low, how.high) == (size - 1, 0):
            return core.cumulative(x, kind, axis)
        if (how.low, how.high) == (0, size - 1):
            return core.reverse(core.cumulative(core.reverse(x, [axis]), kind, axis), [axis])
    if not isinstance(how.size, int) or how.size > _MOST_VIEWS:
        return core.reduce(_windows(x, fill, axis, how), kind, [axis + 1])
    x, count = _padded_along(x, fill, axis, how)
    views = (core.slice_along(x, axis, tap * how.dilation, count, how.stride) for tap in range(how.size))
    return functools.reduce(functools.partial(x.builder.elementwise, _PAIRWISE[kind]), views)


def _padded_along(x: Tensor, fill: Tensor, axis: int, how: _Axis) -> tuple[Tensor, Dim]:
    """Also gives the number of windows."""
    amounts = (core.with_dim((0,) * x.rank, axis, amount) for amount in (how.low, how.high, how.gap - 1))
    x = padded(x, fill, *amounts)
    return x, max_dim((x.shape[axis] - (how.size - 1) * how.dilation - 1) // how.stride + 1, 0)


def _windows(x: Tensor, fill: Tensor, axis: int, how: _Axis) -> Tensor:
    """`axis` becomes two: the windows, and the elements of each."""
    b, (x, count) = x.builder, _padded_along(x, fill, axis, how)
    return core.gather(x, b.iota(count)[:, None] * how.stride + b.iota(how.size) * how.dilation, axis)


@rule("select_and_scatter")
def select_and_scatter(walk: Walk, op: Op, x: Tensor, source: Tensor, initial: Tensor) -> Tensor:
    """The gradient of a maximum or a minimum over windows."""
    select, scatter = op.blocks
    if spelling(select) not in (("GE 0 1", "return 2"), ("LE 0 1", "return 2")) or combiner(scatter) != "add":
        raise unsupported("a select_and_scatter that is not the gradient of a pool")
    x = x if spelling(select)[0].startswith("GE") else -x
    window, strides, _, _, lows, highs = zip(*_geometry(op, x.rank), strict=True)
    geometry = window, strides, tuple(zip(lows, highs, strict=True))
    views = list(pooling.window_views(x[None, ..., None], x.dtype.lowest, *geometry))
    holders = pooling.first_holders(views, functools.reduce(core.maximum, views))
    pieces = [core.select(holds, source[None, ..., None], 0) for holds in holders]
    return pooling.overlap_add(pieces, x.shape, *geometry)[0, ..., 0] + initial
