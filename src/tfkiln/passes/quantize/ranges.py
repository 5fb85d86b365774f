"""Calibration: what each float32 tensor held while the model ran, inside loops and branches too."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tfkiln.core.definitions import define
from tfkiln.core.quantized import Grid
from tfkiln.ir import Array, DType, Function, Op, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dtypes import F32

_DEEPEST_MOMENTS = 4096
"""The largest depth for which moments are gathered. Their memory grows with its square."""

_BEST_REACH = 3.9
"""In standard deviations, the range at which clipping a normal value costs as much as rounding it to 8 bits."""
_FEWEST_DRAWS = 32

define("observe", lambda x, record: [], evaluate=lambda x, record: record(x), pure=False)


@dataclass
class Range:
    low: float = 0.0
    high: float = 0.0
    energy: float = 0.0
    count: int = 0
    is_complete: bool = False
    """Whether no other value can come, as for a constant. Otherwise the fewer were seen, the wider its grid."""

    @staticmethod
    def of(x: Array) -> "Range":
        seen = Range(is_complete=True)
        seen.record(x)
        return seen

    def __or__(self, other: "Range") -> "Range":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Range(low, high, self.energy + other.energy, self.count + other.count)

    def record(self, x: Array) -> None:
        self.low, self.high = min(self.low, float(x.min(initial=0))), max(self.high, float(x.max(initial=0)))
        self.energy += float(np.vdot(x, x))
        self.count += x.size

    def grid(self, dtype: DType) -> Grid | None:
        """None for a tensor that never ran, was always zero, or was not finite."""
        margin = 1 if self.is_complete else max(1, _BEST_REACH / _expected_reach(self.count))
        return Grid.covering(self.low * margin, self.high * margin, dtype) if 0 < self.energy < math.inf else None

    def decibels_on(self, grid: Grid) -> float:
        """The signal-to-noise ratio that rounding to `grid` leaves."""
        noise = self.count * grid.scale**2 / 12
        return 10 * math.log10(self.energy / noise) if 0 < self.energy < math.inf else -math.inf


def _expected_reach(count: int) -> float:
    """About how many standard deviations the largest of so many normal draws lies from their mean."""
    return math.sqrt(2 * math.log(max(count, _FEWEST_DRAWS))) - 0.55


def observe(value: Value, record: Callable[[Array], None]) -> None:
    """Have the interpreter call `record` each time that it computes `value`."""
    after = value.op.next if value.op else value.block.first
    value.block.insert(Op("core.observe", [value], attrs={"record": record}), after)


def observed(function: Function, only: Collection[Value] | None = None) -> tuple[Function, dict[Value, Range]]:
    """A copy for the interpreter to run, and the ranges of the original's values, which running the copy fills in."""
    cloner = Cloner()
    copy = replace(function, region=cloner.region(function.region))
    ranges = {}
    for original, value in cloner.values.items():
        if value.type.dtype == F32 and value.constant is None and (only is None or original in only):
            ranges[original] = Range()
            observe(value, ranges[original].record)
    return copy, ranges


def observed_moments(function: Function) -> tuple[Function, dict[Op, Array]]:
    """As `observed`, for the sum of x.T @ x over the inputs of each dense layer."""
    cloner = Cloner()
    copy = replace(function, region=cloner.region(function.region))
    moments = {}
    for op in function.walk():
        if op.name == "core.matmul" and op.operands[1].constant is not None and not op.attrs["transpose_x"]:
            x, depth = op.operands[0], op.operands[0].type.shape[-1]
            if x.type.dtype == F32 and isinstance(depth, int) and 0 < depth <= _DEEPEST_MOMENTS:
                moments[op] = np.zeros((depth, depth), np.float32)
                observe(cloner[x], partial(_add_moments, moments[op]))
    return copy, moments


def _add_moments(total: Array, x: Array) -> None:
    rows = x.reshape(-1, len(total))
    total += rows.T @ rows
