"""The `micro` profile and integer-only models, on the real TFLite Micro."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.harness import normal
from support.litert import operators
from support.micro import file_of, on_micro, runtime

import tfkiln
from tfkiln.analysis.noise import decibels
from tfkiln.formats.flatbuffer_micro import KERNELS, needs_of
from tfkiln.formats.flatbuffer_model import read_model
from tfkiln.reports import inspection, verification
from tfkiln.reports.exports import exported_signatures

L = keras.layers


@pytest.mark.parametrize("kind", KERNELS)
def test_each_kernel_that_is_listed_runs(path, kind):
    for dtype in KERNELS[kind]:
        file = file_of(path, kind, dtype)
        (got,), wanted = on_micro(path)(*file.feed.values()), tfkiln.load(path).compile("reference")(file.feed)
        allowed = {"int8": 1, "int16": 16}.get(dtype, 1e-4)
        np.testing.assert_allclose(
            np.float64(got), np.float64(next(iter(wanted.values()))), atol=allowed, err_msg=dtype
        )


def transformer(ids):
    x = L.Embedding(50, 16, embeddings_initializer="he_normal", mask_zero=True)(ids)
    x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 8)(x, x, use_causal_mask=True))
    return L.LayerNormalization()(x + L.Dense(16)(L.Dense(32, "gelu")(x)))


def gated(x):
    x = L.Conv1D(12, 3, padding="causal", dilation_rate=2)(x)
    return L.Maximum()([L.Multiply()([L.Dense(8, "tanh")(x), L.Dense(8, "sigmoid")(x)]), L.Dense(8, "swish")(x)])


IMAGE, SERIES, WORDS = (12, 12, 3), (10, 6), (9,)
MODELS = {
    "hard_swish": (IMAGE, lambda: [L.Conv2D(8, 3, activation="hard_swish"), L.Conv2D(4, 1, activation="hard_sigmoid")]),
    "prelu": (IMAGE, lambda: [L.Conv2D(8, 3), L.PReLU("he_normal", shared_axes=[1, 2]), L.MaxPool2D()]),
    "upsampling": (IMAGE, lambda: [L.Conv2D(4, 3), L.UpSampling2D(), L.UpSampling2D(interpolation="bilinear")]),
    "decoder": (IMAGE, lambda: [L.Conv2D(8, 3, 2), L.LeakyReLU(), L.Conv2DTranspose(4, 3, 2, "same"), L.Cropping2D(1)]),
    "padding": (IMAGE, lambda: [L.ZeroPadding2D(2), L.DepthwiseConv2D(3, 2, depth_multiplier=2), L.AvgPool2D(2)]),
    "group_norm": (IMAGE, lambda: [L.Conv2D(8, 3), L.GroupNormalization(2), L.ReLU(), L.GlobalMaxPool2D()]),
    "rms_norm": (SERIES, lambda: [L.Dense(16), L.RMSNormalization(), L.Dense(8, "elu"), L.UnitNormalization()]),
    "lstm": (SERIES, lambda: [L.Bidirectional(L.LSTM(8, return_sequences=True)), L.GlobalAvgPool1D(), L.Dense(8)]),
    "gru": (SERIES, lambda: [L.Conv1D(8, 3, activation="relu"), L.GRU(12), L.Dense(6, "softmax")]),
    "rnn": (SERIES, lambda: [L.SimpleRNN(8, return_sequences=True), L.GlobalMaxPool1D()]),
    "masked_lstm": (WORDS, lambda: [L.Embedding(50, 8, "he_normal", mask_zero=True), L.LSTM(8)]),
    "gated": (SERIES, lambda: [gated]),
    "softplus": (SERIES, lambda: [L.Dense(8, "softplus"), L.Dense(8, "mish"), L.Dense(8, "selu")]),
    "transformer": (WORDS, lambda: [transformer]),
}


@pytest.fixture(autouse=True)
def forget_the_seed():
    """Keras seeds TensorFlow too, which would make the random ops of later tests repeat."""
    yield
    tf.random.set_seed(None)


def saved(name, folder):
    """With its samples. Each sentence ends in padding."""
    keras.utils.set_random_seed(0)
    shape, layers = MODELS[name]
    x = entry = keras.Input(shape, batch_size=1, dtype="int32" if shape == WORDS else "float32", name="x")
    for layer in layers():
        x = layer(x)
    keras.Model(entry, x).save(folder / "model.keras")
    samples = normal(24, 1, *shape)
    if shape == WORDS:
        samples = np.int32(1 + np.abs(samples * 997) % 49) * (np.arange(9) < 5 + np.arange(24)[:, None, None] % 4)
    return tfkiln.load(folder / "model.keras"), [{"x": x} for x in samples]


def quality(model, path, feeds):
    exact, (export,) = model.compile("reference"), exported_signatures(path).values()
    wanted = [exact(feed) for feed in feeds]
    got = [export.results(feed, like) for feed, like in zip(feeds, wanted, strict=True)]
    return decibels(*([y for call in side for y in call.values()] for side in (wanted, got)))


@pytest.mark.parametrize("name", MODELS)
def test_floats_and_integers_run_in_the_arena_that_is_reported(name, path, tmp_path):
    model, feeds = saved(name, tmp_path)
    model.convert(path, profile="micro")
    assert quality(model, path, feeds[16:]) > 90

    integers = {"quantize": "int8", "integer_only": True, "io_type": "int8", "calibration": feeds[:16]}
    for profile in ("micro", None):
        model.convert(path, profile=profile, **integers)
        types = {tensor["type"] for subgraph in read_model(path)[0]["subgraphs"] for tensor in subgraph["tensors"]}
        assert "float32" not in types
        assert quality(model, path, feeds[16:]) > 20


@pytest.mark.parametrize("name", ["hard_swish", "decoder", "gru", "gated"])
def test_int16_keeps_more_than_int8(name, path, tmp_path):
    (model, feeds), found = saved(name, tmp_path), []
    for mode in ("int8", "int16"):
        model.convert(path, profile="micro", quantize=mode, integer_only=True, io_type=mode, calibration=feeds[:16])
        found.append(quality(model, path, feeds[16:]))
    assert found[1] > max(found[0] + 3, 36)


@pytest.mark.parametrize("profile", ["micro", None])
@pytest.mark.parametrize("name", ["prelu", "rnn"])
def test_uint8_at_the_ends(name, profile, path, tmp_path):
    model, feeds = saved(name, tmp_path)
    model.convert(path, profile=profile, quantize="int8", integer_only=True, io_type="uint8", calibration=feeds[:16])
    (subgraph, *_) = read_model(path)[0]["subgraphs"]
    assert [subgraph["tensors"][at]["type"] for at in (*subgraph["inputs"], *subgraph["outputs"])] == ["uint8"] * 2
    assert quality(model, path, feeds[16:]) > 25


def test_the_arena_is_not_far_too_large(path, tmp_path):
    saved("decoder", tmp_path)[0].convert(path, profile="micro")
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_file(str(path), arena_size=needs_of(read_model(path)[0]).arena_bytes // 2)


def test_an_index_out_of_range_fails_the_call(path, tmp_path):
    saved("masked_lstm", tmp_path)[0].convert(path, profile="micro")
    with pytest.raises(RuntimeError):
        on_micro(path)(np.full((1, 9), 50, np.int32))


def test_inspect_and_verify(path, tmp_path):
    model, feeds = saved("prelu", tmp_path)
    text = inspection.as_text(inspection.inspect(model, None, {}, "micro"))
    assert re.search(r"an arena of \d+ bytes, and \d operators: .*AddConv2D, AddMaxPool2D", text)
    model.convert(path, profile="micro")
    text = verification.as_text(verification.verify(model, path, feeds[0], 2e-4, 0))
    assert "on TFLite Micro) agrees" in text


def test_all_the_blockers_come_at_once(path, tmp_path):
    x = keras.Input([64], name="x")
    keras.Model(x, keras.ops.top_k(L.Dense(32)(x), 3)[0]).save(tmp_path / "model.keras")
    with pytest.raises(tfkiln.Error, match=r"(?s)--shape x=1,64.*narrow weights.*no TOPK_V2"):
        tfkiln.load(tmp_path / "model.keras").convert(path, profile="micro", quantize="int8-weights")
    assert not path.exists()


def test_repeating_pixels_is_one_operator(path, tmp_path):
    model, feeds = saved("upsampling", tmp_path)
    model.convert(path, quantize="int8", integer_only=True, io_type="int8", calibration=feeds)
    assert operators(path) == ["conv_2d", "resize_nearest_neighbor", "resize_bilinear"]
