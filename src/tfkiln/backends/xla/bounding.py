"""Removes the sizes that depend on data from an export, whose consumer derives every shape from the arguments'."""

from tfkiln.backends.xla.capacities import plan_capacities
from tfkiln.backends.xla.specialise import OutgrownError, specialise
from tfkiln.core import Builder, definition_of
from tfkiln.errors import Blocker, Error
from tfkiln.ir import Function, Op
from tfkiln.ir.dependencies import symbols_mentioned
from tfkiln.ir.dims import symbol_name


def fix_sizes(function: Function, bound: int | None) -> tuple[Function, list[str]]:
    """Give lists room for `bound` rows, and give the function and the output sizes that are now padded to `bound`.

    The true value of each such size is added after the other results.
    """
    padded = [op for op in function.body if op.kind == "size" and bound and _only_cuts_outputs(op)]
    for op in padded:
        b, size = Builder(function, before=op), op.operands[0]
        b.check(b.wrap(size) <= int(bound or 0), f"an output is longer than the bound of {bound}")
        function.body.terminator.set_operands([*function.results, size])
        op.set_operands([b.constant(bound, size.type.dtype).value])
    rows = [bound] * plan_capacities(function) if bound else []
    try:
        fixed = specialise(function, [argument.type.shape for argument in function.arguments], rows)
    except OutgrownError:
        raise Error(f"a list starts with more than {bound} rows. Give a larger --bound.") from None
    return fixed, [op.binds[0] for op in padded]


def size_blockers(function: Function) -> list[Blocker]:
    """A blocker for each size that still depends on data after `fix_sizes`."""
    unfixed = [op for op in function.walk() if op.binds]
    cause = "a size here depends on data, and StableHLO's consumers need it to follow from the input shapes."
    remedy = "If it is the length of a list, give --bound steps=N. Otherwise use --to c, or cut here with --output."
    return [Blocker(str(op.location), cause, remedy) for op in unfixed]


def _only_cuts_outputs(size: Op) -> bool:
    """Whether the size only says how many leading rows to keep, so that keeping more changes none of those."""
    (name,) = size.binds
    for op in size.block.walk():
        if op is size or op is size.block.terminator or name not in symbols_mentioned(op):
            continue
        dims = [dim for value in (*op.operands, *op.results) for dim in value.type.shape]
        if any(name in getattr(dim, "symbols", ()) and symbol_name(dim) is None for dim in dims):
            return False
        definition = definition_of(op)
        is_prefix = op.kind == "dynamic_slice" and all(start.constant == 0 for start in op.operands[1:])
        is_prefix |= op.kind == "slice" and all(start == 0 for start in op.attrs["starts"])
        if not (
            is_prefix or op.kind == "transpose" or (definition and definition.elementwise and len(op.operands) == 1)
        ):
            return False
    return True
