"""Each native text kernel gives what TensorFlow's does, bit for bit, and fails on just the inputs that it fails on."""

from itertools import product

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.harness import exported, feed_of
from support.serving import example
from support.text_subjects import SUBJECTS

import tfkiln

LONG = [pytest.mark.slow, pytest.mark.very_slow]
RUNS = [pytest.param(40, id="quick"), pytest.param(1500, id="long", marks=LONG)]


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


def test_threads_give_the_same_results_and_the_first_error():
    concrete, run = compiled(SUBJECTS["examples"].function, threads=3)
    records = [example(pair=[1.0, float(i)], name=[f"n{i}"], ids=list(range(i % 4))) for i in range(3000)]
    assert_same_outcome(concrete, run, records)
    records[1700] = records[2900] = b"\xff" * 5
    with pytest.raises(tfkiln.Error, match=r"record 1700 is not a serialised tf.train.Example: '\\xff\\xff"):
        run(feed_of([np.array(records, object)]))


def test_a_pattern_that_makes_other_engines_backtrack_or_rescan():
    """A million bytes would take hours if either match or search were worse than linear."""
    _, run = compiled(lambda x: [tf.strings.regex_replace(x, "a*b|a", "-"), tf.strings.regex_full_match(x, "(a|aa)+b")])
    results = run(feed_of([np.array([b"a" * 1_000_000], object)]))
    assert results["y0:0"].tolist() == [b"-" * 1_000_000]
    assert results["y1:0"].tolist() == [False]


ATOMS = st.sampled_from(
    [*"ab.^$é", "[^a]", r"\b", r"\B", r"\w", r"\S", r"\pL", "[]a-b]", r"\Qa.\E", r"\x61", "(?i)", "a{"]
)
PATTERNS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.builds(str.format, st.sampled_from(["{}{}", "{}{}", "{}|{}", "({}|{})", "(?P<n>{}){}"]), inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "*?", "+?", "??", "{2}", "{0,2}", "{1,}?"])),
        st.builds("(?{}:{})".format, st.sampled_from(["i", "m", "s", "U", "m-s"]), inner),
    ),
    max_leaves=6,
)


@pytest.mark.parametrize("count", [pytest.param(30, id="quick"), pytest.param(200, id="long", marks=LONG)])
def test_random_patterns(count):
    """They all go into one model. The few that have no automaton run on the host, and must agree too."""
    patterns = []
    drawn(count)(
        given(PATTERNS.filter(lambda pattern: pattern.count("<n>") < 2))(lambda pattern: patterns.append(pattern))
    )()

    def apply(x):
        replaced = [tf.strings.regex_replace(x, f"({pattern})()", r"<\1\2>") for pattern in patterns]
        return [*replaced, *(tf.strings.regex_full_match(x, pattern) for pattern in patterns)]

    with exported(apply, [np.array([b""], object)], "open") as (concrete, model, _):
        run = model().compile("native")
    letters = [b"a", b"b", b"A", b" ", b"\n", "é".encode(), b"\xff", b"."]
    assert_same_outcome(concrete, run, [b"".join(word) for size in range(4) for word in product(letters, repeat=size)])
