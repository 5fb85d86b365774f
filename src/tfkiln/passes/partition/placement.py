"""Decides where each op can run: in a cluster, on the host, or on whichever side its operands are."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from tfkiln.core import definition_of
from tfkiln.core.folding import is_tracked
from tfkiln.core.indexing import IN_PLACE
from tfkiln.ir import Op, Role, Value
from tfkiln.ir.dependencies import symbols_mentioned
from tfkiln.ir.dims import symbols_of
from tfkiln.ir.dtypes import STRING

_HEAVY = ("matmul", "conv", "conv_transpose", "kernel_gradient", "while")


@dataclass(frozen=True)
class Capabilities:
    """`accepts` is asked about each core op on ranked numeric tensors, nested ones too. A target that `has_strings` is
    also asked about the ops on strings and the ops of other vocabularies.

    A target with `fixed_shapes` compiles again for each new size. One that `is_reentrant` can run a cluster while
    another waits for the host.
    """

    name: str
    accepts: Callable[[Op], bool]
    fixed_shapes: bool = False
    is_reentrant: bool = False
    has_strings: bool = False

    def holds(self, value: Value) -> bool:
        type = value.type
        return type.dims is not None and (type.dtype.is_numeric or (self.has_strings and type.dtype == STRING))


class Side(Enum):
    HOST = auto()
    CLUSTER = auto()
    EITHER = auto()
    """Too cheap to be worth a cluster, but welcome in one."""
    WITH_OPERANDS = auto()
    """As `EITHER`, but it would make a later cluster copy strings, or compile again for each size."""


@dataclass(frozen=True)
class Placement:
    """`reason` says why the op is on the host, should it end up there."""

    side: Side
    reason: str = ""


def obstacle(op: Op, target: Capabilities) -> str | None:
    """Why `op` cannot be compiled whole."""
    for inner in op.walk():
        if (reason := own_obstacle(inner, target)) is not None:
            return reason if inner is op else f"it contains {inner.location.kind or inner.kind}"
    return None


def place(op: Op, target: Capabilities, varying: set[str], in_loop: bool) -> Placement:
    """`varying` are the sizes that the host has found from data. `in_loop` means in a loop that the host runs."""
    if reason := obstacle(op, target):
        return Placement(Side.HOST, reason)
    if in_loop and touches_buffer(op):
        return Placement(Side.HOST, "a cluster would copy the whole buffer in each iteration of the loop")
    if is_heavy(op):
        return Placement(Side.CLUSTER)
    if not op.name.startswith("core."):
        return Placement(Side.CLUSTER)
    if not op.regions and any(value.type.dtype == STRING for value in (*op.operands, *op.results)):
        return Placement(Side.WITH_OPERANDS, "its strings are on the host, and a cluster would only cost a copy")
    if target.fixed_shapes and (sizes := varying & symbols_mentioned(op)):
        brings_size = sizes - symbols_of(dim for operand in op.operands for dim in operand.type.shape)
        side = Side.HOST if brings_size and op.kind != "require" else Side.WITH_OPERANDS
        return Placement(side, "its size depends on data, and compiling for each size would cost more")
    if op.kind in ("check", "require") or all(is_tracked(value.type) for value in (*op.operands, *op.results)):
        return Placement(Side.EITHER, "it is a check or arithmetic on a few integers")
    definition = definition_of(op)
    if definition and (definition.moves_data or op.kind in ("iota", "size")):
        return Placement(Side.EITHER, "a cluster would only cost a copy")
    return Placement(Side.CLUSTER)


def is_heavy(op: Op) -> bool:
    return any(inner.kind in _HEAVY for inner in op.walk())


def own_obstacle(op: Op, target: Capabilities) -> str | None:
    """As `obstacle`, whatever the regions of `op` hold."""
    values = (*op.operands, *op.results)
    if target.has_strings and all(map(target.holds, values)) and (op.role is Role.TERMINATOR or target.accepts(op)):
        return None
    types = [value.type for value in values]
    if any(type.dtype.kind == "opaque" for type in types):
        return "it uses a resource of the host"
    if not target.has_strings and any(type.dtype == STRING for type in types):
        return "it works on strings"
    if any(type.dims is None for type in types):
        return "a rank is known only at run time"
    if not op.name.startswith("core."):
        return "it has only a host kernel, or needs the values of its operands to be compiled"
    if op.role in (Role.CONSTANT, Role.TERMINATOR) or target.accepts(op):
        return None
    return "the size of its result depends on data" if op.binds else f"the {target.name} back end does not take it"


def touches_buffer(op: Op) -> bool:
    """Whether `op` reads or writes a part of an array that outlives one iteration of the loop around it."""
    if op.role is Role.BRANCH:
        return any(inner.name in IN_PLACE for inner in op.walk())
    is_partial = op.name in IN_PLACE or op.kind in ("dynamic_slice", "gather")
    return is_partial and _outlives_iteration(op.operands[0], op)


def _outlives_iteration(value: Value, user: Op) -> bool:
    while (producer := value.op) and producer.name in IN_PLACE and producer.block is user.block:
        value = producer.operands[0]
    if producer is None or producer.regions:
        return True
    return producer.block is not user.block and producer.role is not Role.CONSTANT
