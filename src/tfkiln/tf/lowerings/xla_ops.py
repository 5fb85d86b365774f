"""The ops with XLA's own semantics that graphs made for the bridge hold."""

import string
from collections.abc import Sequence
from functools import cache
from typing import Any

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.errors import Error, InvalidError, UnsupportedError
from tfkiln.ir import Dim, DType, Op
from tfkiln.ir.dims import max_dim
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.operands import expect, scalar, static_int, static_ints
from tfkiln.tf.lowerings.products import einsum

_FIELDS = range(1, 13)


@cache
def _numbers_message() -> Any:
    """XLA's messages of dimension numbers hold only integers, so lists of integers can stand for all their fields."""
    from google.protobuf import descriptor_pb2, message_factory

    file, kinds = descriptor_pb2.FileDescriptorProto(name="numbers"), descriptor_pb2.FieldDescriptorProto
    message = file.message_type.add(name="Numbers")
    for number in _FIELDS:
        message.field.add(name=f"field{number}", number=number, type=kinds.TYPE_INT64, label=kinds.LABEL_REPEATED)
    return message_factory.GetMessages([file])["Numbers"]


def _fields(serialised: str) -> dict[int, list[int]]:
    from google.protobuf.message import DecodeError

    try:
        message = _numbers_message().FromString(serialised.encode(errors="surrogateescape"))
    except DecodeError:
        raise InvalidError("its dimension numbers are damaged") from None
    return {number: list(getattr(message, f"field{number}")) for number in _FIELDS}


@lowers("XlaDot", "XlaDotV2")
def dot(
    b: Builder, x: Tensor, y: Tensor, *, dimension_numbers: str, preferred_element_type: DType | None = None
) -> Tensor:
    fields, dtype = _fields(dimension_numbers), preferred_element_type or x.dtype
    (x_summed, y_summed), (x_batch, y_batch) = (fields[1], fields[2]), (fields[3], fields[4])
    expect((len(x_summed), len(x_batch)) == (len(y_summed), len(y_batch)), "its dimension numbers do not pair up")
    left, right = string.ascii_lowercase[: x.rank], list(string.ascii_uppercase[: y.rank])
    for ours, theirs in zip(x_summed + x_batch, y_summed + y_batch, strict=True):
        right[core.normal_axis(theirs, y.rank)] = left[core.normal_axis(ours, x.rank)]
    free = [label for label in (*left, *right) if (label in left) != (label in right)]
    output = "".join([left[axis] for axis in x_batch] + free)
    return einsum(b, [x.astype(dtype), y.astype(dtype)], equation=f"{left},{''.join(right)}->{output}")


@lowers("XlaCallModule")
def call_module(b: Builder, operands: list[Tensor], *, op: Op) -> list[Tensor]:
    from tfkiln.tf.stablehlo import calling

    try:
        program, name = calling.callee_of(op)
    except Error as error:
        raise UnsupportedError(str(error)) from error
    results = calling.call_module(b, program, name, op.attrs.get("platforms", ()), operands)
    expect(len(results) == len(op.results), f"its StableHLO gives {len(results)} results, and not {len(op.results)}")
    return results


def padded(x: Tensor, value: Tensor, lows: Sequence[Dim], highs: Sequence[Dim], gaps: Sequence[Dim]) -> Tensor:
    """`gaps` go between the elements, and negative padding cuts."""
    expect(len(lows) == len(highs) == len(gaps) == x.rank, "there must be one amount of padding for each axis")
    for axis, gap in enumerate(gaps):
        if gap != 0:
            spread = core.pad_along(core.expand_dims(x, axis + 1), axis + 1, 0, gap, value)
            x = core.reshape(spread, core.with_dim(x.shape, axis, x.shape[axis] * (gap + 1)))
            x = core.slice_along(x, axis, 0, max_dim(x.shape[axis] - gap, 0))
    sizes = [low + size + high for low, size, high in zip(lows, x.shape, highs, strict=True)]
    x = core.pad(x, [(max_dim(low, 0), max_dim(high, 0)) for low, high in zip(lows, highs, strict=True)], value)
    for axis, (low, size) in enumerate(zip(lows, sizes, strict=True)):
        x.builder.require(0, "<=", size, "a size cannot be {}", size)
        x = core.slice_along(x, axis, max_dim(-low, 0), size)
    return x


@lowers("XlaPad")
def pad(b: Builder, x: Tensor, value: Tensor, lows: Tensor, highs: Tensor, gaps: Tensor) -> Tensor:
    return padded(x, scalar(value), static_ints(lows), static_ints(highs), static_ints(gaps))


@lowers("XlaConv", "XlaConvV2")
def conv(
    b: Builder,
    x: Tensor,
    kernel: Tensor,
    strides: Tensor,
    padding: Tensor,
    input_dilations: Tensor,
    dilations: Tensor,
    groups: Tensor,
    *,
    dimension_numbers: str,
    preferred_element_type: DType | None = None,
    batch_group_count: int = 1,
) -> Tensor:
    if batch_group_count != 1:
        raise UnsupportedError("a convolution with batch groups is not supported.", "Export it with tf.nn's ops.")
    fields, dtype = _fields(dimension_numbers), preferred_element_type or x.dtype

    def axes(first: int, middle: int, last: int) -> list[int]:
        """A field that holds one axis is left out where that is 0."""
        return [*(fields[first] or [0]), *(fields[middle] or [0]), *(fields[last] or [0])]

    x, kernel = core.transpose(x.astype(dtype), axes(7, 11, 8)), core.transpose(kernel.astype(dtype), axes(6, 3, 4))
    amounts, ones = static_ints(padding), [1] * (x.rank - 2)
    gaps = [factor - 1 for factor in static_ints(input_dilations) or ones]
    x = padded(x, b.zeros((), dtype), [0, *amounts[::2], 0], [0, *amounts[1::2], 0], [0, *gaps, 0])
    y = core.conv(x, kernel, static_ints(strides), ((0, 0),) * len(ones), static_ints(dilations), static_int(groups))
    return core.transpose(y, sorted(range(y.rank), key=axes(9, 12, 10).__getitem__))


@lowers("XlaSort", "XlaKeyValueSort")
def sort(b: Builder, keys: Tensor, *values: Tensor) -> list[Tensor]:
    order = core.argsort(keys)
    return [core.gather(x, order, -1, batch_dims=keys.rank - 1) for x in (keys, *values)]
