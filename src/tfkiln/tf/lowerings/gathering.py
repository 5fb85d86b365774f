"""Ops that read at positions which data gives, or that find such positions."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Shape
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import BOOL, I32, I64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import (
    as_index,
    check_indices,
    expect,
    fixed,
    positions,
    ranked,
    static_int,
    with_trailing_axes,
)


def checked_gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis = core.normal_axis(axis, x.rank)
    if batch_dims < 0:
        batch_dims += indices.rank
    expect(0 <= batch_dims <= min(axis, indices.rank), f"cannot gather on axis {axis} with {batch_dims} batch axes")
    check_indices(indices, x.shape[axis])
    return core.gather(x, as_index(indices), axis, batch_dims)


@lowers("Gather", "GatherV2")
def gather(b: Builder, x: Tensor, indices: Tensor, axis: Tensor | None = None, *, batch_dims: int = 0) -> Tensor:
    return checked_gather(x, indices, static_int(axis) if axis else 0, batch_dims)


def flat_positions(indices: Tensor, shape: Shape, checked: bool = True) -> tuple[Tensor, Shape]:
    """Coordinates along the last axis as row numbers, with the shape that has those rows.

    Unless `checked`, coordinates out of range give row -1.
    """
    b, indices = indices.builder, as_index(indices)
    expect(indices.rank > 0, "indices cannot be a scalar")
    depth = fixed(indices.shape[-1])
    expect(depth <= len(shape), f"indices with {depth} coordinates do not fit shape {list(shape)}")
    rows, inside = b.zeros(indices.shape[:-1], indices.dtype), b.constant(True)
    for axis, extent in enumerate(shape[:depth]):
        coordinate = indices[..., axis]
        rows = rows * extent + coordinate if axis else coordinate
        if checked:
            check_indices(coordinate, extent)
        else:
            inside = inside & (coordinate >= 0) & (coordinate < extent)
    return rows if checked else core.select(inside, rows, -1), (product(shape[:depth]), *shape[depth:])


@lowers("GatherNd")
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, bad_indices_policy: str = "") -> Tensor:
    checked = bad_indices_policy != "IGNORE"
    rows, shape = flat_positions(indices, x.shape, checked)
    picked = core.gather(core.reshape(x, shape), rows)
    if checked:
        return picked
    return core.select(with_trailing_axes(rows >= 0, picked.rank), picked, b.zeros((), x.dtype))


@lowers("OneHot")
def one_hot(b: Builder, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int) -> Tensor:
    spread = core.expand_dims(as_index(indices), axis)
    axis = core.normal_axis(axis, spread.rank)
    classes = positions(b, core.with_dim(spread.shape, axis, b.dim(depth)), axis).astype(spread.dtype)
    return core.select(core.equal(spread, classes), ranked(on, 0, "on_value"), ranked(off, 0, "off_value"))


def coordinates(rows: Tensor, shape: Shape | list[Tensor]) -> list[Tensor]:
    """The coordinates of row-major positions, as one tensor for each axis."""
    found = []
    for extent in reversed(shape[1:]):
        found.append(core.rem(rows, extent))
        rows = rows / extent
    return [rows, *reversed(found)]


@lowers("Where")
def where(b: Builder, x: Tensor) -> Tensor:
    found = core.nonzero(core.flatten(x if x.dtype == BOOL else core.not_equal(x, 0))).astype(I64)
    return core.stack(coordinates(found, x.shape), 1) if x.rank else b.zeros((*found.shape, 0), I64)


@lowers("UnravelIndex")
def unravel_index(b: Builder, indices: Tensor, dims: Tensor) -> Tensor:
    b.check(ranked(dims, 1, "the shape") > 0, "the shape's sizes must be positive")
    b.check((indices >= 0) & (indices < core.reduce(dims, "prod")), "an index is out of range for shape {}", dims)
    return core.stack(coordinates(indices, [dims[axis] for axis in range(fixed(dims.shape[0]))]))


@lowers("InvertPermutation")
def invert_permutation(b: Builder, x: Tensor) -> Tensor:
    (size,) = ranked(x, 1).shape
    inverse = core.scatter(b.full([size], -1, x.dtype), x, b.iota(size, x.dtype))
    b.check(inverse >= 0, "the input is not a permutation")
    return inverse


def _layout_order(source: str, target: str) -> list[int]:
    expect(sorted(source) == sorted(target), f"{target} is not a permutation of {source}")
    return [source.index(letter) for letter in target]


@lowers("DataFormatDimMap")
def map_axes(b: Builder, axes: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    return core.gather(b.constant(_layout_order(dst_format, src_format), axes.dtype), axes % len(src_format))


@lowers("DataFormatVecPermute")
def permute_by_layout(b: Builder, x: Tensor, *, src_format: str, dst_format: str) -> Tensor:
    if fixed(x.shape[0]) == len(src_format) - 2:  # The spatial axes alone.
        src_format, dst_format = (layout.replace("N", "").replace("C", "") for layout in (src_format, dst_format))
    x = core.conform(x, (len(src_format), *x.shape[1:]))
    return core.gather(x, b.constant(_layout_order(src_format, dst_format), I32))
