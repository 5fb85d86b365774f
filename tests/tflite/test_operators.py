"""The reader against LiteRT's kernels, one operator at a time."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers
from support.tflite_files import File, T, constant, fed

import tfkiln
from tfkiln import core

RANDOM = np.random.default_rng(0)
LEVELS = np.arange(-128, 128, dtype=np.int8)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def weights(*shape):
    return constant(normal(*shape) / 2)


def state(*shape):
    return T(shape, state=True)


def levels(*shape, dtype="int8"):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def lstm_layer(coupled=False, peepholes=False, projection=False, diagonal=False):
    """Of 3 inputs and 4 cells."""
    outputs = 2 if projection else 4

    def gates(*shape, count=4):
        return [None if coupled and gate == 0 else weights(*shape) for gate in range(count)]

    recurrent = gates(4) if diagonal else gates(4, outputs)
    last = [weights(2, 4), weights(2)] if projection else [None] * 2
    return [*gates(4, 3), *recurrent, *(gates(4, count=3) if peepholes else [None] * 3), *gates(4), *last]


def rnn_layer():
    return [weights(4, 3), weights(4, 4), weights(4), state(2, 4)]


def both_lstms(auxiliary, weighted):
    layers, states = [*lstm_layer(peepholes=True), *lstm_layer(peepholes=True)], [state(2, 4) for _ in range(4)]
    extra = [weights(4, 3) if weighted else None for _ in range(8)]
    return [fed(normal(2, 5, 3)), *layers, *states, fed(normal(2, 5, 3)) if auxiliary else None, *extra]


TANH, RELU = ({"fused_activation_function": name} for name in ("TANH", "RELU"))
POOL = {"padding": "SAME", "stride_w": 2, "stride_h": 2, "filter_width": 2, "filter_height": 3}
BOXES = [fed([[0.0, 0, 1, 2], [0, 0, 1, 1], [0, 0.5, 1, 3]]), constant([0.9, 0.8, 0.7]), constant(3), constant(0.5)]
INT8, UINT8 = ({"dtype": dtype, "scale": 0.5, "zero_point": 3} for dtype in ("int8", "uint8"))
SLICED = [fed(normal(6, 5)), constant([-4, -2]), constant([2, -2]), constant([1, -1])]

# By the operator's kind, and then what is special: its operands, its results and its options.
CASES = {
    "fully_connected of uint8 weights that are signed": (
        [fed([[1.0, 0, 0, 0]]), constant([[231, 0, 0, 0]], "uint8", scale=0.1), constant([0.0])],
        [T((1, 1))],
        {},
    ),
    "fully_connected with a bias": (
        [fed([[7, 9]], **INT8), constant([[2, 4]], "int8", scale=0.5), constant([40], scale=0.25)],
        [T((1, 1), **INT8)],
        {},
    ),
    "embedding_lookup of uint8 rows that are signed": (
        [fed([1, 0]), constant(levels(2, 4, dtype="uint8"), scale=0.1)],
        [T((2, 4))],
        {},
    ),
    "embedding_lookup of levels": ([fed([1, 0]), constant(levels(2, 4), scale=0.1)], [T((2, 4), "int8")], {}),
    "fully_connected with shuffled weights": (
        [
            fed(levels(1, 32, dtype="uint8"), scale=1.0, zero_point=128),
            constant(RANDOM.integers(0, 3, (8, 32)), "uint8", scale=1.0, zero_point=128),
            constant(np.arange(8), "int32", scale=1.0),
        ],
        [T((1, 8), "int16", scale=0.5), T((1, 32), "uint8")],
        {"weights_format": "SHUFFLED4x16INT8"},
    ),
    "conv_2d with a bias that claims another scale": (
        [fed([[[[7]]]], **INT8), constant([[[[2]]], [[[4]]]], "int8", scale=[1.0, 0.5]), constant([40, 8], scale=9.0)],
        [T((1, 1, 1, 2), **INT8)],
        {"stride_w": 1, "stride_h": 1},
    ),
    "svdf of integers": (
        [
            fed([[5, -3]], "int8", scale=1.0),
            constant([[1, 2], [3, -1]], "int8", scale=1.0),
            constant([[1, 2], [-1, 3]], "int16", scale=1.0),
            constant([-4, 1], scale=1.0),
            T((1, 4), "int16", scale=1.0, state=True),
        ],
        [T((1, 2), "int8", scale=1.0)],
        {"rank": 1} | RELU,
    ),
    "cast of levels": ([fed([0, 128, 255], **UINT8)], [T((3,))], {}),
    "reshape with a scale of zero": (
        [fed([1, 2], "uint8", scale=0.0), constant([2])],
        [T((2,), "uint8", scale=0.0)],
        {},
    ),
    "gather from one grid to another": ([fed(LEVELS, scale=0.1), constant([3, 200])], [T((2,), **INT8)], {}),
    "maximum of two grids": ([fed(LEVELS, scale=0.1), constant(LEVELS[::-1], scale=2.0)], [T((256,), **INT8)], {}),
    "quantize of ties": ([fed(np.arange(-40, 39, dtype=np.float32) / 4)], [T((79,), **INT8)], {}),
    "quantize by channel": ([fed(normal(2, 3))], [T((2, 3), "int8", scale=[0.1, 0.03])], {}),
    "quantize to a coarser grid": ([fed(LEVELS, scale=0.25)], [T((256,), **INT8)], {}),
    "quantize to a far coarser grid": ([fed(LEVELS[121:136], scale=0.125)], [T((15,), **INT8)], {}),
    "quantize to a finer grid": ([fed(LEVELS, scale=0.75)], [T((256,), **UINT8)], {}),
    "quantize to uint8": ([fed(LEVELS, scale=0.5, zero_point=-100)], [T((256,), **UINT8)], {}),
    "quantize of int16": ([fed(levels(999, dtype="int16"), scale=0.001)], [T((999,), **INT8)], {}),
    "dequantize by channel": ([fed(levels(2, 3), scale=[0.1, 0.03])], [T((2, 3))], {}),
    "add of ties": ([fed(LEVELS, scale=0.25), constant(levels(256), scale=0.25)], [T((256,), **INT8)], {}),
    "add with an activation that is no clamp": ([fed(normal(4)), weights(4)], [T((4,))], TANH),
    "add of integers with a clamp": (
        [fed([-5, 0, 7]), constant([1, 1, 1])],
        [T((3,), "int32")],
        {"fused_activation_function": "RELU_N1_TO_1"},
    ),
    "average_pool_2d of levels": ([fed(levels(1, 6, 6, 4), **INT8)], [T((1, 3, 3, 4), **INT8)], POOL | RELU),
    "resize_bilinear of uint8": (
        [fed(levels(1, 3, 3, 4, dtype="uint8"), **UINT8), constant([6, 12])],
        [T((1, 6, 12, 4), **UINT8)],
        {},
    ),
    "resize_bilinear of int8": (
        [fed(levels(1, 3, 3, 4), **INT8), constant([6, 12])],
        [T((1, 6, 12, 4), **INT8)],
        {"half_pixel_centers": True},
    ),
    "resize_nearest_neighbor of int8": (
        [fed(levels(1, 3, 3, 2), **INT8), constant([5, 7])],
        [T((1, 5, 7, 2), **INT8)],
        {},
    ),
    "softmax of float16": ([fed([[1, 2]], "float16")], [T((1, 2), "float16")], {"beta": 0.0}),
    "sparse_to_dense out of order": (
        [fed([[2], [0]]), constant([4]), constant([1.0, 2]), constant([9.0])],
        [T((4,))],
        {},
    ),
    "non_max_suppression_v4 at the threshold": ([*BOXES, constant(0.0)], [T((3,), "int32"), T((), "int32")], {}),
    "non_max_suppression_v5 soft and hard at once": (
        [*BOXES, constant(0.0), constant(0.5)],
        [T((3,), "int32"), T((3,)), T((), "int32")],
        {},
    ),
    "sum over an axis twice": ([fed(normal(2, 3, 4)), constant([1, -2, 1])], [T((2, 4))], {}),
    "mean over computed axes": ([fed(normal(2, 3, 4)), fed([2, -1])], [T((2, 3))], {}),
    "padv2 with a value of one element": ([fed(normal(2)), constant([[1, 2]]), constant([5.0])], [T((5,))], {}),
    "one_hot with values of one element": (
        [fed([0, 2]), constant([3]), constant([5.0]), constant([-1.0])],
        [T((2, 3))],
        {"axis": -1},
    ),
    "topk_v2 with a count of one element": ([fed(normal(5)), constant([2])], [T((2,)), T((2,), "int32")], {}),
    "split on an axis of one element": ([constant([-1]), fed(normal(2, 4))], [T((2, 2)), T((2, 2))], {"num_splits": 2}),
    "arg_max on an axis of one element": (
        [fed(normal(2, 4)), constant([1])],
        [T((2,), "int32")],
        {"output_type": "int32"},
    ),
    "transpose by negative axes": ([fed(normal(2, 3)), constant([-1, 0])], [T((3, 2))], {}),
    "strided_slice with offsets": (SLICED, [T((2, 2))], {"offset": True}),
    "strided_slice with offsets from a mask": (SLICED, [T((2, 2))], {"offset": True, "begin_mask": 3}),
    "transpose_conv to a larger image": (
        [constant([1, 8, 8, 2]), weights(2, 3, 3, 3), fed(normal(1, 3, 3, 3))],
        [T((1, 8, 8, 2))],
        {"padding": "VALID", "stride_w": 2, "stride_h": 2},
    ),
    "svdf": (
        [fed(normal(2, 3)), weights(8, 3), weights(8, 5), weights(4), state(2, 40)],
        [T((2, 4))],
        {"rank": 2} | RELU,
    ),
    "svdf with no bias": (
        [fed(normal(2, 3)), weights(4, 3), weights(4, 1), None, state(2, 4)],
        [T((2, 4))],
        {"rank": 1},
    ),
    "rnn": ([fed(normal(2, 3)), *rnn_layer()], [T((2, 4))], TANH),
    "unidirectional_sequence_rnn": ([fed(normal(2, 5, 3)), *rnn_layer()], [T((2, 5, 4))], RELU),
    "bidirectional_sequence_rnn": (
        [fed(normal(5, 2, 3)), *rnn_layer(), *rnn_layer(), None, None, None],
        [T((5, 2, 8))],
        {"time_major": True, "merge_outputs": True} | TANH,
    ),
    "bidirectional_sequence_rnn with an auxiliary input": (
        [fed(normal(2, 5, 3)), *rnn_layer(), *rnn_layer(), fed(normal(2, 5, 6)), weights(4, 6), weights(4, 6)],
        [T((2, 5, 4)), T((2, 5, 4))],
        TANH,
    ),
    "lstm with everything": (
        [fed(normal(2, 3)), *lstm_layer(False, True, True), state(2, 2), state(2, 4), *(weights(4) for _ in range(4))],
        [T((2, 2))],
        {"cell_clip": 0.3, "proj_clip": 0.4} | TANH,
    ),
    "lstm of the basic kind": (
        [fed(normal(2, 3)), state(2, 4), weights(16, 7), weights(16), state(2, 4)],
        [T((2, 4)), T((2, 4)), T((2, 7)), T((2, 16))],
        {"kernel_type": "BASIC"} | TANH,
    ),
    "unidirectional_sequence_lstm with coupled gates": (
        [
            fed(normal(2, 5, 3)),
            *lstm_layer(True, True),
            state(2, 4),
            state(2, 4),
            None,
            *(weights(4) for _ in range(3)),
        ],
        [T((2, 5, 4))],
        RELU,
    ),
    "unidirectional_sequence_lstm with diagonal weights": (
        [fed(normal(5, 2, 3)), *lstm_layer(diagonal=True), state(2, 4), state(2, 4)],
        [T((5, 2, 4))],
        {"time_major": True, "diagonal_recurrent_tensors": True} | TANH,
    ),
    # With merged outputs and the batch first, LiteRT reads the states of later rows out of bounds.
    "bidirectional_sequence_lstm": (
        [fed(normal(5, 2, 3)), *both_lstms(False, False)[1:]],
        [T((5, 2, 8))],
        {"merge_outputs": True} | TANH,
    ),
    "bidirectional_sequence_lstm stacked": (
        both_lstms(True, True),
        [T((2, 5, 4)), T((2, 5, 4))],
        {"time_major": False} | TANH,
    ),
    "bidirectional_sequence_lstm side by side": (
        both_lstms(True, False),
        [T((2, 5, 4)), T((2, 5, 4))],
        {"time_major": False} | TANH,
    ),
    "hashtable_lookup": ([fed([7, 3, 99, -1]), constant([-1, 4, 7]), weights(3, 2)], [T((4, 2)), T((4,), "uint8")], {}),
    **{
        f"embedding_lookup_sparse by {combiner}": (
            [
                fed([1, 3, 0]),
                constant([[0, 0], [2, 0], [2, 1]]),
                constant([3, 2]),
                constant([1.0, 2, 4]),
                weights(4, 2, 3),
            ],
            [T((3, 2, 3))],
            {"combiner": combiner},
        )
        for combiner in ("SUM", "MEAN", "SQRTN")
    },
    "lsh_projection": (
        [weights(3, 4), fed(levels(5, 2, dtype="int32")), weights(5)],
        [T((12,), "int32")],
        {"type": "DENSE"},
    ),
    "lsh_projection to codes": ([weights(3, 4), fed(normal(5))], [T((3,), "int32")], {"type": "SPARSE"}),
    **{
        f"skip_gram of {every}": (
            [fed([b"the quick  brown\tfox jumps"])],
            [T((1,), "string")],
            {"ngram_size": 3, "max_skip_size": 1, "include_all_ngrams": every == "all lengths"},
        )
        for every in ("all lengths", "one length")
    },
    **{
        f"stablehlo_{kind}": ([fed(normal(4)), weights(4)], [T((4,))], {})
        for kind in ("add", "multiply", "maximum", "minimum")
    },
    **{
        f"stablehlo_{kind}": ([fed([5, -7]), constant([3, 6])], [T((2,), "int32")], {})
        for kind in ("and", "shift_left")
    },
    "stablehlo_pad": (
        [fed(normal(3, 4)), constant(7.0)],
        [T((6, 5))],
        {"edge_padding_low": [1, -1], "edge_padding_high": [0, 2], "interior_padding": [1, 0]},
    ),
    "dilate": ([fed(normal(2, 3)), constant([2, 3]), constant(7.0)], [T((3, 7))], {}),
    "stablehlo_gather": (
        [fed(normal(4, 5, 3, 2)), fed([[[0, 9], [1, 2], [3, -1]], [[2, 2], [4, 0], [1, 1]]])],
        [T((2, 2, 3, 2, 2))],
        {"offset_dims": [1, 3, 4], "collapsed_slice_dims": [0], "start_index_map": [1, 0]}
        | {"index_vector_dim": 2, "slice_sizes": [1, 2, 2, 2]},
    ),
    "reduce_window": (
        [fed(normal(7, 6)), constant(1.0), *(constant(pair, "int64") for pair in ([2, 3], [2, 1], [2, 1]))],
        [T((3, 4))],
        {"reduce_function": 1},
    ),
    **{
        f"stablehlo_rng_bit_generator by {algorithm} from {size}": (
            [fed(levels(size, dtype="uint64"))],
            [T((size,), "uint64"), T((3, 3), dtype)],
            {"algorithm": algorithm},
        )
        for algorithm, size, dtype in (("THREEFRY", 2, "uint32"), ("PHILOX", 2, "int64"), ("DEFAULT", 3, "int32"))
    },
    "AudioSpectrogram": (
        [fed(normal(40, 1))],
        [T((1, 7, 9))],
        bytes(flexbuffers.Dumps({"window_size": 16, "stride": 4, "magnitude_squared": True})),
    ),
    "Mfcc": (
        [fed(normal(1, 1, 65) ** 2), constant([8000])],
        [T((1, 1, 5))],
        bytes(
            flexbuffers.Dumps(
                {"upper_frequency_limit": 3900.5, "lower_frequency_limit": 20}
                | {"filterbank_channel_count": 8, "dct_coefficient_count": 5}
            )
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator(path, name):
    operands, results, options = CASES[name]
    outputs = results[:1] if "shuffled" in name else results  # The other is scratch space.
    File(path).subgraph([(name.split()[0], operands, results, options)], None, outputs).same_as_litert()


def with_body(file, kind):
    x, y = T(), T()
    return file.subgraph([(kind, [x, y], [T()], {})] if kind else [], [x, y], None if kind else [y])


@pytest.mark.parametrize("body", [None, "stablehlo_add", "stablehlo_maximum"])
def test_a_scatter_with_a_body(path, body):
    operands = [fed(normal(4, 5, 3)), fed([[0, 1], [3, 4], [0, 3], [7, 0]]), weights(2, 4, 2)]
    options = {"update_window_dims": [0, 2], "inserted_window_dims": [0], "scatter_dims_to_operand_dims": [0, 1]}
    options |= {"index_vector_dim": 1, "update_computation_subgraph_index": 1}
    with_body(File(path).subgraph([("stablehlo_scatter", operands, [T((4, 5, 3))], options)]), body).same_as_litert()


@pytest.mark.parametrize("body", ["stablehlo_add", "stablehlo_maximum"])
def test_a_window_with_a_body(path, body):
    options = {"window_dimensions": [2, 3], "window_strides": [2, 1], "base_dilations": [2, 1]}
    options |= {"window_dilations": [1, 2], "padding": [1, 0, -1, 2], "body_subgraph_index": 1}
    operator = "stablehlo_reduce_window", [fed(normal(4, 6)), constant(0.5)], [T((4, 3))], options
    with_body(File(path).subgraph([operator]), body).same_as_litert()


def with_subgraphs(file, *kinds):
    for kind in kinds:
        x = T((3,))
        file.subgraph([(kind, [x], [T((3,))], {})], [x])
    return file


@pytest.mark.parametrize("index", [0, 5])
def test_a_case(path, index):
    operator = "stablehlo_case", [fed(index), fed(normal(3))], [T((3,))], {"branch_subgraph_indices": [1, 2]}
    with_subgraphs(File(path).subgraph([operator]), "exp", "tanh").same_as_litert()


def test_a_composite(path):
    options = {"name": "mine", "decomposition_subgraph_index": 1, "composite_attributes": list(flexbuffers.Dumps({}))}
    operator = "stablehlo_composite", [fed(normal(3))], [T((3,))], options
    with_subgraphs(File(path).subgraph([operator]), "tanh").same_as_litert()


def test_a_loop_whose_condition_is_a_vector(path):
    x, y = T((1,)), T((1,))
    file = File(path).subgraph(
        [("while", [fed([1.0])], [T((1,))], {"cond_subgraph_index": 1, "body_subgraph_index": 2})]
    )
    file.subgraph([("less", [x, constant([9.0])], [T((1,), "bool")], {})], [x])
    file.subgraph([("add", [y, y], [T((1,))], {})], [y]).same_as_litert()


@pytest.mark.parametrize(("padding", "size", "side"), [(1, 2, 10), (1, 4, 10), (1, 3, 10), (2, 3, 11)])
def test_mediapipes_transposed_convolution(path, padding, size, side):
    operands, options = (
        [fed(normal(1, 5, 5, 3)), weights(2, size, size, 3), weights(2)],
        struct.pack("<3i", padding, 2, 2),
    )
    file = File(path).subgraph([("Convolution2DTransposeBias", operands, [T((1, side, side, 2))], options)])
    file.same_as_litert(xnnpack=True)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_mediapipes_pooling_and_unpooling(path, backend):
    best, places, spread = T((1, 3, 2, 4)), T((1, 3, 2, 4)), T((1, 6, 6, 4))
    options = struct.pack("<5i20x", 2, 3, 2, 3, 2)
    pool = "MaxPoolingWithArgmax2D", [fed(normal(1, 6, 6, 4).round())], [best, places], options
    file = File(path).subgraph(
        [pool, ("MaxUnpooling2D", [weights(1, 3, 2, 4), places], [spread], options)], None, [best, spread]
    )
    file.same_as_litert(backend=backend, xnnpack=True)


def test_unpooling_by_places_in_the_whole_image(path):
    operands = [fed([[[[5.0], [6.0]]]]), constant([[[[4], [3]]]])]
    file = File(path).subgraph(
        [("MaxUnpooling2D", operands, [T((1, 2, 4, 1), name="y")], struct.pack("<5i20x", 1, 2, 2, 2, 2))]
    )
    assert tfkiln.load(file.write()).compile("reference")(file.feed)["y"][0, ..., 0].tolist() == [
        [0, 0, 0, 6],
        [5, 0, 0, 0],
    ]


def test_another_custom_operator_goes_to_the_users_lowering(path, tmp_path, monkeypatch):
    options = bytes(flexbuffers.Dumps({"factor": 3.0}))
    file = File(path).subgraph([("org.mine.Scale", [fed([1.0, 2])], [T((2,), name="y")], options)])
    with pytest.raises(tfkiln.Error, match=r"org\.mine\.Scale.*\s.*tfkiln\.lowers"):
        tfkiln.load(file.write()).compile("reference")(file.feed)
    tfkiln.load(path).convert(tmp_path / "again.tflite", allow_custom_ops=True)
    assert options in (tmp_path / "again.tflite").read_bytes()

    from tfkiln.tf import lowering

    monkeypatch.setitem(
        lowering.all_lowerings(),
        "org.mine.Scale",
        lowering.Lowering(lambda b, x, *, factor: core.relu(x) * factor, ("factor",)),
    )
    assert tfkiln.load(path).compile("reference")(file.feed)["y"].tolist() == [3, 6]


def test_a_file_is_cut_at_any_layer(path):
    first, second, third = (T((2,), name=name) for name in ("net/a/Exp", "net/b/Tanh;net/b/Add", "net/odd/Op"))
    operators = [("exp", [fed([1.0, -2], name="x")], [first], {}), ("tanh", [first], [second], {})]
    File(path).subgraph(
        [*operators, ("Odd", [second], [third], b""), ("neg", [third], [T((2,), name="y")], {})]
    ).write()

    def run(inputs, outputs, **feed):
        return tfkiln.load(path, inputs=inputs, outputs=outputs).compile("reference")(feed)

    x = np.float32([1, -2])
    results = run(None, ["net/b", "net/a/Exp:0"], x=x)
    np.testing.assert_allclose(list(results.values()), [np.tanh(np.exp(x)), np.exp(x)], 1e-6)
    np.testing.assert_allclose(run(["net/a"], ["net/b/Add"], **{"net/a": x})["net/b/Add"], np.tanh(x), 1e-6)
    assert run(["net/odd/Op"], None, **{"net/odd/Op": x})["y"].tolist() == [-1, 2]
    with pytest.raises(tfkiln.Error, match="Did you mean"):
        run(None, ["net/a/Ex"])
