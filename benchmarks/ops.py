#!/usr/bin/env python
"""Time single ops on the native back end against the faster of TensorFlow and NumPy.

    ops.py [WORD ...] [--at-least MEAN] [--worst RATIO] [--threads N]

With words, only the ops whose names contain one of them run; --list shows the names. tfkiln takes and gives NumPy
arrays, and has its first axis open. TensorFlow gets fixed shapes and tensors that are already its own, and the better
of eager and graph mode counts. Each ratio is (best other / tfkiln), and a wrong answer scores 0. The last column is
the share of this machine's arithmetic or memory peak, whichever is the larger.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from op_cases import CASES

import tfkiln
from tfkiln.analysis.work import Work, count_work
from tfkiln.backends.native.peaks import Peaks
from tfkiln.reports.benchmark import median_seconds
from tfkiln.reports.layer_profile import core_function, executions

ROUNDS, SECONDS_PER_ROUND = 2, 0.04
SECONDS_FOR_BLAS_TO_SETTLE = 0.15  # Its threads spin for a while before they sleep.
TOLERANCES = {"float16": 2e-2, "float32": 2e-4, "complex64": 2e-4}


def load(function, arrays, folder):
    """Through a GraphDef. Inputs that have the first one's first size share it as an open size."""
    batch = len(arrays[0])
    with tf.Graph().as_default() as graph:
        shapes = [[None if len(x) == batch else len(x), *x.shape[1:]] for x in arrays]
        inputs = [tf.compat.v1.placeholder(x.dtype, shapes[at], f"x{at}") for at, x in enumerate(arrays)]
        tf.identity(function(*inputs), "y")
    path = Path(folder) / "op.pb"
    path.write_bytes(graph.as_graph_def().SerializeToString())
    named = {x.name: ",".join(str(size or "batch") for size in x.shape) for x in inputs}
    return tfkiln.load(path, outputs=["y:0"], shapes=named), dict(zip(named, arrays, strict=True))


def is_right(got, want):
    if got.shape != want.shape or want.dtype.kind not in "fc":
        return np.array_equal(got, want)
    tolerance = TOLERANCES.get(want.dtype.name, 1e-9)
    return np.allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).mean(dtype=np.float64))


def measure(name, threads, folder):
    """The seconds of each engine, whether tfkiln is right, and the op's work."""
    case, random = CASES[name], np.random.default_rng(0)
    arrays = [make(random) for make in case.inputs]
    tensors = list(map(tf.constant, arrays))
    model, feed = load(case.tensorflow, arrays, folder)
    run = model.compile("native", threads=threads)
    graph = tf.function(lambda *xs: case.tensorflow(*xs), autograph=False).get_concrete_function(*tensors)
    calls = {"tfkiln": lambda: run(feed), "graph": lambda: graph(*tensors), "eager": lambda: case.tensorflow(*tensors)}
    if case.numpy:
        calls["numpy"] = lambda: case.numpy(*arrays)
    right = not run.host_ops and is_right(run(feed)["y:0"], graph(*tensors).numpy())
    seconds = {}
    for _ in range(ROUNDS):
        for engine, call in calls.items():
            if seconds.get(engine, 0) < 3 * min(seconds.values(), default=1) or engine == "tfkiln":
                seconds[engine] = min(seconds.get(engine, np.inf), median_seconds(call, SECONDS_PER_ROUND))
        time.sleep(SECONDS_FOR_BLAS_TO_SETTLE if case.numpy and "matmul" in name else 0)
    work = count_work(executions(*core_function(model, feed)), lambda op: "").get("", Work())
    return seconds, right, work


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--threads", type=int, help="for tfkiln alone; use taskset to limit every engine")
    parser.add_argument("--at-least", type=float, default=0, help="fail if the geometric mean is below this")
    parser.add_argument("--worst", type=float, default=0, help="fail if any ratio is below this")
    options = parser.parse_args()
    names = [name for name in CASES if not options.words or any(word in name for word in options.words)]
    if options.list or not names:
        print("\n".join(names) or "No op's name has any of those words; --list shows the names.")
        return not names
    peaks, ratios = Peaks(options.threads), {}
    print(f"{'microseconds':58}{'tfkiln':>8}{'tf':>8}{'numpy':>8}{'ratio':>7}  share of peak")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            seconds, right, work = measure(name, options.threads, folder)
        ours = seconds.pop("tfkiln")
        ratios[name] = min(seconds.values()) / ours if right else 0
        times = ours, min(seconds["graph"], seconds["eager"]), seconds.get("numpy")
        columns = "".join(f"{each * 1e6:8.0f}" if each else f"{'-':>8}" for each in times)
        share = peaks.share(work, ours)
        print(f"{name:58}{columns}{ratios[name]:7.2f}  {share.fraction:4.0%} of {share.limit}", flush=True)
    mean = statistics.geometric_mean(ratios.values()) if all(ratios.values()) else 0
    worst = sorted(ratios, key=ratios.get)[:5]
    print("lowest: " + "; ".join(f"{name} {ratios[name]:.2f}" for name in worst))
    print(f"geometric mean of {len(ratios)} ops: {mean:.2f}")
    return mean < options.at_least or ratios[worst[0]] < options.worst


if __name__ == "__main__":
    sys.exit(main())
