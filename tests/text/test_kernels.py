"""Each native text kernel gives what TensorFlow's does, bit for bit, and fails on just the inputs that it fails on."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.harness import exported, feed_of
from support.text_subjects import SUBJECTS

import tfkiln

RUNS = [pytest.param(40, id="quick"), pytest.param(1500, id="long", marks=pytest.mark.slow)]


def drawn(count):
    """Shrinking a failure can take minutes of TensorFlow's time, so it is left out."""
    quiet = list(HealthCheck)
    return settings(
        max_examples=count, deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=quiet
    )


def compiled(function, threads=None):
    with exported(function, [np.array([b""], object)], "open") as (concrete, model, _):
        run = model().compile("native", threads=threads)
    assert not run.host_ops
    return concrete, run


def assert_same_outcome(concrete, run, strings):
    x = np.array(strings, object)
    try:
        expected = concrete(tf.constant(x, tf.string))
    except (tf.errors.OpError, UnicodeDecodeError) as error:  # Its message may hold the malformed bytes.
        with pytest.raises(tfkiln.Error):
            run(feed_of([x]))
            pytest.fail(f"TensorFlow says: {str(error)[-300:]}")
        return
    results = run(feed_of([x]))
    for index, want in enumerate(expected):
        want = np.asarray(want.numpy(), object if want.dtype == tf.string else None)
        np.testing.assert_array_equal(results[f"y{index}:0"], want, f"result {index}", strict=True)


@pytest.mark.parametrize("count", RUNS)
@pytest.mark.parametrize("name", SUBJECTS)
def test_against_tensorflow(name, count):
    subject = SUBJECTS[name]
    concrete, run = compiled(subject.function)

    @drawn(count)
    @given(st.lists(subject.strings, min_size=subject.counts[0], max_size=subject.counts[1]))
    def check(strings):
        assert_same_outcome(concrete, run, strings)

    check()
