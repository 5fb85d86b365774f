"""The lowest version of each builtin that can run an op, so that a file loads on the oldest runtime possible."""

from tfkiln.backends.tflite.grids import Quantized
from tfkiln.ir import Op, Value

# The version that added a type, for the types that lowering lets through.
_BY_TYPE = {
    "add": {"int8": 2, "int64": 4},
    "sub": {"int8": 2, "int64": 4},
    "mul": {"int8": 2, "int64": 5},
    "broadcast_to": {"int8": 3, "int16": 3},
    "cast": {"uint32": 2, "int8": 3, "uint16": 4, "float16": 5, "float64": 5, "int4": 6, "bfloat16": 7},
    "concatenation": {"int8": 2, "int16": 3},
    "conv_2d": {"int8": 3},
    "depthwise_conv_2d": {"int8": 3},
    "dequantize": {"int8": 2, "float16": 3, "int4": 6},
    "dynamic_update_slice": {"float16": 3, "int16": 4},
    "equal": {"int8": 2, "string": 3},
    "not_equal": {"int8": 2, "string": 3},
    "fill": {"bool": 2, "string": 2, "int8": 3, "int16": 3},
    "fully_connected": {"int8": 4},
    "gather": {"int8": 2, "bool": 3, "int16": 4, "int4": 7},
    "gather_nd": {"string": 2, "int16": 3, "bool": 5},
    "reverse_v2": {"bool": 2, "int8": 3},
    "split": {"int8": 2, "int32": 3, "int16": 4},
    "squeeze": {"string": 2},
    "strided_slice": {"int8": 2, "bool": 3},
    "transpose": {"int8": 2, "bool": 3, "int16": 5},
}
_INT8_IS_VERSION_2 = """
    abs arg_max arg_min average_pool_2d batch_matmul exp gelu greater greater_equal less less_equal log log_softmax
    logistic max_pool_2d maximum mean minimum pack pad padv2 reduce_max reduce_min relu relu6 resize_bilinear
    resize_nearest_neighbor rsqrt softmax slice leaky_relu sqrt squared_difference sum tanh topk_v2 transpose_conv
""".split()  # noqa: SIM905
_FOR_INT16_LEVELS = {
    **dict.fromkeys(("average_pool_2d", "max_pool_2d", "tanh", "logistic", "softmax", "batch_matmul", "pad"), 3),
    **dict.fromkeys(("mean", "reduce_max", "reduce_min", "relu", "relu6", "rsqrt", "abs", "add", "dequantize"), 3),
    **dict.fromkeys(("conv_2d", "mul", "maximum", "minimum", "resize_bilinear", "resize_nearest_neighbor"), 4),
    "depthwise_conv_2d": 5,
    "sub": 5,
    "fully_connected": 7,
    "leaky_relu": 2,
    "exp": 2,
    "slice": 4,
}
_FOR_FIVE_AXES = {
    "transpose": 4,
    "strided_slice": 4,
    "pad": 4,
    "padv2": 4,
    "sub": 3,
    "div": 2,
    "maximum": 3,
    "minimum": 3,
}


def version_of(op: Op) -> int:
    kind, values = op.kind, (*op.operands, *op.results)
    typed = values if kind == "cast" else values[-1:] if kind in ("fill", "split", "transpose_conv") else values[:1]
    by_type = _BY_TYPE.get(kind, {"int8": 2} if kind in _INT8_IS_VERSION_2 else {})
    needs = [1, *(by_type.get(value.type.dtype.name, 1) for value in typed), _for_options(op)]
    if any(isinstance(value.type.dtype, Quantized) and value.type.dtype.bits == 16 for value in typed):
        needs.append(_FOR_INT16_LEVELS.get(kind, 1))
    if kind in _FOR_FIVE_AXES and len(op.results[0].type.dims or ()) > 4:
        needs.append(_FOR_FIVE_AXES[kind])
    return max(needs)


def _for_options(op: Op) -> int:
    attrs, weights = op.attrs, op.operands[1].type.dtype.name if len(op.operands) > 1 else None
    match op.kind:
        case "broadcast_to" | "copy_state":
            return 2
        case "fully_connected" if attrs.get("asymmetric_quantize_inputs") and weights == "int4":
            # Scales for blocks have no version. LiteRT misreads them before 2.1, which is the first to have this one.
            return 14 if len(_varying_axes(op.operands[1])) > 1 else 13
        case "fully_connected" if attrs.get("asymmetric_quantize_inputs"):
            return 9
        case "fully_connected" if weights == "int4":
            return 12 if _varying_axes(op.operands[1]) else 10
        case "conv_2d" | "depthwise_conv_2d" if weights == "int4":
            return 7
        case "dequantize" if _varying_axes(op.operands[0]):
            return 5
        case "conv_2d" if op.operands[0].type.shape[-1] != op.operands[1].type.shape[-1]:
            return 6
        case "depthwise_conv_2d" if (attrs["dilation_h_factor"], attrs["dilation_w_factor"]) != (1, 1):
            return 2
        case "fully_connected" if attrs["keep_num_dims"]:
            return 5
        case "mul" if _rescales_upwards(op):
            return 3
        case "gather" if attrs["batch_dims"]:
            return 5
        case "resize_bilinear" if attrs["half_pixel_centers"]:
            return 3
        case "resize_nearest_neighbor" if attrs["half_pixel_centers"] or attrs["align_corners"]:
            return 3
        case "quantize" if op.result.type.dtype.bits == 16:
            return 2
        case "transpose_conv":
            return 3 if attrs["fused_activation_function"] == "NONE" else 4
    return 1


def _varying_axes(value: Value) -> list[int]:
    return dtype.varying_axes if isinstance(dtype := value.type.dtype, Quantized) else []


def _rescales_upwards(product: Op) -> bool:
    dtypes = [value.type.dtype for value in (*product.operands, product.result)]
    scales = [dtype.scales.max() for dtype in dtypes if isinstance(dtype, Quantized)]
    return len(scales) == 3 and bool(scales[0] * scales[1] >= scales[2])
