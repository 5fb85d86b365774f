"""A subgraph's operators, with their codes and options looked up."""

from dataclasses import dataclass

from tfkiln.formats.flatbuffer import Table, with_defaults
from tfkiln.formats.flatbuffer_tflite import OPTIONS_OF, SCHEMA, builtin_of
from tfkiln.importers.tflite.tensors import listed


@dataclass(frozen=True, eq=False)
class Operator:
    """`kind` is a builtin's name, or "custom". An input that is left out is -1."""

    kind: str
    custom_code: str
    name: str
    """That of its first result, or a made-up one."""
    inputs: list[int]
    outputs: list[int]
    options: Table
    custom_options: bytes


def operators_of(model: Table, index: int) -> list[Operator]:
    subgraph, operators = model["subgraphs"][index], []
    for position, entry in enumerate(listed(subgraph["operators"])):
        code = model["operator_codes"][entry["opcode_index"]]
        kind, custom_code = builtin_of(code), code["custom_code"] or ""
        inputs, outputs = (list(map(int, listed(entry[side]))) for side in ("inputs", "outputs"))
        name = (outputs and subgraph["tensors"][outputs[0]]["name"]) or f"{custom_code or kind.upper()}_{position}"
        raw = b"" if entry["custom_options"] is None else bytes(entry["custom_options"])
        operators.append(Operator(kind, custom_code, name, inputs, outputs, _options(kind, entry), raw))
    return operators


def _options(kind: str, entry: Table) -> Table:
    """Like LiteRT, this passes over a table that is another operator's."""
    if kind not in OPTIONS_OF:
        return {}
    stored = dict(filter(None, (entry["builtin_options"], entry["builtin_options_2"])))
    options: Table = stored.get(OPTIONS_OF[kind]) or with_defaults(SCHEMA, OPTIONS_OF[kind], {})
    return options
