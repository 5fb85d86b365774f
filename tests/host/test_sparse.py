import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, both_raise, integers, normal

raw, sparse = tf.raw_ops, tf.sparse


def holed(*shape, seed=0):
    """Half zeros, with the first and third rows empty."""
    x = normal(*shape, seed=seed) * integers(2, *shape, seed=seed).astype(np.float32)
    x[:3:2] = 0
    return x


def of_sparse(function):
    """`function` takes sparse tensors, made from dense inputs."""
    return lambda *xs: tf.nest.flatten(function(*map(sparse.from_dense, xs)), expand_composites=True)


def test_feature_column_path():
    table = normal(6, 3)

    def embed(x):
        ids = sparse.from_dense(x)
        combiners = ("sum", "mean", "sqrtn")
        return [tf.nn.safe_embedding_lookup_sparse(table, ids, combiner=name) for name in combiners], sparse.to_dense(
            ids, 9
        )

    ids = integers(6, 5, 4, dtype=np.int64) * (holed(5, 4) != 0)
    agrees(embed, ids, also=[(ids[1:2],), (ids[:1],)], shapes=["open"])


@pytest.mark.usefixtures("on_host")
class TestAgainstTheReference:
    def test_reshape(self):
        shapes = [[-1], [4, -1], [4, 3, 2], [2, 2, -1, 2], [12, 2]]
        agrees(of_sparse(lambda x: [sparse.reshape(x, shape) for shape in shapes]), holed(4, 3, 2))

        def dynamic(x, shape):
            x = sparse.from_dense(x)
            return raw.SparseReshape(
                input_indices=x.indices, input_shape=x.dense_shape, new_shape=tf.reshape(shape, [2])
            )

        agrees(dynamic, holed(4, 6), np.array([-1, 8]), also=[(holed(4, 6), np.array([12, 2]))])
        both_raise(dynamic, holed(4, 6), np.array([-1, 5]), match="cannot reshape")

    def test_fill_empty_rows_keeps_the_order_within_a_row(self):
        def fill(indices, values):
            filled = raw.SparseFillEmptyRows(indices=indices, values=values, dense_shape=[5, 4], default_value=-1.0)
            return filled, raw.SparseFillEmptyRowsGrad(reverse_index_map=filled[3], grad_values=filled[1] * 2)

        agrees(fill, np.array([[3, 2], [1, 1], [3, 0]]), normal(3), also=[(np.zeros((0, 2), np.int64), normal(0))])
        both_raise(fill, np.array([[5, 0]]), normal(1), match="a row is not in")

    def test_to_dense(self):
        def to_dense(indices, validate=True):
            return raw.SparseToDense(
                sparse_indices=indices, output_shape=[6], sparse_values="x", default_value="", validate_indices=validate
            )

        agrees(to_dense, np.array([1, 4], np.int32))
        agrees(lambda indices: to_dense(indices, False), np.array([4, 1, 4], np.int32))
        both_raise(to_dense, np.array([4, 1], np.int32), match="out of order")
        both_raise(to_dense, np.array([6], np.int32), match="is not in|outside")

    def test_rearranging(self):
        def rearrange(x, y):
            joined = [sparse.concat(axis, [x, y]) for axis in (0, -1)]
            return joined, sparse.transpose(x), sparse.slice(x, [1, 2], [9, 2]), sparse.split(x, 3, 1)

        agrees(of_sparse(rearrange), holed(4, 5), holed(4, 5, seed=1))

    def test_arithmetic(self):
        def compute(x, y):
            dense = sparse.to_dense(y)
            return [
                [
                    sparse.add(x, y),
                    sparse.add(x, y, 0.7),
                    sparse.add(x, dense),
                    sparse.maximum(x, y),
                    sparse.minimum(x, y),
                ],
                [x * dense[1], x / (dense + 9), sparse.softmax(x)],
                [sparse.sparse_dense_matmul(x, dense, flip, not flip) for flip in (False, True)],
            ]

        agrees(of_sparse(compute), holed(6, 5), holed(6, 5, seed=1))

    @pytest.mark.parametrize("reduce", [sparse.reduce_sum, sparse.reduce_max])
    def test_reductions(self, reduce):
        def reductions(x):
            flags = [(False, False), (True, False), (False, True), (True, True)]
            return [reduce(x, axes, *flag) for axes in (1, [0, -1]) for flag in flags], reduce(x)

        agrees(of_sparse(reductions), holed(4, 3, 5))

    @pytest.mark.parametrize("name", ["Sum", "Mean", "SqrtN"])
    def test_segments(self, name):
        def segments(x, picks, ids):
            shared = {"indices": picks, "segment_ids": ids}
            combined = getattr(raw, f"SparseSegment{name}")(data=x, **shared)
            counted = getattr(raw, f"SparseSegment{name}WithNumSegments")(data=x, num_segments=7, **shared)
            return combined, counted, getattr(raw, f"SparseSegment{name}Grad")(grad=combined, output_dim0=5, **shared)

        x, picks = normal(5, 2, 3), np.array([4, 0, 0, 2], np.int32)
        agrees(segments, x, picks, np.array([1, 1, 1, 4], np.int32))
        both_raise(segments, x, picks, np.array([1, 0, 1, 4], np.int32), match="out of order", shapes=["open"])
        both_raise(segments, x, picks + 1, np.array([1, 1, 1, 4], np.int32), match="is not in", shapes=["open"])

    def test_bincounts(self):
        def count(x):
            rows = [sparse.from_dense(x), tf.RaggedTensor.from_tensor(x, padding=0)]
            weighted = [tf.math.bincount(r, r.with_values(r.values * 2), maxlength=4, axis=-1) for r in rows]
            return weighted, [tf.math.bincount(r, axis=-1, binary_output=flag) for r in rows for flag in (False, True)]

        agrees(count, integers(6, 4, 7))

    def test_sets_and_edit_distance(self):
        def compare(x, y):
            sx, sy = sparse.from_dense(x), sparse.from_dense(y)
            operations = tf.sets.union, tf.sets.intersection, tf.sets.difference
            found = [operation(*pair) for operation in operations for pair in [(x, y), (x, sy), (sx, sy)]]
            distances = [tf.edit_distance(sx, sy, normalize) for normalize in (False, True)]
            return tf.nest.flatten([found, distances, tf.sets.size(sx)], expand_composites=True)

        x, y = integers(4, 4, 6), integers(4, 4, 6, seed=1)
        x[0], y[1] = 0, 0
        agrees(compare, x, y)

    @pytest.mark.parametrize("dtype", [tf.string, tf.variant])
    def test_serialising(self, dtype):
        def round_trips(x):
            one, many = tf.io.serialize_sparse(x, dtype), tf.io.serialize_many_sparse(x, dtype)
            return [raw.DeserializeSparse(serialized_sparse=packed, dtype=tf.float32) for packed in (one, many)]

        agrees(of_sparse(round_trips), holed(4, 3))


@pytest.mark.parametrize("options", [{}, {"minlength": 9, "binary_output": True}, {"maxlength": 3}, {"maxlength": 0}])
def test_sparse_counts(on_host, options):
    def count(x, weights):
        forms = [
            x,
            x[0],
            tf.sparse.from_dense(x),
            tf.sparse.from_dense(x[0]),
            tf.RaggedTensor.from_tensor(x, padding=0),
        ]
        counts = [tf.sparse.bincount(form, axis=-1, **options) for form in forms]
        counts.append(tf.sparse.bincount(x, weights, axis=-1, **options | {"binary_output": False}))
        return [(found.indices, found.values, found.dense_shape) for found in counts]

    x, weights = np.array([[4, 1, 4], [0, 0, 0], [2, 2, 0]]), np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    agrees(count, x, weights, also=[(x[1:2], weights[:1])], shapes=["open"])
