"""How far one set of values is from another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tfkiln.ir import Array


@dataclass
class SignalToNoise:
    """The energy of exact values and of the errors in their approximations, summed over the finite exact ones."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, exact: Array, approximate: Array) -> None:
        if exact.shape != approximate.shape:
            self.noise = math.inf
            return
        wide, finite = np.complex128 if exact.dtype.kind == "c" else np.float64, np.isfinite(exact)
        want, got = exact[finite].astype(wide), approximate[finite].astype(wide)
        self.signal += float(np.square(np.abs(want)).sum())
        self.noise += float(np.square(np.abs(want - got)).sum())

    @property
    def decibels(self) -> float:
        """The signal-to-noise ratio. It is minus infinity after a wrong shape, or a NaN that should not be there."""
        if self.noise == 0:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal > 0 and self.noise < math.inf else -math.inf


def decibels(exact: Sequence[Array], approximate: Sequence[Array]) -> float:
    measured = SignalToNoise()
    for want, got in zip(exact, approximate, strict=True):
        measured.add(want, got)
    return measured.decibels
