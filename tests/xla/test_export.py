"""Exported StableHLO passes jaxlib's verifier, and TensorFlow's XlaCallModule gets the right answers from it."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from call_module import call_module
from support.core_programs import assert_same, executable, traced
from support.core_semantics import CASES, normal

import tfkiln
from tfkiln.backends.xla.export import write_stablehlo
from tfkiln.ir import Module, Signature
from tfkiln.reports.verification import verify


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model.stablehlo"


def saved(folder, root=None, **signatures):
    tf.saved_model.save(root or tf.Module(), str(folder / "saved"), signatures)
    return folder / "saved"


def serving(function, **specs):
    return tf.function(function).get_concrete_function(**specs)


# TensorFlow has XLA compile minima and maxima that lose NaNs.
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"nan_and_signed_zeros"}))
def test_open_dimensions(name, out):
    program, arrays, also = CASES[name]
    function = traced(program, *arrays)
    names = [
        tuple(f"{stem}{n}" for n in range(len(values))) for stem, values in (("x", arrays), ("y", function.results))
    ]
    write_stablehlo(Module({"program": function}, {"serve": Signature("program", *names)}), out)
    for call in (arrays, *(call for call in also if all(np.size(x) for x in call))):
        expected = executable(program, *arrays, backend="reference").call(*map(np.asarray, call))
        assert_same(call_module(out, *call), expected)


def test_a_recurrent_layer_as_bytecode(tmp_path, out):
    import tf_keras

    layer = tf_keras.layers.LSTM(3, return_sequences=True)
    serve = serving(lambda x: {"y": layer(x)}, x=tf.TensorSpec([None, None, 2]))
    tfkiln.load(saved(tmp_path, layer, serving_default=serve)).convert(out, bytecode=True)
    assert out.read_bytes().startswith(b"ML\xefR")
    for x in (normal(1, 4, 2), normal(3, 2, 2)):
        assert_same(call_module(out, x)[:1], [serve(x)["y"].numpy()])


def test_state_signatures_and_status(tmp_path, out):
    root = tf.Module()
    root.total = tf.Variable([1.0, 2.0])
    add = serving(lambda x: {'a "sum"': root.total.assign_add(x)}, x=tf.TensorSpec([2]))
    pick = serving(lambda i: {"y": tf.gather(root.total, i)}, i=tf.TensorSpec([], tf.int32))
    tfkiln.load(saved(tmp_path, root, serving_default=add, pick=pick)).convert(out)
    (state,) = call_module(out, function="saved_state")
    _, state = call_module(out, np.float32([10, 20]), state)
    assert call_module(out, np.int32(1), state, function="signature.pick") == [22, 0]
    assert call_module(out, np.int32(2), state, function="signature.pick")[1] == 1
    assert verify(tfkiln.load(tmp_path / "saved"), out, {}, 1e-6, 0)["agrees"]


def test_twin_signatures_store_their_weights_once(tmp_path, out):
    weights, x = normal(64, 64), normal(2, 64)
    serve = serving(lambda x: x @ weights, x=tf.TensorSpec([None, 64]))
    model = tfkiln.load(saved(tmp_path, serve=serve, serving_default=serve))
    model.convert(out)
    assert out.read_text().count(weights.tobytes().hex()) == 1
    assert_same(call_module(out, x), [x @ weights], 1e-4)
    assert verify(model, out, {}, 1e-4, 0)["agrees"]
    assert_same(tfkiln.load(out).compile("reference").signatures["serve"](x=x).values(), [x @ weights], 1e-4)


def test_sizes_with_one_name_must_be_equal(tmp_path, out):
    serve = serving(lambda x, y: {"z": x + y}, x=tf.TensorSpec([None]), y=tf.TensorSpec([None]))
    tfkiln.load(saved(tmp_path, serving_default=serve), shapes={"x": "n", "y": "n"}).convert(out)
    assert_same(call_module(out, normal(3), normal(3)), [normal(3) * 2])
    with pytest.raises(tf.errors.InvalidArgumentError):
        call_module(out, normal(3), normal(4))


def test_a_growing_list_needs_a_bound_and_is_never_cut_short(tmp_path, out):
    def squares(steps):
        items = tf.TensorArray(tf.int32, 0, dynamic_size=True)
        return {
            "y": tf.while_loop(lambda i, _: i < steps, lambda i, a: (i + 1, a.write(i, i * i)), (0, items))[1].stack()
        }

    model = tfkiln.load(saved(tmp_path, serving_default=serving(squares, steps=tf.TensorSpec([], tf.int32))))
    with pytest.raises(tfkiln.Error, match="--bound"):
        model.convert(out)
    assert not out.exists()
    model.convert(out, bounds={"steps": 6})
    padded, length, status = call_module(out, np.int32(4))
    assert (padded[:length].tolist(), status) == ([0, 1, 4, 9], 0)
    model.convert(out, bounds={"steps": 6}, bytecode=True)
    assert verify(model, out, {"steps": 4}, 0, 0)["agrees"]
    assert call_module(out, np.int32(7))[-1] != 0


def test_host_ops_are_refused(tmp_path, out):
    serve = serving(lambda x: {"n": tf.strings.length(x)}, x=tf.TensorSpec([None], tf.string))
    with pytest.raises(tfkiln.Error, match="StringLength runs on the host"):
        tfkiln.load(saved(tmp_path, serving_default=serve)).convert(out)


def test_text_needs_no_jax(tmp_path, out):
    model = saved(tmp_path, serving_default=serving(lambda x: {"y": x * 2}, x=tf.TensorSpec([None])))
    script = "import sys, tfkiln; tfkiln.load(sys.argv[1]).convert(sys.argv[2]); assert 'jaxlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, model, out], check=True)
    assert "tensor<?xf32>" in out.read_text()
