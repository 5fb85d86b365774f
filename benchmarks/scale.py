#!/usr/bin/env python
"""How compile time and memory grow with a graph's length, and how much memory a 3 GB model takes to convert.

    scale.py nodes
    scale.py weights [GIGABYTES]

Memory is the peak of anonymous pages, so the mapped model file does not count.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tfkiln.formats.protos import message_class

FLOAT = 1
WIDTH = 4096


def convert(model, *options):
    """Seconds and peak megabytes of a whole `tfkiln convert` process."""
    command = [sys.executable, "-m", "tfkiln", "convert", str(model), *options, "-o", f"{model}.tflite"]
    start, peak, process = time.perf_counter(), 0, psutil.Popen(command)
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - start, peak / 1e6


def long_graph(count):
    graph = message_class("GraphDef")()
    source = graph.node.add(name="n0", op="Placeholder")
    source.attr["dtype"].type = FLOAT
    for size in (-1, 16):
        source.attr["shape"].shape.dim.add(size=size)
    for index in range(1, count):
        op, arity = [("Tanh", 1), ("AddV2", 2), ("Sigmoid", 1), ("Mul", 2)][index % 4]
        inputs = [f"n{index - 1}", f"n{max(index - 3, 0)}"][:arity]
        graph.node.add(name=f"n{index}", op=op, input=inputs).attr["T"].type = FLOAT
    return graph.SerializeToString()


def nodes(scratch):
    for count in (10_000, 100_000):
        path = scratch / f"{count}.pb"
        path.write_bytes(long_graph(count))
        seconds, megabytes = convert(path, "--output", f"n{count - 1}:0")
        print(f"{count:7} nodes {seconds:6.1f} s {megabytes:6.0f} MB")


def wide_layers(gigabytes):
    layer = np.random.default_rng(0).normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32)
    return (layer * (1 + index / 1000) for index in range(round(gigabytes * 1e9 / layer.nbytes)))


def save_wide_model(path, gigabytes):
    import tensorflow as tf

    module = tf.Module()
    module.layers = list(map(tf.Variable, wide_layers(gigabytes)))

    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH])])
    def serve(x):
        for weights in module.layers:
            x = tf.tanh(x @ weights)
        return {"y": x}

    tf.saved_model.save(module, path, signatures=serve)


def error_on_litert(path, gigabytes):
    """Without XNNPACK, which would copy every weight."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    x = np.ones((1, WIDTH), np.float32)
    got = Interpreter(str(path), experimental_op_resolver_type=plain).get_signature_runner()(x=x)["y"]
    for layer in wide_layers(gigabytes):
        x = np.tanh(x @ layer)
    return np.abs(got - x).max()


def weights(scratch, gigabytes="3"):
    subprocess.run([sys.executable, __file__, "save", str(scratch / "wide"), gigabytes], check=True)
    seconds, megabytes = convert(scratch / "wide")
    error = error_on_litert(scratch / "wide.tflite", float(gigabytes))
    print(f"{gigabytes} GB of weights {seconds:6.1f} s {megabytes:6.0f} MB; on LiteRT it is off by {error:.1e}")


if __name__ == "__main__":
    what, *rest = sys.argv[1:]
    if what == "save":
        save_wide_model(rest[0], float(rest[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            {"nodes": nodes, "weights": weights}[what](Path(folder), *rest)
