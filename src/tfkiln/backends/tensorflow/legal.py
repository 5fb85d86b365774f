"""Rewrites, in core, the forms of ops that TensorFlow has no CPU kernel for."""

from tfkiln import core
from tfkiln.backends.tensorflow import spell_composites
from tfkiln.backends.tensorflow.raiser import SPELLINGS
from tfkiln.backends.tensorflow.spell_linear import is_depthwise, padding_name
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Function, Op
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32, F64, I32, I64
from tfkiln.passes.legalise import legalise
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.rewrite.rules import Rules

_rules = Rules()


def make_legal(function: Function) -> None:
    while _rules.apply(function) | legalise(function, _has_kernel):
        merge_duplicates(function)


def _has_kernel(op: Op) -> bool:
    dtype = op.results[0].type.dtype
    if op.kind in ("max_pool", "avg_pool"):
        window = op.attrs["window"]
        is_plain = padding_name(op, op.operands[0].type.shape[1:-1], window) is not None
        return is_plain and ((len(window) == 2 and dtype.is_float) or (len(window) == 3 and dtype == F32))
    if op.kind == "conv_transpose":
        is_plain = padding_name(op, op.attrs["spatial"], op.operands[1].type.shape[:-2]) is not None
        return is_plain and dtype.is_float and op.attrs["dilations"] == (1, 1) and op.attrs["groups"] == 1
    return op.name in SPELLINGS and spell_composites.has_kernel(op)


@_rules.on("conv", "conv_transpose", "max_pool", "avg_pool")
def _in_two_dimensions(b: Builder, op: Op) -> Tensor | None:
    """A window along one axis is a window along two, of which the first has size 1."""
    if len(op.attrs["strides"]) != 1:
        return None
    leading = {"strides": 1, "dilations": 1, "window": 1, "spatial": 1, "padding": (0, 0)}
    attrs = {name: (leading[name], *value) if name in leading else value for name, value in op.attrs.items()}
    lifted = [core.expand_dims(operand, axis) for operand, axis in zip(b.operands(op), (1, 0), strict=False)]
    return core.reshape(b.emit(op.kind, *lifted, **attrs), op.result.type.shape)


@_rules.on("conv")
def _conv(b: Builder, op: Op) -> Tensor | None:
    """Only the plain two-dimensional kernel takes both dilations and groups."""
    x, kernel = b.operands(op)
    strides, padding, dilations, groups = (op.attrs[name] for name in ("strides", "padding", "dilations", "groups"))
    if set(dilations) != {1} and (groups > 1 or len(strides) == 3):
        for axis, (size, gap) in enumerate(zip(kernel.shape, dilations, strict=False)):
            kernel = core.slice_along(core.dilate(kernel, axis, gap), axis, 0, (size - 1) * gap + 1)
        return core.conv(x, kernel, strides, padding, groups=groups)
    if groups > 1 and not (len(strides) == 2 and x.dtype.is_float and (is_depthwise(op) or x.dtype == F32)):
        depth, width = kernel.shape[-2], kernel.shape[-1] // groups
        parts = [
            (x[..., at * depth : (at + 1) * depth], kernel[..., at * width : (at + 1) * width]) for at in range(groups)
        ]
        return core.concat([core.conv(*part, strides, padding) for part in parts], -1)
    return None


@_rules.on("matmul")
def _as_one_product(b: Builder, op: Op) -> Tensor | None:
    """With shared weights, one tall product is faster than a batch, and it is the one that gets fused."""
    x, weights = b.operands(op)
    if x.rank == 2 or weights.rank != 2 or op.attrs["transpose_x"]:
        return None
    rows = core.reshape(x, (product(x.shape[:-1]), x.shape[-1]))
    return core.reshape(b.emit("matmul", rows, weights, **op.attrs), op.result.type.shape)


@_rules.on("add", "clamp")
def _before_the_reshape(b: Builder, op: Op) -> Tensor | None:
    """A bias and a rectifier are fused only straight after their product."""
    x, *others = b.operands(op)
    reshape = x.producer("reshape") if x.value.sole_user and x.type == op.result.type else None
    if not reshape or any(bias.constant is None or bias.rank > 1 for bias in others):
        return None
    (inner,) = b.operands(reshape)
    if not inner.producer("matmul", "conv", "add") or inner.shape[-1:] != x.shape[-1:]:
        return None
    return core.reshape(b.emit(op.kind, inner, *others, **op.attrs), x.shape)


@_rules.on("reshape")
def _row_as_gather(b: Builder, op: Op) -> Tensor | None:
    """One op in place of three. In a loop, each op costs TensorFlow more than a small one's arithmetic."""
    window = op.operands[0].producer("core.dynamic_slice")
    if not window or (window.attrs["axes"], window.attrs["sizes"]) != ((0,), (1,)):
        return None
    x, index = b.operands(window)
    return core.gather(x, index) if x.shape[1:] == op.result.type.shape else None


@_rules.on("cumulative")
def _cumulative(b: Builder, op: Op) -> Tensor | None:
    """A scan by doubling: each iteration takes in twice as many of the earlier elements."""
    if op.attrs["kind"] in ("sum", "prod"):
        return None
    (x,) = b.operands(op)
    axis, pick = op.attrs["axis"], core.maximum if op.attrs["kind"] == "max" else core.minimum
    positions = b.iota(x.shape[axis])

    def step(reach: Tensor, best: Tensor) -> list[Tensor]:
        return [reach * 2, pick(best, core.gather(best, positions - reach, axis))]

    best: Tensor = core.while_loop(b, lambda reach, _: reach < x.shape[axis], step, [b.constant(1, I32), x])[1]
    return best


@_rules.on("argsort")
def _argsort(b: Builder, op: Op) -> Tensor:
    """TopK is stable and descending, and has no order for NaN. So it sorts the inverse of an integer key."""
    (x,) = b.operands(op)
    if x.dtype.is_float:
        x, integer = (x, I64) if x.dtype == F64 else (x.astype(F32), I32)
        magnitude = core.bitcast(abs(x), integer)
        x = core.select(core.not_equal(x, x), integer.highest, core.select(x < 0, -magnitude, magnitude))
    return core.top_k(~(x if x.dtype.is_integer else x.astype(I32)), x.shape[-1])[1]
