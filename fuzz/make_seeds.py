"""Write small valid files of each kind for the fuzzer to start from: python fuzz/make_seeds.py FOLDER"""

import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf
import tf_keras

v1 = tf.compat.v1


def tf1_graph() -> bytes:
    """A branch in a loop, a reference variable, and their gradient."""
    v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        x, weight = v1.placeholder(tf.float32, [None], "x"), v1.Variable(2.0, use_resource=False)
        step = lambda y: tf.cond(y[0] > 1, lambda: y * weight, lambda: y + v1.assign_add(weight, 1))  # noqa: E731
        y = tf.while_loop(lambda y: y[0] < 9, step, [x])
        tf.identity(tf.gradients(y, x)[0], "slope")
    v1.enable_control_flow_v2()
    return graph.as_graph_def().SerializeToString()


class Model(tf.Module):
    def __init__(self) -> None:
        self.weight = tf.Variable([[1.0, 2.0], [3.0, 4.0]])

    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        while tf.reduce_sum(x) < 9:
            x = tf.nn.relu(x @ self.weight + 1)
        return x


def keras_model(package: ModuleType) -> Any:
    """Nested and shared layers, a mask, a loop, attention, images, a vocabulary and operators."""
    layers, ids, image = package.layers, package.Input([4], dtype="int32"), package.Input([6, 6, 2])
    words = layers.Embedding(5, 4, mask_zero=True)(layers.IntegerLookup(vocabulary=[7, 8])(ids))
    words = layers.Bidirectional(layers.GRU(2, return_sequences=True))(layers.MultiHeadAttention(1, 2)(words, words))
    stages = [layers.Resizing(4, 4), layers.ZeroPadding2D(), layers.Conv2D(2, 3), layers.BatchNormalization()]
    stages += [layers.Conv2DTranspose(1, 2), layers.MaxPooling2D(), layers.UpSampling2D(), layers.Reshape([4, -1])]
    shared = layers.TimeDistributed(layers.Dense(2, "softmax"))
    joined = layers.Concatenate()([shared(words * 2), shared(package.Sequential(stages)(image))])
    return package.Model([ids, image], joined[:, 1:])


def main(seeds: Path, scratch: Path) -> None:
    for target in ("checkpoint", "graph", "saved_model", "mlir", "tflite", "keras", ".weights"):
        (seeds / target).mkdir(parents=True, exist_ok=True)
    model = Model()
    tf.saved_model.save(model, str(scratch), model.__call__)
    shutil.copy(scratch / "saved_model.pb", seeds / "saved_model")
    # Hidden, because every visible folder here is fuzzed as a corpus.
    shutil.copytree(scratch / "variables", seeds / ".variables", dirs_exist_ok=True)
    shutil.copy(scratch / "variables" / "variables.index", seeds / "checkpoint")
    sliced = {"tensor_names": ["w", "w"], "shape_and_slices": ["4 0,1", "4 1,3"], "tensors": [[1], [2, 3, 4]]}
    tf.raw_ops.SaveV2(prefix=str(scratch / "sliced"), **sliced)
    shutil.copy(scratch / "sliced.index", seeds / "checkpoint")
    for package, suffix in ((keras, "weights.h5"), (tf_keras, "h5")):
        layered = keras_model(package)
        (seeds / "keras" / f"{package.__name__}.json").write_text(layered.to_json())
        layered.save_weights(str(seeds / ".weights" / f"{package.__name__}.{suffix}"))
    (seeds / "graph" / "tf1.pb").write_bytes(tf1_graph())
    mlir = tf.mlir.experimental.convert_saved_model(str(scratch), "__call__")
    (seeds / "mlir" / "model.mlir").write_text(mlir)
    (seeds / "tflite" / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(scratch)).convert())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
