"""The way from optimised core to ops that C is written for, and which ops can take it."""

from collections.abc import Sequence
from functools import cache, partial

from tfkiln.analysis.memory import BUDGETED
from tfkiln.backends.native import select
from tfkiln.backends.native.bufferize.memory import MemoryPlan
from tfkiln.backends.native.bufferize.ownership import insert_copies
from tfkiln.backends.native.codegen.elements import has_scalar_form
from tfkiln.backends.native.schedule import rewrites
from tfkiln.backends.native.schedule.costs import ANY_MACHINE, MICROCONTROLLER, Machine
from tfkiln.backends.native.schedule.fourier import has_known_length
from tfkiln.backends.native.schedule.loop_fusion import fuse
from tfkiln.backends.native.schedule.parallel_loops import pair_loops
from tfkiln.backends.native.schedule.planning import merge_and_split, schedule_nests
from tfkiln.backends.native.select import levels, reordering
from tfkiln.backends.native.text.lowering import has_text_kernel, is_text_op, lower_text
from tfkiln.core import definition_of
from tfkiln.core.activations import ACTIVATIONS
from tfkiln.ir import Function, Op, Value
from tfkiln.ir.dtypes import F32
from tfkiln.passes.legalise import legalise
from tfkiln.passes.partition import Capabilities, Partition, partition_around_host_calls
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.rewrite.passes import FunctionPass
from tfkiln.rewrite.rules import Rules


def partition_for_native(function: Function) -> Partition:
    """Under a memory budget strings stay on the host, since no size in the model bounds their bytes."""
    has_strings = BUDGETED not in function.attrs
    capabilities = Capabilities("native", cache(accepts_alone), is_reentrant=True, has_strings=has_strings)
    return partition_around_host_calls(function, capabilities)


def _are_plain(values: Sequence[Value]) -> bool:
    return all(value.type.dtype.is_numeric and value.type.dims is not None for value in values)


def accepts_alone(op: Op) -> bool:
    """Whether `op` can become C, whatever its regions hold."""
    if is_text_op(op):
        return has_text_kernel(op)
    if not op.name.startswith("core.") or not _are_plain([*op.operands, *op.results]):
        return False
    definition = definition_of(op)
    return definition is None or not definition.elementwise or definition.expand is not None or _has_own_code(op)


def _has_own_code(op: Op) -> bool:
    definition = definition_of(op)
    if definition and definition.elementwise:
        return has_scalar_form(op.kind, op.operands[-1].type.dtype)
    if op.kind in ("fft", "rfft", "irfft"):
        return has_known_length(op)
    return op.kind == "top_k" or (op.kind in ("softmax", "log_softmax") and op.result.type.dtype == F32)


def lower(function: Function, is_compact: bool = True, machine: Machine = ANY_MACHINE) -> MemoryPlan:
    """Rewrites `function` in place. Unless it `is_compact`, quantised weights may grow where that is faster."""
    for run in passes(is_compact, machine):
        run(function)
    return MemoryPlan(function, is_packed=machine == MICROCONTROLLER)


def passes(is_compact: bool = True, machine: Machine = ANY_MACHINE) -> list[FunctionPass]:
    return [
        lower_text,
        partial(keep_levels, is_compact=is_compact),
        reorder_layers,
        partial(select_kernels, is_compact=is_compact, machine=machine),
        partial(expand_composites, is_compact=is_compact, machine=machine),
        expand_activations,
        restate_primitives,
        remove_dead_code,
        fuse,
        partial(merge_and_split, machine=machine),
        partial(schedule_nests, machine=machine),
        pair_loops,
        insert_copies,
    ]


def keep_levels(function: Function, is_compact: bool) -> None:
    """Have the ops between quantised layers work on levels, and look activations up in tables."""
    Rules(levels.rules, *[levels.for_speed] * (not is_compact)).apply(function)


def reorder_layers(function: Function) -> None:
    """Move each pointwise layer before the upsampling or gather that it follows, and after the pool that follows it."""
    if BUDGETED not in function.attrs and reordering.rules.apply(function):
        remove_dead_code(function)


def select_kernels(function: Function, is_compact: bool, machine: Machine = ANY_MACHINE) -> None:
    """Replace products, convolutions and attention with calls of kernels, which take in the ops around them."""
    rewrites.WIDENING.apply(function)
    rewrites.INDEXING.apply(function)
    merge_duplicates(function)
    select.select_kernels(function, is_compact, is_microcontroller=machine == MICROCONTROLLER)


def expand_composites(function: Function, is_compact: bool, machine: Machine = ANY_MACHINE) -> None:
    """Expand the composites that are left, and select kernels for the layers that their expansions bring in.

    Activations stay whole for now, so that such a kernel can take in the one that follows it.
    """
    if is_compact:
        levels.for_size.apply(function)
    if legalise(function, lambda op: op.kind in ACTIVATIONS or _has_own_code(op)):
        select_kernels(function, is_compact, machine)


def expand_activations(function: Function) -> None:
    """Expand the activations that no kernel has taken."""
    if legalise(function, _has_own_code):
        merge_duplicates(function)


def restate_primitives(function: Function) -> None:
    """Restate the remaining primitives as views, writes into windows and reductions, which can all be fused."""
    rewrites.REMAINDER.apply(function)
