"""Core's sources, rearrangements and indexing as TensorFlow's ops."""

import itertools
from collections.abc import Sequence

from tfkiln.backends.tensorflow.raiser import Raiser, spells
from tfkiln.core.layout import with_dim
from tfkiln.ir import Dim, Op, Shape, TensorType, Value
from tfkiln.ir.dims import max_dim, min_dim, product, provably_le
from tfkiln.ir.dtypes import BOOL, I32, I64

_SCATTERS = {"set": "Update", "add": "Add", "min": "Min", "max": "Max"}


@spells("constant")
def _constant(r: Raiser, op: Op) -> Value:
    return r.constant(op.attrs["value"], op.result.type.dtype)


@spells("iota")
def _iota(r: Raiser, op: Op) -> Value:
    return r.cast(r("Range", r.size(0, I32), r.size(op.attrs["size"], I32), r.size(1, I32)), op.attrs["dtype"])


@spells("dims")
def _dims(r: Raiser, op: Op) -> Value:
    values, shape, dtype = op.attrs["values"], op.attrs["shape"], op.attrs["dtype"]
    return reshape(r, r.sizes(values, dtype), (len(values),), shape) if shape else r.size(values[0], dtype)


@spells("size")
def _size(r: Raiser, op: Op, scalar: Value) -> Value:
    r.bind_scalar(op.binds[0], r("Maximum", r.cast(scalar, I64), r.size(0)))
    return r("Fill", r.sizes(op.result.type.shape), r.zero(BOOL), gives=BOOL)


def reshape(r: Raiser, x: Value, old: Shape, new: Shape) -> Value:
    """Sizes are left for the op to work out where it can, since each costs TensorFlow several ops."""
    if old == new:
        return x
    open_axes = [axis for axis, dim in enumerate(new) if not isinstance(dim, int)]
    if len(open_axes) == 1 and 0 not in new:
        return r("Reshape", x, r.constant(with_dim(new, open_axes[0], -1)))
    if open_axes and [dim for dim in old if dim != 1] == [dim for dim in new if dim != 1]:
        if 1 in old:
            x = r("Squeeze", x, squeeze_dims=tuple(axis for axis, dim in enumerate(old) if dim == 1))
        for axis in (axis for axis, dim in enumerate(new) if dim == 1):
            x = r("ExpandDims", x, r.constant(axis, I32))
        return x
    return r("Reshape", x, r.sizes(new))


@spells("reshape")
def _reshape(r: Raiser, op: Op, x: Value) -> Value:
    old = op.operands[0].type.dims
    return r("Reshape", x, r.sizes(op.attrs["shape"])) if old is None else reshape(r, x, old, op.attrs["shape"])


@spells("broadcast")
def _broadcast(r: Raiser, op: Op, x: Value) -> Value:
    shape = r.sizes(op.attrs["shape"])
    return r("BroadcastTo", x, shape) if op.operands[0].type.shape else r("Fill", shape, x, gives=x.type.dtype)


@spells("transpose", "reverse")
def _permute(r: Raiser, op: Op, x: Value) -> Value:
    return r("Transpose" if op.kind == "transpose" else "ReverseV2", x, r.constant(op.attrs["axes"], I32))


@spells("concat")
def _concat(r: Raiser, op: Op, *parts: Value) -> Value:
    return r("ConcatV2", *parts, r.constant(op.attrs["axis"], I32))


@spells("pad")
def _pad(r: Raiser, op: Op, x: Value, value: Value) -> Value:
    padding = r.pairs(op.attrs["padding"])
    return r("Pad", x, padding) if value is r.zero(x.type.dtype) else r("PadV2", x, padding, value)


@spells("slice")
def _slice(r: Raiser, op: Op, x: Value) -> Value:
    if split := _split(r, op, x):
        return split
    shape = op.operands[0].type.shape
    starts, sizes, strides = (op.attrs[name] for name in ("starts", "sizes", "strides"))
    if set(strides) == {1} and all(isinstance(start, int) for start in starts):
        sizes = [-1 if start + size == dim else size for start, size, dim in zip(starts, sizes, shape, strict=True)]
        return r("Slice", x, r.sizes(starts), r.sizes(sizes))
    ends = [start + size * stride for start, size, stride in zip(starts, sizes, strides, strict=True)]
    to_end = sum(provably_le(dim, end) << axis for axis, (dim, end) in enumerate(zip(shape, ends, strict=True)))
    ends = [0 if to_end >> axis & 1 else end for axis, end in enumerate(ends)]
    return r("StridedSlice", x, r.sizes(starts), r.sizes(ends), r.sizes(strides), end_mask=to_end)


def _window_along(op: Op, axis: int) -> tuple[int, int] | None:
    """The start and the end, if `op` slices this axis alone, at fixed places."""
    if op.name != "core.slice" or set(op.attrs["strides"]) != {1}:
        return None
    start, size = op.attrs["starts"][axis], op.attrs["sizes"][axis]
    is_alone = op.attrs["sizes"] == with_dim(op.operands[0].type.shape, axis, size)
    return (start, start + size) if is_alone and isinstance(start, int) and isinstance(size, int) else None


def _split(r: Raiser, op: Op, x: Value) -> Value | None:
    """Slices that tile an axis, as a recurrent cell's gates do, are one op."""
    source = op.operands[0]
    for axis, extent in enumerate(source.type.shape):
        windows = {user: at for user in source.users if user.parent is op.parent and (at := _window_along(user, axis))}
        tiles = sorted(set(windows.values()))
        if op not in windows or len(tiles) < 2 or (tiles[0][0], tiles[-1][1]) != (0, extent):
            continue
        if all(left[1] == right[0] for left, right in itertools.pairwise(tiles)):
            operands = [x, r.constant([end - start for start, end in tiles]), r.constant(axis, I32)]
            pieces = r.emit.op("SplitV", operands, [TensorType(x.type.dtype)] * len(tiles)).results
            r.values.update({user.result: pieces[tiles.index(window)] for user, window in windows.items()})
            return r.values[op.result]
    return None


def _clamped(r: Raiser, index: Value, highest: Dim) -> Value:
    """TensorFlow fails where core clamps."""
    raised = r.values[index]
    raised = raised if raised.type.dtype in (I32, I64) else r.cast(raised, I64)
    if r.is_within(index, highest):
        return raised
    return r("ClipByValue", raised, r.like(0, raised), r.size(max_dim(highest, 0), raised.type.dtype))


def _at_least(r: Raiser, x: Value, shape: Shape, needed: dict[int, Dim]) -> Value:
    """`x`, with zeros added where it is too small to read from."""
    padding = [(0, max_dim(needed.get(axis, 0) - dim, 0)) for axis, dim in enumerate(shape)]
    return r("Pad", x, r.pairs(padding)) if any(high != 0 for _, high in padding) else x


@spells("gather")
def _gather(r: Raiser, op: Op, x: Value, _: Value) -> Value:
    shape, axis, indices = op.operands[0].type.shape, op.attrs["axis"], op.operands[1]
    if not r.is_within(indices, shape[axis] - 1):
        x = _at_least(r, x, shape, {axis: 1})
    picks = _clamped(r, indices, shape[axis] - 1)
    return r("GatherV2", x, picks, r.constant(axis, I32), batch_dims=op.attrs["batch_dims"])


@spells("scatter")
def _scatter(r: Raiser, op: Op, x: Value, indices: Value, updates: Value) -> Value:
    (rows, *row_shape), combine = op.operands[0].type.shape, op.attrs["combine"]
    indices = r.cast(indices, I64)
    end = rows * min_dim(product(row_shape), 1)  # TensorFlow refuses to write a row that has no elements.
    if not r.is_within(op.operands[1], end - 1):
        low, high = r("LessEqual", r.size(0), indices, gives=BOOL), r("Less", indices, r.size(end), gives=BOOL)
        kept = _positions(r, r("LogicalAnd", low, high))
        indices, updates = (r("GatherV2", value, kept, r.constant(0, I32)) for value in (indices, updates))
    if combine == "mul":
        return r("Mul", x, r("UnsortedSegmentProd", updates, indices, r.size(rows)))
    return r(f"TensorScatter{_SCATTERS[combine]}", x, r("Reshape", indices, r.constant([-1, 1])), updates)


def _corner(r: Raiser, shape: Shape, starts: dict[int, Value]) -> Value:
    """A vector with `starts` on their axes and zeros on the others."""
    first = next(iter(starts.values()))
    if len(starts) == 1:
        return r("Mul", first, r.like([axis in starts for axis in range(len(shape))], first))
    parts = (r.cast(starts[axis], I64) if axis in starts else r.size(0) for axis in range(len(shape)))
    return r("Pack", *parts, axis=0)


def _starts(r: Raiser, op: Op, indices: Sequence[Value], window: Shape) -> tuple[dict[int, Value], bool]:
    """Where the window starts on each of the op's axes, and whether it is known to fit."""
    shape, axes = op.operands[0].type.shape, op.attrs["axes"]
    room = [(axis, index, shape[axis] - window[axis]) for axis, index in zip(axes, indices, strict=True)]
    fits = all(provably_le(0, highest) or r.is_within(index, highest) for _, index, highest in room)
    return {axis: _clamped(r, index, highest) for axis, index, highest in room}, fits


@spells("dynamic_slice")
def _dynamic_slice(r: Raiser, op: Op, x: Value, *_: Value) -> Value:
    shape, window = op.operands[0].type.shape, op.result.type.shape
    starts, fits = _starts(r, op, op.operands[1:], window)
    if not fits:
        x = _at_least(r, x, shape, {axis: window[axis] for axis in starts})
    corner = _corner(r, shape, starts)
    sizes = [size if axis in starts else -1 for axis, size in enumerate(window)]
    return r("Slice", x, corner, r.sizes(sizes, corner.type.dtype))


@spells("dynamic_update_slice")
def _dynamic_update_slice(r: Raiser, op: Op, x: Value, update: Value, *_: Value) -> Value:
    shape, window = op.operands[0].type.shape, op.operands[1].type.shape
    starts, fits = _starts(r, op, op.operands[2:], window)
    if fits and list(starts) == [0] and window[0] == 1:
        row = op.operands[1].producer("core.reshape")
        if row and row.operands[0].type.dims == shape[1:]:
            at = r("Reshape", starts[0], r.constant([1]))
            return r("TensorStridedSliceUpdate", x, at, at, r.like([1], at), *r.operands(row), shrink_axis_mask=1)
        if provably_le(1, product(window)):
            return r("TensorScatterUpdate", x, r("Reshape", starts[0], r.constant([1, 1])), update)
    if not fits:
        window = tuple(size * min_dim(max_dim(dim - size + 1, 0), 1) for dim, size in zip(shape, window, strict=True))
        update = r("Slice", update, r.sizes([0] * len(shape)), r.sizes(window))
    corner = _corner(r, shape, starts)
    ends = r("AddV2", corner, r.sizes(window, corner.type.dtype))
    return r("TensorStridedSliceUpdate", x, corner, ends, r.like([1] * len(shape), corner), update)


@spells("grow")
def _grow(r: Raiser, op: Op, x: Value, rows: Value) -> Value:
    shape = op.operands[0].type.shape
    missing, have = r("Sub", r.cast(rows, I64), r.size(shape[0])), r.size(shape[0])
    added = r("Mul", r("Maximum", missing, have), r.cast(r("Less", r.size(0), missing, gives=BOOL), I64))
    return r("Pad", x, r("Mul", added, r.constant([(0, axis == 0) for axis in range(len(shape))])))


def _positions(r: Raiser, mask: Value) -> Value:
    return r("Reshape", r("Where", mask, gives=I64), r.constant([-1]))


@spells("nonzero")
def _nonzero(r: Raiser, op: Op, mask: Value) -> Value:
    return r.cast(_positions(r, mask), I32)
