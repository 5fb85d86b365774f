#!/usr/bin/env python
"""Models in int8 on an emulated Cortex-M4: their code, their RAM and the instructions of a call.

    cortex_m.py FOLDER ...

A `.tflite` case is taken as it is, and any other is quantised to integers only. Each call must give the very levels
that the same library gives on this machine. It needs Zig and qemu-system-arm. With tflite-micro installed, the last
column is the smallest arena in which TFLite Micro runs the same model here, where pointers take 64 bits.
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from engines import find_cases

import tfkiln
from tfkiln.backends.native.export.sizes import flash_and_ram

BOARD = Path(__file__).parent.parent.resolve() / "examples/keywords/board"
CALIBRATED_ON, CALLS = 16, 3

PROGRAM = """
#include "board.h"
#include "net.h"

static const {element} inputs[][{size}] = {{{inputs}}};
static char workspace[NET_WORKSPACE_BYTES(1)];

static void print(int32_t number) {{
    char digits[13] = "            ";
    for (int32_t at = 10, rest = number < 0 ? -number : number; at == 10 || rest; rest /= 10) {{
        digits[at--] = '0' + rest % 10;
        digits[at] = number < 0 ? '-' : ' ';
    }}
    board_print(digits);
}}

int main(void) {{
    net_model *model;
    if (net_create(&(net_options){{.workspace = workspace, .workspace_bytes = sizeof workspace}}, &model)) return 1;
    print(sizeof workspace);
    for (size_t call = 0; call < sizeof inputs / sizeof *inputs; call++) {{
        net_serving_default_outputs out;
        const uint32_t start = board_nanoseconds();
        const net_serving_default_inputs in = {{{{inputs[call], {{{shape}}}}}}};
        if (net_run_serving_default(model, &in, &out)) return 2;
        print(board_nanoseconds() - start);
        for (int i = 0; i < {results}; i++) print((*(const {result} **)&out)[i]);
    }}
    return 0;
}}
"""

ON_MICRO = """
import sys
from tflite_micro.python.tflite_micro.runtime import Interpreter
Interpreter.from_file(sys.argv[1], arena_size=int(sys.argv[2])).invoke()
"""


def listed(array):
    return ",".join(map(str, np.ravel(array)))


def smallest_arena(file):
    low, high = 0, 1 << 19
    while high - low > 256:
        middle = (low + high) // 2
        fits = subprocess.run([sys.executable, "-c", ON_MICRO, file, str(middle)], capture_output=True).returncode == 0
        low, high = (low, middle) if fits else (middle, high)
    return high


def measure(case, folder):
    ((name, first),), is_file = case.calls[0][0].items(), case.model.endswith(".tflite")
    model, feeds = tfkiln.load(case.model, shapes={name: first.shape}), [feed for feed, _ in case.calls]
    narrow = {"quantize": "int8", "integer_only": True, "io_type": "int8", "calibration": feeds[:CALIBRATED_ON]}
    narrow = {} if is_file else narrow
    model.convert(folder / "net", to="c", triple="thumbv7em-none-eabihf", **narrow)
    model.convert(folder / "host", to="c", cpu="native", **narrow)

    inputs = [feed[name] for feed in feeds[-CALLS:]]
    if first.dtype.kind == "f":  # Any levels serve to compare two builds.
        inputs = [np.clip(x * 32, -128, 127).astype(np.int8) for x in inputs]
    host = tfkiln.load_library(folder / "host")
    wanted = np.stack([next(iter(host({name: x}).values())).ravel() for x in inputs])
    source = PROGRAM.format(
        element=f"{inputs[0].dtype}_t",
        size=first.size,
        inputs=",".join(f"{{{listed(x)}}}" for x in inputs),
        shape=listed(first.shape),
        result=f"{wanted.dtype}_t",
        results=wanted.shape[1],
    )
    (folder / "main.c").write_text(source)
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "thumb-freestanding-eabihf", "-Os"]
    flags = ["-mcpu=cortex_m4+vfp4d16sp", "-Inet", f"-I{BOARD}", f"-T{BOARD / 'memory.ld'}", "-o", "image"]
    subprocess.run([*compiler, *flags, "main.c", BOARD / "start.c", "net/libnet.a"], cwd=folder, check=True)
    board = ["-M", "mps2-an386", "-display", "none", "-nodefaults", "-semihosting", "-icount", "shift=0"]
    done = subprocess.run(["qemu-system-arm", *board, "-kernel", "image"], cwd=folder, capture_output=True, check=True)

    workspace, *numbers = (int(word) for word in done.stderr.split() if word.lstrip(b"-").isdigit())
    calls, weights = np.reshape(numbers, (len(inputs), -1)), (folder / "net/net.weights").stat().st_size
    code = flash_and_ram(folder / "image")[0] - weights - sum(x.nbytes for x in inputs)
    row = {"code": code, "weights": weights, "RAM": workspace, "instructions": int(np.median(calls[:, 0]))}
    row["levels off"] = int(np.abs(calls[:, 1:] - wanted).max())
    if importlib.util.find_spec("tflite_micro"):
        if not is_file:
            model.convert(folder / "model.tflite", profile="micro", **narrow)
        row["Micro's arena"] = smallest_arena(case.model if is_file else folder / "model.tflite")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    wrong = False
    for case in find_cases(parser.parse_args().folders):
        with tempfile.TemporaryDirectory() as scratch:
            row = measure(case, Path(scratch))
        print(f"{case.folder.name:20}", *(f"{name} {figure:<9}" for name, figure in row.items()), flush=True)
        wrong |= row["levels off"] > 0
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
