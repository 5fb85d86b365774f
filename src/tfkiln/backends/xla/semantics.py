"""Rewrites for the places where StableHLO lacks a core op, or where XLA's result would differ from core's."""

from functools import reduce

import numpy as np

from tfkiln import core
from tfkiln.analysis.regrouping import last_bit_shows, may_merge_constants
from tfkiln.core import Builder, Tensor
from tfkiln.core.definitions import define, same_type
from tfkiln.core.reductions import identity_of
from tfkiln.ir import Op, TensorType
from tfkiln.ir.dims import max_dim, provably_le
from tfkiln.ir.dtypes import BF16, F16, F32, I32, I64, U64
from tfkiln.rewrite.rules import Rules

ALWAYS = Rules()
UNORDERED_SCATTER = Rules()
"""For every device but the CPU, which applies a scatter's updates in order."""

define("barrier", same_type)  # An identity that XLA's simplifier cannot see through.
define("largest", lambda x, k: TensorType(I32, (*x.shape[:-1], k)))  # The positions of XLA's top-k.


def _again(b: Builder, op: Op, *operands: Tensor) -> Tensor:
    return b.emit(op.kind, *operands, **op.attrs)


@ALWAYS.on("abs", "sign", "floor", "ceil", "round")
def skip_for_integers(b: Builder, op: Op) -> Tensor | None:
    (x,) = b.operands(op)
    if not x.dtype.is_integer or (x.dtype.kind == "int" and op.kind in ("abs", "sign")):
        return None
    return core.minimum(x, 1) if op.kind == "sign" else x


@ALWAYS.on("pow")
def square_and_multiply(b: Builder, op: Op) -> Tensor | None:
    """XLA reads only the low six bits of an integer exponent."""
    base, exponent = b.operands(op)
    if not base.dtype.is_integer:
        return None
    known = exponent.constant
    bits = base.dtype.bits if known is None else int(known.max(initial=1)).bit_length()
    exponent, factors = core.maximum(exponent, 0), []
    for bit in range(bits):
        factors.append(core.select(core.equal((exponent >> bit) & 1, 1), base, 1))
        base = base * base
    return reduce(Tensor.__mul__, factors)


@ALWAYS.on("cast")
def wrap_narrow_integers(b: Builder, op: Op) -> Tensor | None:
    """XLA saturates where TensorFlow goes through a wider integer and wraps around."""
    (x,), dtype = b.operands(op), op.result.type.dtype
    if not x.dtype.is_float or not dtype.is_integer or dtype in (I32, I64, U64):
        return None
    return x.astype(I32 if dtype.bits < 32 else I64).astype(dtype)


@ALWAYS.on("div")
def divide_exactly_before_a_step(b: Builder, op: Op) -> Tensor | None:
    """XLA multiplies by the reciprocal of a constant or broadcast divisor, and floor(41 * (1 / 41)) is 0."""
    x, y = b.operands(op)
    if y.producer("barrier") or not last_bit_shows(op.result):
        return None
    return x / b.emit("barrier", core.broadcast_to(y, op.result.type.shape))


@ALWAYS.on("mul")
def round_product_before_a_step(b: Builder, op: Op) -> Tensor | None:
    """XLA may compute p = a * b + c twice, once with a fused multiply-add. Then floor(p) and p - floor(p) disagree."""
    is_added = any(user.kind in ("add", "sub") for user in op.result.users)
    return b.emit("barrier", _again(b, op, *b.operands(op))) if is_added and last_bit_shows(op.result) else None


@ALWAYS.on("add", "sub", "mul", "div")
def keep_constants_apart(b: Builder, op: Op) -> Tensor | None:
    """XLA makes x + (c + d) of (x + c) + d, and does the same with products, so (x + big) - big would be x."""
    x, y = b.operands(op)
    inner = x.producer("add", "sub") if op.kind in ("add", "sub") else x.producer("mul", "div")
    if inner is None or not x.dtype.is_float or y.constant is None:
        return None
    if all(operand.constant is None for operand in inner.operands) or may_merge_constants(inner, op):
        return None
    return _again(b, op, b.emit("barrier", x), y)


@ALWAYS.on("reduce", "cumulative")
def accumulate_in_float32(b: Builder, op: Op) -> Tensor | None:
    (x,) = b.operands(op)
    return _again(b, op, x.astype(F32)).astype(x.dtype) if x.dtype in (F16, BF16) else None


@ALWAYS.on("cumulative")
def scan_by_doubling(b: Builder, op: Op) -> Tensor | None:
    """A window must have a fixed size, so an open axis takes log n shifted combinations instead."""
    (x,), axis, kind = b.operands(op), op.attrs["axis"], op.attrs["kind"]
    length = x.shape[axis]
    if isinstance(length, int):
        return None

    def step(reach: Tensor, partial: Tensor) -> list[Tensor]:
        padded = core.pad_along(partial, axis, length, 0, identity_of(kind, x.dtype))
        earlier = core.dynamic_slice(padded, [length - reach], [length], [axis])
        return [reach * 2, b.elementwise({"sum": "add", "prod": "mul"}.get(kind, kind), earlier, partial)]

    scanned: Tensor = core.while_loop(b, lambda reach, _: reach < length, step, [b.constant(1, I32), x])[1]
    return scanned


@ALWAYS.on("arg_reduce")
def first_position_of_extreme(b: Builder, op: Op) -> Tensor:
    """Two plain reductions vectorise, while one over pairs of a value and a position does not."""
    (x,), axis, kind = b.operands(op), op.attrs["axis"], op.attrs["kind"]
    if x.dtype.is_float:
        x = core.select(core.equal(x, x), x, identity_of(kind, x.dtype))
    last = max_dim(x.shape[axis] - 1, 0)
    positions = core.reshape(b.iota(x.shape[axis]), [x.shape[axis]] + [1] * (x.rank - axis - 1))
    is_extreme = core.equal(x, core.reduce(x, kind, [axis], keepdims=True))
    return core.minimum(core.reduce(core.select(is_extreme, positions, last), "min", [axis]), last)


@ALWAYS.on("top_k")
def top_k_in_total_order(b: Builder, op: Op) -> list[Tensor]:
    """XLA orders the two zeros, and NaNs, by their signs, which core does not."""
    (x,) = b.operands(op)
    keys = core.select(core.equal(x, x), core.select(core.equal(x, 0), 0, x), np.nan)
    positions = b.emit("largest", keys, k=op.attrs["k"])
    return [core.gather(x, positions, -1, batch_dims=x.rank - 1), positions]


@ALWAYS.on("gather", "conv", "max_pool")
def read_from_nothing(b: Builder, op: Op) -> Tensor | None:
    type = op.result.type
    if all(0 not in operand.type.shape for operand in op.operands):
        return None
    return b.full(type.shape, type.dtype.lowest if op.kind == "max_pool" else 0, type.dtype)


@ALWAYS.on("scatter")
def scatter_nothing(b: Builder, op: Op) -> Tensor | None:
    x, indices, _ = b.operands(op)
    return x if indices.shape == (0,) else None


@ALWAYS.on("dynamic_slice", "dynamic_update_slice")
def window_too_large(b: Builder, op: Op) -> Tensor | None:
    x, is_read = b.wrap(op.operands[0]), op.kind == "dynamic_slice"
    window = (op.result if is_read else op.operands[1]).type.shape
    if not any(provably_le(extent + 1, size) for extent, size in zip(x.shape, window, strict=True)):
        return None
    return b.zeros(window, x.dtype) if is_read else x


@ALWAYS.on("gather", "scatter", "dynamic_slice", "dynamic_update_slice")
def widen_indices(b: Builder, op: Op) -> Tensor | None:
    """XLA clamps an index in the index's own type, and wants one type for all."""
    operands = b.operands(op)
    places = slice(1, 2) if op.kind == "scatter" else slice(2 if op.kind == "dynamic_update_slice" else 1, None)
    if {index.dtype for index in operands[places]} in (set(), {I32}, {I64}):
        return None
    operands[places] = [index.astype(I64) for index in operands[places]]
    return _again(b, op, *operands)


@UNORDERED_SCATTER.on("scatter")
def keep_last_updates(b: Builder, op: Op) -> Tensor | None:
    """Moves the index of each update that a later one overwrites out of range, so that their order does not matter."""
    x, indices, updates = b.operands(op)
    if op.attrs["combine"] != "set" or indices.shape == (1,) or indices.producer("barrier"):
        return None
    order = b.iota(indices.shape[0])
    last = core.scatter(b.zeros(x.shape[:1], I32), indices, order, "max")
    return core.scatter(
        x, b.emit("barrier", core.select(core.equal(core.gather(last, indices), order), indices, -1)), updates
    )
