#!/usr/bin/env python
"""What a memory budget costs: the gradient of a case with respect to all its kernels, in native code.

    memory_budget.py CASE_FOLDER SHARE BATCH [LENGTH]

The budget is SHARE of the arena that the gradient has without one. The outputs are weighed by seeded numbers,
since the plain sum of a normalised output has no gradient.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from engines import THREADS, Case

import tfkiln
from tfkiln.backends.native.target import Native

ROUNDS = 9


def seconds_of(run, feed):
    start = time.perf_counter()
    run(feed)
    return time.perf_counter() - start


def main(folder, share, *sizes):
    case, sizes = Case(Path(folder)), tuple(map(int, sizes))
    feed = {name: np.resize(x, sizes + x.shape[len(sizes) :]) for name, x in case.calls[0][0].items()}
    model = tfkiln.load(case.model, shapes={name: x.shape for name, x in feed.items()})
    kernels = [name for name in model._module.variables if name.endswith("kernel")]
    gradient, random = model.gradient(wrt=kernels, output_gradients=True), np.random.default_rng(0)
    feed |= {f"grad_{name}": random.standard_normal(y.shape, y.dtype) for name, y in model.compile()(feed).items()}
    arena = Native(threads=THREADS).footprint(gradient._core())
    budgets = [None, int(float(share) * arena)]
    runs = [gradient.compile("native", threads=THREADS, memory_budget=each) for each in budgets]
    results = [run(feed) for run in runs]
    times = zip(*([seconds_of(run, feed) for run in runs] for _ in range(ROUNDS)), strict=True)
    for budget, seconds in zip(budgets, times, strict=True):
        planned = f"budget {budget / 1e6:.1f} MB" if budget else f"no budget, arena {arena / 1e6:.1f} MB"
        print(f"{planned}: {statistics.median(seconds):.3f} s")
    error = max(np.abs(results[1][name] - want).max() / np.abs(want).max() for name, want in results[0].items())
    print(f"the largest relative difference is {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
