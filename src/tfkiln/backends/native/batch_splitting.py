"""When each thread had better run a whole recurrent model on its own part of the batch.

Threads that share a layer meet twice in each iteration, and trade results between their caches. Parts meet once.
"""

from collections.abc import Iterable, Sequence

from tfkiln.analysis.memory import BUDGETED
from tfkiln.backends.native.executable import Parts
from tfkiln.backends.native.select import KERNEL
from tfkiln.backends.native.vocabulary import SIDE_BY_SIDE
from tfkiln.ir import Function, Op, Role

_NEAR_CACHE_BYTES, _FAR_CACHE_BYTES = 320 << 10, 2 << 20
_ROWS_IN_A_LONG_PART = 8


def plan_parts(lowered: Function, batched: Sequence[bool]) -> Parts | None:
    """Every thread then reads all the weights, so parts must be long unless those are few.

    So they must if loops run side by side, which keeps the threads apart already.
    """
    heaviest_loop = max((_weight_bytes(op.walk()) for op in lowered.walk() if op.role is Role.LOOP), default=0)
    if heaviest_loop == 0 or lowered.attrs.get(BUDGETED):  # A memory budget is for one arena.
        return None
    stay_cached = heaviest_loop <= _NEAR_CACHE_BYTES and _weight_bytes(lowered.walk()) <= _FAR_CACHE_BYTES
    is_paired = any(op.name == SIDE_BY_SIDE for op in lowered.body)
    return Parts(1 if stay_cached and not is_paired else _ROWS_IN_A_LONG_PART, batched)


def _weight_bytes(ops: Iterable[Op]) -> int:
    operands = {operand for op in ops if op.name == KERNEL for operand in op.operands}
    return sum(operand.constant.nbytes for operand in operands if operand.constant is not None)
