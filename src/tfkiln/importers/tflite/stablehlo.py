"""The StableHLO operators that LiteRT has kernels for. The reader has turned a body into the option `combine`."""

from typing import Any

import numpy as np

from tfkiln.importers.tflite.spelling import SPELLINGS, Spelling, check_dtypes, reads, unreadable
from tfkiln.ir import Value
from tfkiln.ir.dtypes import BOOL, I32, I64

COMBINATIONS = {
    **dict.fromkeys(("add", "stablehlo_add"), "add"),
    **dict.fromkeys(("mul", "stablehlo_multiply"), "mul"),
    **dict.fromkeys(("minimum", "stablehlo_minimum", "logical_and", "stablehlo_and"), "min"),
    **dict.fromkeys(("maximum", "stablehlo_maximum", "logical_or", "stablehlo_or"), "max"),
}
"""For the one operator that a body may have."""
_WINDOW_FUNCTIONS = {1: "add", 2: "mul", 3: "min", 4: "max", 5: "min", 6: "max"}


def _binary(kind: str, of_numbers: str, of_bools: str) -> None:
    SPELLINGS[f"stablehlo_{kind}"] = lambda tf, x, y: tf(of_bools if x.type.dtype == BOOL else of_numbers, x, y)


_binary("add", "AddV2", "LogicalOr")
_binary("multiply", "Mul", "LogicalAnd")
_binary("maximum", "Maximum", "LogicalOr")
_binary("minimum", "Minimum", "LogicalAnd")
_binary("and", "BitwiseAnd", "LogicalAnd")
_binary("shift_left", "LeftShift", "LeftShift")


@reads("stablehlo_pad")
def _pad(tf: Spelling, x: Value, value: Value, **amounts: Any) -> Value:
    return tf(
        "XlaPad", x, value, *(amounts[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    )


@reads("dilate")
def _dilate(tf: Spelling, x: Value, dilations: Value, value: Value) -> Value:
    none = tf("ZerosLike", dilations, to=I32)
    return tf("XlaPad", x, value, none, none, tf("Sub", dilations, 1, to=I32))


@reads("stablehlo_gather")
def _gather(tf: Spelling, x: Value, starts: Value, **options: Any) -> Value:
    return tf("_LiteRtGather", x, starts, **options)


@reads("stablehlo_scatter")
def _scatter(tf: Spelling, x: Value, starts: Value, updates: Value, **options: Any) -> Value:
    check_dtypes([updates], [x.type.dtype])
    return tf("_LiteRtScatter", x, starts, updates, **options)


@reads("reduce_window")
def _reduce_window(tf: Spelling, x: Value, first: Value, *geometry: Value, reduce_function: int) -> Value:
    check_dtypes([first, *geometry], [x.type.dtype, I64, I64, I64])
    return tf("_LiteRtReduceWindow", x, tf.reshaped(first), *geometry, combine=_WINDOW_FUNCTIONS[reduce_function])


@reads("stablehlo_reduce_window")
def _stablehlo_reduce_window(tf: Spelling, x: Value, first: Value, *, combine: str, **options: Any) -> Value:
    if combine == "set":
        raise unreadable("a window that is reduced by no operator")
    window, first = options["window_dimensions"], tf.reshaped(first)
    strides, gaps, dilations = (
        np.array(options.get(name) or [1] * len(window), np.int32)
        for name in ("window_strides", "base_dilations", "window_dilations")
    )
    lows, highs = np.array(options.get("padding") or [0, 0] * len(window), np.int32).reshape(-1, 2).T
    padded = tf("XlaPad", x, first, lows, highs, gaps - 1)
    return tf("_LiteRtReduceWindow", padded, first, window, strides, dilations, combine=combine)


@reads("stablehlo_rng_bit_generator")
def _rng_bit_generator(tf: Spelling, state: Value, algorithm: str) -> list[Value]:
    return tf.all("_LiteRtRandomBits", state, list(tf.result_shapes[1]), algorithm=algorithm, dtype=tf.types[1].dtype)
