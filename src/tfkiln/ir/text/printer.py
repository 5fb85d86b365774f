"""Modules, functions and ops as MLIR text. Values get the names that MLIR's own printer would give them."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfkiln.ir.dtypes import DType
from tfkiln.ir.graph import Block, Op, Region, Value
from tfkiln.ir.module import Function, Module
from tfkiln.ir.specs import OPAQUE
from tfkiln.ir.text import model_ops
from tfkiln.ir.text.forms import FORMS
from tfkiln.ir.text.literals import GLOBALS, NESTED
from tfkiln.ir.text.spelling import (
    dictionary_text,
    function_type_text,
    location_text,
    name_text,
    quote,
    type_text,
    types_text,
)
from tfkiln.ir.types import TensorType

_SPELLED_IN_HEADER = ("sym_visibility", "arg_attrs", "res_attrs", "function_type")
_DISCARDABLE = ("name", "device", "N", "T", "dtype")


def is_inherent(op: Op, name: str) -> bool:
    """Whether an attribute belongs to the op's definition, so that MLIR prints it as a property."""
    vocabulary = op.name.partition(".")[0]
    if name.startswith("_") or "." in name:
        return False
    if vocabulary == "tf":
        return op.spec is not OPAQUE and name not in _DISCARDABLE and not isinstance(op.attrs[name], DType)
    return vocabulary in ("tfl", "tf_saved_model") or (vocabulary == "tf_device" and name in ("device", "func"))


@dataclass(frozen=True)
class Style:
    """`elide_above` leaves out the data of constants with more elements. `result_names` may name an op's results.

    `describe` is for ops whose attributes have no text. It may give lines of comment to print in their place, and it is
    given the names of values.
    """

    elide_above: int | None = None
    locations: bool = False
    is_property: Callable[[Op, str], bool] = is_inherent
    result_names: Callable[[Op], Sequence[str]] = lambda op: ()
    describe: Callable[[Op, Callable[[Value], str]], Sequence[str]] = lambda op, name_of: ()


def print_module(module: Module, *, elide_above: int | None = None, locations: bool = False) -> str:
    text = io.StringIO()
    write_module(module, text.write, Style(elide_above, locations))
    return text.getvalue()


def print_function(function: Function, *, elide_above: int | None = None, locations: bool = False) -> str:
    text = io.StringIO()
    Printer(text.write, Style(elide_above, locations)).function(function)
    return text.getvalue()


def print_op(op: Op, *, elide_above: int | None = 16) -> str:
    """One op with its regions, for messages and debugging."""
    text = io.StringIO()
    printer = Printer(text.write, Style(elide_above))
    region = op.parent.region if op.parent else None
    while region and region.op and region.op.parent:
        region = region.op.parent.region
    printer.name_values(region.blocks if region else [], _Counters())
    printer.op(op)
    return text.getvalue()


def write_module(module: Module, write: Callable[[str], object], style: Style) -> None:
    """Stream the text, so that no more than one weight is in memory as text."""
    Printer(write, style).module(module)


@dataclass
class _Counters:
    values: int = 0
    arguments: int = 0
    conflicts: int = 0
    taken: frozenset[str] = frozenset()


class Printer:
    def __init__(self, write: Callable[[str], object], style: Style) -> None:
        self.write = write
        self.style = style
        self.indent = ""
        self.names: dict[Value | Block, str] = {}

    def module(self, module: Module) -> None:
        attrs = {name: value for name, value in module.attrs.items() if name not in (GLOBALS, NESTED, "sym_name")}
        name = f" @{name_text(module.attrs['sym_name'])}" if "sym_name" in module.attrs else ""
        self.write(f"{self.indent}module{name}{self.attributes(attrs, ' attributes ')} {{\n")
        self.indent += "  "
        if GLOBALS in module.attrs:
            self.name_values([module.attrs[GLOBALS]], _Counters())
            self.ops(module.attrs[GLOBALS])
        self.ops(model_ops.describe(module))
        entries = {signature.function for signature in module.entry_points()}
        for function in module.functions.values():
            self.function(function, "private" if entries and function.name not in entries else "public")
        for nested in module.attrs.get(NESTED, ()):
            self.module(nested)
        self.indent = self.indent[2:]
        self.write(f"{self.indent}}}\n")

    def function(self, function: Function, visibility: str = "public") -> None:
        self.names = {}
        self.name_values(function.region.blocks, _Counters())
        inputs, outputs = function_types(function)
        names = [f"{self.names[value]}: " for value in function.arguments] if function.region.blocks else []
        arguments = self._annotated(inputs, function.attrs.get("arg_attrs", ()))
        arguments[: len(names)] = [name + text for name, text in zip(names, arguments, strict=False)]
        results = ", ".join(self._annotated(outputs, function.attrs.get("res_attrs", ())))
        if len(outputs) > 1 or results.endswith("}"):
            results = f"({results})"
        attrs = {name: value for name, value in function.attrs.items() if name not in _SPELLED_IN_HEADER}
        if function.symbols_made:
            attrs[model_ops.SYMBOLS_MADE] = function.symbols_made
        visibility = function.attrs.get("sym_visibility", visibility)
        self.write(f"{self.indent}func.func {'' if visibility == 'public' else visibility + ' '}")
        self.write(f"@{name_text(function.name)}({', '.join(arguments)}){' -> ' if results else ''}{results}")
        self.write(self.attributes(attrs, " attributes "))
        if function.region.blocks:
            self.write(" ")
            self.region(function.region, with_arguments=False)
        self.write("\n")

    def _annotated(self, types: Sequence[TensorType], attrs: Sequence[Mapping[str, Any]]) -> list[str]:
        padded = [*attrs, *[{}] * len(types)]
        return [type_text(type) + self.attributes(extra) for type, extra in zip(types, padded, strict=False)]

    def region(self, region: Region, *, with_arguments: bool = True) -> None:
        self.write("{\n")
        for index, block in enumerate(region.blocks):
            if index or (with_arguments and (block.arguments or not block.first)):
                arguments = ", ".join(f"{self.names[value]}: {type_text(value.type)}" for value in block.arguments)
                self.write(f"{self.indent}{self.names[block]}{f'({arguments})' if arguments else ''}:\n")
            self.indent += "  "
            self.ops(block)
            self.indent = self.indent[2:]
        self.write(f"{self.indent}}}")

    def ops(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.write(self.indent)
            self.op(op)
            self.write(f" {location_text(op.location)}\n" if self.style.locations else "\n")
            for line in self._description(op):
                self.write(f"{self.indent}//   {line}\n")

    def _description(self, op: Op) -> Sequence[str]:
        return self.style.describe(op, lambda value: self.use([value]))

    def op(self, op: Op) -> None:
        if op.results:
            groups: dict[str, int] = {}
            for result in op.results:
                group = self.use([result]).partition("#")[0]
                groups[group] = groups.get(group, 0) + 1
            self.write(", ".join(name if count == 1 else f"{name}:{count}" for name, count in groups.items()) + " = ")
        form = FORMS.get(op.name)
        if form and not op.binds and form.fits(op):
            at_function_level = op.parent is not None and op.parent.op is None
            self.write(op.name.removeprefix("func.") if at_function_level else op.name)
            form.print(self, op)
        else:
            self.generic(op)

    def generic(self, op: Op) -> None:
        self.write(f"{quote(op.name)}({self.use(op.operands)})")
        if "successors" in op.attrs:
            self.write(f"[{', '.join(self.names[block] for block in op.attrs['successors'])}]")
        properties, others = self.split_attributes(op)
        self.write(properties)
        for index, region in enumerate(op.regions):
            self.write(", " if index else " (")
            self.region(region)
        self.write(f"{')' if op.regions else ''}{others} : {self.signature(op)}")

    def split_attributes(self, op: Op) -> tuple[str, str]:
        """The text of the properties, and that of the other attributes."""
        attrs = {name: value for name, value in op.attrs.items() if name != "successors"}
        if self._description(op):
            attrs = {}
        properties = {name: attrs.pop(name) for name in list(attrs) if self.style.is_property(op, name)}
        if op.binds:
            attrs[model_ops.BINDS] = op.binds
        return self.attributes(properties, " <") + (">" if properties else ""), self.attributes(attrs)

    def attributes(self, attrs: Mapping[str, Any], prefix: str = " ", *, without: Sequence[str] = ()) -> str:
        shown = {name: value for name, value in attrs.items() if name not in without}
        return prefix + dictionary_text(shown, self.style.elide_above) if shown else ""

    def signature(self, op: Op) -> str:
        return function_type_text((value.type for value in op.operands), [value.type for value in op.results])

    def use(self, values: Iterable[Value]) -> str:
        return ", ".join(self.names.get(value, "%undefined") for value in values)

    def typed_use(self, values: Sequence[Value]) -> str:
        return f"{self.use(values)} : {types_text(value.type for value in values)}"

    def name_values(self, blocks: Sequence[Block], counters: _Counters) -> None:
        """Name a region's own values first. Each of its nested regions then numbers its values from that same point."""
        taken = set(counters.taken)
        for index, block in enumerate(blocks):
            self.names[block] = f"^bb{index}"
            for argument in block.arguments:
                if index == 0:
                    self.names[argument] = f"%arg{counters.arguments}"
                    counters.arguments += 1
                else:
                    self.names[argument] = f"%{counters.values}"
                    counters.values += 1
            for op in block:
                self._name_results(op, counters, taken)
        counters.taken = frozenset(taken)
        for region in (region for block in blocks for op in block for region in op.regions):
            self.name_values(region.blocks, replace(counters))

    def _name_results(self, op: Op, counters: _Counters, taken: set[str]) -> None:
        form = FORMS.get(op.name)
        hints = ["cst"] if op.name == "tf.Const" else form.result_names(op) if form else self.style.result_names(op)
        if len(hints) != len(op.results):
            hints = [""] * len(op.results)
        for hint in dict.fromkeys(hints):
            name = hint or str(counters.values)
            if not hint:
                counters.values += 1
            while name in taken:
                name, counters.conflicts = f"{hint}_{counters.conflicts}", counters.conflicts + 1
            if hint:
                taken.add(name)
            group = [result for result, its in zip(op.results, hints, strict=True) if its == hint]
            for index, result in enumerate(group):
                self.names[result] = f"%{name}#{index}" if len(group) > 1 else f"%{name}"


def function_types(function: Function) -> tuple[tuple[TensorType, ...], tuple[TensorType, ...]]:
    """The types of the arguments and of the results. A function that never returns keeps them in an attribute."""
    for block in function.region.blocks:
        if block.last and block.last.name == "func.return":
            return tuple(value.type for value in function.arguments), tuple(value.type for value in block.yielded)
    if "function_type" in function.attrs:
        return function.attrs["function_type"].inputs, function.attrs["function_type"].results
    return tuple(value.type for value in function.arguments), ()
