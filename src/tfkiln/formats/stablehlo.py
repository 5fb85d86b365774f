"""Decodes StableHLO, as bytecode or as text, into plain Python values.

jaxlib does the decoding, in a process of its own, because its reader may crash on a damaged module.
"""

import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tfkiln.errors import Error, UnsupportedError

_SECONDS, _SECONDS_PER_BYTE = 30, 1e-6


def decode(data: bytes) -> list[dict[str, Any]]:
    """The module's functions, as `stablehlo_decoder.py` describes them."""
    if find_spec("jaxlib") is None:
        raise UnsupportedError("reading StableHLO needs the package jaxlib.", "Run: pip install 'tfkiln[xla]'")
    command = [sys.executable, "-P", str(Path(__file__).with_name("stablehlo_decoder.py"))]
    remedy = "Export the model again, or upgrade jaxlib if the model was exported with a newer one."
    try:
        seconds = _SECONDS + _SECONDS_PER_BYTE * len(data)
        done = subprocess.run(command, input=data, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise Error(f"the StableHLO is damaged, and decoding it does not end. {remedy}") from None
    if done.returncode:
        raise Error(f"the StableHLO is damaged or cut short, or is too new. {remedy}")
    functions: list[dict[str, Any]] = pickle.loads(done.stdout)  # The decoder wrote this, not the model.
    return functions
