"""Tells this machine's CPU from others, since a home folder and the code cached in it may be shared."""

import platform
from functools import cache
from pathlib import Path


@cache
def processor_identity() -> str:
    """NumPy has already asked the CPU what it can do."""
    from numpy._core._multiarray_umath import __cpu_features__ as features  # type: ignore[import-not-found]

    described = Path("/proc/cpuinfo")
    lines = described.read_text().partition("\n\n")[0].splitlines() if described.exists() else []
    named = [line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))]
    return " ".join([platform.machine(), *(name for name, present in features.items() if present), *named])
