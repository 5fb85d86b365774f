"""StableHLO inside SavedModels, in tfkiln's own files, and in files that are damaged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from support.graph_files import save
from support.harness import assert_close, normal
from support.paths import ROOT
from support.serving import serves_alike

import tfkiln

X = normal(3, 4)


def test_a_jax2tf_export_runs_and_has_gradients_and_frozen_weights(tmp_path):
    def apply(weights, statistics, x):
        return jnp.tanh(x @ weights - statistics), statistics

    def serve(x):
        y, unchanged = converted(weights, statistics, x)
        statistics.assign(unchanged)
        return y

    converted = jax2tf.convert(
        apply, polymorphic_shapes=[None, None, "b, 4"], native_serialization_platforms=["tpu", "cpu"]
    )
    weights, statistics = tf.Variable(normal(4, 2)), tf.Variable(normal(2))
    save(tmp_path, serve, [None, 4], kept=[weights, statistics])
    serves_alike(tmp_path, {"x": X}, {"x": X[:1]})
    model = tfkiln.load(tmp_path)
    assert not model.compile("reference").variables
    wanted = jax.grad(lambda x: apply(weights.numpy(), statistics.numpy(), x)[0].sum())(X)
    assert_close(model.gradient(wrt=["x"]).compile("reference")(X)["grad_x"], np.asarray(wanted))


@pytest.mark.parametrize("bytecode", [False, True])
def test_an_export_is_read_back_with_its_state_and_its_checks(tmp_path, bytecode):
    def serve(x):
        rows = tf.gather(tf.sort(X), x)
        return rows + total.assign_add(tf.reduce_sum(tf.math.cumsum(rows), 0))

    total = tf.Variable(normal(4))
    model = tfkiln.load(save(tmp_path / "model", serve, [None], tf.int32, [total]))
    model.convert(tmp_path / "model.stablehlo", bytecode=bytecode)
    original, copy = model.compile("reference"), tfkiln.load(tmp_path / "model.stablehlo").compile("reference")
    for x in ([2, 0, 1], [1]):
        assert_close(copy(x)["y"], original(x)["y"])
    with pytest.raises(tfkiln.Error, match="index"):
        copy([3])


def test_a_list_that_was_padded_to_its_bound_is_read_back_at_its_length(tmp_path):
    def halvings(x):
        def step(count, x, seen):
            return count + 1, x / 2, seen.write(count, x)

        empty = tf.TensorArray(tf.float32, 0, dynamic_size=True)
        return tf.while_loop(lambda count, x, seen: x > 1, step, [0, x, empty])[2].stack()

    tfkiln.load(save(tmp_path / "model", halvings, [])).convert(tmp_path / "model.stablehlo", bounds={"steps": 4})
    run = tfkiln.load(tmp_path / "model.stablehlo").compile("reference")
    assert run(8.0)["y"].tolist() == [8, 4, 2]
    with pytest.raises(tfkiln.Error, match="outgrew"):
        run(64.0)


def test_the_demo_is_read_back(tmp_path):
    model, wave = tfkiln.load(ROOT / "examples/waves/model"), normal(2, 9, 1)
    model.convert(tmp_path / "waves.stablehlo")
    copy = tfkiln.load(tmp_path / "waves.stablehlo")
    assert sorted(copy.signatures) == sorted(model.signatures)
    assert_close(*(each.compile("reference")(wave)["probabilities"] for each in (copy, model)))


def function(name, *body):
    return f"func.func @{name}(%x: tensor<2xf32>) -> tensor<2xf32> {{ {' '.join(body)} return %y : tensor<2xf32> }}"


def call(name, result="%y", operand="%x"):
    return f"{result} = func.call @{name}({operand}) : (tensor<2xf32>) -> tensor<2xf32>"


def test_a_sort_by_any_comparator(tmp_path):
    sort = """%y = "stablehlo.sort"(%x) ({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        %gap = stablehlo.subtract %a, %b : tensor<f32>  %zero = stablehlo.constant dense<0.0> : tensor<f32>
        %first = stablehlo.compare GT, %gap, %zero : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %first : tensor<i1> }) : (tensor<2xf32>) -> tensor<2xf32>"""
    (tmp_path / "model.stablehlo").write_text(function("main", sort))
    assert tfkiln.load(tmp_path / "model.stablehlo").compile("reference")([1, 2])["output_0"].tolist() == [2, 1]


DOUBLING = [function(f"f{n}", call(f"f{n + 1}", "%t"), call(f"f{n + 1}", operand="%t")) for n in range(40)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ML\xefR\x01\x02junk", "damaged or cut short"),
        ("module {" * 100_000, "damaged or cut short"),
        (function("main", call("main")), "calls itself"),
        (" ".join([*DOUBLING, function("f40", "%y = stablehlo.abs %x : tensor<2xf32>")]), "more than 1000000 ops"),
        (function("main", "%y = stablehlo.custom_call @mine(%x) : (tensor<2xf32>) -> tensor<2xf32>"), "op mine is not"),
    ],
    ids=["junk", "deep", "recursive", "exponential", "custom call"],
)
def test_a_bad_module_gets_one_message(tmp_path, text, message):
    (tmp_path / "model.stablehlo").write_bytes(text.encode("latin-1"))
    with pytest.raises(tfkiln.Error, match=message):
        tfkiln.load(tmp_path / "model.stablehlo").compile("reference")([1, 2])
