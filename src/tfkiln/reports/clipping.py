"""The tensors of a quantised export whose values go beyond the range that calibration gave them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfkiln.core.quantized import Grid
from tfkiln.ir import Array, DType, Module, Op
from tfkiln.passes.quantize.ranges import observe

_SLACK = 0.02
"""The errors of earlier layers take a value this share of the range past what calibration saw."""


@dataclass
class _Tally:
    clipped: int = 0
    count: int = 0
    reach: float = 1.0


class Clipping:
    def __init__(self) -> None:
        self._tallies = defaultdict[str, _Tally](_Tally)

    def watch(self, module: Module) -> None:
        for op in list(module.walk()):
            if op.name == "core.quantise":
                observe(op.operands[0], partial(self.record_reals, _name(op), Grid.of(op)))

    def record_reals(self, name: str, grid: Grid, x: Array) -> None:
        self._record(name, grid.dtype, grid.zero_point, x / grid.scale + grid.zero_point)

    def _record(self, name: str, dtype: DType, zero_point: int, levels: Array) -> None:
        """A range that starts at zero is how a ReLU is applied, so what falls below it is not counted."""
        span, tally = dtype.highest - dtype.lowest, self._tallies[name]
        levels = np.maximum(levels, zero_point) if zero_point == dtype.lowest else levels
        beyond = np.nan_to_num(np.maximum(levels - dtype.highest, dtype.lowest - levels)) / span
        tally.clipped += int(np.sum(beyond > _SLACK))
        tally.count += levels.size
        tally.reach = max(tally.reach, 1 + float(beyond.max(initial=0)))

    def rows(self) -> list[dict[str, Any]]:
        """In the order that they first ran, since one that clips disturbs those after it."""
        return [
            {"layer": name, "share": tally.clipped / tally.count, "reach": tally.reach}
            for name, tally in self._tallies.items()
            if tally.clipped
        ]


def _name(op: Op) -> str:
    return op.location.layer or str(op.location)
