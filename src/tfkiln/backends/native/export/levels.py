"""The levels of a processor architecture that a C library is compiled for. `support/levels.h` recognises them."""

import platform
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    """With a `macro`, a level is worth compiling only if the library's sources ask for that macro."""

    name: str
    gcc_flags: str
    zig_flags: str
    macro: str = ""

    @property
    def identifier(self) -> str:
        return self.name.replace("-", "_")

    def flags(self, is_zig: bool) -> str:
        return self.zig_flags if is_zig else self.gcc_flags


# The features are spelt out, because GCC has names for the levels only from version 11 on.
_V2 = "-march=x86-64 -msse4.2 -mpopcnt"
_V3 = f"{_V2} -mavx2 -mfma -mf16c -mbmi -mbmi2"
_V4 = f"{_V3} -mavx512f -mavx512bw -mavx512cd -mavx512dq -mavx512vl"

LEVELS = {
    "x86_64": [
        Level("x86-64", "-march=x86-64", "-mcpu=x86_64"),
        Level("x86-64-v2", _V2, "-mcpu=x86_64_v2", "__SSE4_2__"),
        Level("x86-64-v3", _V3, "-mcpu=x86_64_v3"),
        Level("x86-64-v4", _V4, "-mcpu=x86_64_v4"),
        Level("x86-64-v4-vnni", f"{_V4} -mavx512vnni", "-mcpu=x86_64_v4+avx512vnni", "__AVX512VNNI__"),
    ],
    "aarch64": [
        Level("armv8", "-march=armv8-a", "-mcpu=baseline"),
        Level("armv8-dotprod", "-march=armv8.2-a+dotprod", "-mcpu=baseline+dotprod", "__ARM_FEATURE_DOTPROD"),
    ],
}
"""From the baseline up."""

SPELLINGS = {"x86_64": ("x86_64", "amd64"), "aarch64": ("aarch64", "arm64")}


def architecture_of(triple: str | None) -> str:
    name = triple.partition("-")[0] if triple else platform.machine().lower()
    return next((architecture for architecture, names in SPELLINGS.items() if name in names), name)


def useful_levels(sources: Iterable[str]) -> dict[str, list[Level]]:
    """For each architecture, those that would compile these sources differently."""
    text = "\n".join(sources)
    return {architecture: [level for level in known if level.macro in text] for architecture, known in LEVELS.items()}
