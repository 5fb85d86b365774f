"""Keras 2 and Keras 3 preprocessing layers, exported inside a model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support.serving import serves_alike, texts
from support.sessions import quick_on_reference  # noqa: F401

CORPUS = ["The quick brown fox.", "the lazy dog, the end", "Füchse & Hunde!", "a b c a b"]
LINES = [texts("the QUICK dog!", "", "  füchse  unknown words here and more ")[:, None], texts("")[:, None]]
WORDS = [texts("oak", "", "yew", "elm", "oak", "ëlm").reshape(3, 2), texts("fir", "fir")[None]]
IDS = [np.array([[3, 40], [0, -1], [7, 3]]), np.array([[1, 1]])]
SMALL_IDS = [np.array([[3, 1], [0, 0], [2, 3]]), np.array([[1, 1]])]
NUMBERS = [np.float32([[-2, 0.5], [0, 1], [9, 0.25]]), np.float32([[1, 1]])]
TREES = ["oak", "elm", "fir"]


def adapted(layer, data):
    layer.adapt(data)
    return layer


def vectorised(**options):
    return lambda layers, x: adapted(layers.TextVectorization(**options), CORPUS)(x), LINES


def layer(name, inputs, **options):
    return lambda layers, x: getattr(layers, name)(**options)(x), inputs


def embedded_text(layers, x):
    ids = adapted(layers.TextVectorization(max_tokens=9), CORPUS)(x)
    return layers.Dense(2)(layers.GRU(3)(layers.Embedding(9, 4, mask_zero=True)(ids)))


def crossed(**options):
    return lambda layers, x: layers.HashedCrossing(11, **options)((x[:, :1], x[:, 1:]))


CASES = {
    "text as ids": vectorised(output_sequence_length=5),
    "text as n-grams": vectorised(ngrams=3),
    "text as characters": vectorised(split="character", standardize="lower", pad_to_max_tokens=True, max_tokens=12),
    "text as counts": vectorised(output_mode="count", ngrams=(1, 2)),
    "text as tf-idf": vectorised(output_mode="tf_idf"),
    "text as multi-hot": vectorised(output_mode="multi_hot", standardize=None, split=None),
    "text into a GRU": (embedded_text, [LINES[0], texts("a")[:, None]]),
    "strings as ids": layer("StringLookup", WORDS, vocabulary=TREES, num_oov_indices=3, mask_token=""),
    "strings as one-hot": layer("StringLookup", [x[:, :1] for x in WORDS], vocabulary=TREES, output_mode="one_hot"),
    "strings as counts": layer("StringLookup", WORDS, vocabulary=TREES, output_mode="count"),
    "strings with no room": layer("StringLookup", WORDS[1:], vocabulary=TREES, num_oov_indices=0),
    "ids as strings": layer("StringLookup", IDS, vocabulary=TREES, invert=True),
    "integers as ids": layer("IntegerLookup", IDS, vocabulary=[3, 7, 40], num_oov_indices=2, mask_token=0),
    "integers as tf-idf": (
        lambda layers, x: layers.IntegerLookup(vocabulary=[3, 7], idf_weights=[0.5, 2], output_mode="tf_idf")(x),
        IDS,
    ),
    "hashed strings": layer("Hashing", WORDS, num_bins=7, mask_value=""),
    "salted integers": layer("Hashing", IDS, num_bins=7, salt=[3, 5], output_mode="multi_hot"),
    "categories as counts": layer("CategoryEncoding", SMALL_IDS, num_tokens=4, output_mode="count"),
    "categories as multi-hot": layer("CategoryEncoding", SMALL_IDS, num_tokens=4, output_mode="multi_hot"),
    "bins": layer("Discretization", NUMBERS, bin_boundaries=[0.0, 0.5, 1.0]),
    "adapted bins": (
        lambda layers, x: adapted(layers.Discretization(num_bins=3, output_mode="count"), NUMBERS[0])(x),
        NUMBERS,
    ),
    "normalised": (lambda layers, x: adapted(layers.Normalization(), NUMBERS[0])(x), NUMBERS),
    "crossed strings": (crossed(), WORDS),
    "crossed integers": (crossed(output_mode="one_hot"), IDS),
}


def export(library, build, sample, folder):
    dtype = tf.constant(sample).dtype
    x = library.Input(sample.shape[1:], dtype=dtype.name, name="x")
    model = library.Model(x, build(library.layers, x))
    if library is keras:
        model.export(folder, verbose=False)
    else:
        model.save(folder, save_format="tf")


@pytest.mark.slow
@pytest.mark.parametrize("library", [tf_keras, keras], ids=["2", "3"])
@pytest.mark.parametrize("name", CASES)
def test_layer(name, library, tmp_path):
    build, inputs = CASES[name]
    export(library, build, inputs[0], tmp_path)
    serves_alike(tmp_path, *({"x": x} for x in inputs))


def test_a_feature_space(quick_on_reference, tmp_path):  # noqa: F811
    space = keras.utils.FeatureSpace(
        {
            "tree": "string_categorical",
            "site": "string_hashed",
            "rings": "integer_categorical",
            "girth": "float_discretized",
        },
        crosses=[("tree", "girth")],
        output_mode="concat",
    )
    data = {
        "tree": WORDS[0][:, :1],
        "site": WORDS[0][:, 1:],
        "rings": np.int32(IDS[0][:, :1]),
        "girth": NUMBERS[0][:, :1],
    }
    space.adapt(tf.data.Dataset.from_tensor_slices(data).batch(2))
    keras.Model(space.get_inputs(), keras.layers.Dense(2)(space.get_encoded_features())).export(tmp_path, verbose=False)
    serves_alike(tmp_path, data, {name: column[:1] for name, column in data.items()})
