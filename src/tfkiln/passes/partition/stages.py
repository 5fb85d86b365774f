"""Orders a block's ops into stages that alternate between the host (even) and one cluster (odd).

Each op goes to the earliest stage that its side and its dependencies allow. Nothing depends on a later stage, so the
clusters form no cycle, and no path through the block could cross fewer edges.
"""

from collections.abc import Mapping

from tfkiln.ir import Op, Role
from tfkiln.ir.dependencies import symbols_used, values_used
from tfkiln.passes.partition.host_calls import HOST_CALL
from tfkiln.passes.partition.placement import Side

_READS_ONLY = ("LookupTableFind", "LookupTableSize", "LookupTableExport", "HashTable", "MutableHashTable")


def assign_stages(sides: Mapping[Op, Side]) -> dict[Op, int]:
    """`sides` lists the block's ops in order, without its constants and its terminator."""
    needs = _dependencies(list(sides))
    stages: dict[Op, int] = {}
    for op, side in sides.items():
        earliest = max((stages[earlier] for earlier in needs[op]), default=0)
        is_wrong_side = side is (Side.HOST if earliest % 2 else Side.CLUSTER)
        stages[op] = earliest + 1 if is_wrong_side else earliest
    _sink_into_clusters(stages, sides, needs)
    return stages


def changes_resource(op: Op) -> bool:
    if op.name.startswith("core."):
        return op.name == HOST_CALL and op.attrs["writes"]
    return not op.spec.pure and not op.kind.startswith(_READS_ONLY)


def _sink_into_clusters(stages: dict[Op, int], sides: Mapping[Op, Side], needs: Mapping[Op, set[Op]]) -> None:
    """Move cheap work off the host wherever a cluster comes before all that waits for it."""
    last = max(stages.values(), default=0)
    deadlines = dict.fromkeys(stages, last)
    for op in reversed(stages):
        if sides[op] is Side.EITHER and stages[op] % 2 == 0 and stages[op] < deadlines[op]:
            stages[op] = deadlines[op] - (deadlines[op] + 1) % 2
        for earlier in needs[op]:
            deadlines[earlier] = min(deadlines[earlier], stages[op])


def _dependencies(ops: list[Op]) -> dict[Op, set[Op]]:
    needs: dict[Op, set[Op]] = {}
    vouchers: dict[str, Op] = {}  # For each symbol, the op that bound it or the latest requirement on it.
    effects = _Effects()
    for op in ops:
        symbols = symbols_used(op)
        needs[op] = {producer for value in values_used(op) if (producer := value.op) and producer in needs}
        needs[op].update(vouchers[name] for name in symbols if name in vouchers)
        needs[op].update(effects.before(op))
        vouchers.update(dict.fromkeys(symbols if op.name == "core.require" else op.binds, op))
    return needs


class _Effects:
    """A write keeps its place among all effects. Checks keep their order, and a loop waits for those before it."""

    def __init__(self) -> None:
        self.write: list[Op] = []
        self.check: list[Op] = []
        self.since_write: list[Op] = []

    def before(self, op: Op) -> list[Op]:
        effects = [inner for inner in op.walk() if not inner.spec.pure and inner.role is not Role.TERMINATOR]
        if any(map(changes_resource, effects)):
            earlier, self.write, self.since_write = [*self.write, *self.since_write], [op], []
            return earlier
        has_check = any(inner.name in ("core.check", HOST_CALL) for inner in effects)
        earlier = [*(self.write if effects else ()), *(self.check if has_check or op.regions else ())]
        if effects:
            self.since_write.append(op)
        if has_check:
            self.check = [op]
        return earlier
