"""Ops that read shapes, change them, or make a tensor from one."""

from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.errors import UnsupportedError
from tfkiln.ir import OPEN, Dim, DType, PartialShape, Symbolic
from tfkiln.ir.dims import ceil_div, product, provably_different, provably_le
from tfkiln.ir.dtypes import I32, I64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import (
    Entry,
    as_size,
    distinct_axes,
    entries,
    expect,
    ranked,
    scalar,
    static_int,
    static_ints,
)


@lowers("Shape")
def shape_of(b: Builder, x: Lowered, *, out_type: DType) -> Tensor:
    return b.measured(x.shape, out_type)


@lowers("ShapeN")
def shapes_of(b: Builder, values: list[Lowered], *, out_type: DType) -> list[Tensor]:
    return [b.measured(x.shape, out_type) for x in values]


@lowers("Size")
def size_of(b: Builder, x: Lowered, *, out_type: DType) -> Tensor:
    return b.measured(product(x.shape), out_type)


@lowers("Rank")
def rank_of(b: Builder, x: Lowered) -> Tensor:
    return b.constant(len(x.shape), I32)


@lowers("EnsureShape")
def ensure_shape(b: Builder, x: Lowered, *, shape: PartialShape) -> Lowered:
    if shape.dims is None or not isinstance(x, Tensor):
        return x
    pairs = zip(ranked(x, len(shape.dims)).shape, shape.dims, strict=True)
    return core.conform(x, [have if want == OPEN else want for have, want in pairs])


@lowers("Reshape")
def reshape(b: Builder, x: Lowered, shape: Tensor) -> Lowered:
    if not isinstance(x, Tensor):
        if shape.size != len(x.shape):
            raise UnsupportedError("a tensor of lists cannot change its rank.", "Keep the lists in a list.")
        return x
    asked = entries(shape, verify=False)  # The number of elements has to come out right, which is check enough.
    known = [entry for entry in asked if not isinstance(entry, Tensor)]
    expect(known.count(-1) <= 1, f"only one size may be -1, not those of {known}")
    if len(known) < len(asked) and -1 not in known:
        asked = _without_wildcard(x, asked, product(known))
    dims = [-1 if entry == -1 else _size_or_own(x, entry) for entry in asked]
    if 0 in dims and -1 in dims and 0 in x.shape:  # TensorFlow leaves the zeros on both sides out of the division.
        others = product(dim for dim in dims if dim not in (0, -1))
        dims[dims.index(-1)] = product(dim for dim in x.shape if dim != 0) // others
    return core.reshape(x, dims)


def _size_or_own(x: Tensor, entry: Entry) -> Dim:
    return entry if isinstance(entry, Symbolic) and entry in x.shape else as_size(x.builder, entry)


def _without_wildcard(x: Tensor, asked: list[Entry], known: Dim) -> list[Entry]:
    """Work out whichever of the entries that come from data turns out to be -1."""
    b, unknown = x.builder, [entry for entry in asked if isinstance(entry, Tensor)]
    if len(unknown) == 1 and provably_le(1, known):  # The -1 can stand for only one size.
        fits = core.equal(unknown[0], -1) | core.equal(unknown[0], x.size // known)
        b.check(fits, "cannot reshape {} elements with a size of {}", b.from_dims(x.size), unknown[0])
        return [-1 if isinstance(entry, Tensor) else entry for entry in asked]
    given = core.stack(unknown)
    b.check(core.reduce(core.equal(given, -1).astype(I32), "sum") <= 1, "only one size may be -1")
    missing = x.size / core.maximum(abs(core.reduce(given, "prod")) * known, 1)
    return [core.select(core.equal(e, -1), missing, e) if isinstance(e, Tensor) else e for e in asked]


@lowers("ExpandDims")
def expand_dims(b: Builder, x: Tensor, axis: Tensor) -> Tensor:
    return core.expand_dims(x, static_int(axis))


@lowers("Squeeze")
def squeeze(b: Builder, x: Tensor, *, squeeze_dims: tuple[int, ...]) -> Tensor:
    if not squeeze_dims and any(dim != 1 and not provably_different(dim, 1) for dim in x.shape):
        raise core.NotConstantError  # The result's rank depends on which open sizes are 1.
    return core.squeeze(x, squeeze_dims or [axis for axis, dim in enumerate(x.shape) if dim == 1])


@lowers("Transpose")
def transpose(b: Builder, x: Tensor, permutation: Tensor) -> Tensor:
    return core.transpose(x, static_ints(permutation))


@lowers("ConjugateTranspose")
def conjugate_transpose(b: Builder, x: Tensor, permutation: Tensor) -> Tensor:
    return core.conj(transpose(b, x, permutation))


@lowers("ReverseV2")
def reverse(b: Builder, x: Tensor, axes: Tensor) -> Tensor:
    return core.reverse(x, distinct_axes(x, axes))


@lowers("Reverse")
def reverse_flagged(b: Builder, x: Tensor, flags: Tensor) -> Tensor:
    return core.reverse(x, [axis for axis, flag in enumerate(static_ints(flags)) if flag])


@lowers("BroadcastTo")
def broadcast_to(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return core.broadcast_to(x, b.dims(shape))


@lowers("BroadcastArgs")
def broadcast_args(b: Builder, left: Tensor, right: Tensor) -> Tensor:
    shapes = b.dims(left), b.dims(right)
    b.require_broadcastable(*shapes)
    return b.from_dims(core.broadcast_shapes(*shapes), left.dtype)


@lowers("BroadcastGradientArgs")
def broadcast_gradient_args(b: Builder, left: Tensor, right: Tensor) -> list[Tensor]:
    """The axes over which each operand's gradient is summed."""
    shapes = [b.dims(left), b.dims(right)]
    b.require_broadcastable(*shapes)
    if shapes[0] == shapes[1]:
        return [b.zeros([0], left.dtype)] * 2
    rank = max(map(len, shapes))
    ours, theirs = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return [_summed_axes(b, ours, theirs, left.dtype), _summed_axes(b, theirs, ours, left.dtype)]


def _summed_axes(b: Builder, ours: tuple[Dim, ...], theirs: tuple[Dim, ...], dtype: DType) -> Tensor:
    """Where an open size faces the same size or 1, summing it when it is 1 changes nothing, so it is not listed."""
    if all(isinstance(dim, int) or other in (dim, 1) for dim, other in zip(ours, theirs, strict=True)):
        return b.from_dims([axis for axis, dim in enumerate(ours) if dim == 1], dtype)
    return core.nonzero(core.equal(b.from_dims(ours), 1)).astype(dtype)


@lowers("Fill")
def fill(b: Builder, shape: Tensor, value: Tensor) -> Tensor:
    return b.full(b.dims(shape), scalar(value))


@lowers("Empty")
def empty(b: Builder, shape: Tensor, *, dtype: DType) -> Tensor:
    return b.zeros(b.dims(shape), dtype)


@lowers("ZerosLike")
def zeros_like(b: Builder, x: Any) -> Lowered:
    return b.zeros(x.shape, x.dtype) if isinstance(x, Tensor) else x.zeros_like()


@lowers("OnesLike")
def ones_like(b: Builder, x: Tensor) -> Tensor:
    return b.full(x.shape, 1, x.dtype)


@lowers("Range")
def arange(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start, limit, delta = map(scalar, (start, limit, delta))
    steps = b.iota(_range_size(b, start, limit, delta), start.dtype)
    steps = steps if delta.splat == 1 else steps * delta
    return steps if start.splat == 0 else steps + start


def _range_size(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Dim:
    message = "a range from {} never reaches {} by steps of {}"
    if start.dtype.is_integer and isinstance(step := entries(delta)[0], int):
        expect(step != 0, "a range's step cannot be 0")
        first, last = entries(start)[0], entries(limit)[0]
        if not isinstance(first, Tensor) and not isinstance(last, Tensor):
            span = last - first if step > 0 else first - last
            b.require(0, "<=", span, message, first, last, step)
            return ceil_div(span, abs(step))
        if (span_op := limit.producer("add")) and start.value in span_op.operands and step > 0:
            left, right = b.operands(span_op)
            length = right if left.value is start.value else left  # range(i, i + n) has n entries.
            return ceil_div(b.dim(length), step)
    b.check(((delta > 0) & (start <= limit)) | ((delta < 0) & (start >= limit)), message, start, limit, delta)
    if start.dtype.is_integer:
        distance, stride = abs(limit.astype(I64) - start.astype(I64)), abs(delta.astype(I64))
        return b.dim((distance + stride - 1) / stride)
    return b.dim(core.ceil(abs((limit - start) / delta)).astype(I64))


@lowers("LinSpace")
def linspace(b: Builder, start: Tensor, stop: Tensor, num: Tensor) -> Tensor:
    count = b.dim(num)
    b.require(1, "<=", count, "cannot space {} points", count)
    steps = b.iota(count)
    spaced = start + (stop - start) / core.maximum(num - 1, 1).astype(start.dtype) * steps.astype(start.dtype)
    return core.select(core.equal(steps, count - 1) & (steps > 0), stop, spaced)
