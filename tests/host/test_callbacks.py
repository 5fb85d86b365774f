"""Outside compilation: loops and branches stay compiled around their host ops."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support.harness import assert_close, exported, feed_of, normal

import tfkiln

pytestmark = pytest.mark.parametrize("backend", ["native", "xla"])


def control_flow_on_host(run):
    return [kind for kind in run.host_ops if kind.endswith(("While", "If"))]


def through_host(text):
    """The same strings, from an op that has no native kernel."""
    return tf.io.decode_compressed(text)


def sums_of_lines(lines):
    def total(line):
        words = tf.raw_ops.StringSplitV2(input=through_host(line)[None], sep=" ").values
        numbers = tf.strings.to_number(words)
        longest = tf.gather(words, tf.argmax(numbers))
        return tf.reduce_sum(tf.tanh(numbers)) + tf.cast(tf.strings.length(longest), tf.float32)

    return tf.map_fn(total, lines, fn_output_signature=tf.float32)


def test_a_loop_calls_back_from_several_threads(backend):
    batches = [np.array(lines, object) for lines in ([b"1 2.5 -3", b"0.25"], [], [b"7 1e1"] * 40)]
    with exported(sums_of_lines, batches[:1], "open") as (concrete, model, _):
        run = model().compile(backend)
    assert "StringSplitV2" in run.host_ops
    assert not control_flow_on_host(run)
    assert backend == "xla" or "Tanh" not in run.host_ops
    with pytest.raises(tfkiln.Error, match="b'x' is not a number"):
        run(feed_of([np.array([b"1", b"2 x"], object)]))
    with ThreadPoolExecutor(3) as pool:
        for batch, results in zip(batches * 5, pool.map(lambda x: run(feed_of([x])), batches * 5), strict=True):
            assert_close(results["y0:0"], concrete(tf.constant(batch, tf.string))[0])


def hashed(x):
    return tf.cast(tf.strings.to_hash_bucket_fast(through_host(tf.as_string(tf.cast(x * 4, tf.int64))), 7), tf.float32)


def nested(x, count):
    def inner(j, y):
        return j + 1, tf.cond(j % 2 == 0, lambda: hashed(tf.transpose(y)), lambda: y - 1)

    def outer(i, y):
        label = tf.as_string(i)
        y = tf.while_loop(lambda j, _: j < tf.strings.length(label) + 1, inner, (0, y @ tf.ones_like(y)))[1]
        return i + 1, y + tf.strings.to_number(label)

    y = tf.while_loop(lambda i, _: i < count, outer, (0, x))[1]
    return tf.cond(count > 2, lambda: hashed(y) @ y, lambda: y)


def test_host_ops_in_conditions_inner_loops_and_branches(backend):
    x = np.round(normal(3, 3) * 3)
    with exported(nested, [x, np.int32(0)], "static") as (concrete, model, _):
        run = model().compile(backend)
    assert not control_flow_on_host(run)
    for count in np.int32([0, 2, 12]):
        assert_close(run(feed_of([x, count]))["y0:0"], concrete(x, count)[0])


class Tally(tf.Module):
    """Counts the iterations of its loops in a table, so one that is repeated or skipped shows."""

    def __init__(self):
        self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)] * 2, autograph=False)
    def count(self, iterations, limit):
        def step(i, seen):
            with tf.control_dependencies([tf.debugging.Assert(i < limit, ["over the limit", i])]):
                total = self.table.lookup(tf.as_string(tf.minimum(i, 0))) + 1
            self.table.insert("0", total)
            return i + 1, seen.write(i, total)

        empty = tf.TensorArray(tf.int64, 0, dynamic_size=True, element_shape=[])
        seen = tf.while_loop(lambda i, _: i * i < iterations * iterations, step, (0, empty))[1]
        return {"seen": seen.stack(), "total": self.table.lookup(tf.constant("0"))}


def test_each_write_happens_once_though_a_list_grows_or_a_check_fails(backend, tmp_path):
    tally = Tally()
    tf.saved_model.save(tally, tmp_path, tally.count)
    run = tfkiln.load(tmp_path).compile(backend)
    assert not control_flow_on_host(run)
    np.testing.assert_array_equal(run(iterations=300, limit=1000)["seen"], np.arange(300) + 1)
    with pytest.raises(tfkiln.Error, match="over the limit"):
        run(iterations=300, limit=7)
    assert run(iterations=1, limit=1)["total"] == 308


class Ledger(tf.Module):
    """One loop sums a table's entries, and the next sets them while its list grows."""

    def __init__(self):
        self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)], autograph=False)
    def audit(self, iterations):
        def read(i, total):
            return i + 1, total + tf.reshape(self.table.lookup(tf.as_string(i)), [])

        def write(i, seen):
            self.table.insert(tf.as_string(i), tf.constant(1, tf.int64))
            return i + 1, seen.write(i, i)

        before = tf.while_loop(lambda i, _: i < iterations, read, (0, tf.constant(0, tf.int64)))[1]
        empty = tf.TensorArray(tf.int32, 0, dynamic_size=True, element_shape=[])
        seen = tf.while_loop(lambda i, _: i * i < iterations * iterations, write, (0, empty))[1]
        return {"before": before, "seen": seen.stack()}


def test_a_loop_does_not_read_what_a_later_one_writes_though_a_list_grows(backend, tmp_path):
    ledger = Ledger()
    tf.saved_model.save(ledger, tmp_path, ledger.audit)
    run = tfkiln.load(tmp_path).compile(backend)
    assert [run(iterations=300)["before"] for _ in range(2)] == [0, 300]
