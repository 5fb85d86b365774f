"""The loops of a nest, joined where every access allows it, and each position as an offset and strides."""

from functools import cached_property

from tfkiln.backends.native.schedule.nests import Nest, loop_index
from tfkiln.ir import Dim
from tfkiln.ir.dims import substitute


class Space:
    """The first `kept` loops are those that are not folded."""

    def __init__(self, nest: Nest) -> None:
        self.extents = list(nest.extents)
        self.kept = len(self.extents) - nest.folded
        positions = [access.position for access in (*nest.loads, *(store.access for store in nest.stores))]
        positions += [node.detail for node in nest.nodes if node.kind == "index"]
        self.offsets = {position: substitute(position, self._origin) for position in positions}
        self.strides = {position: self._strides_of(position) for position in self.offsets}
        for outer in reversed(range(len(self.extents) - 1)):
            if outer + 1 != self.kept and all(self._runs_on(steps, outer) for steps in self.strides.values()):
                self._join(outer)

    @cached_property
    def _origin(self) -> dict[str, Dim]:
        return {str(loop_index(depth)): 0 for depth in range(len(self.extents))}

    def _strides_of(self, position: Dim) -> list[Dim]:
        return [substitute(position, self._origin | {name: 1}) - self.offsets[position] for name in self._origin]

    def _runs_on(self, strides: list[Dim], outer: int) -> bool:
        return strides[outer] == strides[outer + 1] * self.extents[outer + 1]

    def _join(self, outer: int) -> None:
        self.extents[outer : outer + 2] = [self.extents[outer] * self.extents[outer + 1]]
        self.kept -= outer < self.kept
        for strides in self.strides.values():
            del strides[outer]
