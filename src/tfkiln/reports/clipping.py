"""The tensors of a quantised export whose values go beyond the range that calibration gave them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tfkiln.core.quantized import Grid
from tfkiln.ir import Array, DType, Module, Op, Value
from tfkiln.ir.dtypes import I8, I16, U8
from tfkiln.passes.quantize.ranges import observe

_CLAMPS = ("core.clamp", "core.min", "core.max")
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
        """A file that was read back rounds with `cast(clamp(round(x / scale) + zero_point))`."""
        for op in list(module.walk()):
            if op.name == "core.quantise":
                observe(op.operands[0], partial(self.record_reals, _name(op), Grid.of(op)))
            elif op.name == "core.cast" and (dtype := op.result.type.dtype) in (I8, U8, I16):
                levels = _before_clamps(op.operands[0]).producer("core.add")
                if levels and levels.operands[0].producer("core.round") and levels.operands[1].constant is not None:
                    observe(levels.result, partial(self._record, _name(op), dtype, int(levels.operands[1].constant)))

    def record_reals(self, name: str, grid: Grid, x: Array) -> None:
        self._record(name, I8, grid.zero_point, x / grid.scale + grid.zero_point)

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


def _before_clamps(value: Value) -> Value:
    while op := value.producer(*_CLAMPS):
        value = op.operands[0]
    return value
