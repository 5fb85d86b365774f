"""`verify` finds wrong exports however their outputs are scaled, and passes right ones."""

import numpy as np
import pytest
import tensorflow as tf
from support.harness import normal

import tfkiln
from tfkiln.reports.verification import as_text, verify

OURS, THEIRS = normal(64, 4), normal(64, 4, seed=1)
ROWS = tf.TensorSpec([None, 64])


@pytest.fixture
def model(tmp_path):
    def saved(function, spec=ROWS, name="model"):
        named = tf.TensorSpec(spec.shape, spec.dtype, "x")
        serve = tf.function(lambda x: {"y": function(x)}, input_signature=[named], autograph=False)
        tf.saved_model.save(tf.Module(), str(tmp_path / name), signatures=serve)
        return tfkiln.load(tmp_path / name)

    return saved


@pytest.fixture
def report(tmp_path):
    def of(model, exported=None, feed=None, tolerance=2e-4, expect=None, **options):
        (exported or model).convert(tmp_path / "model.tflite", **options)
        return verify(model, tmp_path / "model.tflite", feed or {}, tolerance, 0, expect)

    return of


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param(lambda x, w: x @ w + [0, 0, 0, -1e9], id="a masked column"),
        pytest.param(lambda x, w: tf.where(x[:, :4] > -1, -1e9, x @ w), id="most values masked"),
        pytest.param(lambda x, w: tf.concat([x @ w, 1e7 * x[:, :1]], 1), id="a huge column"),
        pytest.param(lambda x, w: x @ w * 1e-9, id="tiny outputs"),
        pytest.param(lambda x, w: tf.math.log(x) @ w, id="NaN for negative inputs"),
        pytest.param(lambda x, w: tf.cond(tf.reduce_min(x) > 0, lambda: x @ w, lambda: x[:, :4]), id="a rare branch"),
    ],
)
def test_other_weights_are_found(model, report, layer):
    ours = model(lambda x: layer(x, OURS))
    assert report(ours)["agrees"]
    assert not report(ours, model(lambda x: layer(x, THEIRS), name="other"))["agrees"]


@pytest.mark.parametrize(
    ("lookup", "spec"),
    [
        pytest.param(tf.gather, tf.TensorSpec([None, None], tf.int32), id="open"),
        pytest.param(lambda t, x: tf.gather(t, tf.cast(x, tf.int32) + 7), tf.TensorSpec([1, 1]), id="a float a call"),
        pytest.param(
            lambda t, x: tf.gather(OURS, x[:, 0]) + tf.gather(t, x[:, 1]), tf.TensorSpec([None, 2], tf.int64), id="two"
        ),
    ],
)
def test_one_other_row_of_a_table_is_found(model, report, lookup, spec):
    table = normal(5000, 4)
    ours, other = model(lambda x: lookup(table, x), spec), table * (np.arange(5000) != 4321)[:, None]
    faithful = report(ours)
    assert faithful["agrees"]
    assert [gap.split(" of ")[1] for gap in faithful["gaps"]] == ([] if spec.shape[0] is None else ["the 5000 rows"])
    assert not report(ours, model(lambda x: lookup(other, x), spec, "other"))["agrees"]


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 2e-4), ("fp16", 2e-3), ("int8", 0.1)])
def test_values_near_zero_raise_no_alarm(model, report, quantize, tolerance):
    def network(x):
        hidden = tf.nn.gelu(x @ normal(64, 64) / 4) @ normal(64, 300) / 16
        return tf.concat([tf.nn.relu(hidden), tf.nn.log_softmax(hidden * 2), tf.nn.softmax(hidden)], 1)

    feed = {"x": normal(64, 64)}
    options = {"quantize": quantize, "calibration": [feed] if quantize == "int8" else []}
    assert report(model(network), feed=feed, tolerance=tolerance, **options)["agrees"]


def test_it_says_when_nothing_could_be_compared(model, report):
    for function, why in [(lambda x: x * np.nan, "only NaN"), (lambda x: x + tf.random.normal([64]), "is random")]:
        found = report(model(function, name=why))
        assert not found["agrees"]
        assert why in as_text(found)
        assert "nothing could be compared" in as_text(found)


def test_recorded_outputs(model, report, tmp_path):
    ours, x, file = model(lambda x: x @ OURS), normal(2, 64), tmp_path / "recorded.npz"
    np.savez(file, x=x, y=x.astype(np.float64) @ OURS)
    assert "agrees with the model and the recording" in as_text(report(ours, expect=file))
    np.savez(file, x @ THEIRS)
    assert "differs from the recording" in as_text(report(ours, feed={"x": x}, expect=file))
    with pytest.raises(tfkiln.Error, match="Give --feed"):
        report(ours, expect=file)
    np.savez(file, x=x, z=x)
    with pytest.raises(tfkiln.Error, match="'z', which is no output"):
        report(ours, expect=file)


def test_a_layer_that_clips_is_named(model, report):
    ours = model(lambda x: tf.matmul(tf.nn.relu(tf.matmul(x, np.ones((64, 64), np.float32), name="sums")), OURS))
    balanced = {"x": normal(32, 64)}
    options = {"quantize": "int8", "calibration": [balanced], "tolerance": 0.1}
    assert not report(ours, feed=balanced, **options)["clipped"]
    skewed = report(ours, feed={"x": np.ones((1, 64), np.float32)}, **options)
    assert "sums" in skewed["clipped"][0]["layer"]
    assert "times its range" in as_text(skewed)
