"""What the layers have in common, as functions on tensors."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal, TypeAlias

import numpy as np

from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.importers.keras.graph import Operand, Size, Tensor, op, op_results
from tfkiln.importers.keras.nests import leaves
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BOOL, F32, I32, I64, STRING, dtype_named, dtype_of

Ints: TypeAlias = int | Sequence[int]
DataFormat: TypeAlias = Literal["channels_last", "channels_first"] | None
EPSILON = 1e-7
MOST_PIECES = 10_000


def per_axis(value: Ints, count: int) -> list[int]:
    values = [value] * count if isinstance(value, int) else list(value)
    if len(values) != count:
        raise InvalidError(f"{values} should have {count} entries")
    return values


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def axes_of(x: Tensor, axis: Ints | None) -> list[int]:
    """Sorted and counted from 0. None stands for all."""
    axes = range(x.rank) if axis is None else [axis] if isinstance(axis, int) else axis
    return sorted(normal_axis(axis, x.rank) for axis in axes)


def ranked(x: Tensor, rank: int) -> Tensor:
    if x.rank != rank:
        raise InvalidError(f"its input has shape {x.shape}, and should have rank {rank}")
    return x


def fixed_size(x: Tensor, axis: int) -> int:
    size = x.shape[axis]
    if size is None:
        raise UnsupportedError(
            f"axis {axis} of its input has no fixed size.", "Give the model's input one with --shape."
        )
    return size


def product(sizes: Sequence[Size]) -> Size:
    known: Size = math.prod(size for size in sizes if isinstance(size, int))
    return reduce(lambda total, size: total * size, [size for size in sizes if isinstance(size, Tensor)], known)


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else op("Minimum", a, b)


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else op("Maximum", a, b)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return op("Reshape", x, list(shape))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return op("Transpose", x, list(order))


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(normal_axis(destination, x.rank), order.pop(source))
    return transpose(x, order)


def channels_last(x: Tensor, data_format: DataFormat, axis: int = 1) -> Tensor:
    return move_axis(x, axis, -1) if data_format == "channels_first" else x


def in_format(x: Tensor, data_format: DataFormat, axis: int = 1) -> Tensor:
    """The inverse of `channels_last`."""
    return move_axis(x, -1, axis) if data_format == "channels_first" else x


def expand_dims(x: Tensor, axis: int) -> Tensor:
    return op("ExpandDims", x, axis)


def squeeze(x: Tensor, axis: int) -> Tensor:
    return op("Squeeze", x, squeeze_dims=[axis])


def with_rank(x: Tensor, rank: int, at: int) -> Tensor:
    """`x` with axes of size 1 inserted at `at`, until it has this rank."""
    while x.rank < rank:
        x = expand_dims(x, at)
    return x


def along(x: Tensor, axes: Sequence[int], rank: int) -> Tensor:
    """A weight with one axis for each of `axes`, made to broadcast against a tensor of this rank."""
    if list(axes) == list(range(rank - x.rank, rank)):
        return x
    sizes = dict(zip(axes, x.sizes, strict=True))
    return reshape(x, [sizes.get(axis, 1) for axis in range(rank)])


def concat(xs: Sequence[Operand], axis: int) -> Tensor:
    return op("ConcatV2", list(xs), axis)


def split(x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
    return op_results("Split", axis, x, num_split=_few(count))


def unstack(x: Tensor, axis: int, count: int | None = None) -> list[Tensor]:
    return op_results("Unpack", x, num=_few(count or fixed_size(x, axis)), axis=axis)


def _few(count: int) -> int:
    if not 0 < count <= MOST_PIECES:
        raise UnsupportedError(f"it splits a tensor into {count} pieces, and the limit is {MOST_PIECES}.")
    return count


def index(x: Tensor, *items: Any) -> Tensor:
    """Python's basic indexing. Bounds may be scalar tensors."""
    begin: list[Size] = []
    end: list[Size] = []
    strides: list[Size] = []
    masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
    for position, item in enumerate(items):
        if isinstance(item, slice):
            bounds = (item.start, item.stop, item.step)
            flags = [name for name, bound in zip(("begin", "end"), bounds, strict=False) if bound is None]
        elif item is None or item is ...:
            bounds, flags = (None, None, None), ["new_axis" if item is None else "ellipsis"]
        else:
            bounds, flags = (item, item + 1, None), ["shrink_axis"]
        for flag in flags:
            masks[flag] |= 1 << position
        for column, bound, default in zip((begin, end, strides), bounds, (0, 0, 1), strict=True):
            column.append(bound.astype(I32) if isinstance(bound, Tensor) else default if bound is None else bound)
    return op("StridedSlice", x, begin, end, strides, **{f"{name}_mask": mask for name, mask in masks.items()})


def slice_along(x: Tensor, axis: int, start: Size | None, stop: Size | None) -> Tensor:
    return index(x, *[slice(None)] * normal_axis(axis, x.rank), slice(start, stop))


def pad_along(x: Tensor, axis: int, before: Size, after: Size, value: Operand = 0) -> Tensor:
    paddings = [[before, after] if at == axis % x.rank else [0, 0] for at in range(x.rank)]
    return op("PadV2", x, paddings, value)


def repeat(x: Tensor, count: Size, axis: int) -> Tensor:
    """Each element `count` times in a row."""
    axis, sizes = normal_axis(axis, x.rank), x.sizes
    tiled = op("Tile", expand_dims(x, axis + 1), [count if at == axis + 1 else 1 for at in range(x.rank + 1)])
    return reshape(tiled, [*sizes[:axis], sizes[axis] * count, *sizes[axis + 1 :]])


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """A negative index counts from the end."""
    size = x.graph.constant(x.size(axis)).astype(indices.dtype)
    return op("GatherV2", x, where(indices < 0, indices + size, indices), axis)


def as_indices(x: Tensor) -> Tensor:
    return x if x.dtype in (I32, I64) else x.astype(I32)


def full(like: Tensor, shape: Sequence[Size], value: float, dtype: DType) -> Tensor:
    return op("Fill", list(shape), like.graph.constant(value, dtype))


def arange(like: Tensor, count: Size) -> Tensor:
    return op("Range", 0, like.graph.constant(count), 1)


def where(condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    return op("SelectV2", condition.astype(BOOL), then, otherwise)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return op("Maximum", op("Minimum", x, high), low)


def reduced(kind: str, x: Tensor, axis: Ints | None, keepdims: bool = False) -> Tensor:
    return op(kind, x, x.graph.constant(axes_of(x, axis), I32), keep_dims=keepdims)


def moments(x: Tensor, axis: Ints | None) -> tuple[Tensor, Tensor]:
    """The mean and the variance, with the reduced axes kept."""
    mean = reduced("Mean", x, axis, keepdims=True)
    return mean, reduced("Mean", op("SquaredDifference", x, op("StopGradient", mean)), axis, keepdims=True)


def logsumexp(x: Tensor, axis: Ints | None, keepdims: bool) -> Tensor:
    largest = reduced("Max", x, axis, keepdims=True)
    shift = op("StopGradient", where(op("IsFinite", largest), largest, 0.0))
    total = op("Log", reduced("Sum", op("Exp", x - shift), axis, keepdims))
    return total + reshape(shift, total.sizes)


def l2_normalize(x: Tensor, axis: Ints | None, least_square: float) -> Tensor:
    return x * op("Rsqrt", op("Maximum", reduced("Sum", op("Square", x), axis, keepdims=True), least_square))


def matmul(x: Operand, y: Operand, **transposes: bool) -> Tensor:
    is_plain = all(isinstance(operand, Tensor) and operand.rank == 2 for operand in (x, y))
    return op("MatMul", x, y) if is_plain and not transposes else op("BatchMatMulV2", x, y, **transposes)


def einsum(equation: str, *xs: Operand) -> Tensor:
    if len(xs) > 2 or "->" not in equation:
        raise UnsupportedError("an einsum needs an explicit output, and takes two operands at most.")
    return op("Einsum", list(xs), equation=equation.replace(" ", ""))


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype.is_float and x.dtype.bits >= 32 else x.astype(F32)


def check(holds: Tensor, message: str) -> None:
    op_results("Assert", reduced("All", holds, None), [message])


def common_dtype(*operands: Any) -> DType:
    """The dtype in which `keras.ops` combines these. A Python number counts only by its kind."""
    typed = {x.dtype if isinstance(x, Tensor) else dtype_of(x) for x in operands if isinstance(x, Tensor | np.ndarray)}
    numbers = [leaf for leaf in leaves(list(operands)) if isinstance(leaf, int | float)]
    if len(typed) == 1 and not numbers:
        return typed.pop()
    if floats := {dtype for dtype in typed if dtype.is_float}:
        return floats.pop() if len(floats) == 1 else F32
    if any(isinstance(number, float) for number in numbers):
        return F32
    if typed == {BOOL} and not all(isinstance(number, bool) for number in numbers):
        return I32
    return dtype_named(np.result_type(*(dtype.numpy for dtype in typed)).name) if typed != {STRING} else STRING
