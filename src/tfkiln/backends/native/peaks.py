"""Measures the most arithmetic and the most memory traffic that this machine can do in a second."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tfkiln.analysis.work import Work
from tfkiln.backends.native.loader import load_copy
from tfkiln.backends.native.toolchain import Toolchain

_TRIALS = 12
_ROUNDS_OF_ARITHMETIC = 2_000_000
_BYTES_IN_A_TRIAL, _SMALLEST_SET, _LARGEST_SET = 1 << 28, 1 << 14, 1 << 28


class Share(NamedTuple):
    """`limit` is "arithmetic" or "memory": the peak that the work comes nearer to."""

    fraction: float
    limit: str


class Peaks:
    """With `threads` threads at once, or by default with as many as a model has."""

    def __init__(self, threads: int | None = None) -> None:
        code = Toolchain().shared_library('#include "peaks.c"\n', ["threads.c"])
        library = load_copy(lambda file: file.write(code))
        self._threads, self._library, self._bandwidths = (
            threads or library.kiln_default_threads(),
            library,
            dict[int, float](),
        )
        library.kiln_multiply_and_add.restype = library.kiln_read_memory.restype = ctypes.c_double
        library.kiln_multiply_and_add.argtypes = [ctypes.c_int64]
        library.kiln_read_memory.argtypes = [ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
        self.operations_a_second = self._best_rate(lambda _: library.kiln_multiply_and_add(_ROUNDS_OF_ARITHMETIC))

    def bytes_a_second(self, working_set: int) -> float:
        """Reading the same bytes again and again, so from whichever cache holds that many."""
        size = 1 << min(max(working_set, _SMALLEST_SET), _LARGEST_SET).bit_length() - 1
        if size not in self._bandwidths:
            parts = np.ones((self._threads, size // self._threads), np.uint8)
            rounds = max(_BYTES_IN_A_TRIAL // size, 1)
            read = self._library.kiln_read_memory
            self._bandwidths[size] = self._best_rate(lambda at: read(rounds, parts[at].ctypes.data, parts[at].nbytes))
        return self._bandwidths[size]

    def share(self, work: Work, seconds: float) -> Share:
        """The work is taken to run by itself, with only its own bytes in the caches."""
        arithmetic = work.operations / self.operations_a_second / seconds
        memory = work.bytes / self.bytes_a_second(work.bytes) / seconds
        return max(Share(arithmetic, "arithmetic"), Share(memory, "memory"))

    def _best_rate(self, probe: Callable[[int], float]) -> float:
        rates = []
        with ThreadPoolExecutor(self._threads) as pool:
            for _ in range(_TRIALS):
                start = time.perf_counter()
                done = sum(pool.map(probe, range(self._threads)))
                rates.append(done / (time.perf_counter() - start))
        return max(rates)
