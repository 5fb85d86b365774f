"""Whole Keras models, read from their files: how layers are joined, named, masked, cut and extended."""

import json

import numpy as np
import pytest
import tensorflow as tf
from support.harness import assert_close, integers, normal
from support.keras_files import agrees_with_keras, each_keras, is_keras_3, randomised, save

import tfkiln
from tfkiln import core, extensions
from tfkiln.errors import BlockedError
from tfkiln.tf import lowering

SEQUENCE = normal(3, 5, 4)
IDS = np.array([[3, 1, 0, 0, 0], [0, 2, 0, 4, 5], [0, 0, 0, 0, 0]], np.int32)
OTHER_IDS = np.array([[3, 0, 2, 0, 0], [1, 2, 0, 0, 5], [0, 1, 0, 0, 0]], np.int32)
QUICK = {"formats": ("keras", "h5"), "only": ["reference"]}
# Keras 2 takes seconds to build some of these models.
keras_3_first = pytest.mark.parametrize(
    "keras", ["keras", pytest.param("tf_keras", marks=pytest.mark.slow)], indirect=True
)


def run(path, feed, **options):
    return tfkiln.load(path, **options).compile("reference")(feed)


@each_keras
def test_nested_shared_and_frozen_layers(keras, tmp_path):
    layers = keras.layers
    shared = layers.Dense(4, name="shared")
    chain = keras.Sequential([keras.Input([5, 4]), layers.BatchNormalization(), shared, layers.BatchNormalization()])
    left, right = keras.Input([5, 4]), keras.Input([5, 4])
    frozen = layers.Dense(4, trainable=False)(layers.BatchNormalization()(left))
    inner = keras.Model([left, right], [layers.Dense(4)(chain(frozen)), layers.Dense(4)(right)], name="inner")
    deferred = keras.Sequential([layers.Dense(4), layers.Dense(2)])
    x, y = keras.Input([5, 4], name="x"), keras.Input([5, 4], name="y")
    first, second = inner([shared(x), shared(y)])
    outputs = [*inner([second, first]), deferred(first), deferred(shared(second))]
    outputs.append(layers.TimeDistributed(keras.Sequential([layers.Dense(3), layers.BatchNormalization()]))(x))
    model = randomised(keras.Model([x, y], outputs))
    agrees_with_keras(model, [SEQUENCE, -SEQUENCE], tmp_path, only=["reference"])


@each_keras
def test_the_ends_are_named_as_keras_names_them(keras, tmp_path):
    z, a = keras.Input([2], name="z"), keras.Input([2], name="a")
    late, early = keras.layers.Dense(1, name="late")(z), keras.layers.Dense(1, name="early")(a)
    feed = {"z": normal(1, 2), "a": normal(1, 2)}
    listed = tfkiln.load(save(keras.Model([z, a], [late, early, late]), "keras", tmp_path))
    assert listed.signatures == ["serving_default"]
    assert listed._module.signatures["serving_default"].inputs == ("z", "a")
    assert list(listed.compile("reference")(feed)) == ["late", "early", "late_1"]
    keyed = keras.Model({"z": z, "a": a}, {"score": late, "extra": early})
    results = run(save(keyed, "h5", tmp_path), feed)
    assert list(results) == ["score", "extra"]
    assert_close(results["score"], keyed(feed)["score"])


@keras_3_first
def test_masks(keras, tmp_path):
    layers = keras.layers
    ids, other = keras.Input([5], dtype="int32"), keras.Input([5], dtype="int32")
    embed = layers.Embedding(6, 4, mask_zero=True)
    x, y = layers.Dense(4)(layers.Dropout(0.5)(embed(ids))), embed(other)
    _, h, c = layers.LSTM(3, return_state=True)(y)
    merged = [kind()([x, y]) for kind in (layers.Add, layers.Multiply, layers.Maximum, layers.Concatenate)]
    merged += [layers.Concatenate(axis=1)([x, y]), layers.Attention()([x, y]), layers.Conv1D(2, 1)(x)]
    merged += [layers.TimeDistributed(layers.Dense(2))(x), layers.Masking(1.0)(layers.ReLU(max_value=1.0)(x))]
    merged += [keras.Sequential([layers.LayerNormalization()])(x)]
    outputs = [layers.GlobalAveragePooling1D()(z) for z in merged]
    outputs += [
        layers.LSTM(3, return_sequences=True)(x, initial_state=[h, c]),
        layers.GRU(3, go_backwards=True)(x, initial_state=h, **({"mask": x._keras_mask} if is_keras_3(keras) else {})),
        layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))(x),
    ]
    agrees_with_keras(randomised(keras.Model([ids, other], outputs)), [IDS, OTHER_IDS], tmp_path, **QUICK)


@each_keras
def test_masked_attention(keras, tmp_path):
    layers = keras.layers
    ids, allowed = keras.Input([5], dtype="int32"), keras.Input([5, 5], dtype="bool")
    x, y, z = (layers.Embedding(6, 4, mask_zero=True)(ids) for _ in range(3))
    attended = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    outputs = [
        layers.GlobalAveragePooling1D()(layers.Add()([x, attended])),
        *layers.MultiHeadAttention(2, 3, dropout=0.1)(y, y, attention_mask=allowed, return_attention_scores=True),
        layers.AdditiveAttention()([z, z], use_causal_mask=True),
    ]
    model = randomised(keras.Model([ids, allowed], outputs))
    agrees_with_keras(model, [IDS, normal(3, 5, 5) > -0.5], tmp_path, **QUICK)


@keras_3_first
def test_a_stateful_layer_carries_its_state(keras, tmp_path):
    model = keras.Sequential([keras.Input([5, 4], 3, name="x"), keras.layers.LSTM(2, stateful=True, name="y")])
    runs = [tfkiln.load(save(model, format, tmp_path)).compile("reference") for format in ("keras", "h5")]
    for _ in range(2):
        expected = model(SEQUENCE)
        for compiled in runs:
            assert_close(compiled(x=SEQUENCE)["y"], expected)


@each_keras
def test_every_activation(keras, tmp_path):
    names = [name for name in dir(keras.activations) if name[0] != "_"]
    x = keras.Input([6])
    outputs = [keras.layers.Activation(name)(x) for name in names if name not in NOT_ACTIVATIONS]
    outputs += [keras.layers.Activation(function)(x) for function in (tf.nn.relu6, tf.nn.leaky_relu, tf.nn.softmax)]
    agrees_with_keras(keras.Model(x, outputs), [normal(9, 6) * 3], tmp_path, **QUICK)


NOT_ACTIVATIONS = ("get", "serialize", "deserialize", "threshold")


@keras_3_first
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_precision(keras, policy, tmp_path):
    x = y = keras.Input([5, 4])
    for kind, *arguments in (("Dense", 4), ("BatchNormalization",), ("LayerNormalization",), ("GRU", 2)):
        y = getattr(keras.layers, kind)(*arguments, dtype=policy)(y)
    tolerance = 1e-6 if policy == "float64" else 4e-2
    agrees_with_keras(randomised(keras.Model(x, y)), [SEQUENCE], tmp_path, tolerance=tolerance, **QUICK)


@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
def test_channels_first(keras, tmp_path):
    """TensorFlow cannot run these on a CPU, so the same weights run with the channels last."""

    def built(data_format, shape):
        kinds = (keras.layers.Conv2D, keras.layers.SeparableConv2D, keras.layers.Conv2DTranspose)
        members = [kind(3, 2, padding="same", data_format=data_format) for kind in kinds]
        members += [keras.layers.MaxPooling2D(data_format=data_format), keras.layers.Flatten(data_format, name="y")]
        return keras.Sequential([keras.Input(shape, name="x"), *members])

    last, first, image = (
        randomised(built("channels_last", [4, 6, 2])),
        built("channels_first", [2, 4, 6]),
        normal(1, 4, 6, 2),
    )
    first.set_weights(last.get_weights())
    assert_close(run(save(first, "h5", tmp_path), {"x": image.transpose(0, 3, 1, 2)})["y"], last(image))


@keras_3_first
def test_learnt_vocabularies(keras, tmp_path):
    texts, numbers = np.array([["the cat sat"], ["a cat, élan"], ["dog"]], object), np.array([[7], [9], [7]])
    text, number = keras.Input([1], dtype="string"), keras.Input([1], dtype="int64")
    layers = keras.layers
    readers = [layers.TextVectorization(), layers.TextVectorization(output_mode="tf_idf"), layers.StringLookup()]
    counters = [layers.IntegerLookup(output_mode="one_hot"), layers.Normalization(), layers.Discretization(num_bins=2)]
    for layer in readers + counters:
        layer.adapt(tf.constant(texts[:2] if layer in readers else numbers))
    model = keras.Model([text, number], [layer(text) for layer in readers] + [layer(number) for layer in counters])
    agrees_with_keras(
        model, [texts, numbers + np.eye(3, 1, dtype=int)], tmp_path, ("keras", "folder"), only=["reference"]
    )


@each_keras
def test_a_sequential_that_was_built_by_a_call_takes_any_batch(keras, tmp_path):
    model = keras.Sequential([keras.layers.Dense(2, name="y")])
    model(normal(4, 3))
    compiled = tfkiln.load(save(model, "keras", tmp_path)).compile("reference")
    (name,) = tfkiln.load(tmp_path / "model.keras")._module.signatures["serving_default"].inputs
    assert_close(compiled({name: normal(7, 3)})["y"], model(normal(7, 3)))


def test_a_fixed_batch_can_be_set_afresh(keras, tmp_path):
    x = keras.Input([3], batch_size=1, name="x")
    path = save(keras.Model(x, keras.layers.Dense(2, name="y")(x)), "keras", tmp_path)
    with pytest.raises(tfkiln.Error, match="shape"):
        run(path, {"x": normal(4, 3)})
    assert run(path, {"x": normal(4, 3)}, shapes={"x": "batch,3"})["y"].shape == (4, 2)


@each_keras
def test_training_true_is_honoured_or_refused(keras, tmp_path):
    x = keras.Input([5, 4])
    normalised = keras.Model(x, keras.layers.BatchNormalization()(x, training=True))
    agrees_with_keras(randomised(normalised), [SEQUENCE], tmp_path, **QUICK)
    with pytest.raises(BlockedError, match="training=True"):
        tfkiln.load(save(keras.Model(x, keras.layers.Dropout(0.5)(x, training=True)), "keras", tmp_path))


def test_weights_are_variables(keras, tmp_path):
    layers = [keras.Input([5, 4], name="x"), keras.layers.LSTM(3, name="lstm"), keras.layers.Dense(1, name="dense")]
    model, names = keras.Sequential(layers), ["lstm/lstm_cell/recurrent_kernel", "dense/kernel"]
    with tf.GradientTape() as tape:
        y = model(SEQUENCE)
    expected = tape.gradient(y, [layers[1].cell.recurrent_kernel, layers[2].kernel])
    results = tfkiln.load(save(model, "keras", tmp_path)).gradient(wrt=names).compile("reference")(x=SEQUENCE)
    for name, wanted in zip(names, expected, strict=True):
        assert_close(results[f"grad_{name}"], wanted)


@each_keras
def test_cuts(keras, tmp_path):
    layers = keras.layers
    inner = keras.Sequential(
        [keras.Input([5, 4]), layers.Dense(4, name="hidden"), layers.ReLU(name="on")], name="inner"
    )
    x = keras.Input([5, 4], name="x")
    doubled = layers.Lambda(lambda x: 2 * x, name="double")(inner(inner(x)))
    sequence, state = layers.GRU(2, return_sequences=True, return_state=True, name="gru")(doubled)
    path = save(randomised(keras.Model(x, sequence)), "h5", tmp_path)
    hidden = inner.get_layer("hidden")
    early = run(path, {"x": SEQUENCE}, outputs=["inner/hidden", "hidden@1", "inner"])
    assert_close(early["inner/hidden"], hidden(SEQUENCE))
    assert_close(early["hidden@1"], hidden(early["inner"]))
    assert_close(run(path, {"hidden": -SEQUENCE}, inputs=["hidden"], outputs=["on"])["on"], np.maximum(-SEQUENCE, 0))
    late = run(path, {"double": SEQUENCE}, inputs=["double"], outputs=["gru:1"], shapes={"double": "?,5,4"})
    assert_close(late["gru:1"], state._keras_history[0](tf.constant(SEQUENCE))[1])
    with pytest.raises(tfkiln.Error, match="Did you mean 'double'"):
        tfkiln.load(path, outputs=["dubble"])


def test_a_cut_keeps_the_mask(keras, tmp_path):
    layers = [keras.layers.Embedding(6, 2, mask_zero=True, name="words"), keras.layers.GlobalAveragePooling1D(name="y")]
    model = keras.Sequential([keras.Input([5], dtype="int32"), *layers])
    feed = {"words": np.asarray(layers[0](IDS[:2])), "words_mask": IDS[:2] != 0}
    assert_close(run(save(model, "keras", tmp_path), feed, inputs=["words"])["y"], model(IDS[:2]))


@pytest.fixture
def own_lowerings(monkeypatch):
    monkeypatch.setattr(extensions, "_extensions", [])
    before = dict(lowering.all_lowerings())
    yield
    lowering.all_lowerings().clear()
    lowering.all_lowerings().update(before)


@each_keras
@pytest.mark.parametrize("format", ["keras", "h5"])
def test_custom_layers_are_named_at_once_and_can_be_registered(keras, format, own_lowerings, tmp_path):
    class Mean(keras.layers.Layer):
        """It has the name of one of TensorFlow's ops."""

        def __init__(self, power, **options):
            super().__init__(**options)
            self.power = power

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=[shape[-1]])

        def call(self, x):
            return tf.reduce_mean(x**self.power, 1) * self.gain

        def get_config(self):
            return super().get_config() | {"power": self.power}

    def cube(x):
        return x * x * x

    layers = keras.layers
    inner = keras.Sequential([layers.BatchNormalization(), Mean(2, name="pool"), layers.Dense(3, cube, name="head")])
    members = [keras.Input([5, 4]), layers.Lambda(lambda x: x + 1, name="shift"), inner, layers.Dense(2)]
    model = randomised(keras.Sequential(members))
    with pytest.raises(BlockedError) as caught:
        tfkiln.load(save(model, format, tmp_path))
    assert [blocker.layer.rpartition("/")[2] for blocker in caught.value.blockers] == ["shift", "pool", "head"]
    for key in ("shift", "KerasMean", "cube"):
        assert f"@tfkiln.lowers({key!r})" in str(caught.value)
    tfkiln.lowers("shift")(lambda b, x: x + 1)
    tfkiln.lowers("cube")(lambda b, x: x * x * x)
    tfkiln.lowers("KerasMean")(lambda b, x, gain, *, power: core.mean(x**power, [1]) * gain)
    agrees_with_keras(model, [SEQUENCE], tmp_path, [format], only=["reference"])


def test_a_custom_layer_must_say_what_becomes_of_a_mask(keras, own_lowerings, tmp_path):
    class Double(keras.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.supports_masking = True

        def call(self, x):
            return 2 * x

    layers = [keras.layers.Embedding(6, 2, mask_zero=True), Double(), keras.layers.GRU(2)]
    model = keras.Sequential([keras.Input([5], dtype="int32"), *layers])
    tfkiln.lowers("Double")(lambda b, x: 2 * x)
    with pytest.raises(BlockedError, match="parameter `mask`"):
        tfkiln.load(save(model, "keras", tmp_path))
    tfkiln.lowers("Double")(lambda b, x, mask: [2 * x, mask])
    agrees_with_keras(model, [IDS], tmp_path, ["keras"], only=["reference"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"novel": 1}, "does not know its option novel=1"),
        ({"padding": "reflect"}, "padding='reflect' is not supported"),
        ({"dtype": "int8_from_float32"}, "dtype policy"),
        ({"filters": 5}, r"its kernel has shape \[2, 4, 3\]"),
    ],
)
def test_what_is_not_understood_is_refused(keras, change, message, tmp_path):
    path = save(keras.Sequential([keras.Input([5, 4]), keras.layers.Conv1D(3, 2)]), "json", tmp_path)
    architecture = json.loads(path.read_text())
    architecture["config"]["layers"][1]["config"] |= change
    path.write_text(json.dumps(architecture))
    with pytest.raises(tfkiln.Error, match=message):
        tfkiln.load(path)


@pytest.mark.parametrize("keras", ["tf_keras"], indirect=True)
def test_tensorflow_functions(keras, tmp_path):
    x, ids = keras.Input([None, 4]), keras.Input([3], dtype="int32")
    batch, time = tf.shape(x)[0], tf.shape(x)[1]
    image = tf.reshape(x, [batch, time, 2, 2])
    outputs = [
        (2 - x) * x / 3 + np.arange(4, dtype=np.float32), -abs(x) ** 0.5, x // 0.3, x % 0.3, ids / 2,
        tf.equal(ids, 1), (x > 0) & ~(x >= 1), x[:, -1], x[:, :, ::-2, None], x[:, : time - 1], x @ normal(4, 2),
        tf.matmul(x, x, transpose_b=True), tf.tensordot(x, normal(4, 2), 1), tf.concat([x, x], -1), tf.stack([x, x], 1),
        *tf.split(x, [1, 3], 2), *tf.unstack(x, axis=2), tf.transpose(x, [0, 2, 1]), tf.squeeze(x[:, None], 1),
        tf.reduce_mean(x, 1, keepdims=True), tf.reduce_max(x), tf.math.reduce_std(x, -1), tf.reduce_logsumexp(x, 1),
        tf.norm(x, axis=-1), tf.argmax(x, -1), tf.cumsum(x, 1, reverse=True), *tf.math.top_k(x, 2), tf.round(x),
        tf.nn.l2_normalize(x, -1), tf.nn.softmax(x, 1), tf.nn.gelu(x, True), tf.nn.swish(x), tf.nn.relu6(x),
        tf.nn.leaky_relu(x, 0.1), tf.sigmoid(x), tf.tanh(x), tf.nn.softplus(x), tf.exp(x), tf.maximum(x, 0.5),
        tf.clip_by_value(x, -1, 1), tf.where(x > 0, x, 0.0), tf.cast(ids, tf.float32), tf.one_hot(ids, 4),
        tf.gather(x, ids, batch_dims=1), tf.pad(x, [[0, 0], [1, 2], [0, 0]], "REFLECT"), tf.tile(x, [1, 2, 1]),
        tf.repeat(x, 2, 1), tf.reverse(x, [1]), tf.roll(x, 1, 2), tf.slice(x, [0, 1, 0], [-1, 2, 2]), tf.range(time),
        tf.ones_like(x), tf.zeros([batch, 2]), tf.fill([batch], 2.0), tf.broadcast_to(x[:, :1], [batch, 3, 4]),
        tf.expand_dims(x, 1),
        tf.add_n([x, x]), tf.identity(x), tf.stop_gradient(x), tf.image.resize(image, [3, 4]),
        tf.nn.depth_to_space(x[:, :, None], 2), tf.math.divide_no_nan(x, x), tf.nn.bias_add(x, normal(4)),
    ]  # fmt: skip
    agrees_with_keras(keras.Model([x, ids], outputs), [SEQUENCE, integers(4, 3, 3)], tmp_path, **QUICK)


def test_keras_ops(keras, tmp_path):
    ops, x, ids = keras.ops, keras.Input([None, 4]), keras.Input([3], dtype="int32")
    outputs = [
        (2 - x) * x / 3 + np.arange(4, dtype=np.float32), -abs(x) ** 0.5, x // 0.3, x % 0.3, ids / 2, ids * 0.5,
        ids + x[:, 0, :3], ops.equal(ids, 1), (x > 0) & ~(x >= 1), x[:, -1], x[..., ::-2, None], x @ normal(4, 2),
        ops.einsum("abc,adc->abd", x, x), ops.tensordot(x, normal(4, 2), 1), ops.concatenate([x, x], -1),
        ops.stack([x, x], 1), *ops.split(x, [1, 3], 2), *ops.unstack(x, axis=2), ops.transpose(x, [0, 2, 1]),
        ops.squeeze(ops.expand_dims(x, 1), 1), ops.swapaxes(x, 1, 2), ops.moveaxis(x, 0, -1), ops.reshape(x, (-1, 2)),
        ops.mean(x, 1, keepdims=True), ops.mean(ids), ops.max(x), ops.sum(x > 0, 1), ops.std(x, -1), ops.any(x, 1),
        ops.logsumexp(x, 1), ops.norm(x, axis=-1), ops.argmax(x, -1), ops.argmin(x), ops.cumsum(x, 1), ops.round(x),
        *ops.top_k(x, 2), ops.normalize(x), ops.softmax(x, 1), ops.log_softmax(x), ops.gelu(x), ops.silu(x),
        ops.relu(x), keras.activations.relu(x, max_value=1.0), ops.hard_sigmoid(x), ops.leaky_relu(x, 0.1), ops.elu(x),
        ops.sqrt(ids), ops.log10(abs(x)), ops.maximum(x, 0.5), ops.clip(x, -1, 1), ops.where(x > 0, x, 0),
        ops.where(x > 0, 1.0, 0.0), ops.cast(ids, "float32"), ops.one_hot(ids, 4), ops.take(x, ids - 1, axis=2),
        ops.pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=2), ops.tile(x, [2, 1]), ops.repeat(x, 2, 1),
        ops.flip(x, 1), ops.roll(x, 1, 2), ops.ones_like(x), ops.stop_gradient(x),
        ops.image.resize(x[..., None], (3, 4)),
    ]  # fmt: skip
    agrees_with_keras(keras.Model([x, ids], outputs), [SEQUENCE, integers(4, 3, 3)], tmp_path, **QUICK)
