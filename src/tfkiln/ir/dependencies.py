"""What an op needs besides its operands: the values that its regions capture, and the symbols that it mentions.

A pass that moves or drops ops must keep each symbol bound before it is used.
"""

from collections.abc import Iterable, Iterator

from tfkiln.ir.attributes import SymbolRef, symbolic_parts
from tfkiln.ir.dims import symbol_name, symbols_of
from tfkiln.ir.graph import Op, Value
from tfkiln.ir.module import Module
from tfkiln.ir.specs import Role


def values_used(op: Op) -> list[Value]:
    """Its operands, then the values from outside that its regions use; each once."""
    if not op.regions:
        return list(dict.fromkeys(op.operands))
    nested = list(op.walk())
    inside = {*nested, *(block for inner in nested for block in inner.blocks)}
    return list(dict.fromkeys(value for inner in nested for value in inner.operands if value.owner not in inside))


def symbols_mentioned(op: Op) -> set[str]:
    """The symbols in this op's own attributes and in the types of its operands and results."""
    names = symbols_of(dim for value in (*op.operands, *op.results) for dim in value.type.dims or ())
    for attribute in op.attrs.values():
        for dim in symbolic_parts(attribute):
            names |= dim.symbols
    return names


def symbols_bound(op: Op) -> set[str]:
    """The symbols that `op`, or any op inside it, binds. In a loop, these are the sizes that may change."""
    return {name for inner in op.walk() for name in inner.binds}


def symbols_used(op: Op) -> set[str]:
    """The symbols that must be bound before `op` runs."""
    return set[str]().union(*map(symbols_mentioned, op.walk())) - symbols_bound(op)


def symbol_sources(values: Iterable[Value]) -> dict[str, tuple[Value, int]]:
    """For each symbol that is a bare dimension of one of `values`, the first such value and the axis."""
    sources: dict[str, tuple[Value, int]] = {}
    for value in values:
        for axis, dim in enumerate(value.type.dims or ()):
            if name := symbol_name(dim):
                sources.setdefault(name, (value, axis))
    return sources


def functions_named(op: Op) -> Iterator[str]:
    for attribute in op.attrs.values():
        for item in attribute if isinstance(attribute, tuple) else (attribute,):
            if isinstance(item, SymbolRef):
                yield item.name


def is_pure(op: Op, module: Module | None = None) -> bool:
    """Whether `op` does nothing but give its results. Without a `module`, an op that names a function may do more."""
    pending, seen = [op.walk()], set()
    while pending:
        for inner in pending.pop():
            if not inner.spec.pure and (inner is op or inner.role is not Role.TERMINATOR):
                return False
            for name in functions_named(inner):
                if module is None or name not in module.functions or not module.functions[name].region.blocks:
                    return False
                if name not in seen:
                    seen.add(name)
                    pending.append(module.functions[name].walk())
    return True


def with_callees(ops: Iterable[Op], module: Module) -> list[Op]:
    """`ops`, and every op of the functions that they name, directly or not."""
    found, seen = list(ops), set[str]()
    for op in found:
        for name in functions_named(op):
            if name not in seen and name in module.functions:
                seen.add(name)
                found += module.functions[name].walk()
    return found
