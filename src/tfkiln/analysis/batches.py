"""Finds whether a function treats each row of a batch independently, so that parts of the batch can run separately.

The batch is the named size that every result begins with. Each value must have it as exactly one axis, or not depend on
it at all. An op that is not listed here is assumed to mix rows.
"""

from collections.abc import Callable, Iterable

from tfkiln.core import definition_of
from tfkiln.ir import Function, Op, Role, Value
from tfkiln.ir.attributes import symbolic_parts
from tfkiln.ir.dependencies import symbols_mentioned
from tfkiln.ir.dims import product, substitute, symbol, symbol_name, symbols_of


def _all_but_first(op: Op) -> Iterable[int]:
    return range(1, len(op.result.type.shape))


def _last(op: Op) -> Iterable[int]:
    return [len(op.result.type.shape) - 1]


def _sliced(op: Op) -> Iterable[int]:
    steps = zip(op.attrs["starts"], op.attrs["strides"], strict=True)
    return [axis for axis, step in enumerate(steps) if step != (0, 1)]


_WORKS_ALONG: dict[str, Callable[[Op], Iterable[int]]] = {
    **dict.fromkeys(("conv", "max_pool", "avg_pool"), _all_but_first),
    **dict.fromkeys(("softmax", "log_softmax", "normalize"), _last),
    **dict.fromkeys(("reverse", "dynamic_slice", "dynamic_update_slice"), lambda op: op.attrs["axes"]),
    **dict.fromkeys(("concat", "cumulative"), lambda op: [op.attrs["axis"]]),
    "pad": lambda op: [axis for axis, pair in enumerate(op.attrs["padding"]) if pair != (0, 0)],
    "slice": _sliced,
    "grow": lambda op: [0],
}
"""The ops that leave the other axes where and as they are."""


def batched_arguments(function: Function) -> list[bool] | None:
    """Which arguments begin with the batch, or None if its rows may not be computed apart."""
    firsts = {symbol_name(shape[0]) if (shape := result.type.shape) else None for result in function.results}
    name = firsts.pop() if len(firsts) == 1 else None
    if name is None:
        return None
    batch = _Batch(name)
    axes = [batch.axis(argument) for argument in function.arguments]
    is_given = 0 in axes and set(axes) <= {0, None} and all(map(batch.is_whole_axis, function.arguments))
    return [axis == 0 for axis in axes] if is_given and all(map(batch.is_kept_apart, function.walk())) else None


class _Batch:
    def __init__(self, name: str) -> None:
        self.name = name

    def axis(self, value: Value) -> int | None:
        return next((axis for axis, dim in enumerate(value.type.shape) if symbol_name(dim) == self.name), None)

    def is_whole_axis(self, value: Value) -> bool:
        mentions = sum(self.name in symbols_of([dim]) for dim in value.type.shape)
        return mentions == (self.axis(value) is not None)

    def is_kept_apart(self, op: Op) -> bool:
        if not all(map(self.is_whole_axis, op.results)):
            return False
        if op.regions:
            return self._carries_rows(op)
        if op.role is Role.TERMINATOR or _only_checks(op):
            return True
        if op.name == "core.require":  # The requirement must hold or fail alike for every number of rows above 0.
            gap = op.attrs["right"] - op.attrs["left"]
            for_one_row = substitute(gap, {self.name: 1})
            is_not_empty = op.attrs["relation"] == "<=" and gap == symbol(self.name) - 1
            return is_not_empty or gap in (for_one_row, for_one_row * symbol(self.name))
        if self.name not in symbols_mentioned(op):
            return op.spec.pure  # Every part of the batch will run it again.
        numbers = (attribute for key, attribute in op.attrs.items() if key not in ("shape", "sizes"))
        if any(self.name in dim.symbols for attribute in numbers for dim in symbolic_parts(attribute)):
            return False
        axis = self.axis(op.result) if len(op.results) == 1 else None
        return axis is not None and self._computes_by_rows(op, axis)

    def _carries_rows(self, op: Op) -> bool:
        if op.role is Role.LOOP:
            stages = [op.operands, *(block.arguments for block in op.blocks), op.blocks[1].yielded, op.results]
        else:
            stages = [*(block.yielded for block in op.blocks), op.results]
        return len({tuple(map(self.axis, values)) for values in stages}) == 1

    def _computes_by_rows(self, op: Op, axis: int) -> bool:
        definition, axes = definition_of(op), list(map(self.axis, op.operands))
        from_end = axis - len(op.result.type.shape)
        if op.kind == "broadcast" or (definition and definition.elementwise) or (op.kind == "matmul" and from_end < -2):
            return all(self._lines_up(operand, from_end) for operand in op.operands)
        if op.kind in _WORKS_ALONG:
            sources = {"concat": len(axes), "dynamic_update_slice": 2}.get(op.kind, 1)
            in_place = axes == [axis] * sources + [None] * (len(axes) - sources)
            return in_place and axis not in _WORKS_ALONG[op.kind](op)
        if op.kind == "gather":
            return axes[0] is None and op.attrs["batch_dims"] == 0
        if axes[:1] in ([], [None]):
            return False
        shape = op.operands[0].type.shape
        if op.kind == "matmul":
            return axes == [len(shape) - 2 + op.attrs["transpose_x"], None]
        if op.kind == "reshape":
            return product(shape[axes[0] :]) == product(op.result.type.shape[axis:])
        return op.kind in ("transpose", "reduce", "mean", "arg_reduce")

    def _lines_up(self, operand: Value, from_end: int) -> bool:
        shape, axis = operand.type.shape, self.axis(operand)
        return len(shape) < -from_end or shape[from_end] == 1 if axis is None else axis - len(shape) == from_end


def _only_checks(op: Op) -> bool:
    """Whether `op` only feeds a check. A check of all the rows fails exactly when that of some part does."""
    if op.kind == "reduce" and op.attrs["kind"] == "all" and op.result.type.shape == ():
        return all(user.name == "core.check" for user in op.result.users)
    return op.name == "core.check"
