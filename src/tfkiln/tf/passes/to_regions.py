"""Functional control flow becomes regions that call the same functions."""

from collections.abc import Sequence

from tfkiln.ir import Block, Module, Op, Region, SymbolRef, TensorType, Value
from tfkiln.ir.dtypes import BOOL

_FUNCTIONAL_ATTRS = {"cond", "body", "then_branch", "else_branch", "branches", "T", "Tin", "Tout", "Tcond"}


def functional_to_regions(module: Module) -> None:
    """Turn While, If and Case, stateless or not, into WhileRegion, IfRegion and CaseRegion."""
    for op in module.walk():
        kind = op.name.removeprefix("tf.").removeprefix("Stateless")
        if kind == "While":
            types = [operand.type for operand in op.operands]
            condition, body = Block(types), Block(types)
            _call(condition, op, op.attrs["cond"], condition.arguments, [TensorType(BOOL, ())], module)
            _call(body, op, op.attrs["body"], body.arguments, [result.type for result in op.results], module)
            _replace(op, "tf.WhileRegion", op.operands, [condition, body])
        elif kind in ("If", "Case"):
            callees = op.attrs["branches"] if kind == "Case" else (op.attrs["then_branch"], op.attrs["else_branch"])
            arms = [Block() for _ in callees]
            for arm, callee in zip(arms, callees, strict=True):
                _call(arm, op, callee, op.operands[1:], [result.type for result in op.results], module)
            _replace(op, f"tf.{kind}Region", op.operands[:1], arms)


def _call(
    block: Block, op: Op, callee: SymbolRef, operands: Sequence[Value], types: list[TensorType], module: Module
) -> None:
    function = module.functions.get(callee.name)
    if function and len(function.region.blocks) == 1:
        types = [result.type for result in function.results]
    call = block.insert(Op("func.call", operands, types, {"callee": callee}, location=op.location))
    block.insert(Op("tf.Yield", call.results, location=op.location))


def _replace(op: Op, name: str, operands: Sequence[Value], blocks: list[Block]) -> None:
    attrs = {"is_stateless": "Stateless" in op.name}
    attrs |= {key: value for key, value in op.attrs.items() if key not in _FUNCTIONAL_ATTRS}
    types = [result.type for result in op.results]
    op.replace(op.block.insert(Op(name, operands, types, attrs, map(Region, blocks), op.location), op).results)
