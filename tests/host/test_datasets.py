import gzip

import numpy as np
import pytest
import tensorflow as tf
from support.graphs import tf1_graph
from support.harness import agrees, both_raise, exported, feed_of, normal
from support.serving import serves_alike
from support.sessions import agrees_with_session

import tfkiln

Dataset = tf.data.Dataset
X = np.array([3, 1, 4, 1, 5, 0, 2], np.int64)

PIPELINES = {
    "map and filter": lambda d, x: d.map(lambda v: v + x[0], tf.data.AUTOTUNE).filter(lambda v: v > 4).prefetch(2),
    "flat_map": lambda d, _: d.flat_map(Dataset.range),
    "interleave": lambda d, _: d.interleave(lambda v: Dataset.range(v * 10, v * 11), 3, 2),
    "parallel interleave": lambda d, _: d.interleave(lambda v: Dataset.range(v * 10, v * 11), 2, 1, 2),
    "zip": lambda d, _: Dataset.zip(d.repeat(), d.enumerate().repeat(2)).map(lambda a, b: a * b[0] + b[1]),
    "take and skip": lambda d, _: d.repeat().skip(2).take(9).concatenate(d.skip(-1)).concatenate(d.shard(3, 1)),
    "batch": lambda d, _: d.batch(3).concatenate(d.batch(2, drop_remainder=True).map(lambda v: v[::-1])).unbatch(),
    "whole batches": lambda d, _: d.batch(2, drop_remainder=True).unbatch(),
    "endless batches": lambda d, _: d.batch(3).repeat().unbatch().take(9),
    "padded batch": lambda d, _: d.map(tf.range).padded_batch(3, padding_values=np.int64(-1)),
    "ragged batch": lambda d, _: d.map(tf.range).ragged_batch(3).map(lambda r: r.to_tensor(9)),
    "sparse batch": lambda d, _: d.map(lambda v: tf.sparse.from_dense([v, 1])).batch(4).map(tf.sparse.to_dense),
    "strings": lambda d, _: d.map(tf.as_string).batch(2).map(lambda s: tf.strings.to_number(tf.strings.reduce_join(s))),
    "window": lambda d, _: d.window(3, 2, 2).concatenate(d.window(2, 3, 1, True)).flat_map(lambda w: w.batch(9)),
    "scan": lambda d, x: d.scan(x[0], lambda total, v: (total + v, total)).take_while(lambda v: v < 15),
    "unique and cache": lambda d, _: d.unique().cache().repeat(2),
    "shuffle": lambda d, _: d.shuffle(4, seed=7).repeat(2).concatenate(d.shuffle(9, 3, False).repeat(2)),
    "map and batch": lambda d, _: d.apply(tf.data.experimental.map_and_batch(lambda v: v * v, 3)),
    "parallel batch": lambda d, _: d.batch(2, True, 2).concatenate(Dataset.range(0).batch(2, True)),
    "buckets": lambda d, _: d.map(tf.range).bucket_by_sequence_length(tf.size, [2, 4], [2, 1, 2]),
    "choices": lambda d, _: Dataset.choose_from_datasets(
        [d, Dataset.range(2)], d.map(lambda v: v % 2).repeat(3), False
    ),
    "samples": lambda d, _: Dataset.sample_from_datasets([d, Dataset.range(10, 14)], [0.7, 0.3], seed=3),
    "random": lambda *_: Dataset.random(4).take(3).concatenate(Dataset.random(4, True).take(2).repeat(2)),
    "declared size": lambda d, _: d.filter(lambda v: v < 4).take(1).apply(tf.data.experimental.assert_cardinality(1)),
    "listed": lambda _, x: tf.data.experimental.from_list([x[0], x[1] + 5]).with_options(tf.data.Options()),
    "single": lambda _, x: Dataset.from_tensors(Dataset.from_tensors(x).get_single_element()),
}


def flattened(dataset):
    def append(seen, element):
        return tf.concat([seen, tf.cast(tf.reshape(element, [-1]), tf.int64), [-99]], 0)

    return dataset.reduce(tf.zeros([0], tf.int64), append)


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(on_host, name):
    def drain(x):
        dataset = PIPELINES[name](Dataset.from_tensor_slices(x), x)
        return flattened(dataset), dataset.cardinality()

    agrees(drain, X, also=[(X[:2],)], shapes=["open"])


def test_functions_run_on_the_chosen_back_end(in_process):
    weights = normal(3, 3)

    def total(x):
        rows = Dataset.from_tensor_slices(x).batch(2).map(lambda batch: tf.tanh(batch @ weights))
        return rows.reduce(0.0, lambda so_far, batch: so_far + tf.reduce_sum(batch))

    agrees(total, normal(5, 3), shapes=["open"])


def test_iterators(on_host):
    def step(x):
        iterator = iter(Dataset.from_tensor_slices(x))
        first, optionals = iterator.get_next(), [iterator.get_next_as_optional() for _ in range(2)]
        return first, optionals[0].get_value(), optionals[1].has_value()

    agrees(step, X, also=[(X[:2],)], shapes=["open"])
    both_raise(step, X[:0], match="reached the end", shapes=["open"])


def test_a_one_shot_iterator_goes_on_from_call_to_call(on_host, tmp_path):
    with tf1_graph() as graph:
        batches = Dataset.from_tensor_slices(X).map(lambda v: v + 1).batch(3)
        y = tf.compat.v1.data.make_one_shot_iterator(batches).get_next()
    agrees_with_session(graph, [y], [{}] * 3, tmp_path)


def test_a_loop_over_a_dataset_fills_a_list_and_trains_a_variable(in_process, tmp_path):
    module = tf.Module()
    module.weights = tf.Variable(normal(3))

    @tf.function(input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec([])])
    def train(x, enough):
        losses = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        for batch in Dataset.from_tensor_slices(x).batch(2):
            errors = tf.linalg.matvec(batch, module.weights) - 1
            module.weights.assign_sub(0.1 * tf.linalg.matvec(batch, errors, transpose_a=True))
            losses = losses.write(losses.size(), tf.norm(errors))
            if tf.norm(errors) < enough:
                break
        return {"losses": losses.stack(), "weights": module.weights + 0}

    tf.saved_model.save(module, tmp_path, train)
    serves_alike(tmp_path, *({"x": normal(7, 3), "enough": np.float32(enough)} for enough in (0, 99, 1)))
    assert len(tfkiln.load(tmp_path).compile("reference").variables) == 1


def test_generator(on_host):
    def generate(x):
        iterator = iter(Dataset.from_tensor_slices(x))
        source = tf.data.Dataset.range(1).flat_map(
            lambda _: _GeneratorDataset(
                np.int64(10), lambda n: n * 2, lambda n: n + iterator.get_next(), lambda n: n, spec
            )
        )
        return flattened(source)

    from tensorflow.python.data.ops.from_generator_op import _GeneratorDataset

    spec = tf.TensorSpec([], tf.int64)
    agrees(generate, X, shapes=["open"])


def test_python_is_never_run():
    with (
        exported(lambda x: tf.numpy_function(np.sort, [x], tf.int64), [X], "open") as (_, model, _),
        pytest.raises(tfkiln.Error, match="PyFunc calls Python code"),
    ):
        model().compile("reference")


def test_a_captured_variable_is_shared_with_the_signature(tmp_path):
    module = tf.Module()
    module.count = tf.Variable(np.int64(1))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def serve(x):
        module.count.assign_add(1)
        return {"y": flattened(Dataset.from_tensor_slices(x).map(lambda v: v * module.count))}

    tf.saved_model.save(module, tmp_path, serve)
    run = tfkiln.load(tmp_path).compile("reference")
    wanted = [serve(X)["y"].numpy().tolist() for _ in range(2)]
    assert [run(x=X)["y"].tolist() for _ in range(2)] == wanted
    run.reset()
    assert run(x=X)["y"].tolist() == wanted[0]


def write_records(path):
    with tf.io.TFRecordWriter(str(path), "ZLIB") as writer:
        for record in (b"oak", b"", b"e\0lm"):
            writer.write(record)


READERS = {
    "lines": (lambda path: path.write_bytes(b"oak\r\n\nelm"), tf.data.TextLineDataset),
    "gzip": (lambda path: path.write_bytes(gzip.compress(b"a\nb\n")), lambda n: tf.data.TextLineDataset(n, "GZIP")),
    "records": (write_records, lambda name: tf.data.TFRecordDataset(name, "ZLIB")),
    "fixed": (lambda path: path.write_bytes(b"#aabb.."), lambda name: tf.data.FixedLengthRecordDataset(name, 2, 1, 2)),
    "whole": (lambda path: path.write_bytes(b"fir\n"), lambda name: Dataset.from_tensors(tf.io.read_file(name))),
}


@pytest.mark.parametrize("kind", READERS)
def test_files_are_read_only_where_allowed(kind, tmp_path):
    (write, read), allowed = READERS[kind], tmp_path / "allowed"
    allowed.mkdir()
    for path in (allowed / "data", tmp_path / "other"):
        write(path)
    (allowed / "link").symlink_to(tmp_path / "other")

    def named(path):
        return np.array(bytes(path), object)

    name = named(allowed / "data")
    with exported(lambda x: read(x).batch(9).get_single_element(), [name], "open") as (concrete, model, _):
        run = model().compile("reference", allow_read=[allowed])
        assert run(feed_of([name]))["y0:0"].tolist() == concrete(tf.constant(name))[0].numpy().tolist()
        with pytest.raises(tfkiln.Error, match="--allow-read"):
            model().compile("reference")(feed_of([name]))
    for outside in (tmp_path / "other", allowed / ".." / "other", allowed / "link"):
        with pytest.raises(tfkiln.Error, match="not among its assets"):
            run(feed_of([named(outside)]))
    with pytest.raises(tfkiln.Error, match="cannot read"):
        run(feed_of([named(allowed / "missing")]))


def test_skipping_all_of_a_dataset_of_unknown_size(on_host):
    def size(x):
        return tf.data.Dataset.from_tensor_slices(x).filter(lambda v: v > 0).skip(-1).cardinality()

    agrees(size, np.arange(3))
