"""Reads modules, functions, regions and ops."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tfkiln.ir.graph import Block, Location, Op, Region, Value
from tfkiln.ir.module import Function, Module
from tfkiln.ir.text import model_ops
from tfkiln.ir.text.attribute_parser import AttributeParser
from tfkiln.ir.text.forms import FORMS, Use, form_of
from tfkiln.ir.text.literals import GLOBALS, NESTED, FunctionType
from tfkiln.ir.text.scanner import NAME
from tfkiln.ir.text.spelling import type_text, types_text
from tfkiln.ir.types import TensorType

_VALUE = re.compile(r"(%[\w$.-]+)(?:\s*#(\d+))?")
_RESULTS = re.compile(r"(%[\w$.-]+)(?:\s*:\s*(\d+))?")
_LABEL = re.compile(r"\^[\w$.-]+")
_ALIAS = re.compile(r"([!#][\w$.-]+)\s*=")
_METADATA = re.compile(r"\{-#.*?#-\}", re.DOTALL)


def parse_module(text: str, filename: str = "<text>", first_line: int = 1) -> Module:
    """Parse a module. Top-level ops are put in one, and an op without a location gets its place in the text."""
    parser = Parser(text, filename, first_line)
    try:
        return parser.file()
    except RecursionError:
        raise parser.error("brackets are nested too deeply") from None


@dataclass
class _Scope:
    """The names of one region. `awaited` holds stand-ins for the values that were used before their definition."""

    is_isolated: bool
    values: dict[str, list[Value]] = field(default_factory=dict)
    awaited: dict[str, list[tuple[Use, Value]]] = field(default_factory=dict)
    blocks: dict[str, tuple[Block, int]] = field(default_factory=dict)


class Parser(AttributeParser):
    def __init__(self, text: str, filename: str, first_line: int = 1) -> None:
        super().__init__(text, filename, first_line)
        self._scopes = [_Scope(is_isolated=True)]
        self._starts: dict[Op, int] = {}

    def file(self) -> Module:
        block = Block()
        while not self.at_end:
            if alias := self.match(_ALIAS):
                self.aliases[alias[1]] = self.type() if alias[1][0] == "!" else self.attribute()
            elif not self.match(_METADATA):
                block.insert(self.op())
        self._close_scope()
        only = block.first if block.first is block.last else None
        return self._module(only.blocks[0], only.attrs) if only and _is_module(only) else self._module(block, {})

    def _module(self, block: Block, attrs: dict[str, Any]) -> Module:
        module = Module(attrs=attrs)
        for op in block:
            try:
                self._add_to_module(module, op)
            except (KeyError, AttributeError) as error:
                raise self.error(f"an attribute of {op.name} is missing or wrong: {error}", self._starts[op]) from None
        return module

    def _add_to_module(self, module: Module, op: Op) -> None:
        if op.name == "func.func":
            function = self._function(op)
            if function.name in module.functions:
                raise self.error(f"redefinition of symbol named '{function.name}'", self._starts[op])
            module.add(function)
        elif _is_module(op):
            module.attrs[NESTED] = (*module.attrs.get(NESTED, ()), self._module(op.blocks[0], op.attrs))
        elif not model_ops.absorb(module, op):
            module.attrs.setdefault(GLOBALS, Block()).insert(op)

    def _function(self, op: Op) -> Function:
        name, declared = op.attrs.pop("sym_name"), op.attrs.pop("function_type")
        symbols_made = op.attrs.pop(model_ops.SYMBOLS_MADE, 0)
        function = Function(name, Region(*op.blocks), op.attrs, symbols_made)
        if any(block.last is None for block in op.blocks):
            raise self.error(f"a block of @{name} is empty: it must end in a return or a branch", self._starts[op])
        returns = [block.terminator for block in op.blocks if block.terminator.name == "func.return"]
        for terminator in returns:
            given = tuple(value.type for value in terminator.operands)
            if given != declared.results:
                cause = f"@{name} is declared to return ({types_text(declared.results)}), not ({types_text(given)})"
                raise self.error(cause, self._starts[terminator])
        if not returns:
            function.attrs["function_type"] = declared
        return function

    def op(self) -> Op:
        groups = []
        if self.sees("%"):
            groups = self.separated(lambda: self.require(_RESULTS, "a result's name"))
            self.expect("=")
        op = self.bare_op()
        if groups and (count := sum(int(group[2] or 1) for group in groups)) != len(op.results):
            raise self.error(f"{op.name} has {len(op.results)} results, but {count} are named", groups[0].start())
        results = iter(op.results)
        for group in groups:
            self._define(Use(group[1], 0, group.start()), [next(results) for _ in range(int(group[2] or 1))])
        return op

    def bare_op(self) -> Op:
        """Parse an op from its name onwards, without its results."""
        start = self.position
        op = self._generic_op() if self.sees('"') else self._custom_op()
        op.binds = op.attrs.pop(model_ops.BINDS, ())
        line, column = self.line_and_column(start)
        op.location = self.optional_location() or Location(f"{self.filename}:{line}:{column}", op.kind)
        self._starts[op] = start
        return op

    def _generic_op(self) -> Op:
        name = self.string()
        uses = self.enclosed("()", self.use)
        attrs: dict[str, Any] = {"successors": tuple(self.enclosed("[]", self.successor))} if self.sees("[") else {}
        attrs |= self.optional_properties()
        is_isolated = name in ("func.func", "builtin.module")
        regions = self.enclosed("()", lambda: self.region(is_isolated=is_isolated)) if self.sees("(") else []
        attrs |= self.optional_dictionary()
        self.expect(":")
        type = self.function_type()
        return Op(name, self.resolve(uses, type.inputs), type.results, attrs, regions)

    def optional_properties(self) -> dict[str, Any]:
        if not self.accept("<"):
            return {}
        properties = self.dictionary()
        self.expect(">")
        return properties

    def _custom_op(self) -> Op:
        start, name = self.position, self.require(NAME, "an op")[0]
        if name in ("module", "builtin.module"):
            attrs: dict[str, Any] = {"sym_name": self.symbol()} if self.sees("@") else {}
            attrs |= self.dictionary() if self.accept_word("attributes") else {}
            return Op("builtin.module", attrs=attrs, regions=[self.region([], is_isolated=True)])
        if name == "func.func":
            return self._function_op()
        name = next((full for full in (f"func.{name}", f"builtin.{name}") if full in FORMS), name)
        form = form_of(name)
        if form is None:
            raise self.error(f'the short form of {name} is unknown. Write it as "{name}"(...) : (...) -> ...', start)
        return form.parse(self, name)

    def _function_op(self) -> Op:
        attrs: dict[str, Any] = {} if self.sees("@") else {"sym_visibility": self.name()}
        attrs["sym_name"] = self.symbol()
        arguments = self.enclosed("()", self._annotated_type)
        results: list[tuple[Use | None, TensorType, dict[str, Any]]] = []
        if self.accept("->"):
            results = self.enclosed("()", self._annotated_type) if self.sees("(") else [(None, self.type(), {})]
        for key, items in (("arg_attrs", arguments), ("res_attrs", results)):
            if any(extra for _, _, extra in items):
                attrs[key] = tuple(extra for _, _, extra in items)
        attrs["function_type"] = FunctionType(*(tuple(type for _, type, _ in items) for items in (arguments, results)))
        attrs |= self.dictionary() if self.accept_word("attributes") else {}
        named = [(name, type) for name, type, _ in arguments if name]
        has_body = self.sees("{") and not self.sees("{-#")
        return Op("func.func", attrs=attrs, regions=[self.region(named, is_isolated=True) if has_body else Region()])

    def _annotated_type(self) -> tuple[Use | None, TensorType, dict[str, Any]]:
        name, type = self.argument() if self.sees("%") else (None, self.type())
        attrs = self.optional_dictionary()
        self.optional_location()
        return name, type, attrs

    def argument(self) -> tuple[Use, TensorType]:
        name = self.use()
        self.expect(":")
        type = self.type()
        self.optional_location()
        return name, type

    def region(self, arguments: Sequence[tuple[Use, TensorType]] | None = None, *, is_isolated: bool = False) -> Region:
        """Parse a region. `arguments` are those of its first block, if the op's own syntax has named them."""
        self.expect("{")
        self._scopes.append(_Scope(is_isolated))
        region = Region()
        if not self.sees("^") and (arguments is not None or not self.sees("}")):
            self._block(region.add(Block()), arguments or ())
        while self.sees("^"):
            start, block = self.position, self.successor()
            if block.region:
                raise self.error("this block is defined twice", start)
            named = self.enclosed("()", self.argument) if self.sees("(") else []
            self.expect(":")
            self._block(region.add(block), named)
        self.expect("}")
        self._close_scope()
        return region

    def _block(self, block: Block, arguments: Sequence[tuple[Use, TensorType]]) -> None:
        for name, type in arguments:
            self._define(name, [block.add_argument(type)])
        while not self.sees("^", "}") and not self.at_end:
            block.insert(self.op())

    def _close_scope(self) -> None:
        scope = self._scopes.pop()
        for label, (block, position) in scope.blocks.items():
            if not block.region:
                raise self.error(f"the block {label} is not defined", position)
        for name, awaited in scope.awaited.items():
            if scope.is_isolated:
                raise self.error(f"the value {name} is not defined", awaited[0][0].position)
            self._scopes[-1].awaited.setdefault(name, []).extend(awaited)

    def successor(self) -> Block:
        label = self.require(_LABEL, "a block's name")
        return self._scopes[-1].blocks.setdefault(label[0], (Block(), label.start()))[0]

    def use(self) -> Use:
        found = self.require(_VALUE, "a value")
        return Use(found[1], int(found[2] or 0), found.start())

    def uses(self) -> list[Use]:
        return self.separated(self.use) if self.sees("%") else []

    def resolve(self, uses: Sequence[Use], types: Sequence[TensorType]) -> list[Value]:
        if len(uses) != len(types):
            raise self.error(f"{len(uses)} operands are given {len(types)} types", self.end_of_last - 1)
        return [self._value(use, type) for use, type in zip(uses, types, strict=True)]

    def _value(self, use: Use, type: TensorType) -> Value:
        if (group := self._defined(use.name)) is not None:
            return self._checked(use, type, group)
        stand_in = Value(type, Block())
        self._scopes[-1].awaited.setdefault(use.name, []).append((use, stand_in))
        return stand_in

    def _defined(self, name: str) -> list[Value] | None:
        for scope in reversed(self._scopes):
            if name in scope.values or scope.is_isolated:
                return scope.values.get(name)
        return None

    def _checked(self, use: Use, type: TensorType, group: list[Value]) -> Value:
        if use.result >= len(group):
            raise self.error(f"{use.name} has only {len(group)} results", use.position)
        if group[use.result].type != type:
            cause = f"{use.name} is a {type_text(group[use.result].type)}, but is used as a {type_text(type)}"
            raise self.error(cause, use.position)
        return group[use.result]

    def _define(self, name: Use, group: list[Value]) -> None:
        if self._defined(name.name) is not None:
            raise self.error(f"the value {name.name} is defined twice", name.position)
        self._scopes[-1].values[name.name] = group
        for use, stand_in in self._scopes[-1].awaited.pop(name.name, ()):
            stand_in.replace_uses(self._checked(use, stand_in.type, group))


def _is_module(op: Op) -> bool:
    return op.name == "builtin.module" and len(op.blocks) == 1
