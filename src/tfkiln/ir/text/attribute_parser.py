"""Reads types, attributes and locations."""

import math
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tfkiln.ir import dtypes
from tfkiln.ir.attributes import PartialShape, SymbolRef
from tfkiln.ir.dims import ATOM_FUNCTIONS, OPEN, Dim, Shape, symbol
from tfkiln.ir.dtypes import DType
from tfkiln.ir.graph import NOWHERE, Location
from tfkiln.ir.text import dense
from tfkiln.ir.text.literals import UNIT, BoundFunction, DenseArray, FunctionType, TypedFloat, TypedInt, Verbatim
from tfkiln.ir.text.scanner import NAME, Scanner
from tfkiln.ir.text.spelling import fits_float32, function_type_text
from tfkiln.ir.types import BareType, TensorType

_NUMBER = re.compile(r"(?P<bits>0x[0-9A-Fa-f]+)|-?\s*\d+(?P<fraction>\.\d*(?:[eE][-+]?\d+)?)?")
_SIZE = re.compile(r"(\d+|\?)\s*x")
_PLAIN_TENSOR = re.compile(r"tensor<[\w?*!.]+>")
_SIGIL_NAME = re.compile(r"[!#][\w$.-]+")
_BUILTIN_TYPE = re.compile(r"[su]?i\d+|b?f\d+\w*|tf32|index|none|complex|tuple|vector|memref")
_RESOURCE = re.compile(r'([\w$.]+)"?\s*:\s*"0x([0-9A-Fa-f]*)"')
_RESOURCE_ALIGNMENT_BYTES = 4
_SYMBOL = re.compile(r"[^\s()*,+-]+")


def _element_types() -> dict[str, DType]:
    """The element types by their MLIR names.

    An alias, such as a ref type, equals its type but prints as it was written.
    """
    spellings = {"index": dtypes.I64}
    for dtype in dtypes.DTYPES:
        spellings[dtype.mlir] = dtype
        spellings[f"!tf_type.{dtype.mlir if dtype.is_float else dtype.name}ref"] = dtype
        if dtype.mlir.startswith("i"):
            spellings[f"s{dtype.mlir}"] = dtype
    spellings |= {"!tf_type.halfref": dtypes.F16, "!tf_type.bfloat16ref": dtypes.BF16}
    return {text: dtype if text == dtype.mlir else replace(dtype, mlir=text) for text, dtype in spellings.items()}


_ELEMENT_TYPES = _element_types()


class AttributeParser(Scanner):
    def __init__(self, text: str, filename: str, first_line: int = 1) -> None:
        super().__init__(text, filename, first_line)
        self.aliases: dict[str, Any] = {}
        self._tensor_types: dict[str, TensorType] = {}

    def type(self) -> TensorType:
        plain = _PLAIN_TENSOR.match(self.text, self.position)
        if plain and plain[0] in self._tensor_types:
            self.move_to(plain.end())
            return self._tensor_types[plain[0]]
        if self.accept_word("tensor"):
            type = self._tensor_type()
            if plain:
                self._tensor_types[plain[0]] = type
            return type
        alias = _SIGIL_NAME.match(self.text, self.position)
        if alias and isinstance(aliased := self.aliases.get(alias[0]), TensorType):
            self.move_to(alias.end())
            return aliased
        return BareType(self._element_type())

    def type_in(self, text: str) -> TensorType:
        """Parse another text as a type, using the aliases that this one defines."""
        parser = AttributeParser(text, self.filename)
        parser.aliases = self.aliases
        return parser.type()

    def function_type(self) -> FunctionType:
        inputs = self.enclosed("()", self.type)
        self.expect("->")
        return FunctionType(tuple(inputs), tuple(self.enclosed("()", self.type) if self.sees("(") else [self.type()]))

    def _tensor_type(self) -> TensorType:
        self.expect("<")
        dims: list[Dim] | None = []
        if self.accept("*"):
            self.expect("x")
            dims = None
        while dims is not None and (size := self.match(_SIZE)):
            dims.append(OPEN if size[1] == "?" else int(size[1]))
        dtype = self.type().dtype
        if self.accept(","):
            start, symbols = self.position, self.attribute()
            if dims and isinstance(symbols, tuple) and len(symbols) == dims.count(OPEN):
                sizes = (self._dimension(text, start) for text in symbols)
                dims = [next(sizes) if dim == OPEN else dim for dim in dims]
        self.expect(">")
        return TensorType(dtype, None if dims is None else tuple(dims))

    def _element_type(self) -> DType:
        start = self.position
        if self.sees("("):
            function = self.function_type()
            return dtypes.opaque_dtype(function_type_text(function.inputs, function.results))
        name = (self.match(_SIGIL_NAME) or self.require(NAME, "a type"))[0]
        if name.startswith(("!tf_type.resource", "!tf_type.variant")) and name in _ELEMENT_TYPES and self.sees("<"):
            return replace(_ELEMENT_TYPES[name], subtypes=tuple(self.enclosed("<>", self.type)))
        if self.sees("<") and self.position == self.end_of_last:
            self.skip_bracketed()
        text = self.since(start)
        if not _BUILTIN_TYPE.fullmatch(name) and not (name[0] == "!" and ("." in name or text != name)):
            raise self.error(f"{name} is not a type", start)
        if number := re.fullmatch(r"!tf_type\.dtype(\d+)", text):
            return dtypes.dtype_from_tf(int(number[1]))
        return _ELEMENT_TYPES.get(text) or dtypes.opaque_dtype(text)

    def _dimension(self, text: object, position: int) -> Dim:
        scanner = Scanner(str(text), self.filename)
        size = _polynomial(scanner)
        if not scanner.at_end:
            raise self.error(f"{text!r} is not a size", position)
        return size

    def dictionary(self) -> dict[str, Any]:
        return dict(self.enclosed("{}", lambda: (self.name(), self.attribute() if self.accept("=") else UNIT)))

    def optional_dictionary(self) -> dict[str, Any]:
        return self.dictionary() if self.sees("{") and not self.sees("{-#") else {}

    def symbol(self) -> str:
        self.expect("@")
        return self.name()

    def attribute(self) -> Any:
        start = self.position
        if self.sees('"'):
            text = self.string()
            return Verbatim(self.since(start)) if self.accept(":") and self.type() else text
        if self.sees("["):
            return tuple(self.enclosed("[]", self.attribute))
        if self.sees("{"):
            return self.dictionary()
        if self.sees("@"):
            path = [self.symbol()]
            while self.accept("::"):
                path.append(self.symbol())
            return SymbolRef(path[0]) if len(path) == 1 else Verbatim(self.since(start))
        if self.sees("#"):
            return self._dialect_attribute()
        if self.sees("("):
            return self.function_type()
        if _NUMBER.match(self.text, start):
            return self._typed_number()
        return self._keyword_attribute()

    def _keyword_attribute(self) -> Any:
        start = self.position
        match (self.match(NAME) or [""])[0]:
            case "true" | "false" | "unit" | "none" as word:
                return {"true": True, "false": False, "unit": UNIT, "none": None}[word]
            case "dense" | "dense_resource" | "sparse" as word:
                return self._elements(word, start)
            case "array":
                self.expect("<")
                dtype = self.type().dtype
                items = self.separated(self._literal) if self.accept(":") else []
                self.expect(">")
                return DenseArray((self._scalar(item, dtype, start) for item in items), dtype.mlir)
            case "loc":
                return self._parenthesised_location()
            case "affine_map" | "affine_set" | "strided":
                self.skip_bracketed()
                return Verbatim(self.since(start))
            case "" if not self.sees("!"):
                raise self.error("expected an attribute's value")
        self.move_to(start)
        type = self.type()
        return type.dtype if isinstance(type, BareType) else type

    def _typed_number(self) -> Any:
        start, literal = self.position, self._literal()
        default = dtypes.F64 if isinstance(literal, float) else dtypes.I64
        dtype = self.type().dtype if self.accept(":") else default
        if not dtype.is_numeric:
            return Verbatim(self.since(start))
        value = self._scalar(literal, dtype, start)
        if dtype.is_float:
            value = float(value)
            return value if dtype.mlir == ("f32" if fits_float32(value) else "f64") else TypedFloat(value, dtype.mlir)
        return value if dtype.mlir in ("i1", "i64") else TypedInt(value, dtype.mlir)

    def _scalar(self, literal: Any, dtype: DType, start: int) -> Any:
        try:
            return dense.scalar(literal, dtype)
        except (ValueError, OverflowError) as error:
            raise self.error(str(error), start) from None

    def _literal(self) -> Any:
        if number := self.match(_NUMBER):
            digits = "".join(number[0].split())
            return dense.Bits(digits, 16) if number["bits"] else float(digits) if number["fraction"] else int(digits)
        if self.sees("["):
            return self.enclosed("[]", self._literal)
        if self.sees("("):
            return tuple(self.enclosed("()", self._literal))
        if self.sees('"'):
            return self.string()
        if self.accept_word("true"):
            return True
        if self.accept_word("false"):
            return False
        raise self.error("expected a number, a string, true or false")

    def _elements(self, keyword: str, start: int) -> Any:
        parts = self.enclosed("<>", self.name if keyword == "dense_resource" else self._literal)
        self.expect(":")
        type = self.type()
        if not type.is_static:
            raise self.error("a constant's type must have a static shape", start)
        dtype, shape = type.dtype, tuple(dim for dim in type.shape if isinstance(dim, int))
        if dtype.kind == "opaque" or (keyword == "dense_resource" and parts[0] not in self._resources):
            return Verbatim(self.since(start))
        try:
            if keyword == "dense_resource":
                data = bytes.fromhex(self._resources[parts[0]])[_RESOURCE_ALIGNMENT_BYTES:]
                return dense.array_from_bytes(data, dtype, shape)
            if keyword == "dense":
                return dense.array_from_literal(parts[0] if parts else [], dtype, shape)
            array = np.full(shape, b"" if dtype.kind == "string" else 0, dtype.numpy)
            if parts:
                indices = np.array(parts[0]).reshape(-1, len(shape))
                array[tuple(indices.T)] = dense.array_from_literal(parts[1], dtype, (len(indices),))
            return array
        except (ValueError, OverflowError, IndexError) as error:
            raise self.error(f"this constant is not a {type} of {math.prod(shape)} elements: {error}", start) from None

    @cached_property
    def _resources(self) -> dict[str, str]:
        section = self.text.rfind("{-#")
        return dict(_RESOURCE.findall(self.text, section)) if section >= 0 else {}

    def _dialect_attribute(self) -> Any:
        start = self.position
        name = self.require(_SIGIL_NAME, "an attribute's name")[0]
        if name in self.aliases:
            return self.aliases[name]
        if name not in ("#tf_type.shape", "#tf_type.func", "#tfkiln.dim", "#tfkiln.shape", "#tfkiln.bytes"):
            if self.sees("<"):
                self.skip_bracketed()
            elif "." not in name:
                raise self.error(f"the alias {name} is not defined", start)
            if self.accept(":"):
                self.type()
            return Verbatim(self.since(start))
        self.expect("<")
        value = self._known_dialect_attribute(name)
        self.expect(">")
        return value

    def _known_dialect_attribute(self, name: str) -> Any:
        match name:
            case "#tf_type.shape":
                return PartialShape(None if self.accept("*") else self._shape())
            case "#tf_type.func":
                function = self.symbol()
                self.expect(",")
                return BoundFunction(function, self.dictionary())
            case "#tfkiln.dim":
                return self._dimension(self.string(), self.end_of_last)
            case "#tfkiln.shape":
                return PartialShape(self.attribute())
            case _:
                return bytes.fromhex(self.require(re.compile(r'"0x((?:[0-9A-F]{2})*)"'), "hexadecimal data")[1])

    def _shape(self) -> Shape:
        dims: list[Dim] = []
        while not self.sees(">") and (not dims or self.accept("x")):
            dims.append(OPEN if self.accept("?") else self.integer())
        return tuple(dims)

    def optional_location(self) -> Location | None:
        return self._parenthesised_location() if self.accept_word("loc") else None

    def _parenthesised_location(self) -> Location:
        self.expect("(")
        location = self._location()
        self.expect(")")
        return location

    def _location(self) -> Location:
        """TensorFlow writes an op's type and name as a fused location. Of a call site, only the callee is kept."""
        if self.accept_word("unknown"):
            return NOWHERE
        if self.sees("#"):
            return self._aliased_location(self.require(_SIGIL_NAME, "an alias")[0])
        if self.accept_word("callsite"):
            self.expect("(")
            callee = self._location()
            self.expect("at")
            self._location()
            self.expect(")")
            return callee
        if self.accept_word("fused"):
            if self.sees("<"):
                self.skip_bracketed()
            parts = self.enclosed("[]", self._location)
            if len(parts) == 2 and parts[0].layer.endswith(":"):
                return Location(parts[1].layer, parts[0].layer[:-1])
            return next(iter(parts), NOWHERE)
        name = self.string()
        if place := self.match(re.compile(r"(:\d+)+( to \d*:\d+)?")):
            return Location(name + place[0])
        if self.sees("("):
            self._parenthesised_location()
        return Location(name)

    def _aliased_location(self, name: str) -> Location:
        """MLIR defines the aliases of locations at the end of the file."""
        if name not in self.aliases:
            if name not in self._location_aliases:
                raise self.error(f"the alias {name} is not defined", self.end_of_last - len(name))
            resume = self.end_of_last
            self.aliases[name] = NOWHERE
            self.move_to(self._location_aliases[name])
            self.aliases[name] = self._parenthesised_location()
            self.move_to(resume)
        location = self.aliases[name]
        return location if isinstance(location, Location) else NOWHERE

    @cached_property
    def _location_aliases(self) -> dict[str, int]:
        return {found[1]: found.end() for found in re.finditer(r"(?m)^\s*(#[\w$.-]+)\s*=\s*loc", self.text)}


def _polynomial(scanner: Scanner) -> Dim:
    """The inverse of `Symbolic.text`."""
    total: Dim = 0
    while True:
        term = -_factor(scanner) if scanner.accept("-") else _factor(scanner)
        while scanner.accept("*"):
            term = term * _factor(scanner)
        total = total + term
        if not scanner.sees("-") and not scanner.accept("+"):
            return total


def _factor(scanner: Scanner) -> Dim:
    word = scanner.require(_SYMBOL, "a size")[0]
    if word in ATOM_FUNCTIONS and scanner.sees("("):
        return ATOM_FUNCTIONS[word](*scanner.enclosed("()", lambda: _polynomial(scanner)))
    return int(word) if word.isdecimal() else symbol(word)
