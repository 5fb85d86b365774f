"""Whether an export's value is near enough to the model's. Each value is judged against its own scale.

A value agrees if it is within the tolerance of itself. One that is the small difference of large terms cannot, so it
also agrees if errors of that size inside the model move it as far. None may be off by more than the tolerance of its
output's largest value.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfkiln.analysis.noise import decibels
from tfkiln.ir import Array

_MOST_TRIALS = 16
_MARGIN = 8
"""A trial moves some values by little, by chance."""
_ROUNDING_AT_ONE = 1e-7
_FLUSHED = 1e-35
"""Kernels may flush to zero what is this near the end of float32's range."""


@dataclass
class Comparison:
    """One output of one call. `doubts` are the flat positions that are off by more than their own size allows."""

    shape: tuple[int, ...]
    note: str
    agrees: bool = True
    compared: int = 0
    """How many values said something: NaN, infinity and random draws do not."""
    is_zero: bool = False
    error: float | None = None
    snr_db: float | None = None
    doubts: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    wanted: Array = field(default_factory=lambda: np.zeros(0))
    errors: Array = field(default_factory=lambda: np.zeros(0))

    def explain(self, disturbed: Array) -> None:
        """Drop the doubts about values that errors inside the model move as far."""
        if disturbed.shape == self.shape:
            moved = np.abs(disturbed.ravel()[self.doubts].astype(self.wanted.dtype) - self.wanted)
            left = self.errors > _MARGIN * moved
        else:
            left = np.zeros(len(self.doubts), bool)
        self.doubts, self.wanted, self.errors = self.doubts[left], self.wanted[left], self.errors[left]

    def reject_doubts(self) -> None:
        if self.doubts.size:
            worst = int(self.errors.argmax())
            position = list(map(int, np.unravel_index(self.doubts[worst], self.shape)))
            self.agrees = False
            self.note = f"{self.wanted[worst]:.3g} at {position} is off by {self.errors[worst]:.2g}"

    def as_row(self) -> dict[str, Any]:
        shown = ("error", "snr_db", "agrees", "note", "compared")
        return {"shape": list(self.shape), **{name: getattr(self, name) for name in shown}}


def compare(want: Array, got: Array | None, tolerance: float) -> Comparison:
    got = None if got is None else np.asarray(got, object if want.dtype == object else None)
    if got is None or (got.dtype, got.shape) != (want.dtype, want.shape):
        return Comparison(want.shape, "is missing" if got is None else f"is {got.dtype}{list(got.shape)}", False)
    if not want.size:
        return Comparison(want.shape, "is empty")
    if want.dtype.kind in "biuO":
        wrong = int(np.sum(got != want))
        note = f"{wrong} of {want.size} values differ" if wrong else "exact"
        return Comparison(want.shape, note, not wrong, want.size, not want.astype(bool).any())
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    return _compare_floats(want.astype(wide), got.astype(wide), tolerance)


def _compare_floats(want: Array, got: Array, tolerance: float) -> Comparison:
    finite = np.isfinite(want)
    if not np.array_equal(finite, np.isfinite(got)) or not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return Comparison(want.shape, "NaN or infinity in other places", False)
    if not finite.any():
        return Comparison(want.shape, "holds only NaN or infinity")
    values = np.where(finite, want, 0).ravel()
    errors = np.abs(np.where(finite, got, 0).ravel() - values)
    error, largest = float(errors.max()), float(np.abs(values).max())
    snr = decibels([want], [got]) if error and largest else None
    note = f"off by {error:.2g}" + (f", {snr:.0f} dB" if snr is not None else "") if error else "exact"
    agrees = error <= tolerance * largest + _ROUNDING_AT_ONE
    doubts = np.flatnonzero(agrees & (errors > tolerance * np.abs(values) + _FLUSHED))
    count = int(finite.sum())
    return Comparison(want.shape, note, agrees, count, not largest, error, snr, doubts, values[doubts], errors[doubts])


Trial = Callable[[int], Iterable[tuple[Mapping[str, Comparison], Mapping[str, Array]]]]
"""From a trial's number to its calls: each one's comparisons, and its outputs with errors inside the model."""


def settle_doubts(calls: Sequence[Mapping[str, Comparison]], trial: Trial) -> None:
    """Trials go on for as long as there are doubts. If no trial of a call runs, its doubts are dropped."""
    tried: dict[int, Comparison] = {}
    for number in range(_MOST_TRIALS):
        if not any(_doubtful(calls)):
            break
        for comparisons, disturbed in trial(number):
            for name, comparison in comparisons.items():
                comparison.explain(disturbed[name])
                tried[id(comparison)] = comparison
    for comparison in tried.values():
        comparison.reject_doubts()


def _doubtful(calls: Sequence[Mapping[str, Comparison]]) -> Iterator[bool]:
    return (bool(comparison.doubts.size) for comparisons in calls for comparison in comparisons.values())
