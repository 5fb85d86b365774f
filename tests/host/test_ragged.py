import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, both_raise, normal

raw, Ragged = tf.raw_ops, tf.RaggedTensor
VALUES, INNER, OUTER = normal(7, 2), np.array([0, 3, 3, 4, 7]), np.array([0, 1, 1, 4])


def parts(x):
    return tf.nest.flatten(x, expand_composites=True)


def nested(function):
    return lambda values, *splits: parts(function(Ragged.from_nested_row_splits(values, splits, validate=False)))


def test_padding_gathering_and_ranges():
    def compute(x):
        return x.to_tensor(-1.0), tf.gather(x, [3, 0]), tf.ragged.range(x.row_lengths())

    agrees(nested(compute), VALUES, INNER, also=[(VALUES[:0], INNER * 0)], shapes=["open"])


def test_map_fn_over_rows_compiles_for_every_target():
    def mapped(x):
        spec = tf.RaggedTensorSpec([None, None, 2], tf.float32, ragged_rank=1)
        sums = tf.map_fn(lambda row: tf.reduce_sum(row.flat_values), x, fn_output_signature=tf.float32)
        return sums, tf.map_fn(lambda row: row * 2, x, fn_output_signature=spec)

    shorter = VALUES[:3], np.array([0, 2]), np.array([0, 1, 3])
    agrees(nested(mapped), VALUES, OUTER, INNER, also=[shorter], shapes=["open"])


def test_the_gradient_of_a_map_fn_over_rows():
    def gradient(values, splits):
        with tf.GradientTape() as tape:
            tape.watch(values)
            rows, spec = (
                Ragged.from_row_splits(values, splits, validate=False),
                tf.RaggedTensorSpec([None, 2], ragged_rank=0),
            )
            loss = tf.reduce_sum(tf.map_fn(lambda row: tf.cumsum(row) ** 2, rows, fn_output_signature=spec).flat_values)
        return tape.gradient(loss, values)

    agrees(gradient, VALUES, INNER, shapes=["static"])


@pytest.mark.usefixtures("on_host")
class TestAgainstTheReference:
    def test_to_tensor(self):
        def dense(x):
            by_ids = Ragged.from_nested_value_rowids(x.flat_values, x.nested_value_rowids(), validate=False)
            shapes = [None, [5, 2, None, None], [2, None, 5, 2], [None, 0, 1, 2]]
            return [r.to_tensor(9.0, shape=shape) for r in (x, by_ids) for shape in shapes], x.to_tensor([1.0, 2.0])

        agrees(nested(dense), VALUES, OUTER, INNER)

    def test_to_tensor_of_a_shape_that_data_gives(self):
        def dense(values, splits, shape):
            return Ragged.from_row_splits(values, splits, validate=False).to_tensor(shape=tf.reshape(shape, [3]))

        agrees(dense, VALUES, INNER, np.array([-1, 2, -1]), also=[(VALUES, INNER, np.array([6, -1, 2]))])

    def test_to_sparse_and_gather(self):
        picks = [[2, 0, 2], [[0, 1], [2, 2]], np.zeros(0, np.int32)]
        agrees(nested(lambda x: [x.to_sparse(), [tf.gather(x, at) for at in picks]]), VALUES, OUTER, INNER)
        both_raise(nested(lambda x: tf.gather(x, [3])), VALUES, OUTER, INNER, match="not in")

    @pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
    def test_range(self, dtype):
        def ranges(*operands):
            return parts(tf.ragged.range(*operands, row_splits_dtype=tf.int32))

        agrees(ranges, *np.array([[0, 5, 9, 2.5], [7, 5, 1, -3], [2, 1, -3, 1]]).astype(dtype))
        agrees(ranges, *np.array([1, 6, 2], dtype))
        both_raise(ranges, *np.array([[1], [6], [0]], dtype), match="cannot be 0")

    def test_fill_empty_rows(self):
        def fill(rows, values):
            return raw.RaggedFillEmptyRows(value_rowids=rows, values=values, nrows=5, default_value=0.5)

        agrees(fill, np.array([1, 1, 3]), normal(3))

    def test_variants(self):
        def round_trips(x):
            whole, rows = x._to_variant(batched_input=False), x._to_variant(batched_input=True)
            options = [(whole, 2, 2), (rows, 2, 1), (rows[2], 1, 1), (tf.stack([rows, rows]), 3, 1)]
            flat = x.values._to_variant(batched_input=True), 1, 0
            return [Ragged._from_variant(packed, tf.float32, *ranks) for packed, *ranks in [*options, flat]]

        agrees(nested(round_trips), VALUES, OUTER, INNER)

    def test_map_fn(self):
        spec = tf.RaggedTensorSpec([None, 2], tf.float32, ragged_rank=0)
        agrees(nested(lambda x: tf.map_fn(lambda row: row[::2] * 2, x, fn_output_signature=spec)), VALUES, INNER)
