"""Batching never changes an answer."""

import asyncio

import numpy as np
import pytest
import tensorflow as tf
from support.graph_files import save
from support.harness import normal

from tfkiln.errors import InvalidError
from tfkiln.serving.config import Batching, Limits, Loading
from tfkiln.serving.scheduling import Scheduler
from tfkiln.serving.servable import load_servable

BATCHING = Batching(max_batch_size=4, batch_timeout_micros=50_000)
TABLE = normal(10, 3)


def served_together(folder, function, feeds):
    """Each request's outputs or error, and the number of rows in each call that the model got."""
    loading = Loading("reference", batching=BATCHING)
    endpoint = load_servable("m", 1, save(folder, function, [None, None], tf.int32), loading).endpoint("")
    call, rows = endpoint.call, []
    endpoint.call = lambda feed: rows.append(len(feed["x"])) or call(feed)

    async def send():
        scheduler = Scheduler(Limits(), BATCHING)
        calls = (scheduler.call(endpoint, {"x": np.int32(x)}) for x in feeds)
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(send()), sorted(rows)


def embed(x):
    return tf.reduce_sum(tf.gather(TABLE, x), 1)


def test_requests_of_one_shape_share_calls(tmp_path):
    feeds = [[[1]], [[2], [3]], [[4, 5]], [[6]], [[7]]]
    results, rows = served_together(tmp_path, embed, feeds)
    assert rows == [1, 1, 4]
    for result, x in zip(results, feeds, strict=True):
        np.testing.assert_array_equal(result["y"], embed(x))


def test_a_bad_request_fails_alone(tmp_path):
    (first, bad, last), _ = served_together(tmp_path, embed, [[[1]], [[99]], [[2]]])
    assert isinstance(bad, InvalidError)
    np.testing.assert_array_equal([first["y"], last["y"]], TABLE[[1, 2], None])


@pytest.mark.parametrize(
    "function",
    [lambda x: x - tf.reduce_max(x), lambda x: x * tf.shape(x)[0], lambda x: tf.cumsum(x), lambda x: x[::-1]],
    ids=["maximum", "size", "running sum", "reversal"],
)
def test_rows_that_affect_each_other_are_not_batched(tmp_path, function):
    feeds = [[[1]], [[5]]]
    results, rows = served_together(tmp_path, function, feeds)
    assert rows == [1, 1]
    assert [result["y"].tolist() for result in results] == [function(tf.constant(x)).numpy().tolist() for x in feeds]
