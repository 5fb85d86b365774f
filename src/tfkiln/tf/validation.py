"""Finds the ops in MLIR text that break their own definitions, so that no pass has to cope with them."""

from tfkiln.errors import InvalidError
from tfkiln.ir import Module, Op, Role, SymbolRef
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.text.printer import function_types
from tfkiln.tf import vocabulary

_CALLEES = {"While": ("cond", "body"), "If": ("then_branch", "else_branch"), "Case": ("branches",)}


def callee_keys(op: Op) -> tuple[str, ...]:
    """The attributes that name what a call, or functional control flow, runs."""
    if op.role is Role.CALL:
        return (op.spec.callee,)
    return _CALLEES.get(op.name.removeprefix("tf.").removeprefix("Stateless"), ())


def callees_of(op: Op) -> list[str]:
    refs = (ref for key in callee_keys(op) for ref in (op.attrs[key] if key == "branches" else [op.attrs[key]]))
    return [ref.name for ref in refs]


def signature_fault(op: Op) -> str | None:
    """How one of TensorFlow's ops differs from its entry in the registry."""
    definition = vocabulary.op_def(op.kind) if op.name.startswith("tf.") else None
    schema = vocabulary.schema(op.kind)
    if definition is None or schema is None or callee_keys(op):
        return None
    for noun, values, expected in (("operands", op.operands, schema.inputs), ("results", op.results, schema.outputs)):
        single = sum(not argument.length_attr for argument in expected)
        if len(values) < single or (single == len(expected) and len(values) != single):
            return f"has {len(values)} {noun}, and needs {single}"
    attrs = vocabulary.attributes(op)
    missing = [attr.name for attr in definition.attr if attr.name not in attrs]
    return f"lacks the attribute {missing[0]}" if missing else None


def check_structure(module: Module) -> None:
    """Calls, loops and branches must fit the functions and the regions that they run."""
    for op in module.walk():
        if fault := _region_fault(op) or (callee_keys(op) and _call_fault(module, op)):
            raise InvalidError(f"{op.location}: {op.name} {fault}.")


def _region_fault(op: Op) -> str | None:
    if any(block.last is None for block in op.blocks):
        return "has an empty block"
    if op.role is Role.CONSTANT and ("value" not in op.attrs or len(op.results) != 1):
        return "needs a value and one result"
    if op.role is Role.BRANCH:
        fits = (
            len(op.operands) == 1
            and len(op.blocks) > 0
            and all(len(arm.yielded) == len(op.results) for arm in op.blocks)
        )
        return None if fits else "needs one operand, and regions that each yield its results"
    if op.role is Role.LOOP:
        counts = {len(op.operands), len(op.results), *(len(block.arguments) for block in op.blocks)}
        fits = len(op.blocks) == 2 and len(op.blocks[0].yielded) > 0 and counts == {len(op.blocks[1].yielded)}
        return None if fits else "needs a condition and a body that take and give as many values as it does"
    return None


def _call_fault(module: Module, op: Op) -> str | None:
    keys = callee_keys(op)
    for key in keys:
        if not isinstance(op.attrs.get(key), tuple if key == "branches" else SymbolRef):
            return f"lacks the attribute {key}"
    has_selector = op.role is not Role.CALL and "cond" not in keys
    given = len(op.operands) - 1 if has_selector else len(op.operands)
    for name in functions_named(op):
        if name not in module.functions:
            return f"names the function @{name}, which is not defined"
    for index, name in enumerate(callees_of(op)):
        inputs, outputs = function_types(module.functions[name])
        wanted = 1 if keys[0] == "cond" and index == 0 else len(op.results)
        if (len(inputs), len(outputs)) != (given, wanted):
            return f"needs @{name} to take {given} values and give {wanted}"
    return None
