"""Restates ops that have no integer kernel in ops that have one. This comes before calibration."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.quantized import NarrowWeights
from tfkiln.core.resizing import resize
from tfkiln.ir import DType, Function, Op
from tfkiln.ir.dtypes import F32, I16
from tfkiln.passes.legalise import legalise
from tfkiln.passes.quantize.units import integer_unit
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.rewrite.rules import Rules

_always, _for_integers_only = Rules(), Rules()


def widen_float_layers(function: Function) -> None:
    """A file's narrow weights become floats again, to be narrowed anew, unless they are those of an integer layer."""
    for op in function.walk():
        weights = NarrowWeights.of(op.result) if op.name == "core.widen_weights" else None
        if weights and not any(map(integer_unit, op.result.users)):
            op.replace([Builder(function, before=op).emit("constant", value=weights.widened()).value])


def split_into_units(function: Function, dtype: DType, integer_only: bool) -> None:
    """A norm is faster and more exact in float, so it is split only where no float may stay."""
    expanded = ["swish", *(["hard_swish", "prelu"] if dtype == I16 else []), *(["normalize"] if integer_only else [])]
    legalise(function, lambda op: op.kind not in expanded)
    Rules(_always, *[_for_integers_only] * integer_only).apply(function)
    merge_duplicates(function)


@_always.on("neg")
def negate_by_product(b: Builder, op: Op) -> Tensor | None:
    """-x -> x * -1"""
    (x,) = b.operands(op)
    return b.elementwise("mul", x, -1) if x.dtype == F32 else None


@_always.on("div")
def multiply_by_constant_reciprocal(b: Builder, op: Op) -> Tensor | None:
    """x / c -> x * (1 / c)"""
    x, y = b.operands(op)
    return x * (1 / y) if x.dtype == F32 and y.constant is not None and abs(y.constant).min(initial=1) > 1e-30 else None


@_for_integers_only.on("div")
def multiply_by_reciprocal(b: Builder, op: Op) -> Tensor | None:
    """x / sqrt(y) -> x * rsqrt(y), and x / y -> x * (1 / y), which a table can compute"""
    x, y = b.operands(op)
    if x.dtype != F32 or (x.constant is not None and x.constant.size == 1):
        return None
    root = y.producer("sqrt")
    return x * (core.rsqrt(b.wrap(root.operands[0])) if root else 1 / y)


@_always.on("reshape")
def recognise_upsampling(b: Builder, op: Op) -> Tensor | None:
    """Repeating each row or each column of an image, as Keras 3 upsamples, is a resize."""
    spread, shape = op.operands[0].producer("core.broadcast"), op.result.type.shape
    single = spread.operands[0].producer("core.reshape") if spread else None
    if spread is None or single is None or op.result.type.dtype != F32 or not op.result.type.is_static:
        return None
    image, narrow, wide = b.wrap(single.operands[0]), single.result.type.shape, spread.result.type.shape
    for axis in (1, 2) if image.rank == 4 and len(wide) == 5 and 0 not in shape else ():
        before, after, repeats = image.shape[: axis + 1], image.shape[axis + 1 :], wide[axis + 1]
        is_repeated = (narrow, wide) == ((*before, 1, *after), (*before, repeats, *after))
        if is_repeated and shape == core.with_dim(image.shape, axis, image.shape[axis] * repeats):
            inner = image.producer("resize")
            is_half_done = inner and inner.attrs["method"] == "nearest" and inner.attrs["half_pixel_centers"]
            if inner and is_half_done and inner.operands[0].type.shape[axis] == image.shape[axis]:
                image = b.wrap(inner.operands[0])
            return resize(image, shape[1:3], "nearest", align_corners=False, half_pixel_centers=True)
    return None
