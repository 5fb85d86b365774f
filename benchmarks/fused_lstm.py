"""An LSTM on LiteRT as the fused op and as a loop, by its width: python benchmarks/fused_lstm.py"""

import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import tfkiln

WIDTHS = (32, 64, 128, 256)
BATCHES = (1, 16)
STEPS = 100


def save_model(units, folder):
    import tensorflow as tf

    kernel, recurrent = np.random.default_rng(0).normal(size=(2, units, 4 * units)).astype(np.float32) / units

    def cell(state, x):
        entering, forget, candidate, output = tf.split(x @ kernel + state[0] @ recurrent + 0.1, 4, 1)
        memory = tf.sigmoid(forget) * state[1] + tf.sigmoid(entering) * tf.tanh(candidate)
        return tf.sigmoid(output) * tf.tanh(memory), memory

    @tf.function(input_signature=[tf.TensorSpec([None, None, units])], autograph=False)
    def layer(x):
        return tf.scan(cell, x, (tf.zeros(tf.shape(x)[1:]),) * 2)[0]

    tf.saved_model.save(tf.Module(), folder, layer)


def runner(folder, fused):
    path = folder / f"{fused}.tflite"
    tfkiln.load(folder).convert(path, fuse_lstm=fused)
    return Interpreter(str(path)).get_signature_runner()


def main():
    print(f"| Units | {' | '.join(f'Batch {batch}: fused, loop (ms)' for batch in BATCHES)} |")
    print("|---" * (1 + len(BATCHES)) + "|")
    for units in WIDTHS:
        with tempfile.TemporaryDirectory() as scratch:
            save_model(units, Path(scratch))
            runs, cells = [runner(Path(scratch), fused) for fused in (True, False)], []
            for batch in BATCHES:
                x = np.ones((STEPS, batch, units), np.float32)
                seconds = [min(timeit.repeat(partial(run, x=x), number=1, repeat=15)) for run in runs]
                cells.append(", ".join(f"{1e3 * each:.2f}" for each in seconds))
            print(f"| {units} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
