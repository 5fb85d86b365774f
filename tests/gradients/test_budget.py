"""Memory budgets."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import assert_close, exported, normal

import tfkiln
from tfkiln.backends.table import backend_named

BATCH, WIDTH, DEPTH, STEPS = 64, 32, 12, 400
BOUNDS = {"x_0": BATCH}
LAYER_BYTES = 4 * BATCH * WIDTH


def deep(x):
    for layer in range(DEPTH):
        x = tf.tanh(x @ (normal(WIDTH, WIDTH, seed=layer) / WIDTH**0.5))
    return x


def recurrent(x):
    def step(h, row):
        return tf.tanh(h @ (normal(WIDTH, WIDTH) / WIDTH**0.5) + row @ normal(1, WIDTH))

    return tf.foldl(step, x[..., None], tf.zeros([tf.shape(x)[1], WIDTH]))


def gradient_of(function, shape, folder):
    signature = tf.function(lambda x: {"y": function(x)}, input_signature=[tf.TensorSpec(shape, name="x")])
    tf.saved_model.save(tf.Module(), str(folder), signatures=signature)
    return tfkiln.load(folder).gradient(wrt=["x"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gradient_of(deep, [None, WIDTH], tmp_path_factory.mktemp("deep"))


def lowest(attempt, **options):
    with pytest.raises(tfkiln.Error, match="lowest budget") as refusal:
        attempt(memory_budget=1, **options)
    return int(re.findall(r"\d+", str(refusal.value))[-1])


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_the_lowest_budget_that_is_named_is_met_with_the_same_results(model, backend):
    options, x = {"backend": backend, "bounds": BOUNDS, "threads": 1}, normal(BATCH, WIDTH)
    budget = lowest(model.compile, **options)
    assert budget < 0.7 * backend_named(backend, bounds=BOUNDS, threads=1).footprint(model._core())
    with pytest.raises(tfkiln.Error, match=f"can be met is {budget}"):
        model.compile(memory_budget=budget - 1, **options)
    got, want = (model.compile(memory_budget=each, **options)(x=x)["grad_x"] for each in (budget, None))
    np.testing.assert_array_equal(got, want)


def test_a_static_library_runs_within_its_budget(model, tmp_path):
    options, x = {"path": tmp_path / "deep", "to": "c", "static_memory": True, "bounds": BOUNDS}, normal(BATCH, WIDTH)
    options["cpu"] = "native"
    budget = lowest(model.convert, **options)
    model.convert(memory_budget=budget, **options)
    (manifest,) = (tmp_path / "deep").glob("*.json")
    assert json.loads(manifest.read_text())["workspace_bytes"] == budget
    assert_close(tfkiln.load_library(tmp_path / "deep")(x=x)["grad_x"], model.compile("reference")(x=x)["grad_x"])


def test_tflite_keeps_the_repeated_ops(model, tmp_path):
    path, x = tmp_path / "model.tflite", normal(BATCH, WIDTH)
    model.convert(path, memory_budget=9 * LAYER_BYTES, bounds=BOUNDS)
    assert sum(op.kind == "Tanh" for op in tfkiln.load(path)._module.walk()) > DEPTH
    assert_close(backends.litert_runner(path)({"x": x})["grad_x"], model.compile("reference")(x=x)["grad_x"])


@pytest.mark.parametrize(
    "backend", ["reference", *(pytest.param(name, marks=pytest.mark.slow) for name in ("native", "xla", "tflite"))]
)
def test_a_budget_checkpoints_a_loop(backend, tmp_path):
    model, bounds = gradient_of(recurrent, [None, 4], tmp_path / "saved"), {"x_0": STEPS}
    options = {
        "memory_budget": backend_named(backend, bounds=bounds, threads=1).footprint(model._core()) // 3,
        "bounds": bounds,
    }
    if backend == "tflite":
        model.convert(tmp_path / "model.tflite", **options)
        run = backends.litert_runner(tmp_path / "model.tflite")
    else:
        run = model.compile(backend, threads=1, **options)
    for steps in (STEPS, 21, 20, 1):
        x = normal(steps, 4)
        assert_close(run({"x": x})["grad_x"], model.compile("reference")(x=x)["grad_x"])


def test_a_random_draw_is_never_repeated():
    def noisy(x):
        return tf.reduce_sum(tf.exp(deep(x * 0) + x * tf.random.uniform(tf.shape(x))))

    x = np.ones((BATCH, WIDTH), np.float32)
    with exported(noisy, (x,), "static") as (_, load, _):
        model = load().gradient(wrt=["x0:0"])
    results = model.compile("reference", memory_budget=lowest(model.compile, backend="reference"))({"x0:0": x})
    draws = results["grad_x0:0"].astype(np.float64)
    for _ in range(8):  # Newton's method, on slope = draw * exp(draw).
        draws -= (draws * np.exp(draws) - results["grad_x0:0"]) / ((1 + draws) * np.exp(draws))
    assert_close(results["y0:0"], np.exp(draws).sum().astype(np.float32))


@pytest.mark.parametrize(("bounds", "message"), [({}, "--bound x_0=N"), ({"x_O": 8}, "Did you mean 'x_0'")])
def test_an_open_size_needs_a_bound(model, bounds, message):
    with pytest.raises(tfkiln.Error, match=message):
        model.compile("reference", memory_budget=1 << 20, bounds=bounds)
