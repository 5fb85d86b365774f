"""This machine's CPU: what schedules need to know of it, and what tells it from others that share a cache folder."""

import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path


def _features() -> list[str]:
    """NumPy has already asked the CPU what it can do."""
    from numpy._core._multiarray_umath import __cpu_features__ as features  # type: ignore[import-not-found]

    return [name for name, present in features.items() if present]


def vector_bytes() -> int:
    """The width of the vectors that code built for this processor uses."""
    return 64 if "AVX512F" in _features() else 32 if "AVX" in _features() else 16


@cache
def cache_bytes(level: int) -> int | None:
    """The size of a core's data cache, where the system tells it."""
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            kind, found, size = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction" and int(found) == level:
                return int(size.removesuffix("K")) << 10
    return None


@cache
def processor_identity() -> str:
    described = Path("/proc/cpuinfo")
    lines = described.read_text().partition("\n\n")[0].splitlines() if described.exists() else []
    named = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))]
    return " ".join([platform.machine(), *_features(), *named])


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
