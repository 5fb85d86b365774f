"""Rewrites core into the ops that `spellings.py` can write. Checks are left for `status.py`."""

from tfkiln.backends.xla import semantics
from tfkiln.backends.xla.cpu_forms import CPU_FORMS
from tfkiln.core.folding import is_symbolic
from tfkiln.ir import Function, Op
from tfkiln.ir.dtypes import F32
from tfkiln.passes.legalise import legalise
from tfkiln.passes.simplify.cse import merge_duplicates
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.passes.simplify.forwarding import forward_invariants
from tfkiln.rewrite.rules import Rules


def expand_composites(function: Function) -> None:
    """Expand all composites but those that XLA has kernels for, at least once their sizes are known."""
    legalise(function, lambda op: op.kind == "max_pool" or _is_chlo(op))


def prepare(function: Function, *, portable: bool, on_cpu: bool) -> None:
    """Legalise a function for XLA. If it must be `portable`, it uses no dialect but StableHLO."""
    legalise(function, lambda op: not is_symbolic(op.attrs) if op.kind == "max_pool" else _is_chlo(op) and not portable)
    Rules(semantics.ALWAYS, CPU_FORMS if on_cpu else semantics.UNORDERED_SCATTER).apply(function)
    tidy(function)


def tidy(function: Function) -> None:
    """Remove duplicates and dead code. It does not simplify, since that could undo the rewrites."""
    forward_invariants(function)
    merge_duplicates(function)
    remove_dead_code(function)


def _is_chlo(op: Op) -> bool:
    return op.kind in ("erf", "top_k") and op.operands[0].type.dtype == F32
