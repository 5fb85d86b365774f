"""Writes a prepared core function as a StableHLO function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

from tfkiln.backends.xla.spellings import SPELLINGS
from tfkiln.backends.xla.writer import Ref, Writer, type_text
from tfkiln.ir import Block, Function, Op, Role, TensorType, Value
from tfkiln.ir.dependencies import symbol_sources
from tfkiln.ir.text.spelling import quote


@dataclass(frozen=True)
class Notes:
    """Attributes, as the text between their braces."""

    arguments: Sequence[str] = ()
    results: Sequence[str] = ()
    function: str = ""


def function_lines(function: Function, name: str = "main", notes: Notes | None = None) -> Iterator[str]:
    w, notes = Writer(), notes or Notes()
    arguments = [w.fresh(argument.type) for argument in function.arguments]
    sources = symbol_sources(function.arguments)
    w.sources = {symbol: (arguments[value.index], axis) for symbol, (value, axis) in sources.items()}
    results = _Emitter(w).block(function.body, *arguments)
    w.op_with_results("func.return", results, [])
    taken = _annotated([f"{argument.name}: {type_text(argument.type)}" for argument in arguments], notes.arguments)
    given = _annotated([type_text(result.type) for result in results], notes.results)
    attributes = f" attributes {{{notes.function}}}" if notes.function else ""
    yield f"func.func public @{quote(name)}({taken}) -> ({given}){attributes} {{\n"
    for line in w.lines:
        yield "  " + line.replace("\n", "\n  ") + "\n"
    yield "}\n"


def _annotated(items: Sequence[str], notes: Sequence[str]) -> str:
    return ", ".join(f"{item} {{{note}}}" if note else item for item, note in zip_longest(items, notes))


def _python_callback(w: Writer, index: int, operands: Sequence[Ref], types: Sequence[TensorType]) -> list[Ref]:
    """The custom call by which JAX calls the Python function that has this index in the executable."""

    def row_major(types: Sequence[TensorType]) -> str:
        orders = (list(reversed(range(len(type.shape)))) for type in types)
        return f"[{', '.join(f'dense<{order or str()}> : tensor<{len(order)}xindex>' for order in orders)}]"

    return w.op_with_results(
        "custom_call",
        operands,
        types,
        call_target_name=quote("xla_ffi_python_cpu_callback"),
        api_version="4 : i32",
        backend_config=f"{{index = {index} : ui64}}",
        has_side_effect="true",
        operand_layouts=row_major([operand.type for operand in operands]),
        result_layouts=row_major(types),
    )


class _Emitter:
    def __init__(self, w: Writer) -> None:
        self.w = w
        self.refs: dict[Value, Ref] = {}

    def block(self, block: Block, *arguments: Ref) -> list[Ref]:
        self.refs.update(zip(block.arguments, arguments, strict=True))
        for op in block.ops()[:-1]:
            self.refs.update(zip(op.results, self._op(op), strict=True))
        return [self.refs[value] for value in block.yielded]

    def _op(self, op: Op) -> list[Ref]:
        w, operands = self.w, [self.refs[operand] for operand in op.operands]
        types = [result.type for result in op.results]
        if op.regions:
            regions = [w.region(types if op.role is Role.LOOP else [], partial(self.block, arm)) for arm in op.blocks]
            return w.op_with_results(op.kind, operands, types, *regions)
        if op.kind == "assert_shapes":
            target, message = quote("shape_assertion"), quote(op.attrs["message"])
            attrs = {"call_target_name": target, "error_message": message, "has_side_effect": "true"}
            return w.op_with_results("custom_call", operands, [], **attrs)
        if op.name == "func.call":
            return w.op_with_results(op.name, operands, types, callee=f"@{quote(op.attrs['callee'].name)}")
        if op.kind == "host_call":
            return _python_callback(w, op.attrs["callback"], operands, types)
        (type,) = types
        if 0 in type.shape:
            return [w.full(type.shape, 0, type.dtype)]
        return [SPELLINGS[op.kind](w, type, *operands, **op.attrs)]
