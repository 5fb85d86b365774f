"""The short forms of `tf_executor`, `tf_device` and `tfl`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tfkiln.ir.dtypes import BOOL, I32, opaque_dtype
from tfkiln.ir.graph import Block, Op, Region
from tfkiln.ir.text.forms.base import Form, Use
from tfkiln.ir.text.forms.standard import Elementwise, Terminator
from tfkiln.ir.text.literals import DenseArray
from tfkiln.ir.text.spelling import quote, type_text
from tfkiln.ir.types import BareType, TensorType

if TYPE_CHECKING:
    from tfkiln.ir.text.parser import Parser
    from tfkiln.ir.text.printer import Printer

CONTROL = BareType(opaque_dtype("!tf_executor.control"))
TOKEN = BareType(opaque_dtype("!tf_executor.token"))
TFL_CONTROL = BareType(opaque_dtype("!tfl.control"))
_PREDICATE, _INDEX = TensorType(BOOL, ()), TensorType(I32, ())
_DEFAULT_PARALLEL_ITERATIONS = 10


def _terminated(parser: Parser, terminator: str, arguments: Sequence[tuple[Use, TensorType]] = ()) -> Region:
    """Parse a region whose terminator may be left out when it has no operands."""
    region = parser.region(arguments)
    if not region.block.last or region.block.last.name != terminator:
        region.block.insert(Op(terminator))
    return region


class Graph(Form):
    """`tf_executor.graph { ... tf_executor.fetch %a : type }`"""

    def parse(self, parser: Parser, name: str) -> Op:
        region = _terminated(parser, "tf_executor.fetch")
        types = [value.type for value in region.block.yielded if value.type != CONTROL]
        return Op(name, (), types, parser.optional_dictionary(), [region])

    def print(self, printer: Printer, op: Op) -> None:
        printer.write(" ")
        printer.region(op.regions[0])
        printer.write(printer.attributes(op.attrs))


@dataclass
class Island(Form):
    """`tf_executor.island(%control) { ... }`, or with one op, `tf_executor.island wraps "tf.Op"() : ...`"""

    keyword: str
    terminator: str
    control: TensorType

    def parse(self, parser: Parser, name: str) -> Op:
        uses = parser.enclosed("()", parser.use) if parser.sees("(") else []
        controls = parser.resolve(uses, [self.control] * len(uses))
        if parser.accept_word(self.keyword):
            region = Region(Block())
            wrapped = region.block.insert(parser.bare_op())
            region.block.insert(Op(self.terminator, wrapped.results))
        else:
            region = _terminated(parser, self.terminator)
        types = [*(value.type for value in region.block.yielded), self.control]
        return Op(name, controls, types, parser.optional_dictionary(), [region])

    def print(self, printer: Printer, op: Op) -> None:
        printer.write(f"({printer.use(op.operands)}) " if op.operands else " ")
        block = op.regions[0].block
        first, *rest = block.ops()
        if not op.attrs and len(rest) == 1 and tuple(first.results) == block.yielded and not printer.style.locations:
            printer.write(f"{self.keyword} ")
            printer.generic(first)
        else:
            printer.region(op.regions[0])
            printer.write(printer.attributes(op.attrs))

    def result_names(self, op: Op) -> Sequence[str]:
        return [*["outputs"] * (len(op.results) - 1), "control"]


class Node(Form):
    """A node of an executor graph: operands, then control operands, then one type or the whole function type."""

    results: Sequence[str] = ("output", "control")

    def types(self, type: TensorType, attrs: dict[str, Any]) -> tuple[list[TensorType], list[TensorType]]:
        """The data operands' and the results' types that one type stands for."""
        return [type], [type, CONTROL]

    def parse_operands(self, parser: Parser, attrs: dict[str, Any]) -> list[Use]:
        return parser.uses()

    def operands_text(self, printer: Printer, op: Op) -> str:
        return f" {printer.use(op.operands)}" if op.operands else ""

    spelled: Sequence[str] = ()

    def parse(self, parser: Parser, name: str) -> Op:
        attrs: dict[str, Any] = {}
        uses = self.parse_operands(parser, attrs)
        parser.expect(":")
        if parser.sees("("):
            signature = parser.function_type()
            inputs, results = list(signature.inputs), list(signature.results)
        else:
            inputs, results = self.types(parser.type(), attrs)
        operands = parser.resolve(uses, [*inputs, *[CONTROL] * (len(uses) - len(inputs))])
        return Op(name, operands, results, attrs | parser.optional_dictionary())

    def print(self, printer: Printer, op: Op) -> None:
        data = [value.type for value in op.operands if value.type != CONTROL]
        type = op.results[0].type if op.results else data[-1]
        is_short = self.types(type, op.attrs) == (data, [value.type for value in op.results])
        printer.write(f"{self.operands_text(printer, op)} : {type_text(type) if is_short else printer.signature(op)}")
        printer.write(printer.attributes(op.attrs, without=self.spelled))

    def result_names(self, op: Op) -> Sequence[str]:
        return self.results


class Switch(Node):
    results = ("falseOutput", "trueOutput", "control")

    def types(self, type: TensorType, attrs: dict[str, Any]) -> tuple[list[TensorType], list[TensorType]]:
        return [type, _PREDICATE], [type, type, CONTROL]


class SwitchN(Node):
    """`tf_executor._SwitchN %data, %index of 3 (%control) : type`"""

    results = ()
    spelled = ("num_outs",)

    def types(self, type: TensorType, attrs: dict[str, Any]) -> tuple[list[TensorType], list[TensorType]]:
        return [type, _INDEX], [*[type] * attrs["num_outs"], CONTROL]

    def parse_operands(self, parser: Parser, attrs: dict[str, Any]) -> list[Use]:
        uses = parser.uses()
        parser.expect("of")
        attrs["num_outs"] = parser.integer()
        return uses + (parser.enclosed("()", parser.use) if parser.sees("(") else [])

    def operands_text(self, printer: Printer, op: Op) -> str:
        controls = f" ({printer.use(op.operands[2:])})" if op.operands[2:] else ""
        return f" {printer.use(op.operands[:2])} of {op.attrs['num_outs']}{controls}"


class Merge(Node):
    """One type stands for two data operands."""

    results = ("output", "value_index", "control")

    def types(self, type: TensorType, attrs: dict[str, Any]) -> tuple[list[TensorType], list[TensorType]]:
        return [type, type], [type, _INDEX, CONTROL]


class Enter(Node):
    """`tf_executor.Enter %data frame "name" parallel_iterations 4 constant : type`"""

    spelled = ("frame_name", "parallel_iterations", "is_constant")

    def parse_operands(self, parser: Parser, attrs: dict[str, Any]) -> list[Use]:
        uses = parser.uses()
        parser.expect("frame")
        attrs["frame_name"] = parser.string()
        is_given = parser.accept_word("parallel_iterations")
        attrs["parallel_iterations"] = parser.integer() if is_given else _DEFAULT_PARALLEL_ITERATIONS
        attrs["is_constant"] = parser.accept_word("constant")
        return uses

    def operands_text(self, printer: Printer, op: Op) -> str:
        text = f" {printer.use(op.operands)} frame {quote(op.attrs['frame_name'])}"
        if op.attrs.get("parallel_iterations", _DEFAULT_PARALLEL_ITERATIONS) != _DEFAULT_PARALLEL_ITERATIONS:
            text += f" parallel_iterations {op.attrs['parallel_iterations']}"
        return f"{text} constant" if op.attrs.get("is_constant") else text


class Source(Node):
    results = ("output", "token", "control")

    def types(self, type: TensorType, attrs: dict[str, Any]) -> tuple[list[TensorType], list[TensorType]]:
        return [], [type, TOKEN, CONTROL]


class Sink(Node):
    """`tf_executor.NextIteration.Sink[%token] %data : type`"""

    def types(self, type: TensorType, attrs: dict[str, Any]) -> tuple[list[TensorType], list[TensorType]]:
        return [TOKEN, type], []

    def parse_operands(self, parser: Parser, attrs: dict[str, Any]) -> list[Use]:
        return parser.enclosed("[]", parser.use) + parser.uses()

    def operands_text(self, printer: Printer, op: Op) -> str:
        return f"[{printer.use(op.operands[:1])}] {printer.use(op.operands[1:])}"


class ControlTrigger(Form):
    def parse(self, parser: Parser, name: str) -> Op:
        uses = parser.uses()
        return Op(name, parser.resolve(uses, [CONTROL] * len(uses)), [CONTROL], parser.optional_dictionary())

    def print(self, printer: Printer, op: Op) -> None:
        printer.write(f" {printer.use(op.operands)}{printer.attributes(op.attrs)}")

    def fits(self, op: Op) -> bool:
        return bool(op.operands)


class Replicate(Form):
    """`tf_device.replicate([%a, %b] as %each: type, %c as %packed: type) {n = 2 : i32} { ... }`

    Replicated operands and arguments come before packed ones, and each value yielded gives `n` results in a row.
    """

    def parse(self, parser: Parser, name: str) -> Op:
        inputs = parser.enclosed("()", lambda: self._input(parser)) if parser.sees("(") else []
        inputs.sort(key=lambda input: input[0])
        start, attrs = parser.position, parser.dictionary()
        count = attrs.get("n")
        if not isinstance(count, int) or any(len(uses) != count for packed, uses, _ in inputs if not packed):
            raise parser.error("expected an attribute n, and as many values in each replicated input", start)
        operands = [value for _, uses, (_, type) in inputs for value in parser.resolve(uses, [type] * len(uses))]
        packed = sum(is_packed for is_packed, _, _ in inputs)
        attrs["operandSegmentSizes"] = DenseArray([len(operands) - packed, packed])
        region = _terminated(parser, "tf_device.return", [argument for _, _, argument in inputs])
        return Op(name, operands, [value.type for value in region.block.yielded for _ in range(count)], attrs, [region])

    def _input(self, parser: Parser) -> tuple[bool, list[Use], tuple[Use, TensorType]]:
        is_packed = not parser.sees("[")
        uses = [parser.use()] if is_packed else parser.enclosed("[]", parser.use)
        parser.expect("as")
        return is_packed, uses, parser.argument()

    def print(self, printer: Printer, op: Op) -> None:
        count, replicated = op.attrs["n"], op.attrs["operandSegmentSizes"][0]
        sources = [f"[{printer.use(op.operands[start : start + count])}]" for start in range(0, replicated, count)]
        sources += [printer.use([value]) for value in op.operands[replicated:]]
        pairs = zip(sources, op.regions[0].block.arguments, strict=True)
        inputs = ", ".join(f"{source} as {printer.use([value])}: {type_text(value.type)}" for source, value in pairs)
        attrs = printer.attributes(op.attrs, without=["operandSegmentSizes"])
        printer.write(f"({inputs}){attrs} " if inputs else f"{attrs} ")
        printer.region(op.regions[0], with_arguments=False)

    def fits(self, op: Op) -> bool:
        return "n" in op.attrs and "operandSegmentSizes" in op.attrs


class TflOneResult(Form):
    """`tfl.add %a, %b {attrs} : type` where all types are the same, else `tfl.add(%a, %b) <{attrs}> : (...) -> type`"""

    def parse(self, parser: Parser, name: str) -> Op:
        if not parser.sees("("):
            return Elementwise().parse(parser, name)
        uses = parser.enclosed("()", parser.use)
        attrs = parser.optional_properties() | parser.optional_dictionary()
        parser.expect(":")
        type = parser.function_type()
        return Op(name, parser.resolve(uses, type.inputs), type.results, attrs)

    def print(self, printer: Printer, op: Op) -> None:
        if Elementwise().fits(op):
            Elementwise().print(printer, op)
        else:
            attrs = "".join(printer.split_attributes(op))
            printer.write(f"({printer.use(op.operands)}){attrs} : {printer.signature(op)}")


_SHORT_TFL = (
    "add sub mul div pow floor_div floor_mod squared_difference logical_and logical_or "
    "greater greater_equal less less_equal not_equal"
)

FORMS: dict[str, Form] = {
    "tf_executor.graph": Graph(),
    "tf_executor.fetch": Terminator(),
    "tf_executor.yield": Terminator(),
    "tf_executor.island": Island("wraps", "tf_executor.yield", CONTROL),
    "tf_executor.Switch": Switch(),
    "tf_executor._SwitchN": SwitchN(),
    "tf_executor.Merge": Merge(),
    "tf_executor.Enter": Enter(),
    "tf_executor.Exit": Node(),
    "tf_executor.LoopCond": Node(),
    "tf_executor.NextIteration.Source": Source(),
    "tf_executor.NextIteration.Sink": Sink(),
    "tf_executor.ControlTrigger": ControlTrigger(),
    "tf_device.return": Terminator(),
    "tf_device.replicate": Replicate(),
    "tfl.control_node": Island("controls", "tfl.yield", TFL_CONTROL),
    **{f"tfl.{kind}": TflOneResult() for kind in _SHORT_TFL.split()},
}
