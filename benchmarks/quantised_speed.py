#!/usr/bin/env python
"""How much faster the native back end runs a model once it is quantised.

    quantised_speed.py FOLDER ... --modes int8 int8-weights ... [--at-least RATIO] [--seconds S]

Times the first call's feed. Float32 and the modes take turns, so that drift in the machine's speed hits all alike.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

from engines import find_cases

import tfkiln
from tfkiln.passes.quantize import INTEGER_MODES, WEIGHT_BITS

CALLS_PER_TURN = 3


def latencies(case, modes, seconds):
    """Of float32, then of each mode. The feed also calibrates, which speed does not depend on."""
    model, (feed, _) = tfkiln.load(case.model, signature=case.signature), case.calls[0]
    runs = [
        model.compile("native", quantize=mode, calibration=[feed] * (mode in INTEGER_MODES)) for mode in (None, *modes)
    ]
    times, deadline = [[] for _ in runs], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for run, samples in zip(runs, times, strict=True):
            run(feed)  # Its threads wake, and those of the one before go to sleep.
            for _ in range(CALLS_PER_TURN):
                start = time.perf_counter()
                run(feed)
                samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--modes", nargs="+", choices=WEIGHT_BITS, required=True)
    parser.add_argument("--at-least", type=float, default=0.0, help="the speed-up that each mode must reach")
    parser.add_argument("--seconds", type=float, default=5.0, help="how long to time each model for")
    args = parser.parse_args()
    print(f"{'ms':20} {'float32':>9}", *(f"{mode:>16}" for mode in args.modes))
    ratios = []
    for case in find_cases(args.folders):
        plain, *quantized = latencies(case, args.modes, args.seconds)
        ratios += [plain / seconds for seconds in quantized]
        cells = (f"{1e3 * seconds:9.2f} {plain / seconds:5.2f}x" for seconds in quantized)
        print(f"{case.folder.name:20} {1e3 * plain:9.2f}", *cells, flush=True)
    return 0 if ratios and min(ratios) >= args.at_least else 1


if __name__ == "__main__":
    sys.exit(main())
