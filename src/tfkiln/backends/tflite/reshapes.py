"""Reshapes are lowered last, when neighbours have merged and those that change nothing can go."""

from tfkiln import core
from tfkiln.backends.tflite.lowerings.layout import lower_reshape
from tfkiln.backends.tflite.vocabulary import tfl
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Block, Dim, Function, Op, TensorType
from tfkiln.rewrite.rules import Rules

_REDUCTIONS = ("tfl.sum", "tfl.mean", "tfl.reduce_max", "tfl.reduce_min", "tfl.reduce_prod")
_CONVOLUTIONS = ("tfl.conv_2d", "tfl.depthwise_conv_2d", "tfl.transpose_conv")

_merging = Rules()


@_merging.on("reshape")
def merge_reshapes(b: Builder, op: Op) -> Tensor | None:
    """reshape(reshape(x)) -> reshape(x)"""
    (x,) = b.operands(op)
    if inner := x.producer("reshape"):
        return b.emit("reshape", b.wrap(inner.operands[0]), **op.attrs)
    return x if x.type == op.result.type else None


@_merging.on("reshape")
def keep_reduced_axes(b: Builder, op: Op) -> Tensor | None:
    """reshape(sum(x, [1]), [n, 1]) -> sum(x, [1]) {keep_dims}"""
    reduction = op.operands[0].producer(*_REDUCTIONS)
    if reduction is None or reduction.result.type.dims is None or reduction.operands[1].constant is None:
        return None
    if op.operands[0].sole_user is None or reduction.block is not op.block:
        return None
    x, axes = b.operands(reduction)
    kept = tuple(1 if axis in b.static(axes) else dim for axis, dim in enumerate(x.shape))
    return tfl(reduction.kind, op.result.type, x, axes, keep_dims=True) if kept == op.attrs["shape"] else None


@_merging.on("reshape")
def keep_leading_axes(b: Builder, op: Op) -> Tensor | None:
    """reshape(fully_connected(reshape(x, [a * b, n])), [a, b, m]) -> fully_connected(x) {keep_num_dims}"""
    layer = op.operands[0].producer("tfl.fully_connected")
    if layer is None or op.operands[0].sole_user is None or layer.block is not op.block:
        return None
    rows, *parameters = b.operands(layer)
    flattening, shape = rows.producer("reshape"), op.attrs["shape"]
    if flattening is None or len(shape) < 2 or shape[-1] != layer.result.type.shape[-1]:
        return None
    x = core.reshape(b.wrap(flattening.operands[0]), (*shape[:-1], rows.shape[-1]))
    return tfl("fully_connected", op.result.type, x, *parameters, **layer.attrs | {"keep_num_dims": True})


def merge(function: Function) -> None:
    _merging.apply(function)


def lower_reshapes(function: Function, equal: set[tuple[Dim, Dim]]) -> None:
    """`equal` holds pairs of sizes that every call requires to be equal.

    Afterwards an operand's sizes may be spelt otherwise than its user spells them.
    """
    _lower(function, function.body, equal)


def _lower(function: Function, block: Block, equal: set[tuple[Dim, Dim]]) -> None:
    for op in reversed(block):  # Backwards, so that each operand still has the type that its user was built for.
        for inner in op.blocks:
            _lower(function, inner, equal)
        if op.name == "core.reshape":
            b, (x,) = Builder(function, before=op), op.operands
            same = _only_respells(x.type, op.result.type, equal)
            op.replace([x if same else lower_reshape(b, op.result.type, b.wrap(x)).value])


def _only_respells(before: TensorType, after: TensorType, equal: set[tuple[Dim, Dim]]) -> bool:
    if before.dims is None or len(before.shape) != len(after.shape):
        return False
    pairs = zip(before.shape, after.shape, strict=True)
    unknown = [(a, b) for a, b in pairs if a != b and (a, b) not in equal and (b, a) not in equal]
    return len(unknown) <= (0 not in after.shape)  # The number of elements stays, so one size cannot differ alone.


def restate_image_outputs(function: Function) -> None:
    """After XNNPACK has convolved an empty batch, the result's other sizes are arbitrary until it is reshaped."""
    end, b = function.body.terminator, Builder(function, before=function.body.terminator)
    images = {
        op.result.type.dims for op in function.walk() if op.name in _CONVOLUTIONS and not op.result.type.is_static
    }
    end.set_operands(lower_reshape(b, x.type, b.wrap(x)).value if x.type.dims in images else x for x in end.operands)
