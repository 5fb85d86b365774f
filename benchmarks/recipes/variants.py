"""Relatives of the benchmark suite's models, at sizes that fit no tile and with other layers of the same families.

The first feed of each case is the one that is timed.
"""

import keras
import tensorflow as tf
import tf_keras
from kit import Recipes, ints, normal, serving, spec

CASES = Recipes()
L = tf_keras.layers


def _case(model, first, second=None):
    """The batch is open, and so is each other axis on which the two feeds differ."""
    second = first[:1] if second is None else second
    shape = [None, *(a if a == b else None for a, b in zip(first.shape[1:], second.shape[1:], strict=True))]
    specs = [spec("x", shape, tf.as_dtype(first.dtype))]
    # Keras 2 takes a minute to trace the layers of a model that is itself saved.
    tracked = model.variables if isinstance(model, tf_keras.Model) else [model]
    return serving(lambda x: {"y": model(x)}, specs, *tracked), [{"x": first}, {"x": second}]


def _stack(first, layers, second=None):
    model = tf_keras.Sequential(layers)
    model(first)
    return _case(model, first, second)


def _block(x, layer, activation="relu"):
    return L.Activation(activation)(L.BatchNormalization()(layer(x)))


def _image_model(first, body):
    image = L.Input(first.shape[1:])
    return _case(tf_keras.Model(image, body(image)), first)


def _classes(x):
    return L.Dense(11)(L.GlobalAveragePooling2D()(x))


@CASES.add
def odd_mlp():
    """Three rows through dense layers of odd widths."""
    return _stack(
        normal(3, 53), [L.Dense(300, "relu"), L.Dense(100, "elu"), L.Dense(50, "tanh"), L.Dense(7, "softmax")]
    )


@CASES.add
def odd_bilstm():
    """Two bidirectional LSTMs of 100 and 50 units behind a masking embedding."""
    lstms = [L.Bidirectional(L.LSTM(100, return_sequences=True)), L.Bidirectional(L.LSTM(50))]
    return _stack(ints(5000, 1, 157), [L.Embedding(5000, 100, mask_zero=True), *lstms, L.Dense(3)], ints(5000, 2, 9))


@CASES.add
def odd_gru():
    """A Keras 3 convolution and two GRUs of 300 units, on three clips."""
    k = keras.layers
    grus = [k.GRU(300, return_sequences=True) for _ in range(2)]
    model = keras.Sequential([keras.Input([None, 39]), k.Conv1D(150, 7, strides=2), *grus, k.Dense(29)])
    return _case(model, normal(3, 211, 39), normal(1, 20, 39))


@CASES.add
def odd_lstm():
    """A batch of 21 series through LSTMs of 100 and 75 units."""
    return _stack(normal(21, 77, 11), [L.LSTM(100, return_sequences=True), L.LSTM(75), L.Dense(13)])


@CASES.add
def narrow_lstm():
    """Five series through an LSTM of 50 units."""
    return _stack(normal(5, 120, 7), [L.LSTM(50), L.Dense(1)])


@CASES.add
def odd_keyword_cnn():
    """A depthwise-separable keyword spotter of 76 channels."""

    def body(x):
        x = _block(x, L.Conv2D(76, (9, 5), 2, "same"))
        for _ in range(3):
            x = _block(_block(x, L.DepthwiseConv2D(3, padding="same")), L.Conv2D(76, 1))
        return _classes(x)

    return _image_model(normal(1, 61, 13, 1), body)


@CASES.add
def odd_resnet():
    """Residual blocks of 3 x 3 convolutions with 45, 90 and 180 channels."""

    def body(x):
        x = L.MaxPool2D(3, 2, "same")(_block(x, L.Conv2D(45, 7, 2, "same")))
        for channels, stride in ((45, 1), (90, 2), (90, 1), (180, 2), (180, 1)):
            y = L.Conv2D(channels, 3, 1, "same")(_block(x, L.Conv2D(channels, 3, stride, "same")))
            x = L.ReLU()(y + (x if stride == 1 else L.Conv2D(channels, 1, stride)(x)))
        return _classes(x)

    return _image_model(normal(1, 203, 203, 3), body)


@CASES.add
def odd_mobilenet():
    """Inverted residuals with squeeze and excitation, whose channels are not multiples of 8."""

    def body(x):
        x = _block(x, L.Conv2D(19, 3, 2, "same"), "swish")
        for channels, taps, stride in ((21, 3, 2), (21, 3, 1), (35, 5, 2), (35, 5, 1), (70, 3, 2), (70, 5, 1)):
            wide = 5 * x.shape[-1]
            y = _block(_block(x, L.Conv2D(wide, 1), "swish"), L.DepthwiseConv2D(taps, stride, "same"), "swish")
            if taps == 5:
                squeezed = L.Conv2D(9, 1, activation="swish")(L.GlobalAveragePooling2D(keepdims=True)(y))
                y *= L.Conv2D(wide, 1, activation="sigmoid")(squeezed)
            y = L.Conv2D(channels, 1)(y)
            x = x + y if stride == 1 else y
        return _classes(x)

    return _image_model(normal(1, 171, 171, 3), body)


@CASES.add
def odd_unet():
    """Dense connections, pools and both kinds of upsampling."""

    def body(x):
        skip = x = _block(x, L.Conv2D(20, 3, 1, "same"))
        x = L.AveragePooling2D()(x)
        for _ in range(2):
            x = L.Concatenate()([x, L.Conv2D(12, 3, 1, "same")(L.ReLU()(L.BatchNormalization()(x)))])
        x = L.Conv2DTranspose(30, 3, 2, "same")(_block(L.MaxPool2D()(x), L.Conv2D(60, 3, 1, "same")))
        x = L.Concatenate()([L.UpSampling2D(interpolation="bilinear")(x), skip])
        return L.Conv2D(3, 1, activation="softmax")(_block(x, L.Conv2D(20, 3, 1, "same")))

    return _image_model(normal(1, 100, 140, 3), body)


@CASES.add
def odd_encoder():
    """A Keras 3 transformer encoder, 300 wide, with five heads."""
    k = keras.layers
    tokens = keras.Input([None], dtype="int32")
    x = k.Embedding(3000, 300)(tokens)
    for _ in range(2):
        x = k.LayerNormalization()(x + k.MultiHeadAttention(5, 60)(x, x))
        x = k.LayerNormalization()(x + k.Dense(300)(k.Dense(1100, "gelu")(x)))
    return _case(keras.Model(tokens, x), ints(3000, 3, 37), ints(3000, 1, 5))
