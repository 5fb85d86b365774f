"""Each builtin operator, spelt in TensorFlow's ops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfkiln.formats.flatbuffer import Table
from tfkiln.importers.tflite import lookups as lookups
from tfkiln.importers.tflite import recurrent
from tfkiln.importers.tflite import stablehlo as stablehlo
from tfkiln.importers.tflite.spelling import SPELLINGS, Spelling, reads, unreadable
from tfkiln.ir import TensorType, Value
from tfkiln.ir.dtypes import BOOL, I32, RESOURCE, dtype_named


def _pairs(text: str) -> dict[str, str]:
    """`name` stands for `name:Name`."""
    words = (word.partition(":") for word in text.split())
    return {name: other or name.title().replace("_", "") for name, _, other in words}


# Builtins that are one op with the same operands. Each has the same attributes too, unless `_RENAMED` has a new name.
_SAME = _pairs("""
    abs add:AddV2 add_n arg_max arg_min atan2 batch_matmul:BatchMatMulV2 batch_to_space_nd:BatchToSpaceND bitcast
    bitwise_xor broadcast_args broadcast_to bucketize cast ceil complex_abs cos cumsum depth_to_space dequantize:Cast
    div dynamic_update_slice:XlaDynamicUpdateSlice elu equal exp expand_dims fill floor floor_div floor_mod
    gather_nd greater greater_equal hashtable_size:LookupTableSizeV2 imag leaky_relu less less_equal
    local_response_normalization:LRN log log_softmax logical_and logical_not logical_or logistic:Sigmoid matrix_diag
    matrix_set_diag maximum minimum mirror_pad mul neg not_equal
    one_hot pack pad padv2:PadV2 pow quantize:Cast random_standard_normal random_uniform range rank real
    relu relu6 resize_bilinear
    resize_nearest_neighbor reverse_sequence reverse_v2 right_shift round rsqrt scatter_nd segment_sum select select_v2
    shape sign sin slice space_to_batch_nd:SpaceToBatchND space_to_depth split split_v sqrt square
    squared_difference squeeze sub tanh tile topk_v2:TopKV2 transpose unique unpack unsorted_segment_max
    unsorted_segment_min unsorted_segment_prod unsorted_segment_sum where zeros_like
    hashtable_import:LookupTableImportV2 multinomial
""")
_RENAMED = {"radius": "depth_radius"}
_IMPLIED = (
    "asymmetric_quantize_inputs",
    "idx_out_type",
    "num",
    "num_splits",
    "out_type",
    "output_type",
    "pot_scale_int16",
    "values_count",
)
_REDUCTIONS = _pairs("mean sum reduce_all:All reduce_any:Any reduce_max:Max reduce_min:Min reduce_prod:Prod")
_SUPPRESSION: Table = {"pad_to_max_output_size": True, "_as_litert": True}
_CLAMPS = {"RELU": "relu", "RELU6": "relu6", "RELU_N1_TO_1": "relu_n1_to_1"}
# The operands that TensorFlow takes as scalars, and LiteRT as any tensor of one element.
_SCALARS = {
    **dict.fromkeys(("arg_max", "arg_min", "cumsum", "expand_dims", "fill", "multinomial", "topk_v2"), (1,)),
    **dict.fromkeys(("padv2", "split_v"), (2,)),
    **{f"unsorted_segment_{kind}": (2,) for kind in ("max", "min", "prod", "sum")},
    "split": (0,),
    "one_hot": (1, 2, 3),
    "sparse_to_dense": (3,),
    "hashtable_find": (2,),
    "dilate": (2,),
    "stablehlo_pad": (1,),
}


def spell(tf: Spelling, kind: str, operands: Sequence[Value | None], options: Table) -> list[Value]:
    options = {name: _plain(value) for name, value in options.items() if name not in _IMPLIED and value is not None}
    operands = [tf.reshaped(x) if x and at in _SCALARS.get(kind, ()) else x for at, x in enumerate(operands)]
    activation = "NONE" if kind in recurrent.STATES else options.pop("fused_activation_function", "NONE")
    if kind in SPELLINGS:
        results = SPELLINGS[kind](tf, *operands, **options)
    elif kind in _REDUCTIONS:
        results = _reduction(tf, _REDUCTIONS[kind], *operands, **options)
    elif kind in _SAME:
        results = tf.all(_SAME[kind], *operands, **{_RENAMED.get(name, name): value for name, value in options.items()})
    else:
        raise unreadable(f"the operator {kind.upper()}, for which LiteRT has no kernel either")
    first, *rest = [results] if isinstance(results, Value) else results
    return [activated(tf, first, activation), *rest]


def activated(tf: Spelling, x: Value, activation: str) -> Value:
    """Outside the recurrent layers, LiteRT applies only the activations that are clamps, and passes over the others."""
    return spell(tf, _CLAMPS[activation], [x], {})[0] if activation in _CLAMPS else x


def _plain(option: Any) -> Any:
    return tuple(option.tolist()) if isinstance(option, np.ndarray) else option


SPELLINGS.update(
    relu_n1_to_1=lambda tf, x: tf("ClipByValue", x, -1.0, 1.0),
    relu_0_to_1=lambda tf, x: tf("ClipByValue", x, 0.0, 1.0),
    hard_swish=lambda tf, x: tf("Mul", x, tf("Mul", tf("Relu6", tf("AddV2", x, 3.0)), 1 / 6)),
    prelu=lambda tf, x, slope: tf("SelectV2", tf("Less", x, 0.0, to=BOOL), tf("Mul", x, slope), x),
    softmax=lambda tf, x, beta: tf("Softmax", tf("Mul", x, float(beta))),
    l2_normalization=lambda tf, x: tf(
        "Mul", x, tf("Rsqrt", tf("Maximum", tf("Sum", tf("Square", x), -1, keep_dims=True), 1e-12))
    ),
    concatenation=lambda tf, *parts, axis: tf("ConcatV2", *parts, axis),
    gather=lambda tf, x, indices, axis, batch_dims: tf("GatherV2", x, indices, axis, batch_dims=batch_dims),
    embedding_lookup=lambda tf, indices, table: tf("Gather", table, indices),
    fake_quant=lambda tf, x, **options: tf("FakeQuantWithMinMaxArgs", x, **options),
    rfft2d=lambda tf, x, lengths: tf("RFFT2D", x, lengths),
    non_max_suppression_v4=lambda tf, *operands: tf.all("NonMaxSuppressionV4", *operands, **_SUPPRESSION),
    non_max_suppression_v5=lambda tf, *operands: tf.all("NonMaxSuppressionV5", *operands, **_SUPPRESSION),
    sparse_to_dense=lambda tf, *operands: tf("SparseToDense", *operands, validate_indices=False),
    hashtable_find=lambda tf, *operands: tf("LookupTableFindV2", *operands),
)


def _reduction(tf: Spelling, kind: str, x: Any, axes: Any, *, keep_dims: bool) -> Value:
    """LiteRT lets an axis be named twice."""
    if axes.constant is None:
        positive = tf("FloorMod", tf("Cast", tf.reshaped(axes, -1), to=I32), tf("Rank", x, to=I32), to=I32)
        axes, _ = tf.giving(I32, I32).all("Unique", positive)
    elif (rank := len(tf.operand_shapes[0])) and np.all((-rank <= axes.constant) & (axes.constant < rank)):
        axes = np.unique(axes.constant % rank)
    return tf(kind, x, axes, keep_dims=keep_dims)


@reads("hashtable")
def _hashtable(tf: Spelling, table_id: int, **dtypes: str) -> Value:
    named = {name: dtype_named(dtype) for name, dtype in dtypes.items()}
    return tf.emit.value("HashTableV2", [], TensorType(RESOURCE, ()), shared_name=f"table_{table_id}", **named)


@reads("reshape")
def _reshape(tf: Spelling, x: Value, shape: Value | None = None, new_shape: Any = ()) -> Value:
    """Old files give the shape as an option, and spell a scalar's as [0]."""
    if shape is not None and len(tf.operand_shapes[1]) == 1:
        return tf("Reshape", x, shape)
    return tf("Reshape", x, list(new_shape) if new_shape and new_shape != (0,) else [])


@reads("strided_slice")
def _strided_slice(
    tf: Spelling, x: Value, begin: Value, end: Value, strides: Value, offset: bool, **masks: Any
) -> Value:
    """With `offset`, `end` counts from where the slice begins, once that is masked, wrapped and clamped."""
    if offset:
        if masks["ellipsis_mask"] or masks["new_axis_mask"] or strides.constant is None:
            raise unreadable("a STRIDED_SLICE with offsets, and with new axes, an ellipsis or computed strides")
        whole, backwards = tf.giving(I32), (strides.constant < 0).astype(np.int32)
        sizes = whole("Gather", whole("Shape", x), list(range(len(backwards))))
        wrapped = whole("SelectV2", whole("Less", begin, 0, to=BOOL), whole("AddV2", begin, sizes), begin)
        first = whole("Minimum", whole("Maximum", wrapped, -backwards), whole("Sub", sizes, backwards))
        is_masked = np.array([masks["begin_mask"] >> axis & 1 for axis in range(len(backwards))], bool)
        end = whole("AddV2", whole("SelectV2", is_masked, whole("Mul", whole("Sub", sizes, 1), backwards), first), end)
    return tf("StridedSlice", x, begin, end, strides, **masks)


@reads("gelu")
def _gelu(tf: Spelling, x: Value, approximate: bool) -> Value:
    if approximate:
        cubic = tf("AddV2", x, tf("Mul", 0.044715, tf("Pow", x, 3.0)))
        curve = tf("Tanh", tf("Mul", (2 / np.pi) ** 0.5, cubic))
    else:
        curve = tf("Erf", tf("Mul", x, 0.5**0.5))
    return tf("Mul", tf("Mul", 0.5, x), tf("AddV2", 1.0, curve))


@reads("fully_connected")
def _fully_connected(
    tf: Spelling, x: Value, weights: Value, bias: Value | None = None, *, keep_num_dims: bool, **options: Any
) -> list[Value]:
    """With shuffled weights, which the reader has put in order, there is a second result that is only scratch space."""
    if options.get("quant_spec"):
        raise unreadable("a FULLY_CONNECTED with a quantisation of its own")
    if not keep_num_dims:
        x = tf.reshaped(x, -1, tf.size(weights, 1))
    elif len(tf.operand_shapes[0]) == 1:
        return [tf.biased(tf("Einsum", x, weights, equation="i,oi->o"), bias)]
    return [tf.biased(tf("BatchMatMulV2", x, weights, adj_y=True), bias), *[x] * (len(tf.types) - 1)]


def _window(options: Table, axes: str = "hw") -> Table:
    def along(template: str) -> tuple[int, ...]:
        return (1, *(options.get(template.format(axis), 1) for axis in axes), 1)

    return {"strides": along("stride_{}"), "dilations": along("dilation_{}_factor"), "padding": options["padding"]}


@reads("conv_2d")
def _conv_2d(tf: Spelling, x: Value, kernel: Value, bias: Value | None = None, **options: Any) -> Value:
    return tf.biased(tf("Conv2D", x, tf("Transpose", kernel, [1, 2, 3, 0]), **_window(options)), bias)


@reads("conv_3d")
def _conv_3d(tf: Spelling, x: Value, kernel: Value, bias: Value | None = None, **options: Any) -> Value:
    return tf.biased(tf("Conv3D", x, kernel, **_window(options, "dhw")), bias)


@reads("depthwise_conv_2d")
def _depthwise_conv_2d(tf: Spelling, x: Value, kernel: Value, bias: Value | None = None, **options: Any) -> Value:
    """As a convolution with a group for each channel. Files often have the wrong `depth_multiplier`."""
    return tf.biased(tf("Conv2D", x, tf("Transpose", kernel, [1, 2, 0, 3]), **_window(options)), bias)


@reads("transpose_conv")
def _transpose_conv(
    tf: Spelling, shape: Value, kernel: Value, x: Value, bias: Value | None = None, **options: Any
) -> Value:
    return tf.biased(
        tf("Conv2DBackpropInput", shape, tf("Transpose", kernel, [1, 2, 0, 3]), x, **_window(options)), bias
    )


@reads("conv_3d_transpose")
def _conv_3d_transpose(
    tf: Spelling, shape: Value, kernel: Value, x: Value, bias: Value | None = None, **options: Any
) -> Value:
    return tf.biased(tf("Conv3DBackpropInputV2", shape, kernel, x, **_window(options, "dhw")), bias)


def _pool(kind: str) -> Callable[..., Value]:
    def read(tf: Spelling, x: Value, filter_height: int, filter_width: int, padding: str, **strides: int) -> Value:
        window, steps = (1, filter_height, filter_width, 1), (1, strides["stride_h"], strides["stride_w"], 1)
        return tf(kind, x, ksize=window, strides=steps, padding=padding)

    return read


SPELLINGS.update(max_pool_2d=_pool("MaxPool"), average_pool_2d=_pool("AvgPool"))


@reads("l2_pool_2d")
def _l2_pool_2d(tf: Spelling, x: Value, **options: Any) -> Value:
    return tf("Sqrt", _pool("AvgPool")(tf, tf("Square", x), **options))
