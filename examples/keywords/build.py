"""From a Keras file to a Cortex-M4 image, which the emulator then runs.

python build.py [FOLDER]
"""

import subprocess
import sys
import wave
from pathlib import Path

import numpy as np

import tfkiln

HERE = Path(__file__).parent.resolve()
folder = Path(sys.argv[1] if sys.argv[1:] else "build/keywords")
folder.mkdir(parents=True, exist_ok=True)

clips = {}
for path in sorted(HERE.glob("clips/*.wav")):
    with wave.open(str(path)) as file:
        clips[path.stem] = np.frombuffer(file.readframes(file.getnframes()), np.uint8)

tfkiln.load(HERE / "model.keras", shapes={"audio": [1, 8000, 1]}).convert(
    folder / "spotter",
    to="c",
    triple="thumbv7em-none-eabihf",
    quantize="int8",
    calibration=[(np.float32(samples).reshape(1, -1, 1) - 128) / 128 for samples in clips.values()],
    integer_only=True,
    io_type="int8",
)

rows = "".join(f'{{"{name}", {{{",".join(map(str, samples))}}}}},\n' for name, samples in clips.items())
(folder / "clips.h").write_text(
    f"static const struct {{ const char *name; uint8_t samples[8000]; }} clips[] = {{\n{rows}}};\n"
)

compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "thumb-freestanding-eabihf", "-mcpu=cortex_m4+vfp4d16sp"]
sources = [HERE / "main.c", HERE / "board/start.c", "spotter/libspotter.a"]
link = ["-Os", "-I.", "-Ispotter", f"-T{HERE / 'board/memory.ld'}", "-o", "image"]
subprocess.run([*compiler, *sources, *link], cwd=folder, check=True)

board = ["-M", "mps2-an386", "-display", "none", "-nodefaults", "-semihosting"]
subprocess.run(["qemu-system-arm", *board, "-kernel", "image"], cwd=folder, check=True)
