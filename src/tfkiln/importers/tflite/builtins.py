"""Each builtin operator, spelt in TensorFlow's ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfkiln.errors import UnsupportedError
from tfkiln.formats.flatbuffer import Table
from tfkiln.ir import DType, Shape, TensorType, Value
from tfkiln.ir.dtypes import BOOL, F32, I32, RESOURCE, dtype_named
from tfkiln.tf.emitter import Emitter


@dataclass(frozen=True)
class Spelling:
    """`tf("Mul", x, 2.0)` emits an op of one result. Python integers become int32, and floats float32."""

    emit: Emitter
    types: list[TensorType]
    operand_shapes: list[Shape]

    def __call__(self, kind: str, /, *operands: Any, to: DType | None = None, **attrs: Any) -> Value:
        return self.emit.value(kind, map(self.value, operands), TensorType(to) if to else self.types[0], **attrs)

    def all(self, kind: str, /, *operands: Any, **attrs: Any) -> list[Value]:
        return self.emit.op(kind, map(self.value, operands), self.types, **attrs).results

    def value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        return self.emit.constant(operand, F32 if isinstance(operand, float) else I32)

    def size(self, x: Value, axis: int) -> Value:
        return self("Gather", self("Shape", x, to=I32), axis, to=I32)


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
    matrix_set_diag maximum mean minimum mirror_pad mul neg not_equal
    one_hot pack pad padv2:PadV2 pow quantize:Cast random_standard_normal random_uniform range rank real
    reduce_all:All reduce_any:Any reduce_max:Max reduce_min:Min reduce_prod:Prod relu relu6 resize_bilinear
    resize_nearest_neighbor reverse_sequence reverse_v2 right_shift round rsqrt scatter_nd segment_sum select select_v2
    shape sign sin slice space_to_batch_nd:SpaceToBatchND space_to_depth sparse_to_dense split split_v sqrt square
    squared_difference squeeze sub sum tanh tile topk_v2:TopKV2 transpose unique unpack unsorted_segment_max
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
_ACTIVATIONS = {"RELU": "relu", "RELU6": "relu6", "RELU_N1_TO_1": "relu_n1_to_1", "TANH": "tanh"}

_SPELLINGS: dict[str, Callable[..., Any]] = {}


def spell(tf: Spelling, kind: str, operands: Sequence[Value | None], options: Table) -> list[Value]:
    options = {name: _plain(value) for name, value in options.items() if name not in _IMPLIED and value is not None}
    activation = "NONE" if kind.endswith("lstm") else options.pop("fused_activation_function", "NONE")
    if kind in _SPELLINGS:
        results = _SPELLINGS[kind](tf, *operands, **options)
    elif kind in _SAME:
        results = tf.all(_SAME[kind], *operands, **{_RENAMED.get(name, name): value for name, value in options.items()})
    else:
        raise unreadable(f"the operator {kind}")
    results = [results] if isinstance(results, Value) else results
    return results if activation == "NONE" else spell(tf, _ACTIVATIONS.get(activation, activation), results, {})


def unreadable(what: str) -> UnsupportedError:
    return UnsupportedError(f"tfkiln cannot read {what}.", "Compile the model that the file was made from.")


def _plain(option: Any) -> Any:
    return tuple(option.tolist()) if isinstance(option, np.ndarray) else option


def _reads(*kinds: str) -> Callable[[Callable[..., Any]], None]:
    return lambda function: _SPELLINGS.update(dict.fromkeys(kinds, function))


_SPELLINGS.update(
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
    non_max_suppression_v4=lambda tf, *operands: tf.all("NonMaxSuppressionV4", *operands, pad_to_max_output_size=True),
    non_max_suppression_v5=lambda tf, *operands: tf.all("NonMaxSuppressionV5", *operands, pad_to_max_output_size=True),
    hashtable_find=lambda tf, table, keys, default: tf("LookupTableFindV2", table, keys, tf("Reshape", default, [])),
)


@_reads("hashtable")
def _hashtable(tf: Spelling, table_id: int, **dtypes: str) -> Value:
    named = {name: dtype_named(dtype) for name, dtype in dtypes.items()}
    return tf.emit.value("HashTableV2", [], TensorType(RESOURCE, ()), shared_name=f"table_{table_id}", **named)


@_reads("reshape")
def _reshape(tf: Spelling, x: Value, shape: Value | None = None, new_shape: Any = ()) -> Value:
    """Old files give the shape as an option, and spell a scalar's as [0]."""
    if shape is not None and len(tf.operand_shapes[1]) == 1:
        return tf("Reshape", x, shape)
    return tf("Reshape", x, list(new_shape) if new_shape and new_shape != (0,) else [])


@_reads("strided_slice")
def _strided_slice(
    tf: Spelling, x: Value, begin: Value, end: Value, strides: Value, offset: bool, **masks: Any
) -> Value:
    return tf("StridedSlice", x, begin, tf("AddV2", begin, end, to=end.type.dtype) if offset else end, strides, **masks)


@_reads("gelu")
def _gelu(tf: Spelling, x: Value, approximate: bool) -> Value:
    if approximate:
        cubic = tf("AddV2", x, tf("Mul", 0.044715, tf("Pow", x, 3.0)))
        curve = tf("Tanh", tf("Mul", (2 / np.pi) ** 0.5, cubic))
    else:
        curve = tf("Erf", tf("Mul", x, 0.5**0.5))
    return tf("Mul", tf("Mul", 0.5, x), tf("AddV2", 1.0, curve))


def _biased(tf: Spelling, x: Value, bias: Value | None) -> Value:
    return x if bias is None else tf("AddV2", x, bias)


@_reads("fully_connected")
def _fully_connected(
    tf: Spelling, x: Value, weights: Value, bias: Value | None = None, *, weights_format: str, keep_num_dims: bool
) -> Value:
    if weights_format != "DEFAULT":
        raise unreadable("shuffled weights")
    if not keep_num_dims:
        x = tf("Reshape", x, tf("Pack", -1, tf.size(weights, 1), to=I32))
    elif len(tf.operand_shapes[0]) == 1:
        return _biased(tf, tf("Einsum", x, weights, equation="i,oi->o"), bias)
    return _biased(tf, tf("BatchMatMulV2", x, weights, adj_y=True), bias)


def _window(options: Table, axes: str = "hw") -> Table:
    def along(template: str) -> tuple[int, ...]:
        return (1, *(options.get(template.format(axis), 1) for axis in axes), 1)

    return {"strides": along("stride_{}"), "dilations": along("dilation_{}_factor"), "padding": options["padding"]}


@_reads("conv_2d")
def _conv_2d(tf: Spelling, x: Value, kernel: Value, bias: Value | None = None, **options: Any) -> Value:
    return _biased(tf, tf("Conv2D", x, tf("Transpose", kernel, [1, 2, 3, 0]), **_window(options)), bias)


@_reads("conv_3d")
def _conv_3d(tf: Spelling, x: Value, kernel: Value, bias: Value | None = None, **options: Any) -> Value:
    return _biased(tf, tf("Conv3D", x, kernel, **_window(options, "dhw")), bias)


@_reads("depthwise_conv_2d")
def _depthwise_conv_2d(tf: Spelling, x: Value, kernel: Value, bias: Value | None = None, **options: Any) -> Value:
    """As a convolution with a group for each channel. Files often have the wrong `depth_multiplier`."""
    return _biased(tf, tf("Conv2D", x, tf("Transpose", kernel, [1, 2, 0, 3]), **_window(options)), bias)


@_reads("transpose_conv")
def _transpose_conv(
    tf: Spelling, shape: Value, kernel: Value, x: Value, bias: Value | None = None, **options: Any
) -> Value:
    return _biased(
        tf, tf("Conv2DBackpropInput", shape, tf("Transpose", kernel, [1, 2, 0, 3]), x, **_window(options)), bias
    )


@_reads("conv_3d_transpose")
def _conv_3d_transpose(
    tf: Spelling, shape: Value, kernel: Value, x: Value, bias: Value | None = None, **options: Any
) -> Value:
    return _biased(tf, tf("Conv3DBackpropInputV2", shape, kernel, x, **_window(options, "dhw")), bias)


def _pool(kind: str) -> Callable[..., Value]:
    def read(tf: Spelling, x: Value, filter_height: int, filter_width: int, padding: str, **strides: int) -> Value:
        window, steps = (1, filter_height, filter_width, 1), (1, strides["stride_h"], strides["stride_w"], 1)
        return tf(kind, x, ksize=window, strides=steps, padding=padding)

    return read


_SPELLINGS.update(max_pool_2d=_pool("MaxPool"), average_pool_2d=_pool("AvgPool"))


def average_levels(tf: Spelling, levels: Value, options: Table) -> Value:
    """A quantised average is often halfway between two levels, and LiteRT then takes the one further from zero."""
    (mean,) = spell(tf, "average_pool_2d", [tf("Cast", levels)], options)
    return tf("Cast", tf("AddV2", mean, tf("Mul", tf("Sign", mean), 0.5001)), to=levels.type.dtype)


@_reads("l2_pool_2d")
def _l2_pool_2d(tf: Spelling, x: Value, **options: Any) -> Value:
    return tf("Sqrt", _pool("AvgPool")(tf, tf("Square", x), **options))


@_reads("unidirectional_sequence_lstm")
def _lstm(tf: Spelling, x: Value, *operands: Any, time_major: bool, cell_clip: float, **options: Any) -> list[Value]:
    """Gives the sequence, and then the last hidden and cell states."""
    weights, biases, (hidden, cell) = operands[:8], operands[11:15], operands[17:19]
    extras = (*operands[8:11], *operands[15:17], *operands[19:], options["diagonal_recurrent_tensors"])
    if any(extras) or None in weights or options["fused_activation_function"] != "TANH":
        raise unreadable("an LSTM with peepholes, a projection, normalisation, coupled gates or another activation")
    x = x if time_major else tf("Transpose", x, [1, 0, 2])
    kernel = tf(
        "Transpose", tf("ConcatV2", tf("ConcatV2", *weights[:4], 0), tf("ConcatV2", *weights[4:], 0), 1), [1, 0]
    )
    steps, unused = tf("Cast", tf.size(x, 0), to=dtype_named("int64")), tf("ZerosLike", biases[0])
    arguments = steps, x, cell, hidden, kernel, unused, unused, unused, tf("ConcatV2", *biases, 0)
    _, cells, *_, sequence = tf.emit.op("BlockLSTMV2", arguments, tf.types * 7, cell_clip=cell_clip or -1.0).results
    pairs = (hidden, sequence), (cell, cells)
    states = [tf("Gather", tf("ConcatV2", tf("ExpandDims", first, 0), rest, 0), steps) for first, rest in pairs]
    return [sequence if time_major else tf("Transpose", sequence, [1, 0, 2]), *states]
