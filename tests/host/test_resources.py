import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import agrees, assert_close, both_raise, normal
from support.sessions import agrees_with_session

import tfkiln

lookup = tf.lookup
WORDS = np.array([b"elm", b"yew", b"oak", b"elm"], object)


def saved(folder, tracked, **signatures):
    """Each signature is a function of one input, and that input's dtype."""
    module = tf.Module()
    module.tracked = tracked
    functions = {
        key: tf.function(lambda x, f=f: {"y": f(x)}, input_signature=[tf.TensorSpec([None], dtype)], autograph=False)
        for key, (f, dtype) in signatures.items()
    }
    tf.saved_model.save(module, folder, functions)
    return tfkiln.load(folder)


@pytest.mark.parametrize("keys", [[905, -17, 1 << 40], [4, 2, 3]], ids=["scattered", "consecutive"])
def test_an_integer_table_reaches_every_target(keys, tmp_path):
    table = lookup.StaticHashTable(lookup.KeyValueTensorInitializer(np.array(keys), normal(3)), -1.0)
    model = saved(tmp_path / "model", table, serving_default=(table.lookup, tf.int64))
    x = np.array([*keys, 0, 5, -(1 << 62), 1 << 62])
    for backend in backends.CHOSEN:
        assert_close(backends.RUNNERS[backend](model, tmp_path)({"x": x})["y"], table.lookup(tf.constant(x)))
    assert "LookupTableFindV2" not in model.compile("xla").host_ops


def test_tables_from_assets(tmp_path):
    source = tmp_path / "vocabulary.txt"
    source.write_bytes(b"oak\t0.5\r\nelm\t-2\r\nfir\t1e3")
    index = lookup.TextFileIndex
    ids = lookup.TextFileInitializer(source, tf.string, 0, tf.int64, index.LINE_NUMBER, value_index_offset=2)
    scores = lookup.TextFileInitializer(source, tf.string, 0, tf.float32, 1, vocab_size=2)
    lines = lookup.TextFileInitializer(source, tf.int64, index.LINE_NUMBER, tf.string, index.WHOLE_LINE)
    tables = [
        lookup.StaticVocabularyTable(ids, 3),
        lookup.StaticHashTable(scores, 0),
        lookup.StaticHashTable(lines, "?"),
    ]

    def describe(x):
        found = tables[0].lookup(x)
        return tf.strings.join([tf.as_string(found), tf.as_string(tables[1].lookup(x)), tables[2].lookup(found - 2)])

    saved(tmp_path / "model", tables, serving_default=(describe, tf.string))
    moved = shutil.move(tmp_path / "model", tmp_path / "moved")
    source.unlink()
    assert_close(tfkiln.load(moved).compile("reference")(x=WORDS)["y"], describe(tf.constant(WORDS)))
    (tmp_path / "moved" / "assets" / source.name).unlink()
    with pytest.raises(tfkiln.Error, match=r"vocabulary\.txt"):
        tfkiln.load(moved).compile("reference")


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64], ids=["int32", "int64"])
def test_the_offset_of_a_column_of_ids(dtype, tmp_path):
    source = tmp_path / "vocabulary.txt"
    source.write_text("oak\t5\nelm\t7\n")
    table = lookup.StaticHashTable(lookup.TextFileInitializer(source, tf.string, 0, dtype, 1, value_index_offset=2), -1)
    model = saved(tmp_path / "model", table, serving_default=(table.lookup, tf.string))
    assert_close(model.compile("reference")(x=WORDS)["y"], table.lookup(tf.constant(WORDS)))


TABLES = {
    "scalars": lambda: lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
    "vectors": lambda: lookup.experimental.MutableHashTable(tf.string, tf.int64, [-1, -2]),
    "dense": lambda: lookup.experimental.DenseHashTable(tf.string, tf.int64, [-1, -2], "", "$", 8),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_mutable_table_is_restored_changed_and_reset(kind, tmp_path):
    table = TABLES[kind]()

    def count(x):
        table.insert(x, table.lookup(x) + 5)
        return table.size()

    def forget(x):
        table.remove(x)
        return table.size()

    count(tf.constant(["oak", "ash", "box"]))
    forget(tf.constant(["box"]))
    steps = {"find": table.lookup, "count": count, "forget": forget}
    run = saved(tmp_path, table, **{key: (step, tf.string) for key, step in steps.items()}).compile("reference")
    at_first = table.lookup(tf.constant(WORDS))
    for key, x in [("find", WORDS), ("count", WORDS), ("forget", WORDS[1:3]), ("count", WORDS[:2]), ("find", WORDS)]:
        assert_close(run.signatures[key](x=x)["y"], steps[key](tf.constant(x)))
    run.reset()
    assert_close(run.signatures["find"](x=WORDS)["y"], at_first)


def test_threads_share_a_table(tmp_path):
    table = lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    table.insert(np.array([-5]), np.array([1]))

    def put(x):
        table.insert(x, x * 2)
        return table.lookup(x)

    run = saved(tmp_path, table, put=(put, tf.int64), find=(table.lookup, tf.int64)).compile("reference")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: run.signatures["put"](x=x), np.arange(2000).reshape(200, 10)))
        assert_close(run.signatures["find"](x=np.arange(2000))["y"], np.arange(2000) * 2)
        resets = [pool.submit(run.reset) for _ in range(50)]
        assert {run.signatures["find"](x=np.array([-5]))["y"][0] for _ in range(200)} == {1}
        assert not any(reset.exception() for reset in resets)


def test_a_static_table_refuses_two_values_for_a_key(on_host):
    def fill(keys, values):
        table = tf.raw_ops.AnonymousHashTable(key_dtype=tf.string, value_dtype=tf.int32)
        tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=values)
        return tf.sort(tf.raw_ops.LookupTableExportV2(table_handle=table, Tkeys=tf.string, Tvalues=tf.int32)[1])

    agrees(fill, WORDS, np.array([1, 2, 3, 1], np.int32))
    both_raise(fill, WORDS, np.array([1, 2, 3, 4], np.int32), match="two values for the key b'elm'")


@pytest.mark.parametrize("kind", ["FIFOQueue", "PaddingFIFOQueue", "PriorityQueue"])
def test_queues(on_host, kind):
    def pass_through(ranks, x):
        dtypes, shapes = [tf.int64, tf.float32], [[], [None if "Padding" in kind else 2]]
        skipped = kind == "PriorityQueue"  # Its first component goes without saying.
        handle = getattr(tf.raw_ops, f"{kind}V2")(component_types=dtypes[skipped:], shapes=shapes[skipped:])
        queue = tf.queue.QueueBase(dtypes, shapes, None, handle)
        queue.enqueue([9, x[0, : 1 if "Padding" in kind else 2]])
        queue.enqueue_many([ranks, x])
        taken = queue.dequeue_many(2), queue.dequeue(), queue.size()
        queue.close()
        return taken, queue.dequeue_up_to(2 if skipped else 5), queue.is_closed()

    agrees(pass_through, np.array([3, 1, 4, 2]), normal(4, 2), shapes=["open"])


def test_a_seeded_shuffling_queue_has_tensorflow_s_order(on_host):
    def drained(x):
        queue = tf.queue.RandomShuffleQueue(9, 1, [tf.float32], [[]], seed=1)
        queue.enqueue_many(x)
        first = queue.dequeue_many(2)
        queue.close()
        return tf.concat([first, queue.dequeue_up_to(9)], 0), queue.size()

    agrees(drained, normal(6), shapes=["open"])


def test_the_first_generation_of_tables_and_queues(on_host, tmp_path):
    with tf.Graph().as_default() as graph:
        words = tf.compat.v1.placeholder(tf.string, [None])
        table = tf.raw_ops.MutableHashTable(key_dtype=tf.string, value_dtype=tf.int32)
        queue = tf.raw_ops.FIFOQueue(component_types=[tf.int32], shapes=[[]])
        found = tf.raw_ops.LookupTableFind(table_handle=table, keys=words, default_value=0)
        counted = tf.raw_ops.LookupTableInsert(table_handle=table, keys=words, values=found + 1)
        with tf.control_dependencies([counted, tf.raw_ops.QueueEnqueueMany(handle=queue, components=[found])]):
            oldest = tf.raw_ops.QueueDequeueMany(handle=queue, n=3, component_types=[tf.int32])[0]
            size = tf.raw_ops.LookupTableSize(table_handle=table)
    agrees_with_session(graph, [oldest, size], [{words: WORDS}, {words: WORDS[:3]}] * 2, tmp_path)


def test_an_empty_queue_raises_and_does_not_wait(tmp_path):
    with tf.Graph().as_default() as graph:
        tf.identity(tf.queue.FIFOQueue(2, [tf.float32], [[]]).dequeue(), "y")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    with pytest.raises(tfkiln.Error, match="Fill it first"):
        tfkiln.load(tmp_path / "graph.pb", outputs=["y:0"]).compile("reference")()


def test_sparse_and_ragged_inputs_and_outputs_go_by_their_parts(tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        ids, rows = v1.sparse_placeholder(tf.float32, [None, 3]), v1.ragged.placeholder(tf.float32, 1, [])
        outputs = {"sparse": rows.to_sparse(), "dense": tf.sparse.to_dense(ids), "ragged": rows * 2}
        v1.saved_model.simple_save(session, str(tmp_path / "model"), {"ids": ids, "rows": rows}, outputs)
    feed = {
        "ids_indices": [[1, 2]],
        "ids_values": [7.0],
        "ids_dense_shape": [2, 3],
        "rows_0": [1.0],
        "rows_1": [0, 0, 1],
    }
    results = tfkiln.load(tmp_path / "model").compile("reference")(feed)
    assert {name: result.tolist() for name, result in results.items()} == {
        "dense": [[0, 0, 0], [0, 0, 7]],
        "ragged_0": [2],
        "ragged_1": [0, 0, 1],
        "sparse_indices": [[1, 0]],
        "sparse_values": [1],
        "sparse_dense_shape": [2, 1],
    }


def test_tables_of_one_name_in_two_containers(on_host):
    def size(x):
        first, second = (
            tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, container=name, shared_name="twin")
            for name in ("a", "b")
        )
        with tf.control_dependencies([tf.raw_ops.LookupTableInsertV2(table_handle=first, keys=x, values=x)]):
            return tf.raw_ops.LookupTableSizeV2(table_handle=second)

    agrees(size, np.arange(3), shapes=["open"])
