"""Ops that move blocks of an image into its batch or its channels, and back."""

from collections.abc import Sequence

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.space_to_batch import batch_to_space, space_to_batch
from tfkiln.core.windows import Padding
from tfkiln.ir import Op
from tfkiln.ir.dims import provably_le
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.geometry import Layout
from tfkiln.tf.lowerings.joining import padding_pairs
from tfkiln.tf.lowerings.operands import expect, ranked, static_ints


@lowers("SpaceToDepth")
def space_to_depth(b: Builder, x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    layout = Layout.named(data_format)
    x = layout.enter(ranked(x, 4))
    batch, height, width, depth = x.shape
    rows, columns = height // block_size, width // block_size
    x = core.conform(x, (batch, rows * block_size, columns * block_size, depth), "the input")
    cells = core.transpose(core.reshape(x, (batch, rows, block_size, columns, block_size * depth)), (0, 1, 3, 2, 4))
    return layout.leave(core.reshape(cells, (batch, rows, columns, block_size * block_size * depth)))


@lowers("DepthToSpace")
def depth_to_space(b: Builder, x: Tensor, *, block_size: int, data_format: str) -> Tensor:
    layout = Layout.named(data_format)
    x = layout.enter(ranked(x, 4))
    batch, rows, columns, channels = x.shape
    depth = channels // (block_size * block_size)
    cells = core.transpose(core.reshape(x, (batch, rows, columns, block_size, block_size * depth)), (0, 1, 3, 2, 4))
    return layout.leave(core.reshape(cells, (batch, rows * block_size, columns * block_size, depth)))


def _checked_block(x: Tensor, block: Sequence[int]) -> tuple[int, ...]:
    expect(len(block) < x.rank and min(block, default=1) > 0, f"blocks of {block} do not fit shape {list(x.shape)}")
    return tuple(block)


@lowers("SpaceToBatchND")
def blocks_to_batch(b: Builder, x: Tensor, block_shape: Tensor, paddings: Tensor) -> Tensor:
    block = _checked_block(x, static_ints(block_shape))
    return space_to_batch(x, block, tuple(padding_pairs(paddings, len(block))))


@lowers("SpaceToBatch")
def squares_to_batch(b: Builder, x: Tensor, paddings: Tensor, *, block_size: int) -> Tensor:
    return blocks_to_batch(b, ranked(x, 4), b.constant([block_size] * 2), paddings)


@lowers("BatchToSpaceND")
def batch_to_blocks(b: Builder, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    block = _checked_block(x, static_ints(block_shape))
    cuts = tuple(padding_pairs(crops, len(block)))
    return _dilated_conv(x, block, cuts) or _cropped(batch_to_space(x, block), cuts)


@lowers("BatchToSpace")
def batch_to_squares(b: Builder, x: Tensor, crops: Tensor, *, block_size: int) -> Tensor:
    return batch_to_blocks(b, ranked(x, 4), b.constant([block_size] * 2), crops)


def _cropped(x: Tensor, cuts: Padding) -> Tensor:
    for axis, (low, high) in enumerate(cuts, 1):
        x.builder.require(low + high, "<=", x.shape[axis], "cannot crop {} from shape {}", low + high, x.shape)
        x = core.slice_along(x, axis, low, x.shape[axis] - low - high)
    return x


def _producer(x: Tensor, kind: str, extra_axis: int) -> Op | None:
    """The op of this kind that makes `x`. With `extra_axis`, it looks through the reshape around a 1-D convolution.

    TensorFlow runs a convolution in one dimension as one in two, between reshapes that add and drop an axis after the
    batch.
    """
    if extra_axis and (reshape := x.producer("reshape")):
        (inner,) = x.builder.operands(reshape)
        short, long = sorted((x.shape, inner.shape), key=len)
        return inner.producer(kind) if long == (short[0], 1, *short[1:]) else None
    return None if extra_axis else x.producer(kind)


def _dilated_conv(x: Tensor, block: tuple[int, ...], cuts: Padding) -> Tensor | None:
    """batch_to_space(conv(space_to_batch(image))) -> conv(image, dilations=block)"""
    b, extra_axis = x.builder, int(x.producer("reshape") is not None)
    conv = _producer(x, "conv", extra_axis)
    if conv is None or x.rank != len(block) + 2:
        return None
    blocks, kernel = b.operands(conv)
    source = _producer(blocks, "space_to_batch", extra_axis)
    is_plain = {*conv.attrs["strides"], *conv.attrs["dilations"]} == {1} and set(conv.attrs["padding"]) == {(0, 0)}
    if source is None or not is_plain or source.attrs["block"] != block or (extra_axis and kernel.shape[0] != 1):
        return None
    padding = source.attrs["padding"]
    net = tuple((low - top, high - bottom) for (low, high), (top, bottom) in zip(padding, cuts, strict=True))
    if all(provably_le(0, amount) for pair in net for amount in pair):
        padding, cuts = net, ()
    image = b.wrap(source.operands[0])
    if extra_axis:
        image, padding, block = image[:, None], ((0, 0), *padding), (1, *block)
    result = core.conv(image, kernel, conv.attrs["strides"], padding, block, conv.attrs["groups"])
    return _cropped(core.squeeze(result, [1] * extra_axis), cuts)
