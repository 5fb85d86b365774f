"""StableHLO's gathers, scatters, windows and random bits, as LiteRT's kernels compute them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.indexing import Combine
from tfkiln.core.random import Philox, halves, joined
from tfkiln.core.reductions import Reduction
from tfkiln.ir import Dim, DType, Shape
from tfkiln.ir.dims import ceil_div, max_dim, product
from tfkiln.ir.dtypes import BOOL, I32, I64, U32, U64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect, static_ints

_REDUCTIONS: dict[str, Reduction] = {"add": "sum", "mul": "prod", "min": "min", "max": "max"}
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA


@dataclass(frozen=True)
class _Slices:
    """Slices of `x` as rows of a matrix. The axes that are indexed or cut come first, and are merged."""

    x: Tensor
    starts: dict[int, Tensor]
    """For each indexed axis, where each slice of the batch begins."""
    batch: Shape
    sizes: Shape

    @staticmethod
    def of(x: Tensor, indices: Tensor, vector_axis: int, axes: Sequence[int], sizes: Sequence[Dim]) -> "_Slices":
        expect(0 <= vector_axis <= indices.rank and len(sizes) == x.rank, "the slices do not fit the operand")
        vectors = indices[..., None] if vector_axis == indices.rank else core.move_axis(indices, vector_axis, -1)
        expect(vectors.shape[-1] == len(axes) and {*axes} <= {*range(x.rank)}, "the indices do not fit the operand")
        starts = {axis: vectors[..., place].astype(I64) for place, axis in enumerate(axes)}
        return _Slices(x, starts, vectors.shape[:-1], tuple(sizes))

    @property
    def moving(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes) if axis in self.starts or size != self.x.shape[axis]]

    @property
    def order(self) -> list[int]:
        return [*self.moving, *(axis for axis in range(self.x.rank) if axis not in self.moving)]

    def matrix(self) -> Tensor:
        moved, count = core.transpose(self.x, self.order), len(self.moving)
        return core.reshape(moved, (product(moved.shape[:count]), *moved.shape[count:]))

    def rows(self, clamps: bool) -> Tensor:
        """For the batch and then each moving axis. Without clamping, a row outside `x` is -1."""
        b = self.x.builder
        rows = b.zeros(self.batch, I64)
        for place, axis in enumerate(self.moving):
            extent, size = self.x.shape[axis], self.sizes[axis]
            start = self.starts.get(axis) or b.zeros(self.batch, I64)
            start = core.maximum(core.minimum(start, extent - size), 0) if clamps else start
            index = core.reshape(start, (*self.batch, *[1] * (place + 1))) + b.iota(size, I64)
            inside = (rows[..., None] >= 0) & (index >= 0) & (index < extent)
            rows = (
                rows[..., None] * extent + index
                if clamps
                else core.select(inside, rows[..., None] * extent + index, -1)
            )
        return rows


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _batch_first(rank: int, window_axes: Sequence[int]) -> list[int]:
    expect(len({*window_axes} & {*range(rank)}) == len(window_axes), "the slices' axes do not fit the result")
    return [*(axis for axis in range(rank) if axis not in window_axes), *window_axes]


@lowers("_LiteRtGather")
def gather(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    *,
    index_vector_dim: int,
    slice_sizes: Sequence[int],
    start_index_map: Sequence[int] = (),
    offset_dims: Sequence[int] = (),
    collapsed_slice_dims: Sequence[int] = (),
) -> Tensor:
    slices = _Slices.of(x, indices, index_vector_dim, start_index_map, slice_sizes)
    rank, kept = len(slices.batch), [size for axis, size in enumerate(slice_sizes) if axis not in collapsed_slice_dims]
    found = core.gather(slices.matrix(), slices.rows(clamps=True))
    found = core.transpose(found, [*range(rank), *(rank + axis for axis in _inverse(slices.order))])
    found = core.reshape(found, (*slices.batch, *kept))
    return core.transpose(found, _inverse(_batch_first(found.rank, offset_dims)))


@lowers("_LiteRtScatter")
def scatter(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    combine: Combine,
    index_vector_dim: int,
    scatter_dims_to_operand_dims: Sequence[int] = (),
    update_window_dims: Sequence[int] = (),
    inserted_window_dims: Sequence[int] = (),
) -> Tensor:
    updates = core.transpose(updates, _batch_first(updates.rank, update_window_dims))
    sizes = list(updates.shape[updates.rank - len(update_window_dims) :])
    for axis in sorted(inserted_window_dims):
        sizes.insert(axis, 1)
    slices = _Slices.of(x, indices, index_vector_dim, scatter_dims_to_operand_dims, sizes)
    rank, matrix, rows = len(slices.batch), slices.matrix(), core.flatten(slices.rows(clamps=False))
    updates = core.transpose(
        core.reshape(updates, (*slices.batch, *sizes)), [*range(rank), *(rank + a for a in slices.order)]
    )
    matrix = core.scatter(matrix, rows, core.reshape(updates, (rows.size, *matrix.shape[1:])), combine)
    return core.transpose(core.reshape(matrix, [x.shape[axis] for axis in slices.order]), _inverse(slices.order))


@lowers("_LiteRtReduceWindow")
def reduce_window(b: Builder, x: Tensor, first: Tensor, *geometry: Tensor, combine: str) -> Tensor:
    """One axis at a time, which each of the combinations allows."""
    window, strides, dilations = map(static_ints, geometry)
    expect(len(window) == len(strides) == len(dilations) == x.rank, "there must be one size of window for each axis")
    expect(min(*window, *strides, *dilations) > 0, "windows, strides and dilations must be positive")
    dtype, kind = x.dtype, _REDUCTIONS[combine]
    x, first = (value.astype(I32) if dtype == BOOL else value for value in (x, first))
    for axis, (size, stride, gap) in enumerate(zip(window, strides, dilations, strict=True)):
        if (size, stride) != (1, 1):
            count = max_dim((x.shape[axis] - (size - 1) * gap - 1) // stride + 1, 0)
            x = core.reduce(
                core.gather(x, b.iota(count)[:, None] * stride + b.iota(size) * gap, axis), kind, [axis + 1]
            )
    return b.elementwise(combine, x, first).astype(dtype)


@lowers("_LiteRtRandomBits")
def random_bits(b: Builder, state: Tensor, shape: Tensor, *, algorithm: str, dtype: DType) -> list[Tensor]:
    """`state` is a key and a counter, and for Philox perhaps the counter's high half. Gives the next state too."""
    expect(state.dtype == U64 and state.shape in ((2,), (3,)), "a generator's state is two or three uint64 values")
    sizes, key, counter = b.dims(shape), state[0], state[1]
    count = product(sizes) * (dtype.bits // 32)
    blocks = ceil_div(count, 2 if algorithm == "THREEFRY" else 4)
    if algorithm == "THREEFRY":
        words = _threefry(key, counter + b.iota(blocks).astype(U64))
    else:
        words = Philox(key, counter, state[2] if state.size == 3 else key).blocks(b.iota(blocks))
    bits = core.flatten(words)[:count]
    bits = joined(bits[::2], bits[1::2]) if dtype.bits == 64 else bits
    following = core.concat([state[:1], state[1:2] + b.from_dims(blocks).astype(U64), state[2:]], 0)
    return [following, core.reshape(bits.astype(dtype), sizes)]


def _threefry(key: Tensor, counters: Tensor) -> Tensor:
    """Threefry-2x32 with 20 rounds: two words for each counter, along a new last axis."""
    keys = [*halves(key)]
    keys.append(keys[0] ^ keys[1] ^ key.builder.constant(_THREEFRY_PARITY, U32))
    left, right = (half + part for half, part in zip(halves(counters), keys, strict=False))
    for group in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = (right << rotation | right >> 32 - rotation) ^ left
        left, right = left + keys[group % 3], right + keys[(group + 1) % 3] + group
    return core.stack([left, right], -1)
