"""Makes every access name its variable directly, even where a branch or a loop picks the handle at run time."""

from collections.abc import Collection

from tfkiln.ir import Block, Function, Module, Op, TensorType, Value
from tfkiln.ir.dtypes import BOOL, I32, RESOURCE
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.state.aliases import Aliases

ACCESSES = ("tf.ReadVariableOp", "tf.AssignVariableOp", "tf.VarIsInitializedOp", "tf.DestroyResourceOp")


def resolve_handles(module: Module) -> None:
    """Replace a handle that is chosen at run time with its variable's number, and each access with a branch on that."""
    aliases = Aliases(module)
    passed = [value for value in aliases.handles if not value.producer("tf.VarHandleOp")]
    numbers = {name: number for number, name in enumerate(_numberable(aliases, passed))}
    if not numbers:
        return
    for op in module.walk():
        if op.name == "tf.VarHandleOp" and (number := numbers.get(op.attrs.get("shared_name", ""))) is not None:
            for user in [user for user in op.result.users if user.name not in ACCESSES]:
                user.replace_operand(op.result, Emitter.behind(op).constant(number))
    for value in passed:
        choices = {name: numbers[name] for name in aliases.of(value) if isinstance(name, str) and name in numbers}
        if choices:
            value.type = TensorType(I32, ())
            for access in [user for user in value.users if user.name in ACCESSES]:
                access.replace(_dispatch(Emitter.ahead_of(access), access, list(choices.items())))


def _numberable(aliases: Aliases, passed: list[Value]) -> list[str]:
    """The variables whose handles are passed around, except those that may alias one that needs a real handle."""
    groups = [aliases.of(value) for value in passed]
    names = {name for group in groups for name in group if isinstance(name, str)}
    names = {name for name in names if all(op.name in ACCESSES for op in aliases.uses[name])}
    while mixed := [group for group in groups if not names.isdisjoint(group) and not names.issuperset(group)]:
        names.difference_update(*mixed)
    return sorted(names)


def _dispatch(emit: Emitter, access: Op, choices: list[tuple[str, int]]) -> list[Value]:
    (name, number), *others = choices
    number_given, *operands = access.operands
    if not others:
        return emit.op(
            access.name, [handle_of(emit, name), *operands], types_of(access.results), **access.attrs
        ).results
    is_first = emit.value("Equal", [number_given, emit.constant(number)], TensorType(BOOL, ()))
    arms = [Block(), Block()]
    for arm, left in zip(arms, (choices[:1], others), strict=True):
        inside = Emitter(arm, None, access.location)
        inside.op("Yield", _dispatch(inside, access, left))
    return emit.op("IfRegion", [is_first], types_of(access.results), arms, is_stateless=False).results


def handle_of(emit: Emitter, name: str) -> Value:
    return emit.value("VarHandleOp", [], TensorType(RESOURCE, ()), container="", shared_name=name)


def gather_handles(function: Function, names: Collection[str] | None = None) -> dict[str, Value]:
    """Keep one `VarHandleOp` for each of these variables, by default for all, in the function's own block."""
    handles: dict[str, Value] = {}
    for op in function.walk():
        name = op.attrs.get("shared_name") if op.name == "tf.VarHandleOp" else None
        if not name or (names is not None and name not in names):
            continue
        if name in handles:
            op.replace([handles[name]])
            continue
        handles[name] = op.result
        holder = op
        while holder.block.op:
            holder = holder.block.op
        if holder is not op:
            holder.block.insert(op, holder)
    return handles
