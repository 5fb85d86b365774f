"""Write small valid files of each kind for the fuzzer to start from: python fuzz/make_seeds.py FOLDER"""

import shutil
import sys
import tempfile
from pathlib import Path

import tensorflow as tf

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


def main(seeds: Path, scratch: Path) -> None:
    for target in ("checkpoint", "graph", "saved_model", "mlir", "tflite"):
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
    (seeds / "graph" / "tf1.pb").write_bytes(tf1_graph())
    mlir = tf.mlir.experimental.convert_saved_model(str(scratch), "__call__")
    (seeds / "mlir" / "model.mlir").write_text(mlir)
    (seeds / "tflite" / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(scratch)).convert())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
