"""Copies callees into regions for the length of a pass, and outlines them into functions again afterwards.

The compiler's passes on state and lists expect regions, since the compiler inlines everything first. A `tf-opt` pass
must keep the module's functions. So, for a while, `tf.While`, `tf.If` and `tf.Case` become their region forms, and a
call becomes a branch with one arm.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tfkiln.ir import Block, Function, Module, Op, Role, SymbolRef, Value
from tfkiln.ir.cloning import Cloner
from tfkiln.ir.dependencies import functions_named, values_used
from tfkiln.ir.dtypes import RESOURCE, VARIANT
from tfkiln.ir.text import print_function
from tfkiln.passes.loops import carried_values
from tfkiln.tf.emitter import Emitter, types_of
from tfkiln.tf.passes.to_functional import outline
from tfkiln.tf.state.aliases import is_handle
from tfkiln.tf.state.lifting import capture_carried_handles
from tfkiln.tf.validation import callee_keys, callees_of

ORIGIN = "tfkiln.origin"
_DESCRIBE_OPERANDS = ("T", "Tin", "Tout", "output_shapes", "_output_shapes", "_read_only_resource_inputs")


@dataclass(eq=False)
class Origin:
    """The functional op that a region op was made from."""

    name: str
    attrs: dict[str, Any]
    keys: tuple[str, ...]
    callees: list[str]
    arguments: Sequence[Value]


@contextmanager
def callees_as_regions(module: Module, is_wanted: Callable[[Op], bool], suffix: str) -> Iterator[list[Function]]:
    """Gives the functions that no wanted op names. In each, wanted ops hold copies of their callees, recursively."""
    mentions = Counter(name for op in module.walk() for name in functions_named(op))
    inner = {name for op in module.walk() if callee_keys(op) and is_wanted(op) for name in functions_named(op)}
    roots = [
        function for function in module.functions.values() if function.region.blocks and function.name not in inner
    ]
    for root in roots:
        pending = [(op, frozenset[str]()) for op in root.walk()]
        for op, callers in pending:
            if callee_keys(op) and is_wanted(op) and (made := _to_regions(module, op, callers)):
                nested = callers.union(made.attrs[ORIGIN].callees)
                pending += [(copy, nested) for block in made.blocks for copy in block.walk()]
    yield roots
    outliner = _Outliner(module, suffix, {name for name in inner if mentions[name] == 1})
    for root in roots:
        for op in [op for block in module.functions[root.name].region.blocks for op in block.walk_inner_first()]:
            if ORIGIN in op.attrs:
                outliner.restore(op)
    _drop_unused(module, inner)


def is_private(function: Function) -> bool:
    return bool(function.attrs.get("sym_visibility", "public") != "public")


def passes_handles(op: Op) -> bool:
    return any(value.type.dtype in (VARIANT, RESOURCE) for value in (*op.operands, *op.results))


def forward_handles(function: Function) -> bool:
    """Use each handle directly, not through ops that pass it on. Gives False if some are still chosen at run time."""
    is_direct = True
    for op in [op for block in function.region.blocks for op in block.walk_inner_first()]:
        if op.role is Role.IDENTITY or op.name == "tf.Cast":
            if all(map(is_handle, op.operands)):
                op.replace(op.operands)
        elif op.role is Role.LOOP:
            capture_carried_handles(op)
        elif op.role is Role.BRANCH:
            columns = enumerate(zip(*(block.yielded for block in op.blocks), strict=True))
            same = {
                at: it[0] for at, it in columns if is_handle(it[0]) and len(set(it)) == 1 and it[0].block.op is not op
            }
            for index, handle in same.items():
                op.results[index].replace_uses(handle)
            carried_values.drop(op, same)
        if op.role in (Role.LOOP, Role.BRANCH) or (op.parent and op.role is Role.IDENTITY):
            is_direct &= not any(is_handle(result) and result.users for result in op.results)
            is_direct &= all(
                it.users.keys() <= {it.block.last} for block in op.blocks for it in block.arguments if is_handle(it)
            )
    return is_direct


def _to_regions(module: Module, op: Op, callers: frozenset[str]) -> Op | None:
    keys = callee_keys(op)
    names = callees_of(op)
    if any(
        name in callers or name not in module.functions or len(module.functions[name].region.blocks) != 1
        for name in names
    ):
        return None
    is_loop, is_call, emit = "cond" in keys, op.role is Role.CALL, Emitter.ahead_of(op)
    arguments = op.operands if is_loop or is_call else op.operands[1:]
    blocks = []
    for callee in (module.functions[name] for name in names):
        blocks.append(block := Block(types_of(callee.arguments) if is_loop else ()))
        cloner = Cloner(dict(zip(callee.arguments, block.arguments if is_loop else arguments, strict=True)))
        block.insert(Op("tf.Yield", cloner.inline(callee.body, block)))
    kind = "WhileRegion" if is_loop else "IfRegion" if "then_branch" in keys else "CaseRegion"
    operands = arguments if is_loop else [emit.constant(0)] if is_call else op.operands[:1]
    made = emit.op(kind, operands, types_of(op.results), blocks)
    made.attrs[ORIGIN] = Origin(op.name, op.attrs, keys, names, () if is_loop else arguments)
    op.replace(made.results)
    return made


@dataclass
class _Outliner:
    module: Module
    suffix: str
    replaceable: set[str]

    def restore(self, op: Op) -> None:
        origin: Origin = op.attrs[ORIGIN]
        is_loop, is_call = op.role is Role.LOOP, not set(origin.keys) & {"cond", "then_branch", "branches"}
        captures = _in_original_order(_captured(op), origin.arguments)
        if is_loop:
            op.blocks[1].terminator.set_operands([*op.blocks[1].yielded, *captures])
        pairs = zip(origin.callees, op.blocks, strict=True)
        targets = [self._add(outline(block, captures, name), is_call) for name, block in pairs]
        attrs = {name: value for name, value in origin.attrs.items() if name not in _DESCRIBE_OPERANDS}
        attrs |= (
            {"branches": tuple(targets)} if "branches" in origin.keys else dict(zip(origin.keys, targets, strict=True))
        )
        types = types_of(op.blocks[0].yielded if is_call else [*op.results, *(captures if is_loop else ())])
        emit, selector = Emitter.ahead_of(op), op.operands[0].op if is_call else None
        restored = emit.op(origin.name, [*(() if is_call else op.operands), *captures], types, **attrs)
        op.replace(restored.results[: len(op.results)])
        if selector and not selector.result.users:
            selector.erase()

    def _add(self, function: Function, is_called: bool) -> SymbolRef:
        """A function that only this op named changes in place, unless it is public and is called. Others get a copy."""
        functions, original = self.module.functions, self.module.functions[function.name]
        if function.name in self.replaceable and (is_private(original) or not is_called):
            self.replaceable.remove(function.name)
            function.attrs = {name: value for name, value in original.attrs.items() if name == "sym_visibility"}
            functions[function.name] = function
            return SymbolRef(function.name)
        function.name += self.suffix
        namesake = functions.get(function.name)
        is_known = namesake is not None and print_function(namesake) == print_function(function)
        return SymbolRef(function.name if is_known else self.module.add(function).name)


def _captured(op: Op) -> list[Value]:
    used = (value for block in op.blocks for inner in block for value in values_used(inner))
    return [value for value in dict.fromkeys(used) if value.block.op is not op]


def _in_original_order(captures: list[Value], arguments: Sequence[Value]) -> list[Value]:
    """A new value takes the place of the handle that it was read from, or of the next argument that is gone."""
    places = {value: arguments.index(value) for value in captures if value in arguments}
    for value in captures:
        if value not in places and (read := value.producer("tf.ReadVariableOp")) and read.operands[0] in arguments:
            places[value] = arguments.index(read.operands[0])
    free = (place for place in range(len(arguments) + len(captures)) if place not in places.values())
    places |= {value: next(free) for value in captures if value not in places}
    return sorted(captures, key=places.__getitem__)


def _drop_unused(module: Module, candidates: set[str]) -> None:
    while True:
        named = {name for op in module.walk() for name in functions_named(op)}
        unused = [
            name for name in candidates - named if name in module.functions and is_private(module.functions[name])
        ]
        if not unused:
            return
        for name in unused:
            del module.functions[name]
