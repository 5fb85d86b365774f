"""The part of the `.tflite` schema that tfkiln reads and writes. A test compares it with LiteRT's own."""

from tfkiln.formats.flatbuffer import Schema, Table

IDENTIFIER = b"TFL3"
VERSION = 3

# The position of each name is its code.
BUILTINS = """
    add average_pool_2d concatenation conv_2d depthwise_conv_2d depth_to_space dequantize embedding_lookup floor
    fully_connected hashtable_lookup l2_normalization l2_pool_2d local_response_normalization logistic
    lsh_projection lstm max_pool_2d mul relu relu_n1_to_1 relu6 reshape resize_bilinear rnn softmax space_to_depth
    svdf tanh concat_embeddings skip_gram call custom embedding_lookup_sparse pad unidirectional_sequence_rnn gather
    batch_to_space_nd space_to_batch_nd transpose mean sub div squeeze unidirectional_sequence_lstm strided_slice
    bidirectional_sequence_rnn exp topk_v2 split log_softmax delegate bidirectional_sequence_lstm cast prelu maximum
    arg_max minimum less neg padv2 greater greater_equal less_equal select slice sin transpose_conv sparse_to_dense
    tile expand_dims equal not_equal log sum sqrt rsqrt shape pow arg_min fake_quant reduce_prod reduce_max pack
    logical_or one_hot logical_and logical_not unpack reduce_min floor_div reduce_any square zeros_like fill
    floor_mod range resize_nearest_neighbor leaky_relu squared_difference mirror_pad abs split_v unique ceil
    reverse_v2 add_n gather_nd cos where rank elu reverse_sequence matrix_diag quantize matrix_set_diag round
    hard_swish if while non_max_suppression_v4 non_max_suppression_v5 scatter_nd select_v2 densify segment_sum
    batch_matmul placeholder_for_greater_op_codes cumsum call_once broadcast_to rfft2d conv_3d imag real complex_abs
    hashtable hashtable_find hashtable_import hashtable_size reduce_all conv_3d_transpose var_handle read_variable
    assign_variable broadcast_args random_standard_normal bucketize random_uniform multinomial gelu
    dynamic_update_slice relu_0_to_1 unsorted_segment_prod unsorted_segment_max unsorted_segment_sum atan2
    unsorted_segment_min sign bitcast bitwise_xor right_shift stablehlo_logistic stablehlo_add stablehlo_divide
    stablehlo_multiply stablehlo_maximum stablehlo_reshape stablehlo_clamp stablehlo_concatenate
    stablehlo_broadcast_in_dim stablehlo_convolution stablehlo_slice stablehlo_custom_call stablehlo_reduce
    stablehlo_abs stablehlo_and stablehlo_cosine stablehlo_exponential stablehlo_floor stablehlo_log
    stablehlo_minimum stablehlo_negate stablehlo_or stablehlo_power stablehlo_remainder stablehlo_rsqrt
    stablehlo_select stablehlo_subtract stablehlo_tanh stablehlo_scatter stablehlo_compare stablehlo_convert
    stablehlo_dynamic_slice stablehlo_dynamic_update_slice stablehlo_pad stablehlo_iota stablehlo_dot_general
    stablehlo_reduce_window stablehlo_sort stablehlo_while stablehlo_gather stablehlo_transpose dilate
    stablehlo_rng_bit_generator reduce_window stablehlo_composite stablehlo_shift_left stablehlo_cbrt stablehlo_case
""".split()  # noqa: SIM905

TENSOR_TYPES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant
    uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
""".split()  # noqa: SIM905

LSTM_STATES = slice(18, 20)
"""The operands of UNIDIRECTIONAL_SEQUENCE_LSTM that it overwrites."""

_FUSED = "fused_activation_function:Activation"
_CLIPS = "cell_clip:float32 proj_clip:float32"
_DILATIONS = "dilation_w_factor:int32=1 dilation_h_factor:int32=1"

# Each table of options: its tag in the union, the operators that take it, and its fields.
_OPTIONS = {
    "Conv2D": (1, "conv_2d", f"padding:Padding stride_w:int32 stride_h:int32 {_FUSED} {_DILATIONS}"),
    "DepthwiseConv2D": (
        2,
        "depthwise_conv_2d",
        f"padding:Padding stride_w:int32 stride_h:int32 depth_multiplier:int32 {_FUSED} {_DILATIONS}",
    ),
    "LSHProjection": (4, "lsh_projection", "type:LSHProjectionType"),
    "Pool2D": (
        5,
        "average_pool_2d max_pool_2d l2_pool_2d",
        f"padding:Padding stride_w:int32 stride_h:int32 filter_width:int32 filter_height:int32 {_FUSED}",
    ),
    "SVDF": (6, "svdf", f"rank:int32 {_FUSED}"),
    "RNN": (7, "rnn", _FUSED),
    "FullyConnected": (
        8,
        "fully_connected",
        f"{_FUSED} weights_format:WeightsFormat keep_num_dims:bool asymmetric_quantize_inputs:bool - "
        "quant_spec:[uint8]",
    ),
    "Softmax": (9, "softmax", "beta:float32"),
    "Concatenation": (10, "concatenation", f"axis:int32 {_FUSED}"),
    "Add": (11, "add", f"{_FUSED} pot_scale_int16:bool=1"),
    "L2Norm": (12, "l2_normalization", f"{_FUSED}"),
    "LocalResponseNormalization": (
        13,
        "local_response_normalization",
        "radius:int32 bias:float32 alpha:float32 beta:float32",
    ),
    "LSTM": (14, "lstm", f"{_FUSED} {_CLIPS} kernel_type:LSTMKernelType"),
    "ResizeBilinear": (15, "resize_bilinear", "- - align_corners:bool half_pixel_centers:bool"),
    "Reshape": (17, "reshape", "new_shape:[int32]"),
    "SkipGram": (18, "skip_gram", "ngram_size:int32 max_skip_size:int32 include_all_ngrams:bool"),
    "SpaceToDepth": (19, "space_to_depth", "block_size:int32"),
    "EmbeddingLookupSparse": (20, "embedding_lookup_sparse", "combiner:CombinerType"),
    "Mul": (21, "mul", f"{_FUSED}"),
    "Gather": (23, "gather", "axis:int32 batch_dims:int32"),
    "Reducer": (27, "mean sum reduce_prod reduce_max reduce_min reduce_any reduce_all", "keep_dims:bool"),
    "Sub": (28, "sub", f"{_FUSED} pot_scale_int16:bool=1"),
    "Div": (29, "div", f"{_FUSED}"),
    "Squeeze": (30, "squeeze", "squeeze_dims:[int32]"),
    "SequenceRNN": (31, "unidirectional_sequence_rnn", f"time_major:bool {_FUSED}"),
    "StridedSlice": (
        32,
        "strided_slice",
        "begin_mask:int32 end_mask:int32 ellipsis_mask:int32 new_axis_mask:int32 shrink_axis_mask:int32 offset:bool",
    ),
    "Split": (35, "split", "num_splits:int32"),
    "ArgMax": (40, "arg_max", "output_type:TensorType"),
    "TransposeConv": (49, "transpose_conv", f"padding:Padding stride_w:int32 stride_h:int32 {_FUSED}"),
    "Shape": (55, "shape", "out_type:TensorType"),
    "ArgMin": (57, "arg_min", "output_type:TensorType"),
    "FakeQuant": (58, "fake_quant", "min:float32 max:float32 num_bits:int32 narrow_range:bool"),
    "Pack": (59, "pack", "values_count:int32 axis:int32"),
    "OneHot": (61, "one_hot", "axis:int32"),
    "Unpack": (64, "unpack", "num:int32 axis:int32"),
    "BidirectionalSequenceLSTM": (
        69,
        "bidirectional_sequence_lstm",
        f"{_FUSED} {_CLIPS} merge_outputs:bool time_major:bool=1",
    ),
    "BidirectionalSequenceRNN": (70, "bidirectional_sequence_rnn", f"time_major:bool {_FUSED} merge_outputs:bool"),
    "UnidirectionalSequenceLSTM": (
        71,
        "unidirectional_sequence_lstm",
        f"{_FUSED} {_CLIPS} time_major:bool asymmetric_quantize_inputs:bool diagonal_recurrent_tensors:bool",
    ),
    "ResizeNearestNeighbor": (74, "resize_nearest_neighbor", "align_corners:bool half_pixel_centers:bool"),
    "LeakyRelu": (75, "leaky_relu", "alpha:float32"),
    "MirrorPad": (77, "mirror_pad", "mode:MirrorPadMode"),
    "SplitV": (79, "split_v", "num_splits:int32"),
    "Unique": (80, "unique", "idx_out_type:int8=2"),
    "ReverseSequence": (87, "reverse_sequence", "seq_dim:int32 batch_dim:int32"),
    "If": (92, "if", "then_subgraph_index:int32 else_subgraph_index:int32"),
    "While": (93, "while", "cond_subgraph_index:int32 body_subgraph_index:int32"),
    "DepthToSpace": (94, "depth_to_space", "block_size:int32"),
    "BatchMatMul": (101, "batch_matmul", "adj_x:bool adj_y:bool asymmetric_quantize_inputs:bool"),
    "Cumsum": (102, "cumsum", "exclusive:bool reverse:bool"),
    "CallOnce": (103, "call_once", "init_subgraph_index:int32"),
    "Conv3D": (
        106,
        "conv_3d conv_3d_transpose",
        f"padding:Padding stride_d:int32 stride_w:int32 stride_h:int32 {_FUSED} dilation_d_factor:int32=1 {_DILATIONS}",
    ),
    "Hashtable": (107, "hashtable", "table_id:int32 key_dtype:TensorType value_dtype:TensorType"),
    "VarHandle": (111, "var_handle", "container:string shared_name:string"),
    "Random": (114, "random_uniform random_standard_normal multinomial", "seed:int64 seed2:int64"),
    "Bucketize": (115, "bucketize", "boundaries:[float32]"),
    "Gelu": (116, "gelu", "approximate:bool"),
}
# The same for the second union, which was begun when the first was full.
_OPTIONS_2 = {
    "StablehloScatter": (
        7,
        "stablehlo_scatter",
        "- update_window_dims:[int64] inserted_window_dims:[int64] scatter_dims_to_operand_dims:[int64] "
        "index_vector_dim:int64 - update_computation_subgraph_index:int32",
    ),
    "StablehloPad": (
        10,
        "stablehlo_pad",
        "edge_padding_low:[int64] edge_padding_high:[int64] interior_padding:[int64]",
    ),
    "StablehloReduceWindow": (
        13,
        "stablehlo_reduce_window",
        "window_dimensions:[int64] window_strides:[int64] base_dilations:[int64] window_dilations:[int64] "
        "padding:[int64] body_subgraph_index:int32",
    ),
    "StablehloGather": (
        16,
        "stablehlo_gather",
        "offset_dims:[int64] collapsed_slice_dims:[int64] start_index_map:[int64] index_vector_dim:int64 "
        "slice_sizes:[int64]",
    ),
    "StablehloRngBitGenerator": (19, "stablehlo_rng_bit_generator", "algorithm:RngAlgorithm"),
    "ReduceWindow": (20, "reduce_window", "reduce_function:int32"),
    "StableHLOComposite": (
        21,
        "stablehlo_composite",
        "name:string decomposition_subgraph_index:int32 composite_attributes:[uint8]",
    ),
    "StablehloCase": (23, "stablehlo_case", "branch_subgraph_indices:[int32]"),
}

OPTIONS_OF = {
    kind: f"{name}Options" for name, (_, kinds, _) in (_OPTIONS | _OPTIONS_2).items() for kind in kinds.split()
}

SCHEMA = Schema(
    tables={
        "Model": "version:uint32 operator_codes:[OperatorCode] subgraphs:[SubGraph] description:string "
        "buffers:[Buffer] - metadata:[Metadata] signature_defs:[SignatureDef]",
        "OperatorCode": "deprecated_builtin_code:int8 custom_code:string version:int32=1 builtin_code:int32",
        "SubGraph": "tensors:[Tensor] inputs:[int32] outputs:[int32] operators:[Operator] name:string",
        "Tensor": "shape:[int32] type:TensorType buffer:uint32 name:string quantization:QuantizationParameters "
        "is_variable:bool sparsity:SparsityParameters shape_signature:[int32] has_rank:bool - external_buffer:uint32",
        "QuantizationParameters": "- - scale:[float32] zero_point:[int64] details:QuantizationDetails "
        "quantized_dimension:int32",
        "BlockwiseQuantization": "scales:int32 zero_points:int32 block_size:int32 block_shape:[int32]",
        "CustomQuantization": "",
        "MultiAxisQuantization": "",
        "SparsityParameters": "traversal_order:[int32] block_map:[int32] dim_metadata:[DimensionMetadata]",
        "DimensionMetadata": "format:DimensionType dense_size:int32 array_segments:SparseIndexVector "
        "array_indices:SparseIndexVector",
        **{f"{type.title()}Vector": f"values:[{type}]" for type in ("int32", "uint16", "uint8")},
        "Operator": "opcode_index:uint32 inputs:[int32] outputs:[int32] builtin_options:BuiltinOptions "
        "custom_options:[uint8] - - - large_custom_options_offset:uint64 large_custom_options_size:uint64 "
        "builtin_options_2:BuiltinOptions2",
        "Buffer": "data:[uint8] offset:uint64 size:uint64",
        "Metadata": "name:string buffer:uint32",
        "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:string - subgraph_index:uint32",
        "TensorMap": "name:string tensor_index:uint32",
        **{f"{name}Options": fields for name, (_, _, fields) in (_OPTIONS | _OPTIONS_2).items()},
    },
    enums={
        "TensorType": TENSOR_TYPES,
        "Padding": ("SAME", "VALID"),
        "Activation": ("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"),
        "WeightsFormat": ("DEFAULT", "SHUFFLED4x16INT8"),
        "DimensionType": ("DENSE", "SPARSE_CSR"),
        "MirrorPadMode": ("REFLECT", "SYMMETRIC"),
        "LSHProjectionType": ("UNKNOWN", "SPARSE", "DENSE"),
        "LSTMKernelType": ("FULL", "BASIC"),
        "CombinerType": ("SUM", "MEAN", "SQRTN"),
        "RngAlgorithm": ("DEFAULT", "PHILOX", "THREEFRY"),
    },
    unions={
        "BuiltinOptions": {f"{name}Options": tag for name, (tag, _, _) in _OPTIONS.items()},
        "BuiltinOptions2": {f"{name}Options": tag for name, (tag, _, _) in _OPTIONS_2.items()},
        "SparseIndexVector": {"Int32Vector": 1, "Uint16Vector": 2, "Uint8Vector": 3},
        "QuantizationDetails": {"CustomQuantization": 1, "BlockwiseQuantization": 2, "MultiAxisQuantization": 3},
    },
)


def builtin_of(code: Table) -> str:
    """The name of an entry of `operator_codes`. Old files fill in only the narrower of its two fields."""
    number = max(code["builtin_code"], code["deprecated_builtin_code"])
    return BUILTINS[number] if 0 <= number < len(BUILTINS) else f"builtin {number}"
