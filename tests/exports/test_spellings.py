"""Each core op, written as a GraphDef and run by TensorFlow, against core's own evaluation."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tfkiln import core
from tfkiln.backends.tensorflow.graphs import write_graph_def
from tfkiln.core.definitions import DEFINITIONS
from tfkiln.core.windows import same_padding
from tfkiln.ir import Block, Function, Module, Region, Signature, TensorType
from tfkiln.ir.dims import floor_div, symbol
from tfkiln.ir.dtypes import BF16, BOOL, C64, F16, F32, F64, I8, I16, I32, I64, STRING, U8, U16, U32, U64

FLOATS, INTEGERS = (F16, BF16, F32, F64), (I8, I16, I32, I64, U8, U16, U32, U64)
REALS = (*FLOATS, *INTEGERS)


def sample(shape, dtype=F32, seed=0):
    values = np.random.default_rng(seed).normal(0, 3, shape)
    if dtype == STRING:
        return np.vectorize(lambda x: b"%.1f" % x, [object])(values)
    if dtype.is_complex:
        return (values + 1j * values[::-1]).astype(dtype.numpy)
    return values > 0 if dtype == BOOL else (abs(values) if dtype.kind == "uint" else values).astype(dtype.numpy)


def listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def in_tensorflow(build, arrays, folder, open_axes):
    """An open size is named after its value, so that equal sizes are known to be equal."""
    shapes = [[symbol(f"n{size}") if axis in open_axes else size for axis, size in enumerate(x.shape)] for x in arrays]
    types = [TensorType(TensorType.of(x).dtype, tuple(shape)) for x, shape in zip(arrays, shapes, strict=True)]
    function = Function("main", Region(Block(types)))
    b = core.Builder(function)
    results = listed(build(*map(b.wrap, function.arguments)))
    b.insert("func.return", results)
    inputs, outputs = (tuple(f"{side}{at}:0" for at in range(len(it))) for side, it in (("x", arrays), ("y", results)))
    write_graph_def(Module({"main": function}, {"it": Signature("main", inputs, outputs)}), folder / "graph.pb")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString((folder / "graph.pb").read_bytes()), name="")
        return session.run(outputs, dict(zip(inputs, arrays, strict=True)))


@pytest.fixture
def agree(tmp_path):
    def check(build, *arrays, open_axes=(0,)):
        b = core.Builder(Function("main", Region(Block())), eager=True)
        expected = [tensor.constant for tensor in listed(build(*map(b.constant, arrays)))]
        for axes in {(), open_axes}:
            for index, (got, want) in enumerate(
                zip(in_tensorflow(build, arrays, tmp_path, axes), expected, strict=True)
            ):
                got, dtype = np.asarray(got, want.dtype if want.dtype == object else None), TensorType.of(want).dtype
                assert (got.dtype, got.shape) == (want.dtype, want.shape), f"result {index}"
                if dtype.is_float or dtype.is_complex:
                    tolerance = {F16: 4e-3, BF16: 4e-2}.get(dtype, 1e-5)
                    got, want = got.astype(complex), want.astype(complex)
                    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                    np.testing.assert_allclose(got, want, 0, tolerance * scale, err_msg=f"result {index}")
                else:
                    np.testing.assert_array_equal(got, want, err_msg=f"result {index}")

    return check


ON_NUMBERS = "neg abs sign add sub mul div rem max min floor_div floor_mod pow equal not_equal less less_equal"
ON_FLOATS = "floor ceil round sqrt rsqrt exp expm1 log log1p sin cos tanh logistic erf erfc atan2"
ON_BITS = "not and or xor"
UNARY = {"neg", "abs", "sign", "not", "real", "imag", *ON_FLOATS.split()} - {"atan2"}


@pytest.mark.parametrize("dtype", [*REALS, BOOL, C64], ids=str)
def test_elementwise(agree, dtype):
    kinds = {
        "float": f"{ON_NUMBERS} {ON_FLOATS}",
        "bool": f"{ON_BITS} equal not_equal less less_equal max min",
        "complex": "neg abs add sub mul div exp log sqrt tanh equal real imag",
    }.get(dtype.kind, f"{ON_NUMBERS} {ON_BITS} shift_left shift_right")
    x, y = sample((4, 3), dtype), sample((3,), dtype, seed=3)
    y = np.array([1, 2, 3], dtype.numpy) if dtype.is_integer else y

    def build(x, y):
        return [x.builder.elementwise(kind, *([x] if kind in UNARY else [x, y])) for kind in kinds.split()]

    agree(build, x, y, open_axes=())


def test_no_elementwise_op_is_left_out():
    tested = {*f"{ON_NUMBERS} {ON_FLOATS} {ON_BITS}".split(), "shift_left", "shift_right", "real", "imag"}
    primitives = {it.kind for it in DEFINITIONS.values() if it.elementwise and not it.expand}
    assert primitives - tested == {"cast", "bitcast", "complex", "select"}


def test_conversions(agree):
    def build(x):
        casts = [abs(x).astype(dtype) for dtype in (*REALS, BOOL)]
        return [*casts, core.bitcast(x, I32), core.make_complex(x, -x), core.select(x < 0, x, 2.0), core.gelu(x)]

    agree(build, sample((4, 3)))


def test_rectifiers_pass_nan_on(agree):

    def clamps(x):
        return [core.maximum(x, 0), core.clamp(x, 0, 6), core.clamp(x, 0, 1), core.clamp(x, -0.5, 4)]

    agree(
        lambda x: [core.relu(x), *clamps(x), core.leaky_relu(x, 0.2), core.elu(x), core.swish(x)],
        np.array([-1, 3, 7, np.nan], np.float32),
    )


@pytest.mark.parametrize("dtype", [F32, F16, I32, U8, I64], ids=str)
def test_reductions(agree, dtype):
    def build(x):
        kinds = ("sum", "max", "min")
        scans = [core.cumulative(x, "sum", 1)]
        extremes = [core.arg_reduce(x, kind, 0) for kind in ("max", "min")]
        return [*(core.reduce(x, kind, [0]) for kind in kinds), *scans, *extremes, core.argsort(x), *core.top_k(x, 2)]

    agree(build, sample((5, 4), dtype))


def test_running_extremes_and_the_order_of_nan(agree):
    x = np.array([[2, np.nan, -0.0, np.inf, 0, -np.inf, -1, np.nan, 2]], np.float32)
    agree(core.argsort, x)
    agree(lambda x: [core.cumulative(x, kind, 0) for kind in ("max", "min")], sample((7, 2)))


@pytest.mark.parametrize("dtype", [F32, I64, BOOL, STRING], ids=str)
def test_layout(agree, dtype):
    def build(x):
        n, m, _ = x.shape
        return [
            *(core.reshape(x, shape) for shape in [(m, n, 4), (n * m, 4), (1, n, m, 1, 4)]),
            *(x[1:, : m - 1], x[n - 2 :: 2, :, 1::2], x[..., :1], x[..., 1:]),
            core.transpose(x, [2, 0, 1]),
            core.reverse(x, [0, 2]),
            core.concat([x, x], 1),
            core.pad(x, [(1, m), (0, 0), (2, 0)]),
            core.pad(x, [(1, 0), (0, 0), (0, 0)], x[0, 0, 0]),
            core.broadcast_to(x[:, :1], (2, n, m, 4)),
        ]

    agree(build, sample((5, 3, 4), dtype), open_axes=(0, 1))


def test_sizes(agree):
    def build(x, count):
        b, (n, m) = x.builder, x.shape
        sizes = b.from_dims([[n * m - 2, (n + 1) // 2], [floor_div(n, m - 3), n % m]])
        return [sizes, b.iota(n + b.dim(count), F32), core.nonzero(x[0] > 0)]

    agree(build, sample((5, 3)), np.array(2, np.int32), open_axes=(0, 1))


@pytest.mark.parametrize("at", [-2, 1, 9])
@pytest.mark.parametrize("rows", [0, 4])
def test_indices_are_clamped_or_left_out(agree, rows, at):
    def build(x, start, indices):
        row, pair = x.builder.full((1, 3), 7, F32), x.builder.full((2, 2), 8, F32)
        return [
            core.gather(x, indices),
            core.dynamic_slice(x, [start], [1]),
            core.dynamic_slice(x, [start, start], [2, 2], (0, 1)),
            core.dynamic_update_slice(x, row, [start]),
            core.dynamic_update_slice(x, pair, [start, start], (0, 1)),
            *(
                core.scatter(x, indices, core.concat([row, -row, row * 2], 0), how)
                for how in ("set", "add", "mul", "max")
            ),
            core.grow(x, start),
        ]

    agree(build, sample((rows, 3)), np.array(at, np.int32), np.array([2, at, 2], np.int32))


@pytest.mark.parametrize("dtype", [F32, F16, I32, I8, C64], ids=str)
def test_products(agree, dtype):
    def build(x, w):
        return [core.matmul(x, w), core.matmul(x, x, True), core.matmul(x[0], w) + w[0], core.matmul(w, w, False, True)]

    agree(build, sample((2, 4, 3), dtype), sample((3, 5), dtype))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("groups", "depth"), [(1, 4), (2, 2), (4, 1)])
def test_convolutions(agree, rank, groups, depth):
    weights = sample((3,) * rank + (depth, 8))

    def build(x):
        kernel, spatial, results = x.builder.constant(weights), x.shape[1:-1], []
        for strides, gap in [((2,) * rank, 1), ((1, 2, 1)[:rank], 1), ((1,) * rank, 2)]:
            for padding in (((0, 0),) * rank, same_padding(spatial, [1 + 2 * gap] * rank, strides), ((2, 1),) * rank):
                y = core.conv(x, kernel, strides, padding, [gap] * rank, groups)
                results += [y, core.conv_transpose(y, kernel, spatial, strides, padding, [gap] * rank, groups)]
        return results

    agree(build, sample((2, *(7, 6, 5)[:rank], 4)), open_axes=(0, 1) if rank == 2 else ())


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools(agree, rank):
    def build(x):
        window, strides = [3] * rank, [2] * rank
        paddings = (((0, 0),) * rank, same_padding(x.shape[1:-1], window, strides), ((2, 1),) * rank)
        return [core.pool(x, kind, window, strides, padding) for kind in ("max", "avg") for padding in paddings]

    agree(build, sample((2, *(7, 6, 4)[:rank], 3)))


def test_sizes_that_loops_and_branches_change(tmp_path):
    def build(x):
        (grown,) = core.for_loop(x.builder, x.shape[0], lambda _, rows: [core.concat([rows, x], 0)], [x])
        (chosen,) = core.branch(x[0] > 0, lambda: [grown], lambda: [x])
        return x.builder.from_dims([grown.shape[0], chosen.shape[0]])

    for sign, expected in ((1, [12, 12]), (-1, [12, 3])):
        assert in_tensorflow(build, [np.full(3, sign, np.float32)], tmp_path, (0,))[0].tolist() == expected


def test_a_failed_check_is_an_error(tmp_path):
    def build(x):
        x.builder.check(x > 0, "all must be positive")
        return x

    with pytest.raises(tf.errors.InvalidArgumentError, match="all must be positive"):
        in_tensorflow(build, [np.array([1, -1], np.float32)], tmp_path, ())


def test_rows_without_elements_can_be_written(agree):
    def written(x, update, at):
        return [core.scatter(x, at, update, "add"), core.dynamic_update_slice(x, update, [at[0]])]

    for width in (0, 2):
        agree(written, sample((3, width)), sample((1, width), seed=1), np.int32([1]), open_axes=(1,))


def test_tensorflow_runs_them_with_onednn_too():
    """It rewrites graphs further there, and takes more for granted."""
    command = [sys.executable, "-m", "pytest", "--quiet", __file__, "-k", "not onednn"]
    done = subprocess.run(command, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
