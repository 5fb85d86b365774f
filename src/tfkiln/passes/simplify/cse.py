"""Common subexpression elimination."""

from collections import ChainMap
from typing import Any

from tfkiln.ir import Block, Function, Op
from tfkiln.ir.attributes import attribute_key
from tfkiln.ir.dependencies import is_pure

_REPEATABLE = ("core.check", "core.require")
_NOT_SEMANTIC = ("message", "shown", "_output_shapes")


def merge_duplicates(function: Function) -> None:
    """Reuse an earlier pure op with the same operands and attributes. A check that has passed need not run again."""
    for block in function.region.blocks:
        _merge(block, ChainMap())


def _merge(block: Block, seen: ChainMap[Any, Op]) -> None:
    for op in block:
        for inner in op.blocks:
            _merge(inner, seen.new_child())
        if op.regions or op.binds or not (op.name in _REPEATABLE or is_pure(op)):
            continue
        attrs = {name: attribute for name, attribute in op.attrs.items() if name not in _NOT_SEMANTIC}
        key = op.name, op.location.copy, op.operands, attribute_key(attrs), tuple(result.type for result in op.results)
        if (earlier := seen.setdefault(key, op)) is not op:
            op.replace(earlier.results)
