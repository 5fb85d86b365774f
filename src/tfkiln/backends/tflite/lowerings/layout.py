"""Ops that rearrange elements. Operands are constants wherever open sizes allow it, since XNNPACK takes no others."""

from collections.abc import Sequence
from itertools import pairwise

from tfkiln import core
from tfkiln.backends.tflite.lowering import MOVABLE, lowers
from tfkiln.backends.tflite.vocabulary import UNFUSED, tfl, vector
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim, Op, Shape, TensorType
from tfkiln.ir.dims import ceil_div, product
from tfkiln.ir.dtypes import BOOL, F32, I32, I64

HIGHEST_RANK = 5
_MOST_SPLITS = 4


def around(x: Tensor, axis: int) -> Tensor:
    """`x` with three axes, `axis` in the middle. This is how an op goes through a high rank one axis at a time."""
    return core.reshape(x, [product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])])


def _back(middle: Tensor, x: Tensor, axis: int) -> Tensor:
    return core.reshape(middle, core.with_dim(x.shape, axis, middle.shape[1]))


def lower_reshape(b: Builder, out: TensorType, x: Tensor) -> Tensor:
    """Not in the table: reshapes wait until other lowerings have made theirs, so that they can merge."""
    shape, open_axes = out.shape, [axis for axis, dim in enumerate(out.shape) if not isinstance(dim, int)]
    if not shape:
        return tfl("reshape", out, x, new_shape=())
    if not open_axes or (len(open_axes) == 1 and 0 not in shape):
        return tfl("reshape", out, x, vector(b, [dim if isinstance(dim, int) else -1 for dim in shape]))
    if x.type.dims is None:
        return tfl("reshape", out, x, vector(b, shape))
    if added := _extra_ones(shape, x.shape):
        for axis in added:
            wider = TensorType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis:]))
            x = tfl("expand_dims", wider, x, b.constant(axis, I32))
        return x
    if dropped := _extra_ones(x.shape, shape):
        return tfl("squeeze", out, x, squeeze_dims=tuple(dropped))
    return tfl("reshape", out, x, vector(b, shape))


def _extra_ones(longer: Shape, shorter: Shape) -> list[int]:
    """The axes of size 1 that `longer` has besides those of `shorter`; none if the two differ otherwise."""
    extra: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(extra) :][:1] != (dim,):
            extra.append(axis)
    return extra if all(longer[axis] == 1 for axis in extra) and len(longer) - len(extra) == len(shorter) else []


@lowers("broadcast", moves=True)
def _broadcast(b: Builder, out: TensorType, x: Tensor, shape: Shape) -> Tensor:
    if x.rank == 0 and x.dtype in (F32, I32, I64, BOOL):
        return tfl("fill", out, vector(b, shape), x)
    return tfl("broadcast_to", out, x, vector(b, shape))


@lowers("transpose", moves=True)
def _transpose(b: Builder, out: TensorType, x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.rank <= HIGHEST_RANK:
        return tfl("transpose", out, x, vector(b, axes))
    runs = [[axes[0]]]  # Neighbours that stay together move as one axis.
    for previous, axis in pairwise(axes):
        runs[-1].append(axis) if axis == previous + 1 else runs.append([axis])
    stored = sorted(runs)
    merged = core.reshape(x, [product(x.shape[axis] for axis in run) for run in stored])
    order = [stored.index(run) for run in runs]
    if merged.rank <= HIGHEST_RANK:
        return core.reshape(core.transpose(merged, order), out.shape)
    # Put the first axis that is out of place where it belongs, which takes four axes; the rest come next time.
    place, axis = next((place, axis) for place, axis in enumerate(order) if place != axis)
    moved = list(range(merged.rank))
    moved.insert(place, moved.pop(axis))
    return core.reshape(core.transpose(core.transpose(merged, moved), map(moved.index, order)), out.shape)


@lowers("reverse", moves=True)
def _reverse(b: Builder, out: TensorType, x: Tensor, axes: Sequence[int]) -> Tensor:
    """REVERSE_V2 crashes on a tensor that turns out to be empty."""
    if not out.is_static and x.rank <= HIGHEST_RANK:
        zeros, strides = vector(b, [0] * x.rank), vector(b, [-1 if axis in axes else 1 for axis in range(x.rank)])
        return tfl("strided_slice", out, x, zeros, zeros, strides, begin_mask=2**x.rank - 1, end_mask=2**x.rank - 1)
    for axis in axes:
        if out.is_static:
            x = tfl("reverse_v2", out, x, vector(b, [axis]))
        else:
            x = _back(core.reverse(around(x, axis), [1]), x, axis)
    return x


@lowers("concat", moves=True)
def _concat(_: Builder, out: TensorType, *parts: Tensor, axis: int) -> Tensor:
    return tfl("concatenation", out, *parts, axis=axis, **UNFUSED)


@lowers("pad", dtypes=[dtype for dtype in MOVABLE if dtype.bits >= 32], moves=True)
def _pad(b: Builder, out: TensorType, x: Tensor, value: Tensor, padding: Sequence[tuple[Dim, Dim]]) -> Tensor:
    if x.rank > HIGHEST_RANK:
        for axis, (low, high) in enumerate(padding):
            x = _back(core.pad_along(around(x, axis), 1, low, high, value), x, axis)
        return x
    if value.constant is not None and not any(value.constant.tobytes()):
        return tfl("pad", out, x, vector(b, padding))
    return tfl("padv2", out, x, vector(b, padding), value)


@lowers("slice", moves=True)
def _slice(b: Builder, out: TensorType, x: Tensor, starts: Shape, sizes: Shape, strides: Sequence[int]) -> Tensor:
    if piece := _piece(x.shape, starts, sizes, strides):
        axis, index, count = piece
        if x.dtype == F32 and _is_split(x, axis, count):  # Each piece makes this op, and the duplicates merge.
            return b.insert("tfl.split", [b.constant(axis, I32), x], [out] * count, {"num_splits": count})[index]
    if x.rank > HIGHEST_RANK:
        for axis, window in enumerate(zip(starts, sizes, strides, strict=True)):
            x = _back(core.slice_along(around(x, axis), 1, *window), x, axis)
        return x
    begin, end, end_mask = [], list[Dim](), 0
    for axis, (extent, start, size, stride) in enumerate(zip(x.shape, starts, sizes, strides, strict=True)):
        to_the_end = size == ceil_div(extent - start, stride)
        end_mask |= to_the_end << axis
        begin.append(_from_either_end(start, extent))
        end.append(0 if to_the_end else _from_either_end(start + size * stride, extent))
    masks = {"begin_mask": 0, "end_mask": end_mask, "ellipsis_mask": 0, "new_axis_mask": 0, "shrink_axis_mask": 0}
    return tfl("strided_slice", out, x, vector(b, begin), vector(b, end), vector(b, strides), **masks)


def _from_either_end(position: Dim, extent: Dim) -> Dim:
    backwards = position - extent
    return backwards if not isinstance(position, int) and isinstance(backwards, int) and backwards < 0 else position


def _piece(shape: Shape, starts: Shape, sizes: Shape, strides: Sequence[int]) -> tuple[int, int, int] | None:
    """The axis, the index and the count, if this slice is one of a few equal pieces."""
    cut = [axis for axis, dim in enumerate(shape) if sizes[axis] != dim]
    if len(cut) != 1 or set(strides) != {1}:
        return None
    extent, start, size = shape[cut[0]], starts[cut[0]], sizes[cut[0]]
    if not (isinstance(extent, int) and isinstance(start, int) and isinstance(size, int)) or size == 0:
        return None
    fits = extent % size == 0 and start % size == 0 and extent // size <= _MOST_SPLITS
    return (cut[0], start // size, extent // size) if fits else None


def _is_split(x: Tensor, axis: int, count: int) -> bool:
    def pieces(user: Op) -> list[tuple[int, int, int] | None]:
        if user.name == "tfl.split" and user.operands[0].constant == axis:
            return [(axis, index, len(user.results)) for index in range(len(user.results))]
        return [_piece(x.shape, **user.attrs)] if user.name == "core.slice" else []

    taken = {piece for user in x.value.users if user.block is x.builder.block for piece in pieces(user)}
    return all((axis, index, count) in taken for index in range(count))
