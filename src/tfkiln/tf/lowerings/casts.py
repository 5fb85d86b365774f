"""Casts of values, and of bits."""

import functools
import operator

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import DType
from tfkiln.ir.dtypes import BOOL, F32, F64, STRING, dtype_named
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import is_nan, unsigned
from tfkiln.tf.lowerings.operands import expect, fixed, widened

_MANTISSA_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


@lowers("Cast")
def cast(b: Builder, x: Tensor, *, DstT: DType, Truncate: bool) -> Tensor:
    if x.dtype == DstT:
        return x
    expect(STRING not in (x.dtype, DstT), f"cannot cast {x.dtype} to {DstT}")
    if not DstT.is_complex:
        x = core.real(x)
    if DstT == BOOL:
        return core.not_equal(x, 0)
    if Truncate and x.dtype in (F32, F64) and DstT.is_float:
        dropped = max(_MANTISSA_BITS[x.dtype.name] - _MANTISSA_BITS[DstT.name], 0)
        cut = core.bitcast(core.bitcast(x, unsigned(x.dtype.bits)) >> dropped << dropped, x.dtype)
        x = core.select(is_nan(x), x, cut)
    if x.dtype.is_float and DstT.is_integer and DstT.bits < 32:
        # TensorFlow's vector instructions saturate, and models that make pixels rely on that.
        x = core.clamp(widened(x), DstT.lowest, DstT.highest)
    return x.astype(DstT)


@lowers("Bitcast")
def bitcast(b: Builder, x: Tensor, *, type: DType) -> Tensor:
    """Between types of different widths, the narrower one has an extra last axis, least significant part first."""
    if x.dtype == type:
        return x
    if x.dtype.is_complex:
        parts = core.stack([core.real(x), core.imag(x)], -1)
        if type.bits > x.dtype.bits:
            return bitcast(b, bitcast(b, parts, type=F64), type=type)
        words = bitcast(b, parts, type=type)
        return words if type.bits >= parts.dtype.bits else core.reshape(words, (*x.shape, x.dtype.bits // type.bits))
    if type.is_complex:
        part = dtype_named(f"float{type.bits // 2}")
        if x.dtype.bits < part.bits:
            x = core.reshape(x, (*x.shape[:-1], 2, part.bits // x.dtype.bits))
        parts = bitcast(b, x, type=part)
        return core.make_complex(parts[..., 0], parts[..., 1])
    bits = x.astype(unsigned(8)) if x.dtype == BOOL else core.bitcast(x, unsigned(x.dtype.bits))
    bits = _regrouped(bits, unsigned(type.bits))
    return core.not_equal(bits, 0) if type == BOOL else core.bitcast(bits, type)


def _regrouped(bits: Tensor, dtype: DType) -> Tensor:
    have, want = bits.dtype.bits, dtype.bits
    if have > want:
        return core.stack([(bits >> shift).astype(dtype) for shift in range(0, have, want)], -1)
    if have < want:
        expect(bits.rank > 0, f"a scalar cannot be bitcast to a type of {want} bits")
        bits = core.conform(bits, (*bits.shape[:-1], want // have), "the input")
        pieces = (bits[..., index].astype(dtype) << index * have for index in range(fixed(bits.shape[-1])))
        return functools.reduce(operator.or_, pieces)
    return bits


@lowers("ToBool")
def truth(b: Builder, x: Tensor) -> Tensor:
    """A scalar is true unless it is zero or empty; anything else is true if it has elements."""
    if x.rank:
        return b.from_dims(x.size) > 0
    return x if x.dtype == BOOL else core.not_equal(x, b.zeros((), x.dtype))
