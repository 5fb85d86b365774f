"""Small networks that the kernels compute with no other code, at sizes that fit no tile."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tfkiln import core
from tfkiln.core import swish
from tfkiln.core.quantized import Grid, NarrowWeights, dequantize, quantize
from tfkiln.core.windows import dilated, same_padding
from tfkiln.ir import DType
from tfkiln.ir.dtypes import F32, I8, U8


@dataclass(frozen=True)
class Case:
    """A size that is a string is open when the kernels are chosen, and is looked up in `sizes` when they run.

    `kernels` are the functions that the calls name, or None if any will do.
    """

    build: Callable
    shapes: list
    kernels: str | None
    sizes: dict = field(default_factory=dict)
    has_holes: bool = False
    dtype: DType = F32


def weights(*shape):
    values = np.random.default_rng(shape).standard_normal(shape) / math.sqrt(math.prod(shape[:-1]))
    return values.astype(np.float32)


def dense(x, columns, rounded=lambda w: w):
    return core.matmul(x, x.builder.constant(rounded(weights(x.shape[-1], columns)))) + weights(columns)


def conv(x, taps, outputs, stride=1, dilation=1, groups=1, padding=None):
    strides, dilations = [stride] * len(taps), [dilation] * len(taps)
    padding = padding or same_padding(x.shape[1:-1], dilated(taps, dilations), strides)
    kernel = x.builder.constant(weights(*taps, x.shape[-1] // groups, outputs))
    return core.conv(x, kernel, strides, padding, dilations, groups) + weights(outputs)


def depthwise(x, taps, **options):
    return conv(x, taps, x.shape[-1], groups=x.shape[-1], **options)


def relu6(x):
    return core.clamp(x, 0, 6)


def bottleneck(x, channels, outputs, taps=(3, 3), activation=relu6, first=(1, 1), **options):
    return conv(activation(depthwise(activation(conv(x, first, channels)), taps, **options)), (1, 1), outputs)


def framed(x):
    return core.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)])


def heads(x, count):
    return core.transpose(core.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), (0, 2, 1, 3))


def attend(q, k, v, mask=None):
    scores = core.matmul(heads(q, 3), heads(k, 3), transpose_y=True) / 1.7
    weighted = core.matmul(core.softmax(scores if mask is None else scores + mask), heads(v, 3))
    return core.transpose(weighted, (0, 2, 1, 3))


def attend_with_cache(q, k, v, new_k, new_v, gain, mask):
    k, v = core.concat([k, heads(new_k, 3)], 2), core.concat([v, heads(new_v, 3)], 2)
    return core.matmul(core.softmax(core.matmul(heads(q, 3), k, transpose_y=True) * 0.4 * gain + mask), v)


def attend_key_first(q, k, v):
    scores = core.transpose(core.matmul(k, q, transpose_y=True), (0, 2, 1))
    return core.matmul(core.softmax(scores * 0.3), v)


def best_column(x):
    return core.arg_reduce(x, "max", -1)


def near_ties(x):
    """Columns that round to much the same 8 bits, each of them twice."""
    columns = weights(130, 1) + 1e-2 * weights(130, 1050)
    return core.matmul(x, x.builder.constant(np.tile(columns, 2)))


def narrow(b, shape, largest, blocks=1):
    values = np.random.default_rng(shape).integers(-largest, largest + 1, shape, np.int8)
    scales = np.abs(weights(blocks, shape[-1])).reshape(*[1] * (len(shape) - 2), blocks, -1) / largest
    return NarrowWeights(values, scales, 4 if largest < 8 else 8).emit(b)


def narrow_dense(x, largest, blocks=1):
    return swish(core.matmul(x, narrow(x.builder, (x.shape[-1], 75), largest, blocks)) * weights(75) + weights(1, 75))


def integer_layer(q, shape, ends="levels", **geometry):
    """Every step is a power of two, so float arithmetic is exact too. Both ends of the result's grid are reached."""
    b, is_unsigned, random = q.builder, q.dtype == U8, np.random.default_rng(shape)
    values = random.integers(q.dtype.lowest, q.dtype.highest + 1, shape, q.dtype.numpy)
    scales = np.float32(2.0 ** random.integers(-8, -6, [1] * (len(shape) - 1) + [1 if is_unsigned else shape[-1]]))
    kernel = NarrowWeights(values, scales, 8, 120 * is_unsigned).emit(b)
    x = dequantize(q, Grid(1 / 64, 101 if is_unsigned else -37, q.dtype))
    sums = core.conv(x, kernel, **geometry) if geometry else core.matmul(x, kernel)
    sums += np.float32(random.integers(-99, 99, shape[-1]) / 64)
    if ends == "floats":
        return swish(sums)
    step = 2.0 ** round(np.log2(np.prod(shape[:-1])) / 2 - 6)
    return quantize(relu6(sums) if ends == "clamped" else sums, Grid(step, 7, q.dtype))


def integer_conv(image, taps, outputs, strides, padding, dtype=I8, ends="levels", groups=1, dilations=None):
    geometry = {"strides": strides, "padding": padding, "groups": groups, "dilations": dilations}
    build = partial(integer_layer, shape=(*taps, image[-1] // groups, outputs), ends=ends, **geometry)
    return Case(build, [image], "integer_depthwise" if 1 < groups == outputs else "integer_dense", dtype=dtype)


def as_float16(w):
    return w.astype(np.float16).astype(np.float32)


def as_bfloat16(w):
    return (w.view(np.uint32) & 0xFFFF0000).view(np.float32)


def rotate_and_gate(x, table, gate, scale):
    """Operands that wrap, that repeat, and that have a number for each row."""
    y = dense(x, 21)
    return core.select(y < gate, y * table, core.exp(y * scale)) + y


def widening_block(x, columns):
    """As in BlazeFace: the shortcut is pooled, and padded with channels of zeros."""
    shortcut = core.pad_along(core.pool(x, "max", (2, 2), (2, 2), VALID), 3, 0, columns - x.shape[-1])
    return core.relu(conv(depthwise(x, (3, 3), stride=2), (1, 1), columns) + shortcut)


def gated_causal_block(x):
    causal = core.reshape(core.pad_along(x, 1, 4, 0), (x.shape[0], 1, x.shape[1] + 4, 8))
    value, gate = (conv(causal, (1, 2), columns, dilation=4, padding=VALID) for columns in (16, 17))
    return conv((core.tanh(value) * core.logistic(gate)[..., :16])[:, 0], (1,), 8) + x


def after_relu(x, layer):
    return layer(core.relu(dense(x, 112) + weights(112) - 0.3))


def random_network(seed):
    """Convolutions, pools, residuals and prologues with any geometry, which the cost model cuts into chains."""
    choose = random.Random(seed).choice
    rank = choose([1, 2, 2, 2, 3])
    sizes = {"n": choose([1, 1, 2, 5])} | {
        f"s{at}": choose([[400, 90], [53, 24, 9], [7, 12]][rank - 1]) for at in range(rank)
    }
    is_open, channels = choose([False, True]), choose([1, 3, 8, 20, 32])

    def build(x):
        choose, x = random.Random(seed).choice, conv(x, (1,) * rank, 12)
        for _ in range(5):
            taps, stride = tuple(choose([1, 2, 3, 3, 5]) for _ in range(rank)), choose([1, 1, 1, 2, 3])
            options = {"stride": stride, "dilation": choose([1, 1, 2]) if stride == 1 else 1}
            kind = choose(["conv", "depthwise", "max", "avg", "residual", "residual"])
            source = core.relu(x * weights(x.shape[-1]) + 0.2) if choose([0, 0, 1]) else x
            if kind == "conv":
                x = conv(source, taps, choose([2, 7, 16, 24, 28, 40]), **options)
            elif kind == "depthwise":
                x = depthwise(source, taps, **options)
            elif kind == "residual":
                wide = relu6(conv(source, (1,) * rank, choose([5, 48, 64])))
                x = conv(depthwise(wide, taps, dilation=options["dilation"]), (1,) * rank, x.shape[-1]) + x
            else:
                x = core.pool(source, kind, taps, (stride,) * rank, same_padding(x.shape[1:-1], taps, (stride,) * rank))
            x = choose([lambda x: x, core.relu, core.tanh, swish])(x)
        return x

    return Case(build, [(*(sizes if is_open else sizes.values()), channels)], None, sizes)


ACTIVATIONS = {
    "relu": core.relu,
    "relu6": lambda x: relu6(x * 4),
    "leaky_relu": lambda x: core.leaky_relu(x, 0.2),
    "hard_swish": core.hard_swish,
    "sigmoid": core.logistic,
    "tanh": core.tanh,
    "swish": swish,
    "gelu": core.gelu,
    "gelu_tanh": lambda x: core.gelu(x, approximate=True),
}
VALID = ((0, 0), (0, 0))
CASES = {}

for name, activation in ACTIVATIONS.items():
    for rows in (1, 7):
        CASES[f"{name}_{rows}"] = Case(lambda x, f=activation: f(dense(x, 40)), [(rows, 9)], "dense")
for rows in (0, 1, 2, 3, 4, 13, 401):
    for columns in (1, 8, 24, 139):
        CASES[f"dense_{rows}_{columns}"] = Case(
            lambda x, y: relu6(dense(x, y.shape[-1]) + y),
            [("n", 67), ("n", columns)],
            "dense" if columns > 1 else "dense multiply_strided",
            {"n": rows},
        )
    for name, options in {"int8": (127,), "int4": (7,), "int4_blocks": (7, 3)}.items():
        CASES[f"{name}_{rows}"] = Case(lambda x, o=options: narrow_dense(x, *o), [(rows, 96)], "dense")
    for depth, ends, dtype in ((131, "levels", I8), (256, "clamped", U8), (8, "floats", I8)):
        build = partial(integer_layer, shape=(depth, 75), ends=ends)
        CASES[f"integer_{ends}_{rows}"] = Case(build, [(rows, depth)], "integer_dense", dtype=dtype)
    for halved in (as_float16, as_bfloat16):
        CASES[f"{halved.__name__}_{rows}"] = Case(
            lambda x, r=halved: dense(x, 521, r), [("n", 130)], "dense", {"n": rows % 50}
        )
for rows, depth, columns in ((1, 70, 83), (5, 300, 1), (29, 300, 37), (200, 9, 17), (4, 1, 3)):
    for flip_x in (False, True):
        for flip_y in (False, True):
            CASES[f"matmul_{rows}_{depth}_{flip_x}_{flip_y}"] = Case(
                lambda x, y, flips=(flip_x, flip_y): core.matmul(x, y, *flips),
                [(3, *(rows, depth)[:: 1 - 2 * flip_x]), (3, *(depth, columns)[:: 1 - 2 * flip_y])],
                "dense multiply_strided",
            )
for queries, keys in ((1, 1), (2, 261), (17, 5), (263, 140), (0, 4), (5, 0)):
    shapes, sizes = [("n", "q", 30), ("n", "k", 30), ("n", "k", 57)], {"n": 2, "q": queries, "k": keys}
    for name, masks in {"plain": [], "padding": [("n", 1, 1, "k")], "causal": [("q", "k")]}.items():
        CASES[f"attention_{name}_{queries}"] = Case(attend, shapes + masks, "attention", sizes)
for cached, new in ((1, 1), (131, 1), (6, 19)):
    CASES[f"attention_cached_{cached}"] = Case(
        attend_with_cache,
        [(2, 1 + new, 30), (2, 3, cached, 10), (2, 3, cached, 7), (2, new, 30), (2, new, 21)]
        + [(1 + new, cached + new)] * 2,
        "attention",
    )
for height in (1, 6, 37):
    image, sizes = ("n", "h", 13, 5), {"n": 1 + height % 3, "h": height}
    CASES[f"bottleneck_{height}"] = Case(
        lambda x: bottleneck(x, 40, 5) + x, [image], "chain dense depthwise dense", sizes
    )
    CASES[f"bottleneck_strided_{height}"] = Case(
        lambda x: bottleneck(x, 150, 24, (5, 5), swish, (3, 3), stride=2), [image], "chain dense depthwise dense", sizes
    )
    CASES[f"winograd_{height}"] = Case(
        lambda x, y: swish(conv(x, (3, 3), 80) + y), [("n", "h", 13, 32), ("n", "h", 13, 80)], "winograd", sizes
    )

for seed in range(24):
    CASES[f"random_network_{seed}"] = random_network(seed)
for name, (shape, taps, options) in {
    "5x5": ((2, 21, 18, 32), (5, 5), {}),
    "4x4": ((1, 25, 19, 32), (4, 4), {}),
    "2x2": ((1, 33, 31, 64), (2, 2), {}),
    "2x2_small": ((1, 9, 9, 256), (2, 2), {}),
    "4x4_strided": ((1, 46, 41, 48), (4, 4), {"stride": 2}),
    "5x5_strided": ((1, 46, 41, 32), (5, 5), {"stride": 2}),
    "dilated": ((1, 37, 29, 32), (3, 3), {"dilation": 3}),
    "7x1": ((1, 31, 12, 64), (7, 1), {}),
    "1d": ((2, 301, 64), (3,), {}),
    "1d_2_taps": ((2, 301, 96), (2,), {"dilation": 8}),
    "1d_5_taps": ((1, 150, 64), (5,), {}),
    "1d_11_taps": ((1, 150, 48), (11,), {"dilation": 5}),
    "3d": ((1, 5, 13, 14, 17), (3, 3, 3), {}),
}.items():
    CASES[f"winograd_{name}"] = Case(lambda x, t=taps, o=options: swish(conv(x, t, 92, **o)), [shape], "winograd")
for columns in (1, 2, 3, 4):
    CASES[f"few_columns_{columns}"] = Case(
        lambda x, y: relu6(conv(x, (3, 3), y.shape[-1]) + y),
        [(1, 9, 7, 13), (1, 9, 7, columns)],
        "dense multiply_strided",
    )

CASES |= {
    "broadcast_operands": Case(rotate_and_gate, [(3, 7, 9), (7, 21), (3, 1, 21), (3, 7, 1)], "dense"),
    "widening_block": Case(lambda x: widening_block(x, 28), [(1, 40, 36, 22)], "chain max_pool depthwise dense"),
    "gated_causal_block": Case(gated_causal_block, [("n", "t", 8)], "chain dense dense dense", {"n": 3, "t": 700}),
    "sparse": Case(
        lambda x, y: after_relu(x, lambda x: swish(relu6(dense(x, 183) + y))),
        [(70, 9), (70, 183)],
        "chain dense dense multiply_sparse",
    ),
    "sparse_patches": Case(
        lambda x: after_relu(x, lambda x: conv(x, (3, 3), 80, 2)), [(1, 17, 15, 9)], "chain dense dense multiply_sparse"
    ),
    "matmul_with_epilogue": Case(
        lambda x, y, z: swish(relu6(core.matmul(x, y) + weights(37) + z)),
        [(2, 9, 600), (2, 600, 37), (2, 9, 37)],
        "dense multiply_strided",
    ),
    "conv_of_a_slice": Case(lambda x: conv(x[..., 5:17], (3, 3), 24), [(1, 9, 8, 20)], "dense"),
    "blur_of_colours": Case(lambda x: depthwise(x, (5, 5)), [(2, 9, 45, 3)], "depthwise"),
    "filter_of_a_signal": Case(lambda x: conv(x, (31,), 1), [(2, 500, 1)], "depthwise"),
    "matmul_shared": Case(core.matmul, [(2, 5, 9), (9, 20)], "dense multiply_strided"),
    "matmul_of_views": Case(
        lambda x: core.matmul(heads(x[..., 6:], 2), heads(x[..., :6], 2), False, True),
        [(1, 7, 12)],
        "dense multiply_strided",
    ),
    "conv_first": Case(lambda x: conv(framed(x), (7, 7), 20, 2, padding=VALID), [(2, 30, 23, 3)], "dense"),
    "integer_first_layer": integer_conv((2, 21, 13, 3), (3, 3), 8, (2, 2), ((0, 1), (1, 1)), U8, "clamped"),
    "integer_conv": integer_conv((2, 9, 13, 48), (3, 3), 40, (1, 1), ((1, 1), (1, 1))),
    "integer_conv_to_floats": integer_conv((1, 30, 5), (4,), 3, (1,), ((6, 0),), ends="floats", dilations=(2,)),
    "integer_conv_in_padding": integer_conv((1, 2, 2, 7), (5, 5), 17, (1, 1), ((2, 6), (2, 6))),
    "integer_conv_3d": integer_conv((1, 4, 5, 6, 4), (2, 3, 3), 16, (1, 2, 1), ((1, 0), (1, 1), (0, 0))),
    "integer_strided_pointwise": integer_conv((1, 14, 14, 64), (1, 1), 32, (2, 2), VALID),
    "integer_groups": integer_conv((1, 11, 9, 12), (3, 3), 30, (1, 1), ((1, 1), (1, 1)), groups=3),
    "integer_depthwise": integer_conv((2, 37, 41, 19), (3, 3), 19, (1, 1), ((1, 1), (1, 1)), groups=19),
    "integer_depthwise_strided": integer_conv((1, 23, 24, 80), (5, 5), 80, (2, 2), ((2, 2), (1, 2)), U8, groups=80),
    "integer_depthwise_dilated": integer_conv((1, 9, 30, 3), (2, 3), 3, (1, 3), VALID, groups=3, dilations=(3, 2)),
    "integer_depthwise_line": integer_conv((1, 700, 1, 32), (23, 1), 32, (1, 1), VALID, I8, "clamped", groups=32),
    "conv_1d": Case(lambda x: conv(x, (5,), 33, 2), [(2, "t", 11)], "dense", {"t": 31}),
    "conv_3d": Case(lambda x: conv(x, (2, 3, 3), 9), [(2, 4, 5, 6, 3)], "dense"),
    "conv_dilated": Case(lambda x: conv(x, (3, 3), 16, dilation=3), [(1, 9, 4, 16)], "dense"),
    "conv_grouped": Case(lambda x: relu6(conv(x, (3, 2), 57, groups=3)), [(2, 9, 8, 12)], "dense"),
    "conv_multiplier": Case(lambda x: conv(x, (3, 3), 10, groups=5), [(1, 6, 7, 5)], "dense"),
    "conv_pointwise_strided": Case(lambda x: conv(x, (1, 1), 70, 2), [(1, 9, 9, 20)], "dense"),
    "conv_deep_in_padding": Case(lambda x: conv(x, (2, 2), 4, padding=((3, 4), (4, 3))), [(1, 2, 2, 3)], "dense"),
    "conv_gated": Case(
        lambda x, gate: conv(x * gate, (1, 1), 24), [(2, 5, 7, 19), (2, 1, 1, 19)], "chain elementwise dense"
    ),
    "winograd_small": Case(lambda x: conv(x, (3, 3), 48), [(1, 7, 8, 128)], "winograd"),
    "winograd_ragged": Case(
        lambda x, y: swish(conv(x, (3, 3), 75) + y), [(2, 19, 14, 45), (2, 19, 14, 75)], "winograd"
    ),
    "winograd_uneven": Case(lambda x: conv(x, (3, 3), 67), [(1, 22, 23, 36)], "winograd", has_holes=True),
    "winograd_uneven_1d": Case(lambda x: conv(x, (7,), 67, dilation=2), [(1, 300, 64)], "winograd", has_holes=True),
    "winograd_too_small": Case(lambda x: conv(x, (3, 3), 64), [(1, "h", "w", 32)], "winograd", {"h": 2, "w": 3}),
    "matmul_of_nothing": Case(core.matmul, [(3, 4, 0), (3, 0, 3)], "dense multiply_strided"),
    "winograd_valid": Case(lambda x: conv(x, (3, 3), 32, padding=VALID), [(1, 43, 41, 32)], "winograd"),
    "bottleneck_short": Case(lambda x: bottleneck(x, 100, 12), [(1, 7, 7, 20)], "chain dense depthwise dense"),
    "depthwise_alone": Case(lambda x: swish(depthwise(x, (3, 3))), [(1, 70, 45, 21)], "depthwise"),
    "depthwise_dilated": Case(lambda x: depthwise(x, (3, 2), dilation=2), [(1, 50, 40, 32)], "depthwise"),
    "depthwise_skipping": Case(lambda x: depthwise(x, (2, 2), stride=3), [(1, 80, 50, 17)], "depthwise"),
    "depthwise_deep_in_padding": Case(
        lambda x: depthwise(x, (2, 2), padding=((3, 4), (4, 3))), [(1, 40, 40, 3)], "depthwise"
    ),
    "depthwise_framed": Case(
        lambda x: depthwise(framed(conv(x, (1, 1), 20)), (3, 3), stride=2, padding=VALID),
        [(1, 9, 9, 4)],
        "chain dense depthwise",
    ),
    "depthwise_open_width": Case(
        lambda x: relu6(depthwise(x, (3, 3), stride=2)), [(2, 7, "w", 37)], "depthwise", {"w": 8}
    ),
    "depthwise_1d": Case(lambda x: swish(depthwise(x, (7,))), [(1, 20, 18)], "depthwise"),
    "max_pool": Case(lambda x: core.pool(x, "max", (3, 3), (2, 2), ((1, 1), (0, 1))), [(2, 31, 30, 35)], "max_pool"),
    "max_pool_framed": Case(
        lambda x: core.pool(framed(x), "max", (2, 2), (2, 2), VALID), [(1, 5, 5, 16)], "max_pool_over_zeros"
    ),
    "avg_pool": Case(
        lambda x: core.pool(x, "avg", (2, 3, 2), (1, 2, 1), ((1, 0),) * 3), [(2, 4, 7, 5, 19)], "average_pool"
    ),
    "attention_key_first": Case(attend_key_first, [(2, 9, 8), (2, 11, 8), (2, 11, 4)], "attention"),
    "attention_fused_qkv": Case(lambda x: attend(x[..., :12], x[..., 12:24], x[..., 24:]), [(2, 9, 36)], "attention"),
    "best_column": Case(lambda x: best_column(dense(x, 2100)), [("n", 130)], "best_column", {"n": 14}),
    "best_column_of_last_row": Case(
        lambda x: best_column(dense(x, 2100)[:, -1]), [(2, "t", 130)], "best_column", {"t": 3}
    ),
    "best_column_of_near_ties": Case(lambda x: best_column(near_ties(x)), [(9, 130)], "best_column"),
}
