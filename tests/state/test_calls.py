"""State as a caller sees it: shared by signatures, safe under threads and failures, saved and restored."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.paths import CORPORA

import tfkiln

COUNTER = CORPORA / "cases/wild/serving_counter/model"
ROWS = [tf.TensorSpec([None], tf.int32)]


class Tally(tf.Module):
    def __init__(self):
        self.counts, self.calls, self.weight = tf.Variable([0, 0, 0]), tf.Variable(0), tf.Variable(10)

    @tf.function(input_signature=ROWS)
    def add(self, rows):
        self.calls.assign_add(1)
        for row in rows:
            self.counts.scatter_add(tf.IndexedSlices([1], [row]))
        return {"calls": self.calls.read_value()}

    @tf.function(input_signature=ROWS)
    def look_up(self, rows):
        return {"counts": tf.gather(self.counts, rows) * self.weight}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, tally = tmp_path_factory.mktemp("tally"), Tally()
    tf.saved_model.save(tally, folder, {"add": tally.add, "look_up": tally.look_up})
    return folder


@pytest.fixture(params=["reference", "xla", "native"])
def backend(request):
    if request.param not in backends.CHOSEN:
        pytest.skip("this back end was not chosen")
    return request.param


def counts(run):
    return run.signatures["look_up"](rows=[0, 1, 2])["counts"].tolist()


def test_signatures_share_variables_and_compiled_objects_do_not(saved, backend):
    model = tfkiln.load(saved)
    run, other = model.compile(backend), model.compile(backend)
    run.signatures["add"](rows=[2, 0, 2])
    assert (counts(run), counts(other)) == ([10, 0, 20], [0, 0, 0])
    run.reset()
    assert counts(run) == [0, 0, 0]


def test_only_what_a_kept_signature_writes_is_mutable(saved):
    assert len(tfkiln.load(saved).compile("reference").variables) == 2
    assert len(tfkiln.load(saved, signature="look_up").compile("reference").variables) == 0


def test_a_call_that_fails_changes_nothing(saved, backend):
    run = tfkiln.load(saved).compile(backend)
    run.signatures["add"](rows=[1])
    with pytest.raises(tfkiln.Error, match="index"):
        run.signatures["add"](rows=[0, 1, 3])
    assert counts(run) == [0, 10, 0]
    assert run.signatures["add"](rows=[1])["calls"] == 2


def test_threads_lose_no_update(saved, backend):
    run = tfkiln.load(saved).compile(backend)
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda _: int(run.signatures["add"](rows=[0, 2, 2])["calls"]), range(200)))
    assert sorted(numbers) == list(range(1, 201))
    assert counts(run) == [2000, 0, 4000]


def test_checkpoints_go_to_tensorflow_and_back(saved, tmp_path):
    run = tfkiln.load(saved).compile("reference")
    run.signatures["add"](rows=[1, 1])
    run.save(tmp_path / "ours")
    tally = Tally()
    tf.train.Checkpoint(tally).read(str(tmp_path / "ours")).expect_partial()
    assert tally.counts.numpy().tolist() == [0, 2, 0]
    tally.add([0])
    run.restore(tf.train.Checkpoint(tally).write(str(tmp_path / "theirs")))
    assert counts(run) == [10, 20, 0]


@pytest.mark.skipif(not COUNTER.exists(), reason="the published models are not here")
def test_tensorflow_servings_counter(backend):
    run = tfkiln.load(COUNTER).compile(backend)
    calls = [
        ("get_counter", {}, 0),
        ("incr_counter", {}, 1),
        ("incr_counter_by", {"delta": np.float32(3)}, 4),
        ("get_counter", {}, 4),
        ("reset_counter", {}, 0),
        ("incr_counter", {}, 1),
    ]
    assert [run.signatures[key](feed)["output"] for key, feed, _ in calls] == [want for *_, want in calls]
