#!/usr/bin/env python
"""What each kind of quantisation does to a model's TFLite file: its size, and its signal-to-noise ratio on LiteRT.

    quantisation.py FOLDER ... [--modes int8 tensorflow ...] [--time] [--keep FOLDER]

It calibrates on seeded inputs and judges on others. The mode `tensorflow` is the int8 of TensorFlow's own converter,
which is given the model with its shapes fixed; ours has them open. Files in the --keep folder are not written again.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from engines import Case, find_cases

import tfkiln
from tfkiln.analysis.noise import decibels
from tfkiln.passes.quantize import WEIGHT_BITS

CALIBRATED, JUDGED = 8, 16
SECONDS_TIMED = 1.5


def seeded_feeds(case, seed, count):
    """Like the case's first feed: new normal floats, and new integers in the same range."""
    random, (first, _) = np.random.default_rng(seed), case.calls[0]

    def like(x):
        is_float = x.dtype.kind == "f"
        fresh = random.normal(size=x.shape) if is_float else random.integers(x.min(), x.max() + 1, x.shape)
        return np.asarray(fresh, x.dtype)

    return [{name: like(x) for name, x in first.items()} for _ in range(count)]


def tensorflow_int8(case, path):
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(Case(case.folder, prefer_fixed=True).model, [case.signature])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: iter(seeded_feeds(case, 1, CALIBRATED))
    path.write_bytes(converter.convert())


def write(case, mode, path):
    """The file is left empty if TensorFlow's converter fails, which it may do by crashing."""
    if mode == "tensorflow":
        process = multiprocessing.get_context("spawn").Process(target=tensorflow_int8, args=(case, path))
        process.start()
        process.join()
        path.touch()
    else:
        calibration = seeded_feeds(case, 1, CALIBRATED) if mode in ("int8", "int16") else ()
        model = tfkiln.load(case.model, signature=case.signature)
        model.convert(path, quantize=None if mode == "float32" else mode, calibration=calibration)


def float_outputs(runner, feeds):
    return [x for feed in feeds for _, x in sorted(runner(**feed).items()) if x.dtype.kind == "f"]


def median_seconds(runners, feed):
    """The runners take turns, so that all meet the same noise."""
    times, end = {mode: [] for mode in runners}, time.perf_counter() + SECONDS_TIMED
    while time.perf_counter() < end:
        for mode, runner in runners.items():
            runner(**feed)
            start = time.perf_counter()
            runner(**feed)
            times[mode].append(time.perf_counter() - start)
    return {mode: np.median(seconds) for mode, seconds in times.items()}


def measure(case, modes, folder, timed):
    paths = {mode: folder / f"{case.folder.name}.{mode}.tflite" for mode in ["float32", *modes]}
    for mode, path in paths.items():
        if not path.exists():
            write(case, mode, path)
    sizes = {mode: size for mode, path in paths.items() if (size := path.stat().st_size)}
    runners = {mode: Interpreter(str(paths[mode])).get_signature_runner(case.signature) for mode in sizes}
    feeds = seeded_feeds(case, 2, JUDGED)
    exact = float_outputs(runners.pop("float32"), feeds)
    cells = {
        mode: f"{sizes[mode] / sizes['float32']:.1%} {decibels(exact, float_outputs(runner, feeds)):5.1f} dB"
        for mode, runner in runners.items()
    }
    for mode, seconds in median_seconds(runners, feeds[0]).items() if timed else ():
        cells[mode] += f" {seconds * 1e3:8.4g} ms"
    return [cells.get(mode, "fails") for mode in modes]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--modes", nargs="+", choices=[*WEIGHT_BITS, "tensorflow"], default=list(WEIGHT_BITS))
    parser.add_argument("--time", action="store_true", help="add the median time of a call, on one thread")
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()

    def show(name, cells):
        print(f"{name:20}", *(cell.rjust(28 if args.time else 16) for cell in cells), flush=True)

    show("", args.modes)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for case in find_cases(args.folders):
            show(case.folder.name, measure(case, args.modes, folder, args.time))


if __name__ == "__main__":
    main()
