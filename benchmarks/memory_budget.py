#!/usr/bin/env python
"""What a memory budget costs: the gradient of a case with respect to all its kernels, in native code.

    memory_budget.py CASE_FOLDER SHARE BATCH [LENGTH]

The budget is SHARE of the arena that the gradient has without one. Beside each planned arena is what the C library's
allocator has handed out after the calls, which needs glibc.
"""

import ctypes
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from engines import THREADS, Case

import tfkiln
from tfkiln.backends.native.target import Native

ROUNDS = 3


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    counts = mallinfo().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


def settled(run, feed):
    """The results, and the bytes that stay allocated once the second call has gathered the arena."""
    dict(run.variables)
    before, results = allocated_bytes(), run(feed)
    run(feed)
    return results, allocated_bytes() - before - sum(array.nbytes for array in results.values())


def seconds_of(run, feed):
    start = time.perf_counter()
    run(feed)
    return time.perf_counter() - start


def main(folder, share, *sizes):
    case, sizes = Case(Path(folder)), tuple(map(int, sizes))
    feed = {name: np.resize(x, sizes + x.shape[len(sizes) :]) for name, x in case.calls[0][0].items()}
    model = tfkiln.load(case.model, shapes={name: x.shape for name, x in feed.items()})
    gradient = model.gradient(wrt=[name for name in model._module.variables if name.endswith("kernel")])
    arena = Native(threads=THREADS).footprint(gradient._core())
    budgets = [None, int(float(share) * arena)]
    runs = [gradient.compile("native", threads=THREADS, memory_budget=each) for each in budgets]
    results, held = zip(*(settled(run, feed) for run in runs), strict=True)
    times = zip(*([seconds_of(run, feed) for run in runs] for _ in range(ROUNDS)), strict=True)
    for budget, size, seconds in zip(budgets, held, times, strict=True):
        planned = f"budget {budget / 1e6:.1f} MB" if budget else f"no budget, arena {arena / 1e6:.1f} MB"
        print(f"{planned}: {size / 1e6:.1f} MB held, {statistics.median(seconds):.3f} s")
    error = max(np.abs(results[1][name] - want).max() / np.abs(want).max() for name, want in results[0].items())
    print(f"the largest relative difference is {error:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
