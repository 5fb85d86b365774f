#!/usr/bin/env python
"""WebAssembly builds under Node, against ONNX Runtime Web's WebAssembly back end. Each has one thread.

    npm install --prefix MODULES onnxruntime-web
    wasm.py FOLDER ... --modules MODULES

Both must give the recorded answer to a case's first call. ONNX Runtime gets the model with its shapes pinned.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from engines import Case, _converted_once, _onnx_convert, find_cases

import tfkiln


def race(case, modules, folder):
    feed, expected = case.calls[0]
    tfkiln.load(case.model, **case.selection).convert(folder / "net", to="c", triple="wasm32-wasi")
    job = {
        "library": str(folder / "net"),
        "modules": str(modules.resolve()),
        "onnx": str(_converted_once(Case(case.folder, prefer_fixed=True), ".onnx", _onnx_convert)),
        "feed": {
            name: {"type": x.dtype.name, "shape": x.shape, "data": x.ravel().tolist()} for name, x in feed.items()
        },
    }
    script = Path(__file__).with_suffix(".mjs")
    report = json.loads(subprocess.check_output(["node", script], input=json.dumps(job), text=True))
    for engine, (_, outputs) in report.items():
        arrays = {name: np.asarray(outputs[name], like.dtype).reshape(like.shape) for name, like in expected.items()}
        if why := case.difference(expected, arrays):
            sys.exit(f"{engine} is wrong on {case.folder.name}: {why}")
    return [milliseconds for milliseconds, _ in report.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--modules", type=Path, required=True)
    args, ratios = parser.parse_args(), []
    print(f"{'ms':20} {'tfkiln':>9} {'ORT Web':>9}")
    for case in find_cases(args.folders):
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = race(case, args.modules, Path(scratch))
        ratios.append(theirs / ours)
        print(f"{case.folder.name:20} {ours:9.3f} {theirs:9.3f}  {ratios[-1]:.2f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
