"""Applies to `tf.*` ops what core's optimiser finds out about them, and leaves the others as they were written."""

from tfkiln.core import Lowered, Tensor
from tfkiln.ir import Block, Function, Module, Op, Role, Value
from tfkiln.ir.dependencies import is_pure
from tfkiln.passes.optimise import clean_up
from tfkiln.passes.simplify.dead_code import remove_dead_code
from tfkiln.passes.simplify.forwarding import forward_invariants
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.value_analysis import ValueAnalysis

_OBSERVE = "analysis.observe"


def canonicalize(module: Module) -> None:
    for function in module.functions.values():
        changed = len(function.region.blocks) == 1
        while changed:
            forward_invariants(function)
            _simplify(function.body, _meanings(module, function), {})
            changed = sum(map(_take_known_branch, function.walk())) > 0
            remove_dead_code(function, module)


def _meanings(module: Module, function: Function) -> dict[Value, Value]:
    """The value in optimised core that each `tf.*` value equals. An opaque op keeps each alive during optimisation."""
    observed: list[Value] = []

    def see(value: Value, lowered: Lowered) -> None:
        if isinstance(lowered, Tensor):
            analysis.b.insert(_OBSERVE, [lowered], attrs={"index": len(observed)})
            observed.append(value)

    analysis = ValueAnalysis(module, see, enters_callees=False)
    analysis.function(function)
    analysis.b.insert("func.return", [])
    clean_up(analysis.b.function)
    found: dict[Value, set[Value]] = {}
    for op in analysis.b.function.walk():
        if op.name == _OBSERVE:
            found.setdefault(observed[op.attrs["index"]], set()).update(op.operands)
    return {value: meanings.pop() for value, meanings in found.items() if len(meanings) == 1}


def _simplify(block: Block, meanings: dict[Value, Value], outer: dict[Value, Value]) -> None:
    """`outer` has, for each meaning, the first value in scope that has it."""
    first = {meanings[value]: value for value in reversed(block.arguments) if value in meanings} | outer
    for op in block:
        for inner in op.blocks:
            _simplify(inner, meanings, first)
        may_go = op.name.startswith("tf.") and op.role is Role.PLAIN and is_pure(op)
        for result in (result for result in op.results if result in meanings):
            same, emit = first.get(meanings[result]), Emitter.ahead_of(op)
            if same is None and may_go and meanings[result].constant is not None:
                same = emit.constant(meanings[result].constant, result.type.dtype)
            if same and may_go and same.type.dtype == result.type.dtype:
                result.replace_uses(emit.retyped([same], [result.type])[0])
            first.setdefault(meanings[result], same or result)


def _take_known_branch(op: Op) -> bool:
    kind = op.name.removeprefix("tf.").removeprefix("Stateless").removesuffix("Region")
    selector = op.operands[0].constant if kind in ("If", "Case") else None
    if getattr(selector, "shape", None) != () or selector is None:
        return False
    arms = op.blocks or (op.attrs["branches"] if kind == "Case" else (op.attrs["then_branch"], op.attrs["else_branch"]))
    index = int(not selector) if kind == "If" else int(selector)
    arm, emit = arms[index if 0 <= index < len(arms) else -1], Emitter.ahead_of(op)
    if not op.regions:
        op.replace(emit.op("StatefulPartitionedCall", op.operands[1:], types_of(op.results), f=arm).results)
        return True
    for inner in arm.ops()[:-1]:
        op.block.insert(inner, op)
    op.replace(emit.retyped(arm.yielded, types_of(op.results)))
    return True
