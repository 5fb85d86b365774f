"""Products of int8 tensors that were widened only because TensorFlow has no kernel for them become XLA's, on int8."""

import string
from typing import Any, NamedTuple

import numpy as np

from tfkiln.core.windows import dilated, same_padding
from tfkiln.ir import OPEN, Module, TensorType, Value
from tfkiln.ir.dtypes import F32, I8, I32
from tfkiln.tf import vocabulary
from tfkiln.tf.emitter import Emitter

_WIDE = TensorType(I32)


class _Quantized(NamedTuple):
    """Stands for `cast(values) - zero_point`."""

    values: Value
    zero_point: int


def replace_cast_hacks(module: Module) -> None:
    for op in module.walk():
        rewrite = _REWRITES.get(op.name)
        if (
            rewrite
            and len(op.operands) == 2
            and (x := _quantized(op.operands[0]))
            and (y := _quantized(op.operands[1]))
        ):
            emit = Emitter.ahead_of(op)
            if result := rewrite(emit, x, y, vocabulary.attributes(op)):
                result.type = TensorType(I32, op.result.type.dims)
                op.replace(emit.retyped([result], [op.result.type]))


def _quantized(value: Value) -> _Quantized | None:
    """Where TensorFlow has no int32 kernel either, it is widened once more, to float32."""
    if (cast := value.producer("tf.Cast")) and (cast.operands[0].type.dtype, value.type.dtype) == (I32, F32):
        value = cast.operands[0]
    zero_point = 0
    if shift := value.producer("tf.Sub"):
        value, offset = shift.operands[0], shift.operands[1].constant
        if not isinstance(offset, np.ndarray) or offset.size == 0 or offset.min() != offset.max():
            return None
        if shift.result.type != value.type or not I8.lowest <= (zero_point := int(offset.max())) <= I8.highest:
            return None
    cast = value.producer("tf.Cast")
    if cast is None or value.type.dtype != I32 or cast.operands[0].type.dtype != I8:
        return None
    return _Quantized(cast.operands[0], zero_point) if cast.operands[0].type.dims is not None else None


def _dimension_numbers(fields: dict[int, Any]) -> str:
    """One of XLA's messages whose fields all hold small numbers, or lists of them."""
    return "".join(chr(field << 3) + chr(number) for field in fields for number in np.ravel(fields[field]).tolist())


def _wide(emit: Emitter, kind: str, *operands: Value | Any, **attrs: Any) -> Value:
    """An op that gives int32. Plain numbers among its operands become constants."""
    return emit.value(kind, [x if isinstance(x, Value) else emit.constant(x) for x in operands], _WIDE, **attrs)


def _dot(emit: Emitter, x: _Quantized, y: _Quantized, left: str, right: str, output: str) -> Value:
    """(x - a)(y - b) = xy - a sum(y) - b sum(x - a), with axes named as einsum names them."""
    batch = [label for label in output if label in left and label in right]
    summed = [label for label in left if label not in output]
    given = batch + [label for label in left + right if label in output and label not in batch]

    def total(values: Value, labels: str) -> Value:
        """Over the summed axes, and laid out to broadcast against the product."""
        kept = [label for label in given if label in labels]
        result = _wide(emit, "Einsum", values, equation=f"{labels}->{''.join(kept)}")
        for axis, label in enumerate(given):
            result = result if label in kept else _wide(emit, "ExpandDims", result, axis)
        return result

    axes = [[side.index(label) for label in labels] for labels in (summed, batch) for side in (left, right)]
    numbers = _dimension_numbers(dict(enumerate(axes, 1)))
    product = _wide(emit, "XlaDotV2", x.values, y.values, dimension_numbers=numbers, precision_config="")
    if x.zero_point:
        product = _less(emit, product, x.zero_point, total(_wide(emit, "Cast", y.values), right))
    if y.zero_point:
        shifted = _wide(emit, "Sub", _wide(emit, "Cast", x.values), x.zero_point)
        product = _less(emit, product, y.zero_point, total(shifted, left))
    order = [given.index(label) for label in output]
    return product if order == sorted(order) else _wide(emit, "Transpose", product, order)


def _less(emit: Emitter, product: Value, factor: int, total: Value) -> Value:
    return _wide(emit, "Sub", product, _wide(emit, "Mul", total, factor))


def _einsum(emit: Emitter, x: _Quantized, y: _Quantized, attrs: dict[str, Any]) -> Value | None:
    left, right, output = terms = attrs["equation"].replace("->", ",").split(",")
    labels = "".join(terms)
    is_plain = all(len(set(term)) == len(term) for term in terms) and all(labels.count(label) > 1 for label in labels)
    return _dot(emit, x, y, left, right, output) if is_plain else None


def _matmul(emit: Emitter, x: _Quantized, y: _Quantized, attrs: dict[str, Any]) -> Value:
    batches = [side.values.type.shape[:-2] for side in (x, y)]
    if all(batches) and (batches[0] != batches[1] or not all(isinstance(size, int) for size in batches[0])):
        x, y = _with_one_batch(emit, x, y)
    left, right = (string.ascii_uppercase[: len(side.values.type.shape) - 2] for side in (x, y))
    output = f"{left or right}mn"
    left += "km" if attrs.get("transpose_a") or attrs.get("adj_x") else "mk"
    right += "nk" if attrs.get("transpose_b") or attrs.get("adj_y") else "kn"
    return _dot(emit, x, y, left, right, output)


def _with_one_batch(emit: Emitter, *sides: _Quantized) -> list[_Quantized]:
    """XLA's product does not broadcast."""
    ranks, shapes = [len(x.values.type.shape) - 2 for x in sides], [_wide(emit, "Shape", x.values) for x in sides]
    batches = (_wide(emit, "Slice", shape, [0], [rank]) for shape, rank in zip(shapes, ranks, strict=True))
    batch, spread = _wide(emit, "BroadcastArgs", *batches), []
    for x, shape, rank in zip(sides, shapes, ranks, strict=True):
        whole = _wide(emit, "ConcatV2", batch, _wide(emit, "Slice", shape, [rank], [2]), 0)
        type = TensorType(I8, (*[OPEN] * max(ranks), *x.values.type.shape[-2:]))
        spread.append(x._replace(values=emit.value("BroadcastTo", [x.values, whole], type)))
    return spread


def _padded(emit: Emitter, x: _Quantized, spans: list[Any], attrs: dict[str, Any]) -> Value:
    """Padding stands for zero, so it is done before the convolution, with the zero point."""
    (batch, *spatial, channels), strides = x.values.type.shape, attrs["strides"][1:-1]
    padding: Any = np.reshape(attrs.get("explicit_paddings") or [0] * (2 * len(spans) + 4), (-1, 2))
    if attrs["padding"] == "SAME" and all(isinstance(size, int) for size in spatial):
        padding = [(0, 0), *same_padding(tuple(spatial), spans, strides), (0, 0)]
    elif attrs["padding"] == "SAME":
        last = _wide(emit, "FloorMod", _wide(emit, "Sub", _wide(emit, "Shape", x.values), 1), [1, *strides, 1])
        totals = _wide(emit, "Maximum", _wide(emit, "Sub", np.subtract([1, *spans, 1], 1), last), 0)
        lows = _wide(emit, "FloorDiv", totals, 2)
        padding = _wide(emit, "Pack", lows, _wide(emit, "Sub", totals, lows), axis=1)
    if not isinstance(padding, Value) and not np.any(padding):
        return x.values
    operands = [
        x.values,
        padding if isinstance(padding, Value) else emit.constant(padding),
        emit.constant(x.zero_point, I8),
    ]
    return emit.value("PadV2", operands, TensorType(I8, (batch, *[OPEN] * len(spatial), channels)))


def _convolution(emit: Emitter, x: _Quantized, kernel: _Quantized, attrs: dict[str, Any]) -> Value | None:
    weights, (*window, depth, width), channels = kernel.values, kernel.values.type.shape, x.values.type.shape[-1]
    is_known = weights.type.is_static and isinstance(channels, int)
    if kernel.zero_point or not is_known or not attrs["data_format"].endswith("C"):
        return None
    count, strides, dilations = len(window), attrs["strides"][1:-1], attrs["dilations"][1:-1]
    image = _padded(emit, x, list(dilated(window, dilations)), attrs)
    if attrs.get("is_depthwise"):
        depth, shape = 1, (*window, 1, depth * width)
        weights = emit.value("Reshape", [weights, emit.constant(shape)], TensorType(I8, shape))
    inner, last = list(range(1, count + 1)), count + 1
    numbers = {3: count, 4: last, 6: list(range(count)), 7: 0, 8: last, 9: 0, 10: last, 11: inner, 12: inner}
    operands = image, weights, strides, [(0, 0)] * count, [1] * count, dilations, channels // depth
    product = _wide(emit, "XlaConvV2", *operands, dimension_numbers=_dimension_numbers(numbers), precision_config="")
    if not x.zero_point:
        return product
    total = _wide(emit, "Sum", _wide(emit, "Cast", weights), list(range(last)), keep_dims=False)
    return _less(emit, product, x.zero_point, total)


def _depthwise(emit: Emitter, x: _Quantized, kernel: _Quantized, attrs: dict[str, Any]) -> Value | None:
    return _convolution(emit, x, kernel, attrs | {"is_depthwise": True})


_REWRITES = {
    "tf.MatMul": _matmul,
    "tf.BatchMatMulV2": _matmul,
    "tf.Einsum": _einsum,
    "tf.Conv2D": _convolution,
    "tf.Conv3D": _convolution,
    "tf.DepthwiseConv2dNative": _depthwise,
}
