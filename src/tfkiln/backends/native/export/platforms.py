"""What a C library is built for: a processor, and an operating system or none."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from tfkiln.backends.native.compilers import HOST_FLAG
from tfkiln.backends.native.export.levels import LEVELS, Level, architecture_of
from tfkiln.backends.native.schedule.costs import ANY_MACHINE, MICROCONTROLLER, Machine
from tfkiln.errors import Error, check_choice

System = Literal["posix", "android", "windows", "wasm", "freestanding"]

_SYSTEMS: dict[str, System] = {
    r"-android": "android",
    r"-(windows|mingw32)": "windows",
    r"^wasm32-(.*-)?wasi": "wasm",
    r"-(none|freestanding)(-|$)": "freestanding",
}

# For each architecture of Cortex-M, its simplest core, and the floating-point unit that `eabihf` stands for.
_CORTEX_M = {
    "thumbv6m": ("cortex-m0plus", ""),
    "thumbv7m": ("cortex-m3", ""),
    "thumbv7em": ("cortex-m4", "+vfp4d16sp"),
    "thumbv8m.main": ("cortex-m33", "+fp_armv8d16sp"),
    "thumb": ("cortex-m4", "+vfp4d16sp"),
    "arm": ("cortex-m4", "+vfp4d16sp"),
}
_OLDEST_ANDROID_API = 21
_WASM_SIMD = Level("simd128", "-msimd128", "-mcpu=generic+simd128")
_NATIVE = Level("native", HOST_FLAG, "-mcpu=native")


@dataclass(frozen=True)
class Platform:
    """`triple` is spelt as its compiler takes it, or is None for this machine. With a `cpu`, no other is built."""

    system: System
    triple: str | None
    cpu: Level | None

    @property
    def machine(self) -> Machine:
        """What loop nests are scheduled for."""
        return MICROCONTROLLER if self.system == "freestanding" else ANY_MACHINE

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def is_bare_metal(self) -> bool:
        """Freestanding code for this machine is still built as usual, so that it can be tried here."""
        return self.system == "freestanding" and self.triple is not None

    @property
    def compile_flags(self) -> list[str]:
        if self.is_bare_metal:
            return ["-std=gnu11", "-Os", "-ffunction-sections", "-fdata-sections", "-Wno-psabi"]
        return ["-std=gnu11", "-O2", *([] if self.system in ("wasm", "windows") else ["-fPIC"]), "-Wno-psabi"]

    @property
    def system_libraries(self) -> list[str]:
        return ["-pthread", "-lm"] if self.system in ("posix", "android") else ["-lm"]

    def shared_library(self, name: str) -> str | None:
        if self.is_bare_metal:
            return None
        return {"windows": f"{name}.dll", "wasm": f"{name}.wasm"}.get(self.system, f"lib{name}.so")

    def shared_flags(self, functions: list[str]) -> list[str]:
        """What makes the compiler link the shared library, which exports these."""
        if self.system == "wasm":
            exports = ",".join(f"--export={function}" for function in (*functions, "malloc", "free"))
            return ["-mexec-model=reactor", "-s", f"-Wl,{exports}", "-Wl,-z,stack-size=1048576"]
        return ["-shared", *(["-Wl,-z,max-page-size=16384"] if self.system == "android" else [])]


def platform_for(triple: str | None, cpu: str | None, freestanding: bool) -> Platform:
    """Takes triples as LLVM, GCC and Zig spell them."""
    if triple is None:
        return Platform("freestanding" if freestanding else "posix", None, _named_level(cpu, None))
    if not re.fullmatch(r"\w[\w.]*(-[\w.]+){1,3}", triple, re.ASCII):
        raise Error(f"{triple!r} is not a target triple. Write it as --triple aarch64-linux-gnu.")
    if cpu == "native":
        raise Error(f"--cpu native means this machine, and --triple {triple} another. Name a level, or leave it out.")
    system: System = next((each for pattern, each in _SYSTEMS.items() if re.search(pattern, triple)), "posix")
    if freestanding and system != "freestanding":
        raise Error(f"{triple} has an operating system. With --freestanding, give one such as thumbv7em-none-eabihf.")
    architecture, *rest = (part for part in triple.split("-") if part not in ("unknown", "pc", "w64", "apple"))
    if system == "freestanding":
        return _bare_metal(architecture, rest[1:], cpu)
    plain = Platform(system, "-".join([architecture, *rest]), _named_level(cpu, triple))
    if system == "wasm":
        return replace(plain, triple="wasm32-wasi", cpu=plain.cpu or _WASM_SIMD)
    if system == "android" and not triple[-1].isdigit():
        return replace(plain, triple=f"{plain.triple}{_OLDEST_ANDROID_API}")
    return replace(plain, triple=f"{architecture}-windows-gnu") if "mingw32" in rest else plain


def _bare_metal(architecture: str, abi: list[str], cpu: str | None) -> Platform:
    if architecture not in _CORTEX_M:
        triple = "-".join([architecture, "freestanding", *(part for part in abi if part != "elf")])
        return Platform("freestanding", triple, _named_level(cpu, triple))
    core, unit = _CORTEX_M[architecture]
    level = _any_cpu(cpu or core)
    is_hard = abi == ["eabihf"]
    gcc_flags = f"{level.gcc_flags} -mthumb -mfloat-abi={'hard' if is_hard else 'soft'}"
    level = replace(level, gcc_flags=gcc_flags, zig_flags=level.zig_flags + (unit if is_hard else ""))
    return Platform("freestanding", f"thumb-freestanding-{'eabihf' if is_hard else 'eabi'}", level)


def _named_level(name: str | None, triple: str | None) -> Level | None:
    if name is None:
        return None
    if triple and architecture_of(triple) not in LEVELS:
        return _any_cpu(name)
    levels = {level.name: level for level in (_NATIVE, *LEVELS.get(architecture_of(triple), []))}
    check_choice("CPU level", name, list(levels))
    return levels[name]


def _any_cpu(name: str) -> Level:
    """One that only the compiler knows."""
    if not re.fullmatch(r"\w[\w+-]*", name, re.ASCII):
        raise Error(f"{name!r} is not the name of a processor. Write it as --cpu cortex-m7.")
    return Level(name, f"-mcpu={name.replace('_', '-')}", f"-mcpu={name.replace('-', '_')}")
