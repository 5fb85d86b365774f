"""The compilers and vector widths that the C kernels are tested with."""

import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

import tfkiln

KERNELS = Path(tfkiln.__file__).parent / "backends" / "native" / "kernels"
SUPPORT = KERNELS.with_name("support")
INCLUDES = [f"-I{KERNELS}", f"-I{SUPPORT}"]
WARNINGS = ["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-Wno-psabi"]
SANITIZED = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
IS_X86 = platform.machine() == "x86_64"
HOST = "-march=native" if IS_X86 else "-mcpu=native"
NO_AVX512, NO_VNNI = ["-mno-avx512f"] * IS_X86, ["-mno-avx512vnni"] * IS_X86


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    flags: tuple[str, ...]
    emulator: tuple[str, ...] = ()

    def run(self, folder, files, *arguments):
        """Build a program and run it in `folder`. Both must succeed."""
        for tool in (self.compiler, *self.emulator):
            if not shutil.which(tool):
                pytest.skip(f"{tool} is not installed")
        build = [self.compiler, *WARNINGS, *self.flags, *INCLUDES, *files, "-o", "program", "-pthread", "-lm"]
        for command in (build, [*self.emulator, "./program", *arguments]):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stdout + done.stderr


TOOLCHAINS = {
    "host": Toolchain("cc", ("-O2", HOST)),
    "portable": Toolchain("cc", ("-O1", "-DKILN_LANES=4", "-ffp-contract=off")),
    "narrow": Toolchain("cc", ("-O1", HOST, *NO_AVX512)),
    "wide": Toolchain("cc", ("-O1", HOST, *NO_AVX512, "-DKILN_LANES=16")),
    "no_vnni": Toolchain("cc", ("-O1", HOST, *NO_VNNI)),
    "neon": Toolchain("aarch64-linux-gnu-gcc", ("-O1", "-static"), ("qemu-aarch64",)),
    "neon_dot": Toolchain("aarch64-linux-gnu-gcc", ("-O1", "-static", "-march=armv8.2-a+dotprod"), ("qemu-aarch64",)),
    "clang": Toolchain("clang", ("-O2", HOST)),
    "sanitized_portable": Toolchain("cc", ("-O0", "-g", "-DKILN_LANES=4", *SANITIZED)),
    "sanitized": Toolchain("cc", ("-O0", "-g", HOST, *SANITIZED)),
}
