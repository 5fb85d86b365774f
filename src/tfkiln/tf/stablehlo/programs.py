"""A StableHLO module as functions in tfkiln's IR. An op keeps its own name, as `stablehlo.add`."""

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tfkiln.errors import Error, UnsupportedError
from tfkiln.formats.stablehlo import decode
from tfkiln.ir import OPEN, Block, Function, Location, Op, Region, TensorType, Value
from tfkiln.ir.dtypes import BOOL, DTYPES

MOST_OPS = 1_000_000
DEEPEST_CALL = 64

_DTYPES = {dtype.mlir: dtype for dtype in DTYPES if dtype.is_numeric}
TOKEN = TensorType(BOOL, (0,))
"""A token only orders effects, which the order of ops does anyway. So it is an empty tensor."""


@dataclass(frozen=True)
class Program:
    functions: Mapping[str, Function]

    def passed_through(self, name: str) -> dict[int, int]:
        """The results of a function that are its own arguments, by their places."""
        function = self.functions[name]
        sources = map(self._source, function.results)
        return {place: function.arguments.index(value) for place, value in enumerate(sources) if value.op is None}

    def _source(self, value: Value) -> Value:
        while (call := value.op) and call.name == "func.call":
            argument = self.passed_through(call.attrs["callee"]).get(call.results.index(value))
            if argument is None:
                break
            value = call.operands[argument]
        return value


@lru_cache(4)  # A module is looked at once before it is lowered, and is lowered again for each signature.
def program_of(data: bytes) -> Program:
    functions = {}
    for function in decode(data):
        name = function["attrs"]["sym_name"]
        if len(function["blocks"]) != 1:
            raise Error(f"the StableHLO function {name} has no body, or has branches. Export the model again.")
        functions[name] = Function(name, Region(_block(function["blocks"][0], {})), function["attrs"])
    _check_calls(functions)
    return Program(functions)


def _block(block: Mapping[str, Any], values: dict[int, Value]) -> Block:
    made = Block(map(_type, block["arguments"]))
    values.update(zip((number for number, *_ in block["arguments"]), made.arguments, strict=True))
    for op in block["ops"]:
        regions = [Region(_block(inner, values)) for inner in op["blocks"]]
        operands, location = [values[number] for number in op["operands"]], Location(op["scope"], op["name"])
        results = made.insert(
            Op(op["name"], operands, map(_type, op["results"]), op["attrs"], regions, location)
        ).results
        values.update(zip((number for number, *_ in op["results"]), results, strict=True))
    return made


def _type(value: tuple[int, str, list[int | None]]) -> TensorType:
    _, element, shape = value
    if element == "!stablehlo.token":
        return TOKEN
    if element not in _DTYPES:
        raise UnsupportedError(f"the StableHLO type {element} is not supported.", "Export the model without it.")
    return TensorType(_DTYPES[element], tuple(OPEN if size is None else size for size in shape))


def _callees(op: Op) -> list[str]:
    named = [op.attrs.get("callee"), op.attrs.get("decomposition"), *op.attrs.get("called_computations", ())]
    return [name for name in named if name]


def _check_calls(functions: Mapping[str, Function]) -> None:
    """Calls are inlined, so a few short functions could otherwise stand for any number of ops."""
    calls = {name: [callee for op in each.walk() for callee in _callees(op)] for name, each in functions.items()}
    sizes: dict[str, int] = {}
    depths: dict[str, int] = {}
    try:
        for name in graphlib.TopologicalSorter(calls).static_order():
            sizes[name] = sum(1 for _ in functions[name].walk()) + sum(sizes[callee] for callee in calls[name])
            depths[name] = 1 + max((depths[callee] for callee in calls[name]), default=0)
    except (graphlib.CycleError, KeyError):
        raise Error("a StableHLO function calls itself, or one that is missing. Write it as a loop.") from None
    if max(sizes.values(), default=0) > MOST_OPS or max(depths.values(), default=0) > DEEPEST_CALL:
        raise Error(
            f"the StableHLO has more than {MOST_OPS} ops once its calls are inlined, or nests calls more than "
            f"{DEEPEST_CALL} deep. Write what repeats as a loop, such as jax.lax.scan."
        )
