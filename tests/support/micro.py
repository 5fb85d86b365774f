"""Runs files on TFLite Micro, and makes a one-operator file for each operator and type that it might have."""

import numpy as np
import pytest

from support.tflite_files import File, T, constant, fed

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")

_UNARY = """abs ceil cos elu exp floor hard_swish leaky_relu log log_softmax logical_not logistic l2_normalization neg
    relu relu6 round rsqrt sin softmax sqrt square tanh zeros_like""".split()  # noqa: SIM905
_BINARY = """add add_n sub mul div floor_div floor_mod maximum minimum prelu squared_difference logical_and
    logical_or""".split()  # noqa: SIM905
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_REDUCTIONS = ("mean", "sum", "reduce_max", "reduce_min", "reduce_all")
_WINDOW = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
_FIXED = {"logistic": (1 / 256, -128), "softmax": (1 / 256, -128), "tanh": (1 / 128, 0), "log_softmax": (1 / 16, 127)}


def on_micro(path, arena=1 << 22):
    micro = runtime.Interpreter.from_file(str(path), arena_size=arena)

    def call(*arrays, outputs=1):
        for at, array in enumerate(arrays):
            micro.set_input(array, at)
        micro.invoke()
        return [micro.get_output(at) for at in range(outputs)]

    return call


def operators_on(dtype, shape=(1, 2, 4, 4)):
    """For each kind of operator: its inputs, its outputs and its options."""
    is_levels, rank, (*outer, width) = dtype in ("int8", "uint8", "int16"), len(shape), shape
    grid = {"scale": 0.25 if dtype != "int16" else 2**-9} if is_levels else {}
    values = np.arange(np.prod(shape)).reshape(shape) % 7 + 1

    def x():
        return fed(values * 100 if dtype == "int16" else values % 2 if dtype == "bool" else values, dtype, **grid)

    def y(shape=shape, kind=""):
        scale, zero_point = (2**-15, 0) if dtype == "int16" else _FIXED.get(kind, (1 / 128, 0))
        is_fixed = is_levels and kind in (*_FIXED, "l2_normalization")
        return [T(shape, dtype, **({"scale": scale, "zero_point": zero_point} if is_fixed else grid))]

    def layer(*kernel):
        weights = constant(np.ones(kernel), "int8" if dtype == "int16" else dtype, **grid and {"scale": 0.5})
        sums = {"int8": "int32", "uint8": "int32", "int16": "int64"}.get(dtype, dtype)
        return weights, constant(np.ones(width), sums, **grid and {"scale": grid["scale"] / 2})

    def other():
        return constant(x().fed[(0,) * (rank - 1)], **grid)

    last, zeros, ones = constant([rank - 1]), constant([0] * rank), constant([1] * rank)
    padding, padded, half = constant([[0, 0]] * (rank - 1) + [[1, 1]]), (*outer, width + 2), (*outer, width // 2)
    kernel, bias = layer(width, 1, 1, width)
    return {
        **{kind: ([x()], y(kind=kind), {"beta": 1.0, "alpha": 0.5}) for kind in _UNARY},
        **{kind: ([x(), x() if kind == "add_n" else other()], y(), {"pot_scale_int16": False}) for kind in _BINARY},
        **{kind: ([x(), other()], [T(shape, "bool")], {}) for kind in _COMPARISONS},
        **{kind: ([x(), last], y(outer), {}) for kind in _REDUCTIONS},
        **{kind: ([x(), last], [T(outer, "int32")], {"output_type": "int32"}) for kind in ("arg_max", "arg_min")},
        **{
            kind: ([x()], y(), _WINDOW | {"filter_height": 1, "filter_width": 1})
            for kind in ("average_pool_2d", "max_pool_2d", "l2_pool_2d")
        },
        **{
            kind: ([x(), constant([4, 8])], y((1, 4, 8, 4)), {})
            for kind in ("resize_bilinear", "resize_nearest_neighbor")
        },
        "batch_matmul": ([x(), x()], y(), {}),
        "broadcast_to": ([other(), constant(list(shape))], y(), {}),
        "cast": ([x()], [T(shape, "float32" if dtype == "int32" else "int32")], {}),
        "concatenation": ([x(), x()], y((*outer, 2 * width)), {"axis": rank - 1}),
        "conv_2d": ([x(), kernel, bias], y(), _WINDOW),
        "cumsum": ([x(), constant(rank - 1)], y(), {}),
        "depthwise_conv_2d": ([x(), *layer(1, 1, 1, width)], y(), _WINDOW | {"depth_multiplier": 1}),
        "dequantize": ([x()], [T(shape)], {}),
        "dynamic_update_slice": ([x(), constant(x().fed[..., 2:], **grid), fed([0] * (rank - 1) + [1])], y(), {}),
        "expand_dims": ([x(), constant([0])], y((1, *shape)), {}),
        "fill": ([constant(list(shape)), constant(1, dtype, **grid)], y(), {}),
        "fully_connected": ([x(), *layer(width, width)], y(), {"keep_num_dims": True}),
        "gather": ([x(), fed([3, 1])], y(half), {"axis": rank - 1}),
        "gather_nd": ([x(), fed([[0]])], y((1, *shape[1:])), {}),
        "pack": ([x(), x()], y((2, *shape)), {"values_count": 2}),
        "pad": ([x(), padding], y(padded), {}),
        "padv2": ([x(), padding, constant(1, dtype, **grid)], y(padded), {}),
        "quantize": ([x()], [T(shape, "int8", scale=0.125)], {}),
        "reshape": ([x(), constant([-1])], y((values.size,)), {}),
        "reverse_v2": ([x(), last], y(), {}),
        "select_v2": ([fed(values % 2, "bool"), x(), other()], y(), {}),
        "slice": ([x(), fed([0] * (rank - 1) + [1]), constant(list(half))], y(half), {}),
        "split": ([constant(rank - 1), x()], [*y(half), *y(half)], {"num_splits": 2}),
        "squeeze": ([x()], y(shape[1:]), {"squeeze_dims": [0]}),
        "strided_slice": ([x(), zeros, constant(list(half)), ones], y(half), {}),
        "transpose": ([x(), constant(list(range(rank))[::-1])], y(shape[::-1]), {}),
        "transpose_conv": ([constant(list(shape)), kernel, x(), bias], y(), _WINDOW),
    }


def file_of(path, kind, dtype, **more):
    file = File(path).subgraph([(kind, *operators_on(dtype, **more)[kind])])
    file.write()
    return file
