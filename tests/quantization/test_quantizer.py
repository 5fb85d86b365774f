"""The quantiser, judged on inputs that it was not calibrated on."""

import numpy as np
import pytest
from support.core_programs import assert_same, traced
from support.core_semantics import normal
from support.litert import module_of

from tfkiln import Error, core
from tfkiln.analysis.noise import decibels
from tfkiln.backends.reference.interpreter import Interpreter
from tfkiln.core.fake_quant import fake_quant
from tfkiln.core.quantized import Grid, NarrowWeights
from tfkiln.ir import Module, Signature
from tfkiln.ir.cloning import clone_function
from tfkiln.ir.dtypes import F32, I8
from tfkiln.ir.verifier import verify_function
from tfkiln.passes.quantize.units import integer_unit
from tfkiln.runtime.calibration import interpreted
from tfkiln.runtime.quantization import quantize

SAMPLES = np.random.default_rng(1).normal(size=(9, 4, 6, 6, 8)).astype(np.float32)
IMAGE, FEEDS = SAMPLES[0], [{"x": x} for x in SAMPLES[1:]]
ROWS, ROW_FEEDS = IMAGE.reshape(-1, 64), [{"x": feed["x"].reshape(-1, 64)} for feed in FEEDS]


def network(b, x):
    y = core.conv(x, b.constant(normal(3, 3, 8, 64) / 8), (1, 1), ((1, 1), (1, 1))) + normal(64)
    y = core.clamp(y, 0, 6)
    y = y + core.conv(y, b.constant(normal(3, 3, 1, 64) / 3), (1, 1), ((1, 1), (1, 1)), groups=64)
    return core.matmul(core.mean(y, [1, 2]), b.constant(normal(32, 64)), transpose_y=True)


def quantized(program, x, mode, feeds=(), **options):
    module = Module({"program": traced(program, x)}, {"serve": Signature("program", ("x",), ("y",))})
    quantize(module, mode, feeds, **options)
    verify_function(module.functions["program"])
    return module


def run(module, x):
    return Interpreter(clone_function(module.functions["program"]))(x)


def quality(program, module, x):
    return decibels(Interpreter(traced(program, x))(x), run(module, x))


def stored(module):
    return [narrow for op in module.walk() for result in op.results if (narrow := NarrowWeights.of(result))]


def units(module):
    return [unit for op in module.walk() if (unit := integer_unit(op))]


@pytest.mark.parametrize(
    ("mode", "bits", "least"), [("fp16", [16, 16], 65), ("int8-weights", [8, 8], 40), ("int4-weights", [4, 8], 18)]
)
def test_narrow_weights(mode, bits, least):
    module = quantized(network, IMAGE, mode)
    assert sorted(weights.bits for weights in stored(module)) == bits
    assert least < quality(network, module, IMAGE) < least + 15


def test_samples_help_four_bits_when_inputs_go_together():
    def dense(b, x):
        return core.matmul(x, b.constant(normal(32, 64)), transpose_y=True)

    mixing = normal(64, 64) * 0.8 ** np.arange(64, dtype=np.float32)[:, None]
    x, feeds = ROWS @ mixing, [{"x": feed["x"] @ mixing} for feed in ROW_FEEDS]
    plain, calibrated = (quality(dense, quantized(dense, x, "int4-weights", some), x) for some in ((), feeds))
    assert 20 < plain < calibrated - 5


def test_an_embedding_is_widened_after_the_lookup():
    def embed(b, x):
        return core.gather(b.constant(normal(100, 32)), x)

    tokens = np.int32([[3, 99, 0]])
    module = quantized(embed, tokens, "int8-weights")
    assert max(op.result.constant.nbytes for op in module.walk() if op.kind == "constant") == 3200
    assert quality(embed, module, tokens) > 40


def test_weights_that_fit_four_bits_lose_nothing():
    weights = np.random.default_rng(0).integers(-8, 8, (64, 32)).astype(np.float32) * 0.25

    def dense(b, x):
        return core.matmul(x, b.constant(weights))

    (narrow,) = stored(quantized(dense, ROWS, "int8-weights"))
    assert narrow.bits == 4
    np.testing.assert_array_equal(narrow.values * narrow.scales, weights)


@pytest.mark.parametrize(("mode", "peak"), [("fp16", 1e6), ("int8-weights", np.inf)])
def test_weights_that_do_not_fit_stay_as_they_are(mode, peak):
    weights = normal(64, 32)
    weights[0, 0] = peak
    assert not stored(quantized(lambda b, x: core.matmul(x, b.constant(weights)), ROWS, mode))


@pytest.mark.parametrize(
    ("throughout", "kinds"), [(False, ["conv", "matmul"]), (True, ["conv", "conv", "add", "mean", "matmul"])]
)
def test_int8(throughout, kinds):
    module = quantized(network, IMAGE, "int8", FEEDS, reach="throughout" if throughout else "layer_inputs")
    assert [unit.op.kind for unit in units(module)] == kinds
    assert all(bool(unit.output) == throughout for unit in units(module))
    assert quality(network, module, IMAGE) > 30


def test_integers_only_with_int8_ends():
    module = quantized(network, IMAGE, "int8", FEEDS, reach="everywhere", io_type="int8")
    function, (first, *_, last) = module.functions["program"], units(module)
    assert [value.type.dtype for value in (*function.arguments, *function.results)] == [I8, I8]
    into, out_of = first.grids[0], Grid.of(last.output)
    (q,) = run(module, np.clip(np.rint(IMAGE / into.scale) + into.zero_point, -128, 127).astype(np.int8))
    exact = Interpreter(traced(network, IMAGE))(IMAGE)
    assert decibels(exact, [(q.astype(np.float32) - out_of.zero_point) * out_of.scale]) > 30


def test_integers_only_refuses_what_must_stay_in_float():
    with pytest.raises(Error, match="cumulative has no integer form"):
        quantized(lambda b, x: core.cumulative(network(b, x), "sum", 1), IMAGE, "int8", FEEDS, reach="everywhere")


def test_a_mask_is_not_added_in_int8():
    mask = np.float32([0, -1e9] * 16)

    def attend(b, x):
        return core.softmax(core.matmul(x, b.constant(normal(64, 32) / 8)) * 2 + mask)

    assert quality(attend, quantized(attend, ROWS, "int8", ROW_FEEDS, reach="throughout"), ROWS) > 20


def test_a_mask_is_not_taken_for_a_bias():
    def attend(b, x):
        return core.softmax(core.matmul(x, b.constant(normal(64, 32) / 8)) + np.float32([0, -1e9] * 16))

    assert quality(attend, quantized(attend, ROWS, "int8", ROW_FEEDS, reach="throughout"), ROWS) > 20


@pytest.mark.parametrize(("gain", "steps", "in_loop"), [(0.05, 1, 1), (0.3, 30, 0)])
def test_a_loop_is_int8_unless_its_errors_add_up(gain, steps, in_loop):
    def recur(b, x):
        weights = b.constant(normal(64, 64) * gain)
        return core.for_loop(b, steps, lambda i, h: [core.tanh(core.matmul(h, weights) * 1.2)], [x])

    module = quantized(recur, ROWS, "int8", ROW_FEEDS)
    assert len(units(module)) == in_loop
    assert [weights.bits for weights in stored(module)] == [8]


def test_trained_ranges_are_kept_and_need_no_calibration():
    def trained(b, x):
        def ranged(y, low, high, narrow=False):
            return fake_quant(y, b.constant(low, F32), b.constant(high, F32), 8, narrow)

        product = core.matmul(ranged(x, -3, 5), ranged(b.constant(normal(64, 32) / 8), -0.5, 0.5, narrow=True))
        return ranged(core.relu(product + normal(32)), 0, 6)

    module = quantized(trained, ROWS, "int8", reach="everywhere")
    unit = units(module)[-1]
    assert (unit.grids[0].zero_point, Grid.of(unit.output).zero_point) == (-32, -128)
    assert unit.grids[0].scale == pytest.approx(8 / 255)
    np.testing.assert_allclose(unit.weights.scales, 1 / 254, rtol=1e-6)
    assert quality(trained, module, ROWS) > 55


def test_stablehlo_has_integer_products(tmp_path):
    from call_module import call_module

    from tfkiln.backends.xla.export import write_stablehlo

    for mode, feeds, stored_as in (("int8", FEEDS, "x64xi8>) -> (tensor<?x32xi32>"), ("fp16", (), "32x64xf16")):
        module = quantized(network, IMAGE, mode, feeds)
        write_stablehlo(module, tmp_path / "model")
        assert stored_as in (tmp_path / "model").read_text()
        assert_same(call_module(tmp_path / "model", IMAGE), run(module, IMAGE), tolerance=1e-3)


@pytest.mark.parametrize("calibrated_on", [12, 16])
def test_a_mask_hides_in_integers_even_if_the_samples_hid_nothing(calibrated_on):
    def attend(b, scores, length):
        visible = (b.iota(16) < length).astype(F32)
        return [core.softmax(scores + (1 - visible) * -1e9)]

    scores, module = normal(40, 16), module_of(attend, normal(40, 16), np.int32(0), open_axes=False)
    quantize(module, "int8", [{"x0": scores, "x1": np.int32(calibrated_on)}], reach="everywhere")
    (weights,) = interpreted(module)(x0=scores, x1=np.int32(5)).values()
    assert not weights[:, 5:].any()
    assert decibels([np.exp(scores[:, :5]) / np.exp(scores[:, :5]).sum(1, keepdims=True)], [weights[:, :5]]) > 25
