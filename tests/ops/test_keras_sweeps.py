"""Every standard Keras layer, and one model of each family in `keras.applications`, from Keras 2 and Keras 3.

Each is compared with Keras as a SavedModel, and as a file of each format that Keras saves.
"""

import numpy as np
import pytest
import tensorflow as tf
from support import backends
from support.harness import assert_close, integers, normal
from support.keras_files import agrees_with_keras, each_keras, is_keras_3, randomised

import tfkiln

pytestmark = [pytest.mark.slow, each_keras]

ROWS, SEQUENCE, IMAGE, VOLUME = normal(2, 6), normal(2, 8, 4), normal(2, 8, 10, 3), normal(2, 4, 6, 6, 2)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}
IDS = integers(7, 2, 5)
WORDS = np.array([["a", "dog", "", "émeu"], ["cat", "a", "a", "yak"]], object)
SENTENCES = np.array([["A cat, and a DOG!"], [""], ["the émeu  sat"]], object)
FIRST = {"data_format": "channels_first"}


def layer(name, *inputs, **options):
    return pytest.param(name, inputs, options, id=name)


def in_each_rank(name, ranks=BY_RANK, **options):
    return [layer(name.format(rank), BY_RANK[rank], **options) for rank in ranks]


LAYERS = [
    layer("Dense", SEQUENCE, units=3, activation="gelu"),
    layer("EinsumDense", SEQUENCE, equation="abc,cde->abde", output_shape=(8, 2, 3), bias_axes="de"),
    layer("Embedding", IDS, input_dim=7, output_dim=3),
    layer("Activation", ROWS, activation="swish"),
    *(layer(name, SEQUENCE) for name in ("ReLU", "LeakyReLU", "PReLU", "ELU", "Softmax", "Masking", "Flatten")),
    *(layer(name, SEQUENCE) for name in ("Identity", "ActivityRegularization", "UnitNormalization")),
    *(layer(name, IMAGE) for name in ("BatchNormalization", "LayerNormalization", "RMSNormalization")),
    layer("GroupNormalization", SEQUENCE, groups=2),
    *(layer(name, SEQUENCE, rate=0.5) for name in ("Dropout", "GaussianDropout", "AlphaDropout")),
    layer("GaussianNoise", ROWS, stddev=1.0),
    *in_each_rank("SpatialDropout{}", rate=0.5),
    *in_each_rank("Conv{}", filters=3, kernel_size=2, dilation_rate=2, padding="same"),
    *in_each_rank("Conv{}Transpose", filters=3, kernel_size=3, strides=2, padding="same"),
    *in_each_rank("SeparableConv{}", ["1D", "2D"], filters=3, kernel_size=3, strides=2),
    *in_each_rank("DepthwiseConv{}", ["1D", "2D"], kernel_size=3, depth_multiplier=2, dilation_rate=2),
    *in_each_rank("LocallyConnected{}", ["1D", "2D"], filters=2, kernel_size=5),
    *in_each_rank("MaxPooling{}", pool_size=3, strides=2, padding="same"),
    *in_each_rank("AveragePooling{}", pool_size=3, strides=2, padding="same"),
    *in_each_rank("AdaptiveAveragePooling{}", output_size=3),
    *in_each_rank("AdaptiveMaxPooling{}", output_size=3),
    *in_each_rank("GlobalMaxPooling{}"),
    *in_each_rank("GlobalAveragePooling{}"),
    *in_each_rank("UpSampling{}"),
    *in_each_rank("ZeroPadding{}"),
    *in_each_rank("Cropping{}", cropping=1),
    layer("Reshape", IMAGE, target_shape=(-1, 6)),
    layer("Permute", IMAGE, dims=(3, 1, 2)),
    layer("RepeatVector", ROWS, n=3),
    *(
        layer(name, SEQUENCE, units=3, return_sequences=True, go_backwards=True)
        for name in ("SimpleRNN", "GRU", "LSTM")
    ),
    layer("ConvLSTM1D", IMAGE, filters=2, kernel_size=2),
    layer("ConvLSTM2D", VOLUME, filters=2, kernel_size=2),
    layer("ConvLSTM3D", VOLUME[..., None], filters=1, kernel_size=2),
    layer("Bidirectional", SEQUENCE, layer=lambda layers: layers.GRU(3)),
    layer("RNN", SEQUENCE, cell=lambda layers: [layers.LSTMCell(3), layers.GRUCell(2), layers.SimpleRNNCell(2)]),
    layer("TimeDistributed", VOLUME, layer=lambda layers: layers.Conv2D(2, 3)),
    *(layer(name, SEQUENCE, SEQUENCE[::-1]) for name in ("Add", "Subtract", "Multiply", "Average", "Concatenate")),
    *(layer(name, SEQUENCE, SEQUENCE[::-1]) for name in ("Maximum", "Minimum", "Attention", "AdditiveAttention")),
    layer("Dot", SEQUENCE, SEQUENCE[::-1], axes=2, normalize=True),
    layer("MultiHeadAttention", SEQUENCE, num_heads=2, key_dim=3),
    layer("GroupQueryAttention", SEQUENCE, head_dim=3, num_query_heads=4, num_key_value_heads=2),
    layer("Normalization", ROWS, mean=0.5, variance=2.0),
    layer("Discretization", ROWS, bin_boundaries=[-0.5, 0, 1]),
    layer("CategoryEncoding", IDS, num_tokens=7, output_mode="count"),
    layer("Rescaling", IMAGE, scale=0.5, offset=1),
    layer("Resizing", IMAGE, height=5, width=12, crop_to_aspect_ratio=True),
    layer("CenterCrop", IMAGE, height=5, width=4),
    layer("AutoContrast", IMAGE, value_range=(-4, 4)),
    layer("RandomFlip", IMAGE),
    *(layer(name, IMAGE, factor=0.2) for name in ("RandomRotation", "RandomContrast", "RandomBrightness")),
    layer("RandomZoom", IMAGE, height_factor=0.2),
    layer("MelSpectrogram", normal(2, 400), fft_length=64, sequence_stride=32, num_mel_bins=8),
    layer("STFTSpectrogram", normal(2, 200, 1), frame_length=32, frame_step=16, mode="magnitude"),
]

AUGMENTATIONS = [
    "AugMix", "CutMix", "MixUp", "Mosaic", "RandAugment", "RandomColorJitter", "RandomElasticTransform",
    "RandomErasing", "RandomGaussianBlur", "RandomGrayscale", "RandomInvert", "RandomPerspective", "RandomShear",
    "Solarization",
]  # fmt: skip
BY_FACTOR = ["ColorDegeneration", "Height", "Hue", "Saturation", "Sharpness", "Width"]

# The rest of the layers, and the options that only the reader of Keras's own files has to understand.
FILE_LAYERS = [
    *(layer(name, IMAGE) for name in AUGMENTATIONS),
    *(layer(f"Random{name}", IMAGE, factor=0.2) for name in BY_FACTOR),
    layer("RandomPosterization", IMAGE, factor=3),
    layer("RandomTranslation", IMAGE, height_factor=0.1, width_factor=0.1),
    layer("RandomCrop", IMAGE, height=4, width=6),
    layer("MaxNumBoundingBoxes", IMAGE, max_number=3),
    layer(
        "Pipeline",
        IMAGE,
        layers=lambda layers: [layers.Rescaling(2.0), layers.BatchNormalization(), layers.RandomFlip()],
    ),
    layer("Dense", SEQUENCE, units=3, use_bias=False, activation=lambda layers: layers.LeakyReLU(0.1)),
    layer("TernaryDense", ROWS, units=3),
    layer("ReversibleEmbedding", IDS, input_dim=7, output_dim=3, tie_weights=False),
    layer("EinsumDense", SEQUENCE, equation="...c,cd->...d", output_shape=3, activation="relu"),
    layer("Embedding", IDS.astype(np.float32), input_dim=7, output_dim=3),
    layer("ReLU", SEQUENCE, max_value=1.0, negative_slope=0.1, threshold=0.3),
    layer("ReLU", SEQUENCE * 9, max_value=6.0),
    layer("ThresholdedReLU", SEQUENCE, theta=0.4),
    layer("PReLU", IMAGE, shared_axes=[1, 2]),
    layer("Softmax", IMAGE, axis=1),
    layer("Softmax", IMAGE, axis=[1, 2]),
    layer("BatchNormalization", IMAGE, axis=1, scale=False),
    layer("BatchNormalization", ROWS, center=False, renorm=True),
    layer("LayerNormalization", IMAGE, axis=[1, 3], center=False),
    layer("GroupNormalization", IMAGE, groups=4, axis=1),
    layer("GroupNormalization", IMAGE, groups=-1),
    layer("SpectralNormalization", SEQUENCE, layer=lambda layers: layers.Dense(3)),
    layer("Normalization", IMAGE, axis=(1, 3), invert=True),
    layer("Normalization", IMAGE, mean=[1, 2, 3], variance=[0.5, 1, 2]),
    layer("Conv1D", SEQUENCE, filters=6, kernel_size=3, padding="causal", dilation_rate=2),
    layer("Conv2D", IMAGE, filters=6, kernel_size=(3, 2), strides=(2, 1), groups=3, activation="softmax"),
    *in_each_rank("Conv{}Transpose", filters=2, kernel_size=2, strides=3, output_padding=0),
    layer("Conv2DTranspose", IMAGE, filters=2, kernel_size=3, strides=2, padding="same", output_padding=1),
    layer("Conv2DTranspose", IMAGE, filters=2, kernel_size=2, strides=3),
    *(layer(name, IMAGE, **FIRST) for name in ("Flatten", "UpSampling2D", "GlobalMaxPooling2D")),
    layer("GlobalAveragePooling2D", IMAGE, keepdims=True, **FIRST),
    layer("ZeroPadding2D", IMAGE, padding=((1, 0), (2, 3)), **FIRST),
    layer("Cropping2D", IMAGE, cropping=((1, 0), (0, 2))),
    layer("Cropping1D", SEQUENCE, cropping=(0, 2)),
    *(layer("UpSampling2D", IMAGE, size=(2, 3), interpolation=way) for way in ("bilinear", "bicubic", "lanczos3")),
    layer("Resizing", IMAGE, height=5, width=12, interpolation="nearest"),
    layer("CenterCrop", IMAGE, height=12, width=4),
    layer("Rescaling", integers(255, 2, 4, 4, 3, dtype=np.uint8), scale=[1, 2, 3]),
    layer("LSTM", SEQUENCE, units=3, recurrent_activation="hard_sigmoid", return_state=True, use_bias=False),
    layer("GRU", SEQUENCE, units=3, reset_after=False, unroll=True, return_sequences=True),
    layer("ConvLSTM2D", VOLUME, filters=2, kernel_size=3, strides=2, padding="same", return_sequences=True),
    *(
        layer("Bidirectional", SEQUENCE, layer=lambda layers: layers.LSTM(3, return_sequences=True), merge_mode=mode)
        for mode in ("sum", "ave", "mul", None)
    ),
    layer(
        "Bidirectional",
        SEQUENCE,
        layer=lambda layers: layers.GRU(3, return_state=True),
        backward_layer=lambda layers: layers.LSTM(2, return_state=True, go_backwards=True),
    ),
    layer("TimeDistributed", IMAGE, layer=lambda layers: layers.LSTM(2)),
    layer("Add", SEQUENCE, SEQUENCE[:, 0]),
    layer("Dot", ROWS, ROWS[::-1], axes=-1),
    layer("Dot", SEQUENCE, SEQUENCE[:, :, 0], axes=(1, 1)),
    layer("Attention", SEQUENCE, SEQUENCE[::-1], use_scale=True, score_mode="concat"),
    layer("MultiHeadAttention", IMAGE, num_heads=2, key_dim=3, value_dim=2, output_shape=(5, 2), use_bias=False),
    layer("MultiHeadAttention", IMAGE, num_heads=2, key_dim=3, attention_axes=(2,)),
    layer("GroupQueryAttention", SEQUENCE, head_dim=3, num_query_heads=2, num_key_value_heads=1, use_gate=True),
    *(layer("CategoryEncoding", IDS[:, :1], num_tokens=7, output_mode=mode) for mode in ("one_hot", "multi_hot")),
    layer("Discretization", ROWS, bin_boundaries=[-0.5, 0, 1], output_mode="count"),
    layer("MelSpectrogram", normal(2, 300), fft_length=64, sequence_length=41, window="hamming", power_to_db=False),
    *(
        layer("STFTSpectrogram", normal(2, 90, 2), frame_length=32, frame_step=16, mode=mode, expand_dims=mode == "psd")
        for mode in ("log", "psd", "imag", "stft")
    ),
    layer("IntegerLookup", IDS, vocabulary=[5, 2, 3], num_oov_indices=2, mask_token=0),
    layer("IntegerLookup", IDS, vocabulary=[5, 2, 3], invert=True),
]
STRING_LAYERS = [
    layer("Hashing", WORDS, num_bins=5, mask_value=""),
    layer("Hashing", IDS, num_bins=5, salt=[1, 2], output_mode="count"),
    layer("HashedCrossing", IDS[:, :1], WORDS[:, :1], num_bins=9),
    layer("StringLookup", WORDS, vocabulary=["a", "émeu"], num_oov_indices=3, mask_token=""),
    layer("StringLookup", WORDS, vocabulary=["a", "cat"], output_mode="multi_hot", mask_token=""),
    layer("StringLookup", WORDS, vocabulary=["a", "cat"], output_mode="tf_idf", idf_weights=[0.5, 2.0]),
    layer("StringLookup", IDS, vocabulary=["a", "cat"], invert=True),
    layer("TextVectorization", SENTENCES, vocabulary=["a", "dog", "émeu"], output_sequence_length=4),
    layer("TextVectorization", SENTENCES, vocabulary=["a", "a cat"], ngrams=2, output_mode="count"),
    layer("TextVectorization", SENTENCES, vocabulary=["a", "é", " "], split="character", standardize=None),
    layer("TextVectorization", WORDS, vocabulary=["a", "dog"], split=None, output_sequence_length=6),
]
# The classes that no row above names: inputs, cells, base classes, and those that hold Python code or other models.
COVERED_OTHERWISE = {"InputLayer", "GRUCell", "LSTMCell", "SimpleRNNCell", "StackedRNNCells"}
COVERED_OTHERWISE |= {"Equalization"}  # Keras cannot put it in a functional model, and so cannot save one.
NOT_READ = {"AbstractRNNCell", "Layer", "Wrapper", "Lambda", "DenseFeatures"}
NOT_READ |= {"FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper", "ContrastLimitedAdaptiveHistogramEqualization"}

APPLICATIONS = [
    "ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2", "InceptionV3",
    "MobileNet", "MobileNetV2",
    "MobileNetV3Small", "NASNetMobile", "RegNetY002", "ResNet50", "ResNet50V2", "ResNetRS50",
    "VGG16", "Xception",
]  # fmt: skip


def member(module, name):
    if not hasattr(module, name):
        pytest.skip(f"this version of Keras has no {name}")
    return getattr(module, name)


def agrees_once_saved(model, inputs, folder, tolerance=1e-4):
    """As a SavedModel with an open batch."""
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype, f"x{index}") for index, x in enumerate(inputs)]
    serve = tf.function(lambda *xs: {"y": model(list(xs) if xs[1:] else xs[0], training=False)}, specs, autograph=False)
    root = tf.Module()
    root.weights = list(serve.get_concrete_function().variables)
    tf.saved_model.save(root, str(folder / "model"), {"serving_default": serve})
    expected = serve(*inputs)["y"].numpy()
    for backend in backends.CHOSEN:
        run = backends.RUNNERS[backend](tfkiln.load(folder / "model"), folder)
        assert_close(run({f"x{index}": x for index, x in enumerate(inputs)})["y"], expected, tolerance, backend)


def one_layer(keras, name, inputs, options):
    if name == "SpectralNormalization" and not is_keras_3(keras):
        pytest.skip("Keras 2 cannot build this layer beside Keras 3")
    made = member(keras.layers, name)(**{key: v(keras.layers) if callable(v) else v for key, v in options.items()})
    sources = [keras.Input(x.shape[1:], dtype="string" if x.dtype == object else x.dtype.name) for x in inputs]
    given = sources if sources[1:] else sources[0]
    return keras.Model(given, made(given, given) if "Head" in name or "Query" in name else made(given))


def application(keras, name):
    return member(keras.applications, name)(weights=None, include_top=False, input_shape=(75, 75, 3))


PHOTO = integers(255, 1, 75, 75, 3).astype(np.float32)


@pytest.mark.parametrize(("name", "inputs", "options"), LAYERS)
def test_layer(keras, name, inputs, options, tmp_path):
    agrees_once_saved(one_layer(keras, name, inputs, options), inputs, tmp_path)


@pytest.mark.parametrize(("name", "inputs", "options"), LAYERS + FILE_LAYERS)
def test_layer_from_files(keras, name, inputs, options, tmp_path):
    agrees_with_keras(randomised(one_layer(keras, name, inputs, options)), inputs, tmp_path)


@pytest.mark.parametrize(("name", "inputs", "options"), STRING_LAYERS)
def test_string_layer_from_files(keras, name, inputs, options, tmp_path):
    agrees_with_keras(one_layer(keras, name, inputs, options), inputs, tmp_path, only=["reference", "native"])


def test_the_sweep_has_every_layer(keras):
    classes = {value for value in vars(keras.layers).values() if isinstance(value, type)}
    swept = {getattr(keras.layers, row.id, None) for row in LAYERS + FILE_LAYERS + STRING_LAYERS}
    assert {cls.__name__ for cls in classes - swept} - COVERED_OTHERWISE - NOT_READ == {"InputSpec"}


@pytest.mark.very_slow
@pytest.mark.parametrize("name", APPLICATIONS)
def test_application(keras, name, tmp_path):
    agrees_once_saved(application(keras, name), [PHOTO], tmp_path, tolerance=1e-3)


@pytest.mark.very_slow
@pytest.mark.parametrize("name", APPLICATIONS)
def test_application_from_files(keras, name, tmp_path):
    agrees_with_keras(calibrated(application(keras, name)), [PHOTO], tmp_path, ("keras", "h5", "json"), 1e-3)


def calibrated(model):
    """With the statistics that batch normalisation starts from, an untrained model's outputs all but vanish."""
    for member in model.layers:
        if hasattr(member, "momentum"):
            member.momentum = 0.0
    model(integers(255, 8, 75, 75, 3).astype(np.float32), training=True)
    return model
