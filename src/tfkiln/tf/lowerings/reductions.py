"""Reductions and scans."""

from collections.abc import Callable

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.reductions import Reduction
from tfkiln.ir import DType, Op, Shape
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, F64, I32, I64, U64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import distinct_axes, positions, ranked, static_int, widened

_REDUCTIONS: dict[str, Reduction] = {
    "Sum": "sum",
    "Prod": "prod",
    "Max": "max",
    "Min": "min",
    "Any": "any",
    "All": "all",
}


@lowers(*_REDUCTIONS)
def reduce(b: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool, op: Op) -> Tensor:
    user = op.result.sole_user
    if op.kind == "Sum" and (keep_dims or (user and user.kind == "Reshape")) and (shape := _shape_with_ones_at(axes)):
        return core.summed_to(ranked(x, len(shape), "the gradient"), shape)
    return core.reduce(x, _REDUCTIONS[op.kind], distinct_axes(x, axes), keep_dims)


def _shape_with_ones_at(axes: Tensor) -> Shape | None:
    """The shape behind axes that BroadcastGradientArgs lists, where open sizes decide which of its axes have size 1."""
    cast = axes.producer("cast")
    listing = cast.operands[0] if cast else axes.value
    found = listing.producer("core.nonzero")
    test = found and found.operands[0].producer("core.equal")
    if test is None or axes.builder.wrap(test.operands[1]).splat != 1:
        return None
    sizes = test.operands[0].producer("core.dims")
    return sizes.attrs["values"] if sizes else None


@lowers("Mean")
def mean(b: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    listed = distinct_axes(x, axes)
    if not x.dtype.is_integer:
        return core.mean(x, listed, keep_dims)
    total = core.reduce(x.astype(I64 if x.dtype.kind == "int" else U64), "sum", listed, keep_dims)
    count = b.tensor(product(x.shape[axis] for axis in listed), total.dtype)
    return (total / core.maximum(count, 1)).astype(x.dtype)


@lowers("EuclideanNorm")
def euclidean_norm(b: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool) -> Tensor:
    wide = widened(x)
    squares = core.reduce(core.real(wide * core.conj(wide)), "sum", distinct_axes(x, axes), keep_dims)
    return core.sqrt(squares.astype(F64) if x.dtype.is_integer else squares).astype(x.dtype)


@lowers("ArgMax", "ArgMin")
def arg_extreme(b: Builder, x: Tensor, axis: Tensor, *, output_type: DType, op: Op) -> Tensor:
    along = core.normal_axis(static_int(axis), x.rank)
    b.require(1, "<=", x.shape[along], "axis {} of shape {} is empty", along, x.shape)
    x = x.astype(I32) if x.dtype == BOOL else x
    return core.arg_reduce(x, "max" if op.kind == "ArgMax" else "min", along).astype(output_type)


def _scan(
    x: Tensor, axis: Tensor, inclusive: Callable[[Tensor, int], Tensor], first: float, exclusive: bool, reverse: bool
) -> Tensor:
    along = core.normal_axis(static_int(axis), x.rank)
    flipped = [along] if reverse else []
    totals = inclusive(core.reverse(x, flipped), along)
    if exclusive:
        totals = core.slice_along(core.pad_along(totals, along, 1, 0, first), along, 0, x.shape[along])
    return core.reverse(totals, flipped)


@lowers("Cumsum")
def cumsum(b: Builder, x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    return _scan(x, axis, lambda x, along: core.cumulative(x, "sum", along), 0, exclusive, reverse)


@lowers("Cumprod")
def cumprod(b: Builder, x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    return _scan(x, axis, lambda x, along: core.cumulative(x, "prod", along), 1, exclusive, reverse)


@lowers("CumulativeLogsumexp")
def cumulative_logsumexp(b: Builder, x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    return _scan(widened(x), axis, _running_logsumexp, x.dtype.lowest, exclusive, reverse).astype(x.dtype)


def _running_logsumexp(x: Tensor, axis: int) -> Tensor:
    """A scan by doubling. Subtracting one maximum for the whole axis would let the early entries underflow."""
    b, size = x.builder, x.shape[axis]
    steps = positions(b, x.shape, axis)

    def double(gap: Tensor, totals: Tensor) -> list[Tensor]:
        earlier = core.select(steps >= gap, core.gather(totals, b.iota(size) - gap, axis), x.dtype.lowest)
        # In opposite orders, so that each of two that tie gets its share of a gradient.
        low, high = core.minimum(earlier, totals), core.maximum(totals, earlier)
        return [gap * 2, core.select(abs(high) < x.dtype.highest, high + core.log1p(core.exp(low - high)), high)]

    totals: Tensor = core.while_loop(b, lambda gap, _: gap < size, double, [b.constant(1, I32), x])[1]
    return totals
