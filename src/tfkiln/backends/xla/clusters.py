"""Which parts of a function XLA can compile. It needs every size to follow from those of the arguments."""

from tfkiln.backends.xla.prepare import expand_composites
from tfkiln.ir import Function, Op, Role
from tfkiln.ir.dims import provably_different
from tfkiln.passes.partition import Capabilities, Partition, partition, partition_around_host_calls


def partition_for_xla(function: Function, can_call_host: bool = True) -> Partition:
    expand_composites(function)
    cut = partition_around_host_calls if can_call_host else partition
    return cut(function, Capabilities("xla", _may_have_fixed_sizes, fixed_shapes=True))


def partition_at_open_sizes(function: Function) -> Partition:
    """For a cluster in which some size turned out to depend on data after all."""
    return partition(function, Capabilities("xla", lambda op: not op.binds, fixed_shapes=True))


def _may_have_fixed_sizes(op: Op) -> bool:
    """The sizes that a loop or a branch binds may turn out to be fixed, once those of the arguments are known."""
    if op.role is Role.LOOP:
        carried = zip(op.blocks[1].arguments, op.blocks[1].yielded, strict=True)
        return not any(any(map(provably_different, old.type.shape, new.type.shape)) for old, new in carried)
    if op.kind == "bitcast":
        return not (op.result.type.dtype.is_complex or op.operands[0].type.dtype.is_complex)
    return not op.binds or op.kind in ("if", "grow")
