"""Shapes, slices, joins, gathers and scatters."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import agrees, both_raise, exported, integers, normal
from support.known_failures import tflite_refuses
from tensorflow import raw_ops as raw
from tensorflow.compiler.tf2xla.python import xla

from tfkiln.pipeline import to_optimised_core


def test_shapes():
    def function(x):
        shape = tf.shape(x)
        return [
            (shape, tf.shape_n([x, x[0]], tf.int64), raw.Size(input=x), raw.Rank(input=x)),
            (tf.reshape(x, [shape[0], -1]), tf.reshape(x, [-1]), tf.squeeze(tf.expand_dims(x, -2), -2)),
            (tf.transpose(x, [2, 0, 1]), raw.ConjugateTranspose(x=x, perm=[1, 0, 2])),
            (tf.reverse(x, [0, -1]), raw.Reverse(tensor=x, dims=[False, True, False])),
            (tf.fill(shape[1:], x[0, 0, 0]), raw.ZerosLike(x=x), raw.OnesLike(x=x)),
            (tf.broadcast_to(x[:, :1], shape), tf.broadcast_dynamic_shape(shape, [1, 1, 1, 1])),
            (tf.range(shape[1]), tf.range(shape[2], 0, -2), raw.LinSpace(start=1.0, stop=2.0, num=shape[0])),
            raw.Empty(shape=shape, dtype=tf.int32, init=True),
        ]

    agrees(function, normal(2, 3, 4), also=[(normal(1, 5, 1),)])


def test_sizes_that_arrive_at_run_time():
    def function(x, n):
        shapes = tf.reshape(x, [n[0], 2]), tf.reshape(x, [n[0], n[1]]), tf.split(x, tf.stack([n[1], n[0]]))
        return shapes, tf.range(n[0], n[1]), tf.range(0.0, x[0], 0.3), tf.fill([n[1]], 1.0), tf.slice(x, n[1:], n[:1])

    agrees(
        function,
        np.float32([1, 2, 3, 4, 5, 6]),
        np.int32([-1, 3]),
        shapes=["open"],
        also=[(np.ones(8, "f"), np.int32([-1, 2]))],
    )


def test_joining():
    def function(x):
        return [
            (
                tf.stack([x, -x], -1),
                tf.unstack(x, 4, -1),
                tf.concat([x, x[:, :1]], -2),
                raw.Concat(concat_dim=0, values=[x, x]),
            ),
            (
                tf.split(x, 2, 2),
                tf.split(x, [1, -1, 2], -1),
                tf.tile(x, [2, 1, 3]),
                tf.tile(x[:1], [tf.shape(x)[1], 1, 1]),
            ),
            (tf.pad(x, [[0, 1], [2, 0], [0, 0]]), tf.pad(x, [[0, 0], [1, 1], [0, 2]], constant_values=7)),
            [tf.pad(x, [[0, 0], [1, 2], [3, 0]], mode) for mode in ("REFLECT", "SYMMETRIC")],
            (tf.roll(x, [1, -5], [1, 2]), raw.ConcatOffset(concat_dim=1, shape=[tf.shape(x)] * 2)),
            tf.reverse_sequence(x, tf.range(tf.shape(x)[0]) + 2, seq_axis=2, batch_axis=0),
        ]

    agrees(function, normal(2, 3, 4), also=[(normal(1, 5, 4),)])


def test_gradients_of_layout_ops():
    def function(x, y):
        padded = tf.pad(x, [[1, 2], [2, 1]], "REFLECT")
        parts = [padded, tf.tile(x, [2, 3]), x[::-2, 1:], x[1], tf.concat([x, x * y], 1), tf.reduce_mean(x * y, 0)]
        return tf.gradients(sum(tf.reduce_sum(part * part) for part in parts), [x, y])

    agrees(function, normal(5, 4), normal(4), also=[(normal(3, 3), normal(1))])


BOUNDS = st.none() | st.integers(-7, 7)
SUBSCRIPTS = st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 2, 3, -1, -2])) | st.none()


@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(SUBSCRIPTS, SUBSCRIPTS), min_size=16, max_size=16, unique_by=str))
def test_any_slice(keys):
    def function(x):
        return [x[first, ..., second] for first, second in keys]

    agrees(function, normal(5, 2, 6), also=[(normal(1, 2, 0),), (normal(9, 1, 3),)])


def test_slices_at_positions_from_data():
    def function(x, i):
        return x[i], x[:, i], x[i : i + 2], x[:i], x[i::-2], x[i::2, None], tf.slice(x, [abs(i) - 1, 1], [2, -1])

    x = normal(5, 6)
    agrees(function, x, np.int32(1), also=[(x, np.int32(4)), (x, np.int32(-2))], shapes=["open"])


def test_slices_at_positions_from_sizes():
    def function(x, y):
        n = tf.shape(y)[0]
        return x[:n], x[n - 3 :], x[n - 3], x[tf.shape(x)[0] - 1], x[n : 2 - n : -1]

    agrees(function, normal(5), normal(2), also=[(normal(5), normal(7)), (normal(3), normal(0))], shapes=["open"])


def test_a_start_from_data_binds_no_size():
    inputs = normal(5, 6), np.int32(1)
    with exported(lambda x, i: [x[i], tf.slice(x, [i, 0], [2, -1])], inputs, "static") as (_, model, __):
        module = to_optimised_core(model()._module)
    assert not any(op.binds for op in module.walk())


def test_updates_of_slices():
    def function(x, i):
        strided = raw.TensorStridedSliceUpdate(input=x, begin=[4, 0], end=[0, 6], strides=[-2, 3], value=x[:2, :2] * 2)
        row = raw.TensorStridedSliceUpdate(input=x, begin=[i], end=[i + 1], strides=[1], value=x[0], shrink_axis_mask=1)
        ops = enumerate((raw.InplaceUpdate, raw.InplaceAdd, raw.InplaceSub), 2)
        return strided, row, [op(x=x * factor, i=[i, 0], v=x[:2]) for factor, op in ops]

    agrees(function, normal(5, 6), np.int32(3))


def test_xla_windows_move_to_fit():
    @tf.function(jit_compile=True)
    def function(x, at):
        return xla.dynamic_slice(x, at, [2, 6]), xla.dynamic_update_slice(x, x[:2, :3] * 2, at)

    agrees(function, normal(5, 6), np.int32([4, -1]), also=[(normal(5, 6), np.int32([1, 2]))])


def test_gathers():
    def function(x, i):
        i = tf.ensure_shape(i, [None, 2])
        return [
            (tf.gather(x, i), tf.gather(x, i[0, 0], axis=-1), raw.Gather(params=x, indices=i)),
            [raw.GatherV2(params=x, indices=i, axis=axis, batch_dims=1) for axis in (1, 2)],
            (tf.gather_nd(x, i), tf.gather_nd(x, i[:, :1]), tf.one_hot(i - 1, 2), tf.one_hot(i, 4, 5, -1, axis=1)),
            raw.GatherNd(params=x, indices=i * 2, bad_indices_policy="IGNORE"),
            (tf.unravel_index(i[0] * 7, [3, 2, 4]), tf.math.invert_permutation(tf.argsort(x[0, 0]))),
            (raw.DataFormatDimMap(x=i - 2), raw.DataFormatVecPermute(x=tf.shape(x[None]))),
        ]

    agrees(function, normal(3, 4, 5), integers(3, 3, 2))


def test_scatters():
    def function(x, i, updates):
        ops = [raw.TensorScatterAdd, raw.TensorScatterSub, raw.TensorScatterMin, raw.TensorScatterMax]
        return [
            [op(tensor=x, indices=i, updates=updates) for op in [*ops, raw.TensorScatterUpdate]],
            (tf.scatter_nd(i, updates, tf.shape(x)), raw.ScatterNdNonAliasingAdd(input=x, indices=i, updates=updates)),
            tf.tensor_scatter_nd_update(x > 0, i[:1, :1], x[:1] < 0),
        ]

    agrees(function, normal(3, 4, 2), np.int32([[0, 1], [2, 3], [0, 1]]), normal(3, 2))


def test_sizes_that_data_decides():
    def function(x, i):
        parts, places = tf.dynamic_partition(x, i, 3), tf.dynamic_partition(tf.range(tf.size(i)), i, 3)
        stitched = tf.dynamic_stitch(places, parts), raw.ParallelDynamicStitch(indices=places, data=parts)
        return tf.where(x > 0), tf.where(i), tf.boolean_mask(x, i > 0), parts, stitched

    agrees(function, normal(5, 2), np.int32([0, 2, 2, 0, 2]), also=[(normal(1, 2), np.int32([0]))])


def test_diagonals():
    def hidden(x):
        """TensorFlow's shape function refuses a band for a matrix of open size, so it is not shown the band's."""
        return tf.compat.v1.placeholder_with_default(x, None)

    def function(x):
        results = [tf.linalg.band_part(x, *band) for band in ((-1, 0), (1, 2), (0, -1))]
        for k, align in ((0, "RIGHT_LEFT"), (-1, "LEFT_LEFT"), ((-1, 2), "RIGHT_LEFT"), ((-2, 1), "LEFT_RIGHT")):
            packed = tf.linalg.diag_part(x, k=k, padding_value=9, align=align)
            results += [
                packed,
                tf.linalg.set_diag(x, hidden(-packed), k=k, align=align),
                tf.linalg.diag(packed, k=k, align=align),
            ]
        packed = raw.MatrixDiagPartV2(input=x, k=[1, 2], padding_value=1.0)
        results += [
            raw.MatrixDiagV2(
                diagonal=packed, k=[1, 2], num_rows=-1, num_cols=tf.shape(packed)[-1] + 1, padding_value=2.0
            )
        ]
        results += [raw.MatrixSetDiagV2(input=x, diagonal=hidden(-packed), k=[1, 2])]
        main = raw.MatrixDiagPart(input=x)
        results += [raw.MatrixDiag(diagonal=main), raw.MatrixSetDiag(input=x, diagonal=-main)]
        return results, raw.Diag(diagonal=main), raw.DiagPart(input=raw.Diag(diagonal=main) + 1)

    agrees(function, normal(2, 3, 4), also=[(normal(1, 5, 3),)])


def test_blocks():
    def function(x):
        blocks = tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]])
        squares = raw.SpaceToBatch(input=x, paddings=[[0, 0], [2, 0]], block_size=2)
        return [
            (tf.nn.space_to_depth(x, 2), tf.nn.depth_to_space(x, 2)),
            (blocks, tf.batch_to_space(blocks * 2, [2, 3], [[0, 1], [2, 0]])),
            (squares, raw.BatchToSpace(input=-squares, crops=[[1, 0], [0, 0]], block_size=2)),
        ]

    agrees(function, normal(2, 4, 6, 4))


def test_strings_move_like_numbers():
    def function(words, i):
        moved = tf.gather(words, i), tf.tile(words, [2]), tf.pad(words[::-1], [[1, 0]]), tf.fill([2], words[0])
        return moved, tf.where(tf.equal(words, "a"), "", words), tf.unique(words), tf.zeros_like(words)

    agrees(
        function,
        np.array([b"b", b"a", b"b"], object),
        np.int32([2, 1]),
        shapes=["open"],
        known_failures=tflite_refuses("Pad SelectV2 Unique", "string"),
    )


@pytest.mark.parametrize(
    ("function", "match"),
    [
        (lambda x, i: x[i], "range|is not in"),
        (lambda x, i: tf.gather(x, [0, -i]), "is not in"),
        (lambda x, i: tf.gather_nd(x, [[0, i]]), "is not in"),
        (lambda x, i: tf.slice(x, [i - 1, 0], [2, 1]), "slice"),
        (lambda x, i: tf.tensor_scatter_nd_add(x, [[i, 0]], [1.0]), "is not in"),
        (lambda x, i: tf.reshape(x, [i, 3]), "reshape"),
        (lambda x, i: tf.range(i, 0, 1), "range"),
        (lambda x, i: tf.pad(x, [[i, 0], [0, 0]], "REFLECT"), "pad|mirror|reflect"),
        (lambda x, i: tf.math.invert_permutation([0, i]), "is not in|permutation"),
    ],
)
def test_errors(function, match):
    both_raise(function, normal(3, 2), np.int32(3), match=match, shapes=["static"])


def test_a_choice_of_two_constants_compiles_as_a_branch():
    def function(x, flag):
        return tf.transpose(x, tf.where(flag, [0, 1], [1, 0]))

    agrees(function, normal(2, 3), np.True_, also=[(normal(4, 1), np.False_)])
    with exported(function, (normal(2, 3), np.True_), "open") as (_, model, __):
        assert not any(op.name.startswith("tf.") for op in model()._core().walk())


def test_placeholders_for_other_devices_and_branches():
    def function(x):
        indices = [tf.raw_ops.DeviceIndex(device_names=names) for names in (["GPU", "CPU"], ["GPU"])]
        return x, indices, tf.shape(tf.raw_ops.FakeParam(dtype=tf.float32, shape=[2, 3]))

    agrees(function, normal(2), shapes=["static"])


def test_a_roll_by_a_huge_shift():
    agrees(lambda x, shift: tf.roll(x, shift, 0), normal(5), np.int32(1 - 2**31), shapes=["static"])
