"""Quantising, and the ops that imitate it in floats."""

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.core.fake_quant import fake_quant, nudged
from tfkiln.core.rounding import round_half_away
from tfkiln.ir import DType, Op
from tfkiln.ir.dtypes import F32, F64
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.numbers import finite_range
from tfkiln.tf.lowerings.operands import expect, static_int, with_trailing_axes


def _range_for(x: Tensor, low: Tensor, high: Tensor, bits: int, op: Op) -> list[Tensor]:
    expect(2 <= bits <= 16, f"num_bits must be from 2 to 16, not {bits}")
    return [core.conform(bound, x.shape[-1:] if "PerChannel" in op.kind else (), "the range") for bound in (low, high)]


@lowers("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, *, num_bits: int, narrow_range: bool, op: Op
) -> Tensor:
    low, high = _range_for(x, low, high, num_bits, op)
    return fake_quant(x, low, high, num_bits, narrow_range, by_inverse=op.kind != "FakeQuantWithMinMaxVars")


@lowers("FakeQuantWithMinMaxArgs")
def fake_quantize_fixed(
    b: Builder, x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool, op: Op
) -> Tensor:
    expect(min < max, f"the range from {min} to {max} is empty")
    low, high = b.constant(min, F32), b.constant(max, F32)
    return fake_quantize(b, x, low, high, num_bits=num_bits, narrow_range=narrow_range, op=op)


@lowers("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient")
def fake_quantize_grad(
    b: Builder, gradient: Tensor, x: Tensor, low: Tensor, high: Tensor, *, num_bits: int, narrow_range: bool, op: Op
) -> list[Tensor]:
    """Inside the range the gradient passes; outside it goes to the nearer bound."""
    low, high = _range_for(x, low, high, num_bits, op)
    is_set = core.not_equal(low, 0) | core.not_equal(high, 0)
    low, high, _ = nudged(low, high, num_bits, narrow_range)
    gradient, axes = core.conform(gradient, x.shape, "the gradient"), range(x.rank - low.rank)
    outside = [core.reduce(gradient * (is_set & side).astype(F32), "sum", axes) for side in (x < low, x > high)]
    return [gradient * (~is_set | ((x >= low) & (x <= high))).astype(F32), *outside]


@lowers("FakeQuantWithMinMaxArgsGradient")
def fake_quantize_fixed_grad(
    b: Builder, gradient: Tensor, x: Tensor, *, min: float, max: float, num_bits: int, narrow_range: bool, op: Op
) -> Tensor:
    low, high = b.constant(min, F32), b.constant(max, F32)
    return fake_quantize_grad(b, gradient, x, low, high, num_bits=num_bits, narrow_range=narrow_range, op=op)[0]


def _along(x: Tensor, axis: int, *bounds: Tensor) -> list[Tensor]:
    """Bounds for the whole of `x` where `axis` is -1, and else one for each position on that axis."""
    if axis == -1:
        return [core.reshape(bound, ()) for bound in bounds]
    shape = [x.shape[core.normal_axis(axis, x.rank)]]
    return [with_trailing_axes(core.conform(bound, shape, "the range"), x.rank - axis) for bound in bounds]


def _other_axes(x: Tensor, axis: int) -> list[int]:
    return [other for other in range(x.rank) if other != axis]


def _symmetric_scale(low: Tensor, high: Tensor, first: float, last: float) -> Tensor:
    """The largest factor that keeps zero at zero and both bounds among the levels."""
    unlimited = finite_range(low.dtype)[1]
    below, above = (
        core.select(bound * level > 0, level / bound, unlimited) for bound, level in ((low, first), (high, last))
    )
    return core.minimum(below, above)


@lowers("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def round_trip(
    b: Builder,
    x: Tensor,
    low: Tensor,
    high: Tensor,
    bits: Tensor | None = None,
    *,
    signed_input: bool,
    num_bits: int = 8,
    range_given: bool,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Tensor:
    count = 1 << (static_int(bits) if bits else num_bits)
    first, last = (int(narrow_range) - count / 2, count / 2 - 1) if signed_input else (0.0, count - 1.0)
    if range_given:
        low, high = _along(x, axis, low, high)
        b.check(low <= high, "the range's minimum is above its maximum")
    else:
        low, high = (core.reduce(x, kind, _other_axes(x, axis), keepdims=True) for kind in ("min", "max"))
    scale = _symmetric_scale(low, high, first, last)
    if range_given:  # The bound that sets the scale stays, and the other moves out to the last level.
        by_low = (low * first > 0) & core.equal(scale, first / low) & ~core.equal(scale, last / high)
        x = core.clamp(x, core.select(by_low, low, first * (high / last)), core.select(by_low, last / scale, high))
    return (core.floor(x * scale + 0.5) if round_mode == "HALF_UP" else core.round_even(x * scale)) / scale


@lowers("QuantizeAndDequantize")
def round_trip_fixed(
    b: Builder, x: Tensor, *, signed_input: bool, num_bits: int, range_given: bool, input_min: float, input_max: float
) -> Tensor:
    low, high = b.constant(input_min, x.dtype), b.constant(input_max, x.dtype)
    return round_trip(b, x, low, high, signed_input=signed_input, num_bits=num_bits, range_given=range_given)


@lowers("QuantizeAndDequantizeV4Grad")
def round_trip_grad(b: Builder, gradient: Tensor, x: Tensor, low: Tensor, high: Tensor, *, axis: int) -> list[Tensor]:
    least, most = _along(x, axis, low, high)
    return [core.select((x >= least) & (x <= most), gradient, 0), *(b.zeros(end.shape, x.dtype) for end in (low, high))]


@lowers("QuantizeV2")
def quantize(
    b: Builder,
    x: Tensor,
    low: Tensor,
    high: Tensor,
    *,
    T: DType,
    mode: str,
    round_mode: str,
    narrow_range: bool,
    axis: int,
    ensure_minimum_range: float,
) -> list[Tensor]:
    """Also gives the range that was used, which holds zero and is not too narrow."""
    shape = () if axis == -1 else low.shape
    low, high = _along(x, axis, low, high)
    b.check(low <= high, "the range's minimum is above its maximum")
    least_width = core.maximum(core.maximum(abs(low), abs(high)), 1) * ensure_minimum_range
    low = core.minimum(low, 0)
    high = core.maximum(core.maximum(high, low + least_width), 0)
    first, last = float(T.lowest), float(T.highest)
    if mode == "SCALED":
        scale = _symmetric_scale(low, high, first + int(narrow_range), last)
        low, high = (first + int(narrow_range)) / scale, last / scale
        rounded = core.round_even if round_mode == "HALF_TO_EVEN" else round_half_away
        levels = rounded(core.clamp(x, low, high) * scale)
    elif mode == "MIN_FIRST":
        scale = (last - first) / (high - low)
        levels = round_half_away(x * scale) - round_half_away(low * scale) + first
    else:
        levels = round_half_away((core.clamp(x, low, high) - low) * ((last - first) / (high - low)) + first)
    levels = levels.astype(F64) if T.bits == 32 else levels
    return [core.clamp(levels, first, last).astype(T), core.reshape(low, shape), core.reshape(high, shape)]


@lowers("Dequantize")
def dequantize(
    b: Builder, x: Tensor, low: Tensor, high: Tensor, *, mode: str, narrow_range: bool, axis: int, dtype: DType
) -> Tensor:
    low, high = _along(x, axis, low, high)
    first, last, levels = float(x.dtype.lowest), float(x.dtype.highest), x.astype(F32)
    if mode == "SCALED":
        step = core.maximum(low / (first + int(narrow_range)), high / last) if first else high / last
        return (levels * step).astype(dtype)
    step = (high - low) / (last - first)
    if mode == "MIN_FIRST":
        low = core.select(step > 0, round_half_away(low / step) * step, low)
    return ((levels - first) * step + low).astype(dtype)
