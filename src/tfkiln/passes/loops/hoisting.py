"""Loop-invariant code motion."""

from collections.abc import Callable

from tfkiln.analysis.loops import counted_loop, is_defined_outside
from tfkiln.ir import Function, Op, Role
from tfkiln.ir.dependencies import is_pure, symbols_bound, symbols_used, values_used
from tfkiln.ir.dims import provably_le


def cannot_fail(op: Op) -> bool:
    """Whether `op` is safe to run even if its loop never does.

    An inner loop might not end, and a host op might raise.
    """
    return all(inner.name.startswith("core.") and inner.role is not Role.LOOP for inner in op.walk())


def _may_index_nothing(op: Op) -> bool:
    """Whether `op` may read from an empty axis. LiteRT fails on that, and only a check inside the loop rules it out."""
    reads = (inner for inner in op.walk() if inner.name in ("core.gather", "core.dynamic_slice"))
    return any(
        not provably_le(1, read.operands[0].type.shape[axis])
        for read in reads
        for axis in ([read.attrs["axis"]] if read.kind == "gather" else read.attrs["axes"])
    )


def hoist_invariants(function: Function, movable: Callable[[Op], bool] = cannot_fail) -> None:
    """Move the pure ops that give the same result in every iteration out of their loops, innermost loops first."""
    for loop in function.body.walk_inner_first():
        if loop.role is Role.LOOP:
            _hoist_from(loop, movable)


def _hoist_from(loop: Op, movable: Callable[[Op], bool]) -> None:
    counted = counted_loop(loop)
    surely_runs = counted is not None and counted.trips is not None and provably_le(1, counted.trips)
    varying = symbols_bound(loop)
    for block in loop.blocks:
        runs = surely_runs or block is loop.blocks[0]
        unproved: set[str] = set()  # Ops on these sizes rely on a requirement that stays in the loop.
        for op in block.ops()[:-1]:
            symbols = symbols_used(op)
            invariant = not op.binds and not symbols & varying
            invariant = invariant and all(is_defined_outside(value, loop) for value in values_used(op))
            if op.name == "core.require" and invariant and runs:
                loop.block.insert(op, loop)
            elif op.name == "core.require":
                unproved |= symbols
            elif invariant and is_pure(op) and movable(op):
                is_valid = op.name == "core.dims" or not symbols & unproved
                if is_valid and (runs or not _may_index_nothing(op)):
                    loop.block.insert(op, loop)
