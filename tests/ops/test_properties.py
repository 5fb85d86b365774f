"""Ops on drawn inputs: empty tensors, broadcasting, negative axes, NaN, infinity and the integers' extremes.

Where TensorFlow raises, so must we, but for empty operands (docs/ops.md). LiteRT is left out: its kernels
differ on such values (docs/tflite.md).
"""

from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import backends
from support.harness import assert_close, exported, feed_of

import tfkiln

FLOATS, INTEGERS, ALL = [np.float32], [np.int32, np.int64], [np.float32, np.int32]
NARROW = [np.int8, np.uint8, np.int16, np.int32]
raw = tf.raw_ops


def elements(dtype, special):
    if np.issubdtype(dtype, np.integer):
        info = np.iinfo(dtype)
        plain, extreme = [n for n in (1, 0, 2, 3, 7, -1, -5) if n >= info.min], [info.max, info.max - 1, info.min + 1]
    else:
        plain, extreme = [1, 0, -1, 0.5, -2.5, 3, 20], [np.inf, -np.inf, np.nan, -0.0]
    return st.sampled_from(plain + extreme * special)


class Op:
    """Each of `operands` has a letter for each size: operands share a size, but may have 1 for a capital.

    An operand that starts with `#` holds small indices, which may be out of range.
    """

    def __init__(self, function, *operands, dtypes=ALL, special=True):
        self.function, self.operands, self.dtypes, self.special = function, operands, dtypes, special

    def draw_inputs(self, draw, dtype):
        sizes = {letter: draw(st.sampled_from([2, 3, 1, 0, 4])) for letter in "abcd"}
        for operand in self.operands:
            shape = [1 if x.isupper() and draw(st.booleans()) else sizes[x.lower()] for x in operand.lstrip("#")]
            if operand.startswith("#"):
                yield draw(arrays(np.int32, shape, elements=st.sampled_from([0, 1, 0, 1, 2, -1]), fill=st.nothing()))
            else:
                yield draw(arrays(dtype, shape, elements=elements(dtype, self.special), fill=st.nothing()))


def binary(names, dtypes, **options):
    return {
        f"{name} {np.dtype(dtypes[0])}": Op(getattr(raw, name).__wrapped__, "AB", "B", dtypes=dtypes, **options)
        for name in names.split()
    }


def along_axes(function, **options):
    return Op(lambda x: [function(x, axis) for axis in (0, -1, -2)], "abc", **options)


OPS = {
    **binary("AddV2 Sub Mul RealDiv FloorDiv FloorMod Mod Pow Atan2 Maximum Minimum SquaredDifference", FLOATS),
    **binary("DivNoNan MulNoNan Xdivy Xlogy Xlog1py LessEqual NotEqual", FLOATS),
    **binary("AddV2 Sub Mul FloorDiv FloorMod TruncateDiv Maximum Greater BitwiseXor LeftShift RightShift", NARROW),
    **binary("Pow TruncateMod SquaredDifference", INTEGERS, special=False),
    "signs": Op(lambda x: [abs(x), -x, tf.sign(x), tf.square(x)], "ab"),
    "rounding": Op(lambda x: [tf.round(x), tf.floor(x), tf.math.ceil(x)], "ab", dtypes=FLOATS),
    "activations": Op(
        lambda x: [f(x) for f in (tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.nn.leaky_relu, tf.tanh, tf.nn.softplus)],
        "ab",
        dtypes=FLOATS,
    ),
    "casts": Op(lambda x: [tf.cast(x, to) for to in (tf.bool, tf.int8, tf.uint16, tf.float32)], "a", dtypes=INTEGERS),
    "clip": Op(lambda x, low: tf.clip_by_value(x, low, low + 2), "ab", "", special=False),
    "select": Op(lambda x, y, z: tf.where(x > 0, y, z), "AB", "AB", "B"),
    "sum": along_axes(tf.reduce_sum),
    "product": along_axes(tf.reduce_prod),
    "mean": along_axes(tf.reduce_mean, special=False),
    "max": along_axes(tf.reduce_max),
    "min": along_axes(tf.reduce_min),
    "logsumexp": along_axes(tf.reduce_logsumexp, dtypes=FLOATS),
    "argmax": along_axes(tf.argmax, special=False),
    "argmin": along_axes(tf.argmin, dtypes=INTEGERS),
    "cumsum": along_axes(lambda x, axis: tf.cumsum(x, axis, exclusive=True, reverse=True)),
    "softmax": along_axes(tf.nn.softmax, dtypes=FLOATS, special=False),
    "sort": along_axes(tf.sort, special=False),
    "reverse": along_axes(lambda x, axis: tf.reverse(x, [axis])),
    "roll": along_axes(lambda x, axis: tf.roll(x, -5, axis)),
    "concat": along_axes(lambda x, axis: tf.concat([x, x + 1], axis)),
    "split": Op(lambda x: tf.split(x, 2, -1), "ab"),
    "split by sizes": Op(lambda x, n: tf.split(x, [n, -1], -2), "ab", "#"),
    "squeeze": Op(lambda x: tf.squeeze(x, [-2]), "aBc"),
    "reshape": Op(lambda x, n: tf.reshape(x, [n + 2, -1]), "ab", "#"),
    "broadcast": Op(lambda x, y: tf.broadcast_to(x, tf.shape(y)), "B", "aB"),
    "tile": Op(lambda x, n: tf.tile(x, [n, 2]), "ab", "#"),
    "pad": Op(lambda x, n: tf.pad(x, [[n, 1], [0, 2]]), "ab", "#"),
    "reflect": Op(lambda x: tf.pad(x, [[1, 0], [0, 1]], "REFLECT"), "ab"),
    "slice": Op(lambda x, i, n: tf.slice(x, [0, i], [-1, n]), "ab", "#", "#"),
    "subscript": Op(lambda x, i, j: [x[i:j], x[:, j:i:-1], x[..., i]], "ab", "#", "#"),
    "range": Op(lambda i, j, k: tf.range(i, j * 3, k), "#", "#", "#"),
    "gather": Op(lambda x, i: tf.gather(x, i, axis=-1), "ab", "#c"),
    "batch gather": Op(lambda x, i: tf.gather(x, i, batch_dims=1), "abd", "#ac"),
    "gather_nd": Op(lambda x, i: tf.gather_nd(x, tf.stack([i, i], 1)), "abd", "#c"),
    "scatter": Op(lambda x, i, y: tf.tensor_scatter_nd_add(x, i[:, None], y), "ab", "#c", "cb"),
    "one_hot": Op(lambda i, n: tf.one_hot(i, n, axis=0), "#ab", "#"),
    "segments": Op(lambda x, i: tf.math.segment_sum(x, i), "ab", "#a"),
    "unsorted segments": Op(lambda x, i: tf.math.unsorted_segment_max(x, i, 2), "ab", "#a", special=False),
    "bincount": Op(lambda i: tf.math.bincount(i), "#a"),
    "top_k": Op(lambda x, k: tf.math.top_k(x, k), "ab", "#", special=False),
    "searchsorted": Op(lambda x, y: tf.searchsorted(tf.sort(x), y), "ab", "ac", special=False),
    "unique": Op(tf.unique_with_counts, "a", dtypes=INTEGERS),
    "mask": Op(lambda x, i: [tf.boolean_mask(x, i > 0), tf.where(x > 0)], "ab", "#a"),
    "repeat": Op(lambda x, i: tf.repeat(x, i, 0), "ab", "#a"),
    "partition": Op(lambda x, i: tf.dynamic_partition(x, i, 2), "ab", "#a"),
    "reverse_sequence": Op(lambda x, n: tf.reverse_sequence(x, n, 1, 0), "ab", "#a"),
    "band": Op(lambda x, i, j: tf.linalg.band_part(x, i, j), "abc", "#", "#"),
    "diagonals": Op(lambda x: [tf.linalg.diag_part(x), tf.linalg.diag(x), tf.linalg.trace(x)], "ab"),
    "matmul": Op(lambda x, y: tf.matmul(x, y, transpose_b=True), "Abc", "Adc", special=False),
    "einsum": Op(lambda x, y: tf.einsum("abc,cd->dab", x, y), "abc", "cd", dtypes=FLOATS, special=False),
}


@pytest.mark.usefixtures("quick_on_reference")
@pytest.mark.parametrize("name", OPS)
def test_op(name):
    op, chosen = OPS[name], [backend for backend in backends.CHOSEN if backend != "tflite"]
    for dtype in op.dtypes:
        sample = [np.zeros((1,) * len(x.lstrip("#")), np.int32 if "#" in x else dtype) for x in op.operands]
        with exported(op.function, sample, "open") as (concrete, model, _):
            compare_on_draws(op, dtype, concrete, {backend: model().compile(backend) for backend in chosen})


@settings(
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def compare_on_draws(op, dtype, concrete, runs, data):
    inputs = list(op.draw_inputs(data.draw, dtype))
    expected = unless_raised(tf.errors.OpError, lambda: concrete(*map(tf.constant, inputs)))
    for backend, run in runs.items():
        results = unless_raised(tfkiln.Error, partial(run, feed_of(inputs)))
        if expected is None or results is None:
            assert results is expected or not all(x.size for x in inputs), f"only one raised, on {backend}"
            continue
        for index, want in enumerate(expected):
            assert_close(results[f"y{index}:0"], want.numpy(), what=f"result {index} on {backend}")


def unless_raised(error, function):
    with suppress(error):
        return function()
