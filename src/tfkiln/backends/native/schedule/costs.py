"""The cost model: about how many cycles a nest takes with a schedule. It need only rank schedules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tfkiln.backends.native.schedule.nests import Access, Nest, Node, moving_loops
from tfkiln.backends.native.schedule.schedules import Schedule, lane_bytes, packed_rows
from tfkiln.backends.processor import cache_bytes, vector_bytes
from tfkiln.ir import Dim, DType
from tfkiln.ir.dims import evaluate, product

_OPEN_SIZE, _SHORTEST_OPEN_LOOP = 64, 16
_CACHE_LINE = 64
_SHUFFLED_STRIDES = (-1, 2, 3, 4)
"""Those at which `lanes.h` loads whole vectors and shuffles them."""

# Cycles for one element, and for one vector.
_PLAIN = 0.4, 0.4
_CYCLES = {
    "literal": (0.0, 0.0),
    "row": (4.0, 4.0),  # The row that it picks is seldom in the nearest cache.
    **dict.fromkeys(("div", "sqrt", "rsqrt", "hypot"), (4.0, 4.0)),
    **dict.fromkeys(("exp", "quick_exp", "expm1", "log", "log1p", "tanh", "logistic"), (20.0, 8.0)),
    **dict.fromkeys(("sin", "cos", "erf", "erfc", "gelu", "gelu_tanh", "atan2"), (30.0, 12.0)),
    **dict.fromkeys(("pow", "rem"), (40.0, 50.0)),
}
_LIGHT_BODY = 12.0
_LOOP_ENTRY, _ACROSS_LANES, _PARTIAL_VECTOR, _CACHE_MISS = 1.5, 10.0, 1.0, 3.0
_GATHERED_LANE = 2.5
_BYTES_A_CYCLE = 16


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    level_1_bytes: int
    level_2_bytes: int

    @property
    def stack_bytes(self) -> int:
        """For a nest's buffers, which should stay in the first cache."""
        return min(self.level_1_bytes, 32 << 10)


ANY_MACHINE = Machine(32, 32 << 10, 512 << 10)
"""For code that may run anywhere. Its caches are on the small side for a recent processor."""
MICROCONTROLLER = Machine(16, 2 << 10, 32 << 10)
"""It may have no cache at all, but its stack is small."""


def this_machine() -> Machine:
    level_1, level_2 = cache_bytes(1) or ANY_MACHINE.level_1_bytes, cache_bytes(2) or ANY_MACHINE.level_2_bytes
    return Machine(vector_bytes(), level_1, level_2)


@lru_cache(maxsize=4096)
def typical(size: Dim) -> int:
    """A guess at a size that is open. The code is right for any, and an open loop is taken to be worth vectors."""
    if isinstance(size, int):
        return size
    guess = evaluate(size, dict.fromkeys(size.symbols, _OPEN_SIZE))
    return guess if guess < 0 else max(guess, _SHORTEST_OPEN_LOOP)


def bytes_each(dtype: DType) -> int:
    return max(dtype.bits // 8, 1) if dtype.is_numeric else 8


def body_cycles(nest: Nest) -> float:
    """For one vector of every node."""
    return sum(_node_cycles(node, True) for node in nest.nodes)


def is_light(nest: Nest) -> bool:
    """Whether its body is short enough to be written out more than once, and is no slower on single elements."""
    calls_library = any(_node_cycles(node, False) >= _LIGHT_BODY for node in nest.nodes)
    return not calls_library and body_cycles(nest) <= _LIGHT_BODY


def _node_cycles(node: Node, is_vector: bool) -> float:
    for_element, for_vector = _CYCLES.get(node.kind, _PLAIN)
    return for_vector if is_vector else for_element


def cycles_each(nest: Nest, spans: Sequence[Dim], schedule: Schedule, machine: Machine) -> float:
    """For each point of the nest."""
    estimate = _Estimate(nest, spans, schedule, machine)
    return (estimate.computing() + estimate.looping() + estimate.moving()) / max(math.prod(estimate.sizes), 1)


def memory_cycles_each(nest: Nest) -> float:
    """For each point, with the data in the last cache. No schedule avoids them, so they do not rank schedules."""
    streams = [access for access in nest.accesses if len(moving_loops(access.position)) == len(nest.extents)]
    return sum(bytes_each(value.type.dtype) for value, _ in streams) / _BYTES_A_CYCLE


class _Estimate:
    def __init__(self, nest: Nest, spans: Sequence[Dim], schedule: Schedule, machine: Machine) -> None:
        self.nest, self.spans, self.schedule, self.machine = nest, spans, schedule, machine
        self.sizes = [max(typical(span), 1) for span in spans]
        self.loops = [*schedule.outer, *schedule.inner, *nest.folded]
        self.trips, self.lanes, self.partial = list(self.sizes), 1, 0.0
        if (vector := schedule.vector) is not None:
            self.lanes = machine.vector_bytes // lane_bytes(nest, vector)
            self.trips[vector] = math.ceil(self.sizes[vector] / self.lanes)
            self.partial = 1 / self.trips[vector] if self.sizes[vector] % self.lanes else 0

    def times(self, loops: frozenset[int]) -> float:
        """How often something that depends on `loops` runs. It leaves the loops inside those, and copies share it."""
        depth = max((at + 1 for at, loop in enumerate(self.loops) if loop in loops), default=0)
        around = self.loops[:depth]
        sharing = (min(count, self.trips[at]) for at, count in self.schedule.unroll.items() if at in {*around} - loops)
        return math.prod(self.trips[loop] for loop in around) / math.prod(sharing)

    def computing(self) -> float:
        nest, vector, everywhere = self.nest, self.schedule.vector, frozenset(self.loops)
        total = 0.0
        for number, (node, loops) in enumerate(zip(nest.nodes, nest.varies_along, strict=True)):
            if number in nest.folds:
                # Each step waits for the one before it, unless copies fill the gap.
                latency = 1 if node.dtype.is_integer else 3
                total += self.times(everywhere) * max(latency / math.prod(self.schedule.unroll.values()), 0.5)
                total += self.times(loops) * _ACROSS_LANES if vector in nest.folded else 0
            elif node.kind != "load":
                total += self.times(loops) * _node_cycles(node, vector in loops)
        return total

    def looping(self) -> float:
        if not self.loops:
            return 0
        steps = self.times(frozenset(self.loops)) / math.prod(self.schedule.unroll.values())
        entries = self.times(frozenset(self.loops[:-1])) if self.trips[self.loops[-1]] > 1 else 0
        return steps / 2 + entries * _LOOP_ENTRY

    def moving(self) -> float:
        nest = self.nest
        loads = [(n.access, loops) for n, loops in zip(nest.nodes, nest.varies_along, strict=True) if n.kind == "load"]
        total = sum(self._access(access, loops, 0.5) for access, loops in loads)
        return total + sum(self._access(s.access, frozenset(moving_loops(s.access.position)), 1) for s in nest.stores)

    def _access(self, access: Access, loops: frozenset[int], plain: float) -> float:
        """`plain` is the cost of one instruction."""
        vector, strides, times = self.schedule.vector, access.position.strides, self.times(loops)
        elements = math.prod(self.sizes[loop] for loop in loops)
        if access in self.schedule.packed:
            rows = packed_rows(self.nest, self.spans, self.schedule, access)
            has_blocks = rows is not None and self.sizes[rows[0]] * bytes_each(access.value.type.dtype) >= 16
            return times * plain + elements * (0.35 if has_blocks else 1.6)
        missing = self._misses(access, loops) * times
        if vector is None or vector not in loops:
            return times * plain + missing
        if access.position.rows and strides[vector] != 1:
            return times * self.lanes * _GATHERED_LANE
        if strides[vector] == 1:
            return times * plain * (1 + self.partial * _PARTIAL_VECTOR) + missing
        is_shuffled = plain < 1 or (access.value.type.dtype.is_complex and strides[vector] == 2)
        if strides[vector] in _SHUFFLED_STRIDES and is_shuffled:
            return times * (abs(typical(strides[vector])) + 0.5)
        # Lanes that are far apart are each a stream of their own, which is more than the caches follow well.
        is_far = abs(typical(strides[vector])) * bytes_each(access.value.type.dtype) >= _CACHE_LINE
        return (times * (plain + (1.0 if is_far else 0.4)) + missing) * self.lanes

    def _misses(self, access: Access, loops: frozenset[int]) -> float:
        """The cost of each access if the innermost loop walks over more cache lines than stay until their next use."""
        walked = [loop for loop in self.loops if loop in loops]
        if not walked:
            return 0
        loop, width = walked[-1], bytes_each(access.value.type.dtype)
        step = abs(typical(access.position.strides[loop])) * width
        limit = self.schedule.block if loop in self.nest.folded else self.schedule.tiles.get(loop)
        length = min(limit or self.sizes[loop], self.sizes[loop])
        in_all = typical(product(access.value.type.shape)) * width
        # Strides are often powers of two, for which a cache has only a few places.
        is_thrashing = step >= _CACHE_LINE and length > 32 and in_all > self.machine.level_1_bytes // 4
        return _CACHE_MISS if is_thrashing else 0
